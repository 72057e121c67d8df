"""Families that see every image at one size, as one square grid of tokens."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mmdecode.adapters.features import Features, grid
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.prompt import Visual


class SquareAdapter(VisionAdapter):
    def visuals(self, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> Iterator[Visual]:
        tokens = sum(row.count(self.image_token) for row in rows) // max(1, len(inputs["pixel_values"]))
        return (Visual(pixels, tokens) for pixels in inputs["pixel_values"])

    def encode(self, visual: Visual) -> Features:
        """The grid comes after any class token that was kept."""
        pixels = self.pixels(visual, self.encoder)[None]
        embeds = self.model.model.get_image_features(pixels, return_dict=True).pooler_output[0]
        side = math.isqrt(len(embeds))
        return Features(embeds, torch.cat([torch.zeros(len(embeds) - side**2, 4), grid(side, side)]))

    def canvas(self, visual: Visual) -> Tensor:
        return visual.pixels

    def with_canvas(self, visual: Visual, canvas: Tensor) -> Visual:
        return replace(visual, pixels=canvas, source=None)
