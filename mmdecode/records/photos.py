"""The images and videos that records name or hold."""

import ast
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmdecode.defaults import VIDEO_SUFFIXES
from mmdecode.errors import ImageError

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".jfif", ".ppm", ".heic")
_RARER_SUFFIXES = (".jpe", ".jp2", ".heif", ".hif", ".pgm", ".pbm", ".pnm", ".tga", ".mpo", ".apng", ".qoi")
_COCO = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{1,12})")
_COCO_PREFIXES = ("", "COCO_val2014_", "COCO_train2014_", "COCO_test2015_")
# How JPEG, PNG, GIF, WebP, BMP, TIFF and HEIC or AVIF begin.
_BASE64 = re.compile(r"(?:/9j/|iVBORw0KGg|R0lGOD|UklGR|Qk[0-3]|SUkq|TU0A|AAAA..Z0eX)[\w+/=\s-]{32}", re.ASCII)
_LONGER_THAN_A_NAME = re.compile(r"[\w+/=-]{1000,}+", re.ASCII)
_LONGEST_LIST = 1000  # items of a list that is written out in one cell


def is_image_name(name: str) -> bool:
    return name[-8:].lower().endswith((*SUFFIXES, *_RARER_SUFFIXES))


def is_video_name(name: str) -> bool:
    return name[-8:].lower().endswith(VIDEO_SUFFIXES)


def is_media_name(name: str) -> bool:
    return is_image_name(name) or is_video_name(name)


def find_image(name: str, folder: Path) -> Path | None:
    """The file that `name` stands for: a path, a Windows path, a name without its suffix, or a COCO id."""
    return next((path for path in _spellings(name, folder) if os.path.isfile(path)), None)


def _spellings(name: str, folder: Path) -> Iterator[Path]:
    yield folder / os.path.expanduser(name)
    path = folder / name.strip().replace("\\", "/")
    yield path
    if not is_media_name(name):
        yield from (Path(f"{path}{suffix}") for lower in SUFFIXES for suffix in (lower, lower.upper()))
    # COCO's 2014 and 2017 editions name the same photos differently. Other sets' bare numbers are not COCO's.
    stem = path.stem if is_image_name(name) else path.name
    if (coco := _COCO.fullmatch(stem)) and (len(coco[1]) == 12 or not is_image_name(name)):
        yield from (path.parent / f"{prefix}{coco[1].zfill(12)}.jpg" for prefix in _COCO_PREFIXES)
    yield path.parent / "images" / path.name  # some of MME's subtasks
    if not is_media_name(name):
        yield from (Path(f"{path}{suffix}") for suffix in VIDEO_SUFFIXES)


def is_embedded(value: object) -> bool:
    """Whether this text is an image's content, in base64 or as a data URL, and not its name."""
    if not isinstance(value, str):
        return False
    is_data_url = value[:5].lower() == "data:" and ";base64," in value[:200]
    return is_data_url or (bool(_BASE64.match(value)) and not is_image_name(value))


def unwrapped(image: Any) -> Any:
    """`datasets` holds an image as its bytes and its path. Any other value is returned as it is."""
    return (image.get("bytes") or image.get("path") or image.get("url")) if isinstance(image, Mapping) else image


def content_of(value: Any) -> bytes | None:
    """The file that `value` holds, as bytes, base64, a data URL or a loaded image. `None` for a name."""
    if isinstance(value, bytes):
        return value
    is_encoded = is_embedded(value) or (isinstance(value, str) and _LONGER_THAN_A_NAME.fullmatch(value))
    if not is_encoded and not hasattr(value, "getpixel") and getattr(value, "ndim", 0) < 2:
        return None
    from mmdecode.utils import images

    with suppress(ImageError):
        if isinstance(value, str):
            return images.read_data_url(value if images.is_data_url(value) else f"data:;base64,{value}")
        images.open_image(value).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()
    return b""  # it fails as any damaged image does, at the cost of its own record only


def listed(value: Any) -> Any:
    """The list that a table's cell spells out, as pandas and JSON write one. Any other value is returned as it is."""
    if getattr(value, "ndim", 0) == 1:  # a data frame's
        return value.tolist()
    if not isinstance(value, str) or not re.match(r"\s*\[\s*['\"\]\d-]", value) or value.count(",") > _LONGEST_LIST:
        return value
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        items = ast.literal_eval(value.strip())
        # Python would join the items of a NumPy array, which has no commas between them.
        if isinstance(items, list) and (len(items) != 1 or not re.search(r"['\"]\s+['\"]", value)):
            return items
        return [ast.literal_eval(item) for item in re.findall(r"'(?:[^'\\]|\\.)*+'|\"(?:[^\"\\]|\\.)*+\"", value)]
    return value
