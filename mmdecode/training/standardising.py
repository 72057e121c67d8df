"""Training on inputs of mean 0 and spread 1, and folding that into the weights afterwards.

States lie far from the origin and embeddings are a tenth of their size. Left so, the token is learnt very slowly.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.speculative.network import Network
from mmdecode.speculative.target_states import table_rows
from mmdecode.training.samples import Sample

_SAMPLES = 256  # answers that the statistics are taken from


class _Standard(NamedTuple):
    mean: Tensor  # [inputs]
    scale: Tensor  # [inputs]

    @classmethod
    def of(cls, values: Tensor) -> _Standard:
        """All channels share a scale, since a channel that varies more also matters more."""
        mean = values.mean(0)
        return cls(mean, (1 / (values - mean).std().clamp_min(1e-6)).expand_as(mean))

    def apply(self, linear: nn.Module, arguments: tuple[Any, ...]) -> Tensor:
        (inputs,) = arguments
        return (inputs - self.mean.to(inputs.device)) * self.scale.to(inputs.device)


class Standardiser:
    """Hooks the linear maps of a new `network` that read the target's states or embeddings."""

    def __init__(self, network: Network, target: VisionAdapter, samples: Sequence[Sample]) -> None:
        chosen = samples[:: len(samples) // _SAMPLES + 1]
        states = _Standard.of(torch.cat([own.states[-int(own.answered) :] for own in chosen]).float())
        ids = torch.cat([own.ids[-int(own.answered) :] for own in chosen])
        embeds = _Standard.of(table_rows(target, ids).float().cpu())

        self._unhooked, self._network = copy.deepcopy(network), network
        readers = ("draft_heads.up.", "draft_heads.link.context")
        self._standards = {name: states for name, _ in network.named_modules() if name.startswith(readers)}
        if network.layers:
            self._standards["fc"] = _Standard(*map(torch.cat, zip(embeds, states, strict=True)))
            network.fc.bias.data.copy_(states.mean)  # the output starts as the mean state
        for name, standard in self._standards.items():
            network.get_submodule(name).register_forward_pre_hook(standard.apply)

    @torch.no_grad()
    def folded(self) -> Network:
        """The same function without hooks."""
        self._unhooked.load_state_dict(self._network.state_dict())
        for name, (mean, scale) in self._standards.items():
            linear: Any = self._unhooked.get_submodule(name)
            linear.weight.mul_(scale)
            # The bias must cancel the mean with the weights as they will be stored.
            linear.bias.sub_(linear.weight.bfloat16().float() @ mean)
        return self._unhooked
