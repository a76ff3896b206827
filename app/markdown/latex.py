"""A LaTeX formula as one-dimensional Unicode. pylatexenc parses it and knows its symbols.

Its own conversion drops unknown macros and the grouping of fractions and exponents, which changes a formula's meaning.
So the structure is converted here, and a formula with any unsupported part is not converted at all.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from pylatexenc import latex2text, latexwalker, macrospec

Node = Any
_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾ᵃᵇᶜᵈᵉᶠᵍʰⁱʲᵏˡᵐⁿᵒᵖʳˢᵗᵘᵛʷˣʸᶻᵀ°′ᵀ"
_LOWERED = "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎ₐₑₕᵢⱼₖₗₘₙₒₚᵣₛₜᵤᵥₓ"
_SCRIPTS = {
    "^": dict(zip("0123456789+-−=()abcdefghijklmnoprstuvwxyzT∘′⊤", _RAISED, strict=True)),
    "_": dict(zip("0123456789+-−=()aehijklmnoprstuvx", _LOWERED, strict=True)),
}
_FRACTIONS = ("frac", "dfrac", "tfrac", "cfrac")
_TEXTS = ("text", "textrm", "textbf", "textit", "texttt", "mbox")
_UPRIGHT = ("mathrm", "mathit", "mathsf", "mathtt", "mathbf", "boldsymbol", "operatorname")
_ALPHABETS = ("mathbb", "mathcal", "mathfrak", "mathscr")
_ACCENTS = {"hat": "\u0302", "tilde": "\u0303", "bar": "\u0304", "dot": "\u0307", "ddot": "\u0308", "vec": "\u20d7"}
_AROUND = {"boxed": "⟦{}⟧", "pmod": " (mod {})"}
_FUNCTIONS = re.compile(
    r"(arc)?(sin|cos|tan|cot|sec|csc)h?|ln|lg|log|exp|lim(sup|inf)?|max|min|sup|inf|det|gcd|deg|dim|ker|arg|Pr|b?mod"
)
_SIZES = re.compile(r"left|right|[bB]igg?[lr]?|(display|text)style|(no)?limits|!")
_SYMBOLS = {
    **dict.fromkeys((",", ";", ":", " ", "\n"), " "),
    **{"quad": "\u00a0 ", "qquad": "\u00a0 ", "|": "‖", "lVert": "‖", "rVert": "‖", "lvert": "|", "rvert": "|"},
    **{"implies": "⟹", "iff": "⟺", "ne": "≠", "neg": "¬", "land": "∧", "lor": "∨", "lt": "<", "gt": ">", "^": "^"},
    "%": "%",
}
_MATRICES = {"pmatrix": "({})", "bmatrix": "[{}]", "Bmatrix": "{{{}}}", "vmatrix": "|{}|", "matrix": "{}"}
_LINES = ("aligned", "align", "align*", "gathered", "gather", "gather*", "split", "equation", "equation*")
_SIMPLE = re.compile(rf"(\d+(\.\d+)?|\w)[{_RAISED}{_LOWERED}!']*")
_CELL, _ROW = "\x00", "\x01"


def _grammar() -> Any:
    one = (*_TEXTS, *_UPRIGHT, *_ALPHABETS, *_ACCENTS, *_AROUND, "overline")
    arguments = {**dict.fromkeys(one, "{"), **dict.fromkeys((*_FRACTIONS, "binom"), "{{"), "sqrt": "[{"}
    context = macrospec.LatexContextDb()
    context.add_context_category("maths", macros=[macrospec.MacroSpec(*entry) for entry in arguments.items()])
    context.set_unknown_macro_spec(macrospec.MacroSpec(""))
    context.set_unknown_environment_spec(macrospec.EnvironmentSpec(""))
    return context


_GRAMMAR = _grammar()
_KNOWN = latex2text.get_default_latex_context_db()
_CONVERTER = latex2text.LatexNodes2Text()


class _Unsupported(Exception):
    pass


class _Atom(NamedTuple):
    text: str
    kind: str = "symbol"
    """Also "character", "group", "function", "fraction" or "root"."""


@lru_cache(512)
def as_unicode(latex: str) -> str | None:
    source = re.sub(r"(?<!\\)%", r"\\%", latex)  # Models mean per cent by it, never a comment.
    source = re.sub(r"\\(left|right)\s*\.", " ", source)  # A bracket that is not drawn.
    source = re.sub(r"(?<=\\\\)\[[\d.]+(pt|em|ex|mm|cm)\]", "", source)  # The space between two rows.
    source = re.sub(r"\\not\s*(\\in\b|=)", lambda found: "≠" if found[1] == "=" else "∉", source)
    try:
        walker = latexwalker.LatexWalker(source, latex_context=_GRAMMAR, tolerant_parsing=False)
        return _as_lines(_text(walker.get_latex_nodes()[0]))
    except (_Unsupported, latexwalker.LatexWalkerError, RecursionError):
        return None


def _as_lines(text: str) -> str:
    return "\n".join(filter(None, (" ".join(filter(None, cells)) for cells in _grid(text))))


def _grid(text: str) -> list[list[str]]:
    rows = [row for row in text.split(_ROW) if row.strip()]
    return [[re.sub(" +", " ", cell).strip(" ") for cell in row.split(_CELL)] for row in rows]


def _text(nodes: Sequence[Node]) -> str:
    atoms, text = [atom for node in nodes for atom in _atoms(node)], ""
    while atoms:
        atom = atoms.pop(0)
        if atom in (_Atom("^", "character"), _Atom("_", "character")):
            text = text.rstrip(" ") + _script(atom.text, atoms)
        else:
            following = next((one.text for one in atoms if one.text.strip()), "")
            text += _placed(atom, text, following, is_spaced=bool(atoms) and atoms[0].text == " ")
    return text


def _placed(atom: _Atom, before: str, following: str, *, is_spaced: bool) -> str:
    """The atom's text, with brackets or spaces wherever its neighbours would seem to be part of it."""
    last, first = before.rstrip()[-1:], following[:1]
    binds_next = first.isalnum() or (first != "" and first in "([√^_!")
    if atom.kind == "fraction":
        if last.isdecimal() and re.fullmatch(r"\d+/\d+", atom.text) and first not in ("^", "_"):  # A mixed number.
            return f" {atom.text}"
        binds_last = last.isalnum() or (last != "" and last in ")]/÷√")
        return f"({atom.text})" if binds_last or binds_next else atom.text
    if atom.kind == "root" and binds_next and not atom.text.endswith(")") and (not is_spaced or first in "^_"):
        return f"({atom.text})"
    if atom.kind == "function":
        return (" " if before[-1:].isalnum() else "") + atom.text + (" " if first.isalnum() else "")
    return atom.text


