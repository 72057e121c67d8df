import io

import numpy as np
import pytest
from PIL import Image, ImageCms

import mmdecode as mm
from mmdecode.errors import ImageError
from mmdecode.utils.images import open_image
from tests.support import tiny


def saved(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def flat(mode, colour):
    return Image.new(mode, (8, 6), colour)


def palette():
    image = flat("P", 1)
    image.putpalette([0, 0, 0, 200, 10, 30])
    return image


CASES = {
    "grey": (saved(flat("L", 90), "PNG"), (90, 90, 90)),
    "one bit": (saved(flat("1", 1), "PNG"), (255, 255, 255)),
    "16-bit PNG": (saved(flat("I;16", 32896), "PNG"), (128, 128, 128)),
    "16-bit big-endian TIFF": (saved(flat("I;16B", 32896), "TIFF"), (128, 128, 128)),
    "32-bit TIFF": (saved(flat("I", 32896), "TIFF"), (128, 128, 128)),
    "float TIFF": (saved(flat("F", 0.5), "TIFF"), (128, 128, 128)),
    "palette": (saved(palette(), "PNG"), (200, 10, 30)),
    "transparent palette": (saved(palette(), "PNG", transparency=1), (255, 255, 255)),
    "CMYK": (saved(flat("CMYK", (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    "half transparent": (saved(flat("RGBA", (0, 0, 255, 128)), "PNG"), (127, 127, 255)),
    "transparent grey": (saved(flat("LA", (0, 0)), "PNG"), (255, 255, 255)),
    "WebP": (saved(flat("RGB", (1, 200, 3)), "WEBP", lossless=True), (1, 200, 3)),
    "animated GIF": (saved(flat("RGB", "red"), "GIF", save_all=True, append_images=[flat("RGB", "blue")]), (255, 0, 0)),
}


@pytest.mark.parametrize("name", CASES)
def test_as_path_bytes_and_pil(name, tmp_path):
    data, colour = CASES[name]
    (path := tmp_path / "wrong-extension.jpg").write_bytes(data)
    for source in (path, str(path), data, Image.open(io.BytesIO(data))):
        image = open_image(source)
        assert (image.mode, image.size) == ("RGB", (8, 6))
        assert np.abs(np.asarray(image, int) - colour).max() <= 2


def test_exif_rotation_is_applied_once():
    upright, exif = tiny.picture(0), Image.Exif()
    exif[0x0112] = 6
    opened = open_image(saved(upright.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif))
    assert opened.tobytes() == open_image(opened).tobytes() == upright.tobytes()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_images_name_the_cause(tmp_path):
    whole = saved(tiny.picture(0, (300, 300)), "JPEG")
    cases = [
        (tmp_path / "absent.png", "absent.png' does not exist"),
        (tmp_path, "is a folder"),
        (b"", "not an image"),
        (b"<html>", "not an image"),
        (whole[: len(whole) // 2], "truncated"),
        (saved(Image.new("1", (13000, 12000)), "PNG"), "limit of 150,000,000 pixels"),
        (saved(Image.new("1", (20000, 20000)), "PNG"), "limit of 150,000,000 pixels"),
        (3, "not int"),
    ]
    for source, message in cases:
        with pytest.raises(mm.MMDecodeError, match=message):
            open_image(source)


def test_a_bad_tag_costs_neither_the_picture_nor_its_rotation():
    upright, exif = tiny.picture(0), Image.Exif()
    exif.update({0x0112: 6, 0x011A: 72.0})
    content = saved(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)
    as_text = content.replace(b"\x01\x1a\x00\x05", b"\x01\x1a\x00\x02")  # the resolution's type
    assert as_text != content and open_image(as_text).tobytes() == open_image(content).tobytes()
    assert open_image(as_text).size == upright.size
    junk = saved(upright, "PNG", exif=b"Exif\0\0junk", icc_profile=b"junk")
    assert open_image(junk).tobytes() == upright.tobytes()


@pytest.mark.parametrize(
    ("mode", "black", "white"), [("I;16", 0, 1023), ("I;16", 0, 4095), ("I", -1000, 3000), ("F", -1.0, 1.0)]
)
def test_a_range_that_the_file_does_not_state_is_found_and_told(mode, black, white):
    image = Image.new(mode, (3, 1))
    image.putdata([black, type(white)((black + white) / 2), white])
    with pytest.warns(mm.InputWarning, match=f"{white:g} as white"):
        assert list(open_image(saved(image, "TIFF")).tobytes()[::3]) == pytest.approx([0, 128, 255], abs=1)


def test_a_colour_profile_is_applied_where_it_shows():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"none").replace(b"bXYZ", b"rXYZ").replace(b"none", b"bXYZ")
    opened = open_image(saved(flat("RGB", "red"), "PNG", icc_profile=swapped))
    assert opened.getpixel((0, 0)) == open_image(opened).getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=2)
    assert open_image(saved(tiny.picture(0), "PNG", icc_profile=srgb)).tobytes() == tiny.picture(0).tobytes()


def test_further_pages_are_told_of():
    with pytest.warns(mm.InputWarning, match="only the first is shown"):
        open_image(saved(flat("RGB", "red"), "TIFF", save_all=True, append_images=[flat("RGB", "blue")]))


def test_a_bad_image_among_many_is_named_by_its_position():
    with pytest.raises(ImageError, match="index 2: The image is not an image"):
        tiny.vlm("llava").ask_many([tiny.picture(0), tiny.picture(1), b"junk"], "What?", max_new_tokens=1)


@pytest.mark.parametrize(
    ("wrong", "right"), [("max_tokens", "max_new_tokens"), ("whole", "whole_sentences"), ("q", "")]
)
def test_an_unknown_option_gets_a_few_names(wrong, right):
    with pytest.raises(mm.MMDecodeError, match=right or "nearest") as caught:
        tiny.vlm("llava").ask(tiny.picture(0), **{wrong: 1})
    assert len(str(caught.value)) < 150
