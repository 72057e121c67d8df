"""A pass's results, looked up by tree node, and the guides that combine its branches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmdecode.core.context import MethodContext
from mmdecode.core.host import send, take
from mmdecode.core.masking import is_constrained, ruled_out
from mmdecode.core.model import Output
from mmdecode.core.state import RequestState, catching
from mmdecode.core.waves import WaveOrder, Waves
from mmdecode.errors import UnsupportedError

# What guides see of a token that a constraint rules out. They subtract logits, so it must be finite.
_RULED_OUT = -1e4


class Pick(NamedTuple):
    """A node that the pass scored; after prefill, `TRUNK`."""

    row: RequestState
    node: int


def _branch_counts(row: RequestState) -> tuple[int, ...]:
    return tuple(map(len, row.branches))


class Scores:
    """What one pass made of the requests that share their methods."""

    def __init__(
        self,
        engine: MethodContext,
        guides: Sequence[Callable[[Tensor, Evidence], Tensor]],
        output: Output,
        offsets: Mapping[RequestState, Sequence[int]],  # per branch: a node's number plus this is its row of `output`
    ) -> None:
        self.engine = engine
        self.output = output
        self._guides = guides
        self._offsets = offsets
        self._masks: dict[Pick, NDArray[np.bool_]] = {}

    def logits(self, picks: Sequence[Pick], branches: Sequence[int] | None = None) -> Tensor:
        """[picks, vocabulary] in float32, from the main branch unless one is named per pick."""
        return self._take(self.output.logits, picks, branches or [0] * len(picks)).float()

    def hidden(self, picks: Sequence[Pick], layer: int) -> Tensor:
        """[picks, d]: the last layer, or one in some method's `taps`."""
        return self._take(self.output.states[layer], picks, [0] * len(picks))

    def attention(self, picks: Sequence[Pick], layer: int) -> Tensor:
        """[picks, heads, slots] for a layer in `Search.watches`. Slots are the prompt, the trunk, then the tree."""
        return self._take(self.output.attention[layer], picks, [0] * len(picks))

    def reading(self, picks: Sequence[Pick], method: object, layer: int) -> Tensor:
        """[picks, ...]: what a method's `read_attention` returned in that layer of the main branch."""
        readings, key = self.output.readings, (id(method), layer)
        found = [readings[self._index(pick, 0)][key] for pick in picks]
        return torch.stack(found).to(self.engine.adapter.device)

    def guided(self, picks: Sequence[Pick]) -> tuple[Tensor, Tensor]:
        """The raw logits, and the scores after the request's constraint and every guide in turn."""
        logits = self.logits(picks)
        if not self._guides:
            return logits, self.constrained(picks, logits, -torch.inf)
        guided = self._guide_in_parts(picks, self.constrained(picks, logits), _branch_counts)
        guided = self.constrained(picks, guided, -torch.inf)
        return logits, torch.where(logits.isnan(), logits, guided)  # a cut-off must not hide a NaN

    def constrained(self, picks: Sequence[Pick], logits: Tensor, fill: float = _RULED_OUT) -> Tensor:
        """`logits` [picks, ..., vocabulary], with `fill` for the tokens that each request's constraint rules out."""
        if not is_constrained(row for row, _ in picks):
            return logits
        width = logits.shape[-1]
        for pick in picks:
            if pick not in self._masks:
                self._masks[pick] = ruled_out(pick.row, pick.row.tokens_at(pick.node), width)
        masks = send(np.stack([self._masks[pick] for pick in picks]), logits.device)
        return logits.masked_fill(masks.view(len(picks), *[1] * (logits.ndim - 2), width), fill)

    def by_cell(self) -> Scores:
        """For requests that are drawn in waves: a pick names the cell before the one that it wants predicted."""
        return _CellScores(self.engine, self._guides, self.output, self._offsets)

    def _index(self, pick: Pick, branch: int) -> int:
        """Its row of the output."""
        return self._offsets[pick.row][branch] + pick.node

    def _take(self, values: Tensor, picks: Sequence[Pick], branches: Sequence[int]) -> Tensor:
        rows = [self._index(pick, branch) for pick, branch in zip(picks, branches, strict=True)]
        return take(values, rows).to(self.engine.adapter.device)

    def _guide_in_parts(self, picks: Sequence[Pick], logits: Tensor, key: Callable[[RequestState], Hashable]) -> Tensor:
        parts: defaultdict[Hashable, list[int]] = defaultdict(list)
        for index, pick in enumerate(picks):
            parts[key(pick.row)].append(index)
        if len(parts) == 1:
            return self._guide_or_isolate(picks, logits)
        guided = torch.empty_like(logits)
        for indices in parts.values():
            own = self._guide_or_isolate([picks[index] for index in indices], take(logits, indices))
            guided[send(indices, guided.device)] = own.to(guided)
        return guided

    def _guide_or_isolate(self, picks: Sequence[Pick], logits: Tensor) -> Tensor:
        """Guides are pure, so after an error they can be asked again, one request at a time."""
        rows = [*dict.fromkeys(pick.row for pick in picks)]
        if len(rows) == 1 or not self.engine.isolates:
            with catching(rows):
                return self._guide(picks, logits)
            return logits
        try:
            return self._guide(picks, logits)
        except Exception:
            return self._guide_in_parts(picks, logits, lambda row: row)

    def _guide(self, picks: Sequence[Pick], logits: Tensor) -> Tensor:
        scores = logits
        for number, guide in enumerate(self._guides):
            scores = guide(scores, Evidence(self, picks, number, logits))
        return scores


