"""A decoding pass: the new tree nodes of every sequence, packed along one axis.

Everything is worked out on the host, so nothing is read back from the device.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmdecode.core.host import send
from mmdecode.core.model import Adapter, Readings, Rotary
from mmdecode.runner import attention
from mmdecode.runner.conditions import Conditions
from mmdecode.runner.interface import DecodeItem, Place
from mmdecode.runner.kv_cache import CacheSlot, KVCache, Pool, aligned, bucket
from mmdecode.runner.masks import Places, visibility
from mmdecode.runner.rotary import RotaryTables

Swap = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Packing:
    """Which node of which item each of the T tokens is. Padding repeats the last token, and so changes nothing."""

    counts: Places  # [items]
    starts: Places  # [items]
    token: Places  # [T] index among the real tokens
    item: Places  # [T]
    rank: Places  # [T] among its item's new nodes
    static: bool

    @classmethod
    def of(cls, counts: Sequence[int], static_lanes: int | None) -> Packing:
        starts = np.cumsum([0, *counts])
        size = int(starts[-1]) if static_lanes is None else static_lanes * bucket(max(counts))
        token = np.minimum(np.arange(size), starts[-1] - 1)
        item = np.repeat(np.arange(len(counts)), counts)[token]
        return cls(np.array(counts), starts[:-1], token, item, token - starts[item], static_lanes is not None)

    def rows(self, item: int) -> slice:
        return slice(int(self.starts[item]), int(self.starts[item] + self.counts[item]))


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """Neighbouring layers in which every sequence of the pass stays in one cache slot."""

    layers: range
    slots: Sequence[CacheSlot]  # per item
    entries: Places  # [T] where in its lane each token's key and value go
    positions: Places  # [T]
    on_device: Tensor  # [T] the positions again


@dataclass(frozen=True, eq=False)
class Rectangle:
    """One pool's tokens as [lanes, nodes], so that a single attention call serves them."""

    store: Tensor
    first_layer: int
    lanes: int
    nodes: int
    cells: Tensor | None  # [lanes * nodes] the token in each cell; `None` if that is all tokens in order
    writers: Tensor | None  # the tokens whose keys and values go into this pool; `None` for all
    lane: Tensor  # [writers]
    entry: Tensor  # [writers]
    width: int  # slots that attention reads
    mask: Tensor | None  # [lanes, nodes, width]; `None` if every token sees them all

    def swapped(self, swap: Swap) -> Rectangle:
        """With another tensor for each of its own, but the same store."""
        fields = vars(self).items()
        others: dict[str, Any] = {
            name: swap(own) for name, own in fields if isinstance(own, Tensor) and name != "store"
        }
        return replace(self, **others)


