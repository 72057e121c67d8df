from dataclasses import dataclass

from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.contrast import contrast
from mmdecode.core.method import Guide
from mmdecode.core.prompt import Prompt
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.hallucination.distortions import distorted, noised


@dataclass(frozen=True)
class VCD(Guide):
    """Visual Contrastive Decoding: favour what the model says of the image over what it says of a noised copy.

    Leng et al., CVPR 2024, arXiv 2311.16922. The authors' code contrasts only when sampling; this does so under
    every search.
    """

    alpha: float = 1.0
    beta: float = 0.1
    noise_step: int = 500

    def __post_init__(self) -> None:
        checks.number(self, "alpha")
        checks.number(self, "beta", high=1)
        checks.number(self, "noise_step", high=999, whole=True)

    def branches(self, row: RequestState) -> list[Prompt]:
        if not self.alpha:  # the cut-off alone, a common control, needs no second image
            return []
        return [distorted(row, "vcd", self.noise_step, lambda visual, key: noised(visual, self.noise_step, key))]

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        branch = evidence.branches[0] if evidence.branches else evidence.logits
        return contrast(scores, evidence.logits, branch, self.alpha, self.beta)
