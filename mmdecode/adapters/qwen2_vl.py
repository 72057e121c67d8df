"""Qwen2-VL and Qwen2.5-VL: images of any size as flattened patches, and positions along time, height and width."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from mmdecode import compat
from mmdecode.adapters.features import Features, grid
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.prompt import Layout, Prompt, Visual
from mmdecode.errors import require


class Qwen2VL(VisionAdapter):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl", "qwen2_5_vl")
    inputs = ("pixel_values", "image_grid_thw", "mm_token_type_ids")
    margins = (1, 1)

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        self.placeholders |= {model.config.video_token_id}
        self.block: int = model.config.vision_config.spatial_merge_size  # patches along a token's side

    @property
    def encoder(self) -> Any:
        return self.model.model.visual

    def visuals(self, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> Iterator[Visual]:
        require(inputs.get("image_grid_thw") is not None, "pixel_values needs image_grid_thw beside it.")
        grids = inputs["image_grid_thw"].tolist()
        sizes = [frames * height * width for frames, height, width in grids]
        require(sum(sizes) == len(inputs["pixel_values"]), "image_grid_thw does not match pixel_values.")
        for pixels, (_, height, width) in zip(inputs["pixel_values"].split(sizes), grids, strict=True):
            yield Visual(pixels, len(pixels) // self.block**2, {"grid": (height // self.block, width // self.block)})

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
        """An image's tokens share one time, and move the text on by their grid's longer side."""
        positions, used = layout.positions.repeat(1, 3), 0
        for visual in prompt.images:
            (rows, columns), first = visual.extras["grid"], int(layout.visual[used])
            offsets = torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns))
            positions[first : first + visual.tokens] = positions[first] + offsets
            positions[first + visual.tokens :] += max(rows, columns) - visual.tokens
            used += visual.tokens
        return replace(layout, positions=positions)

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
