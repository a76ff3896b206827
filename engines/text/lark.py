"""Writing a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

SPACE = r"/[ \n]{1,8}/?"  # Bounded, since a model that may not say what it wants can go on with whitespace for ever.
# With fixed separators, more of the text is forced, and forced text takes no step of its own.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Lark:
    """Its methods give expressions. No string or regex matches one of the `special` tokens, so those go by id."""

    def __init__(self, special: Mapping[str, int], end_ids: Iterable[int]) -> None:
        self._special, self._end_ids = special, set(end_ids)
        self._rules: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, expression: str, attribute: str = "") -> str:
        name = self.next_rule
        self._rules.append(f"{name}{attribute}: {expression}")
        return name

    @property
    def next_rule(self) -> str:
        """For a rule that refers to itself."""
        return f"rule_{len(self._rules)}"

    def markup(self, text: str) -> str:
        pieces = (f"<[{self._special[one]}]>" if one in self._special else literal(one) for one in self._pieces(text))
        return f"({' '.join(pieces) or literal('')})"

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark

        return f"/{regex_to_lark(pattern, 'dw')}/"

    def json(self, schema: Mapping[str, Any], *, lenient: bool = False) -> str:
        """If `lenient`, keywords that cannot be enforced are passed over."""
        options = _JSON_STYLE | {"lenient": lenient, "coerce_one_of": lenient}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def text_until(self, closing: str) -> str:
        """Any text, and then `closing`."""
        pieces = self._pieces(closing)
        first = next((index for index, piece in enumerate(pieces) if piece in self._special), None)
        if first is None:
            return self.rule(f"/(?s:.*)/ {literal(closing)}", "[lazy]")
        excluded = ",".join(map(str, sorted({self._special[pieces[first]], *self._end_ids})))
        return f"(<[^{excluded}]>* {self.markup(''.join(pieces[first:]))})"

    def in_order(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Each item is an expression, and whether it is required."""
        whole = rest = literal("")
        for expression, is_required in reversed(items):
            item = self.rule(expression)
            whole = self.rule(f"{item} {rest}" if is_required else f"{item} {rest} | {whole}")
            rest = self.rule(f"({literal(separator)} {item}){'' if is_required else '?'} {rest}")
        return whole

    def _pieces(self, text: str) -> list[str]:
        present = sorted((token for token in self._special if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return [piece for piece in pieces if piece]
