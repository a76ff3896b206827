"""Giving the mouse back to the terminal, for its own selection."""

from textual.app import App


class Mouse:
    def __init__(self, app: App[None]) -> None:
        self._app = app
        self.is_released = False

    def toggle(self) -> None:
        self.is_released = not self.is_released
        self.apply()

    def apply(self) -> None:
        # Textual has no public switch for this, and its headless driver has no mouse.
        switch = "_disable_mouse_support" if self.is_released else "_enable_mouse_support"
        getattr(self._app._driver, switch, lambda: None)()
