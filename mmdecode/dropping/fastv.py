from dataclasses import dataclass

import torch
from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.model import Adapter
from mmdecode.core.state import Segment
from mmdecode.dropping.budget import check_cuts
from mmdecode.dropping.places import BetweenLayers
from mmdecode.errors import require


@dataclass(frozen=True)
class FastV(BetweenLayers):
    """Keep the visual tokens that the last prompt token attends to most, from an early layer on.

    Chen et al., ECCV 2024, arXiv 2403.06764. `layer` and `dropped` are the paper's K and R; without `keep` or
    `dropped`, R is 0.5.
    """

    keep: float | None = None
    layer: int = 2
    dropped: float | None = None
    renumber: bool = False

    natives = ("dropped",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_cuts(self, [self.layer])
        checks.number(self, "dropped", high=1, optional=True)
        require(self.dropped != 1, "FastV's dropped must be below 1.")

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        if self.layer != FastV.layer:
            check_cuts(self, [self.layer], adapter.depth)

    def schedule(self, depth: int) -> tuple[list[int], float]:
        return [min(self.layer, depth - 1)], 0.5 if self.dropped is None else 1 - self.dropped

    def score(self, segment: Segment) -> Tensor:
        return segment.attention(torch.tensor([-1]))[0]
