from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.contrast import nucleus
from mmdecode.core.method import Guide
from mmdecode.core.model import Adapter
from mmdecode.core.scores import Evidence
from mmdecode.hallucination import settings


@dataclass(frozen=True)
class DeCo(Guide):
    """Dynamic Correction: add the logits of the earlier layer that is surest of one of the final candidates.

    Wang et al., ICLR 2025, arXiv 2410.11779. The paper reads layers 20 to 28 of 32. By default other models use
    the same fractions of their depth, which the paper does not test.
    """

    alpha: float = 0.6
    top_p: float = 0.9
    top_k: int = 20
    layers: Sequence[int] | None = None

    def __post_init__(self) -> None:
        checks.number(self, "alpha")
        checks.number(self, "top_p", high=1)
        checks.count(self, "top_k")
        settings.freeze_layers(self)

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        settings.check_layers(self, self.taps(adapter.depth), adapter.depth)

    def taps(self, depth: int) -> Sequence[int]:
        last = min(round(depth * 28 / 32), depth - 1)
        return self.layers or range(min(round(depth * 20 / 32), last), last + 1)

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        outside = ~nucleus(evidence.logits, self.top_p, self.top_k)
        early = evidence.lens(self.taps(evidence.runtime.depth))  # [n, layers, vocabulary]
        confidence, anchor = early.softmax(-1).masked_fill_(outside[:, None], 0).amax(-1).max(-1)
        correction = confidence[:, None] * early[torch.arange(len(early), device=early.device), anchor]
        return scores.add(correction, alpha=self.alpha).masked_fill_(outside, -torch.inf)
