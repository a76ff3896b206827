"""Loading a model as a user does, on one CPU thread, with the notices kept."""

import numpy as np

from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Notice
from chatui.engines.loader import load

IDS = list(b"The river runs past the house.")  # Prose, which is what int4 is calibrated on.


def loaded(path, **options):
    notices = []
    monitor = Monitor(lambda event: notices.append(event.text) if isinstance(event, Notice) else None)
    texts = {key: value if isinstance(value, bool | int) else str(value) for key, value in options.items()}
    model = load(str(path), LoadOptions(**{"device": "cpu", "threads": 1, **texts}), monitor)
    model.notices = "\n".join(notices)
    return model


def error_from(model, expected, ids=IDS):
    """The distance of a prefill and two steps from the expected logits, relative to their size."""
    engine = model.engine
    engine.rewind(0)
    rows = [engine.feed(part, "all").copy() for part in (ids[:-2], ids[-2:-1], ids[-1:])]
    return np.linalg.norm(np.concatenate(rows) - expected) / np.linalg.norm(expected)
