"""Commands on whole chats."""

from collections.abc import Callable, Iterator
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

    @command("clear", "Start a new chat with this system prompt")
    def clear(self, _: str) -> None:
        system = self.session.chat.system
        self.session.open_chat(None)
        self.session.set_own_system(system)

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

    @command("import", "Import chats from chatui or another program", argument="[PATH]")
    def import_chats(self, name: str) -> None:
        def import_from(path: str) -> None:
            self.session.start_import(user_path(path))

        if name:
            import_from(name)
        else:
            about = "A file, folder or zip from chatui, ChatGPT, Claude, Open WebUI, LM Studio or llm, or ShareGPT."
            self.open_dialog(TextDialog("Import", "", import_from, about=about, hints=[("enter", "import", "enter")]))

    @command("save", "Name this chat, or write it to a file", argument="[TITLE|FILE]")
    def save(self, name: str) -> None:
        from chatui.app.transcripts.files import format_of

        chat = self.session.chat
        if not chat.messages:
            raise Unavailable("There is nothing to save yet.")
        if format_of(user_path(name)):
            self.handlers()["export"](name)
            return
        self.flash("Saved as a chat." if chat.is_temporary else "Saved. Every chat is, as you write.")
        self.session.conversation.save_if_temporary()
        if name.strip():
            self.session.rename_chat(chat.id, name)

    @command("pin", "Pin this chat to the top of the list, or unpin it")
    def pin(self, _: str) -> None:
        chat, preferences = self.session.chat, self.session.store.preferences
        if not chat.messages:
            raise Unavailable("There is nothing to pin yet.")
        self.session.conversation.save_if_temporary()
        preferences.toggle_pin(chat.id)
        self.flash("Pinned." if chat.id in preferences.pinned() else "Unpinned.")

    @command("summarize", "Let a summary take the chat's place in the context", argument="[WHAT TO KEEP]")
    def summarize(self, wishes: str) -> None:
        if "summarize" in self.with_nothing_to_do():
            raise Unavailable("That needs a model, and a chat whose reply has ended.")
        self.focus.to_end()
        self.session.conversation.summarize(wishes)

    def with_nothing_to_do(self) -> Iterator[str]:
        session = self.session
        if not session.chat.messages:
            yield from ("rename", "export", "save", "pin")
        if len(session.chat.branch()) < 2 or session.conversation.is_active or not session.slot.name:
            yield "summarize"
