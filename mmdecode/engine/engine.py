"""The decoding loop: admit requests while there is room, and step all of them together."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence

import torch

from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.method import Drafter, Dropper, Guide, Method, Proposer, Search
from mmdecode.core.model import Adapter, Runtime
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request, RequestState
from mmdecode.core.scores import Scores
from mmdecode.core.tree import TRUNK
from mmdecode.errors import MMDecodeError, UnsupportedError
from mmdecode.runner.decode import Step
from mmdecode.runner.kv_cache import Cache
from mmdecode.runner.prefill import Prefill, Segment
from mmdecode.search.beam import BeamSearch, BeamSettings
from mmdecode.search.draft_budget import MAX_NODES
from mmdecode.search.sampler import TreeSampler

_PREFILL_TOKENS = 2048  # a pass takes no further request once it is this long, which bounds activations
_FIRST_ROOM = 512  # cache slots set aside for the output at first; more are added when needed


class Engine:
    """One model with one set of methods. Building it checks the combination; it serves one thread."""

    def __init__(
        self,
        adapter: Adapter,
        methods: Sequence[Method] = (),
        *,
        beams: BeamSettings | None = None,
        batch_size: int = 8,
        memory: EncoderCache | None = None,
        runtime: Runtime | str = "auto",
        compile: bool = False,
    ) -> None:
        for method in methods:
            method.check(adapter)
        if memory is None and any(method.rereads for method in methods):
            memory = EncoderCache()
        self.adapter, self.methods, self.batch_size, self.memory = adapter, list(methods), batch_size, memory
        self.beams = beams or BeamSettings()
        self.guides = [method for method in methods if isinstance(method, Guide)]
        self.droppers = [method for method in methods if isinstance(method, Dropper)]
        _at_most_one(self.droppers, "each set the budget of visual tokens")
        self.taps = frozenset(layer for method in methods for layer in method.taps(adapter.depth))
        self.prompt_taps = frozenset(layer for method in methods for layer in method.prompt_taps(adapter.depth))
        self._draftings: dict[int, Proposer] = {}
        self.search = self._search()
        self.runtime = runtime if isinstance(runtime, Runtime) else adapter.runtime(runtime, compile)

    def drafting(self, drafter: Drafter) -> Proposer:
        """That drafter at work here. A method that fills another slot too finds its own state by this."""
        if id(drafter) not in self._draftings:
            self._draftings[id(drafter)] = drafter.drafting(self)
        return self._draftings[id(drafter)]

    def _search(self) -> Search:
        offers = [(method, search) for method in self.methods if (search := method.search(self))]
        _at_most_one([method for method, _ in offers], "each replace the search")
        search = offers[0][1] if offers else BeamSearch(self.beams) if self.beams.width > 1 else TreeSampler(self)
        drafters = [method.name for method in self.methods if isinstance(method, Drafter)]
        if drafters and (self.beams.width > 1 or not isinstance(search, TreeSampler)):
            raise UnsupportedError(
                f"{drafters[0]} drafts for greedy decoding and sampling, not for "
                f"{offers[0][0].name if offers and self.beams.width == 1 else 'beam search'}. Leave one of them out."
            )
        return search

    def run(self, requests: Iterable[Request]) -> Iterator[RequestState]:
        """Each request's row as it finishes. Requests are drawn only when there is room for them."""
        for rows in self.passes(requests):
            yield from (row for row in rows if row.finished)

    @torch.no_grad()
    def passes(self, requests: Iterable[Request]) -> Iterator[list[RequestState]]:
        """The rows that took part in each pass, after it."""
        queue, cache = iter(requests), Cache(self.runtime.static)
        active: list[RequestState] = []
        while True:
            if rows := self._admit(queue, self.batch_size - len(active)):
                scores = self._prefill(rows)
            elif rows := active:
                scores = self._step(rows, cache)
            else:
                return
            self.search.advance(rows, scores)
            self._account(rows)
            cache.update()
            self._store(rows, cache)
            active = [row for row in dict.fromkeys([*active, *rows]) if not row.finished]
            yield rows

    def _admit(self, queue: Iterator[Request], room: int) -> list[RequestState]:
        """Prepare and encode as many new requests as one prefill should hold."""
        rows: list[RequestState] = []
        tokens = 0
        # Rows in lockstep choose their first tokens together, however long their prompts are.
        while len(rows) < room and (tokens < _PREFILL_TOKENS or rows[-1].request.rules.awaits(rows[-1].request.place)):
            request = next(queue, None)
            if request is None:
                break
            rows.append(row := self._begin(request))
            tokens += sum(len(segment.prefix) for segment in row.prefills)
        return rows

    def _begin(self, request: Request) -> RequestState:
        row = RequestState(request, self)
        check_length(self.adapter, row.prompt)
        for method in self.methods:
            row.prompt = method.prepare(row)
        check_length(self.adapter, row.prompt)
        row.prefills = [Segment(row, row.prompt)]
        for guide in self.guides:
            first = len(row.prefills)
            row.prefills += [Segment(row, branch) for branch in guide.branches(row)]
            row.branches.append(range(first, len(row.prefills)))
        for segment in row.prefills:
            segment.start(self.droppers)
        return row

    def _prefill(self, rows: Sequence[RequestState]) -> Scores:
        segments = [segment for row in rows for segment in row.prefills]
        output = Prefill(self.runtime, segments, self.prompt_taps, self.memory).run(self.taps)
        for row in rows:
            row.layouts, row.computed = row.prefills[0].layouts, row.prefills[0].computed
            row.state["guides"] = [guide.start(row) for guide in self.guides]
            row.stats.prompt_tokens = len(row.prompt.ids)
            row.stats.visual_tokens_kept = row.prefills[0].visual_tokens_kept
            row.stats.prompt_cache_bytes = sum(entry.nbytes for segment in row.prefills for entry in segment.entries)
        offsets = {row: [segments.index(segment) - TRUNK for segment in row.prefills] for row in rows}
        return Scores(self, output, offsets)

    def _step(self, rows: Sequence[RequestState], cache: Cache) -> Scores:
        self.search.propose(rows)
        step = Step(cache, self.adapter, self.runtime, self.search.watches)
        output = self.runtime.step(step.hidden, step, self.taps)
        for row in rows:
            row.tree.cached = len(row.tree)
        return Scores(self, output, {row: [step.offsets[lane] for lane in row.lanes] for row in rows})

    def _store(self, rows: Sequence[RequestState], cache: Cache) -> None:
        """Move fresh prompts into the cache, unless their first token was also their last."""
        arrivals = [(row, segment) for row in rows if not row.finished for segment in row.prefills]
        if arrivals:
            room = max(row.request.max_new_tokens for row, _ in arrivals) * self.search.width
            cache.admit(arrivals, room + 2 * MAX_NODES if cache.static else min(room, _FIRST_ROOM) + 16)
        for row in rows:
            row.prefills = []
            if row.finished:
                row.lanes, row.state = [], {}

    def _account(self, rows: Sequence[RequestState]) -> None:
        now = time.perf_counter()
        for row in rows:
            stats = row.stats
            stats.passes += 1
            stats.new_tokens = len(row.tokens)
            stats.seconds = now - row.request.created
            stats.first_token_seconds = stats.first_token_seconds or stats.seconds


def check_length(adapter: Adapter, prompt: Prompt) -> None:
    if adapter.context is not None and len(prompt.ids) >= adapter.context:
        raise MMDecodeError(
            f"The prompt has {len(prompt.ids):,} tokens, images included, and the model's context holds "
            f"{adapter.context:,}. Shorten it, or use fewer or smaller images (max_side)."
        )


def _at_most_one(methods: Sequence[Method], reason: str) -> None:
    if len(methods) > 1:
        raise UnsupportedError(f"{methods[0].name} and {methods[1].name} {reason}. Use one of them.")
