"""What passes between a drafter and the sampler."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

from torch import Tensor

from mmdecode.core.scores import Pick, Scores
from mmdecode.core.state import RequestState
from mmdecode.core.tree import Tree

MOST_NODES = 256  # that a tree of a fixed size may have


class _Guess(NamedTuple):
    parent: int  # index of an earlier guess, or -1 for the last emitted token
    token: int
    probability: float  # estimated, that the whole path down to here is accepted


class Guess(_Guess):
    """`Guess(parent, token, probability)`: one node of a draft.

    `parent` is the index of an earlier guess, or -1 for the last emitted token. `probability` estimates that the
    whole path down to here is accepted; `odds` is another name for it.
    """

    __slots__ = ()

    def __new__(cls, parent: int, token: int, probability: float | None = None, *, odds: float | None = None) -> Self:
        given = odds if probability is None else probability
        if given is None:
            raise TypeError("A Guess needs a probability.")
        return tuple.__new__(cls, (parent, token, given))

    @property
    def odds(self) -> float:
        return self.probability

    def _replace(self, **changes: Any) -> Self:
        if "odds" in changes:
            changes["probability"] = changes.pop("odds")
        return super()._replace(**changes)


class Verification(Protocol):
    """What the target made of one pass."""

    scores: Scores
    paths: dict[RequestState, list[int]]  # the accepted nodes, from the root; empty after prefill

    def choices(self, picks: Sequence[Pick]) -> list[int]:
        """The token chosen at each node. Off the accepted path, processors that read the history are left out."""
        ...


class Rehearsal(Protocol):
    """Passes on the requests' own caches that leave no trace. A drafter may run them while it drafts."""

    def logits(self, trees: Mapping[RequestState, Tree], layers: Sequence[int]) -> Tensor:
        """[new nodes of all trees, vocabulary] from these layers alone. A tree starts with the last emitted token."""
        ...

    def discard(self, rows: Iterable[RequestState]) -> None:
        """Take the nodes out of the caches again. This must follow, even after an error."""
        ...


class Proposer(ABC):
    """A drafter at work for the requests that share their methods."""

    eager = False  # whether `observe` asks for the choice at every node, so that all are best made at once
    # Proposers with an equal one guess equally well, so what was measured of them holds from one engine to the next.
    reputation: Hashable = None

    @abstractmethod
    def draft(self, rows: Sequence[RequestState], limit: int) -> list[list[Guess]]:
        """Up to `limit` guesses per row, by falling probability."""

    def observe(self, rows: Sequence[RequestState], verdict: Verification) -> None:  # noqa: B027
        """Learn from a pass. Called after every pass, prefill included, whether or not it held a draft."""

    def rewind(self, row: RequestState, length: int) -> None:  # noqa: B027
        """As `Method.rewind`."""

    def release(self, row: RequestState) -> None:  # noqa: B027
        """As `Method.release`."""
