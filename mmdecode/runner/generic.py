"""The runner that calls the model's own forward pass, on transformers' caches.

It makes the calls that stock `generate` would: one for the prompt, and one per token. Hooks, patches and unusual
decoders therefore act as they do there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, count, pairwise

import torch
from torch import Tensor

from mmdecode import compat
from mmdecode.core.model import Feature, Output, OwnForward
from mmdecode.core.past import Past
from mmdecode.core.prompt import EmbeddedPrompt
from mmdecode.core.prompt_state import PromptState
from mmdecode.errors import UnsupportedError
from mmdecode.runner.interface import DecodeItem, ModelRunner, PassOutput, PrefillItem, SeqId
from mmdecode.runner.readout import Readout
from mmdecode.runner.rows import Row, can_crop, gather, will_crop
from mmdecode.runner.stepper import Feed, Stepper

Path = tuple[int, ...]  # generated tokens

_SPARE_TIPS = 8  # rows kept for tips of a tree that the last pass did not extend
_MOST_BEHIND = 8  # accepted tokens that a saved state may lag, and that go through each draft's pass again


@dataclass(eq=False)
class _Sequence:
    prompt: EmbeddedPrompt | None = None
    computed: int = 0  # tokens of the prompt
    settled: Path = ()
    nodes: list[Path] = field(default_factory=list)  # each cached node's tokens, the settled ones included
    # A row of a cache holds one text, so a tree has one per growing tip. Any other is computed again if needed.
    rows: dict[Path, Row] = field(default_factory=dict)
    states: dict[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class _Chain:
    """New nodes, each the child of the one before."""

    sequence: _Sequence
    paths: Sequence[Path]

    @property
    def parent(self) -> Path:
        return self.paths[0][:-1]


class GenericRunner(ModelRunner):
    """`stock` says that no hook, and no rule that reads a pass's length, can tell how tokens are grouped into calls.

    Only then are requests batched, drafts scored, prompts computed in parts and weights packed.
    """

    def __init__(self, adapter: OwnForward, reason: str, stock: bool = False) -> None:
        self.adapter = adapter
        self.runtime = self._readout = Readout(adapter)
        self.reason = reason
        offered = {
            Feature.DRAFTS: stock,
            Feature.EMBEDDINGS: adapter.embeds_prompts,
            Feature.CHUNKS: stock and adapter.embeds_prompts and will_crop(adapter.empty_past()),
        }
        self.supports = frozenset(feature for feature, is_offered in offered.items() if is_offered)
        self._stepper = Stepper(adapter, self._readout, stock)
        self._sequences: dict[SeqId, _Sequence] = {}
        self._ids = count()

    def create(self) -> SeqId:
        seq = next(self._ids)
        self._sequences[seq] = _Sequence()
        return seq

    def prefill(self, items: Sequence[PrefillItem], taps: Collection[int] = ()) -> PassOutput:
        return PassOutput(Output.join([self._prefill(item, taps) for item in items]), range(len(items)))

    def decode(self, items: Sequence[DecodeItem], taps: Collection[int] = ()) -> PassOutput:
        grown, chains = {}, []
        waves: defaultdict[int, list[_Chain]] = defaultdict(list)  # a parent is in an earlier one than its children
        for item in items:
            sequence = self._sequences[item.seq]
            grown[sequence] = _paths(sequence, item)
            new = grown[sequence][len(sequence.nodes) :]
            top = min(map(len, new))
            for chain in _chains(sequence, new):
                chains.append(chain)
                waves[len(chain.paths[0]) - top].append(chain)
        outputs: dict[_Chain, Output] = {}
        for _, wave in sorted(waves.items()):
            outputs.update(zip(wave, self._grow(wave, taps), strict=True))
        for sequence, paths in grown.items():
            most_rows = len(paths) - len(sequence.nodes) + _SPARE_TIPS
            for abandoned in list(sequence.rows)[:-most_rows]:
                del sequence.rows[abandoned]
            sequence.nodes = paths
        starts = [0, *accumulate(len(item.inputs) for item in items[:-1])]
        return PassOutput(Output.join([outputs[chain] for chain in chains]), starts)

    def keep(self, seq: SeqId, nodes: Sequence[int], settle: int = 0) -> None:
        sequence = self._sequences[seq]
        kept = [sequence.nodes[node] for node in nodes]
        if settle:
            sequence.settled = kept[settle - 1]
        sequence.nodes = kept[settle:]
        _keep_rows(sequence)

    def fork(self, seq: SeqId, length: int, capacity: int = 0) -> SeqId:
        source = self._sequences[seq]
        row = self._row_at(source, source.settled[: max(0, length - source.computed)])
        row = Row(gather([replace(row, cut=row.cut + row.length - length)]))
        states = {layer: values[:length] for layer, values in source.states.items()}
        fork = self.create()
        # Whatever it holds counts as its prompt. The prefill that continues it brings the embeddings.
        self._sequences[fork] = _Sequence(None, length, rows={(): row}, states=states)
        return fork

    def truncate(self, seq: SeqId, length: int) -> None:
        sequence = self._sequences[seq]
        sequence.settled = sequence.settled[:length]
        sequence.nodes = []
        _keep_rows(sequence)

    def free(self, seq: SeqId) -> None:
        del self._sequences[seq]

    def used_bytes(self, seq: SeqId) -> int:
        return sum(row.nbytes for row in self._sequences[seq].rows.values())

    @property
    def allocated_bytes(self) -> int:
        return sum(Row(past).nbytes * len(past.lengths) for past in self._pasts())

    @property
    def sequences(self) -> int:
        return len(self._sequences)

    def read_attention(self, prompt: PromptState, queries: Tensor, upcoming: bool) -> Tensor:
        raise UnsupportedError("The generic runner cannot read attention weights.")

    def _pasts(self) -> set[Past]:
        return {row.past for sequence in self._sequences.values() for row in sequence.rows.values()}

    def _forward(self, piece: EmbeddedPrompt, past: Past, taps: Collection[int] = ()) -> Output:
        """The last token's logits, and all tokens' states."""
        with compat.own_pass(), self._stepper.operators():
            output = self.adapter.forward(piece, past, hidden_states=bool(taps))
        past.lengths = [past.width + len(piece)]
        states = self._readout.states(output, taps)
        return Output(output.logits[0, -1:], {layer: own[0, -len(piece) :] for layer, own in states.items()})

    def _prefill(self, item: PrefillItem, taps: Collection[int]) -> Output:
        sequence, prompt = self._sequences[item.seq], item.prompt
        prompt.resume(0)
        if prompt.resume_at is not None:
            raise UnsupportedError("The generic runner cannot drop tokens between the layers.")
        start = sequence.computed
        past = sequence.rows[()].past if start else self.adapter.empty_past()
        output = self._forward(prompt.prefix.select(slice(start, item.stop)), past, {*taps, *item.prompt_taps})
        for layer in item.prompt_taps:
            earlier = [sequence.states[layer]] if start else []
            prompt.states[layer] = torch.cat([*earlier, output.states[layer]])
        prompt.computed[:] = prompt.layouts[:] = [prompt.layout] * self.runtime.depth
        computed = past.width
        self._sequences[item.seq] = _Sequence(prompt.prefix, computed, rows={(): Row(past)}, states=dict(prompt.states))
        return Output(output.logits, {layer: output.states[layer][-1:] for layer in taps})

    def _grow(self, chains: Sequence[_Chain], taps: Collection[int]) -> list[Output]:
        """One line of output per node. A parent's row goes on as its child's, so a plain step copies nothing."""
        starts = [self._start(chain.sequence, chain.parent, is_draft=len(chain.paths) > 1) for chain in chains]
        feeds = [_feed(chain.sequence, start, chain.paths[-1]) for chain, start in zip(chains, starts, strict=True)]
        for chain, start, feed in zip(chains, starts, feeds, strict=True):
            # A draft may be rejected. Where the cache cannot be cut back, the state before it is saved.
            if len(chain.paths) == 1 or can_crop(feed.row.past):
                chain.sequence.rows.pop(start, None)
        outputs = []
        for chain, (row, output) in zip(chains, self._stepper.run(feeds, taps, self._pasts()), strict=True):
            chain.sequence.rows[chain.paths[-1]] = row
            outputs.append(output.select(slice(-len(chain.paths), None)))
        return outputs

    def _start(self, sequence: _Sequence, path: Path, is_draft: bool) -> Path:
        """The longest beginning of `path` that has a row, which is made if there is none."""
        start = _nearest(sequence, path)
        if start is None:
            assert sequence.prompt is not None
            past = self.adapter.empty_past()
            self._forward(sequence.prompt, past)
            start = ()
            sequence.rows[start] = Row(past)
        if is_draft and len(path) - len(start) > _MOST_BEHIND:
            self._catch_up(sequence, start, path)
            return path
        return start

    def _catch_up(self, sequence: _Sequence, start: Path, path: Path) -> None:
        feed = _feed(sequence, start, path)
        del sequence.rows[start]
        ((sequence.rows[path], _),) = self._stepper.run([feed], (), self._pasts())

    def _row_at(self, sequence: _Sequence, path: Path) -> Row:
        if (start := self._start(sequence, path, is_draft=False)) != path:
            self._catch_up(sequence, start, path)
        return sequence.rows[path]


def _paths(sequence: _Sequence, item: DecodeItem) -> list[Path]:
    """Of all nodes, with the item's."""
    paths = list(sequence.nodes)
    for token, visible in zip(item.inputs, item.visible, strict=True):
        (ancestors,) = visible[: len(paths)].nonzero()
        paths.append((*(paths[ancestors[-1]] if len(ancestors) else sequence.settled), int(token)))
    return paths


