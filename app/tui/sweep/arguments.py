"""What follows `/sweep`: reading it, and completing it."""

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

from chatui.app.safe_text import one_line
from chatui.app.session.session import Session
from chatui.app.session.settings import REPLY_KEYS
from chatui.app.session.sweep import FEWEST, MOST, Variant
from chatui.app.tui.settings_panel.fields import FIELDS
from chatui.app.tui.toolkit.choice_list import Choice
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.model import Ability

USUAL_COUNT = 3
_USUAL_VALUES = {
    "temperature": "0.2 0.7 1.2",
    "top_p": "0.5 0.9 1",
    "top_k": "5 40 0",
    "min_p": "0 0.05 0.2",
    "repetition_penalty": "1 1.1 1.3",
    "thinking": "on off",
    "reasoning_effort": "low medium high",
}
_SETTINGS = [*_USUAL_VALUES, *(key for key in FIELDS if key in REPLY_KEYS and key not in _USUAL_VALUES)]
_KINDS = ["seeds", _SETTINGS[0], "presets", *_SETTINGS[1:]]
_EXAMPLES = "Try /sweep 3, /sweep temperature 0.2 0.7 1.2 or /sweep presets NAME NAME."
_BEFORE_MESSAGE = re.compile(r'(?:"[^"]*"|[^":\n])*')
_WORD = re.compile(r'"([^"]*)"|([^\s,"]+)')


class SweepRequest(NamedTuple):
    variants: tuple[Variant, ...]
    message: str
    """Empty for a sweep of a message that is already in the chat."""


def parse(argument: str, session: Session) -> SweepRequest:
    """A colon or a line break ends the arguments, and a new message follows it."""
    words, rest = _split(argument)
    if rest.startswith('"'):
        raise ChatuiError('A quote is not closed. Write a value with spaces as "like this".')
    if not words or words[0].isdecimal():
        words = ["seeds", *words]
    kind, values = _kind(words[0]), words[1:]
    if kind == "seeds":
        variants = _seeds(values, session)
    elif kind == "presets":
        variants = _presets(values, session)
    else:
        variants = _values_of(kind, values or _USUAL_VALUES.get(kind, "").split(), session)
    return SweepRequest(variants, rest[1:].strip())


def completions(argument: str, session: Session) -> list[Choice[str]]:
    """Each value is the whole command. None is offered where Enter would add to a command that is complete."""
    words, rest = _split(argument)
    if rest:
        return []
    typing = words.pop() if words and not argument.endswith((" ", ",")) else ""
    if not words:
        return [_example(kind) for kind in _KINDS if kind.startswith(_as_key(typing))]
    if words[0] == "presets" and (typing or len(words) <= FEWEST):
        names = [name for name in _preset_names(session) if name.startswith(typing) and name not in words[1:]]
        return [Choice(f"/sweep {_quoted([*words, name])} ", one_line(name), "preset") for name in names]
    if len(words) == 1 and not typing and words[0] in _USUAL_VALUES:
        return [_example(words[0])]
    return []


def _example(kind: str) -> Choice[str]:
    if kind == "seeds":
        return Choice(f"/sweep seeds {USUAL_COUNT}", f"seeds {USUAL_COUNT}", "The same settings, with other seeds")
    if kind == "presets":
        return Choice("/sweep presets ", "presets NAME NAME", "One reply for each preset")
    values = _USUAL_VALUES.get(kind, "")
    return Choice(f"/sweep {kind} {values}", f"{kind} {values or 'VALUE VALUE'}", "One reply for each value")


def _split(argument: str) -> tuple[list[str], str]:
    before = _BEFORE_MESSAGE.match(argument)
    assert before
    return [quoted or bare for quoted, bare in _WORD.findall(before[0])], argument[before.end() :]


def _quoted(words: Sequence[str]) -> str:
    return " ".join(f'"{word}"' if re.search(r"[\s,:]", word) else word for word in words)


def _as_key(word: str) -> str:
    return word.lower().replace("-", "_")


def _kind(word: str) -> str:
    key = _as_key(word)
    if key in _KINDS:
        return key
    if key in FIELDS:
        raise ChatuiError(
            f"A sweep cannot vary {key}, because its replies share one loaded model. "
            f"Change it with /set {key}, then /retry and /compare."
        )
    if len(begun := [kind for kind in _KINDS if kind.startswith(key)]) == 1 and len(key) > 3:
        return begun[0]
    nearest = difflib.get_close_matches(key, _KINDS, n=1)
    advice = f"Did you mean {nearest[0]}?" if nearest else f"{_EXAMPLES} A new message goes after a colon."
    raise ChatuiError(f"A sweep cannot vary {one_line(word, 40)!r}. {advice}")


def _seeds(words: Sequence[str], session: Session) -> tuple[Variant, ...]:
    counts = {str(count): count for count in range(FEWEST, MOST + 1)} | {"": USUAL_COUNT}
    if (count := counts.get(" ".join(words))) is None:
        raise ChatuiError(f"A sweep has {FEWEST} to {MOST} replies. {_EXAMPLES} A new message goes after a colon.")
    for key, greedy in (("temperature", 0), ("top_k", 1)):
        if session.settings[key] == greedy:
            raise ChatuiError(f"With {key} {greedy}, every seed gives the same reply. Raise it, or try /sweep {key}.")
    return (Variant({}),) * count


def _preset_names(session: Session) -> list[str]:
    return sorted(session.store.preferences.presets())


def _presets(names: Sequence[str], session: Session) -> tuple[Variant, ...]:
    saved = _preset_names(session)
    if len(saved) < FEWEST:
        raise ChatuiError(f"A sweep of presets needs at least {FEWEST}. /presets saves the present settings as one.")
    variants = [Variant(session.settings.preset(name), name) for name in names or saved]
    return _checked(variants, "presets", f"/sweep presets {_quoted(saved[:FEWEST])}")


def _values_of(key: str, words: Sequence[str], session: Session) -> tuple[Variant, ...]:
    model = session.slot.model
    if key == "thinking" and model and Ability.THINKING_SWITCH not in model.abilities:
        raise ChatuiError("This model's template has no switch for thinking. Sweep another setting.")
    if key == "reasoning_effort" and model and Ability.REASONING_EFFORT not in model.abilities:
        raise ChatuiError("This model's template takes no reasoning effort. Sweep another setting.")
    variants = [Variant({key: FIELDS[key].parse(word)}) for word in words]
    return _checked(variants, f"values of {key}", f"/sweep {key} {_USUAL_VALUES.get(key, 'VALUE VALUE')}")


def _checked(variants: Sequence[Variant], what: str, example: str) -> tuple[Variant, ...]:
    if not FEWEST <= len(variants) <= MOST:
        raise ChatuiError(f"A sweep takes {FEWEST} to {MOST} {what}, not {len(variants)}. Try {example}.")
    if any(variants.count(variant) > 1 for variant in variants):
        raise ChatuiError(f"Two of the {what} are the same, and would give the same reply. Try {example}.")
    return tuple(variants)
