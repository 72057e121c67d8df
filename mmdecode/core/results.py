"""What decoding makes: chosen tokens, beams and statistics."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from mmdecode.core.tree import TRUNK

DEAD = -1e9  # the score of a slot that holds no beam


class Choice(NamedTuple):
    """One chosen token, with the vectors [vocabulary] behind it."""

    position: int
    token: int
    logits: Tensor  # the model's own
    guided: Tensor  # after the guides
    scores: Tensor  # after the logits processors too


@dataclass(frozen=True)
class Beam:
    tokens: tuple[int, ...] = ()
    score: float = 0.0  # summed while running, and divided by the length penalty once finished
    node: int = TRUNK  # holds its last token; until that is hung on the tree, the one before
    origins: tuple[int, ...] = ()  # the slot that each token was appended to
    notes: tuple[Any, ...] = ()
    ending: str = ""

    @property
    def alive(self) -> bool:
        return self.score > DEAD / 2


@dataclass
class Stats:
    """What a request cost. `stats.passes` and `stats["passes"]` both work, and so does `dict(stats)`."""

    new_tokens: int = 0
    passes: int = 0  # of the target decoder; a prefill counts once, however it was divided
    seconds: float = 0.0
    first_token_seconds: float = 0.0
    visual_tokens_kept: float = 0.0  # mean over layers
    runtime: str = ""
    prompt_tokens: int = 0
    prompt_cache_bytes: int = 0  # keys and values of the prompt, over all branches
    finish_reason: str = ""  # "end" (an end token), "stop" (a string, criterion or guard), "length", "error", "abort"
    counts: dict[str, int] = field(default_factory=dict)  # methods' own tallies
    cached_tokens: int = 0  # of the prompt, taken from the prefix cache
    preemptions: int = 0  # how often its keys and values were dropped for lack of room, and computed again
    approximation: str = "exact"  # what `fast`, a precision or `PatchMerge` has changed

    def count(self, name: str, amount: int = 1) -> None:
        """Add to one of the tallies."""
        self.counts[name] = self.counts.get(name, 0) + amount

    def keys(self) -> list[str]:
        return list(vars(self))

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]
