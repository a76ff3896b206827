"""Commands on the model and its settings."""

import difflib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass

from chatui.app import formatting
from chatui.app.session.session import Session
from chatui.app.tui.commands.group import CommandGroup, Unavailable, command
from chatui.app.tui.dialogs.presets import PresetList, apply_preset
from chatui.app.tui.focus import Focus
from chatui.app.tui.picker import OpenPicker
from chatui.app.tui.settings_panel.fields import FIELDS, Field
from chatui.app.tui.toolkit.choice_list import Choice
from chatui.app.tui.toolkit.dialog import OpenDialog
from chatui.app.tui.toolkit.input_dialog import TextDialog
from chatui.app.tui.toolkit.list_dialog import ListDialog
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.model import Ability

_OTHER_VALUES = {"template": "a Jinja file", "device": "such as cuda:1"}  # These take more than the listed choices.


@dataclass(kw_only=True)
class ModelCommands(CommandGroup):
    heading = "Model and settings"
    session: Session
    focus: Focus
    open_dialog: OpenDialog
    open_picker: OpenPicker
    flash: Callable[[str], None]

    @command("model", "Choose a model", "ctrl+l", argument="[NAME]")
    def model(self, name: str) -> None:
        if name:
            self._use_model(name)
        else:
            self.open_picker(self._use_model, warning=stopping_warning(self.session))

    @command("chat-model", "Load the model that wrote this chat")
    def chat_model(self, _: str) -> None:
        if (name := self.session.chat.model) in (None, self.session.slot.name):
            raise Unavailable("This chat has no other model.")
        self._use_model(str(name))

    @command("unload", "Free the model's memory until the next message")
    def unload(self, _: str) -> None:
        self.session.unload_model()

    @command("settings", "Show or hide the settings", "ctrl+s f2")
    def settings(self, _: str) -> None:
        self.focus.toggle_panel()

    @command("system", "Write this chat's system prompt", argument="[TEXT]")
    def system(self, text: str) -> None:
        if text.strip():
            self.session.set_own_system(text.rstrip())
            self.flash("That is this chat's system prompt. The settings panel keeps one for new chats.")
            return
        about = "For this chat alone. The settings panel keeps one for new chats."
        present = str(self.session.setting("system"))
        self.open_dialog(TextDialog("System", present, self.session.set_own_system, about=about, multiline=True))

    @command("think", "Switch thinking on or off")
    def think(self, _: str) -> None:
        self._change("thinking")

    @command("template", "Switch the chat template", argument="[NAME]")
    def template(self, name: str) -> None:
        self._change("template", name.rstrip())

    @command("raw", "Switch raw completion on or off")
    def raw(self, _: str) -> None:
        self._change("raw")

    @command("set", "Change any setting", argument="[NAME] [VALUE]")
    def set(self, argument: str) -> None:
        name, _, text = argument.strip().removeprefix("parameter ").partition(" ")  # As Ollama writes it.
        if name:
            self._change(name, text)
        else:
            choices = [Choice(key, field.label, field.show(self.session.setting(key))) for key, field in FIELDS.items()]
            self.open_dialog(ListDialog("Change a setting", self._change, choices))

    @command("type-setting")
    def type_setting(self, argument: str) -> None:
        key, digit = argument.split()
        self._ask_for_text(FIELDS[key], digit)

    @command("presets", "Apply, save or delete a preset", argument="[NAME]")
    def presets(self, name: str) -> None:
        if name:
            apply_preset(self.session, name, self.flash)
        else:
            self.open_dialog(PresetList(self.session, self.flash))

    @command("reset", "Reset the sampling to the model's own", argument="[NAME]")
    def reset(self, name: str) -> None:
        session = self.session
        if name:
            key = _field(name).key
            session.change_settings({key: session.settings.default(key)})
        else:
            session.change_settings(asdict(session.settings.defaults))
            self.flash("Sampling is back to the model's own.")

    def with_nothing_to_do(self) -> Iterator[str]:
        slot = self.session.slot
        if not slot.model:
            yield "unload"
        elif Ability.THINKING_SWITCH not in slot.model.abilities:
            yield "think"
        if self.session.chat.model in (None, slot.name):
            yield "chat-model"

    def _use_model(self, name: str) -> None:
        self.session.notes.clear_errors()
        self.session.use_model(name)

    def _change(self, name: str, text: str = "") -> None:
        """Without `text`, a switch is toggled and any other setting is asked for."""
        field = _field(name)
        if field.kind == "switch":
            self._switch(field, text)
        elif text:
            self._assign(field, text)
        elif field.kind == "choice":
            self._ask_for_choice(field)
        else:
            self._ask_for_text(field)

    def _switch(self, field: Field, word: str) -> None:
        model = self.session.slot.model
        if field.key == "thinking" and model and Ability.THINKING_SWITCH not in model.abilities:
            raise Unavailable("This model's template has no switch for thinking.")
        value = field.parse(word) if word else not self._is_on(field)
        self.session.change_settings({field.key: value})
        self.flash(f"{field.label}: {formatting.setting_value(value)}")

    def _is_on(self, field: Field) -> bool:
        model, value = self.session.slot.model, self.session.setting(field.key)
        if value is not None:
            return bool(value)
        if field.key == "bf16" and model:
            return bool(model.info.bf16)
        if field.key == "thinking":
            return self.session.slot.will_think(self.session.conversation.replies.values) is not False
        return True

    def _assign(self, field: Field, text: str) -> None:
        value = field.parse(text)
        self.session.change_settings({field.key: value})
        if not self.focus.is_panel_shown:
            self.flash(f"{field.label}: {field.show(value)}")

    def _ask_for_choice(self, field: Field) -> None:
        def choose(option: str) -> None:
            if option:
                self._assign(field, option)
            else:
                self._ask_for_text(field)

        choices = [Choice(option, option) for option in field.options]
        if field.key in _OTHER_VALUES:
            choices.append(Choice("", "another…", _OTHER_VALUES[field.key]))
        present = field.show(self.session.setting(field.key))
        start = field.options.index(present) if present in field.options else len(choices)
        self.open_dialog(ListDialog(field.label, choose, choices, start=start))

    def _ask_for_text(self, field: Field, typed: str = "") -> None:
        multiline = field.kind in ("text", "lines")
        dialog = TextDialog(
            field.label,
            typed or field.as_text(self.session.setting(field.key)),
            lambda text: self._assign(field, text),
            about=field.about,
            multiline=multiline,
            replacing=not (multiline or typed),
        )
        self.open_dialog(dialog)


def stopping_warning(session: Session) -> str:
    if session.background.count("replying"):
        return "Another chat is still replying. Loading a model stops it, and keeps its text."
    return ""


def _field(name: str) -> Field:
    key = name.lower().replace("-", "_")
    if key not in FIELDS:
        nearest = difflib.get_close_matches(key, FIELDS, n=1, cutoff=0)[0]
        raise ChatuiError(f"There is no setting {name!r}. Did you mean {nearest!r}?")
    return FIELDS[key]
