"""What drawing gives: a picture, and glimpses of it on the way."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from mmdecode.adapters.generators.base import Condition
from mmdecode.core.results import Stats
from mmdecode.utils.pictures import png_bytes, save_png


@dataclass(frozen=True, eq=False)
class Picture:
    """What a generator drew, what that cost, and all that is needed to draw it again."""

    image: Image.Image
    # In raster order, markers included, and scale after scale. A continuous token is a list of floats.
    tokens: list[Any] = field(repr=False)
    stats: Stats
    seed: int
    prompt: Condition
    settings: dict[str, Any]  # the model, the methods as specs, and the options with their defaults filled in

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a PNG that holds the prompt, seed and settings. An existing file is an error unless `overwrite`."""
        save_png(self.image, Path(path).expanduser(), self.record(), overwrite)

    def record(self) -> dict[str, Any]:
        """The prompt, the seed and the settings together."""
        return {"prompt": self.prompt, "seed": self.seed, **self.settings}

    def _repr_png_(self) -> bytes:
        """How a notebook shows it."""
        return png_bytes(self.image, self.record())


@dataclass(frozen=True, eq=False)
class Sketch:
    """A picture after one of its passes, as `on_preview` gets it."""

    index: int  # among the call's pictures
    done: float  # the share of its tokens that are drawn; for a student, of its steps
    _paint: Callable[[], Image.Image] = field(repr=False)

    @cached_property
    def image(self) -> Image.Image:
        """What is not drawn yet is grey, or in VAR coarse. It runs the autoencoder, and only when it is read."""
        with torch.no_grad():
            return self._paint()
