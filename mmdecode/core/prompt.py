"""One request's input, before (`Prompt`) and after (`EmbeddedPrompt`) the vision encoder."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from mmdecode.core.checksum import block_checksums


def digest(*parts: object) -> bytes:
    """A content hash, so that nothing stored under it is ever reused for different input."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            hasher.update(repr((part.shape, part.dtype)).encode())
            hasher.update(part.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        elif isinstance(part, memoryview):
            hasher.update(part)
        else:
            hasher.update(repr(part).encode())
    return hasher.digest()


def cache_key(*parts: object) -> bytes:
    """A `digest` that leaves tensors on their device, and so differs from one kind of device to another."""
    return digest(*map(_summary, parts))


def _summary(part: object) -> object:
    if isinstance(part, Tensor) and not part.is_cpu:
        return part.shape, part.dtype, digest(block_checksums(part))
    return part


@dataclass(frozen=True)
class Frame:
    """Where an image stands in its video. On Qwen-VL and GLM-V, it is a pair of frames."""

    number: int  # from 0, before any was dropped. A video's first frame is never dropped
    seconds: float | None = None  # unknown when the caller passed tensors
    position: int = 0  # along the time axis, where positions have one


@dataclass(frozen=True, eq=False)
class Visual:
    """One image, or one frame of a video, as the model's processor prepared it."""

    pixels: Tensor  # normalised, in the family's own layout
    tokens: int  # placeholders that it fills
    extras: Mapping[str, Any] = field(default_factory=dict)  # whatever else its adapter needs to encode it
    source: Image | None = None  # unknown when the caller passed tensors
    options: Mapping[str, Any] = field(default_factory=dict)  # processor arguments that made `pixels`
    patch_keep: float | None = None  # as a `PatchMerge` has set it; `None` leaves it to the adapter
    frame: Frame | None = field(default=None, kw_only=True)  # `None` for an image

    @cached_property
    def key(self) -> bytes:
        extras = [part for item in sorted(self.extras.items()) for part in item]
        return cache_key(self.pixels, *extras, *(() if self.patch_keep is None else (self.patch_keep,)))


@dataclass(frozen=True, eq=False)
class Prompt:
    """Token ids without padding, and the images and frames that fill their placeholders, in order."""

    ids: tuple[int, ...]
    images: tuple[Visual, ...] = ()
    extras: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = field(default=False, kw_only=True)  # whether it ends inside a message of the assistant's

    @property
    def has_video(self) -> bool:
        return any(visual.frame is not None for visual in self.images)


@dataclass(frozen=True, eq=False)
class Layout:
    """What each of a prefix's T tokens is. Held on the CPU, so that reading it never waits for a device."""

    ids: Tensor  # [T]
    positions: Tensor  # [T, axes]
    image: Tensor  # [T] index of the image or frame that a visual token shows; -1 for text and markers
    tile: Tensor  # [T] index of its tile within that image
    boxes: Tensor  # [T, 4] the left, top, right and bottom that it covers, as fractions of the image
    blocks: Tensor  # [T] tokens sharing a value above 0 see each other in both directions
    origin: Tensor  # [T] index before any token was dropped

    @classmethod
    def text(cls, ids: Tensor) -> Layout:
        order, zeros = torch.arange(len(ids)), torch.zeros_like(ids)
        return cls(ids, order[:, None], zeros - 1, zeros, torch.zeros(len(ids), 4), zeros, order)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def visual(self) -> Tensor:
        """Indices of the visual tokens."""
        return (self.image >= 0).nonzero()[:, 0]

    @cached_property
    def next_position(self) -> int:
        return int(self.positions.max()) + 1

    def select(self, index: Tensor | slice, renumber: bool = False) -> Layout:
        """The tokens at `index`. Positions with several axes encode the picture's grid and are never renumbered."""
        fields = (self.ids, self.positions, self.image, self.tile, self.boxes, self.blocks, self.origin)
        chosen = Layout(*(values[index] for values in fields))
        if renumber and self.positions.shape[1] == 1:
            return replace(chosen, positions=torch.arange(len(chosen))[:, None])
        return chosen


@dataclass(frozen=True, eq=False)
class EmbeddedPrompt:
    """A prompt as the decoder takes it."""

    layout: Layout
    embeds: Tensor  # [T, d]
    additions: Tensor | None = None  # [T, layers, d], added after each of the first layers
    inputs: Mapping[str, Any] | None = None  # for a model with no adapter, which embeds them itself; d is then 0
    condition: Tensor | None = None  # [vectors, d] for the layers, at this sequence's generated tokens too

    def __len__(self) -> int:
        return len(self.layout)

    def select(self, index: Tensor | slice, renumber: bool = False) -> EmbeddedPrompt:
        additions = None if self.additions is None else self.additions[index]
        layout = self.layout.select(index, renumber)
        return EmbeddedPrompt(layout, self.embeds[index], additions, self.inputs, self.condition)
