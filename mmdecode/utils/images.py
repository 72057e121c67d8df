"""Opening images as people have them."""

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mmdecode.errors import ImageError

ImageLike = str | os.PathLike[str] | bytes | Image.Image

MAX_PIXELS = 150_000_000


def open_image(image: ImageLike) -> Image.Image:
    """An upright RGB copy of a path, bytes or a PIL image; of the first frame, with transparency laid on white."""
    if not isinstance(image, str | os.PathLike | bytes | Image.Image):
        raise ImageError(f"An image must be a path, bytes or a PIL image, not {type(image).__name__}.")
    if isinstance(image, str) and image.startswith("data:") and not os.path.exists(image):
        raise ImageError(f"{image!r} is a data URL, which is not read. Give the image's bytes, or a file.")
    name = repr(os.fspath(image)) if isinstance(image, str | os.PathLike) else "The image"
    try:
        if isinstance(image, Image.Image):
            return _to_rgb(image, name)
        with Image.open(io.BytesIO(image) if isinstance(image, bytes) else Path(image).expanduser()) as opened:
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
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ImageError(f"{name} is truncated or damaged: {error}") from None


def _too_large(name: str) -> ImageError:
    return ImageError(f"{name} is past the limit of {MAX_PIXELS:,} pixels. Scale it down first.")


def _to_rgb(image: Image.Image, name: str) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    if not image.width or not image.height:
        raise ImageError(f"{name} has no pixels.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """PIL would clip deep grey values at 255. Modes I and F state no range, so the values decide."""
    values = np.nan_to_num(np.asarray(image, np.float32)).clip(0)
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535) if image.mode == "F" else (255, 65535)
    white = next((top for top in ranges if values.max() <= top), values.max())
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
