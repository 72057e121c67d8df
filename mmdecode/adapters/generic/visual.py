"""All images and videos of a prompt as one `Visual`, since only an adapter could tell where each one's pixels end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from mmdecode.adapters.generic.inputs import OF_VIDEO, PIXELS
from mmdecode.adapters.video import Medium
from mmdecode.core.prompt import Frame, Visual
from mmdecode.errors import UnsupportedError

_INDEX_COLUMNS = {"flattened_patches": 2}  # each patch's row and column come before its pixels


@dataclass(frozen=True, eq=False)
class Images(Visual):
    """`extras` are the model's image inputs, and `pixels` all colour values among them, which a guide may replace."""

    sources: tuple[Medium, ...] = ()

    @classmethod
    def of(cls, inputs: Mapping[str, Any], tokens: int) -> Images | None:
        colours = _colours(inputs)
        if not any(own.numel() for own in colours.values()):
            return None
        parts = list(colours.values())
        pixels = parts[0] if len(parts) == 1 else torch.cat([own.flatten() for own in parts])
        return cls(pixels, tokens, inputs, frame=Frame(0) if any(map(OF_VIDEO.fullmatch, colours)) else None)

    @classmethod
    def showing(cls, visual: Visual, sources: Sequence[Medium]) -> Images:
        """With the raw images that it was made of."""
        source = sources[0] if len(sources) == 1 and isinstance(sources[0], Image) else None
        return cls(visual.pixels, visual.tokens, visual.extras, source, sources=tuple(sources), frame=visual.frame)


def _colours(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    named = {name: value for name, value in inputs.items() if PIXELS.fullmatch(name)}
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise UnsupportedError(f"{name} must be a tensor. Call the processor with return_tensors='pt'.")
    return {name: value[..., _INDEX_COLUMNS.get(name, 0) :] for name, value in named.items()}


def image_inputs(visual: Visual) -> dict[str, Any]:
    """What the model takes, with the pixels as they are now."""
    inputs, colours = dict(visual.extras), _colours(visual.extras)
    parts = visual.pixels.flatten().split([own.numel() for own in colours.values()])
    for (name, before), part in zip(colours.items(), parts, strict=True):
        now = part.view(before.shape).to(before.dtype)
        indices = inputs[name][..., : _INDEX_COLUMNS.get(name, 0)]
        inputs[name] = torch.cat([indices, now], -1) if indices.numel() else now
    return inputs


def is_one_picture(visual: Visual) -> bool:
    """Whether the pixels are plainly [3, height, width], with no tile, patch or padding."""
    shape = visual.pixels.shape
    others = {name: own for name, own in visual.extras.items() if isinstance(own, Tensor) and own.shape != shape}

    def shows_all(name: str, value: Tensor) -> bool:
        return value.tolist() == [[*shape[-2:]]] if name == "image_sizes" else "mask" in name and bool(value.all())

    is_picture = len(shape) >= 3 and shape[-3] == 3 and shape[:-3].numel() == 1
    return is_picture and all(shows_all(*item) for item in others.items())