def _chains(sequence: _Sequence, paths: Sequence[Path]) -> list[_Chain]:
    """All nodes in one if they form one, or else each alone."""
    if all(child[:-1] == parent for parent, child in pairwise(paths)):
        return [_Chain(sequence, paths)]
    return [_Chain(sequence, [path]) for path in paths]


def _feed(sequence: _Sequence, start: Path, path: Path) -> Feed:
    assert sequence.prompt is not None
    return Feed(sequence.rows[start], path[len(start) :], sequence.prompt.layout.next_position + len(start))


def _nearest(sequence: _Sequence, path: Path) -> Path | None:
    """`path` if it has a row or one can be cut from a longer, or else its longest beginning that has one."""
    if path in sequence.rows:
        return path
    for longer, row in sequence.rows.items():
        if longer[: len(path)] == path and can_crop(row.past):
            sequence.rows[path] = replace(row, cut=row.cut + len(longer) - len(path))
            return path
    return max((own for own in sequence.rows if path[: len(own)] == own), key=len, default=None)


def _keep_rows(sequence: _Sequence) -> None:
    """Those of the tree, or else the one that is nearest to the settled text."""
    in_tree = {sequence.settled, *sequence.nodes} & sequence.rows.keys()
    wanted: Collection[Path | None] = in_tree if in_tree else [_nearest(sequence, sequence.settled)]
    sequence.rows = {path: row for path, row in sequence.rows.items() if path in wanted}
