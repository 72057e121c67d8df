from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import Guess, Proposer, Verification
from mmdecode.core.method import Drafter
from mmdecode.core.model import Adapter, Feature, Runtime
from mmdecode.core.prompt import EmbeddedPrompt, Layout
from mmdecode.core.scores import Pick
from mmdecode.core.state import RequestState, Segment
from mmdecode.core.tree import TRUNK
from mmdecode.errors import require
from mmdecode.runner.kernels.linears import PLAIN, best_kernel, fuse
from mmdecode.runner.runtimes import choose_runtime
from mmdecode.runner.stack import Stack
from mmdecode.speculative.checkpoint import Checkpoint
from mmdecode.speculative.draft_runner import DraftRunner, Node
from mmdecode.speculative.dynamic_tree import grow
from mmdecode.speculative.network import Network, VisualMode


@dataclass(frozen=True, eq=False)
class MSD(Drafter):
    """Multimodal Speculative Decoding: draft with one trained layer that reads the target's hidden states.

    Lin et al., 2025, arXiv 2505.14260. `path` is a folder or hub name, made by `mmdecode train-drafter` or in the
    layout of the authors' checkpoints. `visual` is how the drafter sees the image; by default, as it was trained
    (raw for the authors'). `depth` and `top_k` bound the tree, and `nodes` fixes its size. Unlike the authors' code
    it verifies with shared noise, so sampled output too is the same as without it.
    """

    needs = frozenset({Feature.EMBEDDINGS})

    path: str
    nodes: int | None = None
    visual: Literal["raw", "pooled", "absent"] | None = None
    depth: int = 6
    top_k: int = 10
    _bound: WeakKeyDictionary[nn.Module, _Parts] = field(default_factory=WeakKeyDictionary, init=False, repr=False)

    def __post_init__(self) -> None:
        require(self.nodes is None or self.nodes in range(1, 257), "MSD's nodes must be from 1 to 256.")
        require(self.visual in (None, *get_args(VisualMode)), "MSD's visual must be raw, pooled or absent.")
        require(self.depth >= 1 and self.top_k >= 1, "MSD's depth and top_k must be 1 or more.")

    @property
    def size(self) -> int | None:
        return self.nodes

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint.load(os.fspath(self.path))

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        self.checkpoint.check(adapter, os.fspath(self.path))

    def prompt_taps(self, depth: int) -> tuple[int, int]:
        return 0, depth

    def drafting(self, engine: MethodContext) -> Proposer:
        target = VisionAdapter.of(engine.adapter)
        like = target.embed(*torch.zeros(2, 1, dtype=torch.long, device=target.device)).detach()
        bound = self._bound.get(target.model)
        if bound is None or (bound.network.fc.weight.device, bound.network.fc.weight.dtype) != (
            like.device,
            like.dtype,
        ):
            bound = self._bound[target.model] = _Parts(self.checkpoint, target, like)
        return _Predicting(self, bound, target)


class _Parts(nn.Module):
    """A drafter on its target's device, with the rows of the target's head that it drafts."""

    def __init__(self, checkpoint: Checkpoint, target: VisionAdapter, like: Tensor) -> None:
        super().__init__()
        self.network: Network = copy.deepcopy(checkpoint.network).to(like)
        self.ids = None if checkpoint.vocabulary is None else checkpoint.vocabulary.to(like.device)
        head = target.generator.get_output_embeddings()
        if checkpoint.vocabulary is not None:
            head = nn.Linear(like.shape[1], len(checkpoint.vocabulary), bias=False, device="meta")
            head.weight = nn.Parameter(head_rows(target, checkpoint.vocabulary).to(like), requires_grad=False)
        self.fc = fuse(best_kernel() if like.is_cpu and like.dtype == torch.float32 else PLAIN, [self.network.fc])
        self.stack = Stack(self.network.layers, nn.Identity(), head, self.network.rotary(), self.network.config)


