"""Making text safe to print on a terminal."""

# Each code is replaced on its own, so a sequence that is split over several writes is harmless too.
_VISIBLE: dict[int, str] = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"},
    ord("\r"): "",
    0x7F: "␡",
    **dict.fromkeys(range(0x80, 0xA0), "\ufffd"),
}


def show_controls(text: str) -> str:
    """Replace control codes by visible symbols, such as ␛, so that a terminal cannot obey them."""
    return text.translate(_VISIBLE)
