"""The loop of distilled students: each step draws all tokens from some point on, from the same noise."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mmdecode.adapters.generators.base import DistilledGenerator
from mmdecode.core import noise


def student_noise(generator: DistilledGenerator, seeds: Sequence[int]) -> Tensor:
    shape = (generator.length, generator.codebook.shape[1])
    return noise.normal([noise.derive(seed, "student") for seed in seeds], shape, generator.device)


def student_steps(generator: DistilledGenerator, labels: Tensor, gaussian: Tensor, steps: int) -> Iterator[Tensor]:
    """The vectors [pictures, length, channels] after each step, from `gaussian` noise of that shape."""
    vectors, split = gaussian, generator.split
    for start in (0, generator.restart)[:steps]:
        kept = vectors[:, :start]
        logits, free = generator.predict(labels, torch.cat([kept, gaussian[:, start:]], 1), start)
        codes = generator.codebook[logits[:, start:split].argmax(-1)]
        vectors = torch.cat([kept, codes, free[:, max(start, split) :]], 1)
        yield vectors
