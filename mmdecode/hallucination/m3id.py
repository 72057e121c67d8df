import math
from dataclasses import dataclass

from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.contrast import contrast
from mmdecode.core.host import send
from mmdecode.core.method import Guide
from mmdecode.core.prompt import Prompt
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.hallucination.wording import Wording

_MOST_GROWTH = 40.0  # the exponent; far past where the contrast alone decides, and far from overflow


@dataclass(frozen=True)
class M3ID(Guide):
    """Contrast with the prompt without its images, more strongly the longer the answer grows.

    Favero et al., CVPR 2024, arXiv 2403.14003. This is the version that RITUAL compares with: the weight is
    exp(rate * tokens so far) - 1 under a plausibility cut-off, with no confidence gate. The first token, and so a
    one-word answer, gets no contrast.
    """

    rate: float = 0.02
    beta: float = 0.1

    def __post_init__(self) -> None:
        checks.number(self, "rate")
        checks.number(self, "beta", high=1)

    def branches(self, row: RequestState) -> list[Prompt]:
        return [Wording(row).without_images()] if row.prompt.images else [row.prompt]

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        weights = [[math.expm1(min(self.rate * position, _MOST_GROWTH))] for position in evidence.positions]
        return contrast(scores, evidence.logits, evidence.branches[0], send(weights, scores.device), self.beta)
