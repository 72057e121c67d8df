"""The parts of a transformers decoder, and what both runtimes do with them alike."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mmdecode.core.model import Rotary, Runtime


@dataclass(frozen=True)
class Stack:
    layers: nn.ModuleList
    norm: nn.Module
    head: nn.Module
    rotary: nn.Module | None
    config: Any

    @classmethod
    def of(cls, decoder: Any, head: nn.Module) -> "Stack":
        """From a decoder laid out like `LlamaModel`."""
        return cls(decoder.layers, decoder.norm, head, decoder.rotary_emb, decoder.config)


def home(module: nn.Module) -> torch.device:
    """Where a module computes, even if accelerate has offloaded its weights."""
    for part in module.modules():
        device = getattr(getattr(part, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return next(module.parameters()).device


def user_hooks(module: nn.Module) -> bool:
    """Whether forward hooks are set, besides those that transformers leaves behind to capture outputs."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


class StackRuntime(Runtime):
    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.depth = len(stack.layers)
        window = getattr(stack.config, "sliding_window", None)
        self._types = getattr(stack.config, "layer_types", None) or ["sliding_attention"] * self.depth
        self._windows = [window if kind == "sliding_attention" else None for kind in self._types]
        self._typed = stack.rotary is not None and "layer_type" in inspect.signature(stack.rotary.forward).parameters

    def window(self, layer: int) -> int | None:
        return self._windows[layer]

    def rotary(self, layer: int, like: Tensor, positions: Tensor) -> Rotary | None:
        if self.stack.rotary is None:
            return None
        # [1, T], or [axes, 1, T]. A model with several axes repeats a single one by itself.
        ids = positions.T if positions.shape[1] == 1 else positions.T[:, None]
        cos, sin = self.stack.rotary(like[:1], ids.to(like.device), *([self._types[layer]] if self._typed else []))
        return cos[0], sin[0]

    def norm(self, hidden: Tensor) -> Tensor:
        normed: Tensor = self.stack.norm(hidden[None])[0]
        return normed
