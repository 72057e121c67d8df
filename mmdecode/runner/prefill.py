"""A prefill pass: prompts, or chunks of them, packed along one axis with no padding.

The products run on all of them at once, and attention on one at a time. This is also where tokens are dropped.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmdecode.core.host import send, take
from mmdecode.core.model import Output, Readings, Rotary, Runtime
from mmdecode.core.prompt import Layout
from mmdecode.core.prompt_state import PromptState
from mmdecode.runner import attention
from mmdecode.runner.conditions import Conditions
from mmdecode.runner.interface import Edit, Place, PrefillItem
from mmdecode.runner.kernels import flash
from mmdecode.runner.kv_cache import KVCache
from mmdecode.runner.masks import Places, block_around, visibility
from mmdecode.runner.rotary import rotary_table

_MASK_CELLS = 2**21  # of one dense mask, which keeps a long prompt's memory linear
_FEWEST_QUERIES = 64  # per mask
_KEY_STEP = 16  # a band starts at a whole vector of keys, so that each is summed in the same lane in any band


class _Band(NamedTuple):
    """Some of a chunk's queries, the keys that any of them sees, and their mask; `None` for plain causal."""

    queries: slice
    keys: slice
    mask: Tensor | None


def _visible(layout: Layout, queries: Places, keys: Places, window: int | None, device: torch.device) -> Tensor:
    return send(visibility(queries, keys, window, layout.blocks.numpy()), device)


