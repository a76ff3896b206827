"""Commands of a sweep: several replies to one message at once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from chatui.app import formatting
from chatui.app.session.attachments import prepare
from chatui.app.session.session import Session
from chatui.app.session.sweep import Sweep
from chatui.app.tui.chatlog.view import ChatLog
from chatui.app.tui.commands.group import CommandGroup, Unavailable, command
from chatui.app.tui.commands.messages import target
from chatui.app.tui.focus import Focus
from chatui.app.tui.sweep import arguments
from chatui.app.tui.toolkit.keymap import Keymap
from chatui.engines.core.errors import ChatuiError

USAGE = (
    "/sweep 3 answers the last message with three seeds, /sweep temperature 0.2 0.7 1.2 with three values of a "
    "setting, and /sweep presets NAME NAME with presets. A new message goes after a colon: /sweep 2: Name a colour."
)


@dataclass(kw_only=True)
class SweepCommands(CommandGroup):
    heading = "Several replies at once"
    session: Session
    keymap: Keymap
    log: ChatLog
    focus: Focus
    flash: Callable[[str], None]

    @command("sweep", "Get 2 to 4 replies side by side", "w", argument="[SETTING VALUES] [: MESSAGE]")
    def sweep(self, argument: str) -> None:
        session = self.session
        variants, text = arguments.parse(argument, session)
        if not session.slot.name:
            raise ChatuiError(f"A sweep needs a model. {self.keymap.label('model')} chooses one.")
        if text:
            session.conversation.submit(prepare(text), variants)
        elif self.log.branch:
            session.conversation.retry(target(self.log), variants)
        else:
            raise ChatuiError("There is no message to answer yet. Put one after a colon: /sweep 3: Name a colour.")
        self.focus.to_end()

    def with_nothing_to_do(self) -> Iterable[str]:
        return () if self.log.branch else ("sweep",)

    @command("next-reply", "Focus on the sweep's next reply", "tab right down", scope="sweep")
    def next_reply(self, _: str) -> None:
        self._focus_on(self._sweep.index + 1)

    @command("previous-reply", "Focus on its previous reply", "shift+tab left up", scope="sweep")
    def previous_reply(self, _: str) -> None:
        self._focus_on(self._sweep.index - 1)

    @command("focus-reply")
    def focus_reply(self, number: str) -> None:
        self._choose(number)

    @command("zoom", "Read the reply in focus in the chat, or go back", "f3", scope="sweep")
    def zoom(self, _: str) -> None:
        message = self._sweep.focused.reply.message
        if self.focus.on_log:
            self.focus.to_composer()
        else:
            self.focus.to_message(message)

    @command("keep", "Keep the reply in focus; the rest stay as branches", "enter", scope="sweep", argument="[NUMBER]")
    def keep(self, number: str) -> None:
        kept = self._choose(number)
        self.session.conversation.replies.keep_focused()
        self.focus.to_end()
        self.flash(f"Kept reply {kept}. The rest stay as branches.")

    @command("keep-settings", "Keep the reply and its settings", "ctrl+k", scope="sweep", argument="[NUMBER]")
    def keep_settings(self, number: str) -> None:
        kept = self._choose(number)
        changed = self.session.keep_with_settings()
        self.focus.to_end()
        if changed:
            self.flash(f"Kept reply {kept} and its settings: {formatting.settings(changed)}.")
        else:
            self.flash(f"Kept reply {kept}. Its settings are the present ones.")

    @property
    def _sweep(self) -> Sweep:
        if not self.session.sweep:
            raise Unavailable("There is no sweep here. /sweep starts one.")
        return self.session.sweep

    def _focus_on(self, index: int) -> None:
        self.session.conversation.replies.focus(index)

    def _choose(self, number: str) -> int:
        """Returns the number of the reply in focus, which is `number` if that is given."""
        if number:
            self._focus_on(self._index_of(number))
        return self._sweep.index + 1

    def _index_of(self, number: str) -> int:
        numbers = [str(index + 1) for index in range(len(self._sweep.entries))]
        if number not in numbers:
            raise ChatuiError(f"This sweep's replies are numbered 1 to {len(numbers)}.")
        return numbers.index(number)
