"""The flags whose text is not yet the value of an option."""

import json
from pathlib import Path
from typing import Any

from mmdecode.errors import MMDecodeError, require

_SCHEMA_BYTES = 2**21


def read_options(
    schema: str | None, choices: list[str] | None, stop: list[str] | None, logit_bias: list[str] | None
) -> dict[str, Any]:
    return {
        "schema": None if schema is None else _schema(schema),
        "choices": _choices(choices) if choices else None,
        "stop": stop or None,
        "logit_bias": dict(map(_bias, logit_bias)) if logit_bias else None,
    }


def _schema(given: str) -> dict[str, Any]:
    name, content = ("--schema", given) if given.lstrip().startswith("{") else (given, _read(given))
    try:
        schema = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise MMDecodeError(f"{name} is not JSON: {error}.") from None
    require(isinstance(schema, dict), f"{name} is not a JSON schema, which is an object.")
    return dict(schema)


def _read(path: str) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_SCHEMA_BYTES + 1)
    except OSError as error:
        raise MMDecodeError(f"Cannot read the schema {path!r}: {error.strerror}.") from None
    require(len(content) <= _SCHEMA_BYTES, f"{path} is over {_SCHEMA_BYTES:,} bytes, which is too large for a schema.")
    return content


def _choices(given: list[str]) -> list[str]:
    return given if len(given) > 1 else [choice.strip() for choice in given[0].split(",")]


def _bias(given: str) -> tuple[int, float]:
    token, _, amount = given.partition("=")
    try:
        return int(token), float(amount)
    except ValueError:
        raise MMDecodeError(f"--logit-bias takes a token's id and a number, as in 198=-100; not {given!r}.") from None
