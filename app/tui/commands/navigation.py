"""Commands that move the focus, the selection and the view."""

from collections.abc import Iterator
from dataclasses import dataclass

from chatui.app.session.session import Session
from chatui.app.tui.chatlog.view import ChatLog
from chatui.app.tui.commands.group import CommandGroup, command
from chatui.app.tui.focus import Focus
from chatui.app.tui.sweep.view import SweepView

_PAGE_OVERLAP = 2


@dataclass(kw_only=True)
class NavigationCommands(CommandGroup):
    heading = "Moving around"
    log: ChatLog
    sweep_view: SweepView
    focus: Focus
    session: Session

    @command("stop", "Stop the reply or the load; go back", "escape")
    def stop(self, _: str) -> None:
        if self.focus.on_panel:
            self.focus.leave_panel()
        elif self.focus.is_inspecting or self.focus.on_log:
            self.focus.to_composer()
        else:
            if not self.session.can_stop:
                self.session.notes.clear_errors()
            self.session.stop()

    @command("select", "Select a message, or go back to writing", "tab shift+tab")
    def select(self, _: str) -> None:
        if self.focus.on_panel:
            self.focus.to_chat()
        elif self.focus.on_log:
            self.focus.to_composer()
        else:
            self.log.selected = self.log.last_in_view()
            self.focus.to_log()

    @command("previous-message", "Select the previous message", "up k", scope="log")
    def previous_message(self, _: str) -> None:
        self._move_selection(-1)

    @command("next-message", "Select the next message", "down j", scope="log")
    def next_message(self, _: str) -> None:
        self._move_selection(1)

    @command("first-message", "Select the first message", "home", scope="log")
    def first_message(self, _: str) -> None:
        self._move_selection(-len(self.log.branch))

    @command("last-message", "Select the last message", "end", scope="log")
    def last_message(self, _: str) -> None:
        self._move_selection(len(self.log.branch))
        self.log.follow()

    @command("page-up", "Scroll up", "pageup")
    def page_up(self, _: str) -> None:
        self._page(-1)

    @command("page-down", "Scroll down", "pagedown")
    def page_down(self, _: str) -> None:
        self._page(1)

    @command("bottom", "Scroll to the end, and follow the reply", "ctrl+end")
    def bottom(self, _: str) -> None:
        (self.sweep_view.focused_pane or self.log).follow()

    def with_nothing_to_do(self) -> Iterator[str]:
        if not self.log.branch:
            yield from ("select", "page-up", "page-down", "bottom")
        if not self.session.can_stop:
            yield "stop"

    def _page(self, direction: int) -> None:
        if pane := self.sweep_view.focused_pane:
            pane.page(direction)
        else:
            self.log.viewport.scroll(direction * (self.log.size.height - _PAGE_OVERLAP))

    def _move_selection(self, step: int) -> None:
        branch, selected = self.log.branch, self.log.selected
        if selected:
            index = branch.index(selected) + step
            self.log.select(branch[min(max(index, 0), len(branch) - 1)])
