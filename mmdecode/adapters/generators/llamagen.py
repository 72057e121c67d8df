"""LlamaGen (Sun et al. 2024, arXiv 2406.06525): a Llama with two-axis rotary positions, after a class or a text."""

from __future__ import annotations

import html
import re
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, T5EncoderModel
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from mmdecode.adapters.generators.autoencoders import CodeDecoder, GreyLevels, Painting
from mmdecode.adapters.generators.base import Condition, Frame, PicturePrompt, TokenGenerator
from mmdecode.adapters.generators.checkpoints import CARD, Checkpoint, Weights, require_keys
from mmdecode.core.approximation import Approximation
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.host import send
from mmdecode.core.model import Rotary, Runtime
from mmdecode.core.prompt import EmbeddedPrompt, Layout, Prompt
from mmdecode.errors import MMDecodeError, require
from mmdecode.runner.runtimes import choose_runtime
from mmdecode.runner.selection import usable_decoder_precision
from mmdecode.runner.stack import Stack

_HEADS = {768: 12, 1024: 16, 1280: 20, 1536: 24, 3200: 32}  # by width
CLASSES = "cls_embedding.embedding_table.weight"
BUFFERS = r"freqs_cis|causal_mask|layers\.\d+\.attention\.kv_cache\.[kv]_cache"
_NO_TEXT = -1  # stands for a row of the learnt unconditional caption
_LAYER_NAMES = {
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


class _GridRotary(nn.Module):
    """Half the angles follow the row and half the column. In the prefix, cosine and sine are both zero."""

    table: Tensor

    def __init__(self, prefix: int, grid: int, head_size: int) -> None:
        super().__init__()
        with torch.device("cpu"):
            angles = torch.arange(grid)[:, None] * 10000.0 ** (-4 * torch.arange(head_size // 4) / head_size)
        angles = torch.cat([angles.repeat_interleave(grid, 0), angles.repeat(grid, 1)], 1).repeat(1, 2)
        table = F.pad(torch.stack([angles.cos(), angles.sin()]), (0, 0, prefix, 0))
        self.register_buffer("table", table, persistent=False)

    def forward(self, like: Tensor, position_ids: Tensor) -> Rotary:
        cos, sin = self.table[:, position_ids].to(like.dtype)
        return cos, sin


class ClassEmbedding(nn.Module):
    length = 1

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.embedding_table = nn.Embedding(classes + 1, width)  # the last row is unconditional

    def forward(self, labels: Tensor) -> Tensor:
        embeds: Tensor = self.embedding_table(labels)
        return embeds


class CaptionEmbedding(nn.Module):
    def __init__(self, length: int, features: int, width: int) -> None:
        super().__init__()
        self.length = length
        self.uncond_embedding = nn.Parameter(torch.zeros(length, features))
        self.cap_proj = nn.ModuleDict({"fc1": nn.Linear(features, width, False), "fc2": nn.Linear(width, width, False)})

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.cap_proj["fc1"](features.to(self.uncond_embedding))
        embeds: Tensor = self.cap_proj["fc2"](F.gelu(hidden, approximate="tanh"))
        return embeds


class LlamaGenNetwork(nn.Module):
    def __init__(
        self,
        condition: ClassEmbedding | CaptionEmbedding,
        *,
        codes: int,
        grid: int,
        width: int,
        inner: int,
        depth: int,
        heads: int,
        two_heads: bool = False,
    ) -> None:
        """With `two_heads` it is a NAR, whose `right` head reads the states before the last block."""
        super().__init__()
        require(width % (4 * heads) == 0, f"A width of {width} cannot have {heads} heads with two-axis positions.")
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "vocab_size": codes}
        self.llama = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=heads, rms_norm_eps=1e-5))
        self.llama.model.rotary_emb = _GridRotary(condition.length, grid, width // heads)
        self.cls_embedding: Any = condition
        self.grid = grid
        if two_heads:
            self.right = nn.ModuleDict({"norm": LlamaRMSNorm(width, 1e-5), "head": nn.Linear(width, codes, False)})


def _as_llama(original: Weights, heads: int) -> Weights:
    """Keys that are not known keep their names."""
    ends = {"norm": "llama.model.norm", "output": "llama.lm_head"}
    if any(key.startswith("medusa_") for key in original):
        ends = {"norm": "right.norm", "output": "right.head", **{f"medusa_{old}": new for old, new in ends.items()}}
    names = {"tok_embeddings": "llama.model.embed_tokens", **ends}
    weights = Weights(original, original.path)
    for layer in range(original.count("layers")):
        names |= {f"layers.{layer}.{old}": f"llama.model.layers.{layer}.{new}" for new, old in _LAYER_NAMES.items()}
        joined = f"layers.{layer}.attention.wqkv.weight"
        for kind, rows in zip("qkv", original[joined].chunk(3), strict=True):
            if kind != "v":  # the original rotates neighbouring channels, and Llama the two halves of a head
                rows = rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
            weights[f"llama.model.layers.{layer}.self_attn.{kind}_proj.weight"] = rows
        del weights[joined]
    require_keys(str(original.path), [f"{old}.weight" for old in names if f"{old}.weight" not in original])
    for old, new in names.items():
        weights[f"{new}.weight"] = weights.pop(f"{old}.weight")
    return weights.renamed({r"^tok_embeddings\.bias": "llama.model.embed_tokens.bias"})  # a student has one


def converted(checkpoint: Checkpoint, weights: Weights) -> tuple[Weights, dict[str, Any]]:
    """Under transformers' names, and the sizes that they give to `LlamaGenNetwork`."""
    is_converted = "llama.lm_head.weight" in weights
    codes, width = weights["llama.lm_head.weight" if is_converted else "output.weight"].shape
    heads = checkpoint.heads(width, _HEADS)
    weights = weights if is_converted else _as_llama(weights, heads)
    inner, depth = len(weights["llama.model.layers.0.mlp.up_proj.weight"]), weights.count("llama.model.layers")
    return weights, {"codes": codes, "width": width, "inner": inner, "depth": depth, "heads": heads}


def _grid(checkpoint: Checkpoint, is_nar: bool, by_class: bool) -> int:
    """Nothing in the weights depends on the resolution. LlamaGen's files have it in their names; NAR's mislead."""
    if checkpoint.settings.grid:
        return checkpoint.settings.grid
    if is_nar and by_class:
        return 16
    if named := re.search(r"_(256|384|512)\.", checkpoint.file):
        return int(named[1]) // 16
    raise MMDecodeError(f"Give the tokens along a side of {checkpoint.file}'s pictures with grid= or in {CARD}.")


def load_network(
    checkpoint: Checkpoint, weights: Weights, device: torch.device, dtype: torch.dtype | None
) -> LlamaGenNetwork:
    weights, sizes = converted(checkpoint, weights)
    is_nar = "right.head.weight" in weights
    with torch.device("meta"):
        condition: ClassEmbedding | CaptionEmbedding
        if CLASSES in weights:
            condition = ClassEmbedding(len(weights[CLASSES]) - 1, sizes["width"])
        else:
            length, features = weights["cls_embedding.uncond_embedding"].shape
            condition = CaptionEmbedding(length, features, sizes["width"])
        grid = _grid(checkpoint, is_nar, CLASSES in weights)
        network = LlamaGenNetwork(condition, grid=grid, two_heads=is_nar, **sizes)
    return weights.fill(network, device, dtype, known=BUFFERS)


class TextEncoder:
    """T5, on captions cleaned roughly as LlamaGen's were in training."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype, **hub: Any) -> None:
        dtype = torch.bfloat16 if dtype == torch.float16 else dtype  # T5 overflows in float16
        self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub)
        self.model = T5EncoderModel.from_pretrained(name, dtype=dtype, **hub).to(device)
        self.width: int = self.model.config.d_model
        self._lock = threading.Lock()

    def tokenize(self, text: str) -> Sequence[int]:
        words = re.sub(r"<[^<>]*>|(https?://|www\.)\S+", " ", html.unescape(text).lower()).split()
        with self._lock:
            return list(self.tokenizer(" ".join(words))["input_ids"])

    def features(self, ids: Tensor) -> Tensor:
        features: Tensor = self.model(ids[None]).last_hidden_state[0]
        return features


class LlamaGen(TokenGenerator):
    text_top_k = 1000

    def __init__(self, network: LlamaGenNetwork, painting: Painting, text: TextEncoder | None = None) -> None:
        super().__init__(network)
        self.llama, self.painting, self.text = network.llama, painting, text
        self.depth, self.vocabulary = self.llama.config.num_hidden_layers, self.llama.config.vocab_size
        self.grid, self.cell = (network.grid, network.grid), painting.cell
        if isinstance(network.cls_embedding, ClassEmbedding):
            self.takes, self.guidance, self.top_k = "class", 4.0, 2000
            self.classes = network.cls_embedding.embedding_table.num_embeddings - 1
        else:
            self.takes, self.guidance, self.top_k = "text", 7.5, self.text_top_k
            wanted = network.cls_embedding.uncond_embedding.shape[1]
            require(text and text.width == wanted, f"This checkpoint needs a T5 text_encoder of width {wanted}.")

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, weights: Weights, device: torch.device, dtype: torch.dtype | None
    ) -> LlamaGen:
        network, by_class = load_network(checkpoint, weights, device, dtype), CLASSES in weights
        codes, dtype = network.llama.config.vocab_size, network.llama.dtype
        painting: Painting = GreyLevels(codes)
        if not checkpoint.settings.pixels:
            vae = checkpoint.autoencoder(f"vq_ds16_{'c2i' if by_class else 't2i'}.pt")
            found = len(vae["quantize.embedding.weight"])
            require(found == codes, f"The autoencoder has {found} codes, and {checkpoint.file} has {codes}.")
            painting = CodeDecoder.load(vae, device, dtype)
        hub = checkpoint.hub_elsewhere
        text = None if by_class else TextEncoder(checkpoint.settings.text_encoder, device, dtype, **hub)
        return cls(network, painting, text)

    def tokenize(self, condition: Condition, frame: Frame) -> Sequence[int]:
        if self.text is None:
            assert isinstance(condition, int)
            return [condition]
        ids, most = self.text.tokenize(str(condition)), self.model.cls_embedding.length
        require(len(ids) <= most, f"The prompt has {len(ids)} tokens, and this model reads {most}. Shorten it.")
        return ids

    def blank(self, prompt: PicturePrompt) -> Sequence[int]:
        return [self.classes] if self.text is None else [_NO_TEXT] * len(prompt.ids)

    def prefix(self, prompt: Prompt, memory: EncoderCache | None = None) -> EmbeddedPrompt:
        # The original pads a caption on the left and masks the padding, which is the same as leaving it out.
        condition, layout = self.model.cls_embedding, Layout.text(torch.tensor(prompt.ids))
        padding, inputs = condition.length - len(layout), send(layout.ids, self.device)
        if self.text is not None:
            inputs = condition.uncond_embedding[padding:] if prompt.ids[0] == _NO_TEXT else self.text.features(inputs)
        return EmbeddedPrompt(replace(layout, positions=layout.positions + padding), condition(inputs))

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embeds: Tensor = self.llama.model.embed_tokens(tokens)
        return embeds

    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        stack = Stack.of(self.llama.model, self.llama.lm_head)
        return choose_runtime(stack, name, compile, self.approximation.decoder_precision)

    def rounded(self, precision: str) -> Self:
        usable = usable_decoder_precision(self, precision)
        return self.approximated(Approximation(decoder_precision=usable)) if usable else self

    def grid_of(self, pixels: Tensor) -> Tensor:
        return self.painting.encode(2 * pixels - 1)

    def paint(self, tokens: Tensor, frame: Frame) -> Tensor:
        pixels: Tensor = self.painting(tokens.view(self.grid))
        return pixels.float() / 2 + 0.5
