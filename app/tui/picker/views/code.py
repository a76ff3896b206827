"""Choosing the Python code that a researcher's checkpoint runs with."""

from functools import partial
from pathlib import Path

from chatui.app.tui.picker.items import Item
from chatui.app.tui.picker.model_info import ModelInfo
from chatui.app.tui.picker.views.view import Navigator, PickerView, matching
from chatui.app.tui.toolkit.input_dialog import TextDialog
from chatui.engines.core.paths import user_path
from chatui.engines.sources.code_search import code_candidates, needs_code

_WARNING = "This Python code will run on your machine, with your rights. Choose only code that you trust."
_OTHER_SETTINGS = {
    "tokenizer": "bytes, a file, a Hub id or a class. Empty to look beside the checkpoint.",
    "config": "A file, or JSON, with the settings that the model is built with. Empty to take the checkpoint's.",
}


def open_checkpoint(navigator: Navigator, info: ModelInfo, file: Path) -> None:
    if needs_code(file):
        navigator.enter(CodeView(navigator, info, file))
    else:
        navigator.load(str(file))


class CodeView(PickerView):
    placeholder = "Filter, or type FILE[:CLASS]"

    def __init__(self, navigator: Navigator, info: ModelInfo, file: Path) -> None:
        super().__init__(f"The code that defines {file.name}")
        self._navigator = navigator
        self._info = info
        self._file = file
        self._name = str(file)
        self._candidates = list(dict.fromkeys(filter(None, [self._setting("code"), *code_candidates(file)])))
        self.status = "A checkpoint holds only weights."
        if not self._candidates:
            self.status += " No model code was found beside it."

    def find(self, query: str) -> list[Item]:
        def row(code: str, label: str, group: str) -> Item:
            return Item(
                name=code, label=label, group=group, about=_WARNING, verb="run it", action=partial(self._run, code)
            )

        found = [row(code, code.removeprefix(f"{self._file.parent}/"), "Model code") for code in self._candidates]
        if text := query.strip():
            return [*matching(found, text), row(str(self._file.parent / user_path(text)), text, "As typed")]
        for key, about in _OTHER_SETTINGS.items():
            label, note, action = f"{key.capitalize()}…", self._setting(key) or "automatic", partial(self._ask, key)
            found.append(Item(name=key, label=label, group="More", note=note, about=about, verb="set", action=action))
        return found

    def _setting(self, key: str) -> str:
        return getattr(self._info.options(self._name), key) or ""

    def _run(self, code: str) -> None:
        self._navigator.choose_setting(self._name, "code", code)
        self._navigator.load(self._name)

    def _ask(self, key: str) -> None:
        def accept(text: str) -> None:
            self._navigator.choose_setting(self._name, key, text.strip() or None)

        self._navigator.open_dialog(
            TextDialog(key.capitalize(), self._setting(key), accept, about=_OTHER_SETTINGS[key])
        )
