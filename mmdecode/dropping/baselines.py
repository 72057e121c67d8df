"""Ways to meet a budget without looking at the picture. A method is worth its cost only if it beats them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mmdecode.core import noise
from mmdecode.core.state import Segment
from mmdecode.dropping.budget import spread
from mmdecode.dropping.places import BeforeDecoder
from mmdecode.dropping.tokens import average, shape, top


def cells(boxes: Tensor, count: int) -> Tensor:
    """For each of a tile's tokens, which of exactly `count` nearly square cells it lies in, in raster order."""
    rows, columns = shape(boxes)
    fewest_bands = math.ceil(count / columns)
    square_bands = round(math.sqrt(count * rows / columns))
    bands = min(rows, count, max(fewest_bands, square_bands))
    widths = torch.tensor(spread(count, [1] * bands))  # cells in each band
    first_cells = widths.cumsum(0) - widths
    band = torch.arange(rows) * bands // rows  # of each row
    within_band = torch.arange(columns) * widths[band, None] // columns
    return (first_cells[band, None] + within_band).flatten()


@dataclass(frozen=True)
class RandomDrop(BeforeDecoder):
    """A baseline: keep visual tokens at random, drawn from the seed.

    As in Wen et al., arXiv 2502.11501.
    """

    keep: float = 0.25
    renumber: bool = True

    def choose(self, segment: Segment, own: Tensor, count: int) -> Tensor:
        key = segment.row.image_key("randomdrop", int(segment.layout.image[own[0]]))
        return own[top(noise.uniform([key], len(own), own.device)[0], count)]


@dataclass(frozen=True)
class PoolDrop(BeforeDecoder):
    """A baseline: average neighbouring visual tokens, 2 by 2 for a quarter.

    As in Wen et al., arXiv 2502.11501.
    """

    keep: float = 0.25
    renumber: bool = True

    per_tile = True

    def choose(self, segment: Segment, own: Tensor, count: int) -> Tensor:
        return average(segment, own, cells(segment.layout.boxes[own], count))


@dataclass(frozen=True)
class StrideDrop(BeforeDecoder):
    """A baseline: keep visual tokens at even steps, the first of each cell that PoolDrop would average."""

    keep: float = 0.25
    renumber: bool = True

    per_tile = True

    def choose(self, segment: Segment, own: Tensor, count: int) -> Tensor:
        return own[:count].scatter_reduce(0, cells(segment.layout.boxes[own], count), own, "amin", include_self=False)
