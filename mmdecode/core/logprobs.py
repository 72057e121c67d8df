"""How likely the model itself found its tokens: before guides, constraints, penalties, temperature and cut-offs."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmdecode.core.detokenizer import Detokenizer
from mmdecode.core.results import Choice


@dataclass(frozen=True)
class Confidence:
    """The mean and the least log-probability of an answer's tokens, the end token included. 0 is certainty."""

    mean_logprob: float
    min_logprob: float


@dataclass(frozen=True)
class Logprob:
    """A token and its log-probability. `top` has the likeliest tokens at its position, best first."""

    token: int
    text: str  # what it adds to the answer; empty for an end token, or until a split character is whole
    logprob: float
    top: tuple["Logprob", ...] = ()


class Note(NamedTuple):
    """What is kept of one token. It stays on the device until it is read."""

    logprob: Tensor  # []
    top: tuple[Tensor, Tensor] | None  # log-probabilities and tokens, each [alternatives]
    annotation: Any  # what the request's own `annotate` returned


def take_note(choice: Choice, alternatives: int, annotation: Any) -> Note:
    logprobs = choice.logits.log_softmax(-1)
    top = logprobs.topk(min(alternatives, len(logprobs))) if alternatives else None
    return Note(logprobs[choice.token].clone(), top, annotation)


def read_confidence(notes: Sequence[Note]) -> Confidence:
    logprobs = torch.stack([note.logprob for note in notes]).tolist()
    return Confidence(fmean(logprobs), min(logprobs))


def read_logprobs(tokens: Sequence[int], notes: Sequence[Note], detokenizer: Detokenizer, last: bool) -> list[Logprob]:
    """For the next `tokens` that `detokenizer` is to see, which with `last` end the answer."""
    if not tokens:
        return []
    own = torch.stack([note.logprob for note in notes]).tolist()
    logprobs = []
    for at, (token, logprob, rivals) in enumerate(zip(tokens, own, _read_top(notes), strict=True)):
        texts = {rival: detokenizer.peek([rival]) for _, rival in rivals}
        texts[token] = detokenizer.add([token], last=last and at + 1 == len(tokens))
        top = tuple(Logprob(rival, texts[rival], value) for value, rival in rivals)
        logprobs.append(Logprob(token, texts[token], logprob, top))
    return logprobs


def _read_top(notes: Sequence[Note]) -> list[list[tuple[float, int]]]:
    tops = [note.top for note in notes if note.top is not None]
    if not tops:
        return [[] for _ in notes]
    values, tokens = (torch.stack(part).tolist() for part in zip(*tops, strict=True))
    return [list(zip(*pair, strict=True)) for pair in zip(values, tokens, strict=True)]
