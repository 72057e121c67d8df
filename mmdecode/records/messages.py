"""Conversations in records, as LLaVA, OpenAI, Ollama and transformers write them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mmdecode.errors import MMDecodeError, require
from mmdecode.records.fields import is_blank

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from"), ("content", "value", "text")
_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image", "video", "video_url")
_IMAGE_KEYS = ("image_url", "image", "video_url", "video", "url", "path", "value", "source", "base64")
_IDLE_KEYS = ("type", "index", "id", "status", "weight", "loss", "cache_control")  # no model would be shown these
_TOOL_KEYS = ("tool_calls", "function_call", "tool_call_id")
MAX_TURNS = 1000


@dataclass(frozen=True)
class Slot:
    """Where an image or a video stands. Without an `image` of its own, it takes one of the record's."""

    image: Any = None
    number: int | None = None  # which of those, from 1


@dataclass
class Turn:
    role: str
    parts: list[str | Slot]

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))


@dataclass
class Conversation:
    turns: list[Turn] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # keys of messages and of their parts


def as_messages(value: Any) -> Sequence[Any] | None:
    """`value` as a list of messages, if it is one. A table's cell holds it as JSON, and Parquet as lists by key."""
    if isinstance(value, str) and value.lstrip()[:1] == "[" and value.lstrip()[1:].lstrip()[:1] == "{":
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping) and value and all(isinstance(column, list) for column in value.values()):
        with suppress(ValueError):
            value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if not isinstance(value, list | tuple) or not value or not isinstance(value[0], Mapping):
        return None
    if any(key in value[0] for key in _ROLE_KEYS):
        return value
    if value[0].get("type") in (*_TEXT_TYPES, *_IMAGE_TYPES):
        return [{"role": "user", "content": value}]
    if all(isinstance(pair, Mapping) and "user" in pair for pair in value):
        return [{"role": role, "content": pair[role]} for pair in value for role in _ROLES if pair.get(role)]
    return None


def read_conversation(messages: Sequence[Any], where: str) -> Conversation:
    require(len(messages) <= MAX_TURNS, f"{where}: the limit is {MAX_TURNS:,} messages, and it has {len(messages):,}.")
    conversation = Conversation()
    for number, message in enumerate(messages, 1):
        try:
            conversation.turns.append(_turn(message, conversation.left_out))
        except MMDecodeError as error:
            raise MMDecodeError(f"{where}, message {number}: {error}") from None
    require(any(turn.role == "user" for turn in conversation.turns), f"{where}: no message is the user's.")
    return conversation


def _filled(given: Mapping[str, Any]) -> dict[str, Any]:
    """Parquet gives every message every key, and clients send theirs back with empty ones."""
    return {
        key: value for key, value in given.items() if value is not None and not (isinstance(value, list) and not value)
    }


def _take(given: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((given.pop(key) for key in keys if key in given), None)


def _turn(message: Any, left_out: list[str]) -> Turn:
    require(isinstance(message, Mapping), f"a message is an object with a role and content, not {message!r:.40}.")
    rest = _filled(message)
    role, content, images = _take(rest, _ROLE_KEYS), _take(rest, _CONTENT_KEYS), _take(rest, ("images", "image"))
    role = str(role).strip().lower()
    require(rest.keys().isdisjoint(_TOOL_KEYS), "tools cannot be called. Remove the messages about them.")
    require(role in _ROLES, f"the role {role!r:.40} is not system, user or assistant. Rename or remove it.")
    require(content is not None or images is not None, f"it has no content, only: {', '.join(map(str, message))}.")

    parts: list[str | Slot] = []
    if images is not None:
        parts += map(Slot, images if isinstance(images, list | tuple) else [images])
    if content is not None:
        parts += (_part(part, left_out) for part in (content if isinstance(content, list | tuple) else [content]))
    left_out += [str(key) for key in rest if key not in _IDLE_KEYS]
    return Turn(_ROLES[role], parts)


def _part(part: Any, left_out: list[str]) -> str | Slot:
    if isinstance(part, str | int | float):
        return str(part)
    require(isinstance(part, Mapping), f"content is text or a list of parts, not {part!r:.40}.")
    rest = _filled(part)
    kind = rest.get("type") or next((key for key in ("text", "image", "video") if key in rest), next(iter(rest), None))
    result: str | Slot
    if kind in _TEXT_TYPES:
        result = _take(rest, ("text", "value"))
        require(isinstance(result, str), "a text part has no `text`.")
    elif kind in _IMAGE_TYPES:
        require("file_id" not in rest, "an uploaded file cannot be fetched. Give the image as a data URL or a path.")
        image = _take(rest, _IMAGE_KEYS)
        if isinstance(image, Mapping) and ("url" in image or "data" in image):
            rest |= {key: value for key, value in image.items() if key not in ("url", "data", "media_type")}
            image = image.get("url") or image.get("data")
        require(not isinstance(image, list), "a list of frames has no times. Give a video file, or an image part each.")
        number = rest["index"] + 1 if isinstance(rest.get("index"), int) else None
        result = Slot(None, number) if is_blank(image) else Slot(image)
    else:
        raise MMDecodeError(
            f"only text, images and videos can be shown to the model, not {kind!r:.40}. Remove that part."
        )
    is_idle = {"detail": rest.get("detail") != "low", "text": is_blank(rest.get("text"))}
    left_out += [str(key) for key in rest if key not in _IDLE_KEYS and not is_idle.get(key)]
    return result
