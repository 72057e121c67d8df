"""The engine's own record of a request. Methods see only its `row`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from mmdecode.core.answer_text import AnswerText
from mmdecode.core.method import WithSideRequests
from mmdecode.core.model import Output
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.prompt import EmbeddedPrompt, Prompt
from mmdecode.core.request import Request, RequestId
from mmdecode.core.state import RequestState, Segment
from mmdecode.engine.guards import GuardState
from mmdecode.engine.methods import MethodGroup
from mmdecode.engine.prefix_cache import CachedPrefix
from mmdecode.runner.interface import Edit, SeqId


class Status(Enum):
    WAITING = auto()  # new, or preempted
    PREFILLING = auto()
    DECODING = auto()
    FINISHED = auto()


@dataclass(eq=False)
class Branch:
    """The main prompt, or one of a guide's. All are fed the same generated tokens."""

    source: Prompt | EmbeddedPrompt
    embedded: EmbeddedPrompt | None  # if a method has made it in its own way
    edits: Sequence[Edit]

    # From here on: what preemption throws away.
    segment: Segment | None = None  # while it is being prefilled
    seq: SeqId | None = None
    prefix: CachedPrefix | None = None  # its listing, if others may fork it
    computed: int = 0  # tokens of the prompt
    output: Output | None = None  # at the prompt's last token, until the other branches have theirs


@dataclass(eq=False)
class SequenceGroup:
    """A request, with one sequence per branch."""

    id: RequestId
    request: Request
    methods: MethodGroup
    depth: int = 0  # 1 for a side request, 2 for one of its own
    text: AnswerText | None = None
    sent: int = 0  # tokens handed to the caller
    is_paid_for: bool = False  # for a side request: whether its passes are in some parent's statistics
    has_failed_alone: bool = False  # for lack of memory, with no other request to blame
    status: Status = Status.WAITING

    def __post_init__(self) -> None:
        self.reset(self.methods)

    def reset(self, methods: MethodGroup) -> None:
        """Begin from nothing. Tokens that were handed over will come again, and are not handed over twice."""
        self.methods = methods
        self.row = RequestState(self.request, methods.context)
        self.guards = GuardState(methods.guards)
        self.row.interrupt = self.guards.check if methods.guards else None
        self.branches: list[Branch] = []
        self.has_started = False  # whether its guides have
        self.must_replay = False  # whether its search is past the prompt's scores, so a prefill only refills the cache
        self.task: WithSideRequests[None] | None = None  # a hook that waits for side requests
        self.asked: Request | Sequence[Request] | None = None  # those, as it yielded them
        self.awaited: list[SequenceGroup] = []

    @property
    def priority(self) -> tuple[int, int]:
        """Lower goes first: side requests, since another waits for them, and then the oldest."""
        return -self.depth, self.id

    @property
    def is_over(self) -> bool:
        """Whether it has failed, or has ended and has been judged."""
        return self.row.error is not None or (self.row.finished and self.task is None)

    @property
    def is_prefilled(self) -> bool:
        return all(branch.output is not None for branch in self.branches)

    @property
    def can_restart(self) -> bool:
        """A foreign processor may keep state, and cannot be taken through the same tokens again."""
        return not (self.has_started and self.request.rules.lockstep)

    @property
    def final_tokens(self) -> int:
        """How many can no longer be taken back."""
        row = self.row
        if (self.is_over and row.error is None) or not self.methods.search.takes_back:
            return len(row.tokens)
        return min([len(row.tokens), row.trunk + 1, *self.guards.accepted])

    @property
    def unprefilled_tokens(self) -> int:
        """Over all branches; an estimate until the images are encoded."""
        if self.status is Status.DECODING:
            return 0
        if not self.branches:
            return len(self.request.prompt.ids) * (1 + len(self.methods.guides))
        lengths = (len(own.source.ids if isinstance(own.source, Prompt) else own.source) for own in self.branches)
        return sum(lengths) - sum(branch.computed for branch in self.branches)

    def count_pass(self, now: float) -> None:
        stats = self.row.stats
        stats.passes += 1
        stats.new_tokens = len(self.row.tokens)
        stats.seconds = now - self.request.created
        stats.first_token_seconds = stats.first_token_seconds or stats.seconds

    def output(self, new_tokens: Sequence[int], new_text: str = "") -> RequestOutput:
        row, finished = self.row, self.status is Status.FINISHED
        return RequestOutput(self.id, tuple(new_tokens), new_text, finished, row.stats, row.error, row)

    def news(self) -> RequestOutput | None:
        """What the caller has not been handed yet."""
        finished = self.status is Status.FINISHED
        tokens = self.row.shown(self.final_tokens)[self.sent :]
        if not tokens and not finished:
            return None
        self.sent += len(tokens)
        return self.output(tokens, "" if self.text is None else self.text.add(tokens, finished, self.row.ran_out))


def _partition(groups: Sequence[SequenceGroup], key: Callable[[SequenceGroup], Hashable]) -> list[list[SequenceGroup]]:
    parts: dict[Hashable, list[SequenceGroup]] = {}
    for group in groups:
        parts.setdefault(key(group), []).append(group)
    return list(parts.values())


def by_methods(groups: Sequence[SequenceGroup]) -> list[list[SequenceGroup]]:
    return _partition(groups, lambda group: group.methods)


def by_batch(groups: Sequence[SequenceGroup]) -> list[list[SequenceGroup]]:
    """Each request by itself, but for those that must advance together."""
    return _partition(groups, lambda group: group.request.rules if group.request.rules.binds_rows else group)
