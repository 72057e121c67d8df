"""The target's answers with their hidden states, recorded while it decodes and stored in shards."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import Guess, Proposer, Verification
from mmdecode.core.method import Drafter
from mmdecode.core.prompt import Layout
from mmdecode.core.state import RequestState
from mmdecode.speculative.target_states import TargetText, emitted_states, prompt_text
from mmdecode.utils.files import write_tensors

_SHORTEST = 3  # tokens of an answer that there is something to learn from


@dataclass(frozen=True)
class Sample:
    """T tokens: a prompt, then all of its answer."""

    ids: Tensor  # [T]
    visual: Tensor  # [T] bool
    images: Tensor  # [visual tokens, d] their embeddings
    states: Tensor  # [T - 1, d] last hidden states; state i chose token i + 1
    answered: Tensor  # [] length of the answer
    # What only other people's drafters read. It is never stored.
    tapped: Tensor | None = None  # [T - 1, taps * d]
    places: Tensor | None = None  # [T, 1 + axes]: each token's index before any was dropped, and its position

    @property
    def nbytes(self) -> int:
        return sum(own.nbytes for own in vars(self).values() if own is not None)

    @property
    def layout(self) -> Layout:
        """Of all tokens but the last, which has no state."""
        layout = replace(Layout.text(self.ids), image=self.visual.long() - 1)
        if self.places is not None:
            layout = replace(layout, origin=self.places[:, 0], positions=self.places[:, 1:])
        return layout.select(slice(-1))


_STORED = [item.name for item in fields(Sample) if item.default is not None]


@dataclass
class _Recording:
    layout: Layout
    images: Tensor
    prompt: Tensor  # [prompt tokens - 1, width] states
    answer: list[Tensor] = field(default_factory=list)  # per token, [width]


class Recorder(Drafter, Proposer):
    """Sits in the drafter's slot to see every pass, and drafts nothing. It keeps the last states, and any `tapped`."""

    reputation = "recorder"

    def __init__(self, tapped: Sequence[int] = ()) -> None:
        self.tapped = tuple(tapped)
        self.samples: list[Sample] = []

    def taps(self, depth: int) -> Collection[int]:
        return {depth, *self.tapped}

    def prompt_taps(self, depth: int) -> Collection[int]:
        return {0, depth, *self.tapped}

    def drafting(self, engine: MethodContext) -> Proposer:
        return self

    def draft(self, rows: Sequence[RequestState], limit: int) -> list[list[Guess]]:
        return [[] for _ in rows]

    def observe(self, rows: Sequence[RequestState], verdict: Verification) -> None:
        layers = (rows[0].engine.adapter.depth, *self.tapped)
        for row, states in zip(rows, emitted_states(rows, verdict, layers), strict=True):
            if self not in row.state:
                row.state[self] = _begin(prompt_text(row.prefills[0], layers))
            row.state[self].answer += states.unbind()

    def rewind(self, row: RequestState, length: int) -> None:
        del row.state[self].answer[length:]

    def release(self, row: RequestState) -> None:
        is_whole = row.error is None and row.stats.finish_reason in ("end", "stop", "length")
        if is_whole and self in row.state and len(row.tokens) >= _SHORTEST:
            self.samples.append(self._sample(row.state[self], row.tokens))

    def _sample(self, recording: _Recording, tokens: Sequence[int]) -> Sample:
        layout, size = recording.layout, recording.images.shape[1]
        states = torch.cat([recording.prompt, _narrow(torch.stack(recording.answer))])
        places = torch.cat([layout.origin[:, None], layout.positions], 1)
        last = torch.tensor([int(layout.origin[-1]), *[layout.next_position - 1] * layout.positions.shape[1]])
        return Sample(
            ids=torch.cat([layout.ids, torch.tensor(tokens)]),
            visual=torch.cat([layout.image >= 0, torch.zeros(len(tokens), dtype=torch.bool)]),
            images=recording.images,
            states=states[:, :size].contiguous(),
            answered=torch.tensor(len(tokens)),
            tapped=states[:, size:].contiguous() if self.tapped else None,
            places=torch.cat([places, last + torch.arange(1, len(tokens) + 1)[:, None]]),
        )


def _narrow(values: Tensor) -> Tensor:
    return values.to("cpu", torch.bfloat16)


def _begin(prompt: TargetText) -> _Recording:
    return _Recording(prompt.layout, _narrow(prompt.embeds[prompt.layout.visual]), _narrow(prompt.states[:-1]))


def save_shard(samples: Sequence[Sample], path: Path) -> None:
    write_tensors(path, {f"{n}.{name}": getattr(own, name) for n, own in enumerate(samples) for name in _STORED})


def load_shard(path: Path) -> list[Sample]:
    """The tensors are mapped, not read, so the data may be larger than memory."""
    tensors = load_file(path)
    return [Sample(*(tensors[f"{n}.{name}"] for name in _STORED)) for n in range(len(tensors) // len(_STORED))]
