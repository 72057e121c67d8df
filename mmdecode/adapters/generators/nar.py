"""NAR (He et al., ICCV 2025, arXiv 2503.10696): a LlamaGen that fills its grid by diagonals.

One head predicts the cell to the right. A further block and a second head predict the cell below.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mmdecode.adapters.generators.frames import Frame
from mmdecode.adapters.generators.llamagen import LlamaGen
from mmdecode.adapters.generators.packing import linear_kernel
from mmdecode.core.model import ForwardContext, Output, Rotary, Runtime, StepContext
from mmdecode.core.tree import TRUNK
from mmdecode.core.waves import WaveOrder
from mmdecode.runner.kernels.linears import INT8, PLAIN
from mmdecode.runner.kernels.packing import packed_linear

_BELOW, _RIGHT = range(2)


@lru_cache(maxsize=8)
def _diagonal_by_diagonal(side: int) -> WaveOrder:
    cells = np.arange(side * side)
    rows, columns = np.divmod(cells, side)
    diagonals = rows + columns
    fed = diagonals.argsort(kind="stable")[:-1]  # the last cell predicts none
    node_of = np.zeros_like(cells)
    node_of[fed] = np.arange(len(fed))

    # A cell on an edge has one neighbour before it, which counts twice.
    from_above = np.stack([node_of[cells - side], np.full_like(cells, _BELOW)])
    from_left = np.stack([node_of[cells - 1], np.full_like(cells, _RIGHT)])
    first, second = np.where(rows > 0, from_above, from_left), np.where(columns > 0, from_left, from_above)
    readers, heads = np.stack([first, second], -1)
    readers[0], heads[0] = TRUNK, (_BELOW, _RIGHT)
    return WaveOrder(
        drawn_in=diagonals,
        readers=readers,
        heads=heads,
        fed_in=diagonals[fed] + 1,
        depths=fed,
        sources=fed,
        two_way=True,
    )


def _kernel_like(runtime: Runtime, head: nn.Module) -> str:
    """The kernel on which a further head runs as the runtime's own does."""
    if runtime.precision:
        return INT8
    return linear_kernel([head]) if "tuned" in runtime.name else PLAIN


class _TwoHeads(Runtime):
    """Around the runtime of all blocks and the lower head. Last states and logits are both heads', side by side."""

    has_lens = False

    def __init__(self, lower: Runtime, right: Any) -> None:
        self._lower, self._right_norm = lower, right.norm
        self._right_head = packed_linear(right.head, _kernel_like(lower, right.head))
        for name in ("name", "static", "gathers", "depth", "token_bytes", "rounds_prompts", "precision"):
            setattr(self, name, getattr(lower, name))

    def rotary(self, layer: int, like: Tensor, positions: Tensor) -> Rotary | None:
        return self._lower.rotary(layer, like, positions)

    def layer(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        if index < self.depth - 1:
            return self._lower.layer(index, hidden, context)
        return torch.cat([self._lower.layer(index, hidden.clone(), context), hidden], 1)

    def norm(self, hidden: Tensor) -> Tensor:
        below, right = hidden.chunk(2, 1)
        return torch.cat([self._lower.norm(below), self._right_norm(right)], 1)

    def head(self, hidden: Tensor) -> Tensor:
        below, right = hidden.chunk(2, 1)
        return torch.cat([self._lower.head(below), self._right_head(right)], 1)

    def step(self, hidden: Tensor, step: StepContext, taps: Collection[int]) -> Output:
        output = self._lower.step(hidden, step, {*taps, self.depth - 1})
        right = self._right_norm(output.states[self.depth - 1])
        states = {**output.states, self.depth: torch.cat([output.states[self.depth], right], 1)}
        return Output(torch.cat([output.logits, self._right_head(right)], 1), states, output.attention)


class NAR(LlamaGen):
    draws_in_waves: ClassVar[bool] = True

    text_top_k = 0

    def wave_order(self, frame: Frame) -> WaveOrder:
        return _diagonal_by_diagonal(frame.rows)

    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        return _TwoHeads(super().runtime(name, compile), self.model.right)
