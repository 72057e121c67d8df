"""The decoding loop. Each step decodes what is running, admits what there is room for, and prefills."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Protocol, TypeVar

import torch

from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.model import Adapter
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.request import Request, RequestId
from mmdecode.core.scores import Scores
from mmdecode.engine import tasks
from mmdecode.engine.config import EngineConfig
from mmdecode.engine.executor import Executor, Scored
from mmdecode.engine.intake import Intake
from mmdecode.engine.scheduler import Scheduler, release_memory
from mmdecode.engine.state import SequenceGroup, Status, by_batch, by_methods
from mmdecode.errors import is_out_of_memory, require
from mmdecode.runner.selection import make_runner

T = TypeVar("T")
Groups = Sequence[SequenceGroup]


class HasAdapter(Protocol):
    @property
    def adapter(self) -> Adapter: ...


class Engine:
    """Serves requests on one model, each with its own methods and sampling parameters. It is for one thread.

    `model` is what `mm.load` or `mm.wrap` returns, or an adapter. The engine keeps encoded images and cached
    prompts between requests, so make a new one after changing the model.
    """

    def __init__(
        self, model: Adapter | HasAdapter, config: EngineConfig | None = None, *, memory: EncoderCache | None = None
    ) -> None:
        self.adapter = model if isinstance(model, Adapter) else model.adapter
        self.config = config = config or EngineConfig()
        if memory is None and config.encoder_cache_bytes:
            memory = EncoderCache(config.encoder_cache_bytes)
        if memory is not None:
            memory.claim(self.adapter.approximation)
        self.memory = memory
        self.runner = make_runner(self.adapter, config.runtime, config.compile)
        self.executor = Executor(self.adapter, self.runner, config)
        self.intake = Intake(self.adapter, self.runner, config, memory, self.executor.rehearsal)
        self.scheduler = Scheduler(config, self.adapter.device, self.executor.running_bytes)
        self.scheduler.token_bytes = self.runner.runtime.token_bytes
        self.is_broken = False  # whether an exception has come out of `step`
        self._side_requests = tasks.SideRequests()
        self._requests: dict[RequestId, SequenceGroup] = {}  # the caller's unfinished ones
        self._begun: dict[RequestId, SequenceGroup] = {}  # those that have been admitted once, side requests included
        self._aborted: set[RequestId] = set()
        self._ids = count()
        self._is_stepping = False
        self._is_looping = False
        self._short_of_memory = False  # whether an allocation has failed in this step

    def __len__(self) -> int:
        """How many of the caller's requests are unfinished."""
        return len(self._requests)

    def add(self, request: Request) -> RequestId:
        """Queue a request. What cannot work is refused here, and nothing heavy is done."""
        return self._submit(request, depth=0).id

    def check(self, request: Request) -> None:
        """Refuse what `add` would refuse, without queueing anything."""
        self.intake.checked(replace(request, params=replace(request.params, seed=0)), depth=0)

    @torch.no_grad()
    def abort(self, id: RequestId) -> None:
        """Drop a request and free what it holds. It gives no further output. One that has finished is ignored."""
        self._aborted.add(id)
        if not self._is_stepping:  # a hook may call this, and the pass that it is part of must end first
            self._release_aborted()

    @torch.no_grad()
    def step(self) -> list[RequestOutput]:
        """Run one decoding pass and one prefill, if there is such work. Returns an output per request with news."""
        require(not self.is_broken, "This engine was interrupted in the middle of a step. Make a new one.")
        require(not self._is_stepping, "A hook cannot step the engine that calls it. Yield a side request instead.")
        try:
            self._is_stepping = True
            return self._step()
        except BaseException:
            self.is_broken = True
            raise
        finally:
            self._is_stepping = False

    def _step(self) -> list[RequestOutput]:
        self._release_aborted()
        self._decode(self.scheduler.decoding())
        while group := self.scheduler.admit():
            self._begin(group)
        self._prefill(self.scheduler.prefilling())
        self._advance_tasks()
        self._recover_memory()
        outputs = self._collect()
        self._keep_to_budget()
        return outputs

    def steps(self, requests: Iterable[Request]) -> Generator[list[RequestOutput], None, None]:
        """`step` until all is done, taking `requests` only as there are places. Leaving early aborts them."""
        require(not self._is_looping, "Another `run` or `steps` is going on, and would lose its outputs. Use `add`.")
        source = iter(requests)
        unfinished: set[RequestId] = set()
        try:
            self._is_looping = True
            while True:
                while len(self) < self.scheduler.max_requests and (request := next(source, None)) is not None:
                    unfinished.add(self.add(request))
                if not self._requests:
                    return
                outputs = self.step()
                unfinished -= {output.id for output in outputs if output.finished}
                yield outputs
        finally:
            self._is_looping = False
            for id in unfinished:
                with suppress(Exception):  # it must not hide the error that led here
                    self.abort(id)

    def run(self, requests: Iterable[Request]) -> Iterator[RequestOutput]:
        """One output per request, with its whole answer, in the order in which they finish."""
        for outputs in self.steps(requests):
            for output in outputs:
                if output.finished:
                    text = output.text if self.config.detokenize else ""
                    yield replace(output, new_tokens=tuple(output.tokens), new_text=text)

    def clear_caches(self) -> None:
        """Forget the encoded images, the finished requests' keys and values, and their methods."""
        self.intake.clear()
        self.executor.prefix_cache.clear()
        if self.memory is not None:
            self.memory.clear()

    # A request's way in

    def _submit(self, request: Request, depth: int) -> SequenceGroup:
        group = self.intake.accept(next(self._ids), request, depth)
        if not depth:
            self._requests[group.id] = group
        self.scheduler.add(group)
        return group

    def _begin(self, group: SequenceGroup) -> None:
        self._begun[group.id] = group
        if group.branches:  # it has been here before
            self._embed(group)
        else:
            given = group.request.answer
            executor = self.executor
            group.task = tasks.prepare(group, executor) if given is None else tasks.audit(group, given, executor)
            self._side_requests.advance(group, self._submit)

    def _embed(self, group: SequenceGroup) -> None:
        with group.row.catching():
            self.executor.embed(group)

    # The passes

    def _decode(self, groups: Groups) -> None:
        for same in by_methods(groups):
            self._search(same, partial(same[0].methods.search.propose, [group.row for group in same]))
        groups = [group for group in groups if group.status is Status.DECODING and group.row.error is None]
        for batch, scored in self._run_pass(groups, self.executor.decode):
            self._choose(batch, scored)

    def _prefill(self, groups: Groups) -> None:
        self._run_pass(groups, self.executor.prefill, undo=self._undo_prefill)
        prefilled = [group for group in self.scheduler.prefilling() if group.is_prefilled]
        for group in prefilled:
            if group.must_replay:
                self._resume(group)
        if fresh := self.scheduler.in_step([group for group in prefilled if not group.must_replay]):
            self._choose_first_tokens(fresh)

    def _resume(self, group: SequenceGroup) -> None:
        with group.row.catching():
            self.executor.replay(group)
        self.executor.end_prefill(group)
        group.status = Status.DECODING

    def _choose_first_tokens(self, groups: Groups) -> None:
        for group in groups:
            if not group.has_started:
                with group.row.catching():
                    tasks.start(group, self.executor)
                self.scheduler.note_prompt(group)
            group.has_started = group.must_replay = True
            group.status = Status.DECODING
        for same in by_methods(groups):
            self._choose(same, self.executor.prompt_scores(same))

    def _choose(self, groups: Groups, scored: Scored) -> None:
        """Guide and search, once for each set of methods, and then let the guards judge."""
        for same in by_methods([group for group in groups if group.row.error is None]):
            methods = same[0].methods
            scores = Scores(methods.context, [guide.guide for guide in methods.guides], scored.output, scored.offsets)
            self._search(same, partial(methods.search.advance, [group.row for group in same], scores))
        now = time.perf_counter()
        for group in groups:
            if group.status is Status.DECODING and group.row.error is None:
                group.count_pass(now)
                self.executor.end_prefill(group)
                self.executor.commit(group)
                if group.guards.pending(group.row) is not None:
                    group.task = group.guards.review(group.row, partial(self._rewind, group))

    def _rewind(self, group: SequenceGroup, length: int) -> None:
        group.methods.rewind(group.row, length)
        self.executor.truncate(group)
        if not length and not group.row.finished:  # the prompt's own scores are needed again
            self.executor.free(group, remember=True)
            group.must_replay = False
            self.scheduler.requeue(group)

    # Keeping one request's failure from the others

    def _run_pass(
        self, groups: Groups, run: Callable[[Groups], T], undo: Callable[[Groups], None] | None = None
    ) -> list[tuple[Groups, T]]:
        """The requests that a pass ran for, and its result. If it fails, each tries alone to find the culprit."""
        groups = [group for group in groups if group.row.error is None]
        try:
            return [(groups, run(groups))] if groups else []
        except Exception as error:
            if len(by_batch(groups)) == 1 or not self.config.isolate_errors:
                for group in groups:
                    group.row.fail(error)
                    self.executor.free(group)
                return []
            self._short_of_memory |= is_out_of_memory(error)
        # Outside the handler, whose traceback keeps the failed pass's tensors alive.
        if undo is not None:
            undo(groups)
        return [result for batch in by_batch(groups) for result in self._run_pass(batch, run)]

    def _undo_prefill(self, groups: Groups) -> None:
        for group in groups:
            self.executor.free(group)
            self._embed(group)

    def _search(self, groups: Groups, call: Callable[[], None]) -> None:
        """A search or drafter that fails on several requests may have left any of them half updated.

        Each is then decoded again from its seed, with a search to itself.
        """
        try:
            call()
        except Exception as error:
            for group in groups:
                if len(groups) == 1 or not group.can_restart or not self.config.isolate_errors:
                    group.row.fail(error)
                elif group.row.error is None:
                    self._restart(group, alone=True)

    def _restart(self, group: SequenceGroup, alone: bool) -> None:
        self._clean_up(group, remember=False)
        self.scheduler.requeue(group)
        group.reset(self.intake.methods_for(group.request, shared=not alone))

    def _recover_memory(self) -> None:
        """After a failed allocation: make room, and let the requests that it has failed start again."""
        scheduler = self.scheduler
        is_crowded = len(scheduler.running) > 1 and scheduler.max_requests > 1
        failed = [group for group in self._begun.values() if is_out_of_memory(group.row.error)]
        retried = [group for group in failed if group.can_restart and (is_crowded or not group.has_failed_alone)]
        for group in retried:
            if group.status is Status.FINISHED:  # a side request of one that has just started again
                continue
            group.has_failed_alone = not is_crowded
            self._restart(group, alone=False)
        if retried or self._short_of_memory:
            self._short_of_memory = False
            self.clear_caches()
            release_memory(self.adapter.device)
            if is_crowded:
                scheduler.max_requests = scheduler.max_requests // 2
        elif failed:
            scheduler.max_requests = self.config.max_requests  # the fault was one request's size, not their number

    # A request's way out

    def _advance_tasks(self) -> None:
        """Side requests come first, so that a hook which waits for one goes on in the same step."""
        for group in sorted(self._begun.values(), key=lambda group: group.priority):
            if group.task is not None and group.row.error is None:
                self._side_requests.advance(group, self._submit)
            if group.depth and group.is_over and not is_out_of_memory(group.row.error):
                self._release(group)

    def _collect(self) -> list[RequestOutput]:
        outputs = []
        self._release_aborted()
        for group in list(self._begun.values()):
            if group.is_over:
                self._release(group)
            if not group.depth and (output := group.news()):
                outputs.append(output)
        return outputs

    def _release_aborted(self) -> None:
        while self._aborted:
            if group := self._requests.get(self._aborted.pop()):
                group.row.stats.finish_reason = "abort"
                self._release(group)

    def _release(self, group: SequenceGroup) -> None:
        if group.status is Status.FINISHED:
            return
        self.scheduler.remove(group)
        self._side_requests.forget(group)
        self._requests.pop(group.id, None)
        self._begun.pop(group.id, None)
        self._clean_up(group, remember=group.row.error is None and not self.is_broken)
        if group.row.error is not None:
            group.row.stats.finish_reason = "error"

    def _clean_up(self, group: SequenceGroup, remember: bool) -> None:
        self.executor.free(group, remember)
        group.methods.release(group.row)
        group.row.state = {}
        group.row.guide_states = []
        group.branches = []
        group.task = None
        children, group.awaited = group.awaited, []
        for child in children:
            if not any(child in other.awaited for other in self._begun.values()):
                self._release(child)

    def _keep_to_budget(self) -> None:
        for group in self.scheduler.surplus():
            self._preempt(group)
        while self.scheduler.is_over_budget():
            self.runner.trim()
            if not self.scheduler.is_over_budget() or (victim := self.scheduler.victim()) is None:
                return
            self._preempt(victim)

    def _preempt(self, group: SequenceGroup) -> None:
        """Free its keys and values. Its search and methods keep their state, and do not notice."""
        self.executor.free(group)
        self.scheduler.requeue(group, for_lack_of_room=True)
        group.row.stats.preemptions += 1
