"""A second, smaller model that follows the target's requests, on a runner of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from mmdecode.core.host import send
from mmdecode.core.model import Adapter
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
    outputs: dict[int, tuple[Tensor, Tensor]]  # per scored node: logits and last state
    trunk: int = 0  # generated tokens that are settled
    tree: Tree = field(default_factory=Tree)

    def node(self, tokens: Sequence[int]) -> int:
        """The node that ends these generated tokens, created if need be."""
        return self.tree.grow(tokens[self.trunk :])

    def position(self, node: int) -> int:
        """Index in the output of the token that `node` holds."""
        return self.trunk + self.tree.depth(node)


Node = tuple[DraftState, int]


class DraftRunner:
    """`inputs`, if given, turns new nodes and their tokens' embeddings [n, d] into the first layer's input."""

    def __init__(
        self,
        adapter: Adapter,
        prompt: Callable[[RequestState], EmbeddedPrompt],
        inputs: Callable[[Sequence[Node], Tensor], Tensor] | None = None,
    ) -> None:
        self.adapter = adapter
        self.runner = LayerRunner(adapter, adapter.runtime())
        self.states: dict[RequestState, DraftState] = {}
        self._prompt = prompt
        self._inputs = inputs

    def join(self, rows: Sequence[RequestState]) -> list[DraftState]:
        """The rows' states. A prompt is prefilled only when first needed, so a one-word answer costs nothing."""
        if new := [row for row in dict.fromkeys(rows) if row not in self.states]:
            self._prefill(new)
        return [self.states[row] for row in rows]

    def logits(self, nodes: Sequence[Node]) -> Tensor:
        """[nodes, vocabulary], after one pass over whatever of their trees has not been scored yet."""
        if grown := [state for state in dict(nodes) if state.tree.cached < len(state.tree)]:
            self._decode(grown)
        return torch.stack([state.outputs[node][0] for state, node in nodes]).float()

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
        depth = self.runner.runtime.depth
        prompts = [PromptState(partial(self._prompt, row), depth, self.runner) for row in rows]
        lengths = [len(prompt.prefix) for prompt in prompts]
        items = [
            PrefillItem(self.runner.create(), prompt, length, row.request.max_new_tokens)
            for row, prompt, length in zip(rows, prompts, lengths, strict=True)
        ]
        try:
            output = self.runner.prefill(items).output
        except Exception:
            for item in items:
                self.runner.free(item.seq)
            raise
        for row, item, logits, last in zip(rows, items, output.logits, output.states[depth], strict=True):
            self.states[row] = DraftState(row, item.seq, {TRUNK: (logits, last)})

    def _decode(self, states: Sequence[DraftState]) -> None:
        items = [DecodeItem.of(state.seq, state.tree) for state in states]
        if self._inputs is not None:
            nodes = [(state, node) for state in states for node in range(state.tree.cached, len(state.tree))]
            pairs = send(
                [(state.tree.tokens[node], state.position(node)) for state, node in nodes], self.adapter.device
            )
            inputs = self._inputs(nodes, self.adapter.embed(*pairs.T)).split([len(item.inputs) for item in items])
            items = [replace(item, inputs=own) for item, own in zip(items, inputs, strict=True)]
        result = self.runner.decode(items)
        logits, lasts = result.output.logits, result.output.states[self.runner.runtime.depth]
        for state, start in zip(states, result.starts, strict=True):
            for at, node in enumerate(range(state.tree.cached, len(state.tree)), start):
                state.outputs[node] = (logits[at], lasts[at])
            state.tree.cached = len(state.tree)


def _at_trunk(state: DraftState) -> dict[int, tuple[Tensor, Tensor]]:
    return {node: output for node, output in state.outputs.items() if node == TRUNK}
