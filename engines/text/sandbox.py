"""The Jinja dialect that transformers gives chat templates, with limits on time and size.

A template comes with a downloaded model, so it is untrusted code.
"""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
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
MAX_LENGTH = 50_000_000
_MAX_POWER_BITS = 10_000
_deadline: ContextVar[float] = ContextVar("deadline")


class LimitExceeded(Exception):
    """The template ran too long or built too much text."""


def compile_template(source: str) -> jinja2.Template:
    tree = _Guards().visit(_SANDBOX.parse(source))
    return _SANDBOX.from_string(tree.set_environment(_SANDBOX))


def render_template(template: jinja2.Template, variables: Mapping[str, object]) -> str:
    _deadline.set(time.monotonic() + MAX_SECONDS)
    pieces, length = [], 0
    for piece in template.generate(variables):
        pieces.append(piece)
        _check_length(length := length + len(piece))
    return "".join(pieces)


def _check_time() -> None:
    if time.monotonic() > _deadline.get():
        raise LimitExceeded(f"it ran for more than {MAX_SECONDS:g} seconds")


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise LimitExceeded(f"it built a value longer than {MAX_LENGTH:,}")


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
    intercepted_binops = frozenset({"+", "*", "**"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols])
        self.filters.update(tojson=_to_json, _timed=_timed, _bounded=_bounded)
        self.globals.update(
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
            dict=_Dict(),
            namespace=_Namespace,
        )

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        return _bounded(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+" and isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _MAX_POWER_BITS:
                raise LimitExceeded("it computed a huge number")
        elif operator == "*":
            for sequence, count in ((left, right), (right, left)):
                if isinstance(sequence, Sized) and isinstance(count, int):
                    _check_length(len(sequence) * count)
        return _bounded(super().call_binop(context, operator, left, right))


_SANDBOX = _Sandbox()
