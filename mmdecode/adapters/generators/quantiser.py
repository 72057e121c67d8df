"""VAR's multi-scale quantiser: each scale's codes add to one latent, and the next scale is shown that latent."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode.adapters.generators.frames import Pyramid

CONVOLUTIONS = 4


@lru_cache(maxsize=256)
def _resizing(side: int, to: int, mode: str, device: torch.device) -> Tensor:
    """[to, side]: torch's resizing along one axis, as a matrix, since not every device has it for all sizes."""
    with torch.inference_mode(False):
        impulses = torch.eye(side, device="cpu")[:, None, :, None]
        return F.interpolate(impulses, (to, 1), mode=mode)[:, 0, :, 0].T.to(device)


def _resized(maps: Tensor, to: int, mode: str) -> Tensor:
    matrix = _resizing(maps.shape[-1], to, mode, maps.device)
    return maps if to == maps.shape[-1] else matrix @ maps @ matrix.T


def convolution_of(scale: int, scales: int) -> int:
    """The one whose tick is nearest. Ties fall as float64 rounds them, which is how the published models learnt."""
    margin = 1 / 3 / CONVOLUTIONS
    ticks = np.linspace(margin, 1 - margin, CONVOLUTIONS)
    return int(np.abs(ticks - scale / (scales - 1)).argmin())


class Quantiser(nn.Module):
    """Latents are [pictures, channels, side, side], and vectors [pictures, tokens, channels]. All are float32."""

    def __init__(self, codes: int, channels: int, convolutions: int = CONVOLUTIONS) -> None:
        super().__init__()
        self.embedding = nn.Embedding(codes, channels)
        self.smoothing = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(convolutions))

    @classmethod
    def of_grey_levels(cls, codes: int) -> Quantiser:
        """For a model without an autoencoder. The latent is the picture, and a code adds from -1 to 1 to it."""
        with torch.device("meta"):
            quantiser = cls(codes, 1, convolutions=0)
        quantiser.embedding = nn.Embedding.from_pretrained(torch.linspace(-1, 1, codes, device="cpu")[:, None])
        return quantiser

    def residual(self, vectors: Tensor, scale: int, pyramid: Pyramid) -> Tensor:
        """What one scale's vectors add to the latent."""
        side = pyramid.sides[scale]
        maps = _resized(vectors.mT.unflatten(2, (side, side)), pyramid.rows, "bicubic")
        if not self.smoothing:
            return maps
        smoothed: Tensor = self.smoothing[convolution_of(scale, len(pyramid.sides))](maps)
        return (maps + smoothed) / 2

    def latent(self, vectors: Tensor, pyramid: Pyramid) -> Tensor:
        """Of as many whole scales as `vectors` hold."""
        whole = [tokens for tokens in pyramid.scales if tokens.stop <= vectors.shape[1]]
        residuals = [self.residual(vectors[:, tokens], scale, pyramid) for scale, tokens in enumerate(whole)]
        return torch.stack(residuals).sum(0)

    @staticmethod
    def shrunk(latent: Tensor, side: int) -> Tensor:
        """The vectors that a scale of this side is shown."""
        return _resized(latent, side, "area").flatten(2).mT

    def encode(self, target: Tensor, pyramid: Pyramid) -> tuple[Tensor, Tensor]:
        """For training: a latent's tokens [pictures, length], and the vectors that all scales but the first see."""
        latent, tokens, inputs = torch.zeros_like(target), [], []
        for scale, side in enumerate(pyramid.sides):
            inputs.append(self.shrunk(latent, side))
            tokens.append(torch.cdist(self.shrunk(target - latent, side), self.embedding.weight).argmin(-1))
            latent = latent + self.residual(self.embedding(tokens[-1]), scale, pyramid)
        return torch.cat(tokens, 1), torch.cat(inputs[1:], 1)
