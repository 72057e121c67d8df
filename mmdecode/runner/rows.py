"""Copying, cutting and joining the rows of transformers' caches."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from mmdecode.core.host import take
from mmdecode.core.past import Past

_APPENDING = (DynamicLayer, DynamicSlidingWindowLayer)  # never write into a tensor that they hold
# By name, since the first releases lack them. The second stands for a layer that uses another's keys.
_RECURRENT, _EMPTY = "LinearAttentionLayer", "DummyLayer"
_STATES = ("conv_states", "recurrent_states")


@dataclass(frozen=True, eq=False)
class Row:
    """One text of a batch, less its last `cut` tokens."""

    past: Past
    index: int = 0
    cut: int = 0

    @property
    def length(self) -> int:
        return self.past.lengths[self.index] - self.cut

    @property
    def nbytes(self) -> int:
        cache = self.past.cache
        parts = [vars(layer) for layer in getattr(cache, "layers", [] if cache is None else [cache])]
        return sum(tensor.nbytes for tensor in _tensors(parts)) // len(self.past.lengths)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _is_empty(layer: Any) -> bool:
    return type(layer).__name__ == _EMPTY or (type(layer) in _APPENDING and layer.keys is None)


def _filled_layers(past: Past) -> list[Any] | None:
    """`None` unless the cache is of a known kind."""
    if past.rigid or type(past.cache) is not DynamicCache:
        return None
    return [layer for layer in past.cache.layers if not _is_empty(layer)]


def _follows_text(layer: Any, past: Past) -> bool:
    """Cross-attention keeps an image's keys in such a layer too, and some models put tokens before the text."""
    return type(layer) in _APPENDING and layer.get_seq_length() == past.width


def can_crop(past: Past) -> bool:
    """A sliding window has forgotten its past, and a recurrent state cannot be taken apart."""
    layers = _filled_layers(past)
    return layers is not None and all(type(layer) is DynamicLayer and _follows_text(layer, past) for layer in layers)


def will_crop(past: Past) -> bool:
    """`can_crop` for one that is still empty."""
    return type(past.cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in past.cache.layers)


def can_join(past: Past) -> bool:
    layers = _filled_layers(past)
    return layers is not None and all(type(own).__name__ == _RECURRENT or _follows_text(own, past) for own in layers)


def snapshot(past: Past) -> Past:
    """A copy that can go on without changing the original."""
    if type(past.cache) is DynamicCache:
        cache = _bare_copy(past.cache)
        cache.layers = [copy.copy(own) if type(own) in _APPENDING else copy.deepcopy(own) for own in past.cache.layers]
    else:
        cache = copy.deepcopy(past.cache)
    return replace(past, cache=cache, columns=dict(past.columns), private=dict(past.private))


def _bare_copy(holder: Any) -> Any:
    """Of a cache or a layer, with dictionaries of its own."""
    copied = copy.copy(holder)
    vars(copied).update({name: dict(value) for name, value in vars(holder).items() if type(value) is dict})
    return copied


@dataclass(frozen=True)
class _Part:
    """Neighbours in a new batch that come from the same old one."""

    past: Past
    cut: int
    indices: list[int]

    def aligned(self, values: Tensor, rows_axis: int, tokens_axis: int, width: int) -> Tensor:
        """These rows' last `width` tokens. `tokens_axis` counts from the end."""
        values = take(values.transpose(0, rows_axis), self.indices).transpose(0, rows_axis)
        stop = values.shape[tokens_axis] - self.cut
        values = values.narrow(tokens_axis, max(0, stop - width), min(stop, width))
        return values if stop >= width else F.pad(values, (*(0, 0) * (-1 - tokens_axis), width - stop, 0))


def gather(rows: Sequence[Row]) -> Past:
    """A new batch of these rows. Several must allow `can_join`, and one that is cut `can_crop`."""
    first = rows[0].past
    if len(rows) == len(first.lengths) == 1 and not rows[0].cut:
        return snapshot(first)
    grouped = groupby(rows, lambda row: (row.past, row.cut))
    parts = [_Part(past, cut, [row.index for row in own]) for (past, cut), own in grouped]
    lengths = [row.length for row in rows]
    width = max(lengths)

    cache = _bare_copy(first.cache)
    cache.layers = [_gather_layer(parts, number, width) for number in range(len(first.cache.layers))]
    columns = {
        name: _joined([part.aligned(part.past.columns[name], -2, -1, width) for part in parts], -2)
        for name in first.columns
    }
    return Past(cache, lengths, columns, first.options, dict(first.private) if len(rows) == 1 else {})


def _joined(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors), axis)


def _gather_layer(parts: Sequence[_Part], number: int, width: int) -> Any:
    sources = [part.past.cache.layers[number] for part in parts]
    layer = _bare_copy(sources[0])
    if _is_empty(layer):
        return layer
    if type(layer).__name__ == _RECURRENT:
        for name in _STATES:
            setattr(layer, name, _gather_states(parts, [getattr(source, name) for source in sources]))
    else:
        held = min(width, layer.sliding_window - 1) if layer.is_sliding else width
        for name in ("keys", "values"):  # [rows, heads, tokens, size]
            own = [
                part.aligned(getattr(source, name), 0, -2, held) for part, source in zip(parts, sources, strict=True)
            ]
            setattr(layer, name, _joined(own, 0))
    for name, count in vars(sources[0]).items():
        if name.startswith("cumulative_length"):
            setattr(layer, name, torch.full_like(count, width) if isinstance(count, Tensor) else width)
    return layer


def _gather_states(parts: Sequence[_Part], states: Sequence[Any]) -> Any:
    """Each is `None`, a tensor [rows, ...], or a dictionary of those. The result is a copy: layers write into it."""
    if isinstance(states[0], dict):
        return {key: _gather_states(parts, [own[key] for own in states]) for key in states[0]}
    if states[0] is None:
        return None
    return torch.cat([take(own, part.indices) for part, own in zip(parts, states, strict=True)])
