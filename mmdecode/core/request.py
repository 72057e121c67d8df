"""A request, and its state while it is being decoded."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch import Tensor

from mmdecode.core.encoder_cache import recall
from mmdecode.core.noise import derive
from mmdecode.core.processors import HFProcessors
from mmdecode.core.prompt import EmbeddedPrompt, Layout, Prompt
from mmdecode.core.tree import Tree

if TYPE_CHECKING:
    from mmdecode.engine.engine import Engine
    from mmdecode.runner.kv_cache import CacheSlot
    from mmdecode.runner.prefill import Segment
    from mmdecode.search.beam import Beam

T = TypeVar("T")


class Choice(NamedTuple):
    """One chosen token, with the vectors [vocabulary] behind it."""

    position: int
    token: int
    logits: Tensor  # the model's own
    guided: Tensor  # after the guides
    scores: Tensor  # after the logits processors too


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Prompt
    max_new_tokens: int
    seed: int = 0
    sample: bool = False
    end_tokens: frozenset[int] = frozenset()
    rules: HFProcessors = field(default_factory=HFProcessors)
    place: int = 0  # its row in the batch of `rules`
    image_seed: int | None = None  # for distortions, when requests about one image should share them
    annotate: Callable[[Choice], Any] | None = None  # its result for each token lands in `RequestState.notes`
    tag: Any = None  # the caller's own
    created: float = field(default_factory=time.perf_counter)


@dataclass
class Stats:
    """What a request cost. `stats.passes` and `stats["passes"]` both work, and so does `dict(stats)`."""

    new_tokens: int = 0
    passes: int = 0  # of the target decoder, prefill included
    seconds: float = 0.0
    first_token_seconds: float = 0.0
    visual_tokens_kept: float = 0.0  # mean over layers
    runtime: str = ""
    prompt_tokens: int = 0
    prompt_cache_bytes: int = 0  # keys and values of the prompt, over all branches
    finish_reason: str = ""  # "end" (an end token), "stop" (a stop string or criterion) or "length"
    counts: dict[str, int] = field(default_factory=dict)  # methods' own tallies

    def keys(self) -> list[str]:
        return list(vars(self))

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


class RequestState:
    """A request in flight. Its cache holds the prompt, then `tokens[:trunk]`, then the cached nodes of `tree`."""

    def __init__(self, request: Request, engine: Engine) -> None:
        self.request = request
        self.engine = engine
        self.prompt = request.prompt  # as rewritten by the methods' `prepare`
        self.tokens: list[int] = []
        self.notes: list[Any] = []
        self.beams: Sequence[Beam] = ()  # a beam search's results, best first
        self.stats = Stats(runtime=engine.runtime.name)
        self.trunk = 0
        self.tree = Tree()
        self.lanes: list[CacheSlot] = []  # the main branch, then the guides'
        self.branches: list[range] = []  # which of those belong to each guide
        self.prefills: list[Segment] = []  # one per branch, until the first token is chosen
        self.layouts: list[Layout] = []  # the main branch's prompt, as each layer's cache holds it
        self.computed: list[Layout] = []  # the same as each layer took it in, before any eviction
        self.state: dict[Hashable, Any] = {}  # for methods and searches; emptied when the row finishes
        self.moves: list[tuple[int, int]] = []  # cache entries to copy (from, to), counted from the prompt's end

    @property
    def finished(self) -> bool:
        return bool(self.stats.finish_reason)

    def image_key(self, *labels: int | str) -> int:
        """A noise key for distorting this request's images."""
        request = self.request
        return derive(request.seed if request.image_seed is None else request.image_seed, "image", *labels)

    def recall(self, key: Callable[[], Hashable], make: Callable[[], T]) -> T:
        """`make()`, shared with other requests that give the same key."""
        return recall(self.engine.memory, key, make)

    def embed(self, prompt: Prompt | EmbeddedPrompt) -> EmbeddedPrompt:
        return prompt if isinstance(prompt, EmbeddedPrompt) else self.engine.adapter.prefix(prompt, self.engine.memory)

    def position(self, node: int) -> int:
        """Index in the output of the token that `node` predicts."""
        return self.trunk + self.tree.depth(node) + 1

    def ending(self, token: int, length: int, stopped: bool) -> str:
        """Why an output of `length` tokens is over after `token`; empty if it goes on."""
        if token in self.request.end_tokens:
            return "end"
        return "stop" if stopped else "length" if length >= self.request.max_new_tokens else ""

    def keep(self, nodes: Sequence[int]) -> dict[int, int]:
        """Drop all other nodes from the tree and the cache, at most once per pass. Returns the new node numbers."""
        self.moves = [(self.trunk + node, self.trunk + place) for place, node in enumerate(nodes) if node != place]
        return self.tree.prune(nodes)

    def settle(self, path: Sequence[int]) -> None:
        """Make a path from the top of the tree part of the trunk, and start a new tree."""
        self.keep(path)
        self.trunk += len(path)
        self.tree = Tree()
