"""The slots that a method can fill. A method is a dataclass of settings; it may fill several slots."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import Tensor

from mmdecode.core.base import MethodBase
from mmdecode.errors import UnsupportedError

if TYPE_CHECKING:
    from mmdecode.core.model import Adapter
    from mmdecode.core.prompt import EmbeddedPrompt, Prompt
    from mmdecode.core.request import RequestState
    from mmdecode.core.scores import Evidence, Scores
    from mmdecode.engine.engine import Engine
    from mmdecode.runner.prefill import Segment
    from mmdecode.search.sampler import Verification


class Method(MethodBase):
    """Hooks that any method may use. Layers are numbered as transformers' `hidden_states`."""

    runs_on: ClassVar[tuple[str, ...]] = ("text",)  # values of `Adapter.makes`
    rereads: ClassVar[bool] = False  # whether it uses an image again unchanged, so that encodings are worth keeping

    @property
    def beam_width(self) -> int | None:
        """The number of beams, for a method that owns it."""
        return None

    def check(self, adapter: Adapter) -> None:
        """Refuse a model that this method cannot run on. Called before any heavy work."""
        if adapter.makes not in self.runs_on:
            raise UnsupportedError(
                f"{self.name} is for {' and '.join(self.runs_on)} generation, and this model generates "
                f"{adapter.makes}. `mmdecode methods` lists what runs on it."
            )

    def prepare(self, row: RequestState) -> Prompt:
        """The prompt to decode from. It may rewrite `row.prompt`, or run a request of its own first."""
        return row.prompt

    def taps(self, depth: int) -> Collection[int]:
        """Hidden states to keep for every scored token."""
        return ()

    def prompt_taps(self, depth: int) -> Collection[int]:
        """Hidden states to keep for the whole prompt, in `row.prefills[branch].states`."""
        return ()

    def search(self, engine: Engine) -> Search | None:
        """A search to replace the usual one."""
        return None


class Guide(Method, ABC):
    """Changes the next-token scores, from extra branches or from hidden states."""

    def branches(self, row: RequestState) -> Sequence[Prompt | EmbeddedPrompt]:
        """Other prompts that are fed the same generated tokens, in the same passes."""
        return ()

    def start(self, row: RequestState) -> Any:
        """Per-request state, made after prefill and handed back in `Evidence.states`."""
        return None

    @abstractmethod
    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        """New scores [n, vocabulary] for n positions. `scores` come from the previous guide; never edit in place."""


class Dropper(Method, ABC):
    """Removes visual tokens. Every branch of a request makes its own choice."""

    @abstractmethod
    def drop(self, segment: Segment) -> Iterator[int]:
        """Steer one prefill: `yield l` resumes just before layer l, and `yield depth` after the last layer."""


class Guess(NamedTuple):
    parent: int  # index of an earlier guess, or -1 for the last emitted token
    token: int
    odds: float  # estimated probability that the whole path down to here is accepted


class Proposer(ABC):
    """A drafter at work in one engine."""

    eager = False  # whether `observe` asks for the choice at every node, so that all are best made at once

    @abstractmethod
    def draft(self, rows: Sequence[RequestState], limit: int) -> list[list[Guess]]:
        """Up to `limit` guesses per row, by falling odds."""

    def observe(self, rows: Sequence[RequestState], verdict: Verification) -> None:  # noqa: B027
        """Learn from a pass. Called after every pass, prefill included, whether or not it held a draft."""


class Drafter(Method, ABC):
    """Guesses tokens ahead. It never changes the output."""

    @property
    def size(self) -> int | None:
        """Nodes per tree, the root included; `None` to choose from the measured cost of a pass."""
        return None

    @abstractmethod
    def drafting(self, engine: Engine) -> Proposer: ...


class Search(ABC):
    """Chooses tokens from scores, for all rows of an engine."""

    width = 1  # tree nodes that stay in the cache per generated token
    watches: Collection[int] = ()  # layers whose attention rows `Scores.attention` must provide

    @abstractmethod
    def propose(self, rows: Sequence[RequestState]) -> None:
        """Add to each row's tree the nodes that the next pass must score."""

    @abstractmethod
    def advance(self, rows: Sequence[RequestState], scores: Scores) -> None:
        """Use a pass: extend or finish each row, and tell it which nodes to keep."""


class Script(Search):
    """A search written as one generator per row, for searches whose rows do not move in step."""

    @abstractmethod
    def script(self, row: RequestState, scores: Scores) -> Generator[None, Scores, None]:
        """Starts from the prefill's `scores`. Hang nodes on the row's tree, then `scores = yield` to have them scored.

        It returns once the row is finished.
        """

    def propose(self, rows: Sequence[RequestState]) -> None:
        """The scripts have hung their nodes already."""

    def advance(self, rows: Sequence[RequestState], scores: Scores) -> None:
        for row in rows:
            with suppress(StopIteration):
                if "script" in row.state:
                    row.state["script"].send(scores)
                else:
                    next(row.state.setdefault("script", self.script(row, scores)))

    def rehang(self, row: RequestState, texts: Sequence[Sequence[int]]) -> list[int]:
        """New nodes for the last tokens of `texts`, none of which begins another, on a tree that holds nothing else."""
        row.keep(row.tree.lineage([row.tree.reach(text[:-1]) for text in texts]))
        return [row.tree.grow(text) for text in texts]
