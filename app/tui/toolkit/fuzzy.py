"""Filtering a list by what the user types."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def matches(items: Iterable[T], query: str, texts: Callable[[T], tuple[str, str]]) -> list[T]:
    """The items whose label or detail contains every word, or else those whose label has the letters in order."""
    items, words = list(items), query.casefold().split()
    found = [one for one in items if all(word in " ".join(texts(one)).casefold() for word in words)]
    return found or [one for one in items if _has_letters(texts(one)[0].casefold(), "".join(words))]


def _has_letters(text: str, letters: str) -> bool:
    rest = iter(text)
    return all(letter in rest for letter in letters)
