"""Commands on the model and its settings."""

from __future__ import annotations

import difflib
from dataclasses import asdict
from typing import TYPE_CHECKING

from chatui.app import formatting
from chatui.app.tui.dialogs.presets import PresetList, apply_preset
from chatui.app.tui.picker import open_picker
from chatui.app.tui.settings_panel.fields import FIELDS, Field
from chatui.app.tui.toolkit.choice_list import Choice
from chatui.app.tui.toolkit.command import Group, Unavailable
from chatui.app.tui.toolkit.input_dialog import TextDialog
from chatui.app.tui.toolkit.list_dialog import ListDialog
from chatui.engines.core.errors import ChatuiError

if TYPE_CHECKING:
    from chatui.app.tui.screen import ChatScreen

group = Group("Model and settings")
_SWITCH_WORDS = {"on": True, "true": True, "off": False, "false": False}


@group.command("model", "Choose a model", "ctrl+l", argument="[NAME]")
def model(screen: ChatScreen, name: str) -> None:
    if name:
        screen.session.use_model(name)
    else:
        open_picker(screen.downloads, screen.session.use_model)


@group.command("unload", "Free the model's memory until the next message")
def unload(screen: ChatScreen, _: str) -> None:
    screen.session.stop()
    screen.session.slot.unload()


@group.command("settings", "Show or hide the settings", "ctrl+s f2")
def settings(screen: ChatScreen, _: str) -> None:
    panel = screen.panel
    panel.display = screen.focused is not panel
    screen.set_focus(panel if panel.display else screen.main_widget)


@group.command("system", "Write the system prompt", argument="[TEXT]")
def system(screen: ChatScreen, text: str) -> None:
    change(screen, f"system {text}")


@group.command("think", "Switch thinking on or off")
def think(screen: ChatScreen, _: str) -> None:
    change(screen, "thinking")


@group.command("template", "Switch the chat template", argument="[NAME]")
def template(screen: ChatScreen, name: str) -> None:
    change(screen, f"template {name}")


@group.command("raw", "Switch raw completion on or off")
def raw(screen: ChatScreen, _: str) -> None:
    change(screen, "raw")


@group.command("set", "Change any setting", argument="[NAME] [VALUE]")
def change(screen: ChatScreen, argument: str) -> None:
    session = screen.session
    name, _, text = argument.strip().partition(" ")
    if not name:
        choices = [Choice(key, field.label, field.show(session.setting(key))) for key, field in FIELDS.items()]
        screen.app.push_screen(ListDialog("Change a setting", lambda key: change(screen, key), choices))
        return
    field = _field(name)
    if field.kind == "switch":
        _switch(screen, field, text)
    elif text:
        _assign(screen, field, text)
    elif field.kind == "choice":
        _offer(screen, field)
    else:
        _ask(screen, field)


@group.command("type-setting")
def type_setting(screen: ChatScreen, argument: str) -> None:
    key, digit = argument.split()
    _ask(screen, FIELDS[key], digit)


@group.command("presets", "Apply, save or delete a preset", argument="[NAME]")
def presets(screen: ChatScreen, name: str) -> None:
    if name:
        apply_preset(screen.session, name, screen.flash)
    else:
        screen.app.push_screen(PresetList(screen.session, screen.flash))


@group.command("reset", "Reset the sampling to the model's own", argument="[NAME]")
def reset(screen: ChatScreen, name: str) -> None:
    session = screen.session
    if name:
        key = _field(name).key
        session.change_settings({key: session.settings.default(key)})
    else:
        session.change_settings(asdict(session.settings.defaults))
        screen.flash("Sampling is back to the model's own.")


def _field(name: str) -> Field:
    key = name.lower().replace("-", "_")
    if key not in FIELDS:
        nearest = difflib.get_close_matches(key, FIELDS, n=1, cutoff=0)[0]
        raise ChatuiError(f"There is no setting {name!r}. Did you mean {nearest!r}?")
    return FIELDS[key]


def _switch(screen: ChatScreen, field: Field, word: str) -> None:
    loaded, value = screen.session.slot.model, screen.session.setting(field.key)
    if field.key == "thinking" and loaded and not loaded.can_switch_thinking:
        raise Unavailable("This model's template has no switch for thinking.")
    if value is None:
        value = loaded.info.bf16 if loaded and field.key == "bf16" else True
    value = _SWITCH_WORDS[word.lower()] if word.lower() in _SWITCH_WORDS else field.parse(word) if word else not value
    screen.session.change_settings({field.key: value})
    screen.flash(f"{field.label}: {formatting.setting_value(value)}")


def _assign(screen: ChatScreen, field: Field, text: str) -> None:
    value = field.parse(text)
    if field.key == "template" and value:
        from chatui.engines.text.template import named_template

        named_template(str(value))
    screen.session.change_settings({field.key: value})
    if not screen.panel.display:
        screen.flash(f"{field.label}: {field.show(value)}")


def _offer(screen: ChatScreen, field: Field) -> None:
    choices = [Choice(option, option) for option in field.options]
    if field.key in ("template", "device"):
        choices.append(Choice("", "another…", "a Jinja file" if field.key == "template" else "such as cuda:1"))
    present = field.show(screen.session.setting(field.key))
    start = field.options.index(present) if present in field.options else len(choices)

    def choose(option: str) -> None:
        if option:
            _assign(screen, field, option)
        else:
            _ask(screen, field)

    screen.app.push_screen(ListDialog(field.label, choose, choices, start=start))


def _ask(screen: ChatScreen, field: Field, typed: str = "") -> None:
    lines = field.kind in ("text", "lines")
    dialog = TextDialog(
        field.label,
        typed or field.as_text(screen.session.setting(field.key)),
        lambda text: _assign(screen, field, text),
        about=field.about,
        lines=lines,
        replacing=not (lines or typed),
    )
    screen.app.push_screen(dialog)
