"""ImageGPT: an unconditional GPT-2 over pixels, each one of 512 colour clusters."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoImageProcessor, ImageGPTForCausalImageModeling

from mmdecode.adapters.generators.base import Condition, Frame
from mmdecode.adapters.generators.packing import linear_kernel, pack
from mmdecode.adapters.generators.pretrained import Pretrained
from mmdecode.core.model import ForwardContext, Runtime
from mmdecode.errors import require
from mmdecode.runner.kernels.linears import PLAIN
from mmdecode.runner.runtimes import require_eager


class _Blocks(Runtime):
    """ImageGPT's attention does not go through transformers' interface, so its blocks are spelt out here."""

    def __init__(self, model: Any, packed: bool) -> None:
        self.model, self.blocks, self.depth = model, model.transformer.h, len(model.transformer.h)
        linears = [(b.attn.c_attn, b.attn.c_proj, b.mlp.c_fc, b.mlp.c_proj) for b in self.blocks]
        kernel = linear_kernel([linear for own in linears for linear in own]) if packed else PLAIN
        self.name = "portable" if kernel == PLAIN else f"tuned/{kernel}"
        self.linears = [[pack(kernel, linear) for linear in own] for own in linears]

    def layer(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        block, (qkv, out, up, down) = self.blocks[index], self.linears[index]
        scale = block.attn.head_dim**-0.5 if block.attn.scale_attn_weights else 1.0
        scale /= index + 1 if block.attn.scale_attn_by_inverse_layer_idx else 1
        query, key, value = qkv(block.ln_1(hidden)).unflatten(1, (3, block.attn.num_heads, -1)).unbind(1)
        hidden = hidden + out(context.attend(index, query, key, value, scale))
        return hidden + down(block.mlp.act(up(block.ln_2(hidden))))

    def norm(self, hidden: Tensor) -> Tensor:
        normed: Tensor = self.model.transformer.ln_f(hidden)
        return normed

    def head(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model.lm_head(hidden)
        return logits


class ImageGPT(Pretrained):
    model_loader = ImageGPTForCausalImageModeling
    processor_loader = AutoImageProcessor
    needs = "lm_head"

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        self.depth = model.config.n_layer
        self.vocabulary = model.config.vocab_size - 1  # the last id starts a picture, and is never predicted
        self.grid = (math.isqrt(model.config.n_positions),) * 2
        clusters = getattr(self.processor, "clusters", None)
        require(
            clusters is not None and len(clusters) >= self.vocabulary,
            f"ImageGPT needs its image processor, with the table of {self.vocabulary} colour clusters.",
        )
        self.colours = torch.as_tensor(clusters, dtype=torch.float32, device="cpu") / 2 + 0.5

    def tokenize(self, condition: Condition, frame: Frame) -> Sequence[int]:
        return [self.vocabulary]

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embeds: Tensor = self.model.transformer.wte(tokens) + self.model.transformer.wpe(positions)
        return embeds

    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        require_eager(name, compile, "ImageGPT")
        return _Blocks(self.model, packed=name != "portable")

    def grid_of(self, pixels: Tensor) -> Tensor:
        return torch.cdist(pixels.cpu().permute(1, 2, 0), self.colours[None, : self.vocabulary]).argmin(-1)

    def paint(self, tokens: Tensor, frame: Frame) -> Tensor:
        return self.colours[tokens.cpu()].T.unflatten(1, self.grid)