def _order(row: RequestState) -> WaveOrder:
    assert isinstance(row.tree, Waves)
    return row.tree.order


class _CellScores(Scores):
    """Logits are the mean over a cell's readers. Hidden states and attention are those of the first."""

    def _index(self, pick: Pick, branch: int) -> int:
        return self._offsets[pick.row][branch] + int(_order(pick.row).readers[pick.node + 1, 0])

    def logits(self, picks: Sequence[Pick], branches: Sequence[int] | None = None) -> Tensor:
        if _order(picks[0].row).heads is None:
            return super().logits(picks, branches)
        nodes, heads = [], []
        for (row, node), branch in zip(picks, branches or [0] * len(picks), strict=True):
            order = _order(row)
            assert order.heads is not None
            nodes.append(self._offsets[row][branch] + order.readers[node + 1])
            heads.append(order.heads[node + 1])
        by_head = self.output.logits.unflatten(1, (-1, self.engine.adapter.vocabulary))
        readers = send(np.array(nodes).T * by_head.shape[1] + np.array(heads).T, by_head.device)  # [n, picks]
        parts = [by_head.flatten(0, 1).index_select(0, own).float() for own in readers]
        return reduce(Tensor.add_, parts).div_(len(parts)).to(self.engine.adapter.device)


class Evidence:
    """What a guide may look at, for n positions that can belong to different requests.

    Under a constraint, all logits here are far down for the tokens that it rules out. A guide therefore weighs, and
    takes its cut-off among, the allowed ones.
    """

    def __init__(self, scores: Scores, picks: Sequence[Pick], guide: int, logits: Tensor) -> None:
        self._scores = scores
        self._guide = guide
        self.picks = picks  # each position's request and tree node
        self.logits = logits  # [n, vocabulary], the main branch before any guide
        self.runtime = scores.engine.runtime  # its `norm` and `head` read out a hidden state

    @cached_property
    def branches(self) -> list[Tensor]:
        """The logits [n, vocabulary] of each of this guide's branches."""
        own = zip(*(row.branches[self._guide] for row, _ in self.picks), strict=True)
        return [self._scores.constrained(self.picks, self._scores.logits(self.picks, branch)) for branch in own]

    @property
    def positions(self) -> list[int]:
        """How many tokens were generated before each position."""
        return [row.position(node) for row, node in self.picks]

    @property
    def tokens(self) -> list[list[int]]:
        """Those tokens; -1 for one that a picture still lacks. Not `row.tokens`, which lacks a draft or a beam."""
        return [row.tokens_at(node) for row, node in self.picks]

    @property
    def states(self) -> list[Any]:
        """What `Guide.start` returned for each position's request."""
        return [row.guide_states[self._guide] for row, _ in self.picks]

    def hidden(self, layer: int) -> Tensor:
        """[n, d] from the main branch: the last layer, or one in the guide's `taps`."""
        return self._scores.hidden(self.picks, layer)

    def reading(self, layer: int) -> Tensor:
        """[n, ...]: what this method's own `read_attention` returned in that layer of the main branch."""
        return self._scores.reading(self.picks, self._scores.engine.guides[self._guide], layer)

    def lens(self, layers: Sequence[int], norm: bool = True) -> Tensor:
        """[n, layers, vocabulary]: the output head applied to those layers' states, after the final norm if `norm`."""
        runtime, device = self.runtime, self.logits.device
        if not runtime.has_lens:
            raise UnsupportedError("This model's head cannot read its layers' states. Use `hidden` instead of `lens`.")
        states = [
            runtime.norm(self.hidden(layer)).to(device) if norm and layer < runtime.depth else self.hidden(layer)
            for layer in layers
        ]
        logits = runtime.head(torch.stack(states, 1).flatten(0, 1))
        return self._scores.constrained(self.picks, logits.to(device).float().unflatten(0, (-1, len(layers))))
