"""A trained drafter at work. Its cache holds the slots of emitted tokens, each made from the target's true state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import Guess, Proposer, Verification
from mmdecode.core.host import send, take
from mmdecode.core.prompt import EmbeddedPrompt, Layout
from mmdecode.core.state import RequestState
from mmdecode.core.tree import TRUNK, Tree
from mmdecode.runner.interface import DecodeItem, SeqId
from mmdecode.runner.layers import LayerRunner
from mmdecode.speculative.bound import BoundDrafter, embed
from mmdecode.speculative.draft_runner import prefill
from mmdecode.speculative.dynamic_tree import LevelGrower, Tip, TreeBounds
from mmdecode.speculative.heads import HeadsGrower
from mmdecode.speculative.network import VisualMode
from mmdecode.speculative.target_states import TargetText, emitted_states, prompt_text


@dataclass(eq=False)
class _Followed:
    """One request."""

    prompt: TargetText | None  # until the drafter has read it
    states: list[Tensor] = field(default_factory=list)  # by output position: those that chose that token
    seq: SeqId = -1
    context: Tensor | None = None
    read: int = 0  # emitted tokens in the cache
    offered: set[int] | None = None  # the first level of its latest draft, until that is judged


class Predicting(Proposer):
    """`judge` is told, for each draft, whether the next token was among the guesses for it."""

    def __init__(
        self,
        drafter: BoundDrafter,
        engine: MethodContext,
        bounds: TreeBounds,
        visual: VisualMode | None,
        judge: Callable[[bool], None],
    ) -> None:
        self.drafter, self.grower, self.visual, self.judge = drafter, LevelGrower(bounds), visual, judge
        self.target = VisionAdapter.of(engine.adapter)
        self.taps = drafter.network.taps(self.target.depth)
        self.runner = LayerRunner(drafter, drafter.runtime())
        self.followed: dict[RequestState, _Followed] = {}
        self._whole_head = engine.runtime.head if engine.runtime.has_lens else self.target.head

    def draft(self, rows: Sequence[RequestState], limit: int) -> list[list[Guess]]:
        drafter = self.drafter
        states = self._read(rows)
        if (heads := drafter.network.draft_heads) is not None:
            assert drafter.ids is not None
            grower = HeadsGrower(heads, self.logits, drafter.ids, drafter.link_tables)
            drafts = grower.grow(states, rows, limit, self.grower.bounds)
        else:
            drafts = self.grower.grow(_Levels(self, rows, states), rows, limit, drafter.ids)
        for row, guesses in zip(rows, drafts, strict=True):
            self.followed[row].offered = {guess.token for guess in guesses if guess.parent < 0}
        return drafts

    def observe(self, rows: Sequence[RequestState], verdict: Verification) -> None:
        for row, states in zip(rows, emitted_states(rows, verdict, self.taps), strict=True):
            if row not in self.followed:
                self.followed[row] = _Followed(prompt_text(row.prefills[0], self.taps))
            own = self.followed[row]
            if own.offered is not None:
                self.judge(row.tokens[len(own.states)] in own.offered)
            own.states += states.unbind()
            own.offered = None

    def rewind(self, row: RequestState, length: int) -> None:
        if not length:
            return self.release(row)
        own = self.followed[row]
        del own.states[length:]
        own.read = min(own.read, length)

    def release(self, row: RequestState) -> None:
        if (own := self.followed.pop(row, None)) and own.prompt is None:
            self.runner.free(own.seq)

    def logits(self, states: Tensor) -> Tensor:
        return (self.drafter.head or self._whole_head)(self.drafter.network.before_head(states))

    def slots(self, owners: Sequence[_Followed], tokens: Sequence[int], states: Tensor) -> Tensor:
        contexts = [own.context for own in owners if own.context is not None]
        ids, table = send(tokens, self.drafter.device), self.drafter.table
        embeds = self.target.embed(ids, ids) if table is None else table[ids]
        return self.drafter.network.join(embeds, states, torch.stack(contexts) if contexts else None)

    def run(self, items: Sequence[DecodeItem], last_only: bool = False) -> Tensor:
        """The output of each new node, or of each item's last, in the order of the items."""
        result = self.runner.decode(items)
        spans = [range(start, start + len(item.inputs)) for start, item in zip(result.starts, items, strict=True)]
        nodes = [node for span in spans for node in (span[-1:] if last_only else span)]
        return take(result.output.states[self.drafter.depth], nodes)

    def _read(self, rows: Sequence[RequestState]) -> Tensor:
        """Take in the tokens that were emitted since the last draft. Returns the output [rows, d] at the newest."""
        network, followed = self.drafter.network, [self.followed[row] for row in rows]
        if not network.layers:
            return network.read(torch.stack([own.states[-1] for own in followed]).to(self.drafter.dtype))
        self._read_prompts([row for row, own in zip(rows, followed, strict=True) if own.prompt is not None])
        owners, tokens, states, counts = list[_Followed](), list[int](), list[Tensor](), list[int]()
        for row, own in zip(rows, followed, strict=True):
            own.read = min(own.read, len(row.tokens) - 1)  # after a rewind, the newest is read again
            self.runner.truncate(own.seq, own.read)  # which also drops the last draft
            counts.append(len(row.tokens) - own.read)
            owners += [own] * counts[-1]
            tokens += row.tokens[own.read :]
            states += own.states[own.read :]

        inputs = self.slots(owners, tokens, network.read(torch.stack(states).to(self.drafter.dtype)))
        chains = zip(followed, inputs.split(counts), strict=True)
        items = [
            DecodeItem(own.seq, slots, range(len(slots)), np.tri(len(slots), dtype=np.bool_)) for own, slots in chains
        ]
        outputs = self.run(items, last_only=True)
        for own, count in zip(followed, counts, strict=True):
            self.runner.keep(own.seq, range(count), settle=count)
            own.read += count
        return outputs

    def _read_prompts(self, rows: Sequence[RequestState]) -> None:
        """Only when the first draft is wanted, so that a one-word answer costs nothing."""
        for row, seq in zip(rows, prefill(self.runner, rows, self._prefix)[0] if rows else (), strict=True):
            self.followed[row].seq, self.followed[row].prompt = seq, None

    def _prefix(self, row: RequestState) -> EmbeddedPrompt:
        own = self.followed[row]
        assert own.prompt is not None
        table = partial(embed, table=self.drafter.table, target=self.target)
        inputs, positions, own.context = self.drafter.network.prefix(
            own.prompt, table, self.visual, row.image_key("msd")
        )
        if not len(inputs):  # a prompt of one token has no slot
            inputs, positions = inputs.new_zeros(1, inputs.shape[1]), positions.new_zeros(1, positions.shape[1])
        return EmbeddedPrompt(
            replace(Layout.text(torch.zeros(len(inputs), dtype=torch.long)), positions=positions), inputs
        )


class _Levels:
    """A guess is joined with its parent's output, in the place of the target's state."""

    def __init__(self, proposer: Predicting, rows: Sequence[RequestState], states: Tensor) -> None:
        self.proposer = proposer
        self.followed = [proposer.followed[row] for row in rows]
        self.trees = [Tree() for _ in rows]
        self.states = states  # of the newest level
        self.nodes = [TRUNK] * len(rows)  # the same tips, in their trees

    def roots(self) -> Tensor:
        return self.proposer.logits(self.states)

    def below(self, tips: Sequence[Tip]) -> Tensor:
        self.nodes = [self.trees[tip.row].add(self.nodes[tip.parent], tip.token) for tip in tips]
        parents = take(self.states, [tip.parent for tip in tips])
        inputs = self.proposer.slots([self.followed[tip.row] for tip in tips], [tip.token for tip in tips], parents)
        items, start = [], 0
        for row, members in groupby(tip.row for tip in tips):
            tree, stop = self.trees[row], start + len(list(members))
            items.append(DecodeItem(self.followed[row].seq, inputs[start:stop], tree.depths, tree.visibility()))
            tree.cached, start = len(tree), stop
        self.states = self.proposer.run(items)
        return self.proposer.logits(self.states)
