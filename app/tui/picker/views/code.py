"""Choosing the Python code that a researcher's checkpoint runs with."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from chatui.app.tui.picker.items import Item
from chatui.app.tui.picker.views.view import View, matching
from chatui.app.tui.toolkit.input_dialog import TextDialog
from chatui.engines.core.paths import user_path
from chatui.engines.sources.code_search import code_candidates, needs_code

if TYPE_CHECKING:
    from chatui.app.tui.picker.dialog import ModelPicker

_WARNING = "This Python code will run on your machine, with your rights. Choose only code that you trust."
_PARTS = {
    "tokenizer": "bytes, a file, a Hub id or a class. Empty to look beside the checkpoint.",
    "config": "A file, or JSON, with the settings that the model is built with. Empty to take the checkpoint's.",
}


def open_checkpoint(picker: ModelPicker, file: Path) -> None:
    if needs_code(file):
        picker.enter(CodeView(picker, file))
    else:
        picker.load(str(file))


class CodeView(View):
    placeholder = "Filter, or type FILE[:CLASS]"

    def __init__(self, picker: ModelPicker, file: Path) -> None:
        super().__init__(picker, f"The code that defines {file.name}")
        self._file, self._name = file, str(file)
        self._candidates = list(dict.fromkeys(filter(None, [self._setting("code"), *code_candidates(file)])))
        self.status = "A checkpoint holds only weights." + " No model code lies beside it." * (not self._candidates)

    def find(self, query: str) -> list[Item]:
        def row(code: str, label: str, group: str) -> Item:
            return Item(
                name=code, label=label, group=group, about=_WARNING, verb="run it", action=partial(self._run, code)
            )

        found = [row(code, code.removeprefix(f"{self._file.parent}/"), "Model code") for code in self._candidates]
        if text := query.strip():
            return [*matching(found, text), row(str(self._file.parent / user_path(text)), text, "As typed")]
        for key, about in _PARTS.items():
            label, note, action = f"{key.capitalize()}…", self._setting(key) or "automatic", partial(self._ask, key)
            found.append(Item(name=key, label=label, group="More", note=note, about=about, verb="set", action=action))
        return found

    def _setting(self, key: str) -> str:
        return getattr(self.knowledge.options(self._name), key) or ""

    def _run(self, code: str) -> None:
        self.picker.choose_setting(self._name, "code", code)
        self.picker.load(self._name)

    def _ask(self, key: str) -> None:
        def accept(text: str) -> None:
            self.picker.choose_setting(self._name, key, text.strip() or None)

        self.picker.app.push_screen(TextDialog(key.capitalize(), self._setting(key), accept, about=_PARTS[key]))
