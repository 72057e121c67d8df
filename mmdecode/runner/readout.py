"""Reading hidden states of a decoder whose layers are not ours to call."""

from collections.abc import Callable, Collection, Iterator
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from mmdecode.core.model import ForwardContext, OwnForward, Runtime
from mmdecode.errors import UnsupportedError
from mmdecode.runner.agreement import tolerance_for

_FINAL_NORMS = ("norm", "final_layernorm", "final_layer_norm", "embedding_norm", "ln_f", "norm_f", "layer_norm")
_MIXERS = ("hc_head", "hyper_connection_mixer")  # make one state of the several streams that such a decoder carries
_INSTEAD = "Guides that need only other inputs, such as VCD, RITUAL, ICD and M3ID, work on it."

Change = Callable[[Tensor, float], Tensor]
Finish = tuple[tuple[Change, float], ...]


def _soft_cap(logits: Tensor, cap: float) -> Tensor:
    return torch.tanh(logits / cap) * cap


# What a model may do to its head's output, by the name of the setting, in the order in which it does.
_CHANGES: tuple[tuple[str, Change], ...] = (
    ("logit_scale", torch.mul),
    ("output_multiplier", torch.mul),
    ("logits_scaling", torch.div),
    ("logits_scaling", torch.mul),
    ("logits_mup_width_multiplier", torch.div),
    ("final_logit_softcapping", _soft_cap),
)


class Readout(Runtime):
    """What guides may use: the states that the model's own pass reports, its final norm and its head."""

    name = "generic"

    def __init__(self, adapter: OwnForward) -> None:
        self.depth = adapter.depth
        self._name = type(adapter.model).__name__
        self._decoder = adapter.decoder
        self._head = adapter.head
        self._norm = self._part(_FINAL_NORMS)
        self._mixer = self._part(_MIXERS)
        # Gemma 3n carries several streams too [streams, rows, tokens, d], of which its layers work on one.
        self._stream = getattr(self._decoder.config, "altup_active_idx", None)
        self._finish: Finish | None = None
        self._width: int | None = None  # of the logits, where the head is padded

    def _part(self, names: Collection[str]) -> nn.Module | None:
        return next((part for name in names if (part := getattr(self._decoder, name, None)) is not None), None)

    def layer(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        raise UnsupportedError("The generic runner cannot call a single layer.")

    def norm(self, hidden: Tensor) -> Tensor:
        if self._norm is None and self._mixer is None:  # a mixer with no norm after it has one inside
            raise self._refusal("it has no final norm to read an early layer through")
        return hidden if self._norm is None else self._norm(hidden[None])[0]

    def head(self, hidden: Tensor) -> Tensor:
        return _finished(self._head(hidden[None])[0, :, : self._width], self._finish or ())

    def states(self, output: Any, taps: Collection[int]) -> dict[int, Tensor]:
        """[rows, tokens, d] per tapped layer, from the output of the model's own pass."""
        if not taps:
            return {}
        reported = list(output.hidden_states or ())
        if len(reported) <= self.depth or self._head is None:
            raise self._refusal("it does not report every layer's states")
        states = {layer: reported[-1] if layer == self.depth else self._single(reported[layer]) for layer in taps}
        if any(own.ndim != 3 or own.shape[2] != self._head.weight.shape[1] for own in states.values()):
            raise self._refusal("its states are not of the shape that its head reads")
        if self._finish is None:
            self._width = output.logits.shape[-1]
            self._finish = self._find_finish(reported[-1], output.logits[0, -1:])
        return states

    def _single(self, streams: Tensor) -> Tensor:
        if self._stream is not None:
            return streams[self._stream]
        return streams if self._mixer is None else self._mixer(streams)

    def _find_finish(self, last_states: Tensor, logits: Tensor) -> Finish:
        """A decoder's settings do not say whether the model around it applies them, but its logits do."""
        if self._stream is not None:  # it does not report its last state, and applies all
            return [*self._finishes()][-1]
        raw = self.head(last_states[0, -1:]).to(logits.device)
        allowed = logits > -1e4  # some models ban their image codes

        def error(finish: Finish) -> float:
            return float((_finished(raw, finish) - logits)[allowed].float().norm())

        best = min(self._finishes(), key=error) if raw.shape == logits.shape else None
        if best is None or error(best) > tolerance_for(raw.dtype) * float(logits[allowed].float().norm()):
            raise self._refusal("its logits are not its head's reading of its last state")
        return best

    def _finishes(self) -> Iterator[Finish]:
        settings = ((change, getattr(self._decoder.config, name, None)) for name, change in _CHANGES)
        possible = [(change, value) for change, value in settings if isinstance(value, int | float)]
        for count in range(len(possible) + 1):
            yield from combinations(possible, count)

    def _refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"DeCo, DoLa and other readers of hidden states cannot run on {self._name}: {reason}. {_INSTEAD}"
        )


def _finished(logits: Tensor, finish: Finish) -> Tensor:
    for change, value in finish:
        logits = change(logits, value)
    return logits
