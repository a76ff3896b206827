"""The rows for servers and their models, and adding a server."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from chatui.app.tui.picker.items import Item
from chatui.app.tui.toolkit.input_dialog import TextDialog
from chatui.engines.backends.remote.endpoints import Endpoint, add_endpoint, base_url, is_server_address
from chatui.engines.backends.remote.model_list import ServedModel, last_known_models
from chatui.engines.core.errors import ChatuiError
from chatui.engines.planning.profile import Profile

if TYPE_CHECKING:
    from chatui.app.tui.picker.dialog import ModelPicker

_KEY_ABOUT = "The name of the environment variable that holds the key, such as LAB_API_KEY. Empty if it needs none."


def items(picker: ModelPicker, endpoints: Sequence[Endpoint], recent: Sequence[str]) -> Iterator[Item]:
    listed, cache_dir = set(), picker.knowledge.options().cache_dir
    for endpoint in endpoints:
        answer, group = picker.knowledge.served(endpoint), f"Server {endpoint.name}"
        models = answer if isinstance(answer, list) else last_known_models(endpoint, cache_dir) or []
        if isinstance(answer, ChatuiError) or not models:
            note = "asking…" if answer is None else "no models" if isinstance(answer, list) else "cannot list"
            about = "" if isinstance(answer, list) else str(answer or "")
            row = partial(Item, name=endpoint.url, label=endpoint.url, group=group, endpoint=endpoint)
            yield row(note=note, about=about, verb="ask again", action=partial(picker.ask_again, row()))
        for model in models:
            listed.add(f"{endpoint.url}#{model.id}")
            yield _model_item(endpoint, model, group)
    for name in recent:
        if is_server_address(name) and name not in listed:
            url, _, model_id = name.partition("#")
            yield _model_item(Endpoint(url), ServedModel(model_id), "Servers used lately")


def typed(picker: ModelPicker, text: str, group: str) -> Iterator[Item]:
    if "#" in text:
        yield Item(name=text, label=text, group=group, about="Your messages will be sent to this server.")
    about = "Its models will be listed here with the rest."
    action = partial(ask_for_key, picker, text)
    yield Item(name="server", label="Add this server…", group=group, about=about, verb="add", action=action)


def ask_for_address(picker: ModelPicker) -> None:
    def accept(address: str) -> None:
        picker.app.call_later(ask_for_key, picker, base_url(address))

    about = "The address of its API, which usually ends in /v1. Ollama's is http://localhost:11434/v1."
    hints = [("enter", "next", "enter")]
    picker.app.push_screen(
        TextDialog("Add a server", "http://localhost:8000/v1", accept, about=about, replacing=True, hints=hints)
    )


def ask_for_key(picker: ModelPicker, address: str) -> None:
    def accept(variable: str) -> None:
        picker.show_server(add_endpoint(url, variable))

    url = base_url(address)
    picker.app.push_screen(TextDialog(f"Key variable for {url}", "", accept, about=_KEY_ABOUT))


def _model_item(endpoint: Endpoint, model: ServedModel, group: str) -> Item:
    key = f", with the key in {endpoint.key_env}" if endpoint.key_env else ""
    return Item(
        name=f"{endpoint.url}#{model.id}",
        label=model.id,
        group=group,
        note=f"↗ {endpoint.host}",
        about=f"Your messages will be sent to {endpoint.url}{key}.",
        profile=Profile(engine="remote", context=model.context),
        endpoint=endpoint if endpoint.name else None,
    )
