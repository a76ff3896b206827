"""What the composer offers after `/model` and `/set`. Each choice is the whole line."""

import time
from functools import lru_cache

from chatui.app.safe_text import one_line
from chatui.app.session.session import Session
from chatui.app.tui.settings_panel.fields import FIELDS
from chatui.app.tui.toolkit.choice_list import Choice
from chatui.engines.core.errors import ChatuiError

_LIST_AGAIN_AFTER_S = 10


def model_names(typed: str, session: Session) -> list[Choice[str]]:
    recent = session.store.preferences.recent_models()
    names = dict.fromkeys([*recent, *_on_disk(int(time.monotonic() / _LIST_AGAIN_AFTER_S))])
    return [
        Choice(f"/model {name}", one_line(name), "loaded" if name == session.slot.name else "")
        for name in names
        if typed.strip().casefold() in name.casefold()
    ]


def setting_words(typed: str, session: Session) -> list[Choice[str]]:
    name, space, start = typed.lower().partition(" ")
    name = name.replace("-", "_")
    if not space:
        found = sorted(
            (field for key, field in FIELDS.items() if name in key), key=lambda one: not one.key.startswith(name)
        )
        return [Choice(f"/set {one.key} ", one.key, one.show(session.setting(one.key))) for one in found]
    if not (field := FIELDS.get(name)):
        return []
    words = ("on", "off") if field.kind == "switch" else field.options
    return [Choice(f"/set {name} {word}", word) for word in words if word.startswith(start)]


@lru_cache(1)
def _on_disk(period: int) -> list[str]:
    """Looking through the folders is too slow for every key."""
    from chatui.engines.sources.partial_names import local_names

    try:
        return local_names()
    except ChatuiError:  # The picker tells of it.
        return []
