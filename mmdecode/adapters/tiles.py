"""Pictures that are cut into square tiles, and connectors that merge blocks of patches."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.prompt import Visual


def stitch(tiles: Tensor, columns: int) -> Tensor:
    """[tiles, channels, height, width] in raster order, as one picture [channels, height, width]."""
    return tiles.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4).flatten(3, 4).flatten(1, 2)


def cut(canvas: Tensor, like: Tensor) -> Tensor:
    """The inverse, for tiles of the size of `like`."""
    height, width = like.shape[-2:]
    return canvas.unfold(1, height, height).unfold(2, width, width).flatten(1, 2).transpose(0, 1)


def overview(canvas: Tensor, like: Tensor) -> Tensor:
    """[1, channels, height, width]: the whole picture as one tile."""
    return F.interpolate(canvas[None].float(), like.shape[-2:], mode="bicubic", antialias=True).to(like)


def merged_patches(tiles: int, tokens: int, scale: int) -> Tensor:
    """[tiles, patches]: the token that each patch goes into, where `scale` by `scale` of them make one."""
    blocks = torch.arange(tokens).view(tiles, math.isqrt(tokens // tiles), -1)
    return blocks.repeat_interleave(scale, 1).repeat_interleave(scale, 2).flatten(1)


class TiledAdapter(VisionAdapter):
    """A visual's pixels are its tiles, `extras["columns"]` to a row, and then an overview. One tile stands alone."""

    def tiling(self, visual: Visual) -> tuple[int, int]:
        rows = (len(visual.pixels) - 1) // visual.extras["columns"]
        return rows, visual.extras["columns"] if rows else 0

    def canvas(self, visual: Visual) -> Tensor:
        return stitch(visual.pixels[: max(1, len(visual.pixels) - 1)], visual.extras["columns"])

    def with_canvas(self, visual: Visual, canvas: Tensor) -> Visual:
        pixels = torch.cat([cut(canvas, visual.pixels), overview(canvas, visual.pixels)])
        return replace(visual, pixels=pixels[: len(visual.pixels)], source=None)
