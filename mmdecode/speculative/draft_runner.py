"""A second, smaller model that follows the target's requests, on a runner of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from mmdecode.core.model import Adapter, Output
from mmdecode.core.prompt import EmbeddedPrompt
from mmdecode.core.prompt_state import PromptState
from mmdecode.core.state import RequestState
from mmdecode.core.tree import TRUNK, Tree
from mmdecode.runner.interface import DecodeItem, PrefillItem, SeqId
from mmdecode.runner.layers import LayerRunner


@dataclass(eq=False)
class DraftState:
    """One request as the small model has it."""

    row: RequestState
    seq: SeqId
    outputs: dict[int, Tensor]  # the logits of each scored node
    trunk: int = 0  # generated tokens that are settled
    tree: Tree = field(default_factory=Tree)

    def node(self, tokens: Sequence[int]) -> int:
        """The node that ends these generated tokens, created if need be."""
        return self.tree.grow(tokens[self.trunk :])


Node = tuple[DraftState, int]


def prefill(
    runner: LayerRunner, rows: Sequence[RequestState], prompt: Callable[[RequestState], EmbeddedPrompt]
) -> tuple[list[SeqId], Output]:
    """A new sequence for each row's `prompt`, and the output at their ends."""
    prompts = [PromptState(partial(prompt, row), runner.runtime.depth, runner) for row in rows]
    lengths = [len(own.prefix) for own in prompts]
    items = [
        PrefillItem(runner.create(), own, length, row.request.max_new_tokens)
        for row, own, length in zip(rows, prompts, lengths, strict=True)
    ]
    try:
        return [item.seq for item in items], runner.prefill(items).output
    except Exception:
        for item in items:
            runner.free(item.seq)
        raise


class DraftRunner:
    def __init__(self, adapter: Adapter, prompt: Callable[[RequestState], EmbeddedPrompt]) -> None:
        self.adapter = adapter
        self.runner = LayerRunner(adapter, adapter.runtime())
        self.states: dict[RequestState, DraftState] = {}
        self._prompt = prompt

    def join(self, rows: Sequence[RequestState]) -> list[DraftState]:
        """The rows' states. A prompt is prefilled only when first needed, so a one-word answer costs nothing."""
        if new := [row for row in dict.fromkeys(rows) if row not in self.states]:
            self._prefill(new)
        return [self.states[row] for row in rows]

    def logits(self, nodes: Sequence[Node]) -> Tensor:
        """[nodes, vocabulary], after one pass over whatever of their trees has not been scored yet."""
        if grown := [state for state in dict(nodes) if state.tree.cached < len(state.tree)]:
            self._decode(grown)
        return torch.stack([state.outputs[node] for state, node in nodes]).float()

    def follow(self, row: RequestState, tokens: Sequence[int]) -> None:
        """Keep the nodes that turned out to be these generated tokens, and drop the rest."""
        if (state := self.states.get(row)) is None:
            return
        path = state.tree.path(state.tree.reach(tokens[state.trunk :]))
        path = [node for node in path if node < state.tree.cached]
        self.runner.keep(state.seq, path, settle=len(path))
        state.outputs = {TRUNK: state.outputs[path[-1]]} if path else _at_trunk(state)
        state.trunk += len(path)
        state.tree = Tree()

    def rewind(self, row: RequestState, length: int) -> None:
        """The last token that stays is scored again, since only the newest logits are kept."""
        state = self.states.get(row)
        if state is None or not length:
            return self.release(row)
        if state.trunk >= length:
            state.trunk, state.outputs = length - 1, {}
        self.runner.truncate(state.seq, state.trunk)
        state.outputs, state.tree = _at_trunk(state), Tree()

    def release(self, row: RequestState) -> None:
        if state := self.states.pop(row, None):
            self.runner.free(state.seq)

    def _prefill(self, rows: Sequence[RequestState]) -> None:
        seqs, output = prefill(self.runner, rows, self._prompt)
        for row, seq, logits in zip(rows, seqs, output.logits, strict=True):
            self.states[row] = DraftState(row, seq, {TRUNK: logits})

    def _decode(self, states: Sequence[DraftState]) -> None:
        result = self.runner.decode([DecodeItem.of(state.seq, state.tree) for state in states])
        for state, start in zip(states, result.starts, strict=True):
            for at, node in enumerate(range(state.tree.cached, len(state.tree)), start):
                state.outputs[node] = result.output.logits[at]
            state.tree.cached = len(state.tree)


def _at_trunk(state: DraftState) -> dict[int, Tensor]:
    return {node: output for node, output in state.outputs.items() if node == TRUNK}
