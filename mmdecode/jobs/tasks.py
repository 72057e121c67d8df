"""What a worker is handed for a record, and the record's own part of its line of output."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mmdecode.defaults import DEFAULT_PROMPT, DEFAULT_VIDEO_PROMPT
from mmdecode.errors import require
from mmdecode.jobs.images import Photos
from mmdecode.jobs.settings import Settings
from mmdecode.records import Record
from mmdecode.records.fields import plain, unnamed_field
from mmdecode.records.photos import is_embedded
from mmdecode.utils.plain import jsonable as jsonable  # version 0.1 had it here

Messages = list[dict[str, Any]]

_OWN = ("answer", "error", "margin", "seed", "stats", "source", "line", "record")  # the fields that a run adds
_DATA_URL = re.compile(r"(?<=;base64,)[\w+/=\\-]{40,}")


@dataclass(frozen=True, slots=True)
class Task:
    number: int  # its place in the input, from 0
    group: int  # shared by the tasks about the same photos
    photos: Photos
    prompt: str  # the text of the last user message
    identity: str  # what its seed is made from
    yes_no: bool
    caption: str | None = None  # the answer that an audit checks
    messages: Messages | None = None  # if there is more to ask than the photos and then the prompt
    options: Mapping[str, Any] | None = None  # the record's own, over those of the run

    @property
    def question(self) -> str | Messages:
        return self.messages or self.prompt


def fingerprint(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


def caption_of(record: Record, settings: Settings) -> str | None:
    """The record's own answer, if the run is an audit."""
    if not settings.audit:
        return None
    if settings.fields.name(record, "answer") is None:
        raise unnamed_field(record, "caption", "answer")
    caption = settings.fields.get(record, "answer")
    require(isinstance(caption, str), f"{record.where}: the caption must be text, not {caption!r:.40}.")
    return str(caption)


def common_prompt(settings: Settings, is_video: bool = False) -> str:
    default = DEFAULT_VIDEO_PROMPT if is_video else DEFAULT_PROMPT
    return default if settings.prompt is None else settings.prompt


def without_images(value: Any) -> Any:
    """`value` in strict JSON, with null for the content of each image. A loaded image leaves its file's name."""
    if isinstance(value, Mapping):
        return {str(name): without_images(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(without_images, value)]
    if isinstance(value, str):
        return None if is_embedded(value.lstrip("['\"")) else _DATA_URL.sub("", value) if ";base64," in value else value
    if hasattr(value, "getpixel"):
        return jsonable(getattr(value, "filename", None) or None)
    return None if getattr(value, "ndim", 0) > 1 else jsonable(value)


@lru_cache(maxsize=256)
def output_names(names: tuple[str, ...], own: tuple[str, ...] = _OWN) -> list[str]:
    """An input's field names, with `input_` before those that a run would otherwise overwrite."""
    renamed = []
    for name in names:
        if plain(name) in own:
            name = f"input_{plain(name)}"
            while name in names or name in renamed:
                name = f"input_{name}"
        renamed.append(name)
    return renamed
