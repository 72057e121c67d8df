"""Opening images as people have them."""

import base64
import io
import os
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from mmdecode.errors import ImageError, warn
from mmdecode.utils.pixels import as_shown

ImageLike = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any] | IO[bytes]

MAX_PIXELS = 150_000_000
# What the readers of Pillow and its plug-ins raise.
DAMAGED = (OSError, SyntaxError, ValueError, EOFError, TypeError, struct.error, LookupError, RuntimeError)

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_HEIC = re.compile(rb"(?s)....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1)")
_OF_SEVERAL_FRAMES = ("GIF", "PNG", "TIFF", "WEBP", "AVIF")  # a phone's JPEG and HEIC hold previews and depth maps
_NO_PICTURES = ("EPS", "WMF", "MPEG", "HDF5", "GRIB", "BUFR")  # Pillow knows them, but cannot decode them itself


def is_data_url(image: object) -> bool:
    return isinstance(image, str) and image[:5].lower() == "data:"


def read_data_url(url: str) -> bytes:
    head = _DATA_URL.match(url)
    if head is None:
        raise ImageError("A data URL must be of the form data:image/png;base64,...")
    try:
        # Encoders differ in their line breaks and padding.
        body = "".join(url[head.end() :].split()).rstrip("=")
        return base64.b64decode(body + "=" * (-len(body) % 4), altchars="-_", validate=True)
    except ValueError:
        raise ImageError("The image's data URL is not valid base64.") from None


def open_image(image: ImageLike) -> Image.Image:
    """An upright RGB copy of an image: of its first frame, with transparency laid on white."""
    if isinstance(image, np.ndarray):
        image = _from_array(image)
    elif isinstance(image, str) and is_data_url(image) and not os.path.exists(image):
        image = read_data_url(image)
    if isinstance(image, io.TextIOBase):
        raise ImageError("An image file must be opened for bytes, with 'rb'.")
    if not isinstance(image, str | os.PathLike | bytes | Image.Image) and not hasattr(image, "read"):
        raise ImageError(
            "An image must be a path, a data URL, bytes, an open file, a NumPy array or a PIL image, "
            f"not {type(image).__name__}."
        )
    name = repr(os.fspath(image)) if isinstance(image, str | os.PathLike) else "The image"
    if getattr(image, "closed", False):
        raise ImageError("The image's file is closed.")
    try:
        if isinstance(image, Image.Image):
            return _to_rgb(image, name)
        source = Path(image).expanduser() if isinstance(image, str | os.PathLike) else image
        with _open(io.BytesIO(source) if isinstance(source, bytes) else source, name) as opened:
            if opened.format in _OF_SEVERAL_FRAMES and _has_more_frames(opened):
                warn(f"{name} has several frames or pages, and only the first is shown. Save the others as images.")
            return _to_rgb(opened, name)
    except ImageError:
        raise
    except FileNotFoundError:
        hint = " URLs are not fetched; download the file first." if "://" in name else ""
        raise ImageError(f"The image {name} does not exist.{hint}") from None
    except IsADirectoryError:
        raise ImageError(f"{name} is a folder, not an image.") from None
    except PermissionError:
        raise ImageError(f"No permission to read {name}.") from None
    except UnidentifiedImageError:
        raise ImageError(f"{name} is not an image in a known format (JPEG, PNG, WebP, GIF, TIFF, BMP, ...).") from None
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except DAMAGED as error:
        raise ImageError(f"{name} is truncated or damaged: {error}") from None


def is_readable(path: Path) -> bool:
    """Whether a file begins as a picture does. Nothing is decoded."""
    try:
        with _open(path, "") as opened:
            return opened.format not in _NO_PICTURES
    except (ImageError, Image.DecompressionBombError):  # a picture, whose own error will be told
        return True
    except DAMAGED:
        return False


def _open(source: Path | IO[bytes], name: str) -> Image.Image:
    try:
        return Image.open(source)
    except UnidentifiedImageError:
        if not _HEIC.match(_start(source)):
            raise
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise ImageError(f"{name} is in HEIC format. To read it, run: pip install pillow-heif") from None
    # Registering the plug-in would change what `Image.open` does for the rest of the program.
    opened: Image.Image = HeifImageFile(source)
    return opened


def _start(source: Path | IO[bytes]) -> bytes:
    if isinstance(source, Path):
        with source.open("rb") as file:
            return file.read(12)
    with suppress(OSError, AttributeError):
        source.seek(0)
        start = source.read(12)
        source.seek(0)
        return start
    return b""


def _has_more_frames(image: Image.Image) -> bool:
    with suppress(*DAMAGED):
        return bool(getattr(image, "is_animated", False))
    return False


def _from_array(array: NDArray[Any]) -> Image.Image:
    """From [height, width], or with 1, 3 or 4 channels last or first. They are taken as RGB, not as OpenCV's BGR."""
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if not array.size or array.shape[2:] not in ((), (1,), (3,), (4,)) or array.ndim < 2:
        raise ImageError(f"An array of shape {array.shape} is not one image, which is [height, width, channels].")
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise _too_large("The array")
    if array.dtype != np.uint8:
        array = (array * (255 / _white(array))).round().astype(np.uint8)
    return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)


def _white(array: NDArray[Any]) -> int:
    """Floats run from 0 to 1, unless they are clearly on the scale of 255."""
    if array.dtype == np.uint16:
        return 65535
    if array.dtype.kind in "biuf" and array.min() >= 0:
        if array.dtype.kind in "bf" and array.max() <= 1:
            return 1
        if array.max() <= 255 and (array.dtype.kind != "f" or array.max() > 8):
            return 255
    raise ImageError(
        f"This {array.dtype} array's values are not from 0 to 1, or from 0 to 255. Give the image before it is "
        "normalised, or clip it."
    )


def _too_large(name: str) -> ImageError:
    return ImageError(f"{name} is past the limit of {MAX_PIXELS:,} pixels. Scale it down first.")


def _to_rgb(image: Image.Image, name: str) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    if not image.width or not image.height:
        raise ImageError(f"{name} has no pixels.")
    return as_shown(image, lambda finding: warn(f"{name} {finding}."))
