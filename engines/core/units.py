"""Formats byte counts."""


def size(byte_count: float) -> str:
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:.1f} GB"
    return f"{byte_count / 1e6:.0f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:.0f} kB"


def sizes_apart(first: float, second: float) -> tuple[str, str]:
    """Two amounts for one sentence. Where they would read alike, they are given to the byte."""
    if size(first) != size(second):
        return size(first), size(second)
    return f"{first:,.0f} bytes", f"{second:,.0f} bytes"
