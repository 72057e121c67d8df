"""Qwen2-VL and Qwen2.5-VL: images of any size as flattened patches, and positions along time, height and width.

A patch spans two frames of a video, and an image is given twice.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from mmdecode import compat
from mmdecode.adapters.features import Features, grid
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.prompt import Frame, Layout, Prompt, Visual
from mmdecode.errors import require
from mmdecode.utils.video import Video

_PAIR_TOKENS = 768  # at most, as in Qwen's own code; its processors would allow 16,384


class Qwen2VL(VisionAdapter):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl", "qwen2_5_vl")
    inputs: ClassVar[tuple[str, ...]] = ("pixel_values", "image_grid_thw", "mm_token_type_ids")
    inputs += ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts")
    margins = (1, 1)
    reads_video = True

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        self.video_token = model.config.video_token_id
        self.placeholders |= {model.config.video_token_id}
        self.frames_at_once = model.config.vision_config.temporal_patch_size
        self.block: int = model.config.vision_config.spatial_merge_size  # patches along a token's side

    @property
    def encoder(self) -> Any:
        return self.model.model.visual

    def visuals(self, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> Iterator[Visual]:
        for steps in self._cut(inputs, "pixel_values", "image_grid_thw"):
            yield from steps

    def frames(self, inputs: Mapping[str, Any]) -> Iterator[Visual]:
        if inputs.get("pixel_values_videos") is None:
            return
        videos, seconds = self._cut(inputs, "pixel_values_videos", "video_grid_thw"), inputs.get("second_per_grid_ts")
        require(seconds is None or len(seconds) == len(videos), "second_per_grid_ts does not match video_grid_thw.")
        for video, pairs in enumerate(videos):
            # In the caller's own dtype, so that it is rounded as the model would round it.
            pair_seconds = 1 if seconds is None else torch.as_tensor(seconds[video]).cpu()
            interval = self._rate * pair_seconds if self._rate else 1
            positions = (torch.arange(len(pairs)) * interval).long().tolist()
            for number, pair in enumerate(pairs):
                yield replace(pair, frame=Frame(number, position=positions[number]))

    def _cut(self, inputs: Mapping[str, Any], pixels: str, table: str) -> list[list[Visual]]:
        """For each line of the table, a visual for each step in time."""
        require(inputs.get(table) is not None, f"{pixels} needs {table} beside it.")
        grids = inputs[table].tolist()
        sizes = [*map(math.prod, grids)]
        require(sum(sizes) == len(inputs[pixels]), f"{table} does not match {pixels}.")
        cut = []
        for whole, (_, height, width) in zip(inputs[pixels].split(sizes), grids, strict=True):
            extras = {"grid": (height // self.block, width // self.block)}
            cut.append([Visual(own, len(own) // self.block**2, extras) for own in whole.split(height * width)])
        return cut

    @property
    def _rate(self) -> float:
        """Positions to a second. Only Qwen2.5-VL has them; the others count the pairs, or write the time as text."""
        config = self.model.config
        return config.vision_config.tokens_per_second if config.model_type == "qwen2_5_vl" else 0

    def video_side(self, video: Video) -> int:
        most = _PAIR_TOKENS * (self.block * self.model.config.vision_config.patch_size) ** 2
        return math.floor(max(video.size) * math.sqrt(most / math.prod(video.size)))

    def timed(self, frames: Sequence[Visual], video: Video) -> list[Visual]:
        """The processor can only spread frames evenly. If they are not, their positions follow their times."""
        frames, step = super().timed(frames, video), video.duration / len(video.frames)
        starts = [time - video.times[0] for time in video.times[:: self.frames_at_once]]
        is_even = all(abs(start - pair * self.frames_at_once * step) <= step for pair, start in enumerate(starts))
        if is_even or not self._rate:
            return frames
        return [
            replace(visual, frame=Frame(pair, video.times[0] + start, math.floor(start * self._rate)))
            for pair, (visual, start) in enumerate(zip(frames, starts, strict=True))
        ]

    def encode(self, visual: Visual) -> Features:
        pixels = self.pixels(visual, self.encoder)
        output = self.model.model.get_image_features(pixels, self._patches(visual).to(pixels.device), return_dict=True)
        return Features(output.pooler_output[0], grid(*visual.extras["grid"]), additions=self.additions(output))

    def additions(self, output: Any) -> Tensor | None:
        return None

    def _patches(self, visual: Visual) -> Tensor:
        """The image's row of `image_grid_thw`."""
        return torch.tensor([[1, *(side * self.block for side in visual.extras["grid"])]])

    def patch_tokens(self, visual: Visual, tokens: int) -> Tensor:
        """A token's patches stand together, and Qwen2.5-VL also sorts the tokens into windows."""
        order = torch.arange(tokens)
        if getattr(self.encoder, "window_size", None):
            order = compat.window_order(self.encoder, self._patches(visual))
        return order.repeat_interleave(self.block**2)[None]

    def arrange(self, layout: Layout, prompt: Prompt) -> Layout:
        """A block's three axes start at the next free position, and the text goes on after the largest."""
        positions = layout.positions.repeat(1, 3)
        for first, block in self._blocks_of(prompt):
            times = [visual.frame.position if visual.frame else 0 for visual in block]
            rows, columns = map(torch.arange, block[0].extras["grid"])
            offsets = torch.cartesian_prod(torch.tensor(times) - times[0], rows, columns)
            stop = first + len(offsets)
            positions[first:stop] = positions[first] + offsets
            positions[stop:] += offsets.max() + 1 - len(offsets)
        return replace(layout, positions=positions)

    def _blocks_of(self, prompt: Prompt) -> list[tuple[int, list[Visual]]]:
        """Each image, and each run of frames with no text between them, with the index of its first token."""
        blocks: list[tuple[int, list[Visual]]] = []
        end = None
        for visual, place in zip(prompt.images, self.places(prompt), strict=True):
            if not (visual.frame and visual.frame.number and place.start == end):
                blocks.append((place.start, []))
            blocks[-1][1].append(visual)
            end = place.stop
        return blocks

    def _shape(self, visual: Visual) -> tuple[int, ...]:
        """Of the pixels: token row and column, patch row and column in it, colour, frame, pixel row and column."""
        config = self.model.config.vision_config
        size = config.patch_size
        return (*visual.extras["grid"], self.block, self.block, 3, config.temporal_patch_size, size, size)

    def canvas(self, visual: Visual) -> Tensor:
        frame = visual.pixels.reshape(self._shape(visual))[:, :, :, :, :, 0]
        return frame.permute(4, 0, 2, 5, 1, 3, 6).flatten(4, 6).flatten(1, 3)

    def with_canvas(self, visual: Visual, canvas: Tensor) -> Visual:
        shape = self._shape(visual)
        frame = canvas.reshape(3, shape[0], self.block, shape[-1], shape[1], self.block, shape[-1])
        pixels = frame.permute(1, 4, 2, 5, 0, 3, 6).unsqueeze(5).expand(shape)
        return replace(visual, pixels=pixels.reshape(visual.pixels.shape), source=None)

    def stills(self, visual: Visual) -> list[Visual]:
        if visual.frame is None:
            return [visual]
        pixels = visual.pixels.reshape(self._shape(visual))
        return [
            replace(visual, pixels=own.expand_as(pixels).reshape(visual.pixels.shape)) for own in pixels.split(1, 5)
        ]

    def of_stills(self, stills: Sequence[Visual]) -> Visual:
        if len(stills) == 1:
            return stills[0]
        frames = [still.pixels.reshape(self._shape(still)).select(5, 0) for still in stills]
        return replace(stills[0], pixels=torch.stack(frames, 5).reshape(stills[0].pixels.shape))
