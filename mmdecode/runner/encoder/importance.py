"""How much each patch will matter at an encoder's end, told from its state in an earlier layer.

SmolVLM's encoders end with most patches on nearly one vector, and the picture in the rest. Merging loses about half
as much when it spares those. Nothing simple foretells which they will be, so this is a linear fit for each known
encoder, made by `benchmarks/patch_importance.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

FOLDER = Path(__file__).with_name("fitted")

_SIGNATURE = 1024  # weights by which an encoder is known
_LEAST_COSINE = 0.99  # a light fine-tuning keeps more, and the known encoders share less with each other
_RANGE = 1.5  # of the logarithm, on either side of the usual patch


@dataclass(frozen=True, eq=False)
class Importance:
    model: str
    signature: Tensor
    weight: Tensor  # [layers, width], for each layer's input
    bias: Tensor  # [layers]

    def __call__(self, layer: int, states: Tensor) -> Tensor:
        """[crops, n] from `states` [crops, n, width]; 1 for the usual patch."""
        normed = F.layer_norm(states.float(), states.shape[-1:])
        weight = self.weight[layer].to(normed)
        return (normed.mul_(weight).sum(2) + float(self.bias[layer])).clamp_(-_RANGE, _RANGE).exp_()


def signature(blocks: Sequence[nn.Module]) -> Tensor | None:
    """Some of the last layer's weights, if they are at hand."""
    weight = next((own for own in blocks[-1].parameters() if own.ndim == 2), None)
    if type(weight) is not nn.Parameter or weight.is_meta or weight.numel() < _SIGNATURE:
        return None
    return weight.detach().flatten()[:: weight.numel() // _SIGNATURE][:_SIGNATURE].float().cpu().contiguous()


@cache
def _fitted() -> list[Importance]:
    return [Importance(path.stem, **load_file(path)) for path in sorted(FOLDER.glob("*.safetensors"))]


def importance_of(blocks: Sequence[nn.Module]) -> Importance | None:
    """For an encoder with these layers, if it is a known one."""
    candidates = [own for own in _fitted() if len(own.weight) == len(blocks)]
    if not candidates or (found := signature(blocks)) is None:
        return None
    return next((own for own in candidates if torch.cosine_similarity(own.signature, found, 0) > _LEAST_COSINE), None)