def _script(mark: str, atoms: list[_Atom]) -> str:
    """Takes its argument from `atoms`."""
    while atoms and atoms[0].text == " ":
        atoms.pop(0)
    if not atoms:
        raise _Unsupported
    argument = atoms.pop(0)
    text, after = argument.text.strip(), atoms[0] if atoms else _Atom("")
    are_both_characters = argument.kind == "character" and after.kind == "character"
    if are_both_characters and (text + after.text).isdecimal():
        return mark + text  # LaTeX would raise one digit of `x^10`, where both were meant.
    if set(bare := text.replace(" ", "")) <= _SCRIPTS[mark].keys():
        return "".join(_SCRIPTS[mark][character] for character in bare)
    is_closed = len(text) == 1 and (argument.kind == "character" or not after.text[:1].isalnum())
    return mark + (text if is_closed else f"({text})")


def _atoms(node: Node) -> Iterator[_Atom]:
    if isinstance(node, latexwalker.LatexCharsNode):
        characters = re.sub(r"[\s~]+", " ", node.chars).replace("&", _CELL)
        yield from (_Atom(character, "character") for character in characters)
    elif isinstance(node, latexwalker.LatexGroupNode):
        yield _Atom(_text(node.nodelist), "group")
    elif isinstance(node, latexwalker.LatexEnvironmentNode):
        yield _Atom(_environment(node.environmentname, _text(node.nodelist)), "group")
    elif isinstance(node, latexwalker.LatexMacroNode):
        if not _SIZES.fullmatch(node.macroname):
            yield _macro(node.macroname, node.nodeargd.argnlist if node.nodeargd else [])
            if node.macro_post_space and not (node.nodeargd and node.nodeargd.argnlist):
                yield _Atom(" ")
    else:
        raise _Unsupported


def _macro(name: str, arguments: list[Node]) -> _Atom:
    if name in _TEXTS and not re.search(r"[\\${]", words := arguments[0].latex_verbatim()[1:-1]):
        return _Atom(words, "group")
    texts = [_text([argument]).strip() if argument else "" for argument in arguments]
    if name in _FRACTIONS:
        return _Atom("/".join(map(_enclosed, texts)), "fraction")
    if name == "sqrt":
        degree = _script("^", [_Atom(texts[0], "group")])
        if degree.startswith("^"):
            raise _Unsupported
        radicand = texts[1] if re.fullmatch(r"\d+|.", texts[1]) else f"({texts[1]})"
        return _Atom(f" {degree}√{radicand}" if degree else f"√{radicand}", "root")
    if name == "binom":
        return _Atom(f"C({texts[0]}, {texts[1]})", "group")
    if name == "operatorname" or _FUNCTIONS.fullmatch(name):
        return _Atom(texts[0] if texts else name.removeprefix("b"), "function")
    if name in _UPRIGHT or name in _TEXTS or name in _AROUND:
        return _Atom(_AROUND.get(name, "{}").format(texts[0]), "group")
    if name in _ALPHABETS and texts[0].isalnum():
        return _Atom(_CONVERTER.latex_to_text(f"\\{name}{{{texts[0]}}}"), "group")
    if name == "overline" and texts[0].isalnum():
        return _Atom("".join(f"{character}\u0305" for character in texts[0]), "group")
    if name in _ACCENTS and len(texts[0]) == 1:
        return _Atom(texts[0] + _ACCENTS[name], "group")
    return _Atom(_ROW if name == "\\" else _symbol(name))


def _symbol(name: str) -> str:
    known = _KNOWN.get_macro_spec(name)
    symbol = _SYMBOLS.get(name) or (known and known.simplify_repl)
    if not isinstance(symbol, str) or not symbol or (len(symbol) > 1 and "%" in symbol):
        raise _Unsupported
    return symbol


def _enclosed(text: str) -> str:
    return text if _SIMPLE.fullmatch(text) else f"({text})"


def _environment(name: str, body: str) -> str:
    if name in _LINES:
        return _as_lines(body)
    rows = "; ".join(", ".join(cell.rstrip(",") for cell in cells) for cells in _grid(body))
    if name == "cases":
        return f"{{ {rows} }}"
    if name not in _MATRICES:
        raise _Unsupported
    return _MATRICES[name].format(rows)
