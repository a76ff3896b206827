"""The groups of models that the picker lists. Each is a function that answers with choices."""

import os
from collections.abc import Sequence

from chatui.app import wording
from chatui.app.safe_text import one_line
from chatui.engines.folders import user_path
from chatui.app.widgets.choices import Choice
from chatui.engines.sources.local import models_on_disk

# Name, download size in bytes, and why one would choose it.
SUGGESTIONS = (
    ("HuggingFaceTB/SmolLM2-360M-Instruct", 724e6, "start here"),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", 269e6, "the fastest"),
    ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 3423e6, "better answers"),
)
_ON_DISK = "On this machine"


def on_disk(recent: Sequence[str]) -> list[Choice[str]]:
    """The models in the Hugging Face cache, after those folders that were used lately."""
    folders = [name for name in recent if os.path.isabs(name) and os.path.exists(name)]  # noqa: PTH110, PTH117
    return [
        *(Choice(name, one_line(name), "", _ON_DISK) for name in folders),
        *(
            Choice(
                model.name, one_line(model.name), wording.size(model.size) if model.complete else "incomplete", _ON_DISK
            )
            for model in models_on_disk()
        ),
    ]


def suggested(present: Sequence[Choice[str]]) -> list[Choice[str]]:
    names = {choice.value for choice in present}
    return [
        Choice(name, name, f"{why} · {wording.size(size)}", "To download")
        for name, size, why in SUGGESTIONS
        if name not in names
    ]


def typed(text: str) -> Choice[str]:
    is_path = os.path.exists(user_path(text)) or text.startswith((".", "/", "~"))  # noqa: PTH110
    return Choice(text, one_line(text), "path" if is_path else "Hugging Face", "As typed")
