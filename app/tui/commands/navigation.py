"""Commands that move the focus, the selection and the view."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chatui.app.tui.toolkit.command import Group

if TYPE_CHECKING:
    from chatui.app.tui.screen import ChatScreen

group = Group("Moving around")


@group.command("stop", "Stop the reply or the load; go back", "escape")
def stop(screen: ChatScreen, _: str) -> None:
    session = screen.session
    if screen.focused is screen.panel:
        screen.leave_panel()
    elif screen.chat_log.inspection:
        screen.inspect(None)
    elif screen.focused is screen.chat_log:
        screen.set_focus(screen.composer)
    else:
        session.stop()


@group.command("select", "Select a message, or go back to writing", "tab shift+tab")
def switch_focus(screen: ChatScreen, _: str) -> None:
    log = screen.chat_log
    if screen.focused is screen.panel:
        screen.set_focus(screen.main_widget)
    elif screen.focused is log:
        screen.inspect(None)
        screen.set_focus(screen.composer)
    else:
        log.selected = log.last_in_view()
        screen.set_focus(log)


def _declare_selection(name: str, title: str, keys: str, step: int) -> None:
    @group.command(name, title, keys, scope="log")
    def move(screen: ChatScreen, _: str) -> None:
        log = screen.chat_log
        if log.selected:
            log.select(log.branch[min(max(log.branch.index(log.selected) + step, 0), len(log.branch) - 1)])
        if step > len(log.branch):
            log.follow()


_declare_selection("previous-message", "Select the previous message", "up k", -1)
_declare_selection("next-message", "Select the next message", "down j", 1)
_declare_selection("first-message", "Select the first message", "home", -(10**9))
_declare_selection("last-message", "Select the last message", "end", 10**9)


@group.command("page-up", "Scroll up", "pageup")
def page_up(screen: ChatScreen, _: str) -> None:
    screen.chat_log.viewport.scroll(2 - screen.chat_log.size.height)


@group.command("page-down", "Scroll down", "pagedown")
def page_down(screen: ChatScreen, _: str) -> None:
    screen.chat_log.viewport.scroll(screen.chat_log.size.height - 2)


@group.command("bottom", "Scroll to the end, and follow the reply", "ctrl+end")
def bottom(screen: ChatScreen, _: str) -> None:
    screen.chat_log.follow()
