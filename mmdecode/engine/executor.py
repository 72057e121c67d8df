"""Between requests and the runner: it turns the one into the other's items, and keeps the cache in step with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from mmdecode.core.host import send
from mmdecode.core.model import Adapter, Feature, Output
from mmdecode.core.prompt import EmbeddedPrompt, Layout
from mmdecode.core.state import RequestState, Segment
from mmdecode.core.tree import TRUNK, Tree
from mmdecode.engine.config import EngineConfig
from mmdecode.engine.prefix_cache import CachedPrefix, Labels, PrefixCache, label
from mmdecode.engine.rehearsal import RunnerRehearsal
from mmdecode.engine.state import Branch, SequenceGroup
from mmdecode.runner.interface import DecodeItem, ModelRunner, PrefillItem, SeqId
from mmdecode.runner.masks import block_around

_REPLAY_TOKENS = 256  # per pass, when a preempted answer is computed again


@dataclass(frozen=True)
class Scored:
    output: Output
    offsets: Mapping[RequestState, Sequence[int]]  # as `Scores` takes them


def _sequences(group: SequenceGroup) -> list[SeqId]:
    return [branch.seq for branch in group.branches if branch.seq is not None]


def _taps(groups: Sequence[SequenceGroup]) -> set[int]:
    return {layer for group in groups for layer in group.methods.taps}


class Executor:
    def __init__(self, adapter: Adapter, runner: ModelRunner, config: EngineConfig) -> None:
        self.adapter = adapter
        self.runner = runner
        self.config = config
        self.prefix_cache = PrefixCache(runner, config.prefix_cache_bytes, config.prefix_cache_entries)
        self.rehearsal = RunnerRehearsal(runner)
        self._divides = Feature.CHUNKS in runner.supports

    def running_bytes(self) -> int:
        return self.runner.allocated_bytes - self.prefix_cache.nbytes

    # Prefill

    def embed(self, group: SequenceGroup) -> None:
        """All that comes before the decoder: the droppers' first steps, and encoding the images."""
        for branch in group.branches:
            if branch.segment is None:
                branch.segment = Segment(group.row, branch.source, self.runner)
                branch.segment.embedded = branch.embedded
        group.row.prefills = [branch.segment for branch in group.branches if branch.segment is not None]
        for segment in group.row.prefills:
            for dropper in group.methods.droppers:
                segment.steer(dropper.drop(segment))
            segment.embed()

    def prefill(self, groups: Sequence[SequenceGroup]) -> None:
        """One pass over the next chunks of these requests' prompts, until it is `prefill_tokens` long."""
        chunks: list[tuple[Branch, PrefillItem]] = []
        tokens = 0
        for group in groups:
            for branch in group.branches:
                if tokens < self.config.prefill_tokens and branch.output is None and self._open(group, branch):
                    chunks.append((branch, self._next_chunk(group, branch)))
                    tokens += chunks[-1][1].stop - branch.computed
        if not chunks:
            return
        ends = [len(item.prompt.prefix) for _, item in chunks]  # before a dropper shortens them
        result = self.runner.prefill([item for _, item in chunks], _taps(groups))
        for (branch, item), end, start in zip(chunks, ends, result.starts, strict=True):
            branch.computed = item.stop
            if branch.prefix is not None:
                branch.prefix.computed = item.stop
            if item.stop == end:
                branch.output = result.output.select(slice(start, start + 1))

    def _open(self, group: SequenceGroup, branch: Branch) -> bool:
        """Give a branch its sequence. False while it is better off waiting for a prefix that another is computing."""
        if branch.seq is not None:
            return True
        branch.prefix = branch.prefix or self._listing(group, branch)
        if branch.prefix is None:
            branch.seq = self.runner.create()
        elif self.prefix_cache.start(branch.prefix):
            branch.seq = branch.prefix.seq
            branch.computed = branch.prefix.computed
            if branch is group.branches[0] and not group.has_started:
                group.row.stats.cached_tokens = branch.computed
        return branch.seq is not None

    def _listing(self, group: SequenceGroup, branch: Branch) -> CachedPrefix | None:
        assert branch.segment is not None
        prompt = branch.segment.prefix
        # A dropper that acts inside the decoder may read the question, so its work is never shared.
        steered = branch.segment.resume_at is not None
        edited = any(edit.is_private for edit in branch.edits)
        if steered or edited or not self._divides or not self.config.prefix_cache_bytes:
            return None
        horizon, stable = prompt.layout.next_position, self.runner.runtime.stable_length
        salt = horizon if stable is not None and horizon > stable else 0
        shareable = len(prompt) - bool(branch.edits)
        prefix = CachedPrefix(label(prompt), salt, shareable, group.methods.prompt_taps, len(prompt))
        prefix.repeated = int(prompt.layout.visual[-1]) + 1 if len(prompt.layout.visual) else 0
        return prefix

    def _next_chunk(self, group: SequenceGroup, branch: Branch) -> PrefillItem:
        segment = branch.segment
        assert segment is not None and branch.seq is not None
        stop = len(segment.prefix)
        if self._divides and segment.resume_at is None:
            cut = min(stop, branch.computed + self.config.prefill_tokens)
            _, stop = block_around(segment.layout.blocks.numpy(), cut)
        room = group.methods.search.cache_room(group.row)
        return PrefillItem(branch.seq, segment, stop, room, group.methods.prompt_taps, branch.edits)

    def prompt_scores(self, groups: Sequence[SequenceGroup]) -> Scored:
        """The outputs at the ends of the prompts. They may come from several passes, with other methods' taps too."""
        outputs: list[Output] = []
        offsets = {}
        for group in groups:
            # The node that a prefill scores is `TRUNK`.
            offsets[group.row] = [len(outputs) + number - TRUNK for number in range(len(group.branches))]
            outputs += [branch.output for branch in group.branches if branch.output is not None]
        return Scored(Output.join(outputs), offsets)

    def prompt_bytes(self, group: SequenceGroup) -> int:
        return sum(map(self.runner.used_bytes, _sequences(group)))

    def end_prefill(self, group: SequenceGroup) -> None:
        if sequences := _sequences(group):
            self.rehearsal.sequences[group.row] = sequences[0]
        group.row.prefills = []
        for branch in group.branches:
            branch.segment = branch.output = None

    # Decoding

    def decode(self, groups: Sequence[SequenceGroup]) -> Scored:
        """One pass over the new nodes of all these requests' trees, in every branch."""
        items = [item for group in groups for item in self._items(group, group.row.tree, None, watching=True)]
        result = self.runner.decode(items, _taps(groups))
        starts, offsets = iter(result.starts), {}
        for group in groups:
            tree = group.row.tree
            offsets[group.row] = [next(starts) - tree.cached for _ in group.branches]
            tree.cached = len(tree)
        return Scored(result.output, offsets)

    def _items(self, group: SequenceGroup, tree: Tree, nodes: range | None, watching: bool = False) -> list[DecodeItem]:
        items: list[DecodeItem] = []
        for seq, branch in zip(_sequences(group), group.branches, strict=True):
            watches = group.methods.search.watches if watching and not items else ()
            items.append(DecodeItem.of(seq, tree, nodes, branch.edits, watches))
        return items

    def commit(self, group: SequenceGroup) -> None:
        """Do to the cache what the search has done to the tree."""
        if change := group.row.take_kept():
            for seq in _sequences(group):
                self.runner.keep(seq, *change)

    def truncate(self, group: SequenceGroup) -> None:
        for seq in _sequences(group):
            self.runner.truncate(seq, group.row.trunk)

    def replay(self, group: SequenceGroup) -> None:
        """Compute again what a preempted request had generated, so that its search finds the cache as it left it."""
        row = group.row
        for start in range(0, row.trunk, _REPLAY_TOKENS):
            chain = Tree()
            chain.grow(row.settled[start : start + _REPLAY_TOKENS])
            self.runner.decode(self._items(group, chain, None))
            for seq in _sequences(group):
                self.runner.keep(seq, range(len(chain)), settle=len(chain))
        for nodes in row.tree.parts(_REPLAY_TOKENS):
            self.runner.decode(self._items(group, row.tree, nodes))

    # Leaving

    def free(self, group: SequenceGroup, remember: bool = False) -> None:
        """Free a request's sequences. With `remember`, the prefix cache first takes what it wants of them."""
        for branch in group.branches:
            if branch.seq is not None:
                if branch.prefix is not None:
                    self.prefix_cache.forget(branch.prefix)
                    if remember:
                        with group.row.catching():
                            self.prefix_cache.keep(self._worth_keeping(group, branch, branch.prefix))
                self.runner.free(branch.seq)
            branch.seq = branch.prefix = None
            branch.computed = 0
        self.rehearsal.sequences.pop(group.row, None)
        self.end_prefill(group)

    def _worth_keeping(self, group: SequenceGroup, branch: Branch, prefix: CachedPrefix) -> CachedPrefix:
        length = min(prefix.shareable, prefix.computed)
        if not self.config.cache_answers:
            return replace(prefix, shareable=min(length, prefix.repeated))
        answer = group.row.settled
        runtime = self.runner.runtime
        is_plain = not branch.edits and runtime.stable_length is None and not runtime.rounds_prompts
        if not answer or not is_plain or branch.segment is not None:
            return replace(prefix, shareable=length)
        labels = np.concatenate([prefix.labels, self._answer_labels(answer, prefix.labels)])
        return replace(prefix, labels=labels, shareable=len(labels))

    def _answer_labels(self, tokens: Sequence[int], prompt: Labels) -> Labels:
        """As the next turn of a conversation will label them."""
        layout, positions = Layout.text(torch.tensor(tokens)), prompt[:, 2:]
        layout = replace(layout, positions=(layout.positions + int(positions.max()) + 1).expand(-1, positions.shape[1]))
        device = self.adapter.device
        embeds = self.adapter.embed(send(layout.ids, device), send(layout.positions[:, 0], device))
        return label(EmbeddedPrompt(layout, embeds))
