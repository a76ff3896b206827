"""Commands on whole chats."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chatui.app.tui.dialogs.chats import ChatList, Target, rename
from chatui.app.tui.toolkit.command import Group, Unavailable
from chatui.app.tui.toolkit.input_dialog import TextDialog
from chatui.engines.core.paths import user_path

if TYPE_CHECKING:
    from chatui.app.tui.screen import ChatScreen

group = Group("Chats")


@group.command("new", "Start a new chat", "ctrl+n")
def new(screen: ChatScreen, _: str) -> None:
    screen.session.open_chat(None)


@group.command("chats", "Open or search your chats", "ctrl+o ctrl+f", argument="[WORDS]")
def chats(screen: ChatScreen, words: str) -> None:
    def open_target(target: Target) -> None:
        session, log = screen.session, screen.chat_log
        session.open_chat(target.chat_id)
        screen.sync()
        if message := session.chat.messages.get(target.message_id or ""):
            if message not in log.branch:
                session.stop_reply()
                session.chat.show(message)
            screen.select(message)
            log.jump_to(message, target.match)

    screen.app.push_screen(ChatList(screen.session, open_target, words))


@group.command("rename", "Rename this chat", argument="[TITLE]")
def rename_chat(screen: ChatScreen, title: str) -> None:
    session = screen.session
    if not session.chat.messages:
        raise Unavailable("A chat gets its title with its first message.")
    if title:
        rename(session, session.chat.id, title)
    else:
        accept = lambda text: rename(session, session.chat.id, text)  # noqa: E731
        screen.app.push_screen(TextDialog("Rename the chat", session.chat.title, accept, replacing=True))


@group.command("export", "Export as Markdown, HTML or JSON", "ctrl+x", argument="[FILE]")
def export(screen: ChatScreen, name: str) -> None:
    from chatui.app.tui.dialogs.export import ExportDialog

    if not screen.session.chat.messages:
        raise Unavailable("There is nothing to export yet.")
    screen.app.push_screen(ExportDialog(screen.session, lambda path: screen.flash(f"Exported to {path}"), name))


@group.command("import", "Import a chat from a JSON file", argument="[FILE]")
def import_chat(screen: ChatScreen, name: str) -> None:
    from chatui.app.transcripts.files import import_file

    def read(name: str) -> None:
        screen.session.open_chat(import_file(screen.session.store, user_path(name)).id)

    if name:
        read(name)
    else:
        about = "A chatui export, or a list of role/content messages."
        screen.app.push_screen(TextDialog("Import", "", read, about=about, hints=[("enter", "import", "enter")]))
