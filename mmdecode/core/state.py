"""A request while it is being decoded, as methods and searches see it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from mmdecode.core.claims import Claim
from mmdecode.core.constraint import Matcher
from mmdecode.core.context import MethodContext
from mmdecode.core.encoder_cache import recall
from mmdecode.core.logprobs import take_note
from mmdecode.core.noise import derive
from mmdecode.core.processors import HFProcessors
from mmdecode.core.prompt import EmbeddedPrompt, Layout, Prompt
from mmdecode.core.prompt_state import AttentionReader, PromptState
from mmdecode.core.request import Request
from mmdecode.core.results import Beam, Choice, Stats
from mmdecode.core.tree import Tree

T = TypeVar("T")


class Replacement(NamedTuple):
    """The reader gets `tokens` for those of the model's from `start` to `stop`."""

    start: int
    stop: int
    tokens: Sequence[int]


class Segment(PromptState):
    """One branch's prompt on its way through the decoder, and a dropper's handle on it.

    Indices refer to the tokens that are present now, which `layout` describes.
    """

    def __init__(self, row: RequestState, source: Prompt | EmbeddedPrompt, reader: AttentionReader) -> None:
        super().__init__(partial(row.embed, source), row.engine.runtime.depth, reader)
        self.row = row
        self.source = source
        self.prompt = source if isinstance(source, Prompt) else None  # None for a branch built from embeddings