class _Chunk:
    """One item's share of the pass."""

    def __init__(self, item: PrefillItem, cache: KVCache) -> None:
        self.item = item
        self.prompt = item.prompt
        self.sequence = cache.sequences[item.seq]
        self.start = self.sequence.length
        self.coming = len(item.prompt.prefix) - item.stop  # tokens left for later passes
        self.entering = item.stop - self.start  # tokens, before any is dropped
        self.prompt_tokens = len(item.prompt.prefix)
        # Layers share their masks, so that each is made and sent to a device once.
        self._bands: dict[tuple[int | None, torch.device], list[_Band]] = {}
        self._masks: dict[tuple[range, int | None, torch.device], Tensor] = {}

    @property
    def tokens(self) -> slice:
        """Its part of the prompt, as the dropper has left it."""
        return slice(self.start, len(self.prompt.prefix) - self.coming)

    def first_edited(self, edit: Edit) -> int:
        """The first of the prompt's tokens that an edit applies to in this pass."""
        return self.start if edit.whole_prompt else len(self.prompt.prefix) - 1

    def place(self, layer: int, tokens: range, visible: Tensor | None = None) -> Place:
        positions = torch.arange(tokens.start, tokens.stop) - (len(self.prompt.prefix) - 1)
        return Place(layer, positions, self.prompt.layout, visible)

    def forget_masks(self) -> None:
        self._bands.clear()
        self._masks.clear()

    def visible(self, tokens: range, window: int | None, device: torch.device) -> Tensor:
        """[tokens, all keys so far]."""
        if (tokens, window, device) not in self._masks:
            mask = _visible(self.prompt.layout, np.array(tokens), np.arange(self.tokens.stop), window, device)
            self._masks[tokens, window, device] = mask
        return self._masks[tokens, window, device]

    def bands(self, window: int | None, device: torch.device) -> list[_Band]:
        if (window, device) not in self._bands:
            self._bands[window, device] = self._make_bands(window, device)
        return self._bands[window, device]

    def _make_bands(self, window: int | None, device: torch.device) -> list[_Band]:
        layout, stop = self.prompt.layout, self.tokens.stop
        if not self.start and not layout.blocks[:stop].any() and (window is None or stop <= window):
            return [_Band(slice(None), slice(None), None)]
        bands = []
        height = max(_FEWEST_QUERIES, _MASK_CELLS // stop)
        for top in range(self.start, stop, height):
            bottom = min(top + height, stop)
            first_key = 0 if window is None else max(0, top - window + 1) // _KEY_STEP * _KEY_STEP
            _, last_key = block_around(layout.blocks.numpy(), bottom)
            mask = _visible(layout, np.arange(top, bottom), np.arange(first_key, last_key), window, device)
            bands.append(_Band(slice(top - self.start, bottom - self.start), slice(first_key, last_key), mask))
        return bands


class PrefillContext:
    """A `ForwardContext` over new prompt tokens."""

    def __init__(self, runtime: Runtime, cache: KVCache, items: Sequence[PrefillItem], rounds: bool = False) -> None:
        self.runtime = runtime
        self.rounds = rounds  # see `Runtime.rounds_prompts`
        self.cache = cache
        self.chunks = [_Chunk(item, cache) for item in items]
        self._tables: dict[int | None, Rotary | None] = {}  # by window
        self._readings: Readings = {}

    def run(self, taps: Collection[int]) -> Output:
        """The output at each item's last token."""
        runtime, depth = self.runtime, self.runtime.depth
        states = {}
        self._begin()
        hidden = self._pack([chunk.prompt.prefix.embeds[chunk.tokens] for chunk in self.chunks])
        for layer in range(depth):
            hidden = self._steer(layer, hidden)
            self._tap_prompts(layer, hidden)
            if layer in taps:
                states[layer] = self._last_tokens(hidden)
            hidden = self._edit("hidden", layer, self._layer(layer, hidden))
            self._add_features(layer, hidden)
        hidden = runtime.norm(self._steer(depth, hidden))
        self._tap_prompts(depth, hidden)
        states[depth] = self._last_tokens(hidden)
        self._commit()
        return Output(runtime.head(states[depth]), states, readings=self._readings)

    def _layer(self, layer: int, hidden: Tensor) -> Tensor:
        if any(edit.mlp and layer in edit.layers for chunk in self.chunks for edit in chunk.item.edits):
            return self.runtime.edited_layer(layer, hidden, self, partial(self._edit, "mlp", layer))
        return self.runtime.layer(layer, hidden, self)

    def _begin(self) -> None:
        for chunk in self.chunks:
            self.cache.reserve(chunk.sequence, chunk.prompt_tokens)
            for per_layer in (chunk.prompt.entries, chunk.prompt.computed, chunk.prompt.layouts):
                per_layer.clear()

    def _pack(self, parts: Sequence[Tensor]) -> Tensor:
        self._sizes = [len(part) for part in parts]
        self._positions = torch.cat([chunk.prompt.layout.positions[chunk.tokens] for chunk in self.chunks])
        self._horizons = np.repeat([chunk.prompt.layout.next_position for chunk in self.chunks], self._sizes)
        self._tables = {}
        packed = torch.cat(list(parts))
        self._like = packed[:1].clone()
        return packed

    def _steer(self, layer: int, hidden: Tensor) -> Tensor:
        """Resume the droppers that wait for this layer."""
        if all(chunk.prompt.resume_at != layer for chunk in self.chunks):
            return hidden
        parts = list(hidden.split(self._sizes))
        for number, chunk in enumerate(self.chunks):
            if chunk.prompt.resume_at == layer:
                chunk.prompt.prefix = replace(chunk.prompt.prefix, embeds=parts[number])
                chunk.prompt.resume(layer)
                parts[number] = chunk.prompt.prefix.embeds
                chunk.forget_masks()
        return self._pack(parts)

    def _last_tokens(self, hidden: Tensor) -> Tensor:
        return take(hidden, [end - 1 for end in accumulate(self._sizes)]).clone()

    def _tap_prompts(self, layer: int, hidden: Tensor) -> None:
        for chunk, own in zip(self.chunks, hidden.split(self._sizes), strict=True):
            if layer in chunk.item.prompt_taps:
                earlier = [chunk.sequence.states[layer]] if chunk.start else []
                chunk.prompt.states[layer] = torch.cat([*earlier, own])

    def _edit(self, part: Literal["mlp", "hidden"], layer: int, states: Tensor) -> Tensor:
        for chunk, own in zip(self.chunks, states.split(self._sizes), strict=True):
            for edit in chunk.item.edits:
                tokens = range(chunk.first_edited(edit), chunk.tokens.stop)
                if tokens and (change := getattr(edit, part)) and layer in edit.layers:
                    own[-len(tokens) :] = change(own[-len(tokens) :], chunk.place(layer, tokens))
        return states

    def _add_features(self, layer: int, hidden: Tensor) -> None:
        for chunk, own in zip(self.chunks, hidden.split(self._sizes), strict=True):
            additions = chunk.prompt.prefix.additions
            if additions is not None and layer < additions.shape[1]:
                own.add_(additions[chunk.tokens, layer].to(own))

    def _commit(self) -> None:
        for chunk in self.chunks:
            sequence = chunk.sequence
            sequence.length += chunk.entering
            sequence.prompt_tokens = chunk.prompt_tokens
            sequence.room = chunk.item.room
            sequence.condition = chunk.prompt.prefix.condition
            sequence.layouts = list(chunk.prompt.layouts)
            sequence.states = dict(chunk.prompt.states)
            if not chunk.start:
                self.cache.store(sequence, chunk.prompt.entries, chunk.coming)

    # What the layers call.

    @cached_property
    def conditions(self) -> Conditions:
        return Conditions([chunk.prompt.prefix.condition for chunk in self.chunks], self._sizes)

    def rotary(self, layer: int) -> Rotary | None:
        window = self.runtime.window(layer)
        if window not in self._tables:
            positions = send(self._positions, self._like.device)
            self._tables[window] = rotary_table(self.runtime, layer, self._like, positions, self._horizons)
        return self._tables[window]

    def fusable(self, layer: int) -> None:
        return None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        mixed = []
        parts = (tensor.split(self._sizes) for tensor in (query, key, value))
        for chunk, queries, keys, values in zip(self.chunks, *parts, strict=True):
            entry = self._record(chunk, layer, torch.stack([keys.transpose(0, 1), values.transpose(0, 1)]))
            chunk.prompt.last_queries = (queries, scale) if chunk.prompt.resume_at == layer + 1 else None
            own = self._attend_fused(chunk, layer, queries, entry, scale)
            self._attend_edited(chunk, layer, queries, entry, scale, own)
            if not chunk.coming and attention.readers(chunk.item.edits, layer):
                self._read_last(chunk, layer, queries, entry, scale)
            mixed.append(own.flatten(1))
        return torch.cat(mixed)

    def _record(self, chunk: _Chunk, layer: int, entry: Tensor) -> Tensor:
        """All the keys and values so far. A first chunk's wait outside the cache, where a dropper can evict them."""
        if chunk.start:
            entry = self.cache.append(chunk.sequence, layer, entry)
        chunk.prompt.entries.append(entry)
        chunk.prompt.computed.append(chunk.prompt.layout)
        chunk.prompt.layouts.append(chunk.prompt.layout)
        return entry

    def _attend_fused(self, chunk: _Chunk, layer: int, queries: Tensor, entry: Tensor, scale: float) -> Tensor:
        """[n, heads, size]."""
        parts = []
        for band in chunk.bands(self.runtime.window(layer), entry.device):
            keys, values = entry[:, None, :, band.keys]
            query = queries[band.queries].transpose(0, 1)[None]
            if self.rounds:
                output = flash.attention(query, keys, values, scale, visible=band.mask, causal=band.mask is None)
            else:
                output = attention.fused(query, keys, values, band.mask, scale, causal=band.mask is None)
            parts.append(output[0].transpose(0, 1))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _attend_edited(
        self, chunk: _Chunk, layer: int, queries: Tensor, entry: Tensor, scale: float, mixed: Tensor
    ) -> None:
        """Work out again, into `mixed`, the tokens whose scores are edited."""
        edits = attention.score_edits(chunk.item.edits, layer)
        if not edits:
            return
        stop, last = chunk.tokens.stop, len(chunk.prompt.prefix) - 1
        earlier = range(min(map(chunk.first_edited, edits)), min(stop, last))
        blocks = [earlier[at : at + attention.QUERY_BLOCK] for at in range(0, len(earlier), attention.QUERY_BLOCK)]
        if stop > last:  # the prompt's last token is a block by itself, since it may have more edits than the others
            blocks.append(range(last, stop))
        for tokens in blocks:
            rows = slice(tokens.start - chunk.start, tokens.stop - chunk.start)
            visible = chunk.visible(tokens, self.runtime.window(layer), entry.device)
            due = [edit for edit in edits if chunk.first_edited(edit) <= tokens.start]
            weights = attention.weights(queries[rows], entry[0], scale, chunk.place(layer, tokens, visible), due)
            mixed[rows] = attention.mix(weights, entry[1])

    def _read_last(self, chunk: _Chunk, layer: int, queries: Tensor, entry: Tensor, scale: float) -> None:
        """Show the readers the attention of the prompt's last token."""
        edits, last = chunk.item.edits, range(chunk.tokens.stop)[-1:]
        place = chunk.place(layer, last, chunk.visible(last, self.runtime.window(layer), entry.device))
        weights = attention.weights(queries[-1:], entry[0], scale, place, attention.score_edits(edits, layer))
        attention.read(edits, weights, entry[1], place, self._readings, self.chunks.index(chunk))


class _Projection:
    """A `ForwardContext` that only looks at a layer's queries and keys."""

    def __init__(self, table: Rotary | None) -> None:
        self.table = table

    def rotary(self, layer: int) -> Rotary | None:
        return self.table

    def fusable(self, layer: int) -> None:
        return None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.query = query
        self.keys = key.transpose(0, 1)
        self.scale = scale
        return query.flatten(1)


def read_attention(runtime: Runtime, prompt: PromptState, queries: Tensor, upcoming: bool) -> Tensor:
    """[queries, T] head-averaged attention, in the layer about to run or in the one that just ran."""
    layout, layer = prompt.layout, len(prompt.entries)
    if upcoming:
        embeds = prompt.prefix.embeds
        projection = _Projection(runtime.rotary(layer, embeds, send(layout.positions, embeds.device)))
        runtime.project(layer, embeds, projection)
        query, keys, scale = projection.query, projection.keys, projection.scale
    else:
        assert prompt.last_queries is not None
        layer -= 1
        query, scale = prompt.last_queries
        keys = prompt.entries[layer][0]
    keys, means = keys.float(), []
    for block in (queries % len(layout)).split(attention.QUERY_BLOCK):
        visible = _visible(layout, block.cpu().numpy(), np.arange(len(layout)), runtime.window(layer), keys.device)
        place = Place(layer, block - (len(layout) - 1), layout, visible)
        means.append(attention.weights(query[block], keys, scale, place).mean(0))
    return torch.cat(means)
