"""Images of 2048 by 1536 pixels with a few small words in them, and how much of those an answer holds."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from mmdecode.utils.images import open_image

QUESTION = "What does the text in the image say?"
LEAD = ' The text in the image is "'  # the answer starts so, or the model often describes the picture instead
# A sign on an enlarged, so soft, photo; a sign among twelve sharp photos; words all over a white page;
# and the first again, in finer print. Each has its range of font sizes, in pixels.
KINDS = {"photo": (14, 24), "collage": (14, 24), "page": (14, 24), "fine print": (10, 13)}

_SIZE, _TILE = (2048, 1536), 512
_WORDS = (
    "anchor autumn basket border bridge butter candle canyon carpet castle cherry circle copper cotton dragon engine "
    "falcon finger garden ginger hammer harbor helmet island jacket jungle kettle ladder lemon magnet marble meadow "
    "mirror needle orange oyster palace pencil pepper pillow planet pocket rabbit ribbon rocket saddle silver spider "
    "summer temple thunder ticket timber tomato tunnel turtle valley velvet violin walnut winter wizard yellow zipper"
)


@dataclass(frozen=True)
class Sample:
    kind: str
    image: Image.Image
    words: list[str]
    boxes: list[tuple[float, ...]]  # of the text, as fractions of the image

    def recall(self, answer: str) -> float:
        return len(set(self.words) & set(re.findall("[a-z]+", answer.lower()))) / len(self.words)


def render(kind: str, photos: Sequence[Path], seed: str) -> Sample:
    """A collage shuffles the first twelve photos, and a single photo is one of the first four."""
    draws = random.Random(f"{kind} {seed}")
    image = Image.new("RGB", _SIZE, "white")
    if kind in ("photo", "fine print"):
        image = ImageOps.fit(open_image(draws.choice(photos[:4])), _SIZE)
    elif kind == "collage":
        for place, photo in enumerate(draws.sample(photos[:12], 12)):
            image.paste(ImageOps.fit(open_image(photo), (_TILE, _TILE)), (place % 4 * _TILE, place // 4 * _TILE))
    words = draws.sample(_WORDS.split(), 6 if kind == "page" else 3)
    lines = words if kind == "page" else [" ".join(words)]
    draw, font, boxes = ImageDraw.Draw(image), ImageFont.load_default(draws.randint(*KINDS[kind])), []
    for number, line in enumerate(lines):
        top = (number + draws.uniform(0.02, 0.8 if kind == "page" else 0.96)) * _SIZE[1] / len(lines)
        place = (round(draws.uniform(10, _SIZE[0] - 10 - font.getlength(line))), round(top))
        box = draw.textbbox(place, line, font)
        draw.rectangle((box[0] - 6, box[1] - 6, box[2] + 6, box[3] + 6), "white")
        draw.text(place, line, "black", font)
        boxes.append(tuple(edge / side for edge, side in zip(box, _SIZE * 2, strict=True)))
    return Sample(kind, image, words, boxes)
