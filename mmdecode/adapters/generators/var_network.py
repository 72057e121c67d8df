"""VAR's transformer, under its authors' parameter names. States are [groups, tokens, d], one class to a group."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode.adapters.generators.frames import Pyramid
from mmdecode.runner.kernels.linears import Linear

VECTORS = 6  # of a block: the gates, scales and shifts of its attention and its MLP
# Only the blocks' large matrices take half precision. The states between them outgrow float16.
IN_FLOAT32 = r"(?!blocks\.\d+\.(attn\.(mat_qkv|proj|[qv]_bias)|ffn|ada_lin))"

# Takes queries, keys and values [groups, tokens, heads, size], which need no further scaling.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def modulated(hidden: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(hidden, hidden.shape[-1:], eps=1e-6), scale + 1)


def _projection(width: int, vectors: int) -> nn.Sequential:
    return nn.Sequential(nn.SiLU(), nn.Linear(width, vectors * width))


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.mat_qkv, self.proj = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.q_bias, self.v_bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))
        self.scale_mul_1H11 = nn.Parameter(torch.full((1, heads, 1, 1), math.log(4)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, shared: bool) -> None:
        super().__init__()
        self.attn = _Attention(width, heads)
        self.ffn: Any = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})
        self.ada_gss = nn.Parameter(torch.randn(1, 1, VECTORS, width) / width**0.5) if shared else None
        self.ada_lin = None if shared else _projection(width, VECTORS)

    @property
    def matrices(self) -> list[nn.Linear]:
        """Those that every token meets."""
        return [self.attn.mat_qkv, self.attn.proj, self.ffn.fc1, self.ffn.fc2]


class Layer:
    """What a block computes, with its own matrices or with copies of them. `vectors` are [6, groups, 1, d]."""

    def __init__(self, block: Block, matrices: Sequence[Linear] | None = None) -> None:
        attention = block.attn
        linears: Sequence[Linear] = matrices or block.matrices
        self.qkv, self.out, self.up, self.down = linears
        self.dtype = attention.mat_qkv.weight.dtype
        self.bias = torch.cat([attention.q_bias, torch.zeros_like(attention.q_bias), attention.v_bias])
        self.sharpness = attention.scale_mul_1H11.clamp(max=math.log(100)).exp().view(-1, 1)  # [heads, 1]

    def attention(self, hidden: Tensor, vectors: Tensor, attend: Attend) -> Tensor:
        gate, scale, shift = vectors[0::2]
        qkv = self.qkv(modulated(hidden, scale, shift).to(self.dtype)).add_(self.bias)
        query, key, value = qkv.unflatten(2, (3, len(self.sharpness), -1)).unbind(2)
        query = F.normalize(query.float(), dim=-1) * self.sharpness
        key = F.normalize(key.float(), dim=-1)
        mixed = attend(query.to(self.dtype), key.to(self.dtype), value)
        return torch.addcmul(hidden, self.out(mixed.reshape(hidden.shape)), gate)

    def feed_forward(self, hidden: Tensor, vectors: Tensor) -> Tensor:
        gate, scale, shift = vectors[1::2]
        inner = F.gelu(self.up(modulated(hidden, scale, shift).to(self.dtype)), approximate="tanh")
        return torch.addcmul(hidden, self.down(inner), gate)


def masked_attention(visible: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """An `Attend` without a cache, once it is given `visible` [tokens, tokens]."""
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, visible, scale=1.0).transpose(1, 2)


class VARNetwork(nn.Module):
    lvl_1L: Tensor

    def __init__(
        self,
        *,
        classes: int,
        sides: Sequence[int],
        codes: int,
        channels: int,
        width: int,
        depth: int,
        heads: int,
        shared: bool = False,
    ) -> None:
        super().__init__()
        self.pyramid = Pyramid.of(sides, codes)
        self.class_emb = nn.Embedding(classes + 1, width)  # the last row is unconditional
        self.word_embed, self.lvl_embed = nn.Linear(channels, width), nn.Embedding(len(sides), width)
        self.pos_start = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_1LC = nn.Parameter(torch.randn(1, self.pyramid.length, width))
        self.register_buffer("lvl_1L", torch.from_numpy(self.pyramid.levels)[None])
        self.shared_ada_lin = _projection(width, VECTORS) if shared else None
        self.blocks: Any = nn.ModuleList(Block(width, heads, shared) for _ in range(depth))
        self.head_nm = nn.ModuleDict({"ada_lin": _projection(width, 2)})
        self.head = nn.Linear(width, codes)

    @property
    def dtype(self) -> torch.dtype:
        """Of the blocks' large matrices."""
        dtype: torch.dtype = self.blocks[0].attn.mat_qkv.weight.dtype
        return dtype

    def modulations(self, classes: Tensor) -> Tensor:
        """[6 * depth + 2, groups, d] from class embeddings [groups, d]: each block's vectors, and then the head's."""
        if self.shared_ada_lin is None:
            parts = [block.ada_lin(classes.to(block.ada_lin[1].weight)).float() for block in self.blocks]
        else:
            common = self.shared_ada_lin(classes)
            parts = [common + block.ada_gss.flatten() for block in self.blocks]
        parts.append(self.head_nm["ada_lin"](classes))
        return torch.cat(parts, 1).unflatten(1, (-1, classes.shape[1])).transpose(0, 1)

    def placed(self, embeds: Tensor, start: int) -> Tensor:
        """`embeds` [groups, n, d] with the positions and levels from `start` on."""
        tokens = slice(start, start + embeds.shape[1])
        placed: Tensor = embeds + self.pos_1LC[:, tokens] + self.lvl_embed(self.lvl_1L[:, tokens])
        return placed

    def forward(self, labels: Tensor, inputs: Tensor) -> Tensor:
        """For training: the logits [pictures, length, codes] of all scales, from the quantiser's `inputs`."""
        classes = self.class_emb(labels)
        hidden = self.placed(torch.cat([classes[:, None] + self.pos_start, self.word_embed(inputs)], 1), 0)
        attend = partial(masked_attention, self.lvl_1L <= self.lvl_1L.T)
        *of_blocks, of_head = self.modulations(classes)[:, :, None].split(VECTORS)
        for layer, vectors in zip(map(Layer, self.blocks), of_blocks, strict=True):
            hidden = layer.feed_forward(layer.attention(hidden, vectors, attend), vectors)
        logits: Tensor = self.head(modulated(hidden, *of_head))
        return logits
