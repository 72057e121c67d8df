from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.contrast import divergence, plausible
from mmdecode.core.method import Guide
from mmdecode.core.model import Adapter
from mmdecode.core.scores import Evidence
from mmdecode.hallucination import settings


@dataclass(frozen=True)
class DoLa(Guide):
    """Decoding by Contrasting Layers: subtract the early layer that disagrees most with the last.

    Chuang et al., ICLR 2024, arXiv 2309.03883. The default layers are the even ones of the lower half. Each position
    picks its own, where the authors' code picks one for the batch. They also use `repetition_penalty=1.2`, which
    this leaves to the caller.
    """

    beta: float = 0.1
    layers: Sequence[int] | None = None

    def __post_init__(self) -> None:
        checks.number(self, "beta", high=1)
        settings.freeze_layers(self)

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        settings.check_layers(self, self.taps(adapter.depth), adapter.depth - 1)

    def taps(self, depth: int) -> Sequence[int]:
        return self.layers or range(0, max(1, depth // 2), 2)

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        logits = evidence.logits
        final = logits.log_softmax(-1)
        early = evidence.lens(self.taps(evidence.runtime.depth), norm=False).log_softmax(-1)  # [n, layers, vocabulary]
        premature = early[torch.arange(len(early), device=early.device), divergence(final[:, None], early).argmax(-1)]
        return plausible(scores - logits + final - premature, logits, self.beta)
