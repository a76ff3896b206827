"""The themes, and what each style name stands for in them."""

from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.strip import Strip
from textual.theme import Theme

from chatui.app.tui.toolkit.rows import Row

DARK = Theme(
    name="dark",
    primary="#82aaff",
    secondary="#c3a1f2",
    accent="#82aaff",
    success="#9ccf8f",
    warning="#e5b574",
    error="#f0868e",
    foreground="#d8dae0",
    background="#17181c",
    surface="#1e2025",
    panel="#1e2025",
    variables={"input-cursor-background": "#82aaff", "input-cursor-foreground": "#17181c"},
)
LIGHT = Theme(
    name="light",
    primary="#2f62c8",
    secondary="#8347c2",
    accent="#2f62c8",
    success="#2c7a45",
    warning="#9c5410",
    error="#c0303c",
    foreground="#26282e",
    background="#fafafa",
    surface="#f0f0f1",
    panel="#f0f0f1",
    dark=False,
    variables={"input-cursor-background": "#2f62c8", "input-cursor-foreground": "#fafafa"},
)
COLOURLESS = "ansi-dark"

# With the terminal's own colours, or none, nothing can be blended: these keep each meaning visible.
_TERMINAL_STYLES = {
    "text": "not dim",
    "muted": "dim",
    "faint": "dim",
    "accent": "not dim blue",
    "second": "not dim magenta",
    "good": "not dim green",
    "warn": "not dim yellow",
    "bad": "not dim red",
    "on-tint": "none",
    "on-choice": "reverse",
    "heat1": "italic",
    "heat2": "underline",
    "heat3": "bold underline yellow",
    "heat4": "bold reverse yellow",
}


class ThemeStyles(dict[str, Style]):
    """Maps style names, such as "muted italic", to a Rich style on one background."""

    def __init__(self, theme: Theme, background: Color) -> None:
        self.background = background
        if theme.ansi:
            self._base = Style(color="default", bgcolor="default")
            self._named = {name: Style.parse(style) for name, style in _TERMINAL_STYLES.items()}
            return
        text = Color.parse(theme.foreground) if theme.foreground else background.get_contrast_text(1)
        accent, second, good, warn, bad = (
            Color.parse(colour or theme.primary)
            for colour in (theme.primary, theme.secondary, theme.success, theme.warning, theme.error)
        )
        foregrounds = {
            "text": text,
            "muted": background.blend(text, 0.6 if theme.dark else 0.68),
            "faint": background.blend(text, 0.27),
            "accent": accent,
            "second": second,
            "good": good,
            "warn": warn,
            "bad": bad,
        }
        backgrounds = {
            "on-tint": background.blend(text, 0.06),
            "on-choice": background.blend(accent, 0.2),
            # One hue in steps of lightness, which keep their order for any kind of colour blindness.
            "heat1": background.blend(warn, 0.11 if theme.dark else 0.14),
            "heat2": background.blend(warn, 0.25 if theme.dark else 0.32),
            "heat3": background.blend(warn, 0.43 if theme.dark else 0.56),
            "heat4": warn,
        }
        self._base = Style(color=text.rich_color, bgcolor=background.rich_color)
        self._named = {name: Style(color=colour.rich_color) for name, colour in foregrounds.items()}
        self._named |= {name: Style(bgcolor=colour.rich_color) for name, colour in backgrounds.items()}
        self._named["heat4"] += Style(color=background.rich_color)

    def __missing__(self, names: str) -> Style:
        styles = [self._named[name] if name in self._named else _parsed(name) for name in names.split()]
        self[names] = style = Style.chain(self._base, *styles)
        return style

    def strip(self, row: Row) -> Strip:
        return Strip([Segment(span.text, self[span.style]) for span in row if span.text])


def _parsed(name: str) -> Style:
    """One of Rich's words, or a colour. As in the named styles, `on-` makes it the background."""
    return Style.parse(name.replace("on-", "on "))
