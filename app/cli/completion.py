"""What Tab offers in a shell. Whatever goes wrong here must offer less, and never print over the prompt."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import click
from click.shell_completion import CompletionItem

from chatui.engines.core.errors import ChatuiError

Completer = Callable[[click.Context, click.Parameter | None, str], list[CompletionItem]]


def one_of(words: Sequence[str] = (), *, or_file: bool = False) -> Completer:
    def complete(_context: click.Context, _parameter: click.Parameter | None, typed: str) -> list[CompletionItem]:
        found = [CompletionItem(word) for word in words if word.startswith(typed)]
        if or_file and not found:
            return [CompletionItem(typed, type="file")]
        return found

    return complete


def models(context: click.Context, parameter: click.Parameter | None, typed: str) -> list[CompletionItem]:
    from chatui.engines.sources.catalogue import models_on_disk
    from chatui.engines.sources.catalogue.folders import added_folders

    names: list[str] = []
    with suppress(ChatuiError):
        names = [model.name for model in models_on_disk(added_folders()) if not model.name.startswith("/")]
    return one_of([name for name in names if name.isprintable()], or_file=True)(context, parameter, typed)


def chats(_context: click.Context, _parameter: click.Parameter | None, typed: str) -> list[CompletionItem]:
    from chatui.app.safe_text import one_line
    from chatui.app.store import Store

    with suppress(ChatuiError), Store.open() as store:
        return [
            CompletionItem(chat.id, help=one_line(chat.title)) for chat in store.chats() if chat.id.startswith(typed)
        ]
    return []


files = one_of(or_file=True)
