"""Pixtral and Mistral 3: an image of any size is one grid, whose rows end in a break token, and the last in an end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mmdecode.adapters.features import Features, grid
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.prompt import Visual
from mmdecode.errors import require


class Pixtral(VisionAdapter):
    """Pixtral itself loads as `llava`."""

    model_types = ("mistral3",)
    inputs = ("pixel_values", "image_sizes")
    margins = (0, 1)

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        # Patches, and pixels, along the side of a token.
        self.block: int = model.config.spatial_merge_size if model.config.model_type == "mistral3" else 1
        self.cell: int = self.block * model.config.vision_config.patch_size

    def fit(self, image: Image.Image, max_side: int | None) -> tuple[Image.Image, dict[str, Any]]:
        image, options = super().fit(image, max_side)
        if self.block > 1 and max(image.size) <= self.cell:  # Mistral 3's projector fails on a single token
            image = image.resize((2 * self.cell, 2 * self.cell), Image.Resampling.BICUBIC)
        return image, options

    def visuals(self, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> Iterator[Visual]:
        padded, sizes = inputs["pixel_values"], inputs.get("image_sizes")
        sizes = [own.shape[1:] for own in padded] if sizes is None else torch.as_tensor(sizes).tolist()
        require(len(sizes) == len(padded), "image_sizes does not match pixel_values.")
        for pixels, (height, width) in zip(padded, sizes, strict=True):
            yield Visual(pixels[:, :height, :width], (height // self.cell) * (width // self.cell))

    def _grid(self, visual: Visual) -> tuple[int, int]:
        return visual.pixels.shape[1] // self.cell, visual.pixels.shape[2] // self.cell

    def encode(self, visual: Visual) -> Features:
        pixels, sizes = self.pixels(visual, self.encoder)[None], torch.tensor([visual.pixels.shape[1:]])
        output = self.model.model.get_image_features(pixels, image_sizes=sizes, return_dict=True)
        return Features(output.pooler_output[0], grid(*self._grid(visual)))

    def patch_tokens(self, visual: Visual, tokens: int) -> Tensor:
        numbers = torch.arange(tokens).view(self._grid(visual))
        return numbers.repeat_interleave(self.block, 0).repeat_interleave(self.block, 1).view(1, -1)

    def prepared(self, visual: Visual, image: Image.Image) -> Tensor:
        """The processor has its image processor round to whole tokens, not patches."""
        return super().prepared(replace(visual, options={**visual.options, "patch_size": self.cell}), image)

    def canvas(self, visual: Visual) -> Tensor:
        return visual.pixels

    def with_canvas(self, visual: Visual, canvas: Tensor) -> Visual:
        return replace(visual, pixels=canvas, source=None)
