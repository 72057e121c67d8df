"""From an input record to the question that it asks, and back to a line of output."""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from mmdecode.defaults import DEFAULT_PROMPT
from mmdecode.errors import MMDecodeError, require
from mmdecode.jobs.settings import Settings
from mmdecode.records import Record
from mmdecode.records.fields import is_blank, is_known, plain
from mmdecode.records.photos import find_image
from mmdecode.utils.plain import jsonable as jsonable  # version 0.1 had it here
from mmdecode.utils.questions import asks_yes_or_no

Photos = tuple[str | bytes, ...]  # paths, or the content of files

_OWN = ("answer", "error", "margin", "seed", "stats", "source", "line", "record")  # the fields that a run adds
# LLaVA's files mark where the image goes. The look-behind tries a run of spaces once, and not from each of them.
_PLACEHOLDER = re.compile(r"^(?:\s*<image>)+\s*|(?<!\s)\s*<image>\s*$")


@dataclass(frozen=True, slots=True)
class Task:
    number: int  # its place in the input, from 0
    group: int  # shared by the tasks about the same photos
    photos: Photos
    prompt: str
    identity: str  # what its seed is made from
    yes_no: bool
    caption: str | None = None  # the answer that an audit checks


def fingerprint(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


def question_of(record: Record, settings: Settings) -> str | None:
    """The record's own question, unless it has no such field or the run has one for all."""
    if settings.prompt is not None or settings.audit:
        return None
    question = settings.fields.get(record, "prompt")
    if settings.fields.name(record, "prompt") is None:
        asks = any(isinstance(value, str) and "?" in value and " " in value for value in record.fields.values())
        require(
            not asks and not _has_yes_no_label(record),
            f"{record.where}: no field has a usual name for the question. Name one of {', '.join(record.fields)} "
            "with --prompt-field, or give --prompt.",
        )
        return None
    require(not is_blank(question), f"{record.where}: the question is empty.")
    require(isinstance(question, str), f"{record.where}: the question must be text, not {question!r:.40}.")
    return _PLACEHOLDER.sub("", question)


def caption_of(record: Record, settings: Settings) -> str | None:
    """The record's own answer, if the run is an audit."""
    if not settings.audit:
        return None
    caption = settings.fields.get(record, "answer")
    require(
        settings.fields.name(record, "answer"),
        f"{record.where}: no field has a usual name for the caption. Name one of {', '.join(record.fields)} "
        "with --answer-field.",
    )
    require(isinstance(caption, str), f"{record.where}: the caption must be text, not {caption!r:.40}.")
    return str(caption)


def common_prompt(settings: Settings) -> str:
    return DEFAULT_PROMPT if settings.prompt is None else settings.prompt


def _has_yes_no_label(record: Record) -> bool:
    labels = (value for name, value in record.fields.items() if is_known(name))
    return any(isinstance(label, str) and label.strip(" .").lower() in ("yes", "no") for label in labels)


def is_yes_no(record: Record, prompt: str, settings: Settings) -> bool:
    return asks_yes_or_no(prompt) or (settings.prompt is None and _has_yes_no_label(record))


def image_names(record: Record, settings: Settings) -> Photos:
    """As the record gives them. Parquet files of `datasets` hold the images themselves."""
    require(
        settings.fields.name(record, "image"),
        f"{record.where}: no field has a usual name for the image. Name one of {', '.join(record.fields)} "
        "with --image-field.",
    )
    given = settings.fields.get(record, "image")
    names: list[str | bytes] = []
    for item in given if isinstance(given, list | tuple) else [given]:
        value = (item.get("bytes") or item.get("path")) if isinstance(item, Mapping) else item
        if isinstance(value, float) and (value.is_integer() or math.isnan(value)):
            value = None if math.isnan(value) else int(value)
        if isinstance(value, str | bytes | os.PathLike | int):
            names.append(value if isinstance(value, bytes) else str(value))
        elif value is None:
            names.append("")
        else:
            raise MMDecodeError(f"{record.where}: an image must be a file's name, not {value!r:.40}.")
    return tuple("" if is_blank(name) else name for name in names)


def image_folders(source: str, settings: Settings) -> tuple[Path, ...]:
    """Where the names of a source's records may start from, the likeliest first."""
    if settings.images is not None:
        return (Path(settings.images).expanduser().absolute(),)
    path = Path(source).expanduser().absolute()
    return path if path.is_dir() else path.parent, Path.cwd()


def locate(name: str | bytes, folders: tuple[Path, ...]) -> str | bytes:
    """The image's path. That of a missing one is where it ought to be."""
    if isinstance(name, bytes) or not name or "://" in name:
        return name
    found = next(filter(None, (find_image(name, folder) for folder in folders)), folders[0] / name)
    return str(found)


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
