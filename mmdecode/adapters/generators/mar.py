"""MAR (Li et al., NeurIPS 2024, arXiv 2406.11838): a masked autoencoder whose outputs condition a diffusion head."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode.adapters.generators.autoencoders import GreyPatches, LatentDecoder, Painting
from mmdecode.adapters.generators.base import Context, MaskedGenerator
from mmdecode.adapters.generators.checkpoints import Checkpoint, Weights, locate_sibling
from mmdecode.adapters.generators.denoiser import Denoiser, Head
from mmdecode.errors import require
from mmdecode.runner.kernels.operators import FastOperators

_HEADS = {768: 12, 1024: 16, 1280: 16}  # by width
_GUIDANCE = {768: 2.9, 1024: 3.0, 1280: 3.2}
_AUTOENCODERS = ("kl16.safetensors", "kl16.ckpt", "../../vae/kl16.ckpt")  # the last is the authors' own layout


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})

    def forward(self, hidden: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        """The new states, and their keys and values [2, rows, heads, tokens, size]."""
        qkv = self.attn["qkv"](self.norm1(hidden)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        keys, values = qkv[1:] if past is None else torch.cat([qkv[1:], past], 3)
        mixed = F.scaled_dot_product_attention(qkv[0], keys, values)
        hidden = hidden + self.attn["proj"](mixed.transpose(1, 2).flatten(2))
        return hidden + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(hidden)))), qkv[1:]


class MARNetwork(nn.Module):
    """With the original's parameter names. `prefix` rows, all holding the class, come before the `places` tokens."""

    def __init__(
        self,
        *,
        classes: int,
        places: int,
        channels: int,
        prefix: int,
        width: int,
        depth: int,
        heads: int,
        head_width: int,
        head_depth: int,
    ) -> None:
        super().__init__()

        def learnt(*shape: int) -> nn.Parameter:
            return nn.Parameter(0.02 * torch.randn(*shape, width))

        self.prefix, self.places = prefix, places
        self.class_emb, self.fake_latent, self.mask_token = nn.Embedding(classes, width), learnt(1), learnt(1, 1)
        self.z_proj, self.z_proj_ln = nn.Linear(channels, width), nn.LayerNorm(width, 1e-6)
        self.encoder_pos_embed_learned = learnt(1, prefix + places)
        self.encoder_blocks = nn.ModuleList(_Block(width, heads) for _ in range(depth))
        self.encoder_norm, self.decoder_embed = nn.LayerNorm(width, 1e-6), nn.Linear(width, width)
        self.decoder_pos_embed_learned = learnt(1, prefix + places)
        self.decoder_blocks = nn.ModuleList(_Block(width, heads) for _ in range(depth))
        self.decoder_norm, self.diffusion_pos_embed_learned = nn.LayerNorm(width, 1e-6), learnt(1, places)
        self.diffloss: Any = nn.ModuleDict({"net": Head(channels, width, head_width, head_depth)})

    def forward(
        self, labels: Tensor, tokens: Tensor, places: Tensor, past: Context | None = None, record: Context | None = None
    ) -> Tensor:
        """See `MaskedGenerator.conditions`. Attention ignores order, so tokens stay in the order they are given."""
        rows, known = tokens.shape[:2]
        slots = torch.cat([torch.arange(self.prefix, device=places.device).expand(rows, -1), places + self.prefix], 1)
        classes = torch.cat([self.class_emb.weight, self.fake_latent])[labels, None].expand(-1, self.prefix, -1)
        hidden = torch.cat([classes, self.z_proj(tokens.to(classes.dtype))], 1)
        hidden = self.z_proj_ln(hidden + self.encoder_pos_embed_learned[0, slots[:, : self.prefix + known]])
        hidden = self.decoder_embed(self.encoder_norm(self._stack("encoder", hidden, past, record)))
        hidden = torch.cat([hidden, self.mask_token.expand(rows, places.shape[1] - known, -1)], 1)
        hidden = self._stack("decoder", hidden + self.decoder_pos_embed_learned[0, slots], past, record)
        conditions: Tensor = self.decoder_norm(hidden[:, self.prefix :]) + self.diffusion_pos_embed_learned[0, places]
        return conditions

    def _stack(self, name: str, hidden: Tensor, past: Context | None, record: Context | None) -> Tensor:
        for index, block in enumerate(getattr(self, f"{name}_blocks")):
            hidden, entry = block(hidden, getattr(past, name)[index] if past else None)
            if record:
                getattr(record, name).append(entry[..., self.prefix :, :].contiguous())
        return hidden


