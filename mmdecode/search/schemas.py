"""JSON schemas as users give them, in the form that is compiled."""

import json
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
    """The schema, with its objects closed to fields that it does not name."""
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
    _close_objects(schema)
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


def _close_objects(schema: dict[str, Any]) -> None:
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
