"""MAR's diffusion head, and the chain of steps by which it draws one continuous token from a conditioning vector."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode.adapters.generators.packing import linear_kernel, pack
from mmdecode.runner.kernels.linears import PLAIN

TIMESTEPS = 1000  # in training
_HOISTED_BYTES = 2**25  # of modulations computed at once


class Step(NamedTuple):
    """The constants of one denoising step, or of one step per token."""

    from_state: Tensor  # the clean token is from_state * x - from_noise * noise
    from_noise: Tensor
    of_clean: Tensor  # the next state's mean is of_clean * clean + of_state * x
    of_state: Tensor
    middle: Tensor  # its log deviation is middle + spread * v, for the head's variance coefficient v
    spread: Tensor

    def gaussian(self, state: Tensor, clean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log deviation of the next state."""
        mean = torch.addcmul(self.of_state * state, self.of_clean, clean)
        return mean, torch.addcmul(self.middle, self.spread, variance)


class Schedule:
    """The cosine schedule, respaced to `steps`. Sampling runs from step `steps - 1` down to 0."""

    def __init__(self, steps: int, device: torch.device) -> None:
        fractions = torch.arange(TIMESTEPS + 1, dtype=torch.float64, device="cpu") / TIMESTEPS
        curve = ((fractions + 0.008) / 1.008 * math.pi / 2).cos() ** 2
        times = torch.linspace(0, TIMESTEPS - 1, steps, dtype=torch.float64, device="cpu").round().long()
        signal = (curve[1:] / curve[:-1]).clamp(min=0.001).cumprod(0)[times]
        before = F.pad(signal[:-1], (1, 0), value=1.0)
        self.betas = 1 - signal / before
        narrow = self.betas * (1 - before) / (1 - signal)
        narrow[0] = narrow[1]
        columns = Step(
            signal.rsqrt(),
            (1 / signal - 1).sqrt(),
            self.betas * before.sqrt() / (1 - signal),
            (1 - before) * (1 - self.betas).sqrt() / (1 - signal),
            (self.betas.log() + narrow.log()) / 4,
            (self.betas.log() - narrow.log()) / 4,
        )
        self.times = times.to(device)
        self._table = torch.stack(list(columns), 1)[..., None].float().to(device)

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, step: int | Tensor) -> Step:
        return Step(*self._table[step].unbind(-2))


schedule = lru_cache(16)(Schedule)


def _modulation(width: int, vectors: int) -> nn.Module:
    return nn.Sequential(nn.SiLU(), nn.Linear(width, vectors * width))


def _mlp(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width))


class Head(nn.Module):
    """The network as it is stored and trained. `Denoiser` samples from it faster."""

    def __init__(self, channels: int, conditioning: int, width: int, depth: int) -> None:
        super().__init__()
        self.time_embed: Any = nn.ModuleDict({"mlp": _mlp(256, width)})
        self.cond_embed, self.input_proj = nn.Linear(conditioning, width), nn.Linear(channels, width)
        self.res_blocks: Any = nn.ModuleList(
            nn.ModuleDict(
                {
                    "in_ln": nn.LayerNorm(width, 1e-6),
                    "mlp": _mlp(width, width),
                    "adaLN_modulation": _modulation(width, 3),
                }
            )
            for _ in range(depth)
        )
        self.final_layer: Any = nn.ModuleDict(
            {"adaLN_modulation": _modulation(width, 2), "linear": nn.Linear(width, 2 * channels)}
        )

    def embed_times(self, times: Tensor) -> Tensor:
        angles = times[..., None].float() * (torch.arange(128, device=times.device) * (-math.log(10000) / 128)).exp()
        embeds: Tensor = self.time_embed.mlp(torch.cat([angles.cos(), angles.sin()], -1).to(self.input_proj.weight))
        return embeds

    def forward(self, state: Tensor, times: Tensor, conditions: Tensor) -> Tensor:
        """[..., 2 * channels]: the predicted noise, then the variance coefficient."""
        hidden, context = self.input_proj(state), self.embed_times(times) + self.cond_embed(conditions)
        for block in self.res_blocks:
            shift, scale, gate = block.adaLN_modulation(context).chunk(3, -1)
            hidden = hidden + gate * block.mlp(block.in_ln(hidden) * (1 + scale) + shift)
        shift, scale = self.final_layer.adaLN_modulation(context).chunk(2, -1)
        normed = F.layer_norm(hidden, hidden.shape[-1:], eps=1e-6)
        output: Tensor = self.final_layer.linear(normed * (1 + scale) + shift)
        return output


