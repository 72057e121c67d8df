"""A small drafter's levels in the native kernel. Binds `drafter.h`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import Array, Structure, addressof, byref, c_double, c_float, c_int64, c_uint64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from mmdecode.core.model import Rotary
from mmdecode.runner.kernels.fused import FusedLayer, lane_of
from mmdecode.runner.kernels.native import Matrix, MatrixStruct, address, as_input, kernels
from mmdecode.runner.kv_cache import CachedSequence, aligned

MAX_NODES = 64  # in a sequence's tree, since a node's ancestors are the bits of one word
_TABLE_ROOM = 512  # positions


class _Drafter(Structure):
    _fields_ = (
        *((name, MatrixStruct) for name in ("fc", "head")),
        *((name, c_void_p) for name in ("layer", "cos", "sin")),
        *((name, c_int64) for name in ("digits", "threads")),
    )


class _Level(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("drafter", "slots")),
        *((name, c_int64) for name in ("count", "results", "width")),
        *((name, c_void_p) for name in ("embeds", "states", "outputs", "logits", "scratch")),
    )


class _Choice(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("logits", "noise", "ids")),
        *((name, c_int64) for name in ("rows", "width", "count", "threads")),
        ("sharpness", c_double),
        *((name, c_void_p) for name in ("scratch", "chances", "tokens")),
    )


class Slot(NamedTuple):
    """A new entry of a sequence that the cache has prepared. Nodes and depths count from its settled tokens."""

    sequence: CachedSequence
    node: int
    depth: int
    ancestors: int | None  # a bit for each node that it sees, itself included; `None` for all up to itself
    state: int  # its row of the states
    is_wanted: bool = True


class FusedDrafter:
    """`fc` over an embedding and a state, then one layer, then a head. Threads may share one."""

    def __init__(
        self, fc: Matrix, layer: FusedLayer, head: Matrix, rotary: Callable[[Tensor, Tensor], Rotary], digits: int
    ) -> None:
        self._kernels = kernels()
        self._fc, self._layer, self._head, self._rotary, self._digits = fc, layer, head, rotary, digits
        self._table = self._tabulate(0)

    def _tabulate(self, needed: int) -> Rotary:
        positions = torch.arange(needed + _TABLE_ROOM, device="cpu")[:, None]
        cos, sin = self._rotary(positions.float(), positions)
        return cos.contiguous(), sin.contiguous()

    def __call__(
        self, slots: Sequence[Slot], embeds: Tensor, states: Tensor, with_logits: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        """The output and the logits of each wanted slot. `embeds` has a row for each slot."""
        size = self._fc.width
        embeds, states = as_input(embeds, size), as_input(states, size)
        assert len(embeds) == len(slots) and max(slot.state for slot in slots) < len(states)
        described, results, entries, positions = _describe(slots)
        if positions > len((table := self._table)[0]):
            table = self._table = self._tabulate(positions)

        outputs = embeds.new_empty(results, size)
        logits = embeds.new_empty(results, self._head.width) if with_logits else None
        parts = (self._fc.struct, self._head.struct, addressof(self._layer.struct), *map(address, table))
        drafter = _Drafter(*parts, self._digits, torch.get_num_threads())
        tensors = map(address, (embeds, states, outputs, logits))
        level = _Level(addressof(drafter), addressof(described), len(slots), results, aligned(entries), *tensors)
        scratch = embeds.new_empty(self._kernels.mm_level_scratch(byref(level)))
        level.scratch = scratch.data_ptr()
        self._kernels.mm_level(byref(level))
        return outputs, logits


def _describe(slots: Sequence[Slot]) -> tuple[Array[c_uint64], int, int, int]:
    """The slots as the kernel takes them, and how many results, entries and positions they need."""
    words: list[int] = []
    results = entries = positions = 0
    for sequence, node, depth, ancestors, state, is_wanted in slots:
        (held,) = sequence.slots
        entry = sequence.length + node
        assert entry < held.pool.capacity
        position = sequence.layouts[0].next_position + sequence.length - sequence.prompt_tokens + depth
        seen = (entry + 1, 0) if ancestors is None else (sequence.length, ancestors)
        words += (*lane_of(held.pool.store, held.lane, 0), entry, entry, position, *seen, state)
        words.append(results if is_wanted else -1)
        results, entries, positions = results + is_wanted, max(entries, entry + 1), max(positions, position + 1)
    return (c_uint64 * len(words))(*words), results, entries, positions


def likeliest(
    logits: Tensor, noise: Sequence[Tensor | None], ids: Tensor | None, sharpness: float, count: int
) -> tuple[list[list[float]], list[list[int]]]:
    """Each row's best `count` chances under `softmax(sharpness * (logits + noise[ids]))`, and their ids.

    A row's noise, if it has any, is float32 and has an entry for every id.
    """
    rows, width = logits.shape
    assert ids is None or (ids.dtype == torch.int64 and ids.shape == (width,) and ids.is_cpu and ids.is_contiguous())
    logits, scratch = as_input(logits, width), logits.new_empty(rows, aligned(width), dtype=torch.float32)
    vectors = (c_void_p * rows)(*map(address, noise))
    chances, tokens = (c_float * (rows * count))(), (c_int64 * (rows * count))()
    sizes = (rows, width, count, min(rows, torch.get_num_threads()))
    given = (address(logits), addressof(vectors), address(ids))
    results = (addressof(chances), addressof(tokens))
    kernels().mm_likeliest(byref(_Choice(*given, *sizes, sharpness, address(scratch), *results)))
    runs = [slice(start, start + count) for start in range(0, rows * count, count)]
    return [chances[run] for run in runs], [tokens[run] for run in runs]
