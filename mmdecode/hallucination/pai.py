from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.contrast import contrast
from mmdecode.core.controls import Ablation, Control
from mmdecode.core.method import Guide, Intervention
from mmdecode.core.prompt import Prompt
from mmdecode.core.scores import Evidence
from mmdecode.core.site import Site
from mmdecode.core.state import RequestState
from mmdecode.hallucination import settings
from mmdecode.hallucination.wording import Wording


@dataclass(frozen=True)
class PAI(Intervention, Guide):
    """Paying more Attention to Images: raise the attention scores of visual tokens, and contrast with no image.

    Liu et al., ECCV 2024, arXiv 2407.21771. A score a becomes a + alpha |a|, and the contrast has the weight
    gamma - 1. The rule depends on the scores' offset, so an `alpha` that suits one family need not suit another.
    `blocks` count from 0. The authors edit all but the first 2 of 32, and by default other models skip the same share.
    The prompt's last token is edited too, which their code misses when the contrast is on. No branch is edited.
    Their README runs `alpha=0.2`.
    """

    edits_prompt = False
    edits_branches = False

    alpha: float = 0.5
    gamma: float = 1.1
    beta: float = 0.1
    blocks: Sequence[int] | None = None

    def __post_init__(self) -> None:
        checks.number(self, "alpha")
        checks.number(self, "gamma", low=1)
        checks.number(self, "beta", high=1)
        settings.freeze_layers(self, "blocks")

    def controls(self) -> list[Control]:
        if (self.alpha, self.gamma) == (0, 1):
            return []
        return [Ablation("pai:alpha=0,gamma=1", replace(self, alpha=0.0, gamma=1.0), self.beta)]

    def layers(self, depth: int) -> Sequence[int]:
        return (self.blocks or range(round(depth / 16), depth)) if self.alpha else ()

    def edit_scores(self, scores: Tensor, site: Site) -> Tensor:
        return torch.addcmul(scores, scores.abs(), site.visual, value=self.alpha)

    def branches(self, row: RequestState) -> list[Prompt]:
        return [Wording(row).without_images()] if row.prompt.images and self.gamma != 1 else []

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        blind = evidence.branches[0] if evidence.branches else evidence.logits
        return contrast(scores, evidence.logits, blind, self.gamma - 1, self.beta)
