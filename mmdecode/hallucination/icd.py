from dataclasses import dataclass, replace

from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.contrast import contrast
from mmdecode.core.method import Guide
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.hallucination import settings
from mmdecode.hallucination.wording import Wording


@dataclass(frozen=True)
class ICD(Guide):
    """Instruction Contrastive Decoding: contrast with the same question asked of a model told to be unreliable.

    Wang et al., Findings of ACL 2024, arXiv 2403.18715. The role goes between the images and the question, so the
    branch shares the images' keys and values. Where the encoder reads the question, as InstructBLIP's Q-Former does,
    it alone is told.
    """

    rereads = True

    alpha: float = 1.0
    beta: float = 0.1
    role: str = "You are a confused object detector."

    def __post_init__(self) -> None:
        checks.number(self, "alpha")
        checks.number(self, "beta", high=1)
        checks.text(self, "role")

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        settings.check_processor(adapter)

    def branches(self, row: RequestState) -> list[Prompt]:
        if not row.prompt.images:
            return [row.prompt]
        disturbed = Wording(row).preceded_by(self.role)
        encoder_was_told = disturbed.images != row.prompt.images
        return [replace(row.prompt, images=disturbed.images) if encoder_was_told else disturbed]

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        return contrast(scores, evidence.logits, evidence.branches[0], self.alpha, self.beta)
