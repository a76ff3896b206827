"""A first argument that is no command is a model, unless it looks like a slip."""

import os
from collections.abc import Iterable

# What other runners call them.
_OTHER_WORDS = {"list": "models", "ls": "models", "history": "chats", "logs": "chats", "rm": "delete"}
_OTHER_WORDS |= {"download": "pull", "server": "serve", "help": "--help", "version": "--version"}


def mistyped_command(word: str, commands: Iterable[str]) -> str | None:
    if not word.isalpha() or os.path.lexists(word):
        return None
    from difflib import get_close_matches

    near = get_close_matches(word.lower(), commands, n=1, cutoff=0.65 if len(word) < 4 else 0.75)
    if not (meant := _OTHER_WORDS.get(word.lower()) or next(iter(near), None)):
        return None
    from chatui.engines.sources.partial_names import local_names

    is_a_model = any(name.rpartition("/")[2].partition(":")[0] == word for name in local_names())
    return None if is_a_model else meant
