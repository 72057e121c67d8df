"""The key/value cache: one lane per request and branch, each filled from the left to its own length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mmdecode.core.host import send

if TYPE_CHECKING:
    from mmdecode.core.request import RequestState
    from mmdecode.runner.prefill import Segment

ALIGN = 16  # slots; kernels read keys and masks in whole vectors


def aligned(size: int) -> int:
    return -(-size // ALIGN) * ALIGN


def bucket(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()


@dataclass(eq=False)
class CacheSlot:
    row: RequestState
    index: int
    lengths: list[int]  # of the prompt, per layer
    positions: list[int]  # of the first generated token, per layer


@dataclass(eq=False)
class Stage:
    """Neighbouring layers that agree on every lane's length, so that one mask and one copy serve them all."""

    layers: range
    store: Tensor  # [layers, keys and values, lanes, kv heads, capacity, head size]

    @property
    def capacity(self) -> int:
        return self.store.shape[4]


class Cache:
    """Sized to the requests that it holds, and grown when they outgrow it. Lanes stay packed at the front."""

    def __init__(self, static: bool = False) -> None:
        self.static = static
        self.lanes: list[CacheSlot] = []
        self.stages: list[Stage] = []

    def admit(self, arrivals: Sequence[tuple[RequestState, Segment]], room: int) -> None:
        """Give each prefilled branch a lane, with `room` free slots after its prompt."""
        if not self.lanes:
            self.stages = []
        first, starts = len(self.lanes), {stage.layers.start for stage in self.stages} | {0}
        for row, segment in arrivals:
            lengths = [entry.shape[2] for entry in segment.entries]
            lane = CacheSlot(row, len(self.lanes), lengths, [layout.next_position for layout in segment.layouts])
            kinds = [(entry.shape, entry.device, at) for entry, at in zip(segment.entries, lane.positions, strict=True)]
            starts |= {layer for layer in range(1, len(kinds)) if kinds[layer] != kinds[layer - 1]}
            self.lanes.append(lane)
            row.lanes.append(lane)

        entries = arrivals[0][1].entries
        stages = []
        for start, stop in pairwise([*sorted(starts), len(entries)]):
            slots = max(lane.lengths[start] for lane in self.lanes[first:]) + room
            stage = self._fit(range(start, stop), slots, entries[start])
            for lane, (_, segment) in zip(self.lanes[first:], arrivals, strict=True):
                stage.store[:, :, lane.index, :, : lane.lengths[start]] = torch.stack(segment.entries[start:stop])
            stages.append(stage)
        self.stages = stages

    def reserve(self, padding: int = 0) -> None:
        """Make room for every row's tree, and `padding` more slots."""
        for number, stage in enumerate(self.stages):
            start = stage.layers.start
            slots = max(lane.lengths[start] + lane.row.trunk + len(lane.row.tree) for lane in self.lanes) + padding
            if slots > stage.capacity:
                self.stages[number] = self._fit(stage.layers, slots + slots // 4, stage.store[0, :, 0])

    def update(self) -> None:
        """After a pass: close the gaps that dropped nodes left, and free the lanes of finished rows."""
        moves = [(lane, *move) for lane in self.lanes if not lane.row.finished for move in lane.row.moves]
        for stage in self.stages if moves else ():
            start = stage.layers.start
            table = [(lane.index, lane.lengths[start] + a, lane.lengths[start] + b) for lane, a, b in moves]
            lanes, sources, targets = send(table, stage.store.device).unbind(1)
            stage.store[:, :, lanes, :, targets] = stage.store[:, :, lanes, :, sources]
        for lane in self.lanes[::-1]:
            lane.row.moves = []
            if lane.row.finished:
                last = self.lanes.pop()
                if last is not lane:
                    for stage in self.stages:
                        stage.store[:, :, lane.index] = stage.store[:, :, last.index]
                    self.lanes[lane.index], last.index = last, lane.index

    def _fit(self, layers: range, slots: int, like: Tensor) -> Stage:
        """A stage for `layers` with at least this many slots, holding what those layers held before."""
        lanes, slots = len(self.lanes), aligned(slots)
        if self.static:
            lanes, slots = bucket(lanes), bucket(slots)
        old = next((stage for stage in self.stages if layers.start in stage.layers), None)
        if old is not None:
            if old.layers == layers and old.store.shape[2] >= lanes and old.capacity >= slots:
                return old
            lanes, slots = max(lanes, old.store.shape[2]), max(slots, old.capacity)
        # Zeros, because a masked slot still enters the product with weight 0, and 0 * NaN is NaN.
        store = like.new_zeros(len(layers), 2, lanes, like.shape[1], slots, like.shape[3])
        if old is not None:
            skip = layers.start - old.layers.start
            store[:, :, : old.store.shape[2], :, : old.capacity] = old.store[skip : skip + len(layers)]
        return Stage(layers, store)
