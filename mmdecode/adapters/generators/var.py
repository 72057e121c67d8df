"""VAR (Tian et al., NeurIPS 2024, arXiv 2404.02905): each pass predicts a whole scale, from coarse to fine."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mmdecode.adapters.generators.autoencoders import GreyPatches, Painting, ScaleDecoder
from mmdecode.adapters.generators.base import Condition, ScaleGenerator, Size
from mmdecode.adapters.generators.checkpoints import VAR_AUTOENCODER, Checkpoint, Weights, locate_sibling
from mmdecode.adapters.generators.frames import Frame, PicturePrompt, Pyramid
from mmdecode.adapters.generators.quantiser import Quantiser
from mmdecode.adapters.generators.var_network import IN_FLOAT32, VARNetwork
from mmdecode.adapters.generators.var_runtime import ScaleRuntime
from mmdecode.core.approximation import Approximation
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.host import send
from mmdecode.core.model import Runtime
from mmdecode.core.prompt import EmbeddedPrompt, Layout, Prompt
from mmdecode.core.waves import UNKNOWN, Numbers, WaveOrder, Waves
from mmdecode.errors import UnsupportedError, require
from mmdecode.runner.encoder import probe
from mmdecode.runner.runtimes import require_eager
from mmdecode.runner.stack import home

BUFFERS = r"attn_bias_for_masking|blocks\.\d+\.attn\.zero_k_bias"
_TUNED_FOR_CODE = re.compile(r"(drafter|refiner)_(\d)\.")


def sizes_of(weights: Weights) -> dict[str, Any]:
    """The arguments of `VARNetwork`, but for its sides."""
    width, channels = weights["word_embed.weight"].shape
    return {
        "classes": len(weights["class_emb.weight"]) - 1,
        "codes": len(weights["head.weight"]),
        "channels": channels,
        "width": width,
        "depth": weights.count("blocks"),
        "heads": weights["blocks.0.attn.scale_mul_1H11"].numel(),
        "shared": "shared_ada_lin.1.weight" in weights,
    }


def load_network(weights: Weights, device: torch.device, dtype: torch.dtype | None) -> VARNetwork:
    levels = weights["lvl_1L"].flatten().long()
    sides = [math.isqrt(count) for count in levels.unique(return_counts=True)[1].tolist()]
    is_pyramid = len(sides) > 1 and sides[0] == 1 and levels.tolist() == Pyramid.of(sides, 0).levels.tolist()
    require(is_pyramid, f"In {str(weights.path)!r}, lvl_1L does not list square scales, from a single token on.")
    with torch.device("meta"):
        network = VARNetwork(sides=sides, **sizes_of(weights))
    return weights.fill(network, device, dtype, known=BUFFERS, in_float32=IN_FLOAT32)


def load_autoencoder(checkpoint: Checkpoint, network: VARNetwork) -> tuple[Quantiser, Painting]:
    """On the network's device, and in its dtype."""
    codes, channels = network.head.out_features, network.word_embed.in_features
    if checkpoint.settings.pixels:
        require(channels == 1, f"{checkpoint.file} has {channels} channels, and so needs an autoencoder.")
        return Quantiser.of_grey_levels(codes).to(home(network)), GreyPatches(1)
    decoder = ScaleDecoder.load(checkpoint.autoencoder(VAR_AUTOENCODER), home(network), network.dtype)
    found, wanted = tuple(decoder.quantize.embedding.weight.shape), (codes, channels)
    require(found == wanted, f"The autoencoder's codes and channels are {found}, and {checkpoint.file}'s {wanted}.")
    return decoder.quantize, decoder


def _scale_by_scale(pyramid: Pyramid) -> WaveOrder:
    """The prompt is the first scale's only place. Every other place is a node, and predicts its own token."""
    cells, levels = np.arange(pyramid.length), pyramid.levels
    return WaveOrder(
        drawn_in=levels,
        readers=cells[:, None] - 1,
        fed_in=levels[1:],
        depths=cells[:-1],
        sources=cells[1:],
        two_way=True,
        stores_last=False,
    )


class _Scales(Waves):
    """A scale is not fed tokens, but the latent that the scales before it have made."""

    def __init__(self, generator: VAR, given: Numbers | None) -> None:
        super().__init__(generator.wave_order(generator.pyramid), given)
        self._generator = generator
        self._latent: Tensor | float = 0.0
        self._shown: list[Tensor] = []  # [1, side * side, channels] for each scale after the first

    def inputs(self, nodes: range) -> Tensor:
        generator = self._generator
        pyramid, quantiser = generator.pyramid, generator.quantiser
        for scale in range(len(self._shown), int(self.order.fed_in[nodes.stop - 1])):
            vectors = quantiser.embedding(send(self.canvas[None, pyramid.scales[scale]], generator.device))
            self._latent = quantiser.residual(vectors, scale, pyramid) + self._latent
            self._shown.append(quantiser.shrunk(self._latent, pyramid.sides[scale + 1]))
        shown = torch.cat(self._shown, 1)[:, nodes.start : nodes.stop]
        embeds: Tensor = generator.model.placed(generator.model.word_embed(shown), nodes.start + 1)[0]
        return embeds


