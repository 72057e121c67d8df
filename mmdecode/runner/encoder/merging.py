"""Merging similar patches between an encoder's layers, after ToMe (Bolya et al., ICLR 2023, arXiv 2210.09461).

Alternate patches are matched with their nearest among the others, and the pairs whose merging loses least become
their mean. Attention counts a merged patch as many times as it has members. Wherever a layer's output is read, each
patch is given back as it was when it joined its group, plus all that the group has gained since.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode import compat
from mmdecode.runner.encoder.importance import Importance
from mmdecode.runner.kernels.operators import padding_of
from mmdecode.runner.reroute import attentions_of, reroute

_CUTS = (1 / 6, 2 / 6, 3 / 6, 4 / 6)  # where in the encoder's depth patches are merged
_AMPLE = 0.5  # below this keep the cuts come sooner, or the layers before them would leave too little for the rest
_PADDING = 1e-20  # the size of a patch that attention must not see
_MATCHED_AT_ONCE = 2048  # patches, which keeps the memory of a huge image linear
_PER_PATCH = ("position_embeddings", "rotary_pos_emb")  # arguments of a layer, each [..., patches, size]


def shares(keep: float, depth: int) -> list[float]:
    """Each layer's share of the patches. Every cut keeps the same fraction, and the mean is `keep`."""
    cuts = [int(place * depth * min(1, keep / _AMPLE)) for place in _CUTS]
    passed = [sum(cut <= layer for cut in cuts) for layer in range(depth)]
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(middle**count for count in passed) < keep * depth else (low, middle)
    return [high**count for count in passed]


def _rows(values: Tensor, index: Tensor) -> Tensor:
    """[crops, m, ...] from `values` [crops, n, ...] and `index` [crops, m]."""
    return values.flatten(0, 1).index_select(0, _flat(index, values.shape[1])).unflatten(0, index.shape)


def _flat(index: Tensor, length: int) -> Tensor:
    return (index + length * torch.arange(len(index), device=index.device)[:, None]).flatten()


def _sums(values: Tensor, group: Tensor, count: int) -> Tensor:
    """[crops, count, ...] from `values` [crops, n, ...] and each one's `group` [crops, n]."""
    totals = values.new_zeros(len(values) * count, *values.shape[2:])
    index, rows = _flat(group, count), values.flatten(0, 1)
    # Each device has its own way to add in a fixed order.
    totals = totals.index_put_((index,), rows, accumulate=True) if values.is_cuda else totals.index_add_(0, index, rows)
    return totals.unflatten(0, (len(values), count))


def _nearest(states: Tensor, sizes: Tensor, importances: Tensor, has_cls: bool) -> tuple[Tensor, Tensor]:
    """For each odd patch, the least error that merging with an even one adds, and which that is.

    The error is each member's squared distance from the mean, times its importance.
    """
    states = states.float()
    squares, mobilities = torch.linalg.vector_norm(states, dim=2).square(), sizes.reciprocal()
    costs = importances * mobilities
    targets = states[:, ::2].transpose(1, 2)
    # Padding and the class token take in no other patch.
    barred = torch.zeros_like(squares[:, ::2]).masked_fill_(sizes[:, ::2] < 1, torch.inf)
    if has_cls:
        barred[:, 0] = torch.inf
    found = []
    for start in range(1, states.shape[1], 2 * _MATCHED_AT_ONCE):
        own = slice(start, start + 2 * _MATCHED_AT_ONCE, 2)
        distances = torch.baddbmm((squares[:, ::2] + barred)[:, None], states[:, own], targets, alpha=-2)
        both = mobilities[:, own, None] + mobilities[:, None, ::2]
        factors = (costs[:, own, None] + costs[:, None, ::2]).div_(both).div_(both)
        errors = distances.add_(squares[:, own, None]).mul_(factors)
        found.append(errors.min(2))
    errors, places = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
    return errors, 2 * places


@dataclass(frozen=True, eq=False)
class _Round:
    """One merging of n patches into m."""

    group: Tensor  # [crops, n]: what each patch became
    leaders: Tensor  # [crops, m]: the patch whose place each group takes, in rising order
    weights: Tensor  # [crops, n]: each patch's share of its group
    sizes: Tensor  # [crops, m]
    before: Tensor  # [crops, n, width]
    after: Tensor  # [crops, m, width]

    @classmethod
    def of(cls, states: Tensor, sizes: Tensor, importances: Tensor, count: int, has_cls: bool) -> _Round:
        """`count` is at least half of the patches."""
        errors, targets = _nearest(states, sizes, importances, has_cls)
        merged = errors.argsort(dim=1, stable=True)[:, : states.shape[1] - count]
        own = torch.arange(states.shape[1], device=states.device).expand_as(sizes)
        leader = own.scatter(1, 2 * merged + 1, targets.gather(1, merged))
        leads = leader == own
        group = (leads.cumsum(1) - 1).gather(1, leader)
        leaders = (~leads).byte().argsort(dim=1, stable=True)[:, :count]
        totals = _sums(sizes, group, count)
        return cls(group, leaders, sizes / totals.gather(1, group), totals, states, states).applied(states)

    def applied(self, states: Tensor) -> _Round:
        """The same groups, of these states."""
        means = _sums(states * self.weights[:, :, None], self.group, self.sizes.shape[1])
        return replace(self, before=states, after=means.to(states.dtype))

    def undone(self, states: Tensor) -> Tensor:
        return _rows(states - self.after, self.group).add_(self.before)


