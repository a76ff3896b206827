"""Named sets of a system prompt and sampling settings."""

from collections.abc import Callable, Sequence

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.session.session import Session
from chatui.app.session.settings import PRESET_KEYS
from chatui.app.tui.toolkit.choice_list import Choice
from chatui.app.tui.toolkit.input_dialog import Question
from chatui.app.tui.toolkit.list_dialog import ListDialog
from chatui.engines.core.errors import ChatuiError


def apply_preset(session: Session, name: str, tell: Callable[[str], None]) -> None:
    presets = session.store.memory.presets()
    if name not in presets:
        raise ChatuiError(f"There is no preset {name!r}. /presets lists them.")
    session.change_settings({key: value for key, value in presets[name].items() if key in PRESET_KEYS})
    tell(f"Applied the preset “{name}”.")


class PresetList(ListDialog[tuple[str, bool]]):
    """A choice is a name, and whether to save under it."""

    def __init__(self, session: Session, tell: Callable[[str], None]) -> None:
        super().__init__(
            "Presets",
            self._use,
            placeholder="Filter, or type a name to save the present settings",
            empty="No presets yet. Type a name to save the system prompt and the sampling as one.",
            hints=[("enter", "choose", "enter"), ("^d", "delete", "ctrl+d")],
        )
        self._session = session
        self._tell = tell

    def find(self, query: str) -> Sequence[Choice[tuple[str, bool]]]:
        presets, name = self._session.store.memory.presets(), one_line(query, 40)
        choices = []
        for saved, values in sorted(presets.items()):
            shown = {key: values[key] for key in ("temperature", "system") if values.get(key) not in (None, "")}
            choices.append(Choice((saved, False), one_line(saved), formatting.settings(shown)))
        saving = Choice((name, True), f"{'Replace' if name in presets else 'Save as'} “{name}”", "the present settings")
        return [*(one for one in choices if name.casefold() in one.label.casefold()), *[saving] * bool(name)]

    def take_action(self, action: str) -> bool:
        if action != "ctrl+d" or not self.list.current or self.list.current.value[1]:
            return super().take_action(action)
        name = self.list.current.value[0]

        def delete() -> None:
            self._session.store.memory.save_preset(name, None)
            self.refill()

        self.app.push_screen(Question("Delete the preset?", f"“{name}” will be forgotten.", "delete", delete))
        return True

    def _use(self, choice: tuple[str, bool]) -> None:
        name, saves = choice
        if saves:
            self._session.store.memory.save_preset(name, {key: self._session.setting(key) for key in PRESET_KEYS})
            self._tell(f"{'Could not save' if self._session.store.backlog else 'Saved'} the preset “{name}”.")
        else:
            apply_preset(self._session, name, self._tell)
