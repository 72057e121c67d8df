"""Writing a method as `name:key=value,key=value`."""

import os
from dataclasses import Field, fields, is_dataclass
from typing import Any

NO_KEY = "#no-key"  # ends the entry of a method that could not be identified


def settings(kind: type) -> list[Field[Any]]:
    return [item for item in fields(kind) if item.init] if is_dataclass(kind) else []


def is_plain(value: object) -> bool:
    """Whether `show` writes the value itself, and not only its type."""
    if isinstance(value, tuple | list | range):
        return all(map(is_plain, value))
    return value is None or isinstance(value, str | int | float | os.PathLike)


def show(value: object) -> str:
    if isinstance(value, tuple | list | range):
        return "/".join(map(show, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value) if is_plain(value) else f"<{type(value).__name__}>"


def written(name: str, texts: dict[str, str]) -> str:
    pairs = ",".join(f"{key}={text}" for key, text in texts.items())
    return name.lower() + (f":{pairs}" if pairs else "")


def outline(method: Any) -> str:
    """A method's name and settings, without quotes. Stored runs hold this text, so it must never change."""
    return written(method.name, {item.name: show(getattr(method, item.name)) for item in settings(type(method))})
