"""Reading a yes or a no from an answer's first token."""

import math

import torch
from torch import Tensor

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.host import send
from mmdecode.core.results import Choice


def _first_tokens(adapter: VisionAdapter, word: str) -> set[int]:
    """The word's spellings that are one token; if it has none, the tokens that its spellings begin with."""
    spellings = [adapter.tokenize(space + form) for form in (word, word.title(), word.upper()) for space in ("", " ")]
    return {ids[0] for ids in spellings if len(ids) == 1} or {ids[0] for ids in spellings}


class Margin:
    """How far the first token favours yes over no, in nats."""

    def __init__(self, adapter: VisionAdapter) -> None:
        yes, no = _first_tokens(adapter, "yes"), _first_tokens(adapter, "no")
        self.tokens = [send(sorted(own), adapter.device).long() for own in (yes - no, no - yes)]

    def __call__(self, choice: Choice) -> Tensor | None:
        if choice.position:
            return None
        both = torch.stack([choice.guided, choice.logits])
        return both[:, self.tokens[0]].logsumexp(1) - both[:, self.tokens[1]].logsumexp(1)

    @staticmethod
    def read(note: Tensor) -> float | None:
        """After the guides; or the model's own where a guide has ruled a word out, since JSON has no infinity."""
        return next((round(value, 4) for value in note.tolist() if math.isfinite(value)), None)
