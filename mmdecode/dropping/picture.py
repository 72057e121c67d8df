"""A picture of the frames and patches that survived, stage by stage."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import groupby
from statistics import fmean

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.prompt import Frame, Layout, Visual
from mmdecode.core.state import RequestState

_SIDE, _GAP, _CAPTION = 384, 10, 42  # pixels
_ACROSS = 7  # panels in a row
_FRAME_SIDE, _FRAMES_ACROSS = 160, 8
_DROPPED = 0.15  # brightness


Panel = tuple[str, Image.Image]  # with its caption
Stage = tuple[str, Sequence[Layout]]


def draw_kept(row: RequestState) -> Image.Image:
    """For each image, what the model saw and then one panel per stage, with the dropped patches darkened.

    An overview gets a row of its own. If entries left the cache, a last panel is brighter where more layers kept them.
    A video is a strip of all its frames for each stage, in which the frames that were never encoded are dark and grey.
    """
    adapter = VisionAdapter.of(row.engine.adapter)
    stages = _stages(row)
    strips: list[list[Panel]] = []
    for number, visual in enumerate(row.prompt.images):
        if visual.frame is None:
            strips += _image_strips(adapter, visual, number, stages)
    for given, kept in zip(adapter.videos(row.request.prompt), adapter.videos(row.prompt), strict=False):
        frames = row.request.prompt.images[given.start : given.stop]
        if row.prompt.images[kept.start].frame is not None:
            strips += _video_strips(adapter, frames, _numbers(row, frames, kept), stages)
    return _sheet(strips or [[("The prompt has no image.", Image.new("RGB", (_SIDE, 1), "white"))]])


def _seen(adapter: VisionAdapter, visual: Visual, side: int) -> Image.Image:
    seen = adapter.image(replace(visual, source=None))
    scale = side / max(seen.size)
    return seen.resize((max(1, round(seen.width * scale)), max(1, round(seen.height * scale))))


def _numbers(row: RequestState, frames: Sequence[Visual], kept: range) -> dict[Frame | None, int]:
    """Which of the prompt's images each frame is that was encoded. One that is held has the pixels of another."""
    pixels, images = {visual.frame: visual.pixels for visual in frames}, row.prompt.images
    return {images[image].frame: image for image in kept if images[image].pixels is pixels.get(images[image].frame)}


def _image_strips(
    adapter: VisionAdapter, visual: Visual, number: int, stages: Sequence[Stage]
) -> Iterator[list[Panel]]:
    seen = _seen(adapter, visual, _SIDE)
    rows, columns = adapter.tiling(visual)
    overview = rows * columns or None
    for part in ("tiles", "overview") if overview else ("",):
        panels = [(f"Image {number + 1}\n{part}", seen)]
        for title, layouts in stages:
            boxes = [_boxes(layout, number, overview, part) for layout in layouts]
            panels.append((f"{title}\n{_tokens(boxes)}", _shade(seen, boxes)))
        yield from (panels[at : at + _ACROSS] for at in range(0, len(panels), _ACROSS))


def _video_strips(
    adapter: VisionAdapter, frames: Sequence[Visual], numbers: Mapping[Frame | None, int], stages: Sequence[Stage]
) -> Iterator[list[Panel]]:
    pictures = [_seen(adapter, visual, _FRAME_SIDE) for visual in frames]
    for title, layouts in stages:
        panels: list[Panel] = []
        for visual, seen in zip(frames, pictures, strict=True):
            heading = "" if panels else title
            if visual.frame in numbers:
                boxes = [_boxes(layout, numbers[visual.frame], None, "") for layout in layouts]
                fate, seen = _tokens(boxes), _shade(seen, boxes)
            else:
                fate, seen = "dropped", _shade(seen.convert("L").convert("RGB"), [])
            panels.append((f"{heading}\n{_moment(visual)}: {fate}", seen))
        yield from (panels[at : at + _FRAMES_ACROSS] for at in range(0, len(panels), _FRAMES_ACROSS))


def _tokens(layers: Sequence[Sized]) -> str:
    return f"{round(fmean(map(len, layers)), 1):g} tokens"


def _moment(visual: Visual) -> str:
    assert visual.frame is not None
    return f"Frame {visual.frame.number + 1}" if visual.frame.seconds is None else f"{visual.frame.seconds:.1f} s"


def _stages(row: RequestState) -> list[Stage]:
    stages: list[Stage] = []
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


def _sheet(strips: Sequence[Sequence[Panel]]) -> Image.Image:
    heights = [_CAPTION + strip[0][1].height + _GAP for strip in strips]
    pitches = [max(strip[0][1].size) + _GAP for strip in strips]
    width = max(len(strip) * pitch for strip, pitch in zip(strips, pitches, strict=True))
    sheet = Image.new("RGB", (_GAP + width, _GAP + sum(heights)), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    for number, strip in enumerate(strips):
        for column, (caption, panel) in enumerate(strip):
            left, top = _GAP + column * pitches[number], _GAP + sum(heights[:number])
            draw.multiline_text((left, top), caption, "black", font)
            sheet.paste(panel, (left, top + _CAPTION))
    return sheet
