"""The first pass: prompts of any length packed along one axis, with no padding.

This is also where visual tokens are dropped, and where prompts about one image share its keys and values.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.host import send, take
from mmdecode.core.model import Output, Rotary, Runtime
from mmdecode.core.prompt import EmbeddedPrompt, Layout, Prompt, digest

if TYPE_CHECKING:
    from mmdecode.core.method import Dropper
    from mmdecode.core.request import RequestState

_QUERY_BLOCK = 128  # queries whose attention weights exist at one time


@dataclass(eq=False)
class Filled:
    """What a prefill leaves behind for T tokens."""

    entries: list[Tensor] = field(default_factory=list)  # per layer, [keys and values, kv heads, T, head size]
    states: dict[int, Tensor] = field(default_factory=dict)  # [T, d] for the layers in `Method.prompt_taps`


class Segment:
    """One branch's prompt on its way through the decoder, and a dropper's handle on it.

    Indices refer to the tokens that are present now, which `layout` describes.
    """

    def __init__(self, row: RequestState, source: Prompt | EmbeddedPrompt) -> None:
        self.row = row
        self.source = source
        self.prompt = source if isinstance(source, Prompt) else None  # None for a branch built from embeddings
        self.depth = row.engine.runtime.depth
        self.computed: list[Layout] = []  # of each layer's input
        self.layouts: list[Layout] = []  # of each layer's cache entries
        self.budgeted = self.layouts  # whichever of the two the dropper's budget counts
        self.filled = Filled()
        self.entries, self.states = self.filled.entries, self.filled.states
        self.past: Filled | None = None  # stands in for the first `skip` tokens
        self.skip = 0
        self.steering: Iterator[int] = iter(())
        self.resume_at: int | None = None
        self.last: tuple[Tensor, float] | None = None  # the queries and scale of the layer that just ran

    @cached_property
    def prefix(self) -> EmbeddedPrompt:
        """Its `embeds` are the input of the next layer.

        A method that encodes the images in its own way assigns it before it is read, and saves the usual encoding.
        """
        return self.row.embed(self.source)

    @property
    def layout(self) -> Layout:
        return self.prefix.layout

    @property
    def visual_tokens_kept(self) -> float:
        return sum(len(layout.visual) for layout in self.budgeted) / len(self.budgeted)

    def start(self, droppers: Sequence[Dropper]) -> None:
        """Do all that comes before the decoder."""
        for dropper in droppers:
            self.steering = dropper.drop(self)
            self.resume_at = next(self.steering, None)
        self.prefix  # noqa: B018 (encodes the images, unless a method has)

    def keep(self, index: Tensor, renumber: bool = False) -> None:
        """Remove all but the tokens at `index` from the layers still to come."""
        self.prefix = self.prefix.select(index, renumber)

    def evict(self, layer: int, index: Tensor) -> None:
        """Remove all but the entries at `index` of `layouts[layer]` from the cache of a layer that has run."""
        self.entries[layer] = self.entries[layer][:, :, index]
        self.layouts[layer] = self.layouts[layer].select(index)

    def attention(self, queries: Tensor) -> Tensor:
        """[queries, T] head-averaged attention in the layer that just ran, or in the first if none has.

        Ask before `keep` or `evict`.
        """
        if not self.entries:
            return self.upcoming_attention(queries)
        assert self.last is not None
        layer = len(self.entries) - 1
        return self._weights(layer, queries, self.last[0], self.entries[layer][0], self.last[1])

    def upcoming_attention(self, queries: Tensor) -> Tensor:
        """The same for the layer about to run."""
        runtime, layer = self.row.engine.runtime, len(self.entries)
        embeds = self.prefix.embeds
        probe = _Probe(runtime.rotary(layer, embeds, send(self.layout.positions, embeds.device)))
        runtime.project(layer, embeds, probe)
        return self._weights(layer, queries, probe.query, probe.key.transpose(0, 1), probe.scale)

    def _weights(self, layer: int, queries: Tensor, query: Tensor, keys: Tensor, scale: float) -> Tensor:
        keys, window, weights = keys.float(), self.row.engine.runtime.window(layer), []
        for block in queries.split(_QUERY_BLOCK):
            rows = query[block].float().unflatten(1, (len(keys), -1))  # [queries, kv heads, group, size]
            logits = torch.einsum("qhgs,hts->hgqt", rows * scale, keys)
            hidden = send(~_visible(self.layout, block % len(self.layout), window), logits.device)
            weights.append(logits.masked_fill_(hidden, -torch.inf).softmax(-1).mean((0, 1)))
        return torch.cat(weights)


class _Probe:
    """A `ForwardContext` that only looks at a layer's queries and keys."""

    def __init__(self, table: Rotary | None) -> None:
        self.table = table

    def rotary(self, layer: int) -> Rotary | None:
        return self.table

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.query, self.key, self.scale = query, key, scale
        return query.flatten(1)


def _visible(layout: Layout, queries: Tensor, window: int | None) -> Tensor:
    """[queries, T]: causal, but two-way inside a block, and never past the window."""
    distance = queries[:, None] - torch.arange(len(layout))
    visible = (distance >= 0) | ((layout.blocks[queries, None] == layout.blocks) & (layout.blocks > 0))
    return visible if window is None else visible & (distance < window)


