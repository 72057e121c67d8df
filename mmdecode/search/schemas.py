"""JSON schemas as users give them, in the form that is compiled."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from mmdecode.errors import MMDecodeError, require

MAX_CHARACTERS = 200_000
MAX_NESTING = 100

_FORMS = "a pydantic model, or a JSON schema as a dict or as text"
_COMBINATORS = {"allOf", "anyOf", "oneOf", "$ref"}
_OWN_KEYS = {"properties", "required", "minProperties", "patternProperties", "additionalProperties"}
_SHAPING = {"type", "enum", "const", "items", "prefixItems", "pattern", "format", *_COMBINATORS, *_OWN_KEYS}


def schema_text(schema: Any) -> str:
    """A schema as JSON. Unlike a dict, that differs for another order of the fields, as the answers do."""
    if isinstance(schema, str):
        return schema
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    require(isinstance(schema, Mapping), f"schema must be {_FORMS}, not {schema!r:.60}.")
    try:
        return json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise MMDecodeError(f"The schema cannot be written as JSON: {error}.") from None


def read_schema(text: str) -> dict[str, Any]:
    """The schema, if it is within the limits and can be enforced."""
    require(len(text) <= MAX_CHARACTERS, f"The schema has {len(text):,} characters; at most {MAX_CHARACTERS:,} work.")
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MMDecodeError(f"schema must be {_FORMS}, and this text is not JSON: {error}.") from None
    require(isinstance(schema, dict), f"schema must be {_FORMS}, not {text:.60}.")
    require(_nesting(schema) <= MAX_NESTING, f"The schema is nested more than {MAX_NESTING} deep.")
    require(
        not schema or not _SHAPING.isdisjoint(schema),
        "The schema has no `type` or `properties`, so it would allow any JSON. Write it as "
        '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}.',
    )
    for part in _parts(schema):
        _check_enforceable(part)
        _tighten_bounds(part)
    return dict(schema)


def parse(schema: Any, text: str) -> Any:
    """An instance of a pydantic model, or else plain JSON values."""
    return schema.model_validate_json(text) if hasattr(schema, "model_validate_json") else json.loads(text)


def _nesting(value: Any) -> int:
    level, depth = [value], 0
    while level := [own.values() if isinstance(own, dict) else own for own in level if isinstance(own, dict | list)]:
        level, depth = [item for own in level for item in own], depth + 1
    return depth


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """A schema and all those inside it."""
    if isinstance(schema, list):
        for item in schema:
            yield from _parts(item)
    elif isinstance(schema, dict):
        yield schema
        for name, value in schema.items():
            if name in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
                yield from _parts(list(value.values()))
            elif name in ("items", "prefixItems", "additionalProperties", *_COMBINATORS):
                yield from _parts(value)


def _check_enforceable(part: dict[str, Any]) -> None:
    """llguidance would accept these, and let a wrong answer through."""
    listed = part.get("enum") if isinstance(part.get("enum"), list) else ()
    for value in (part.get("const"), *(listed or ())):
        require(not isinstance(value, int) or abs(value) <= 2**53, "A schema's constants must be within 2**53.")
    least = part.get("minProperties")
    require(
        not isinstance(least, int)
        or least < 2
        or (part.get("additionalProperties") is False and "patternProperties" not in part),
        "minProperties above 1 cannot be enforced, since a field could come twice. List the fields as `required`.",
    )


def _tighten_bounds(part: dict[str, Any]) -> None:
    """In a range narrower than 1, llguidance allows an exclusive bound that is whole. An inclusive one keeps it out."""
    numbers = {name: value for name, value in part.items() if type(value) in (int, float) and abs(value) < 2**53}
    low = max(numbers.get("minimum", -math.inf), numbers.get("exclusiveMinimum", -math.inf))
    high = min(numbers.get("maximum", math.inf), numbers.get("exclusiveMaximum", math.inf))
    if not 0 < high - low < 1:
        return
    places = 3 - math.floor(math.log10(high - low))
    if numbers.get("exclusiveMinimum") == low == round(low):
        part["minimum"] = round(low + 10**-places, places)
    if numbers.get("exclusiveMaximum") == high == round(high):
        part["maximum"] = round(high - 10**-places, places)


def close_objects(schema: dict[str, Any]) -> None:
    """A schema allows any further field unless it says otherwise, and a small model then invents them without end."""
    parts = list(_parts(schema))
    if any(map(_joins_objects, parts)):  # closing one of them would shut out the other's fields
        return
    for part in parts:
        named, required = part.get("properties"), part.get("required", [])
        if not isinstance(named, dict) or not isinstance(required, list):
            continue
        wants_more = "minProperties" in part or any(name not in list(named) for name in required)
        if named and not wants_more:
            part.setdefault("additionalProperties", False)


def _joins_objects(part: dict[str, Any]) -> bool:
    is_intersection = isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1
    sources = len(_COMBINATORS & part.keys()) + (not _OWN_KEYS.isdisjoint(part))
    return is_intersection or sources > 1
