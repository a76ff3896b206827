"""Commands on the server that shares the app's model."""

from collections.abc import Callable
from dataclasses import dataclass

from chatui.app.config import SERVER_OPTIONS
from chatui.app.session.session import Session
from chatui.app.tui.commands.group import CommandGroup, Unavailable, command
from chatui.app.tui.toolkit.dialog import OpenDialog
from chatui.engines.core.model import Ability


@dataclass(kw_only=True)
class ServerCommands(CommandGroup):
    heading = "Server"
    session: Session
    open_dialog: OpenDialog
    flash: Callable[[str], None]
    copy: Callable[[str, str], None]
    wake: Callable[[], object]

    @command("serve", "Share the model with other programs, and list their requests", argument="[PORT|stop]")
    def serve(self, argument: str) -> None:
        from chatui.app.tui.dialogs.requests import RequestList

        session, argument = self.session, argument.strip()
        if argument in ("stop", "off"):
            if not session.sharing:
                raise Unavailable("The server is not running.")
            session.stop_serving()
            self.flash("The server has stopped.")
            return
        port = (
            SERVER_OPTIONS["port"].validated(int(argument) if argument.isdecimal() else argument) if argument else None
        )
        if session.sharing and port is not None:
            raise Unavailable(f"The server runs at {session.sharing.listener.url}. /serve stop ends it.")
        if not session.sharing:
            if not session.slot.name or (session.slot.model and Ability.LOCAL not in session.slot.model.abilities):
                raise Unavailable("Choose a model on this machine first.")
            session.start_serving(port, self.wake)
        self.open_dialog(RequestList(session, self.copy))
