"""What the guides did at each token of an answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmdecode.core import noise
from mmdecode.core.detokenizer import Detokenizer
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.request import Request
from mmdecode.core.results import Choice
from mmdecode.search.sampler import TreeSampler


@dataclass(frozen=True)
class ExplainedToken:
    """One token of an answer. "Unguided" is the same model after the same earlier tokens, without the guides."""

    token: int
    text: str  # what it adds to the answer; empty for an end token, or until a split character is whole
    probability: float  # in the distribution that it was chosen from, after guides, temperature and cut-offs
    unguided_probability: float  # under the model's own logits
    unguided_token: int  # the model's own choice: its best token or, when sampling, its draw with the same noise
    unguided_text: str
    overridden: bool  # whether a guide or a constraint changed the choice; a penalty or a beam's gamble does not count


@dataclass(frozen=True, eq=False)
class TokenRecorder:
    """A `Request.annotate`. Its notes stay on the device until `explain` reads them all at once."""

    request: Request

    def __call__(self, choice: Choice) -> tuple[Tensor, Tensor, Tensor]:
        """Three pairs: the token's final and unguided probability; the unguided and the guided best token; and the
        tokens that those two would draw with this position's noise."""
        rivals = torch.stack([choice.logits, choice.guided])
        best = drawn = rivals.argmax(-1)
        if self.request.sample:
            key = noise.derive(self.request.seed, choice.position)
            drawn = (self.request.rules.warp(rivals) + noise.gumbel([key], rivals.shape[1], rivals.device)).argmax(-1)
        return torch.stack([choice.scores, choice.logits]).softmax(-1)[:, choice.token].clone(), best, drawn


def explain(output: RequestOutput, decode: Callable[[Sequence[int]], str]) -> list[ExplainedToken]:
    row = output.row
    # Only the sampler draws one token per position, so only its noise can be drawn again.
    is_drawn = isinstance(row.engine.search, TreeSampler)
    notes = [(probabilities, drawn if is_drawn else best) for probabilities, best, drawn in output.notes]
    return read_notes(row.tokens, notes, decode)


def read_notes(
    tokens: Sequence[int], notes: Sequence[tuple[Tensor, Tensor]], decode: Callable[[Sequence[int]], str]
) -> list[ExplainedToken]:
    if not tokens:
        return []
    probabilities, choices = (torch.stack(part).tolist() for part in zip(*notes, strict=True))
    explained, detokenizer = [], Detokenizer(decode)
    for at, (token, (final, own), (unguided, guided)) in enumerate(zip(tokens, probabilities, choices, strict=True)):
        other = None if unguided == token else detokenizer.peek([unguided])
        piece = detokenizer.add([token], last=at + 1 == len(tokens))
        overridden = unguided not in (token, guided)
        explained.append(
            ExplainedToken(token, piece, final, own, unguided, piece if other is None else other, overridden)
        )
    return explained
