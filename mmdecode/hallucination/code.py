import math
from dataclasses import dataclass

from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.contrast import contrast
from mmdecode.core.method import Guide, WithSideRequests
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.hallucination.side_requests import shared_answer
from mmdecode.hallucination.wording import Wording, check_template


@dataclass(frozen=True)
class CODE(Guide):
    """Contrast with a prompt in which the model's own description stands in for the image.

    Kim et al., NeurIPS 2024, arXiv 2406.01920. The more the two disagree, the weaker the contrast and the tighter
    the cut-off. `k` is the default of the authors' command line; the instruction's wording is ours. A description
    is at most `length` tokens, and questions about one image share it.
    """

    rereads = True
    takes_video = False  # it would describe each frame

    k: float = 0.7
    length: int = 256
    instruction: str = "Describe the image in enough detail to answer any question about it."

    def __post_init__(self) -> None:
        checks.number(self, "k")
        checks.count(self, "length")
        checks.text(self, "instruction")

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        check_template(adapter)

    def branches(self, row: RequestState) -> WithSideRequests[list[Prompt]]:
        if not row.prompt.images:
            return [row.prompt]
        words = Wording(row)
        descriptions = []
        for image in range(len(row.prompt.images)):
            text = yield from shared_answer(row, words.asking(self.instruction, image), self.length)
            descriptions.append(words.tokenize(text))
        return [words.without_images(descriptions)]

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        seen, told = evidence.logits.softmax(-1), evidence.branches[0].softmax(-1)
        bits = (seen - told).abs().pow(self.k).log1p() / math.log(2)
        distance = ((seen + told) * bits / 2).sum(-1, keepdim=True).clamp(max=1)
        return contrast(scores, evidence.logits, evidence.branches[0], 1 - distance, distance)
