"""From an image as it is stored to the picture that a viewer shows. Bad metadata never costs the pixels."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms

from mmdecode.errors import Note

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SENSOR_BITS = (8, 10, 12, 14, 16)
# Mean shift, of 255. Cameras' profiles stay under it, and so their photos keep the pixels that transformers reads.
_VISIBLE_SHIFT = 16
_PROBE = (32, 32)


def as_shown(image: Image.Image, note: Note) -> Image.Image:
    """An upright 8-bit RGB copy on white, without the metadata, which must not be applied a second time."""
    is_deep_colour = any(";16" in str(tile[3]) for tile in getattr(image, "tile", None) or ())
    image.load()
    turn, profile = _turn(image), image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        image, profile = _grey_to_8_bits(image, note), None
    elif is_deep_colour and image.mode == "RGB":
        image = _brightened(image, note)

    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    shown = _in_srgb(image if alpha is None else image.convert("RGBA"), profile)
    if alpha is not None:
        shown.putalpha(alpha)
        shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown).convert("RGB")
    shown = shown if turn is None else shown.transpose(turn)
    shown.info = {}
    return shown


def _turn(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` writes all the other tags anew, and fails on any odd one."""
    with suppress(Exception):
        return _TURNS.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    return None


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with suppress(ImageCms.PyCMSError, OSError, TypeError):  # damaged, or meant for another mode
            source = image if image.mode in ("RGB", "CMYK", "L", "LAB") else image.convert("RGB")
            to_srgb = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), source.mode, "RGB")
            probe = source.resize(_PROBE, Image.Resampling.NEAREST)
            shift = np.asarray(to_srgb.apply(probe), float) - np.asarray(probe.convert("RGB"))
            if np.abs(shift).mean() > _VISIBLE_SHIFT:
                return to_srgb.apply(source)
    return image.convert("RGB")


def _grey_to_8_bits(image: Image.Image, note: Note) -> Image.Image:
    """PIL would clip at 255. A file does not say how many of its bits the sensor filled, so the values decide."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    is_signed = low < -0.1 * abs(high)  # a filter's slight undershoot is not
    whites = [*([1] if image.mode == "F" else []), *(2**bits - 1 for bits in _SENSOR_BITS)]
    black, white = (low, high) if is_signed else (0, next((top for top in whites if high <= top), high))
    is_usual = white == 65535 or (white in (1, 255) and not image.mode.startswith("I;16"))
    if high > low and (is_signed or not is_usual):
        note(f"has values from {low:g} to {high:g}, so {black:g} is shown as black and {white:g} as white")
    scaled = (values - black) * (255 / ((white - black) or 1))
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))


def _brightened(image: Image.Image, note: Note) -> Image.Image:
    """PIL keeps the upper byte of 16-bit colour, which a 12-bit sensor leaves nearly black."""
    values = np.asarray(image)
    if not 0 < values.max() < 16:
        return image
    note("fills at most 12 of its 16 bits. It is brightened, with few shades; save it with 8 bits to keep them")
    return Image.fromarray(values * np.uint8(17 if values.max() > 3 else 85))