class Denoiser:
    """A head split in two. Its modulations do not depend on the state, so they leave the sequential loop, and take
    60% of the weights with them. `bound` clips the predicted clean token, for tokens that are pixels."""

    def __init__(self, head: Head, bound: float | None = None, compile: bool = False) -> None:
        self.head, self.bound, self.compiled, self.width = head, bound, compile, head.input_proj.out_features
        kernel = PLAIN if compile else linear_kernel([part for part in head.modules() if isinstance(part, nn.Linear)])
        self.name = f"hoisted/{'compiled' if compile else kernel}"
        self.modulate = pack(kernel, *(part.adaLN_modulation[1] for part in (*head.res_blocks, head.final_layer)))
        self.outputs = (3 * len(head.res_blocks) + 2) * self.width
        self._blocks = [(b.in_ln, pack(kernel, b.mlp[0]), pack(kernel, b.mlp[2])) for b in head.res_blocks]
        self._first, self._last = pack(kernel, head.input_proj), pack(kernel, head.final_layer.linear)
        self._predict = _compiled_predict() if compile else Denoiser.predict

    def predict(self, state: Tensor, modulation: Tensor) -> Tensor:
        vectors = modulation.split(self.width, -1)
        hidden = self._first(state.to(modulation.dtype))
        for index, (norm, up, down) in enumerate(self._blocks):
            shift, scale, gate = vectors[3 * index : 3 * index + 3]
            hidden = torch.addcmul(hidden, gate, down(F.silu(up(torch.addcmul(shift, norm(hidden), scale + 1)))))
        normed = F.layer_norm(hidden, (self.width,), eps=1e-6)
        return self._last(torch.addcmul(vectors[-2], normed, vectors[-1] + 1)).float()

    def __call__(self, state: Tensor, modulation: Tensor) -> Tensor:
        """`Head.forward` for `state` [..., channels], under each branch's `modulation` [branches, ..., outputs]."""
        return self._predict(self, state, modulation)


@cache
def _compiled_predict() -> Callable[[Denoiser, Tensor, Tensor], Tensor]:
    return torch.compile(Denoiser.predict, fullgraph=True, dynamic=True)


class Trajectory(NamedTuple):
    """How n chains ended."""

    tokens: Tensor  # [n, channels], which is also the mean of the last step: it adds no noise
    log_deviation: Tensor  # [n, channels] of the last step
    earlier: Tensor  # [n, channels] the sum of the log deviations of all steps before it


@dataclass(frozen=True)
class Chain:
    """The denoising of n tokens. Its arithmetic is float32, because the first step multiplies errors by 316."""

    denoiser: Denoiser
    schedule: Schedule
    conditions: Tensor  # [branches, n, d]: conditional, then unconditional if guided
    guidance: Tensor  # [n, 1]
    temperature: float

    def modulations(self) -> Iterator[Tensor]:
        """[branches, n, outputs] for each step, in the order of sampling."""
        head = self.denoiser.head
        conditions, times = head.cond_embed(self.conditions), head.embed_times(self.schedule.times.flip(0))
        size = conditions[..., 0].numel() * self.denoiser.outputs * conditions.element_size()
        for some in times.split(max(1, _HOISTED_BYTES // size)):
            yield from self.denoiser.modulate(F.silu(some[:, None, None] + conditions))

    def estimate(self, step: Step, state: Tensor, modulation: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted clean token and variance coefficient, shaped like `state` [..., n, channels]."""
        noises, variances = self.denoiser(state, modulation).chunk(2, -1)
        noise = noises[0] if len(noises) == 1 else torch.lerp(noises[1], noises[0], self.guidance)
        clean, bound = step.from_state * state - step.from_noise * noise, self.denoiser.bound
        return clean if bound is None else clean.clamp_(-bound, bound), variances[0]

    def run(self, noise: Tensor) -> Trajectory:
        """`noise` [steps, n, channels] holds each step's own; step 0 takes none, so its entry is the first state."""
        state, earlier = noise[0], torch.zeros_like(noise[0])
        for index, modulation in zip(reversed(range(len(self.schedule))), self.modulations(), strict=True):
            step = self.schedule[index]
            state, log_deviation = step.gaussian(state, *self.estimate(step, state, modulation))
            if index:
                earlier += log_deviation
                state.addcmul_(log_deviation.exp(), noise[index], value=self.temperature)
        return Trajectory(state, log_deviation, earlier)
