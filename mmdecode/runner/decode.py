"""One decoding pass: the new tree nodes of every lane, packed along one axis."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from mmdecode.core.host import send
from mmdecode.core.model import Adapter, Rotary, Runtime
from mmdecode.runner.kv_cache import Cache, Stage, aligned, bucket


@dataclass(eq=False)
class AttentionMetadata:
    """How the T new tokens meet one stage of the cache, under one attention window."""

    store: Tensor
    first_layer: int
    lane: Tensor  # [T]
    slot: Tensor  # [T]
    mask: Tensor  # [T, width], additive
    rotary: Rotary | None
    folded: Tensor | None = None  # the mask as `Step.attend` needs it, made by the first layer that does
    native: Any = None  # likewise, for a runtime that attends by itself


class Step:
    """A `ForwardContext` over the cache. Nothing is read back from the device."""

    def __init__(self, cache: Cache, adapter: Adapter, runtime: Runtime, watches: Collection[int] = ()) -> None:
        trees = [lane.row.tree for lane in cache.lanes]
        counts = [len(tree) - tree.cached for tree in trees]
        self.nodes = bucket(max(counts)) if cache.static else max(counts)
        cache.reserve(self.nodes if cache.static else 0)
        # With static shapes, every lane that the cache has room for is padded to the same number of nodes.
        spans = [self.nodes] * cache.stages[0].store.shape[2] if cache.static else counts
        starts = np.cumsum([0, *spans])
        self.lanes = len(spans)
        self.offsets = {lane: int(starts[lane.index]) - lane.row.tree.cached for lane in cache.lanes}
        self.watches = tuple(watches)
        self.attention: dict[int, Tensor] = {}

        lane = np.repeat(np.arange(self.lanes), spans)
        rank = np.arange(starts[-1]) - starts[lane]
        # Trees of unequal size are padded to a rectangle for attention alone.
        self.padding: tuple[Tensor, Tensor] | None = None
        if min(spans) < self.nodes:
            padded = np.minimum(starts[:-1, None] + np.arange(self.nodes), starts[1:, None] - 1)
            self.padding = (send(padded.ravel(), adapter.device), send(lane * self.nodes + rank, adapter.device))

        tokens, depths = np.zeros((2, starts[-1]), np.int64)
        for tree, start, count in zip(trees, starts, counts, strict=False):
            tokens[start : start + count] = tree.tokens[tree.cached :]
            depths[start : start + count] = tree.depths[tree.cached :]

        self.views: list[AttentionMetadata] = []
        for stage in cache.stages:
            first, device = stage.layers.start, stage.store.device
            origins, ends = np.zeros((2, self.lanes), np.int64)
            for item in cache.lanes:
                origins[item.index] = item.positions[first] + item.row.trunk
                ends[item.index] = item.lengths[first] + item.row.trunk + item.row.tree.cached
            slots = ends[lane] + rank
            table = send(np.stack([tokens, origins[lane] + depths, lane, slots]), device)
            if first == 0:
                self.hidden = adapter.embed(table[0].to(adapter.device), table[1].to(adapter.device))
            width = stage.capacity if cache.static else aligned(int(slots.max()) + 1)
            views: dict[int | None, AttentionMetadata] = {}
            for layer in stage.layers:
                window = runtime.window(layer)
                if window not in views:
                    hides = send(~_visible(cache, stage, starts, width, window), device)
                    mask = stage.store.new_zeros(hides.shape).masked_fill_(hides, torch.finfo(stage.store.dtype).min)
                    rotary = runtime.rotary(layer, self.hidden, table[1, :, None])
                    views[window] = AttentionMetadata(stage.store, first, table[2], table[3], mask, rotary)
                self.views.append(views[window])

    def rotary(self, layer: int) -> Rotary | None:
        return self.views[layer].rotary

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        view = self.views[layer]
        index, width = layer - view.first_layer, view.mask.shape[1]
        view.store[index, :, view.lane, :, view.slot] = torch.stack([key, value], 1)
        keys, values = view.store[index, :, : self.lanes, :, :width].unbind()

        # The query heads that share a key head are folded into the node axis, so no key is copied.
        kv_heads, group = key.shape[1], query.shape[1] // key.shape[1]
        if view.folded is None:
            view.folded = self._pad(view.mask).repeat_interleave(group, 1)[:, None]
        query = self._pad(query).unflatten(2, (kv_heads, group)).transpose(1, 2).flatten(2, 3)
        if layer in self.watches:
            weights = (query @ keys.transpose(2, 3) * scale + view.folded).softmax(-1, dtype=torch.float32)
            self.attention[layer] = self._unfold(weights)
            mixed = weights.to(values.dtype) @ values
        else:
            mixed = F.scaled_dot_product_attention(query, keys, values, view.folded, scale=scale)
        return self._unfold(mixed).flatten(1)

    def _pad(self, packed: Tensor) -> Tensor:
        """[T, ...] to [lanes, nodes, ...]."""
        if self.padding is not None:
            packed = packed[self.padding[0].to(packed.device)]
        return packed.unflatten(0, (self.lanes, self.nodes))

    def _unfold(self, folded: Tensor) -> Tensor:
        """[lanes, kv heads, nodes * group, c] to [T, heads, c]."""
        packed = folded.unflatten(2, (self.nodes, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        return packed if self.padding is None else packed[self.padding[1].to(packed.device)]


def _visible(
    cache: Cache, stage: Stage, starts: NDArray[np.int64], width: int, window: int | None
) -> NDArray[np.bool_]:
    """[T, width]: a node sees its lane's prompt and trunk, its ancestors and itself."""
    visible = np.zeros((starts[-1], width), np.bool_)
    visible[:, 0] = True  # padding must see something, or its softmax is undefined
    for lane in cache.lanes:
        tree, settled = lane.row.tree, lane.lengths[stage.layers.start] + lane.row.trunk
        if tree.cached == len(tree):
            continue
        seen = visible[starts[lane.index] :][: len(tree) - tree.cached, : settled + len(tree)]
        seen[:, :settled] = True
        seen[:, settled:] = tree.visibility()
        if window is not None and settled + len(tree) > window:
            order = np.concatenate([np.arange(settled), settled + np.array(tree.depths)])
            seen &= order[settled + tree.cached :, None] - order < window
    return visible
