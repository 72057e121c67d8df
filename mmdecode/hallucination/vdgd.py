from dataclasses import dataclass

import torch
from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.contrast import nucleus
from mmdecode.core.method import Guide, WithSideRequests
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt
from mmdecode.core.results import Choice
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.errors import require
from mmdecode.hallucination.side_requests import side_request
from mmdecode.hallucination.wording import Wording, check_template
from mmdecode.utils.templates import fill

_MOST_CANDIDATES = 256  # spares a sort of the whole vocabulary


@dataclass(frozen=True)
class VDGD(Guide):
    """Describe the image first, then prefer the likely tokens that were likeliest at some step of that description.

    Ghosh et al., ICLR 2025, arXiv 2405.15683. Candidates are the `top_p` nucleus at `temperature`, at most 256. The
    authors' code divides its scores by the vocabulary size, which makes a draw among the candidates nearly uniform;
    this does not. The description is greedy and at most `length` tokens, and the instruction's wording is ours.
    """

    rereads = True

    top_p: float = 0.5
    temperature: float = 0.5
    length: int = 256
    instruction: str = "Describe the image in detail, with everything that is needed to answer this: {question}"

    def __post_init__(self) -> None:
        checks.number(self, "top_p", high=1)
        checks.number(self, "temperature")
        require(self.temperature > 0, "VDGD's temperature must be above 0.")
        checks.count(self, "length")
        checks.text(self, "instruction")
        fill(self.instruction, "")

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        check_template(adapter)

    def prepare(self, row: RequestState) -> WithSideRequests[Prompt]:
        if not row.prompt.images:
            return row.prompt

        def note(choice: Choice) -> None:
            step = choice.logits.log_softmax(-1)
            row.state[self] = step.maximum(row.state.get(self, step))

        words = Wording(row)
        description = yield side_request(row, fill(self.instruction, words.question), self.length, note)
        return words.preceded_by(description.text)

    def start(self, row: RequestState) -> Tensor | None:
        """Each token's highest log-probability over the description's steps: minus its least KL divergence."""
        support: Tensor | None = row.state.get(self)
        return support

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        logits = evidence.logits
        support = torch.stack([z if own is None else own for z, own in zip(logits, evidence.states, strict=True)])
        outside = ~nucleus(logits / self.temperature, self.top_p, _MOST_CANDIDATES)
        return (scores - logits + support).masked_fill_(outside, -torch.inf)
