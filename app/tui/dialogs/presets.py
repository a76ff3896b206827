"""Named sets of a system prompt and sampling settings."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.session.session import Session
from chatui.app.tui.toolkit.choice_list import Choice
from chatui.app.tui.toolkit.input_dialog import ConfirmDialog
from chatui.app.tui.toolkit.list_dialog import ListDialog


def apply_preset(session: Session, name: str, flash: Callable[[str], None]) -> None:
    session.apply_preset(name)
    flash(f"Applied the preset “{name}”.")


class PresetChoice(NamedTuple):
    name: str
    saves: bool = False


class PresetList(ListDialog[PresetChoice]):
    def __init__(self, session: Session, flash: Callable[[str], None]) -> None:
        super().__init__(
            "Presets",
            self._use,
            placeholder="Filter, or type a name to save the present settings",
            empty="No presets yet. Type a name to save the system prompt and the sampling as one.",
            hints=[("enter", "choose", "enter"), ("^d", "delete", "ctrl+d")],
        )
        self._session = session
        self._flash = flash

    def find(self, query: str) -> Sequence[Choice[PresetChoice]]:
        presets, name = self._session.store.preferences.presets(), one_line(query, 40)
        choices = []
        for saved, values in sorted(presets.items()):
            shown = {key: values[key] for key in ("temperature", "system") if values.get(key) not in (None, "")}
            choices.append(Choice(PresetChoice(saved), one_line(saved), formatting.settings(shown)))
        choices = [one for one in choices if name.casefold() in one.label.casefold()]
        if name:
            verb = "Replace" if name in presets else "Save as"
            choices.append(Choice(PresetChoice(name, saves=True), f"{verb} “{name}”", "the present settings"))
        return choices

    def take_action(self, action: str) -> bool:
        if action != "ctrl+d" or not self.list.current or self.list.current.value.saves:
            return super().take_action(action)
        name = self.list.current.value.name

        def delete() -> None:
            self._session.store.preferences.save_preset(name, None)
            self.refill()

        self.app.push_screen(ConfirmDialog("Delete the preset?", f"“{name}” will be forgotten.", "delete", delete))
        return True

    def _use(self, choice: PresetChoice) -> None:
        name, saves = choice
        if saves:
            self._session.save_preset(name)
            self._flash(f"{'Could not save' if self._session.store.backlog else 'Saved'} the preset “{name}”.")
        else:
            apply_preset(self._session, name, self._flash)
