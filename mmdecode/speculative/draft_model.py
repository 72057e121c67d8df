from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from mmdecode.adapters import adapt, families, unwrap
from mmdecode.adapters.text import TextAdapter
from mmdecode.adapters.tiles import TiledAdapter
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import MOST_NODES, Guess, Proposer, Verification
from mmdecode.core.method import Drafter
from mmdecode.core.model import Adapter
from mmdecode.core.notation import is_plain, outline
from mmdecode.core.prompt import Prompt, Visual
from mmdecode.core.state import RequestState
from mmdecode.errors import MMDecodeError, UnsupportedError
from mmdecode.runner.layer_spec import NeedsOwnForward
from mmdecode.speculative.draft_runner import DraftRunner, Node
from mmdecode.speculative.dynamic_tree import LevelGrower, Tip, TreeBounds, is_sized

_STAKE = 0.03  # of a request's time so far, which may be risked on showing its images to the small model


@dataclass(frozen=True, eq=False)
class DraftModel(Drafter):
    """Draft with a smaller model that has the same tokenizer: a VLM, which sees the image, or a text model.

    Leviathan et al., ICML 2023, arXiv 2211.17192, with a tree and shared noise. `model` is a hub name, a folder or
    a loaded model. It pays only if that model is several times cheaper per step, and its image encoder is cheap.
    Unless `nodes` is given, a VLM therefore waits until reading the image would add little to the request's time.
    """

    model: str | Any
    nodes: int | None = None
    depth: int = 4
    top_k: int = 3
    _loaded: dict[Any, VisionAdapter | TextAdapter] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        checks.count(self, "nodes", high=MOST_NODES, optional=True)
        checks.count(self, "depth")
        checks.count(self, "top_k")

    @property
    def size(self) -> int | None:
        return self.nodes

    def small(self, target: VisionAdapter) -> VisionAdapter | TextAdapter:
        place = (target.device, target.model.dtype)
        if place not in self._loaded:
            model = _load(os.fspath(self.model), *place) if isinstance(self.model, str | os.PathLike) else self.model
            if hasattr(model, "ask"):  # what `mm.load` returns brings its own processor
                self._loaded[place] = model.adapter
            elif getattr(getattr(unwrap(model), "config", None), "model_type", None) in families():
                self._loaded[place] = adapt(model)
            else:
                self._loaded[place] = TextAdapter(unwrap(model))
        return self._loaded[place]

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        target = VisionAdapter.of(adapter)
        small = self.small(target)
        if isinstance(small, VisionAdapter) and not (target.embeds_prompts and small.embeds_prompts):
            raise UnsupportedError(
                f"{self.name} can show the images to a small model only if both models have an adapter. "
                "Use a text model with the same tokenizer, or NGram."
            )
        tokenizer = (small.processor if isinstance(small, VisionAdapter) else small).tokenizer
        # A sample, and not all of it: a VLM's tokenizer adds image markers to that of its text model.
        ids = list(range(0, len(tokenizer), len(tokenizer) // 200 + 1))
        theirs, ours = (own.convert_ids_to_tokens(ids) for own in (tokenizer, target.processor.tokenizer))
        if sum(a == b for a, b in zip(theirs, ours, strict=True)) < 0.9 * len(ids):
            raise UnsupportedError(f"{self.name} needs a small model with the same tokenizer as the target.")

    def drafting(self, engine: MethodContext) -> Proposer:
        return Following(self, engine)


def _load(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    try:
        seeing = AutoConfig.from_pretrained(name, trust_remote_code=False).model_type in families()
        kind = AutoModelForImageTextToText if seeing else AutoModelForCausalLM
        return kind.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(device)
    except (OSError, ValueError) as error:
        raise MMDecodeError(f"Cannot load the draft model {name!r}: {error}") from error


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


class _Levels:
    def __init__(self, runner: DraftRunner, rows: Sequence[RequestState]) -> None:
        self.runner = runner
        self.nodes: list[Node] = [(state, state.node(state.row.tokens)) for state in runner.join(rows)]

    def roots(self) -> Tensor:
        return self.runner.logits(self.nodes)

    def below(self, tips: Sequence[Tip]) -> Tensor:
        parents = [self.nodes[tip.parent] for tip in tips]
        self.nodes = [
            (state, state.tree.add(node, tip.token)) for (state, node), tip in zip(parents, tips, strict=True)
        ]
        return self.runner.logits(self.nodes)


class Following(Proposer):
    def __init__(self, method: DraftModel, engine: MethodContext) -> None:
        self.method, self.target = method, VisionAdapter.of(engine.adapter)
        self.small = method.small(self.target)
        try:
            self.runner = DraftRunner(self.small, lambda row: self.small.prefix(self._prompt(row)))
        except NeedsOwnForward as obstacle:
            raise UnsupportedError(
                f"{method.name}'s small model cannot score trees: {obstacle}. Use another small model, or NGram."
            ) from None
        bounds = TreeBounds(method.depth, method.top_k, thrifty=not is_sized(engine))
        self.grower = LevelGrower(bounds, self.small.device, engine.prices)
        self.reputation = outline(method) if is_plain(method.model) else None
        self._price = 0.0  # of the small model's first token for an image, as a share of the target's
        if isinstance(small := self.small, VisionAdapter):
            parts = ((small.encoder, self.target.encoder), (small.decoder, self.target.decoder))
            self._price = max(_size(ours) / _size(theirs) for ours, theirs in parts)

    def _prompt(self, row: RequestState) -> Prompt:
        """The same text, with each image prepared by the small model's own processor, or left out."""
        ids, images = list(row.prompt.ids), list[Visual]()
        for number, span in reversed(list(enumerate(self.target.spans(row.prompt)))):
            ids[span] = []
            if isinstance(self.small, VisionAdapter):
                visual = row.prompt.images[number]
                message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}
                # Such a processor scales up to many tiles unless it is told how much the target saw.
                side = max(self.target.canvas(visual).shape[1:]) if isinstance(self.small, TiledAdapter) else None
                own = self.small.chat([message], [self.target.image(visual)], side)
                ids[span.start : span.start] = own.ids[self.small.spans(own)[0]]
                images.insert(0, own.images[0])
        known = [token for token in ids if token < self.small.vocabulary or token in self.small.placeholders]
        prompt = replace(row.prompt, ids=tuple(known or [0]), images=tuple(images))
        return self.small.reworded(prompt) if isinstance(self.small, VisionAdapter) else prompt

    def logits(self, places: Sequence[tuple[RequestState, Sequence[int]]]) -> Tensor:
        """The small model's logits after each row's given output, over its own vocabulary."""
        states = self.runner.join([row for row, _ in places])
        return self.runner.logits([(own, own.node(tokens)) for own, (_, tokens) in zip(states, places, strict=True)])

    def draft(self, rows: Sequence[RequestState], limit: int) -> list[list[Guess]]:
        ready = [row for row in rows if self._ready(row)]
        trees = self.grower.grow(_Levels(self.runner, ready), ready, limit)
        drafts = dict(zip(ready, trees, strict=True))
        return [drafts.get(row, []) for row in rows]

    def _ready(self, row: RequestState) -> bool:
        if not self.grower.bounds.thrifty or row in self.runner.states or not row.prompt.images:
            return True
        return self._price * row.stats.first_token_seconds <= _STAKE * row.stats.seconds

    def observe(self, rows: Sequence[RequestState], verdict: Verification) -> None:
        for row in rows:
            self.runner.follow(row, row.tokens)

    def rewind(self, row: RequestState, length: int) -> None:
        self.runner.rewind(row, length)

    def release(self, row: RequestState) -> None:
        self.runner.release(row)
