from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from mmdecode.core import checks
from mmdecode.core.contrast import contrast
from mmdecode.core.drafts import Proposer
from mmdecode.core.method import Guide
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.speculative.draft_model import DraftModel


@dataclass(frozen=True, eq=False)
class SCD(DraftModel, Guide):
    """Speculative Contrastive Decoding: contrast the target with a small model, which also drafts for it.

    Yuan et al., ACL 2024, arXiv 2311.08981; no code was published. As a guide it changes the output; its drafting
    does not, and `nodes=1` switches that off. The paper verifies by rejection sampling, this by shared noise.
    """

    alpha: float = 0.5
    beta: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number(self, "alpha")
        checks.number(self, "beta", high=1)

    def start(self, row: RequestState) -> Proposer:
        return row.engine.drafting(self)

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        places = [(row, tokens) for (row, _), tokens in zip(evidence.picks, evidence.tokens, strict=True)]
        logits, small = evidence.logits, evidence.states[0].logits(places).to(scores)
        # A token that the small model lacks gets no contrast: it takes the target's logit, on the small one's level.
        known = min(logits.shape[1], small.shape[1])
        level = small.logsumexp(-1, keepdim=True) - logits.logsumexp(-1, keepdim=True)
        branch = F.pad(small[:, :known], (0, logits.shape[1] - known)) + F.pad(logits[:, known:] + level, (known, 0))
        return contrast(scores, logits, branch, self.alpha, self.beta)
