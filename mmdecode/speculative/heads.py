"""Heads that draft several levels from one state: Medusa's, FLASH's and Hydra's as settings of one small network."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode.core.drafts import Guess
from mmdecode.core.host import send, top
from mmdecode.core.state import RequestState
from mmdecode.speculative.dynamic_tree import TreeBounds, best_first
from mmdecode.speculative.odds import SHARPNESS, chances_of

HeadsKind = Literal["none", "medusa", "flash", "hydra"]

_CANDIDATES = 24  # per level
_LINK_RANK = 256


def _starting_at_zero(inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(linear.weight)
    return linear


class Heads(nn.Module):
    """Level k's state is `g + B_k silu(A_k g)`, counting from 0.

    | Kind | `g` | A guess depends on |
    |---|---|---|
    | medusa | The target's state that chose the root | Nothing else |
    | flash | The output of the drafter's layer, which is level 0 as it is | The root and the text before it |
    | hydra | The same | Its parent too, through `link` |
    """

    def __init__(self, kind: HeadsKind, size: int, levels: int) -> None:
        super().__init__()
        self.levels = levels
        self.first = 0 if kind == "medusa" else 1  # the first level that has a head
        self.up = nn.ModuleList(nn.Linear(size, size) for _ in range(self.first, levels))
        self.down = nn.ModuleList(_starting_at_zero(size, size) for _ in range(self.first, levels))
        self.link = Link(size, levels) if kind == "hydra" else None

    def forward(self, states: Tensor, level: int) -> Tensor:
        if level < self.first:
            return states
        head = level - self.first
        return states + self.down[head](F.silu(self.up[head](states)))


class Link(nn.Module):
    """What a parent token adds to its children's state. The rank is low, so that all pairs can be scored at once."""

    def __init__(self, size: int, levels: int) -> None:
        super().__init__()
        rank = min(_LINK_RANK, size)
        self.context = nn.Linear(size, (levels - 1) * rank)
        self.parent = nn.Linear(size, rank, bias=False)
        self.out = _starting_at_zero(rank, size)
        self.rank = rank

    def contexts(self, states: Tensor) -> Tensor:
        """[n, levels - 1, rank]."""
        return self.context(states).unflatten(1, (-1, self.rank))

    def parents(self, embeds: Tensor) -> Tensor:
        return self.parent(F.rms_norm(embeds, embeds.shape[-1:]))

    def forward(self, states: Tensor, level: int, parent_embeds: Tensor) -> Tensor:
        return self.out(F.silu(self.contexts(states)[:, level - 1] + self.parents(parent_embeds)))

    def tables(self, embeds: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        """Each drafted token's part [tokens, rank] as a parent and as a child, from its rows of those two matrices."""
        return self.parents(embeds), head @ self.out.weight


class HeadsGrower:
    """A whole tree from one call to the head, and one read from the device."""

    def __init__(
        self, heads: Heads, head: Callable[[Tensor], Tensor], ids: Tensor, tables: tuple[Tensor, Tensor] | None
    ) -> None:
        self.heads, self.head, self.ids, self.tables = heads, head, ids, tables

    def grow(self, states: Tensor, rows: Sequence[RequestState], limit: int, bounds: TreeBounds) -> list[list[Guess]]:
        levels = min(self.heads.levels, bounds.depth, limit)
        logits = self.head(torch.stack([self.heads(states, level) for level in range(levels)], 1).flatten(0, 1))
        each_row = [row for row in rows for _ in range(levels)]
        all_chances = chances_of(each_row, [*range(levels)] * len(rows), logits, self.ids)
        chances, columns = top(all_chances, min(_CANDIDATES, logits.shape[1]))
        chances, columns = (own.unflatten(0, (len(rows), levels)) for own in (chances, columns))

        odds = self._after_each_parent(states, rows, chances, columns)  # [rows, levels, parents, children]
        packed = torch.cat([odds, self.ids[columns][:, :, None].float()], 2).cpu().numpy()
        return [_tree(own[:, :-1], own[:, -1].astype(np.int64).tolist(), limit, bounds) for own in packed]

    def _after_each_parent(
        self, states: Tensor, rows: Sequence[RequestState], chances: Tensor, columns: Tensor
    ) -> Tensor:
        odds = chances[:, :, None].expand(-1, -1, chances.shape[2], -1)
        link, levels = self.heads.link, chances.shape[1]
        if link is None or self.tables is None or levels == 1:
            return odds
        as_parent, as_child = self.tables
        hidden = F.silu(link.contexts(states)[:, : levels - 1, None] + as_parent[columns[:, :-1]])
        sharpness = send([SHARPNESS / (row.request.params.temperature or 1) for row in rows], odds.device)
        shifts = (hidden @ as_child[columns[:, 1:]].mT).float() * sharpness[:, None, None, None]
        # One more entry stands for all the tokens that are no candidates.
        others = (1 - odds[:, 1:].sum(-1, keepdim=True)).clamp_min(1e-6)
        linked = torch.cat([odds[:, 1:].log() + shifts, others.log()], -1).softmax(-1)
        return torch.cat([odds[:, :1], linked[..., :-1]], 1)


def _tree(odds: NDArray[np.float32], tokens: list[list[int]], limit: int, bounds: TreeBounds) -> list[Guess]:
    """`odds` [levels, parents, children] are by the places of `tokens` [levels][candidates]."""

    def children(node: tuple[int, int]) -> Iterator[tuple[float, int, tuple[int, int]]]:
        level, parent = node
        if level < len(odds):
            own = odds[level, parent].tolist()
            for child in sorted(range(len(own)), key=own.__getitem__, reverse=True)[: bounds.width]:
                yield own[child], tokens[level][child], (level + 1, child)

    return best_first((0, 0), children, limit, bounds.faint)