class Merger:
    """Runs an encoder's layers on merged patches, for one pass at a time. `depth` counts those that matter."""

    def __init__(self, keep: float, depth: int, has_cls: bool, importance: Importance | None = None) -> None:
        self.shares = shares(keep, depth)
        self.has_cls = has_cls
        self.importance = importance
        self._rounds: list[_Round] = []
        self._first_sizes = torch.empty(0)  # [crops, patches]
        self._is_padded = False
        self._gave_full_grid = True
        self._attended = 0  # keys of the running layer

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        """The twins refer to themselves, so only the garbage collector would free the states that this holds."""
        self._rounds = []

    def layer(self, block: nn.Module, index: int, restores: bool) -> nn.Module:
        """A twin of an encoder's layer. Unless it `restores` the full grid, it hands the groups on to the next."""
        twin = compat.twin(reroute(block, attentions_of(block), self.attend))
        # As a partial of the twin, it follows that to any further twin.
        vars(twin)["forward"] = partial(self._forward, twin, block, index, restores)
        return twin

    def _forward(self, twin: Any, block: nn.Module, index: int, restores: bool, /, *given: Any, **options: Any) -> Any:
        hidden, *arguments = given or [options.pop("hidden_states")]
        states = hidden if hidden.ndim == 3 else hidden[None]
        if self._gave_full_grid or not index:
            states = self._entered(states, index, arguments[0] if arguments else options.get("attention_mask"))
        states = self._merged(states, index)
        self._attended = 0
        forward = compat.rebound(block.forward, block, twin)
        output = forward(states if hidden.ndim == 3 else states[0], *arguments, **self._selected(options))
        self._gave_full_grid = restores
        if not restores:
            return output
        states = compat.layer_states(output)
        full = self.restored(states) if hidden.ndim == 3 else self.restored(states[None])[0]
        return (full, *output[1:]) if isinstance(output, tuple) else full

    def _entered(self, states: Tensor, index: int, mask: Any) -> Tensor:
        """The full grid as the groups so far. Another grid, such as one that a dropper has cut, starts afresh."""
        if not index or states.shape[:2] != self._first_sizes.shape:
            self._rounds, self._first_sizes = [], states.new_ones(states.shape[:2], dtype=torch.float32)
            padding = padding_of(mask)
            self._is_padded = padding is not None
            if padding is not None:
                self._first_sizes.masked_fill_(padding, _PADDING)
        for number, own in enumerate(self._rounds):
            self._rounds[number] = own.applied(states)
            states = self._rounds[number].after
        return states

    @property
    def _sizes(self) -> Tensor:
        return self._rounds[-1].sizes if self._rounds else self._first_sizes

    def _merged(self, states: Tensor, index: int) -> Tensor:
        share = self.shares[min(index, len(self.shares) - 1)]
        count = max(round(share * self._first_sizes.shape[1]), 1 + self.has_cls)
        while (now := states.shape[1]) > count:
            importances = self.importance(index, states) if self.importance else torch.ones_like(self._sizes)
            left = max(count, (now + 1) // 2)
            self._rounds.append(_Round.of(states, self._sizes, importances, left, self.has_cls))
            states = self._rounds[-1].after
        return states

    def _selected(self, options: dict[str, Any]) -> dict[str, Any]:
        """A layer's arguments for the groups. Encoders that have these take one row of patches."""
        for leaders in (own.leaders[0] for own in self._rounds):
            for name in _PER_PATCH:
                if isinstance(value := options.get(name), Tensor):
                    options[name] = value.index_select(-2, leaders)
                elif value is not None:
                    options[name] = tuple(part.index_select(-2, leaders) for part in value)
            if (borders := options.get("cu_seqlens")) is not None:
                places = torch.searchsorted(leaders, borders.to(leaders))
                options["cu_seqlens"] = places.unique_consecutive().to(borders)
        return options

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """An encoder that attends in windows calls this for one after the other."""
        window = slice(self._attended, self._attended + key.shape[2])
        self._attended = window.stop
        bias = None
        if self._rounds or self._is_padded:
            bias = self._sizes[:, None, None, window].log().to(query)
        return F.scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=scale).transpose(1, 2)

    def restored(self, states: Tensor) -> Tensor:
        for own in reversed(self._rounds):
            states = own.undone(states)
        return states

    def spread(self, values: Tensor) -> Tensor:
        """[crops, heads, groups, size] for the full grid, each patch with its group's."""
        values = values.transpose(1, 2)
        for own in reversed(self._rounds):
            values = _rows(values, own.group)
        return values.transpose(1, 2)
