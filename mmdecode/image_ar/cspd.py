import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mmdecode.adapters.generators.base import MaskedGenerator
from mmdecode.adapters.generators.denoiser import Denoiser, Trajectory
from mmdecode.core import checks, noise
from mmdecode.errors import MMDecodeError, UnsupportedError, require
from mmdecode.image_ar.denoising import log_density
from mmdecode.image_ar.masked import Canvas, Filler, Iteration, Sampling

_PROPOSALS = 100


def log_ratio(target: Trajectory, draft: Trajectory, tolerance: float) -> Tensor:
    """[n]: the logarithm of the ratio by which the drafted tokens are accepted."""
    distance = ((draft.tokens - target.tokens) / target.log_deviation.exp()).square()  # from its own mean, it is 0
    spread = target.earlier - draft.earlier + draft.log_deviation - target.log_deviation
    return (spread - distance / (2 * tolerance**2)).sum(-1)


def resample(target: Trajectory, draft: Trajectory, normal: Tensor, uniform: Tensor) -> Tensor:
    """[n, c] replacements: the first of the proposals `normal` [tries, n, c] that `uniform` [tries, n] accepts."""
    proposals = target.tokens + target.log_deviation.exp() * normal
    excess = log_density(proposals, draft.tokens, draft.log_deviation) - (target.earlier - draft.earlier).sum(-1)
    accepted = uniform < -torch.expm1(excess - log_density(proposals, target.tokens, target.log_deviation))
    first = torch.take_along_dim(proposals, accepted.byte().argmax(0)[None, :, None], 0)[0]
    return torch.where(accepted.any(0)[:, None], first, target.tokens)


@dataclass(frozen=True, eq=False)
class CSpD(Filler):
    """Approximate. Continuous speculative decoding: a small MAR drafts several iterations, and the large one checks
    them in one pass.

    Wang et al. 2024, arXiv 2411.11925. `draft` is a checkpoint's name or a loaded painter. The large model fills the
    first share `prefill` of the iterations alone, and then checks every `gamma`. Both heads follow the same noise.
    `tolerance` widens the acceptance test, as in the authors' code. The result does not follow the large model's
    distribution, since that never sees the drafts it is checking. Where 100 proposals fail to replace a rejected
    token, this takes the large model's own, and the authors' code the zero vector.
    """

    approximate: ClassVar[bool] = True

    draft: str | Any = "jadechoghari/mar"
    gamma: int = 8
    prefill: float = 0.15
    tolerance: float = 42.0
    _drafts: WeakKeyDictionary[MaskedGenerator, MaskedGenerator] = field(
        default_factory=WeakKeyDictionary, init=False, repr=False
    )

    def __post_init__(self) -> None:
        checks.count(self, "gamma", high=256)
        checks.number(self, "prefill", high=1)
        checks.positive(self, "tolerance")

    def _draft(self, target: MaskedGenerator) -> MaskedGenerator:
        if isinstance(self.draft, str | os.PathLike):
            if target not in self._drafts:
                self._drafts[target] = target.sibling(os.fspath(self.draft))
            return self._drafts[target]
        draft = getattr(self.draft, "generator", self.draft)
        if not isinstance(draft, MaskedGenerator):
            raise MMDecodeError("CSpD's draft must be a MAR: its name, or what mm.load made of it.")
        return draft

    def accept(self, sampling: Sampling) -> None:
        if sampling.sampler is not None:
            raise UnsupportedError(f"CSpD aligns the denoising steps that {sampling.sampler.name} skips. Use one.")
        target, draft = sampling.generator, self._draft(sampling.generator)
        for name in ("grid", "channels", "classes", "device"):
            ours, theirs = getattr(target, name), getattr(draft, name)
            require(ours == theirs, f"CSpD's two models differ in {name}: the draft has {theirs}, the target {ours}.")

    def fill(self, canvas: Canvas) -> Iterator[int]:
        draft = self._draft(canvas.sampling.generator)
        denoiser = draft.denoiser(canvas.sampling.denoiser.compiled)
        iterations = canvas.sampling.iterations
        alone = int(self.prefill * len(iterations))
        yield from canvas.fill(iterations[:alone])
        for index in range(alone, len(iterations), self.gamma):
            group = iterations[index : index + self.gamma]
            self._verify(canvas, group, _propose(canvas, group, draft, denoiser))
            yield group[-1].stop

    def _verify(self, canvas: Canvas, group: Sequence[Iteration], draft: Trajectory) -> None:
        start, stop, steps = group[0].start, group[-1].stop, canvas.sampling.steps
        target = canvas.chain(group, canvas.conditions(start)).run(canvas.noise(start, stop, steps))
        uniform = noise.uniform(canvas.keys(start, stop, "test"), 1 + _PROPOSALS, canvas.device).T
        normal = noise.normal(canvas.keys(start, stop, "proposal"), (_PROPOSALS, draft.tokens.shape[1]), canvas.device)
        accepted = uniform[0].log() < log_ratio(target, draft, self.tolerance)
        replacements = resample(target, draft, normal.transpose(0, 1), uniform[1:])
        canvas.put(start, stop, torch.where(accepted[:, None], draft.tokens, replacements))
        canvas.count("head_calls", steps)
        canvas.count("drafted", stop - start)
        canvas.count("accepted", accepted.view(-1, stop - start).sum(1))


def _propose(canvas: Canvas, group: Sequence[Iteration], draft: MaskedGenerator, denoiser: Denoiser) -> Trajectory:
    """Let the small model fill a group of iterations. Returns their trajectories, picture after picture."""
    parts = []
    for iteration in group:
        start, stop, _ = iteration
        chain = canvas.chain([iteration], canvas.conditions(start, generator=draft), denoiser)
        trajectory = chain.run(canvas.noise(start, stop, canvas.sampling.steps))
        canvas.put(start, stop, trajectory.tokens)
        canvas.count("draft_passes", 1)
        parts.append(torch.stack(list(trajectory)).unflatten(1, (-1, stop - start)))
    return Trajectory(*torch.cat(parts, 2).flatten(1, 2))
