"""The target's answers with their hidden states, recorded while it decodes and stored in shards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import Guess, Proposer, Verification
from mmdecode.core.method import Drafter
from mmdecode.core.state import RequestState
from mmdecode.speculative.msd import emitted_states, prompt_states
from mmdecode.utils.files import write_tensors


@dataclass(frozen=True)
class Sample:
    """T tokens: a prompt, then all of its answer."""

    ids: Tensor  # [T]
    visual: Tensor  # [T] bool
    images: Tensor  # [visual tokens, d] their embeddings
    states: Tensor  # [T - 1, d] last hidden states; state i chose token i + 1
    answered: Tensor  # [] length of the answer


class Recorder(Drafter, Proposer):
    """Sits in the drafter's slot to see every pass, and drafts nothing."""

    size = 1

    def __init__(self) -> None:
        self.samples: list[Sample] = []

    def prompt_taps(self, depth: int) -> tuple[int, int]:
        return 0, depth

    def drafting(self, engine: MethodContext) -> Proposer:
        return self

    def draft(self, rows: Sequence[RequestState], limit: int) -> list[list[Guess]]:
        return [[] for _ in rows]

    def observe(self, rows: Sequence[RequestState], verdict: Verification) -> None:
        for row in rows:
            if self not in row.state:
                embeds, states, layout = prompt_states(row.prefills[0])
                row.state[self] = (layout, embeds[layout.visual], [states[:-1]])
            layout, images, states = row.state[self]
            states.append(emitted_states(row, verdict).clone())
            if row.finished and len(row.tokens) > 2:
                ids = torch.cat([layout.ids, torch.tensor(row.tokens)])
                visual = torch.cat([layout.image >= 0, torch.zeros(len(row.tokens), dtype=torch.bool)])
                images, states = (values.to("cpu", torch.bfloat16) for values in (images, torch.cat(states)))
                self.samples.append(Sample(ids, visual, images, states, torch.tensor(len(row.tokens))))


def save_shard(samples: Sequence[Sample], path: Path) -> None:
    tensors = {
        f"{n}.{item.name}": getattr(sample, item.name) for n, sample in enumerate(samples) for item in fields(Sample)
    }
    write_tensors(path, tensors)


def load_shard(path: Path) -> list[Sample]:
    """The tensors are mapped, not read, so the data may be larger than memory."""
    tensors, names = load_file(path), [item.name for item in fields(Sample)]
    return [Sample(*(tensors[f"{n}.{name}"] for name in names)) for n in range(len(tensors) // len(names))]
