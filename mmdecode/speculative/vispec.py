"""ViSpec's drafter (Kang et al., arXiv 2509.15235): MSD's layer, with each image pooled into one slot and a context."""

from __future__ import annotations

from itertools import groupby

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode.speculative.network import Embed, Network, Shape, Slots, VisualMode
from mmdecode.speculative.target_states import TargetText


class _ImageAdaptor(nn.Module):
    """A few learned queries attend over an image's embeddings."""

    def __init__(self, shape: Shape, queries: int) -> None:
        super().__init__()
        size = shape.hidden_size
        self.q = nn.Parameter(torch.zeros(queries, shape.heads, size // shape.heads))
        self.k_proj = nn.Linear(size, size, shape.qkv_bias)
        self.v_proj = nn.Linear(size, size, shape.qkv_bias)
        self.o_proj = nn.Linear(size, size, bias=False)

    def forward(self, embeds: Tensor) -> Tensor:
        """[queries, d] from [tokens, d]."""
        keys, values = (project(embeds).unflatten(1, self.q.shape[1:]) for project in (self.k_proj, self.v_proj))
        queries, keys, values = (own.transpose(0, 1)[None] for own in (self.q, keys, values))
        mixed = F.scaled_dot_product_attention(queries, keys, values)
        return self.o_proj(mixed[0].transpose(0, 1).flatten(1))


class ViSpec(Network):
    kind = "ViSpec"

    def __init__(self, shape: Shape, bias: bool, queries: int) -> None:
        super().__init__(shape, bias)
        self.imadpt = _ImageAdaptor(shape, queries)
        self.img_fc = nn.Linear(2 * shape.hidden_size, shape.hidden_size, bias)

    def join(self, embeds: Tensor, states: Tensor, context: Tensor | None = None) -> Tensor:
        assert context is not None
        return super().join(embeds, self.img_fc(torch.cat([states, context.expand_as(states)], -1)))

    def prefix(self, text: TargetText, embed: Embed, visual: VisualMode | None, key: int) -> Slots:
        """The adaptor's last output is the context from there on, and the others stand for the image, at its end."""
        embeds, states, numbers = text.embeds[1:], text.states[:-1], text.layout.origin[1:] - 1
        context = embeds.new_zeros(embeds.shape[1])
        inputs, positions, start = [embeds[:0]], [numbers[:0]], 0
        for is_image, members in groupby(text.is_placeholder[1:].tolist()):
            run = slice(start, start := start + len(list(members)))
            if is_image:
                pooled = self.imadpt(embeds[run])
                context = pooled[-1]
                inputs.append(pooled[:-1])
                positions.append(numbers[run][-1] + torch.arange(2 - len(pooled), 1))
            else:
                inputs.append(self.join(embeds[run], states[run], context))
                positions.append(numbers[run])
        return Slots(torch.cat(inputs), torch.cat(positions)[:, None], context)
