"""Which requests run: first come, first served, within a number of places and a memory budget."""

from __future__ import annotations

import gc
from bisect import insort
from collections.abc import Callable, Sequence

import torch

from mmdecode.engine.config import EngineConfig
from mmdecode.engine.state import SequenceGroup, Status
from mmdecode.runner import graphs
from mmdecode.runner.kv_cache import first_room
from mmdecode.utils.memory import free_memory


def release_memory(device: torch.device) -> None:
    graphs.release()
    gc.collect()
    if device.type in ("cuda", "mps"):
        torch.get_device_module(device).empty_cache()


class Scheduler:
    def __init__(self, config: EngineConfig, device: torch.device, cache_bytes: Callable[[], int]) -> None:
        self.max_requests = config.max_requests
        self.prefill_tokens = config.prefill_tokens
        self.budget = config.cache_bytes or free_memory(device) / 2
        self.token_bytes = 0.0  # of keys and values
        self.waiting: list[SequenceGroup] = []  # both in order of priority
        self.running: list[SequenceGroup] = []
        self._cache_bytes = cache_bytes
        self._full = False  # from a preemption until a request leaves, so that the two do not alternate

    def add(self, group: SequenceGroup) -> None:
        insort(self.waiting, group, key=lambda own: own.priority)

    def remove(self, group: SequenceGroup) -> None:
        (self.waiting if group.status is Status.WAITING else self.running).remove(group)
        group.status = Status.FINISHED
        self._full = False

    def requeue(self, group: SequenceGroup, for_lack_of_room: bool = False) -> None:
        """Send back a request whose cache has been freed."""
        if group.status is not Status.WAITING:
            self.running.remove(group)
            group.status = Status.WAITING
            self.add(group)
        self._full |= for_lack_of_room

    def admit(self) -> SequenceGroup | None:
        """Move the first waiting request to the running ones, if there is room for it."""
        group = next((own for own in self.waiting if own.task is None and not own.is_over), None)
        if group is None or not self._has_room(group):
            return None
        self.waiting.remove(group)
        group.status = Status.PREFILLING
        insort(self.running, group, key=lambda own: own.priority)
        return group

    def prefilling(self) -> list[SequenceGroup]:
        return [group for group in self.running if _is_ready(group, Status.PREFILLING)]

    def decoding(self) -> list[SequenceGroup]:
        return self.in_step([group for group in self.running if _is_ready(group, Status.DECODING)])

    def in_step(self, groups: Sequence[SequenceGroup]) -> list[SequenceGroup]:
        """Those of `groups` that need not wait for another row of their batch, with which they share a processor."""
        if not any(group.request.rules.binds_rows for group in groups):
            return list(groups)
        ready = set(groups)
        others = (group for group in (*self.waiting, *self.running) if group not in ready and not group.is_over)
        held = {group.request.rules for group in others if group.request.rules.binds_rows}
        return [group for group in groups if group.request.rules not in held]

    def note_prompt(self, group: SequenceGroup) -> None:
        """Learn what a token takes, for a runtime that does not say."""
        tokens = sum(branch.computed for branch in group.branches)
        self.token_bytes = max(self.token_bytes, group.row.stats.prompt_cache_bytes / tokens)

    def is_over_budget(self) -> bool:
        return self._cache_bytes() > self.budget

    def victim(self) -> SequenceGroup | None:
        """The last in priority that holds some cache. The first is never one, so some request always gets on."""
        holders = [group for group in self.running if any(branch.seq is not None for branch in group.branches)]
        return next((group for group in reversed(holders[1:]) if not group.request.rules.binds_rows), None)

    def surplus(self) -> list[SequenceGroup]:
        """The running requests for which there is no place any more."""
        own = [group for group in self.running if not group.depth and not group.request.rules.binds_rows]
        return [group for group in own[self.max_requests :] if group.task is None]

    def _count(self, depth: int) -> int:
        return sum(group.depth == depth for group in self.running)

    def _has_room(self, group: SequenceGroup) -> bool:
        if group.request.rules.binds_rows:
            return True  # the rest of its batch could not go on without it
        if len(self.running) >= self.max_requests and self._count(group.depth) >= self.max_requests:
            return False
        active = [own for own in self.running if own.task is None]
        if not active:
            return True
        unprefilled = sum(own.unprefilled_tokens for own in active)
        if self._full or unprefilled >= self.prefill_tokens:
            return False
        room = first_room(len(group.request.prompt.ids), group.request.max_new_tokens)
        generated = (group.row.trunk + len(group.row.tree) + room) * max(1, len(group.branches))
        tokens = unprefilled + group.unprefilled_tokens + generated
        return self._cache_bytes() + tokens * self.token_bytes <= self.budget


def _is_ready(group: SequenceGroup, status: Status) -> bool:
    return group.status is status and group.task is None and not group.row.finished
