from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import log

import torch
from torch import Tensor

from mmdecode.adapters.generators.denoiser import Chain
from mmdecode.core import checks, noise
from mmdecode.image_ar.masked import Sampler

_TABLE_BYTES = 2**29  # tokens are at different steps, so the modulations of all steps are held at once

Gaussian = tuple[Tensor, Tensor]  # mean and log deviation


def log_density(values: Tensor, mean: Tensor, log_deviation: Tensor) -> Tensor:
    """Of a diagonal Gaussian over the last axis, up to a constant."""
    return -(((values - mean) * (-log_deviation).exp()).square() / 2 + log_deviation).sum(-1)


def residual(target: Gaussian, draft: Gaussian, keys: Sequence[int]) -> Tensor:
    """[n, c] draws from max(P - Q, 0). Reflecting the draft would be cheaper, but is exact only at equal variance."""
    result = target[0].clone()
    pending = torch.arange(len(keys), device=result.device)
    for attempt in count():
        tries = 16 << min(attempt, 10)
        mean, log_deviation = (part[pending, None] for part in target)
        own = [noise.derive(keys[index], attempt) for index in pending.tolist()]
        proposals = mean + log_deviation.exp() * noise.normal(own, (tries, mean.shape[-1]), mean.device)
        log_ratio = log_density(proposals, *(part[pending, None] for part in draft))
        log_ratio -= log_density(proposals, mean, log_deviation)
        uniform = noise.uniform([noise.derive(key) for key in own], tries, mean.device)
        kept = ~(uniform <= log_ratio.exp())  # so that a NaN, from a model that has overflowed, ends the loop too
        result[pending] = torch.take_along_dim(proposals, kept.byte().argmax(1)[:, None, None], 1)[:, 0]
        pending = pending[~kept.any(1)]
        if not len(pending):
            break
    return result


def _rolled_out(state: Tensor, pulls: Tensor, keeps: Tensor) -> Tensor:
    """[1 + window, n, c]: `state`, and what each step makes of the one before, which is `pull + keep * state`."""
    path = [state]
    for pull, keep in zip(pulls, keeps, strict=True):
        path.append(torch.addcmul(pull, keep, path[-1]))
    return torch.stack(path)


@dataclass(frozen=True)
class SpeculativeDenoising(Sampler):
    """Draft several steps of MAR's diffusion head without the network, and check them in one call. It keeps the
    model's distribution, but not a seed's picture.

    After De Bortoli et al. 2025, arXiv 2501.05370. A draft assumes that the predicted clean token and variance stay
    as they last were. `window` is the number of steps in a call.
    """

    window: int = 8

    def __post_init__(self) -> None:
        checks.count(self, "window", high=100)

    def sample(self, chain: Chain, keys: Sequence[int], channels: int) -> tuple[Tensor, Tensor]:
        size = max(1, _TABLE_BYTES // (4 * len(chain.schedule) * len(chain.conditions) * chain.denoiser.outputs))
        parts = []
        for some in (slice(start, start + size) for start in range(0, len(keys), size)):
            own = replace(chain, conditions=chain.conditions[:, some], guidance=chain.guidance[some])
            parts.append(self._run(own, keys[some], channels))
        return torch.cat([tokens for tokens, _ in parts]), torch.cat([calls for _, calls in parts])

    def _run(self, chain: Chain, keys: Sequence[int], channels: int) -> tuple[Tensor, Tensor]:
        device, window = chain.guidance.device, self.window
        warmth = log(chain.temperature)
        table = torch.stack([*chain.modulations()][::-1], 1)  # [branches, steps, n, outputs]
        tokens = torch.arange(len(keys), device=device)
        ahead = torch.arange(window, device=device)[:, None]
        state = noise.normal(keys, (channels,), device)
        clean, variance = torch.zeros_like(state), torch.zeros_like(state)  # as they were last predicted
        at = torch.full_like(tokens, len(chain.schedule) - 1)  # each token's next step; negative when it is done
        calls = torch.zeros_like(tokens)
        for call in count():
            if not (active := at >= 0).any():
                break
            indices = (at - ahead).clamp(min=0)  # [window, n]
            steps = chain.schedule[indices]
            own = [noise.derive(key, call) for key in keys]

            # Draft a window of steps without the network.
            log_deviation = steps.middle + steps.spread * variance + warmth
            jitter = log_deviation.exp() * noise.normal(own, (window, channels), device).transpose(0, 1)
            states = _rolled_out(state, steps.of_clean * clean + jitter, steps.of_state)
            inputs, outputs = states[:-1], states[1:]
            draft = (outputs - jitter, log_deviation)

            # Check them all in one call. The last step adds no noise, so its draft is never right.
            cleans, variances = chain.estimate(steps, inputs, table[:, indices, tokens])
            mean, log_deviation = steps.gaussian(inputs, cleans, variances)
            target = (mean, log_deviation + warmth)
            uniform = noise.uniform([noise.derive(key) for key in own], window, device).T
            accepted = (uniform.log() < log_density(outputs, *target) - log_density(outputs, *draft)) & (indices > 0)

            # Go as far as the first rejected step, which is drawn anew.
            reached = accepted.long().cumprod(0).sum(0).clamp(max=window - 1)
            last = (reached, tokens)
            is_final = at == reached
            result = torch.where(is_final[:, None], mean[last], outputs[last])
            if rejected := (active & ~accepted[last] & ~is_final).nonzero()[:, 0].tolist():
                where = (reached[rejected], tokens[rejected])
                wanted, drafted = ((means[where], deviations[where]) for means, deviations in (target, draft))
                result[rejected] = residual(wanted, drafted, [own[index] for index in rejected])
            state = torch.where(active[:, None], result, state)
            clean, variance = cleans[last], variances[last]
            at = at - reached - 1
            calls = calls + active
        return state, calls
