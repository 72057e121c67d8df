"""Writing a method as `name:key=value,key=value`."""

import os
from dataclasses import Field, fields, is_dataclass
from typing import Any

NO_KEY = "#no-key"  # ends the entry of a method that could not be identified


# For a setting's `field(metadata=...)`.
LATER = {"written": "if set"}  # added after a release, whose stored outlines must still match
SECRET = {"written": "never"}


def settings(kind: type) -> list[Field[Any]]:
    return [item for item in fields(kind) if item.init] if is_dataclass(kind) else []


def written_settings(method: Any) -> list[str]:
    """The names of those that are written down when a method is stored or shown."""
    names = []
    for item in settings(type(method)):
        when = item.metadata.get("written", "always")
        if when == "always" or (when == "if set" and getattr(method, item.name) != item.default):
            names.append(item.name)
    return names


def has_secret(method: Any) -> bool:
    return any(item.metadata == SECRET and getattr(method, item.name) for item in settings(type(method)))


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
    return written(method.name, {name: show(getattr(method, name)) for name in written_settings(method)})