class RequestState:
    """A request in flight: the `row` that hooks get. Its text is the prompt, the settled `trunk`, then `tree`."""

    def __init__(self, request: Request, engine: MethodContext) -> None:
        self.request = request
        self.engine = engine
        self.prompt = request.prompt  # as rewritten by the methods' `prepare`
        self.tokens: list[int] = []
        self.notes: list[Any] = []
        self.beams: Sequence[Beam] = ()  # a beam search's results, best first
        self.stats = Stats(runtime=engine.runtime.name, approximation=str(engine.adapter.approximation))
        self.error: Exception | None = None

        self.settled: list[int] = []  # the generated tokens above the tree
        self.tree = Tree()
        self._kept: list[int] | None = None  # the cached nodes still alive, numbered as the cache has them
        self._settling = 0  # how many of those have left the tree for the trunk
        self.banned: dict[int, set[int]] = {}  # per position, the tokens that guards have taken back
        self.replacements: list[Replacement] = []  # by a guard, in order
        self.claims: list[Claim] | None = None  # by a guard that checks the things named
        self.probabilities: dict[str, float] | None = None  # of the request's choices, once they are scored
        self.drafted = 0  # tokens that were guessed ahead
        self.accepted = 0  # those of them that were right
        self.interrupt: Callable[[RequestState], bool] | None = None  # asked after each token: must decoding wait?

        self.branches: list[range] = []  # per guide, the numbers of its branches; 0 is the main one
        self.guide_states: list[Any] = []  # per guide, what its `start` returned
        self.prefills: list[Segment] = []  # one per branch, until the first token is chosen
        self.layouts: list[Layout] = []  # the main branch's prompt, as each layer's cache holds it
        self.computed: list[Layout] = []  # the same as each layer took it in, before any eviction
        self.state: dict[Hashable, Any] = {}  # for methods and searches; emptied when the request leaves

    @property
    def finished(self) -> bool:
        return bool(self.stats.finish_reason) or self.error is not None

    @property
    def ran_out(self) -> bool:
        """Whether it ended for lack of tokens."""
        return self.stats.finish_reason == "length"

    @property
    def trunk(self) -> int:
        """How many tokens are settled."""
        return len(self.settled)

    @property
    def matcher(self) -> Matcher:
        """That of the request's constraint, which it must have."""
        constraint = self.request.params.constraint
        assert constraint is not None
        return self.own("matcher", constraint.matcher)

    def shown(self, length: int | None = None) -> list[int]:
        """What the reader gets for `tokens`, or for the first `length` of them."""
        length = len(self.tokens) if length is None else length
        shown: list[int] = []
        done = 0
        for start, stop, tokens in self.replacements:
            if stop > length:
                return shown + self.tokens[done : min(start, length)]
            shown += [*self.tokens[done:start], *tokens]
            done = stop
        return shown + self.tokens[done:length]

    def own(self, key: Hashable, make: Callable[[], T]) -> T:
        """`state[key]`, made on first use and typed by `make`."""
        if key not in self.state:
            self.state[key] = make()
        value: T = self.state[key]
        return value

    def image_key(self, *labels: int | str) -> int:
        """A noise key for distorting this request's images."""
        request = self.request
        return derive(request.seed if request.image_seed is None else request.image_seed, "image", *labels)

    def recall(self, key: Callable[[], Hashable], make: Callable[[], T]) -> T:
        """`make()`, shared with other requests that give the same key."""
        return recall(self.engine.memory, key, make)

    def embed(self, prompt: Prompt | EmbeddedPrompt) -> EmbeddedPrompt:
        """A prompt as the decoder takes it, with its images encoded."""
        return prompt if isinstance(prompt, EmbeddedPrompt) else self.engine.adapter.prefix(prompt, self.engine.memory)

    def position(self, node: int) -> int:
        """Index in the output of the token that `node` predicts."""
        return self.trunk + self.tree.depth(node) + 1

    def tokens_at(self, node: int) -> list[int]:
        """The generated tokens down to `node`. Unlike `tokens`, this is right at a draft or a beam too."""
        return [*self.settled, *self.tree.text(node)]

    def ending(self, token: int, length: int, stopped: bool) -> str:
        """Why an output of `length` tokens is over after `token`; empty if it goes on."""
        if token in self.request.end_tokens:
            return "end"
        if stopped:
            return "stop"
        return "length" if length >= self.request.max_new_tokens else ""

    @property
    def takes_notes(self) -> bool:
        """Whether a search must put the `note` of each of its tokens in `notes`."""
        return self.request.annotate is not None or self.request.params.logprobs is not None

    def note(self, choice: Choice) -> Any:
        """What the request's `annotate` makes of a choice; inside a `Note`, if log-probabilities are wanted too."""
        annotate, alternatives = self.request.annotate, self.request.params.logprobs
        with self.catching():
            annotation = None if annotate is None else annotate(choice)
            return annotation if alternatives is None else take_note(choice, alternatives, annotation)

    def keep(self, nodes: Sequence[int]) -> dict[int, int]:
        """Drop all other nodes from the tree and the cache. Returns the new node numbers."""
        self._note_kept(nodes)
        return self.tree.prune(nodes)

    def _note_kept(self, nodes: Sequence[int]) -> None:
        if self._kept is None:
            self._kept = list(nodes)
        else:
            self._kept[self._settling :] = [self._kept[self._settling + node] for node in nodes]

    def settle(self, path: Sequence[int]) -> None:
        """Make a path from the top of the tree part of the trunk, and start a new tree."""
        self.settled += [self.tree.tokens[node] for node in path]
        self._note_kept(path)
        self._settling += len(path)
        self.tree = Tree()

    def take_kept(self) -> tuple[list[int], int] | None:
        """For the engine: the arguments of `ModelRunner.keep` that do to the cache what was done to the tree."""
        change = None if self._kept is None else (self._kept, self._settling)
        self._kept, self._settling = None, 0
        return change

    def fail(self, error: Exception) -> None:
        """End this request, and no other, with an error."""
        if not self.engine.isolates:
            raise error
        self.error = self.error or error

    @contextmanager
    def catching(self) -> Iterator[None]:
        """An error inside the block fails this request."""
        try:
            yield
        except Exception as error:
            self.fail(error)


def by_rules(rows: Sequence[RequestState]) -> Iterator[tuple[HFProcessors, slice]]:
    """The runs of `rows` that share their logits processors and stopping criteria."""
    start = 0
    for rules, run in groupby(rows, key=lambda row: row.request.rules):
        stop = start + len(list(run))
        yield rules, slice(start, stop)
        start = stop


@contextmanager
def catching(rows: Sequence[RequestState]) -> Iterator[None]:
    """An error inside the block fails all these requests."""
    try:
        yield
    except Exception as error:
        for row in rows:
            row.fail(error)
