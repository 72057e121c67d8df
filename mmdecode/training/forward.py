"""A drafter's forward pass over whole answers, with gradients. It runs the same layers that decoding does."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmdecode.core.model import Rotary
from mmdecode.runner import attention
from mmdecode.speculative.bound import DraftRuntime
from mmdecode.speculative.network import Slots


class _Context:
    """A `ForwardContext` over several texts, of which only the last slots are asked about in the last layer."""

    def __init__(self, runtime: DraftRuntime, table: Rotary, lengths: Sequence[int]) -> None:
        self.runtime, self.table, self.lengths = runtime, table, list(lengths)
        self.entries: list[tuple[Tensor, Tensor]] = []  # per text, its keys and values in the latest layer

    def rotary(self, layer: int) -> Rotary:
        return self.table

    def fusable(self, layer: int) -> None:
        return None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.entries = list(zip(key.split(self.lengths), value.split(self.lengths), strict=True))
        parts = zip(query.split(self.lengths), self.entries, strict=True)
        return torch.cat([_attend(own, *entry, self._band(layer, own), scale) for own, entry in parts])

    def _band(self, layer: int, like: Tensor) -> Tensor | None:
        window = self.runtime.window(layer)
        return None if window is None else like.new_ones(len(like), len(like), dtype=torch.bool).tril().triu(1 - window)


class _GuessContext(_Context):
    """Each slot is a guess. It sees the true slots before its own place, and itself."""

    def __init__(self, first: _Context, table: Rotary, lengths: Sequence[int]) -> None:
        super().__init__(first.runtime, table, lengths)
        self.true_entries = first.entries

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        mixed = []
        parts = (own.split(self.lengths) for own in (query, key, value))
        for queries, keys, values, (true_keys, true_values) in zip(*parts, self.true_entries, strict=True):
            count, known = len(queries), len(true_keys)
            before = queries.new_ones(count, known, dtype=torch.bool).tril(known - count - 1)
            visible = torch.cat([before, torch.eye(count, dtype=torch.bool, device=before.device)], 1)
            mixed.append(
                _attend(queries, torch.cat([true_keys, keys]), torch.cat([true_values, values]), visible, scale)
            )
        return torch.cat(mixed)


def _attend(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    """Causal, unless `visible` says otherwise."""
    by_head = [own.to(values.dtype).transpose(0, 1)[None] for own in (query, keys, values)]
    mixed = attention.fused(by_head[0], by_head[1], by_head[2], visible, scale, causal=visible is None)
    return mixed[0].transpose(0, 1).flatten(1)


class AnswerPass:
    """`outputs` are those of each text's last `counts` slots, packed."""

    def __init__(self, runtime: DraftRuntime, texts: Sequence[Slots], counts: Sequence[int]) -> None:
        self.runtime, self.counts = runtime, list(counts)
        hidden = torch.cat([text.inputs for text in texts])
        lengths = [len(text.inputs) for text in texts]
        places = torch.arange(len(hidden), device=hidden.device).split(lengths)
        self._wanted = torch.cat([own[len(own) - count :] for own, count in zip(places, counts, strict=True)])
        self._table = runtime.rotary(0, hidden, torch.cat([text.positions for text in texts]))
        self._context = _Context(runtime, self._table, lengths)
        for index in range(runtime.depth):
            hidden = runtime.layer(index, hidden, self._context, self._wanted if index == runtime.depth - 1 else None)
        self.outputs = runtime.norm(hidden) if runtime.depth else hidden[self._wanted]

    def as_guesses(self, inputs: Tensor) -> Tensor:
        """The same outputs in a tree's second level, where the slots are `inputs`. For a drafter with one layer."""
        table = (self._table[0][self._wanted], self._table[1][self._wanted])
        return self.runtime.norm(self.runtime.layer(0, inputs, _GuessContext(self._context, table, self.counts)))
