"""The Jinja dialect that transformers gives chat templates, with limits on time and size.

A template comes with a downloaded model, so it is untrusted code.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextvars import ContextVar
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 5.0
MAX_OWN_LENGTH = 1_000_000
"""How much text a template may add to its messages. That is more than most contexts hold."""
_GROWTH = 8  # JSON escapes make a character up to six times as long.
_MAX_POWER_BITS = 10_000
_PADDING = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson", "to_bytes")
_WIDE_FIELD = re.compile(r"%(\([^)]*\))?[-+ #0.\d]*(\d{7}|\*)|\{[^{}]*:[^{}]*(\d{7}|\{)")
_deadline: ContextVar[float] = ContextVar("deadline")
_max_length: ContextVar[int] = ContextVar("max_length", default=MAX_OWN_LENGTH)


class LimitExceeded(Exception):
    """The template ran too long or built too much text."""


def compile_template(source: str) -> jinja2.Template:
    tree = _Guards().visit(_SANDBOX.parse(source))
    return _SANDBOX.from_string(tree.set_environment(_SANDBOX))


def render_template(template: jinja2.Template, variables: Mapping[str, object], given_length: int) -> str:
    """`given_length` counts the characters of the messages."""
    _max_length.set(MAX_OWN_LENGTH + _GROWTH * given_length)
    _deadline.set(time.monotonic() + MAX_SECONDS)
    pieces, length = [], 0
    for piece in template.generate(variables):
        pieces.append(piece)
        length += len(piece)
        _check_length(length)
    return "".join(pieces)


def _check_time() -> None:
    if time.monotonic() > _deadline.get():
        raise LimitExceeded(f"it ran for more than {MAX_SECONDS:g} seconds")


def _check_length(length: int) -> None:
    if length > _max_length.get():
        raise LimitExceeded(f"it built a text of more than {_max_length.get():,} characters")


def _check_call(name: str, subject: object, arguments: Sequence[object]) -> None:
    """A few methods and filters can fill the memory in one step, before their result could be checked."""
    if name in _PADDING:
        places = 1
        if name in ("indent", "expandtabs", "tojson"):  # These pad every line, tab or item.
            places += sum(map(str(subject).count, "\n\t,"))
        for width in arguments:
            _check_length(places * (width if isinstance(width, int) else len(str(width))))
    elif name == "replace" and len(arguments) >= 2:
        _check_length(str(subject).count(str(arguments[0])) * len(str(arguments[1])))
    elif name == "join" and arguments and isinstance(subject, Sized) and isinstance(arguments[0], Sized):
        _check_length(len(subject) * len(arguments[0]))
    elif name in ("format", "%") and isinstance(subject, str) and _WIDE_FIELD.search(subject):
        raise LimitExceeded("it asked for a field of any width")


def _checked_filter(name: str, function: Callable[..., object]) -> Callable[..., object]:
    @wraps(function)
    def checked(*arguments: object, **keywords: object) -> object:
        subject, *rest = arguments[1:] if hasattr(function, "jinja_pass_arg") else arguments
        _check_call(name, subject, [*rest, *keywords.values()])
        return _bounded(function(*arguments, **keywords))

    return checked


def _timed(items: Iterable[object]) -> Iterator[object]:
    for item in items:
        _check_time()
        yield item


def _bounded(value: object) -> object:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


class _Guards(NodeTransformer):
    """Jinja has no hooks for loops and `~`, so their values are passed through checking filters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_timed", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "_bounded", [], [], None, None, lineno=node.lineno)


class _GenerationBlock(Extension):
    """`{% generation %}` marks text for training; here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


class _Dict:
    """Builds dictionaries without handing out the real class."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: Iterable[object], value: object = None) -> dict[object, object]:
        return dict.fromkeys(keys, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols])
        self.filters.update(tojson=_to_json, _timed=_timed, _bounded=_bounded)
        for name in self.filters.keys() & {*_PADDING, "replace", "join", "format"}:
            self.filters[name] = _checked_filter(name, self.filters[name])
        self.globals.update(raise_exception=_raise_exception, dict=_Dict(), namespace=_Namespace)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        if isinstance(subject := getattr(method, "__self__", None), str | int):
            _check_call(method.__name__, subject, [*args, *kwargs.values()])
        return _bounded(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_call(operator, left, ())
        elif operator != "+" and isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _MAX_POWER_BITS:
                raise LimitExceeded("it computed a huge number")
        elif operator == "*":
            for sequence, count in ((left, right), (right, left)):
                if isinstance(sequence, Sized) and isinstance(count, int):
                    _check_length(len(str(sequence)) * count)
        return _bounded(super().call_binop(context, operator, left, right))


_SANDBOX = _Sandbox()