class Prefill:
    """A `ForwardContext` over new prompts. The products run on all of them at once, and attention on one at a time."""

    def __init__(
        self, runtime: Runtime, segments: Sequence[Segment], prompt_taps: Collection[int], memory: EncoderCache | None
    ) -> None:
        self.runtime = runtime
        self.prompt_taps = sorted(prompt_taps)
        self.memory = memory
        self.requested = segments
        self.shared: dict[bytes, Segment] = {}
        for segment in segments:
            # A dropper that acts inside the decoder may read the question, so its work is never shared.
            if memory is not None and segment.resume_at is None:
                self._share(segment, memory)
        self.segments = [*self.shared.values(), *segments]
        self._tables: dict[int | None, Rotary | None] = {}
        self._masks: dict[tuple[Segment, int | None], Tensor | None] = {}

    def _share(self, segment: Segment, memory: EncoderCache) -> None:
        """Split off everything up to the last visual token, to be computed once for all questions about it."""
        layout = segment.layout
        if not len(layout.visual) or (skip := int(layout.visual[-1]) + 1) == len(layout):
            return
        head = segment.prefix.select(slice(skip))
        key = digest(head.embeds, head.additions, head.layout.positions, head.layout.blocks, self.prompt_taps)
        past = memory.get(key) or self.shared.setdefault(key, Segment(segment.row, head)).filled
        segment.past, segment.skip = past, skip

    def run(self, taps: Collection[int]) -> Output:
        """The output at the last token of each requested segment."""
        runtime, states = self.runtime, {}
        hidden = self._pack()
        for layer in range(runtime.depth + 1):
            hidden = self._steer(layer, hidden)
            if layer == runtime.depth:
                hidden = runtime.norm(hidden)
            if layer in taps or layer == runtime.depth:
                states[layer] = take(hidden, self._ends[len(self.shared) :]).clone()
            if layer in self.prompt_taps:
                for segment, own in zip(self.segments, hidden.split(self._sizes), strict=True):
                    segment.states[layer] = torch.cat([segment.past.states[layer], own] if segment.past else [own])
            if layer < runtime.depth:
                hidden = self._add(layer, runtime.layer(layer, hidden, self))
        if self.memory is not None:
            for key, segment in self.shared.items():
                self.memory.put(key, segment.filled)
        return Output(runtime.head(states[runtime.depth]), states)

    def _pack(self) -> Tensor:
        self._sizes = [len(segment.prefix) - segment.skip for segment in self.segments]
        self._ends = (torch.tensor(self._sizes).cumsum(0) - 1).tolist()
        self._positions = torch.cat([segment.layout.positions[segment.skip :] for segment in self.segments])
        self._tables, self._masks = {}, {}
        self._like = torch.cat([segment.prefix.embeds[segment.skip :] for segment in self.segments])
        return self._like

    def _steer(self, layer: int, hidden: Tensor) -> Tensor:
        """Resume the droppers that wait for this layer. Segments with a `past` have none."""
        if all(segment.resume_at != layer for segment in self.segments):
            return hidden
        for segment, own in zip(self.segments, hidden.split(self._sizes), strict=True):
            whole = F.pad(own, (0, 0, segment.skip, 0)) if segment.skip else own
            segment.prefix = replace(segment.prefix, embeds=whole)
            while segment.resume_at == layer:
                segment.resume_at = next(segment.steering, None)
        return self._pack()

    def _add(self, layer: int, hidden: Tensor) -> Tensor:
        for segment, own in zip(self.segments, hidden.split(self._sizes), strict=True):
            additions = segment.prefix.additions
            if additions is not None and layer < additions.shape[1]:
                own.add_(additions[segment.skip :, layer].to(own))
        return hidden

    def rotary(self, layer: int) -> Rotary | None:
        window = self.runtime.window(layer)
        if window not in self._tables:
            self._tables[window] = self.runtime.rotary(layer, self._like, send(self._positions, self._like.device))
        return self._tables[window]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        mixed = []
        parts = (tensor.split(self._sizes) for tensor in (query, key, value))
        for segment, queries, keys, values in zip(self.segments, *parts, strict=True):
            entry = torch.stack([keys.transpose(0, 1), values.transpose(0, 1)])
            if segment.past:
                entry = torch.cat([segment.past.entries[layer], entry], 2)
            segment.entries.append(entry)
            segment.computed.append(segment.layout)
            segment.layouts.append(segment.layout)
            segment.last = (queries, scale) if segment.resume_at == layer + 1 else None
            mask = self._mask(segment, self.runtime.window(layer))
            output = F.scaled_dot_product_attention(
                queries.transpose(0, 1)[None],
                entry[:1],
                entry[1:],
                None if mask is None else send(mask, entry.device),
                is_causal=mask is None,
                scale=scale,
                enable_gqa=True,
            )
            mixed.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(mixed)

    def _mask(self, segment: Segment, window: int | None) -> Tensor | None:
        """`None` where plain causal attention will do, which allows the fastest kernels."""
        if (segment, window) not in self._masks:
            layout = segment.layout
            causal = not segment.skip and not layout.blocks.any() and (window is None or len(layout) <= window)
            queries = torch.arange(segment.skip, len(layout))
            self._masks[segment, window] = None if causal else _visible(layout, queries, window)
        return self._masks[segment, window]