@dataclass(eq=False)
class AttentionMetadata:
    """How the new tokens meet the cache, in one layer group and under one attention window."""

    packing: Packing
    group: LayerGroup
    visible: NDArray[np.bool_]  # [T, width]
    rotary: Rotary | None
    rectangles: list[Rectangle] | None = None  # made by the first layer that needs them
    order: Tensor | None = None  # [T] each token's cell, counted through the rectangles; `None` if that is itself
    folded: list[Tensor | None] | None = None  # their masks, repeated for the heads that share a key
    native: Any = None  # for a kernel that attends by itself
    _mask: Tensor | None = None

    @property
    def mask(self) -> Tensor:
        """`visible` as an additive mask on the device. It is sent only if some layer needs it."""
        if self._mask is None:
            like = self.group.slots[0].pool.store
            hides = send(~self.visible, like.device)
            self._mask = like.new_zeros(hides.shape).masked_fill_(hides, torch.finfo(like.dtype).min)
        return self._mask

    def swapped(self, swap: Swap) -> AttentionMetadata:
        rectangles = [rectangle.swapped(swap) for rectangle in self.arrange()]
        rotary = self.rotary and (swap(self.rotary[0]), swap(self.rotary[1]))
        order = None if self.order is None else swap(self.order)
        return AttentionMetadata(self.packing, self.group, self.visible, rotary, rectangles, order)

    def arrange(self) -> list[Rectangle]:
        if self.rectangles is None:
            self.rectangles, order, cells = [], np.empty_like(self.packing.item), 0
            for pool in dict.fromkeys(slot.pool for slot in self.group.slots):
                rectangle = self._rectangle(pool, order, cells)
                self.rectangles.append(rectangle)
                cells += rectangle.lanes * rectangle.nodes
            if len(self.rectangles) > 1 or self.rectangles[0].cells is not None:
                self.order = send(order, self.group.on_device.device)
        return self.rectangles

    def _rectangle(self, pool: Pool, order: Places, first_cell: int) -> Rectangle:
        """Also fills in the `order` of this pool's tokens."""
        packing, device = self.packing, pool.store.device
        lane_of_item = np.array([slot.lane if slot.pool is pool else -1 for slot in self.group.slots])
        (items,) = (lane_of_item >= 0).nonzero()
        (writers,) = (lane_of_item[packing.item] >= 0).nonzero()
        lane, entry = lane_of_item[packing.item[writers]], self.group.entries[writers]
        lanes, nodes, filled = int(lane.max()) + 1, int(packing.counts[items].max()), int(entry.max()) + 1
        if packing.static:
            lanes, nodes = pool.lanes, bucket(int(packing.counts.max()))

        # A cell that no token fills borrows one, so that its softmax is defined. Its result is not read.
        cells = np.full(lanes * nodes, writers[0])
        cells[lane * nodes + packing.rank[writers]] = writers
        order[writers] = first_cell + lane * nodes + packing.rank[writers]
        everything = len(writers) == len(packing.item)
        in_order = everything and not packing.static and np.array_equal(cells, writers)
        sent_cells = None if in_order else send(cells, device)
        # An accelerator's fastest kernel, which alone splits a long context among its cores, takes no mask.
        if not packing.static and not pool.store.is_cpu and self.visible[writers, :filled].all():
            width, mask = filled, None
        else:
            width = pool.capacity if packing.static else aligned(filled)
            mask = self.mask[:, :width] if sent_cells is None else self.mask[sent_cells, :width]
            mask = mask.unflatten(0, (lanes, nodes))
        sent_lane, sent_entry = send(np.stack([lane, entry]), device)
        sent_writers = None if everything else send(writers, device)
        return Rectangle(
            pool.store, pool.layers.start, lanes, nodes, sent_cells, sent_writers, sent_lane, sent_entry, width, mask
        )


