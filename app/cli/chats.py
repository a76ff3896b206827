"""The commands that list, export, import, rename and delete saved chats."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from chatui.app import formatting
from chatui.app.cli import completion
from chatui.app.cli.reporter import Reporter
from chatui.app.config import read_config
from chatui.app.safe_text import one_line
from chatui.engines.core.paths import user_path
from chatui.engines.core.progress import Monitor

if TYPE_CHECKING:
    from chatui.app.store import Store


def _store() -> "Store":
    from chatui.app.store import Store

    return Store.open(Reporter(sys.stderr).notice)


@click.command("chats")
@click.option(
    "--search",
    metavar="TEXT",
    help="List only the chats that hold these words.",
)
@click.option("--json", "as_json", is_flag=True, help="Print an array of objects.")
def chats_command(search: str | None, as_json: bool) -> None:
    """List the saved chats, newest first."""
    from chatui.app.store.search import fold, matching_titles

    with _store() as store:
        hits = store.search(search).hits if search else []
        chats, pinned = store.chats(), set(store.preferences.pinned())
        if store.unwritable:
            Reporter(sys.stderr).notice(store.unwritable)
    excerpts = {hit.chat_id: one_line(hit.before + hit.match + hit.after, 100) for hit in reversed(hits)}
    if search:
        by_title = set(matching_titles(search, [fold(chat.title) for chat in chats]))
        chats = [chat for index, chat in enumerate(chats) if chat.id in excerpts or index in by_title]
    if as_json:
        rows = [
            {"id": chat.id, "title": chat.title, "updated": datetime.fromtimestamp(int(chat.updated), UTC).isoformat()}
            | {"pinned": chat.id in pinned}
            for chat in chats
        ]
        click.echo(json.dumps(rows, indent=2))
        return
    width = max((len(chat.id) for chat in chats), default=0)
    for chat in chats:
        updated = time.strftime("%Y-%m-%d %H:%M", time.localtime(chat.updated))
        click.echo(f"{chat.id:{width}}  {updated}  {one_line(chat.title)}")
        if chat.id in excerpts:
            click.echo(f"{'':{width + 2}}{excerpts[chat.id]}")
    if not chats:
        click.echo("No chat matches." if search else "There are no saved chats yet.", err=True)


@click.command("export")
@click.argument("chat_id", metavar="[ID]", required=False, shell_complete=completion.chats)
@click.option("--all", "everything", is_flag=True, help="Write every chat into the folder or .zip that -o names.")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["md", "json", "html"], case_sensitive=False),
    help="By default the output file's ending decides, or else md. With --all, json.",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    shell_complete=completion.files,
    help="Write to this file instead of standard output.",
)
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
def export_command(
    chat_id: str | None, everything: bool, format_name: str | None, output: str | None, force: bool
) -> None:
    """Write a saved chat as Markdown, JSON or one HTML page. ID may be `last`."""
    from chatui.app.transcripts.files import export_all, format_of, transcript, write_file

    path = user_path(output) if output and output != "-" else None
    if everything == (chat_id is not None):
        raise click.UsageError("Give either a chat's ID or --all.")
    if chat_id is None:
        if path is None:
            raise click.UsageError("--all needs -o with a folder or a .zip file.")
        with _store() as store, _reporting() as reporter:
            count = export_all(store, path, format_name or "json", Monitor(reporter), overwrite=force)
            reporter.write(f"Exported {formatting.count(count, 'chat')} to {path}.\n")
        return
    with _store() as store:
        text = transcript(store, store.load(chat_id.strip()), format_name or (path and format_of(path)) or "md")
    if path:
        write_file(path, text, overwrite=force)
    else:
        click.echo(text if sys.stdout.isatty() else text.encode(), nl=False)


@click.command("import")
@click.argument("file", shell_complete=completion.files)
def import_command(file: str) -> None:
    """Add the chats in a file, a folder or a zip, and print their ids.

    It reads the exports of chatui, ChatGPT, Claude, Open WebUI, LM Studio and llm, ShareGPT, and lists of messages.
    """
    from chatui.app.importing.importer import import_chats

    with _store() as store, _reporting() as reporter:
        imported = import_chats(store, user_path(file), Monitor(reporter))
        reporter.wipe()
        if len(imported.ids) == 1 or not sys.stdout.isatty():  # Thousands would only push the summary out of sight.
            click.echo("\n".join(imported.ids))
        reporter.write(f"{imported}\n")


@click.command("rename")
@click.argument("chat_id", metavar="ID", shell_complete=completion.chats)
@click.argument("words", metavar="TITLE", nargs=-1, required=True)
def rename_command(chat_id: str, words: tuple[str, ...]) -> None:
    """Give a saved chat a new title. ID may be `last`."""
    if not (title := one_line(" ".join(words))):
        raise click.UsageError("A title cannot be empty.")
    with _store() as store:
        store.rename(store.load(chat_id.strip()).id, title)


@click.command("delete")
@click.argument("chat_ids", metavar="ID...", nargs=-1, required=True, shell_complete=completion.chats)
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def delete_command(chat_ids: tuple[str, ...], yes: bool) -> None:
    """Erase saved chats for good, with all their branches and their KV caches. An ID may be `last`."""
    from chatui.engines.generation.saved_states import erase_states, states_folder

    folder = states_folder(read_config().values.get("cache_dir"))
    with _store() as store:
        chats = [store.load(chat_id.strip()) for chat_id in chat_ids]
        if not yes:
            if not sys.stdin.isatty():
                raise click.UsageError("Nobody can be asked here, so nothing was deleted. Add --yes.")
            titles = ", ".join(f"“{one_line(chat.title)}”" for chat in chats)
            if not click.confirm(f"Erase {titles} for good?", err=True):
                raise click.exceptions.Exit(1)
        for chat in chats:
            store.delete(chat.id)
            try:
                erase_states(folder, chat.id)
            except OSError as error:
                Reporter(sys.stderr).notice(f"Cannot erase the KV cache {error.filename}: {error.strerror}.")


@contextmanager
def _reporting() -> Iterator[Reporter]:
    reporter = Reporter(sys.stderr)
    try:
        yield reporter
    finally:
        reporter.wipe()
