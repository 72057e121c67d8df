"""Distilled Decoding (Liu et al., ICLR 2025, arXiv 2412.17153): students of VAR and LlamaGen, from noise to picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode.adapters.generators import llamagen, var
from mmdecode.adapters.generators.autoencoders import CodeDecoder, Painting
from mmdecode.adapters.generators.base import DistilledGenerator
from mmdecode.adapters.generators.checkpoints import CARD, LLAMAGEN_AUTOENCODER, Checkpoint, Weights
from mmdecode.adapters.generators.frames import Pyramid
from mmdecode.adapters.generators.quantiser import Quantiser
from mmdecode.adapters.generators.var_network import (
    IN_FLOAT32,
    VECTORS,
    Layer,
    VARNetwork,
    masked_attention,
    modulated,
)
from mmdecode.errors import MMDecodeError, require
from mmdecode.runner.kernels.operators import FastOperators

_SIDES = ((1, 2, 3, 4, 5, 6, 8, 10, 13, 16), (1, 2, 3, 4, 6, 9, 13, 18, 24, 32))
# By width: where the codes end and the vectors begin, and where the second step starts.
_VAR_SCALES = {1024: (5, 5), 1280: (4, 4), 1536: (4, 4)}
_LLAMAGEN_TOKENS = {768: (80, 80), 1024: (130, 80)}


class _VectorHead(nn.Module):
    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.scale_shift_table, self.linear = nn.Parameter(torch.zeros(2, width)), nn.Linear(width, channels)

    def forward(self, hidden: Tensor, classes: Tensor) -> Tensor:
        shift, scale = self.scale_shift_table[:, None, None] + classes
        vectors: Tensor = self.linear(modulated(hidden, scale, shift))
        return vectors


def _is_given(inputs: Tensor, start: int) -> Tensor:
    """[1 + length]: 1 for the class and the tokens before `start`, and 0 for the noise."""
    return (torch.arange(1 + inputs.shape[1], device=inputs.device) <= start).long()


class VARStudentNetwork(VARNetwork):
    """The class has a place and a level to itself."""

    def __init__(self, *, sides: Sequence[int], **sizes: Any) -> None:
        super().__init__(sides=(1, *sides), **sizes)
        width = sizes["width"]
        self.register_buffer("lvl_1L", self.lvl_1L, persistent=False)
        self.n_d_embed = nn.Embedding(2, width)
        self.layerwise_n_d_embed = nn.ModuleList(nn.Linear(width, width) for _ in range(sizes["depth"] + 1))
        self.final_layer_conti = _VectorHead(width, sizes["channels"])

    def predict(self, labels: Tensor, inputs: Tensor, start: int) -> tuple[Tensor, Tensor]:
        classes = self.class_emb(labels)[:, None]
        is_given = _is_given(inputs, start)
        markers = self.n_d_embed.weight
        *between, last = (own(markers)[is_given] for own in self.layerwise_n_d_embed)
        hidden = self.placed(torch.cat([classes + self.pos_start, self.word_embed(inputs)], 1), 0) + markers[is_given]
        attend = partial(masked_attention, (self.lvl_1L < self.lvl_1L.T).fill_diagonal_(True))
        *of_blocks, of_head = self.modulations(classes[:, 0])[:, :, None].split(VECTORS)
        for layer, vectors, marks in zip(map(Layer, self.blocks), of_blocks, between, strict=True):
            hidden = layer.feed_forward(layer.attention(hidden, vectors, attend) + marks, vectors)
        hidden = (hidden + last)[:, 1:]
        return self.head(modulated(hidden, *of_head)), self.final_layer_conti(hidden, classes)


class LlamaGenStudentNetwork(llamagen.LlamaGenNetwork):
    def __init__(self, condition: llamagen.ClassEmbedding, *, channels: int, **sizes: Any) -> None:
        super().__init__(condition, **sizes)
        decoder: Any = self.llama.model
        decoder.embed_tokens = nn.Linear(channels, sizes["width"])
        self.n_d_embed, self.final_layer_conti = nn.Embedding(2, sizes["width"]), _VectorHead(sizes["width"], channels)
        self.norm, decoder.norm = decoder.norm, nn.Identity()  # the vectors' head takes the states before it

    def predict(self, labels: Tensor, inputs: Tensor, start: int) -> tuple[Tensor, Tensor]:
        classes, decoder = self.cls_embedding(labels)[:, None], self.llama.model
        embeds = torch.cat([classes, decoder.embed_tokens(inputs.to(classes))], 1)
        embeds = embeds + self.n_d_embed(_is_given(inputs, start))
        hidden = decoder(inputs_embeds=embeds, use_cache=False).last_hidden_state[:, 1:]
        return self.llama.lm_head(self.norm(hidden)), self.final_layer_conti(hidden, classes)


def _split_and_restart(
    checkpoint: Checkpoint, published: Mapping[int, tuple[int, int]], width: int, unit: str, count: int
) -> tuple[int, int]:
    usual = published.get(width, (None, None))
    split, restart = checkpoint.settings.split or usual[0], checkpoint.settings.restart or usual[1]
    if split is None or restart is None or split > count or restart >= count:
        raise MMDecodeError(
            f"{checkpoint.file} is a student of no published size. Give split= and restart=, each a number of its "
            f"{count} {unit}, as options or in {CARD}."
        )
    return split, restart


def _sides(checkpoint: Checkpoint, weights: Weights) -> Sequence[int]:
    """The averaged weights list no scales, so they are told by their number and their tokens."""
    count, length = len(weights["lvl_embed.weight"]) - 1, weights["pos_1LC"].shape[1] - 1
    given = checkpoint.settings.sides
    for sides in [given] if given else [*_SIDES, range(1, count + 1)]:
        if len(sides) == count > 1 and sum(side**2 for side in sides) == length:
            return sides
    raise MMDecodeError(f"{checkpoint.file} has {count} scales with {length} tokens. List their sides with sides=.")


class _Student(DistilledGenerator):
    def predict(self, labels: Tensor, inputs: Tensor, start: int) -> tuple[Tensor, Tensor]:
        with FastOperators():
            logits, vectors = self.model.predict(labels, inputs, start)
        return logits.float(), vectors.float()


class VARStudent(_Student):
    refused_options = ("heads", "grid", "text_encoder")

    def __init__(
        self, network: VARStudentNetwork, quantiser: Quantiser, painting: Painting, split: int, restart: int
    ) -> None:
        super().__init__(network)
        self.quantiser, self.painting, self.codebook = quantiser, painting, quantiser.embedding.weight
        self.pyramid = Pyramid.of(network.pyramid.sides[1:], len(self.codebook))
        self.grid, self.cell = (self.pyramid.rows, self.pyramid.columns), painting.cell
        self.classes, self.length = network.class_emb.num_embeddings - 1, self.pyramid.length
        self.split, self.restart = (self.pyramid.scales[scales - 1].stop for scales in (split, restart))

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, weights: Weights, device: torch.device, dtype: torch.dtype | None
    ) -> VARStudent:
        sides, sizes = _sides(checkpoint, weights), var.sizes_of(weights)
        marks = _split_and_restart(checkpoint, _VAR_SCALES, sizes["width"], "scales", len(sides))
        with torch.device("meta"):
            network = VARStudentNetwork(sides=sides, **sizes)
        weights.fill(network, device, dtype, known=f"{var.BUFFERS}|lvl_1L", in_float32=IN_FLOAT32)
        return cls(network, *var.load_autoencoder(checkpoint, network), *marks)

    def paint(self, vectors: Tensor) -> Tensor:
        pixels: Tensor = self.painting(self.quantiser.latent(vectors[None], self.pyramid)[0].permute(1, 2, 0))
        return pixels.float().clamp(-1, 1) / 2 + 0.5


class LlamaGenStudent(_Student):
    refused_options = ("pixels", "sides", "text_encoder")

    def __init__(self, network: LlamaGenStudentNetwork, painting: CodeDecoder, split: int, restart: int) -> None:
        super().__init__(network)
        self.painting, self.split, self.restart = painting, split, restart
        self.codebook = F.normalize(painting.quantize["embedding"].weight.float(), dim=-1)
        self.grid, self.cell, self.length = (network.grid, network.grid), painting.cell, network.grid**2
        self.classes = network.cls_embedding.embedding_table.num_embeddings - 1

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, weights: Weights, device: torch.device, dtype: torch.dtype | None
    ) -> LlamaGenStudent:
        weights, sizes = llamagen.converted(checkpoint, weights)
        weights = weights.renamed({r"^llama\.model\.norm\.": "norm."})
        grid, channels = checkpoint.settings.grid or 16, weights["llama.model.embed_tokens.weight"].shape[1]
        marks = _split_and_restart(checkpoint, _LLAMAGEN_TOKENS, sizes["width"], "tokens", grid**2)
        with torch.device("meta"):
            condition = llamagen.ClassEmbedding(len(weights[llamagen.CLASSES]) - 1, sizes["width"])
            network = LlamaGenStudentNetwork(condition, channels=channels, grid=grid, **sizes)
        weights.fill(network, device, dtype, known=llamagen.BUFFERS)
        painting = CodeDecoder.load(checkpoint.autoencoder(LLAMAGEN_AUTOENCODER), device, network.llama.dtype)
        found, wanted = (painting.codes, painting.channels), (sizes["codes"], channels)
        require(found == wanted, f"The autoencoder's codes and channels are {found}, and {checkpoint.file}'s {wanted}.")
        return cls(network, painting, *marks)

    def paint(self, vectors: Tensor) -> Tensor:
        return self.painting.decode(vectors.unflatten(0, self.grid)).float() / 2 + 0.5
