"""The settings that transformers lacks, such as OpenAI's, in the form of its processors and criteria."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmdecode.core.detokenizer import detokenizer_after, is_broken
from mmdecode.core.prompt import Prompt
from mmdecode.core.trimming import Trimmer

_SPARE_TOKENS = 8  # decoded besides a stop string's own, for those that spell nothing


@dataclass(frozen=True, eq=False)
class LogitBias:
    tokens: Tensor  # [n]
    amounts: Tensor  # [n]

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        return scores.index_add(1, self.tokens, self.amounts.to(scores).expand(len(scores), -1))


@dataclass(frozen=True)
class CountPenalties:
    """Unlike `repetition_penalty`, these count only the generated tokens."""

    frequency: float
    presence: float
    prompt_length: int

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        generated = ids[:, self.prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, generated, scores.new_ones(generated.shape))
        return scores - self.frequency * counts - self.presence * (counts > 0)


@dataclass(frozen=True)
class StopText:
    """Ends an answer once it holds one of `strings`.

    transformers' criterion takes a second to index the vocabulary for each new string, and also matches the prompt.
    """

    strings: tuple[str, ...]
    decode: Callable[[Sequence[int]], str]
    prompt: Prompt

    def __call__(self, ids: Tensor, scores: Tensor | None, **_: object) -> Tensor:
        stopped = [self._stops(tokens) for tokens in ids[:, len(self.prompt.ids) :].tolist()]
        return torch.tensor(stopped, device=ids.device)

    def _stops(self, tokens: list[int]) -> bool:
        window = max(len(string.encode()) for string in self.strings) + _SPARE_TOKENS
        if len(tokens) > window:  # its end will do, unless that begins inside a character
            end = self.decode(tokens[-window:])
            if not self._holds_one(end) and not is_broken(end):
                return False
        whole = detokenizer_after(self.prompt, self.decode).add(tokens, last=True)
        return self._holds_one(whole if self.prompt.continues else whole.lstrip())

    def _holds_one(self, text: str) -> bool:
        return any(string in text for string in self.strings)


@dataclass(frozen=True)
class StopAtLoop:
    trimmer: Trimmer
    decode: Callable[[Sequence[int]], str]
    prompt_length: int

    def __call__(self, ids: Tensor, scores: Tensor | None, **_: object) -> Tensor:
        answers = ids[:, self.prompt_length :].tolist()
        return torch.tensor([self.trimmer.loops(tokens, self.decode) for tokens in answers], device=ids.device)
