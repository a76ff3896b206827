"""Reading a tool's schema, for the syntaxes that write each argument by itself."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_DEFINITIONS = ("$defs", "definitions")
_MOST_DEPTH = 8


class Parameter(NamedTuple):
    name: str
    schema: dict[str, Any]
    is_required: bool


def parameters_of(schema: Mapping[str, Any]) -> list[Parameter]:
    properties, required = schema.get("properties"), schema.get("required")
    return [
        Parameter(name, part_of(schema, part), isinstance(required, list) and name in required)
        for name, part in (properties.items() if isinstance(properties, dict) else ())
    ]


def part_of(whole: Mapping[str, Any], part: object) -> dict[str, Any]:
    """It stands alone, since it takes the definitions along."""
    return {key: whole[key] for key in _DEFINITIONS if key in whole} | (part if isinstance(part, dict) else {})


def alternatives(schema: dict[str, Any], depth: int = 0) -> Iterator[dict[str, Any]]:
    """Schemas of at most one type each, with references followed."""
    if depth > _MOST_DEPTH:
        yield {}
    elif isinstance(reference := schema.get("$ref"), str):
        target: object = schema
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        yield from alternatives(part_of(schema, target), depth + 1)
    elif isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        for option in options:
            yield from alternatives(part_of(schema, option), depth + 1)
    elif isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list) and values:
        yield from ({"const": value, **({"type": "string"} if isinstance(value, str) else {})} for value in values)
    elif isinstance(kinds := schema.get("type"), list) and kinds:
        yield from (schema | {"type": kind} for kind in kinds)
    else:
        yield schema


def closed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A model may not make up arguments, unless the schema asks for that."""
    return {"additionalProperties": False, **schema}
