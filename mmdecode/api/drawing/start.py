"""A given picture, and the part of it that is to be drawn anew."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from mmdecode.adapters.generators.base import Generator, Size
from mmdecode.core.prompt import digest
from mmdecode.errors import require
from mmdecode.utils.images import ImageLike, open_image

_USUAL_KEEP = 0.5
_MOST_UNCLEAR = 0.25  # of a mask's pixels, that may be neither nearly black nor nearly white
_SHAPE_TOLERANCE = 0.02


def _read_mask(given: ImageLike, like: Image.Image) -> Image.Image:
    mask = open_image(given)
    require(
        abs(mask.width * like.height / (mask.height * like.width) - 1) <= _SHAPE_TOLERANCE,
        f"The mask is {mask.width}x{mask.height} and the image {like.width}x{like.height}. Give them one shape.",
    )
    mask = mask.convert("L")
    require(
        sum(mask.histogram()[48:208]) <= _MOST_UNCLEAR * mask.width * mask.height,
        "A mask must be white where the picture is drawn anew and black where it is kept. This one is mostly neither.",
    )
    return mask.point(lambda level: 255 * (level > 127))


@dataclass(frozen=True, eq=False)
class Start:
    image: Image.Image  # at the size that is drawn
    mask: Image.Image  # white where it is drawn anew
    cell: int

    @classmethod
    def read(
        cls, generator: Generator, size: Size, image: ImageLike | None, mask: ImageLike | None, keep: float | None
    ) -> Start | None:
        require(image is not None or (mask is None and keep is None), "mask and keep need the image that they are of.")
        require(mask is None or keep is None, "Give a mask, or the share of the image's top to keep, but not both.")
        if image is None:
            return None
        opened, cell = open_image(image), generator.cell
        if mask is None:
            keep = _USUAL_KEEP if keep is None else keep
            require(isinstance(keep, int | float) and 0 < keep < 1, "keep must be above 0, and below 1.")
            fitted = Image.new("L", size, 255)
            fitted.paste(0, (0, 0, size[0], math.floor(keep * size[1] / cell + 1e-9) * cell))
        else:
            averaged = ImageOps.fit(_read_mask(mask, opened), size, Image.Resampling.BOX)
            fitted = averaged.point(lambda level: 255 * (level > 0))
        start = cls(ImageOps.fit(opened, size, Image.Resampling.LANCZOS), fitted, cell)
        rule = f"The image is cut to {size[0]}x{size[1]} about its centre, and a token has {cell}x{cell} pixels."
        require(start.redrawn.any(), f"The mask has no white, so nothing would be drawn. {rule}")
        hint = "" if mask is None else " Transparency in a mask counts as white."
        require(not start.redrawn.all(), f"Not one token of the image would be kept. {rule}{hint}")
        return start

    @property
    def redrawn(self) -> Tensor:
        """[rows, columns]: the tokens that have any white."""
        white = torch.from_numpy(np.array(self.mask) > 0)
        return white.unflatten(1, (-1, self.cell)).any(2).unflatten(0, (-1, self.cell)).any(1)

    @property
    def key(self) -> str:
        return digest(memoryview(self.image.tobytes()), memoryview(self.mask.tobytes())).hex()[:16]

    @torch.no_grad()
    def grid(self, generator: Generator) -> Tensor:
        """The image's tokens [rows, columns, ...] on the CPU."""
        pixels = torch.from_numpy(np.array(self.image)).permute(2, 0, 1) / 255
        return generator.grid_of(pixels.to(generator.device)).cpu()

    def restored(self, drawn: Image.Image) -> Image.Image:
        """With the image's own pixels outside the mask, where the autoencoder has only come close to them."""
        return Image.composite(drawn, self.image, self.mask)
