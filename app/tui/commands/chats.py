"""Commands on whole chats."""

from collections.abc import Callable
from dataclasses import dataclass

from chatui.app.session.session import Session
from chatui.app.tui.commands.group import CommandGroup, Unavailable, command
from chatui.app.tui.dialogs.chats import ChatLink, ChatList
from chatui.app.tui.focus import Focus
from chatui.app.tui.toolkit.dialog import OpenDialog
from chatui.app.tui.toolkit.input_dialog import TextDialog
from chatui.engines.core.paths import user_path


@dataclass(kw_only=True)
class ChatCommands(CommandGroup):
    heading = "Chats"
    session: Session
    focus: Focus
    open_dialog: OpenDialog
    flash: Callable[[str], None]

    @command("new", "Start a new chat", "ctrl+n")
    def new(self, _: str) -> None:
        self.session.open_chat(None)

    @command("chats", "Open or search your chats", "ctrl+o ctrl+f", argument="[WORDS]")
    def chats(self, words: str) -> None:
        def open_link(link: ChatLink) -> None:
            if message := self.session.open_message(link.chat_id, link.message_id):
                self.focus.to_match(message, link.match)

        self.open_dialog(ChatList(self.session, open_link, words))

    @command("rename", "Rename this chat", argument="[TITLE]")
    def rename(self, title: str) -> None:
        def rename_to(text: str) -> None:
            self.session.rename_chat(self.session.chat.id, text)

        if not self.session.chat.messages:
            raise Unavailable("A chat gets its title with its first message.")
        if title:
            rename_to(title)
        else:
            self.open_dialog(TextDialog("Rename the chat", self.session.chat.title, rename_to, replacing=True))

    @command("export", "Export as Markdown, HTML or JSON", "ctrl+x", argument="[FILE]")
    def export(self, name: str) -> None:
        from chatui.app.tui.dialogs.export import ExportDialog

        if not self.session.chat.messages:
            raise Unavailable("There is nothing to export yet.")
        store, chat = self.session.store, self.session.chat
        self.open_dialog(ExportDialog(store, chat, lambda path: self.flash(f"Exported to {path}"), name))

    @command("import", "Import a chat from a JSON file", argument="[FILE]")
    def import_chat(self, name: str) -> None:
        def import_from(path: str) -> None:
            self.session.import_chat(user_path(path))

        if name:
            import_from(name)
        else:
            about = "A chatui export, or a list of role/content messages."
            self.open_dialog(TextDialog("Import", "", import_from, about=about, hints=[("enter", "import", "enter")]))
