"""The parts of a transformers decoder, and what both runtimes do with them alike."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mmdecode import compat
from mmdecode.core.model import Rotary, Runtime
from mmdecode.runner.layer_spec import NeedsOwnForward, layer_specs


@dataclass(frozen=True)
class Stack:
    layers: nn.ModuleList
    norm: nn.Module
    head: nn.Module
    rotary: nn.Module | None
    config: Any
    embeddings: nn.Module | None = None

    @classmethod
    def of(cls, decoder: Any, head: nn.Module) -> "Stack":
        """From a decoder laid out like `LlamaModel`, which runs only as many layers as its config names."""
        if not all(hasattr(decoder, name) for name in ("layers", "norm", "rotary_emb")):
            raise NeedsOwnForward(f"the {decoder.config.model_type} decoder is not laid out like Llama")
        layers = decoder.layers[: decoder.config.num_hidden_layers]
        embeddings = getattr(decoder, "embed_tokens", None)
        return cls(layers, decoder.norm, head, decoder.rotary_emb, decoder.config, embeddings)


def home(module: nn.Module) -> torch.device:
    """Where a module computes, even if accelerate has offloaded its weights."""
    for part in module.modules():
        if (device := compat.execution_device(part)) is not None:
            return torch.device(device)
    return next(module.parameters()).device


def float_dtype(module: nn.Module) -> torch.dtype:
    """What a module computes in, even if some of its weights are quantised."""
    return next(weight.dtype for weight in module.parameters() if weight.is_floating_point())


def stable_length(rotary: Any) -> int | None:
    """The length past which LongRoPE and dynamic scaling change their frequencies."""
    kinds = getattr(rotary, "rope_type", "default")
    lengths = []
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if kind == "longrope":
            parameters = rotary.config.rope_parameters
            lengths.append(parameters.get(layer_type, parameters)["original_max_position_embeddings"])
        elif "dynamic" in kind:
            lengths.append(rotary.original_max_seq_len)
    return min(lengths, default=None)


class StackRuntime(Runtime):
    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.depth = len(stack.layers)
        self.specs = layer_specs(stack.config, stack.layers)
        self.stable_length = stable_length(stack.rotary)
        self._typed = stack.rotary is not None and "layer_type" in inspect.signature(stack.rotary.forward).parameters
        self._sections = compat.rotary_sections(stack.rotary)

        config = stack.config
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        self.token_bytes = 2 * self.depth * kv_heads * head_size * next(stack.layers.parameters()).itemsize

    def window(self, layer: int) -> int | None:
        return self.specs[layer].window

    def rotary(self, layer: int, like: Tensor, positions: Tensor) -> Rotary | None:
        module = self.stack.rotary
        if module is None:
            return None
        ids = positions.T.to(like.device)  # [1, T], or [axes, T]
        if self._sections:
            ids = ids[:, None].expand(len(self._sections), 1, -1)
        elif len(ids) > 1:
            ids = ids[:, None]
        kind = [self.specs[layer].kind] if self._typed else []
        if self.stable_length is not None:
            # Such a module remembers the longest text that it has seen, until it sees a short one.
            module = compat.twin(module, own_buffers=True)
            module(like[:1], torch.zeros_like(ids[..., :1]), *kind)
        cos, sin = module(like[:1], ids, *kind)
        if self._sections:
            cos, sin = compat.merged_axes(cos, self._sections), compat.merged_axes(sin, self._sections)
        return cos[0], sin[0]

    def norm(self, hidden: Tensor) -> Tensor:
        normed: Tensor = self.stack.norm(hidden[None])[0]
        return normed