def load_network(
    checkpoint: Checkpoint, weights: Weights, device: torch.device, dtype: torch.dtype | None
) -> MARNetwork:
    (width, channels), places = weights["z_proj.weight"].shape, weights["diffusion_pos_embed_learned"].shape[1]
    side = math.isqrt(places)
    require(checkpoint.settings.grid in (None, side), f"{checkpoint.file} has {side} tokens a side. Leave grid out.")
    with torch.device("meta"):
        network = MARNetwork(
            classes=len(weights["class_emb.weight"]),
            places=places,
            channels=channels,
            prefix=weights["encoder_pos_embed_learned"].shape[1] - places,
            width=width,
            depth=max(weights.count("encoder_blocks"), weights.count("decoder_blocks")),
            heads=checkpoint.heads(width, _HEADS),
            head_width=len(weights["diffloss.net.input_proj.weight"]),
            head_depth=weights.count("diffloss.net.res_blocks"),
        )
    return weights.fill(network, device, dtype)


class MAR(MaskedGenerator):
    def __init__(self, network: MARNetwork, painting: Painting, hub: Mapping[str, Any] | None = None) -> None:
        super().__init__(network)
        self._hub = hub or {}  # how it was downloaded, which also holds for a sibling
        self.painting, self.cell = painting, painting.cell
        self.grid = (math.isqrt(network.places),) * 2
        self.classes, self.channels = network.class_emb.num_embeddings, network.z_proj.in_features
        self.guidance = _GUIDANCE.get(network.z_proj.out_features, 3.0)

    @classmethod
    def load(cls, checkpoint: Checkpoint, weights: Weights, device: torch.device, dtype: torch.dtype | None) -> MAR:
        network = load_network(checkpoint, weights, device, dtype)
        channels = network.z_proj.in_features
        if checkpoint.settings.pixels:
            return cls(network, GreyPatches(channels), checkpoint.hub_elsewhere)
        vae = LatentDecoder.load(checkpoint.autoencoder(*_AUTOENCODERS), device, network.z_proj.weight.dtype)
        require(vae.channels == channels, f"The autoencoder has {vae.channels} channels, and the model {channels}.")
        return cls(network, vae, checkpoint.hub_elsewhere)

    def sibling(self, name: str) -> MAR:
        checkpoint = locate_sibling(name, self._hub, "MAR")
        network = load_network(checkpoint, checkpoint.weights(), self.device, self.model.z_proj.weight.dtype)
        return MAR(network, self.painting, self._hub)

    def conditions(
        self, labels: Tensor, tokens: Tensor, places: Tensor, past: Context | None = None, record: Context | None = None
    ) -> Tensor:
        with FastOperators():
            conditions: Tensor = self.model(labels, tokens, places, past, record)
        return conditions

    def denoiser(self, compile: bool = False) -> Denoiser:
        return Denoiser(self.model.diffloss.net, 1.0 if isinstance(self.painting, GreyPatches) else None, compile)

    def grid_of(self, pixels: Tensor) -> Tensor:
        return self.painting.encode(2 * pixels - 1)

    def paint(self, tokens: Tensor) -> Tensor:
        pixels: Tensor = self.painting(tokens.unflatten(0, self.grid))
        return pixels.float() / 2 + 0.5
