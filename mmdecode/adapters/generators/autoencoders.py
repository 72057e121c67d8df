"""Between tokens and pixels. LlamaGen's, MAR's and VAR's autoencoders all have the layout of transformers' Janus's."""

from __future__ import annotations

import math
import re
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import JanusVQVAEConfig
from transformers.models.janus.modeling_janus import JanusVQVAEDecoder, JanusVQVAEEncoder

from mmdecode.adapters.generators.checkpoints import Weights
from mmdecode.adapters.generators.quantiser import Quantiser
from mmdecode.errors import UnsupportedError

_ENCODER = r"(encoder|quant_conv)\..*"
_OF_TRAINING = r"loss\..*|quantize\.(codebook_used|ema_vocab_hit_SV)"
_LLAMAGEN_NAMES = {
    r"^decoder\.conv_blocks\.": "decoder.up.",
    r"^encoder\.conv_blocks\.": "encoder.down.",
    r"\.res\.": ".block.",
    r"mid\.0\.": "mid.block_1.",
    r"mid\.1\.": "mid.attn_1.",
    r"mid\.2\.": "mid.block_2.",
}
_LUMA = (0.299, 0.587, 0.114)


def nearest_codes(latents: Tensor, codebook: Tensor) -> Tensor:
    """For `latents` [..., channels], by their angle."""
    return (latents.float() @ F.normalize(codebook.float(), dim=-1).T).argmax(-1)


def _grey(pixels: Tensor) -> Tensor:
    return torch.einsum("c,chw->hw", pixels.new_tensor(_LUMA), pixels)


class Painting(nn.Module):
    """Turns a grid of tokens [rows, columns, ...] into pixels [channels, height, width] from -1 to 1."""

    cell = 1  # pixels along a token's side

    def encode(self, pixels: Tensor) -> Tensor:
        """The other way, from three channels."""
        raise UnsupportedError(f"{type(self).__name__} cannot turn a picture into tokens.")


class GreyLevels(Painting):
    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels = levels

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[None] * (2 / (self.levels - 1)) - 1

    def encode(self, pixels: Tensor) -> Tensor:
        return ((_grey(pixels) + 1) * ((self.levels - 1) / 2)).round().long()


class GreyPatches(Painting):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.cell = math.isqrt(channels)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.pixel_shuffle(tokens.permute(2, 0, 1), self.cell)

    def encode(self, pixels: Tensor) -> Tensor:
        return F.pixel_unshuffle(_grey(pixels)[None], self.cell).permute(1, 2, 0)


