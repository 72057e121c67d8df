"""The images and videos of a record: which fields hold them, and where their files are."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from mmdecode.errors import MMDecodeError
from mmdecode.jobs.settings import Settings
from mmdecode.records import Fields, Record
from mmdecode.records.fields import is_blank, is_video_field, plain, video_fields
from mmdecode.records.photos import content_of, find_image, is_image_name, is_video_name, listed, unwrapped

Photos = tuple[str | bytes, ...]  # paths, or the content of files

_NUMBERED = re.compile(r"(?:image|img)(\d{1,3})(?:path|file|filename)?")


def image_fields(record: Record, settings: Settings, mentioned: Collection[int] = ()) -> list[str]:
    """In order. `mentioned` are the numbers that the record's text gives its images, as MMMU's does."""
    numbered = sorted(
        (name for name in record.fields if _number(name) is not None), key=lambda name: _number(name) or 0
    )
    if settings.image_field is not None:
        given = [settings.image_field] if settings.image_field in record.fields else settings.image_field.split(",")
        named = [str(Fields(image=name.strip()).name(record, "image")) for name in given]
        return numbered if named[0] in numbered and set(mentioned) - set(map(_number, named)) else named
    usual = settings.fields.name(record, "image")
    has_usual = usual is not None and not is_blank(record.fields[usual])
    # Beside an image, a video is more often where the image came from than something to be shown.
    if not has_usual and all(is_blank(record.fields[name]) for name in numbered) and (videos := video_fields(record)):
        return videos[:1]
    is_a_second = has_usual and numbered and _number(numbered[0]) == 2 and plain(str(usual)) in ("image", "img")
    if is_a_second:
        return [str(usual), *numbered]
    if numbered and (not has_usual or mentioned):
        return numbered
    if usual is not None and not has_usual:  # VLMEvalKit's `image` may be empty beside its `image_path`
        rest = replace(record, fields={name: value for name, value in record.fields.items() if name != usual})
        others = [name for name in Fields().names(rest, "image") if is_image_name(str(record.fields[name]))]
        return [usual, *others[:1]]
    return [] if usual is None else [usual]


def shows_video(names: list[str], images: Mapping[int, Any]) -> bool:
    """Whether these fields and their values are named as videos are."""
    are_files = any(isinstance(value, str) and is_video_name(value) for value in images.values())
    return are_files or any(map(is_video_field, names))


def images_in(record: Record, names: list[str]) -> dict[int, Any]:
    """The values of those fields, by the numbers with which a text would mention them."""
    images: dict[int, Any] = {}
    for name in names:
        value = listed(record.fields[name])
        if isinstance(value, list | tuple):
            first = max(images, default=0) + 1
            images |= {number: "" if is_blank(item) else item for number, item in enumerate(value, first)}
        elif not is_blank(value):
            own = _number(name)
            images[max(images, default=0) + 1 if own is None or own in images else own] = value
    return images


def _number(name: str) -> int | None:
    match = _NUMBERED.fullmatch(plain(name))
    return int(match[1]) if match else None


def name_or_content(image: Any, where: str) -> str | bytes:
    value = unwrapped(image)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if is_blank(value):
        return ""
    if (content := content_of(value)) is not None:
        return content
    if not isinstance(value, str | os.PathLike | int):
        raise MMDecodeError(f"{where}: an image must be a file's name or content, not {value!r:.40}.")
    name = str(value)
    return unquote(urlsplit(name).path) if name.startswith("file:///") else name


def image_folders(source: str, settings: Settings) -> tuple[Path, ...]:
    """Where the names of a source's records may start from, the likeliest first."""
    if settings.images is not None:
        return (Path(settings.images).expanduser().absolute(),)
    path = Path(source).expanduser().absolute()
    return path if path.is_dir() else path.parent, Path.cwd()


def locate(names: Photos, record: Record, folders: tuple[Path, ...]) -> Photos:
    """The images' paths. That of a missing one is where it ought to be."""
    folders = (*folders, *(folders[0] / name for name in subfolders(record)))
    return tuple(_located(name, folders) for name in names)


def subfolders(record: Record) -> list[str]:
    """MME keeps each subtask's images apart, and ScienceQA each question's."""
    category, split, id = map(record.fields.get, ("category", "split", "id"))
    own = [f"{split}/{id}", f"images/{split}/{id}", str(id)] if isinstance(split, str) and id is not None else []
    return [category, *own] if isinstance(category, str) else own


def _located(name: str | bytes, folders: tuple[Path, ...]) -> str | bytes:
    if isinstance(name, bytes) or not name or "://" in name:
        return name
    return str(next(filter(None, (find_image(name, folder) for folder in folders)), folders[0] / name))
