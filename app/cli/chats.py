"""The commands that list, export and import saved chats."""

import json
import sys
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from chatui.app.cli import completion
from chatui.app.cli.reporter import Reporter
from chatui.app.safe_text import one_line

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
    from chatui.app.store.search import is_in_title

    with _store() as store:
        hits = store.search(search).hits if search else []
        chats = store.chats()
        if store.unwritable:
            Reporter(sys.stderr).notice(store.unwritable)
    excerpts = {hit.chat_id: one_line(hit.before + hit.match + hit.after, 100) for hit in reversed(hits)}
    if search:
        chats = [chat for chat in chats if chat.id in excerpts or is_in_title(search, chat.title)]
    if as_json:
        rows = [
            {"id": chat.id, "title": chat.title, "updated": datetime.fromtimestamp(int(chat.updated), UTC).isoformat()}
            for chat in chats
        ]
        click.echo(json.dumps(rows, indent=2))
        return
    for chat in chats:
        click.echo(
            f"{chat.id}  {time.strftime('%Y-%m-%d %H:%M', time.localtime(chat.updated))}  {one_line(chat.title)}"
        )
        if chat.id in excerpts:
            click.echo(f"{'':10}{excerpts[chat.id]}")
    if not chats:
        click.echo("No chat matches." if search else "There are no saved chats yet.", err=True)


@click.command("export")
@click.argument("chat_id", metavar="ID", shell_complete=completion.chats)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["md", "json", "html"], case_sensitive=False),
    help="By default the output file's ending decides, or else md.",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    shell_complete=completion.files,
    help="Write to this file instead of standard output.",
)
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
def export_command(chat_id: str, format_name: str | None, output: str | None, force: bool) -> None:
    """Write a saved chat as Markdown, JSON or one HTML page."""
    from chatui.app.transcripts.files import format_of, transcript, write_file
    from chatui.engines.core.paths import user_path

    path = user_path(output) if output and output != "-" else None
    with _store() as store:
        text = transcript(store, store.load(chat_id.strip()), format_name or (path and format_of(path)) or "md")
    if path:
        write_file(path, text, overwrite=force)
    else:
        click.echo(text if sys.stdout.isatty() else text.encode(), nl=False)


@click.command("import")
@click.argument("file", shell_complete=completion.files)
def import_command(file: str) -> None:
    """Save a JSON export, or a JSON list of role/content messages, as a chat, and print its id."""
    from chatui.app.transcripts.files import import_file
    from chatui.engines.core.paths import user_path

    with _store() as store:
        click.echo(import_file(store, user_path(file)).id)