class VAR(ScaleGenerator):
    takes = "class"
    guidance, top_k, top_p = 5.0, 900, 0.95
    usual_refiner = "FoundationVision/var/var_d16.pth"
    refused_options = ("heads", "grid", "text_encoder", "split", "restart", "sides")

    def __init__(self, network: VARNetwork, quantiser: Quantiser, painting: Painting) -> None:
        super().__init__(network)
        self.quantiser, self.painting, self.pyramid = quantiser, painting, network.pyramid
        self.depth, self.vocabulary = len(network.blocks), network.head.out_features
        self.classes = network.class_emb.num_embeddings - 1
        self.grid, self.cell = (self.pyramid.rows, self.pyramid.columns), painting.cell
        self._hub: Mapping[str, Any] = {}  # how it was downloaded, which also holds for a sibling

    @classmethod
    def load(cls, checkpoint: Checkpoint, weights: Weights, device: torch.device, dtype: torch.dtype | None) -> VAR:
        network = load_network(weights, device, dtype)
        return cls(network, *load_autoencoder(checkpoint, network))._from(checkpoint)

    def _from(self, checkpoint: Checkpoint) -> Self:
        self._hub = checkpoint.hub_elsewhere
        if tuned := _TUNED_FOR_CODE.match(checkpoint.file):
            self.tuned_as = (tuned[1], int(tuned[2]))
            self.usual_refiner = f"{checkpoint.home}/{checkpoint.file.replace('drafter', 'refiner', 1)}"
        return self

    def sibling(self, name: str) -> VAR:
        checkpoint = locate_sibling(name, self._hub, "VAR")
        network = load_network(checkpoint.weights(), self.device, self.model.dtype)
        ours, theirs = self.model.word_embed.in_features, network.word_embed.in_features
        require(ours == theirs, f"{name!r} is for another autoencoder: it has {theirs} channels, not {ours}.")
        quantiser = self.quantiser
        if checkpoint.settings.vae or checkpoint.settings.pixels:  # it names its own, which may not be ours
            quantiser, _ = load_autoencoder(checkpoint, network)
        return VAR(network, quantiser, self.painting)._from(checkpoint).approximated(self.approximation)

    def shares_codes(self, other: ScaleGenerator) -> bool:
        ours = self.quantiser.embedding.weight
        return isinstance(other, VAR) and torch.equal(ours, other.quantiser.embedding.weight.to(ours.device))

    def rounded(self, precision: str) -> Self:
        is_narrow = self.model.dtype != torch.float32 and self.device.type != "cpu"
        arithmetic = probe.quickest(self.device, None if precision == "auto" else precision)
        if precision == "auto" and (arithmetic is None or is_narrow):
            return self
        if arithmetic is None:
            raise UnsupportedError(f"No {precision} kernel works on this {self.device.type} device. Use fast instead.")
        return self.approximated(Approximation(decoder_precision=arithmetic.precision))

    def frame(self, size: Size) -> Pyramid:
        self.check_size(size)
        return self.pyramid

    @cached_property
    def _order(self) -> WaveOrder:
        return _scale_by_scale(self.pyramid)

    def wave_order(self, frame: Frame) -> WaveOrder:
        return self._order

    def waves(self, prompt: Prompt) -> Waves:
        return _Scales(self, prompt.given if isinstance(prompt, PicturePrompt) else None)

    def guidance_shares(self, positions: Sequence[int]) -> Sequence[float]:
        shares: list[float] = (self._order.drawn_in[positions] / (len(self.pyramid.sides) - 1)).tolist()
        return shares

    def tokenize(self, condition: Condition, frame: Frame) -> Sequence[int]:
        assert isinstance(condition, int)
        return [condition]

    def blank(self, prompt: PicturePrompt) -> Sequence[int]:
        return [self.classes]

    def prefix(self, prompt: Prompt, memory: EncoderCache | None = None) -> EmbeddedPrompt:
        network, layout = self.model, Layout.text(torch.tensor(prompt.ids))
        classes = network.class_emb(send(layout.ids, self.device))
        embeds = network.placed(classes + network.pos_start, 0)[0]
        return EmbeddedPrompt(layout, embeds, condition=network.modulations(classes)[:, 0])

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        raise UnsupportedError("VAR embeds no tokens. Each of its scales is shown the picture so far.")

    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        require_eager(name, compile, "VAR")
        precision = self.approximation.decoder_precision
        arithmetic = probe.quickest(self.device, precision) if precision and name != "portable" else None
        return ScaleRuntime(self.model, name != "portable", arithmetic)

    def paint(self, tokens: Tensor, frame: Frame) -> Tensor:
        latent = self.quantiser.latent(self.quantiser.embedding(tokens[None]), self.pyramid)
        pixels: Tensor = self.painting(latent[0].permute(1, 2, 0))
        return pixels.float().clamp(-1, 1) / 2 + 0.5

    def sketch(self, tokens: Tensor, frame: Frame) -> Tensor:
        return self.paint(tokens[tokens != UNKNOWN], frame)
