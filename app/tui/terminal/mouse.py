"""Releasing the mouse to the terminal, so that the user can select text there."""

from textual.app import App

from chatui.app.tui.terminal.input import TerminalDriver


class Mouse:
    def __init__(self, app: App[None]) -> None:
        self._app = app
        self.is_released = False

    def toggle(self) -> None:
        self.is_released = not self.is_released
        self.apply()

    def apply(self) -> None:
        # Private API, pinned by test_textual_internals.py: Textual's public switch for the mouse works only at launch.
        driver = self._app._driver
        if not isinstance(driver, TerminalDriver):  # The headless driver has no mouse.
            return
        if self.is_released:
            driver._disable_mouse_support()
        else:
            driver._enable_mouse_support()