def head_rows(target: VisionAdapter, ids: Tensor) -> Tensor:
    """[ids, d] of the target's head, read by running it, so that it may be quantised, offloaded or have a LoRA."""
    head, like = target.generator.get_output_embeddings(), target.embed(*ids[None, :1].to(target.device).expand(2, 1))
    if type(head) is nn.Linear and not head.weight.is_meta:
        return head.weight.detach()[ids.to(head.weight.device)]
    with torch.no_grad():
        basis = torch.eye(like.shape[1]).to(like).split(256)
        return torch.cat([head(rows[None])[0][:, ids] for rows in basis]).T.contiguous()


class _DraftAdapter(Adapter):
    depth = 1

    def __init__(self, parts: _Parts, target: Adapter) -> None:
        self.model, self.device, self.vocabulary = parts, target.device, target.vocabulary
        self._stack, self._target = parts.stack, target

    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        return choose_runtime(self._stack)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self._target.embed(tokens, positions)


def prompt_states(segment: Segment) -> tuple[Tensor, Tensor, Layout]:
    """The embeddings, last states and layout of the prompt tokens that went through the whole decoder."""
    first, last = segment.computed[0], segment.computed[-1]
    places = torch.zeros(int(first.origin.max()) + 1, dtype=torch.long)
    places[first.origin] = torch.arange(len(first))
    embeds = segment.states[0][places[last.origin]]
    return embeds, segment.states[segment.depth].to(embeds), last


def emitted_states(row: RequestState, verdict: Verification) -> Tensor:
    """[n, d]: the last states from which a pass chose this row's n newest tokens."""
    picks = [Pick(row, node) for node in verdict.paths[row] or [TRUNK]]
    return verdict.scores.hidden(picks, row.engine.runtime.depth)


@dataclass
class _Known:
    """What the target has told of one request."""

    prompt: tuple[Tensor, Tensor, Layout] | None  # until the drafter has read it
    states: list[Tensor] = field(default_factory=list)  # by output position: the state that chose that token
    read: int = 0  # tokens that the drafter has taken in with their true states


class _Predicting(Proposer):
    def __init__(self, method: MSD, parts: _Parts, target: Adapter) -> None:
        self.method = method
        self.parts = parts
        self.runner = DraftRunner(_DraftAdapter(parts, target), self._prefix, self._inputs)
        self.known: dict[RequestState, _Known] = {}

    def _prefix(self, row: RequestState) -> EmbeddedPrompt:
        known, network = self.known[row], self.parts.network
        assert known.prompt is not None
        embeds, states, layout = known.prompt
        known.prompt = None
        mode = self.method.visual or network.shape.visual
        slots = network.slots(embeds, states, layout.image >= 0, mode, row.image_key("msd"))
        slots = slots if len(slots) else torch.zeros_like(embeds)  # a prompt of one token has no slot
        return EmbeddedPrompt(Layout.text(torch.zeros(len(slots), dtype=torch.long)), slots)

    def _inputs(self, nodes: Sequence[Node], embeds: Tensor) -> Tensor:
        """An emitted token comes with the target's true state, and a guess with its parent's predicted one."""
        states = []
        for draft, node in nodes:
            true, position = self.known[draft.row].states, draft.position(node)
            states.append(true[position] if position < len(true) else draft.outputs[draft.tree.parents[node]][1])
        return self.parts.fc(torch.cat([embeds, torch.stack(states)], -1))

    def draft(self, rows: Sequence[RequestState], limit: int) -> list[list[Guess]]:
        for row in rows:
            self.known[row].read = len(row.tokens)
        method = self.method
        return grow(self.runner, rows, limit, method.depth, method.top_k, not method.nodes, self.parts.ids)

    def observe(self, rows: Sequence[RequestState], verdict: Verification) -> None:
        for row in rows:
            if row not in self.known:
                self.known[row] = _Known(prompt_states(row.prefills[0]))
            self.known[row].states += emitted_states(row, verdict).clone()
            self.runner.follow(row, row.tokens[: self.known[row].read])

    def rewind(self, row: RequestState, length: int) -> None:
        if not length:
            return self.release(row)
        known = self.known[row]
        del known.states[length:]
        known.read = min(known.read, length)
        self.runner.rewind(row, length)

    def release(self, row: RequestState) -> None:
        self.known.pop(row, None)
        self.runner.release(row)
