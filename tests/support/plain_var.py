"""VAR as an ordinary cached PyTorch loop. It shares only the weights with mmdecode's."""

import math

import torch
from torch.nn import functional as F

from mmdecode.adapters.generators.quantiser import convolution_of


def _norm(hidden, scale, shift):
    return F.layer_norm(hidden, hidden.shape[-1:], eps=1e-6).mul(scale + 1).add_(shift)


def _block(block, hidden, vectors, past):
    attention, (gate1, gate2, scale1, scale2, shift1, shift2) = block.attn, vectors
    bias = torch.cat([attention.q_bias, torch.zeros_like(attention.q_bias), attention.v_bias])
    qkv = F.linear(_norm(hidden, scale1, shift1), attention.mat_qkv.weight, bias)
    query, key, value = qkv.unflatten(2, (3, attention.scale_mul_1H11.numel(), -1)).permute(2, 0, 3, 1, 4)
    query = F.normalize(query, dim=-1) * attention.scale_mul_1H11.clamp_max(math.log(100)).exp()
    key = F.normalize(key, dim=-1)
    if past:
        key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
    past[:] = key, value
    mixed = F.scaled_dot_product_attention(query, key, value, scale=1.0).transpose(1, 2).flatten(2)
    hidden = hidden + attention.proj(mixed).mul_(gate1)
    inner = F.gelu(block.ffn.fc1(_norm(hidden, scale2, shift2)), approximate="tanh")
    return hidden + block.ffn.fc2(inner).mul_(gate2)


@torch.no_grad()
def plain_var(generator, label, guidance, choose):
    """The tokens of one picture, for a model without shared norms. `choose` takes a scale's guided logits."""
    network, quantiser, sides = generator.model, generator.quantiser, generator.pyramid.sides
    classes = network.class_emb(torch.tensor([label, generator.classes], device=generator.device))[:, None]
    places = network.pos_1LC + network.lvl_embed(network.lvl_1L)
    hidden, latent, tokens = classes + network.pos_start, 0, []
    pasts = [[] for _ in network.blocks]
    for scale, side in enumerate(sides):
        if scale:
            hidden = network.word_embed(F.interpolate(latent, side, mode="area").flatten(2).mT).repeat(2, 1, 1)
        hidden = hidden + places[:, len(tokens) : len(tokens) + side**2]
        for block, past in zip(network.blocks, pasts, strict=True):
            hidden = _block(block, hidden, block.ada_lin(classes).chunk(6, -1), past)
        wanted, unwanted = network.head(_norm(hidden, *network.head_nm["ada_lin"](classes).chunk(2, -1)))
        chosen = choose(wanted + (guidance - 1) * scale / (len(sides) - 1) * (wanted - unwanted))
        tokens += chosen.tolist()
        maps = F.interpolate(quantiser.embedding(chosen).T.reshape(1, -1, side, side), sides[-1], mode="bicubic")
        if quantiser.smoothing:
            maps = (maps + quantiser.smoothing[convolution_of(scale, len(sides))](maps)) / 2
        latent = latent + maps
    return tokens
