"""The rows for servers and their models, and adding a server."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from chatui.app.tui.picker.items import Item
from chatui.app.tui.picker.model_info import ModelInfo
from chatui.app.tui.picker.views.view import Navigator
from chatui.app.tui.toolkit.input_dialog import TextDialog
from chatui.engines.backends.remote.endpoints import Endpoint, add_endpoint, base_url, is_server_address
from chatui.engines.backends.remote.model_list import ServedModel, last_known_models
from chatui.engines.core.errors import ChatuiError
from chatui.engines.planning.profile import Profile

_KEY_ABOUT = "The name of the environment variable that holds the key, such as LAB_API_KEY. Empty if it needs none."


def server_items(info: ModelInfo, endpoints: Sequence[Endpoint], recent: Sequence[str]) -> Iterator[Item]:
    listed, cache_dir = set(), info.options().cache_dir
    for endpoint in endpoints:
        answer, group = info.served(endpoint), _group(endpoint)
        models = answer if isinstance(answer, list) else last_known_models(endpoint, cache_dir) or []
        if isinstance(answer, ChatuiError):
            yield _status_item(info, endpoint, "cannot list", str(answer))
        elif not models:
            yield _status_item(info, endpoint, "asking…" if answer is None else "no models")
        for model in models:
            listed.add(f"{endpoint.url}#{model.id}")
            yield _model_item(endpoint, model, group)
    for name in recent:
        if is_server_address(name) and name not in listed:
            url, _, model_id = name.partition("#")
            yield _model_item(Endpoint(url), ServedModel(model_id), "Servers used lately")


def typed_address_items(navigator: Navigator, text: str, group: str) -> Iterator[Item]:
    if "#" in text:
        yield Item(name=text, label=text, group=group, about="Your messages will be sent to this server.")
    about = "Its models will be listed here with the rest."
    action = partial(_ask_for_key, navigator, text)
    yield Item(name="server", label="Add this server…", group=group, about=about, verb="add", action=action)


def add_server(navigator: Navigator) -> None:
    def accept(address: str) -> None:
        url = base_url(address)  # If this raises, the dialog stays open and shows why.
        dialog.close()
        _ask_for_key(navigator, url)

    about = "The address of its API, which usually ends in /v1. Ollama's is http://localhost:11434/v1."
    hints = [("enter", "next", "enter")]
    dialog = TextDialog("Add a server", "http://localhost:8000/v1", accept, about=about, replacing=True, hints=hints)
    navigator.open_dialog(dialog)


def _ask_for_key(navigator: Navigator, address: str) -> None:
    def accept(variable: str) -> None:
        navigator.go_home(_group(add_endpoint(url, variable)))

    url = base_url(address)
    navigator.open_dialog(TextDialog(f"Key variable for {url}", "", accept, about=_KEY_ABOUT))


def _group(endpoint: Endpoint) -> str:
    return f"Server {endpoint.name}"


def _status_item(info: ModelInfo, endpoint: Endpoint, note: str, about: str = "") -> Item:
    """Stands in for the models of a server that has listed none."""
    item = Item(name=endpoint.url, label=endpoint.url, group=_group(endpoint), endpoint=endpoint)
    return replace(item, note=note, about=about, verb="ask again", action=partial(info.ask_again, item))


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
