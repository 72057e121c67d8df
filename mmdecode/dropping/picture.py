"""A picture of the patches that survived, stage by stage."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.prompt import Layout
from mmdecode.core.state import RequestState

_SIDE, _GAP, _CAPTION = 384, 10, 42  # pixels
_ACROSS = 7  # panels in a row
_DROPPED = 0.15  # brightness


def draw_kept(row: RequestState) -> Image.Image:
    """For each image, what the model saw and then one panel per stage, with the dropped patches darkened.

    An overview gets a row of its own. If entries left the cache, a last panel is brighter where more layers kept them.
    """
    adapter, strips = VisionAdapter.of(row.engine.adapter), []
    stages = _stages(row)
    for number, visual in enumerate(row.prompt.images):
        seen = adapter.image(replace(visual, source=None))
        scale = _SIDE / max(seen.size)
        seen = seen.resize((max(1, round(seen.width * scale)), max(1, round(seen.height * scale))))
        rows, columns = adapter.tiling(visual)
        overview = rows * columns or None
        for part in ("tiles", "overview") if overview else ("",):
            panels = [(f"Image {number + 1}\n{part}", seen)]
            for title, layouts in stages:
                boxes = [_boxes(layout, number, overview, part) for layout in layouts]
                count = sum(map(len, boxes)) / len(boxes)
                panels.append((f"{title}\n{round(count, 1):g} tokens", _shade(seen, boxes)))
            strips += [panels[at : at + _ACROSS] for at in range(0, len(panels), _ACROSS)]
    return _sheet(strips or [[("The prompt has no image.", Image.new("RGB", (_SIDE, 1), "white"))]])


def _stages(row: RequestState) -> list[tuple[str, Sequence[Layout]]]:
    stages: list[tuple[str, Sequence[Layout]]] = []
    for _, group in groupby(range(len(row.computed)), lambda layer: len(row.computed[layer])):
        first, *rest = group
        stages.append((f"Layers {first} to {rest[-1]}" if rest else f"Layer {first}", [row.computed[first]]))
    if list(map(len, row.layouts)) != list(map(len, row.computed)):
        stages.append(("Cache, mean of all layers", row.layouts))
    return stages


def _boxes(layout: Layout, image: int, overview: int | None, part: str) -> list[list[float]]:
    shown = layout.image == image
    if overview is not None:
        shown &= (layout.tile == overview) == (part == "overview")
    return list(layout.boxes[shown].tolist())


def _shade(image: Image.Image, layers: Sequence[Sequence[Sequence[float]]]) -> Image.Image:
    light = np.zeros((image.height, image.width), np.float32)
    for boxes in layers:
        for left, top, right, bottom in (np.reshape(boxes, (-1, 4)) * np.tile(image.size, 2)).round().astype(int):
            # A thin edge stays dark, so that merged tokens show as larger cells.
            edge = int(min(right - left, bottom - top) > 5)
            light[top + edge : bottom, left + edge : right] += 1 / len(layers)
    brightness = _DROPPED + (1 - _DROPPED) * light.clip(0, 1)
    return Image.fromarray((np.asarray(image) * brightness[..., None]).round().astype(np.uint8))


def _sheet(strips: Sequence[Sequence[tuple[str, Image.Image]]]) -> Image.Image:
    heights = [_CAPTION + strip[0][1].height + _GAP for strip in strips]
    sheet = Image.new("RGB", (_GAP + max(map(len, strips)) * (_SIDE + _GAP), _GAP + sum(heights)), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    for number, strip in enumerate(strips):
        for column, (caption, panel) in enumerate(strip):
            left, top = _GAP + column * (_SIDE + _GAP), _GAP + sum(heights[:number])
            draw.multiline_text((left, top), caption, "black", font)
            sheet.paste(panel, (left, top + _CAPTION))
    return sheet