class _Encoder(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        base = len(weights["encoder.conv_in.weight"])
        levels = range(weights.count("encoder.down"))
        channels, latent = weights["quant_conv.weight"].shape[:2]
        config = JanusVQVAEConfig(
            latent_channels=latent,
            base_channels=base,
            channel_multiplier=[len(weights[f"encoder.down.{level}.block.0.conv1.weight"]) // base for level in levels],
            num_res_blocks=weights.count("encoder.down.0.block"),
        )
        self.encoder, self.quant_conv = JanusVQVAEEncoder(config), nn.Conv2d(latent, channels, 1)
        if f"encoder.down.{levels[-1]}.attn.0.q.weight" not in weights:
            self.encoder.down[-1].attn = nn.ModuleList()

    def forward(self, pixels: Tensor) -> Tensor:
        """[rows, columns, channels] in float32."""
        latents: Tensor = self.quant_conv(self.encoder(pixels[None].to(self.quant_conv.weight)))[0]
        return latents.permute(1, 2, 0).float()


class LatentDecoder(Painting):
    """MAR's KL autoencoder. Its encoder is built only if a picture is to be continued."""

    scale = 0.2325  # of the latents that the generator was trained on
    in_float32: ClassVar[str | None] = None

    def __init__(self, weights: Weights, attention: bool = False, kernel: int = 1) -> None:
        super().__init__()
        levels = range(weights.count("decoder.up"))
        latent, self.channels = weights["post_quant_conv.weight"].shape[:2]
        config = JanusVQVAEConfig(
            latent_channels=latent,
            base_channels=1,
            channel_multiplier=[len(weights[f"decoder.up.{level}.block.0.conv1.weight"]) for level in levels[::-1]],
            num_res_blocks=weights.count("decoder.up.0.block") - 1,
        )
        self.cell = 2 ** (len(levels) - 1)
        self.post_quant_conv = nn.Conv2d(self.channels, latent, kernel, padding=kernel // 2)
        self.decoder = JanusVQVAEDecoder(config)
        if not attention:
            self.decoder.up[0].attn = nn.ModuleList()
        of_encoder = {key: value for key, value in weights.items() if re.fullmatch(_ENCODER, key)}
        self._encoder_weights = Weights(of_encoder, weights.path)

    @classmethod
    def load(cls, weights: Weights, device: torch.device, dtype: torch.dtype) -> Self:
        weights = cls._as_janus(weights)
        with torch.device("meta"):
            decoder = cls(weights)
        return weights.fill(decoder, device, dtype, f"{_ENCODER}|{_OF_TRAINING}", cls.in_float32)

    @staticmethod
    def _as_janus(weights: Weights) -> Weights:
        last = weights.count("decoder.up") - 1
        return weights.renamed({r"(?<=^decoder\.up\.)\d+": lambda level: str(last - int(level[0]))})

    @cached_property
    def _encoder(self) -> _Encoder:
        weights, like = self._encoder_weights, self.post_quant_conv.weight
        if not weights:
            raise UnsupportedError(
                f"Starting from a picture needs the autoencoder's encoder, and {str(weights.path)!r} has only its "
                "decoder. Name the whole file with vae= (--vae)."
            )
        with torch.device("meta"):
            encoder = _Encoder(weights)
        return weights.fill(encoder, like.device, like.dtype)

    def encode(self, pixels: Tensor) -> Tensor:
        means: Tensor = self._encoder(pixels)[..., : self.channels]  # their log-variances follow
        return means * self.scale

    def latents(self, tokens: Tensor) -> Tensor:
        return tokens / self.scale

    def decode(self, latents: Tensor) -> Tensor:
        """From [rows, columns, channels]."""
        latents = latents.permute(2, 0, 1)[None].to(self.post_quant_conv.weight)
        pixels: Tensor = self.decoder(self.post_quant_conv(latents.contiguous()))[0]
        return pixels

    def forward(self, tokens: Tensor) -> Tensor:
        return self.decode(self.latents(tokens))


class CodeDecoder(LatentDecoder):
    """LlamaGen's VQ autoencoder."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights, attention=True)
        self.codes = len(weights["quantize.embedding.weight"])
        self.quantize: Any = nn.ModuleDict({"embedding": nn.Embedding(self.codes, self.channels)})

    @staticmethod
    def _as_janus(weights: Weights) -> Weights:
        return weights.renamed(_LLAMAGEN_NAMES)

    def encode(self, pixels: Tensor) -> Tensor:
        return nearest_codes(self._encoder(pixels), self.quantize["embedding"].weight)

    def latents(self, tokens: Tensor) -> Tensor:
        return F.normalize(self.quantize["embedding"](tokens), dim=-1)


class ScaleDecoder(LatentDecoder):
    """VAR's autoencoder. It decodes the latent that its quantiser has summed."""

    in_float32 = r"quantize\."

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights, attention=True, kernel=3)
        self.quantize = Quantiser(len(weights["quantize.embedding.weight"]), self.channels)
        self._encoder_weights.clear()

    @staticmethod
    def _as_janus(weights: Weights) -> Weights:
        weights = LatentDecoder._as_janus(weights).renamed({r"quant_resi\.qresi_ls": "smoothing"})
        for key in [key for key in weights if ".qkv." in key]:
            for name, part in zip("qkv", weights.pop(key).chunk(3), strict=False):
                weights[key.replace(".qkv.", f".{name}.")] = part
        return weights

    def latents(self, tokens: Tensor) -> Tensor:
        return tokens
