"""Writing generated pictures: PNG files that say how they were made, and contact sheets."""

import io
import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps
from PIL.PngImagePlugin import PngInfo

from mmdecode.errors import MMDecodeError, require
from mmdecode.utils.files import atomic_write
from mmdecode.utils.images import DAMAGED

VERSION = 1  # of the record in a PNG
_SHEET_SIDE = 4096  # pixels that the tiles of a sheet share
_TILE_SIDES = (96, 384)
_CAPTION, _GAP = 16, 4


def check_target(path: Path, overwrite: bool) -> None:
    require(not path.is_dir(), f"{str(path)!r} is a folder. Name a file, such as {str(path / 'picture.png')!r}.")
    require(path.suffix.lower() == ".png", f"Pictures are saved as PNG, so {str(path)!r} must end in .png.")
    if not overwrite and os.path.lexists(path):
        raise _taken(path)
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    require(folder.is_dir() and os.access(folder, os.W_OK), f"Cannot write to {str(folder)!r}.")


def _taken(path: Path) -> MMDecodeError:
    return MMDecodeError(f"{str(path)!r} already exists. Choose another name, or give --overwrite (overwrite=True).")


def png_bytes(image: Image.Image, record: Mapping[str, Any]) -> bytes:
    """`record` is stored whole as JSON under `mmdecode`, and its main entries as text that any viewer shows."""
    info, encoded = PngInfo(), io.BytesIO()
    info.add_text("mmdecode", json.dumps({"version": VERSION, **record}))
    for key in ("model", "prompt", "seed", "methods"):
        if (value := record.get(key)) is not None:
            text = "+".join(value) if isinstance(value, list) else str(value)
            info.add_text(key, text.encode(errors="backslashreplace").decode())
    image.save(encoded, "PNG", pnginfo=info)
    return encoded.getvalue()


def save_png(image: Image.Image, path: Path, record: Mapping[str, Any], overwrite: bool = False) -> None:
    check_target(path, overwrite)
    content = png_bytes(image, record)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_write(path, replace=overwrite) as scratch:
            scratch.write_bytes(content)
    except FileExistsError:
        raise _taken(path) from None


def stored_record(path: Path) -> dict[str, Any] | None:
    """What `save_png` stored in a file. `None` for any other file, and for a damaged one."""
    with suppress(*DAMAGED, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as image:
        record = json.loads(image.info["mmdecode"])
        image.verify()
        return record if isinstance(record, dict) else None
    return None


def tile(image: Image.Image, count: int) -> Image.Image:
    """`image` at the size that it has on a sheet of `count`. Tiny pictures keep their square pixels."""
    side = min(max(*image.size, _TILE_SIDES[0]), _TILE_SIDES[1], _SHEET_SIDE // math.ceil(math.sqrt(count)))
    resampling = Image.Resampling.NEAREST if side > max(image.size) else Image.Resampling.LANCZOS
    return ImageOps.contain(image, (side, side), resampling)


def contact_sheet(images: Sequence[Image.Image], captions: Sequence[str] | None = None) -> Image.Image:
    """The images on a square grid, row by row, each with its caption below it."""
    require(images, "A contact sheet needs at least one image.")
    require(captions is None or len(captions) == len(images), "Give one caption per image, or none.")
    tiles, columns = [tile(image, len(images)) for image in images], math.ceil(math.sqrt(len(images)))
    width, height = max(each.width for each in tiles), max(each.height for each in tiles)
    across, down = width + _GAP, height + _GAP + (_CAPTION if captions else 0)
    sheet = Image.new("RGB", (columns * across + _GAP, math.ceil(len(tiles) / columns) * down + _GAP), "white")
    font = ImageFont.load_default(12)
    for index, each in enumerate(tiles):
        left, top = _GAP + index % columns * across, _GAP + index // columns * down
        sheet.paste(each, (left, top))
        if captions:
            strip = Image.new("RGB", (width, _CAPTION), "white")  # clips a long caption
            ImageDraw.Draw(strip).text((0, 1), " ".join(captions[index][:200].split()), "black", font)
            sheet.paste(strip, (left, top + height))
    return sheet
