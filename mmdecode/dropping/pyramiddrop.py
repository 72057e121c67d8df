from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.model import Adapter
from mmdecode.core.state import Segment
from mmdecode.dropping.budget import check_cuts, scaled
from mmdecode.dropping.places import BetweenLayers


@dataclass(frozen=True)
class PyramidDrop(BetweenLayers):
    """At each quarter of the decoder, keep the share of visual tokens that the next layer attends to most.

    Xing et al., CVPR 2025, arXiv 2410.17247. It cuts before `layers`, and `ratio` is the share that survives a cut;
    without `keep` or `ratio`, that is a half.
    """

    keep: float | None = None
    layers: tuple[int, ...] | None = None
    ratio: float | None = None
    renumber: bool = True

    natives = ("ratio",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_cuts(self, self.layers)
        checks.share(self, "ratio", optional=True)

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        check_cuts(self, self.layers, adapter.depth)

    def schedule(self, depth: int) -> tuple[Sequence[int], float]:
        return self.layers or scaled((8, 16, 24), depth), self.ratio or 0.5

    def score(self, segment: Segment) -> Tensor:
        return segment.upcoming_attention(torch.tensor([-1]))[0]
