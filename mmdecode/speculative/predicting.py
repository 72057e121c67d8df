"""A trained drafter at work. Its cache holds the slots of emitted tokens, each made from the target's true state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import Guess, Proposer, Verification
from mmdecode.core.host import send
from mmdecode.core.prompt import EmbeddedPrompt, Layout
from mmdecode.core.state import RequestState
from mmdecode.runner.interface import SeqId
from mmdecode.runner.kernels.drafter import MAX_NODES
from mmdecode.runner.layers import LayerRunner
from mmdecode.speculative.bound import BoundDrafter, embed
from mmdecode.speculative.draft_runner import prefill
from mmdecode.speculative.dynamic_tree import LevelGrower, TreeBounds
from mmdecode.speculative.heads import HeadsGrower
from mmdecode.speculative.levels import FusedLevels, RunnerLevels, Unread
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
        self.drafter, self.visual, self.judge = drafter, visual, judge
        self.grower = LevelGrower(bounds, drafter.device, engine.prices)
        self.target = VisionAdapter.of(engine.adapter)
        self.taps = drafter.network.taps(self.target.depth)
        self.runner = LayerRunner(drafter, drafter.runtime())
        self.followed: dict[RequestState, _Followed] = {}
        self._whole_head = engine.runtime.head if engine.runtime.has_lens else self.target.head

    def draft(self, rows: Sequence[RequestState], limit: int) -> list[list[Guess]]:
        drafter = self.drafter
        if (heads := drafter.network.draft_heads) is None:
            drafts = self.grower.grow(self._levels(rows), rows, limit, drafter.ids)
        else:
            assert drafter.ids is not None
            newest = [self.followed[row].states[-1] for row in rows]
            states = self._levels(rows).states if drafter.depth else self._as_read(newest)
            grower = HeadsGrower(heads, self.logits, drafter.ids, drafter.link_tables)
            drafts = grower.grow(states, rows, limit, self.grower.bounds)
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

    def _embed(self, tokens: Sequence[int]) -> Tensor:
        if self.drafter.table is not None:
            return embed(torch.tensor(tokens), self.drafter.table, self.target)
        ids = send(tokens, self.drafter.device)
        return self.target.embed(ids, ids)

    def _levels(self, rows: Sequence[RequestState]) -> RunnerLevels | FusedLevels:
        self._read_prompts([row for row in rows if self.followed[row].prompt is not None])
        drafter, unread, nodes = self.drafter, self._unread(rows), self.grower.bounds.most_tips
        if drafter.fused is not None and nodes <= MAX_NODES:
            has_heads = drafter.network.draft_heads is not None
            levels: RunnerLevels | FusedLevels = FusedLevels(
                self.runner, drafter.fused, self._embed, unread, nodes, has_heads
            )
        else:
            contexts = [context for row in rows if (context := self.followed[row].context) is not None]
            levels = RunnerLevels(self.runner, drafter.network, self._embed, self.logits, unread, contexts)
        for row in rows:
            self.followed[row].read = len(row.tokens)
        return levels

    def _unread(self, rows: Sequence[RequestState]) -> Unread:
        seqs, counts, tokens, states = list[SeqId](), list[int](), list[int](), list[Tensor]()
        for row in rows:
            own = self.followed[row]
            start = min(own.read, len(row.tokens) - 1)  # after a rewind, the newest is read again
            self.runner.truncate(own.seq, start)  # which also drops the last draft
            seqs.append(own.seq)
            counts.append(len(row.tokens) - start)
            tokens += row.tokens[start:]
            states += own.states[start:]
        return Unread(seqs, counts, tokens, self._as_read(states))

    def _as_read(self, states: Sequence[Tensor]) -> Tensor:
        return self.drafter.network.read(torch.stack(list(states)).to(self.drafter.dtype))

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
