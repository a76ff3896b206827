"""What a command acts on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chatui.app.store.records import ChatMessage
from chatui.app.tui.toolkit.command import Unavailable

if TYPE_CHECKING:
    from chatui.app.tui.screen import ChatScreen


def target(screen: ChatScreen, role: str | None = None) -> ChatMessage:
    """The selected message, or else the last one, of `role` if that is given."""
    log = screen.chat_log
    if message := log.selected or next((one for one in reversed(log.branch) if role in (None, one.role)), None):
        return message
    raise Unavailable("There is no message for that yet.")


def reply_in_view(screen: ChatScreen) -> ChatMessage:
    message = target(screen, "assistant")
    if message.role != "assistant":
        raise Unavailable("Select a reply for that.")
    return message


def need_model(screen: ChatScreen) -> None:
    if not screen.session.slot.name:
        raise Unavailable(f"Choose a model first: {screen.keymap.label('model')}")
