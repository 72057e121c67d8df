"""A pass's results, looked up by tree node, and the guides that combine its branches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from mmdecode.core.host import take
from mmdecode.core.model import Output
from mmdecode.core.processors import HFProcessors
from mmdecode.core.request import RequestState

if TYPE_CHECKING:
    from mmdecode.engine.engine import Engine


class Pick(NamedTuple):
    """A node that the pass scored; after prefill, `TRUNK`."""

    row: RequestState
    node: int


def by_rules(rows: Sequence[RequestState]) -> Iterator[tuple[HFProcessors, slice]]:
    """The runs of `rows` that share their rules."""
    start = 0
    for rules, run in groupby(rows, key=lambda row: row.request.rules):
        stop = start + len(list(run))
        yield rules, slice(start, stop)
        start = stop


class Scores:
    def __init__(self, engine: Engine, output: Output, offsets: Mapping[RequestState, Sequence[int]]) -> None:
        self.engine = engine
        self.output = output
        self._offsets = offsets  # per branch: a node's number plus this is its row of the output

    def _take(self, values: Tensor, picks: Sequence[Pick], branches: Sequence[int]) -> Tensor:
        rows = [self._offsets[row][branch] + node for (row, node), branch in zip(picks, branches, strict=True)]
        return take(values, rows).to(self.engine.adapter.device)

    def logits(self, picks: Sequence[Pick], branches: Sequence[int] | None = None) -> Tensor:
        """[picks, vocabulary] in float32, from the main branch unless one is named per pick."""
        return self._take(self.output.logits, picks, branches or [0] * len(picks)).float()

    def hidden(self, picks: Sequence[Pick], layer: int) -> Tensor:
        """[picks, d]: the last layer, or one in some method's `taps`."""
        return self._take(self.output.states[layer], picks, [0] * len(picks))

    def attention(self, picks: Sequence[Pick], layer: int) -> Tensor:
        """[picks, heads, slots] for a layer in `Search.watches`. Slots are the prompt, the trunk, then the tree."""
        return self._take(self.output.attention[layer], picks, [0] * len(picks))

    def guided(self, picks: Sequence[Pick]) -> tuple[Tensor, Tensor]:
        """The raw logits, and the scores after every guide in turn."""
        scores = logits = self.logits(picks)
        for number, guide in enumerate(self.engine.guides):
            scores = guide.guide(scores, Evidence(self, picks, number, logits))
        return logits, scores


class Evidence:
    """What a guide may look at, for n positions that can belong to different requests."""

    def __init__(self, scores: Scores, picks: Sequence[Pick], guide: int, logits: Tensor) -> None:
        self._scores, self._guide = scores, guide
        self.picks = picks  # each position's request and tree node
        self.logits = logits  # [n, vocabulary], the main branch before any guide
        self.runtime = scores.engine.runtime  # its `norm` and `head` read out a hidden state

    @cached_property
    def branches(self) -> list[Tensor]:
        """The logits [n, vocabulary] of each of this guide's branches."""
        own = zip(*(row.branches[self._guide] for row, _ in self.picks), strict=True)
        return [self._scores.logits(self.picks, branch) for branch in own]

    @property
    def positions(self) -> list[int]:
        """How many tokens were generated before each position."""
        return [row.position(node) for row, node in self.picks]

    @property
    def states(self) -> list[Any]:
        """What `Guide.start` returned for each position's request."""
        return [row.state["guides"][self._guide] for row, _ in self.picks]

    def hidden(self, layer: int) -> Tensor:
        """[n, d] from the main branch: the last layer, or one in the guide's `taps`."""
        return self._scores.hidden(self.picks, layer)

    def lens(self, layers: Sequence[int], norm: bool = True) -> Tensor:
        """[n, layers, vocabulary]: the output head applied to those layers' states, after the final norm if `norm`."""
        runtime, device = self.runtime, self.logits.device
        states = [
            runtime.norm(self.hidden(layer)).to(device) if norm and layer < runtime.depth else self.hidden(layer)
            for layer in layers
        ]
        logits = runtime.head(torch.stack(states, 1).flatten(0, 1))
        return logits.to(device).float().unflatten(0, (-1, len(layers)))