class DecodeContext:
    """A `StepContext`. The items' sequences must have been prepared by the cache."""

    def __init__(self, adapter: Adapter, tables: RotaryTables, cache: KVCache, items: Sequence[DecodeItem]) -> None:
        self.items = items
        self.stores = items[0].stores  # the same for all
        self.sequences = [cache.sequences[item.seq] for item in items]
        self.attention: dict[int, Tensor] = {}
        self.readings: Readings = {}
        edits = [edit for item in items for edit in item.edits]
        watched = {layer for item in items for layer in item.watches}
        self.written_out = tuple(watched.union(*(edit.layers for edit in edits if edit.scores or edit.reader)))
        self.edited = tuple(set[int]().union(*(edit.layers for edit in edits if edit.hidden is not None)))
        self.mlp_edited = tuple(set[int]().union(*(edit.layers for edit in edits if edit.mlp is not None)))

        lanes = bucket(max(len(items), self.sequences[0].slots[0].pool.lanes)) if cache.static else None
        self.packing = Packing.of([len(item.inputs) for item in items], lanes)
        self._depths = np.concatenate([item.depths[-len(item.inputs) :] for item in items])[self.packing.token]
        groups = list(self._layer_groups(tables.runtime.depth))
        self.hidden = self._embed(adapter, groups[0].on_device.to(adapter.device))
        self.metadata = [own for group in groups for own in self._metadata(tables, group)]  # per layer
        # On a CPU, gathering whole waves into rectangles costs more than it saves.
        are_waves = all(len(item.inputs) > 1 and item.visible.all() for item in items)
        self._is_wide = are_waves and self.hidden.is_cpu and not cache.static

    def _layer_groups(self, depth: int) -> Iterator[LayerGroup]:
        firsts = {slot.pool.layers.start for sequence in self.sequences for slot in sequence.slots}
        for first, stop in pairwise([*sorted(firsts), depth]):
            slots = [sequence.slot(first) for sequence in self.sequences]
            ends = np.array([sequence.entries(slot) for sequence, slot in zip(self.sequences, slots, strict=True)])
            origins = np.array(
                [own.layouts[first].next_position + own.length - own.prompt_tokens for own in self.sequences]
            )
            entries = ends[self.packing.item] + self.packing.rank
            positions = origins[self.packing.item] + self._depths
            yield LayerGroup(range(first, stop), slots, entries, positions, send(positions, slots[0].pool.store.device))

    def _embed(self, adapter: Adapter, positions: Tensor) -> Tensor:
        """The items of a pass hold either all ids or all embeddings."""
        given = [item.inputs for item in self.items if isinstance(item.inputs, Tensor)]
        if given:
            return torch.cat(given)[send(self.packing.token, adapter.device)]
        tokens = np.concatenate([item.inputs for item in self.items])[self.packing.token]
        return adapter.embed(send(tokens, adapter.device), positions)

    def _metadata(self, tables: RotaryTables, group: LayerGroup) -> Iterator[AttentionMetadata]:
        by_window: dict[int | None, AttentionMetadata] = {}
        for layer in group.layers:
            window = tables.runtime.window(layer)
            if window not in by_window:
                rotary = tables.get(layer, self.hidden, group.positions, group.on_device)
                by_window[window] = AttentionMetadata(self.packing, group, self._visible(group, window), rotary)
            yield by_window[window]

    def _visible(self, group: LayerGroup, window: int | None) -> NDArray[np.bool_]:
        """[T, width]: a node sees its sequence's settled tokens, and the nodes that its item names."""
        static_width = max(slot.pool.capacity for slot in group.slots) if self.packing.static else 0
        width = max(static_width, aligned(int(group.entries.max()) + 1))
        visible = np.zeros((self.packing.counts.sum(), width), np.bool_)
        for number, (item, sequence, slot) in enumerate(zip(self.items, self.sequences, group.slots, strict=True)):
            settled = sequence.length - slot.dropped
            keys = np.arange(settled + len(item.depths))
            keys[settled:] = np.add(item.depths, settled)
            own = visibility(keys[-len(item.inputs) :], keys, window, ancestors=item.visible)
            visible[self.packing.rows(number), : len(keys)] = own
        return visible[self.packing.token] if self.packing.static else visible

    def _place(self, number: int, layer: int, visible: Tensor | None = None) -> Place:
        sequence = self.sequences[number]
        generated = sequence.length - sequence.prompt_tokens
        positions = torch.from_numpy(generated + self._depths[self.packing.rows(number)] + 1)
        return Place(layer, positions, sequence.layouts[layer], visible)

    def swapped(self, swap: Swap) -> DecodeContext:
        """This pass with `swap(tensor)` for all that its layers read, besides the weights and the cache.

        It is only for a pass that is neither edited nor watched. Passes of one shape give their tensors in one order.
        """
        other = copy.copy(self)
        other.hidden = swap(self.hidden)
        distinct = {metadata: metadata.swapped(swap) for metadata in dict.fromkeys(self.metadata)}
        other.metadata = [distinct[metadata] for metadata in self.metadata]
        return other

    # What the layers call.

    def rotary(self, layer: int) -> Rotary | None:
        return self.metadata[layer].rotary

    @cached_property
    def conditions(self) -> Conditions:
        return Conditions([sequence.condition for sequence in self.sequences], self.packing.counts.tolist())

    def fusable(self, layer: int) -> AttentionMetadata | None:
        return None if layer in self.written_out or not self.stores else self.metadata[layer]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if not self.stores or (self._is_wide and layer not in self.written_out):
            return self._attend_each(layer, query, key, value, scale)
        metadata = self.metadata[layer]
        rectangles = metadata.arrange()
        kv_heads, group = key.shape[1], query.shape[1] // key.shape[1]
        if metadata.folded is None:
            masks = [own.mask for own in rectangles]
            metadata.folded = [None if mask is None else mask.repeat_interleave(group, 1)[:, None] for mask in masks]

        entry, parts = torch.stack([key, value], 1), []
        for own, mask in zip(rectangles, metadata.folded, strict=True):
            index = layer - own.first_layer
            own.store[index, :, own.lane, :, own.entry] = entry if own.writers is None else entry[own.writers]
            keys, values = own.store[index, :, : own.lanes, :, : own.width].unbind()
            # The query heads that share a key head are folded into the node axis, so no key is copied.
            cells = query if own.cells is None else query[own.cells]
            folded = cells.reshape(own.lanes, own.nodes, kv_heads, group, -1).transpose(1, 2).flatten(2, 3)
            mixed = attention.fused(folded, keys, values, mask, scale)
            parts.append(mixed.unflatten(2, (own.nodes, group)).transpose(1, 2).flatten(2, 3).flatten(0, 1))

        mixed = parts[0] if len(parts) == 1 else torch.cat(parts)
        if metadata.order is not None:
            mixed = mixed[metadata.order]
        if layer in self.written_out:
            self._attend_written_out(layer, query, scale, mixed)
        return mixed.flatten(1)

    def _attend_each(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """One sequence at a time. New keys and values that are not to be stored join its own for this layer alone."""
        metadata, parts = self.metadata[layer], []
        for number, slot in enumerate(metadata.group.slots):
            rows = self.packing.rows(number)
            first, last = metadata.group.entries[[rows.start, rows.stop - 1]].tolist()
            held = slot.store[layer - slot.pool.layers.start]  # [2, kv heads, capacity, size]
            if not self.stores:
                stored, held = held, held.new_empty(2, held.shape[1], last + 1, held.shape[3])
                held[:, :, :first] = stored[:, :, :first]
            keys, values = held[:, None, :, : last + 1]
            keys[0, :, first:], values[0, :, first:] = key[rows].transpose(0, 1), value[rows].transpose(0, 1)
            mask = None if metadata.visible[rows, : last + 1].all() else metadata.mask[rows, : last + 1]
            mixed = attention.fused(query[rows].transpose(0, 1)[None], keys, values, mask, scale)
            parts.append(mixed[0].transpose(0, 1))
        return torch.cat(parts).flatten(1)

    def _attend_written_out(self, layer: int, query: Tensor, scale: float, mixed: Tensor) -> None:
        """Work out again, into `mixed`, the sequences whose scores are edited, read or watched."""
        metadata = self.metadata[layer]
        for number, (item, slot) in enumerate(zip(self.items, metadata.group.slots, strict=True)):
            edits = attention.score_edits(item.edits, layer)
            if not edits and layer not in item.watches and not attention.readers(item.edits, layer):
                continue
            rows = self.packing.rows(number)
            width = int(metadata.group.entries[rows.stop - 1]) + 1
            keys, values = slot.store[layer - slot.pool.layers.start, :, :, :width]
            place = self._place(number, layer, metadata.mask[rows, :width] == 0)
            weights = attention.weights(query[rows], keys, scale, place, edits)
            attention.read(item.edits, weights, values, place, self.readings, rows.start)
            if edits:
                mixed[rows] = attention.mix(weights, values)
            if layer in item.watches:
                if layer not in self.attention:
                    self.attention[layer] = weights.new_zeros(*query.shape[:2], metadata.mask.shape[1])
                self.attention[layer][rows, :, :width] = weights.transpose(0, 1)
        self._repeat_last(mixed)

    def mlp_edit(self, layer: int) -> Callable[[Tensor], Tensor] | None:
        return partial(self._edit, "mlp", layer) if layer in self.mlp_edited else None

    def edit_hidden(self, layer: int, hidden: Tensor) -> Tensor:
        return self._edit("hidden", layer, hidden) if layer in self.edited else hidden

    def _edit(self, part: Literal["mlp", "hidden"], layer: int, states: Tensor) -> Tensor:
        for number, item in enumerate(self.items):
            rows = self.packing.rows(number)
            for edit in item.edits:
                if (change := getattr(edit, part)) and layer in edit.layers:
                    states[rows] = change(states[rows], self._place(number, layer))
        self._repeat_last(states)
        return states

    def _repeat_last(self, packed: Tensor) -> None:
        """Padding writes to the last token's place in the cache, so it must follow that token's edits."""
        if self.packing.static:
            real = int(self.packing.counts.sum())
            packed[real:] = packed[real - 1]
