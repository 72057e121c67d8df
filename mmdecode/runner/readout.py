"""Reading hidden states of a decoder whose layers are not ours to call."""

from collections.abc import Callable, Collection, Iterator
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from mmdecode.core.model import ForwardContext, OwnForward, Runtime
from mmdecode.errors import UnsupportedError
from mmdecode.runner.agreement import tolerance_for

_FINAL_NORMS = ("norm", "final_layernorm", "final_layer_norm", "embedding_norm", "ln_f", "layer_norm")
# What a model may do to its head's output, by the name of the setting, in the order in which it does.
_FINISHES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "logit_scale": torch.mul,
    "output_multiplier": torch.mul,
    "logits_scaling": torch.div,
    "final_logit_softcapping": lambda logits, cap: torch.tanh(logits / cap) * cap,
}
_INSTEAD = "Guides that need only other inputs, such as VCD, RITUAL, ICD and M3ID, work on it."

Finish = tuple[tuple[str, float], ...]


class Readout(Runtime):
    """What guides may use: the states that the model's own pass reports, its final norm and its head."""

    name = "generic"

    def __init__(self, adapter: OwnForward) -> None:
        self.depth = adapter.depth
        self._adapter = adapter
        self._head = adapter.generator.get_output_embeddings()
        self._finish: Finish | None = None

    def layer(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        raise UnsupportedError("The generic runner cannot call a single layer.")

    def norm(self, hidden: Tensor) -> Tensor:
        decoder = self._adapter.decoder
        for name in _FINAL_NORMS:
            if getattr(decoder, name, None) is not None:
                return getattr(decoder, name)(hidden[None])[0]
        raise UnsupportedError(f"{type(decoder).__name__} has no final norm to read an early layer through. {_INSTEAD}")

    def head(self, hidden: Tensor) -> Tensor:
        return _finished(self._head(hidden[None])[0], self._finish or ())

    def states(self, output: Any, taps: Collection[int]) -> dict[int, Tensor]:
        """[rows, tokens, d] per tapped layer, from the output of the model's own pass."""
        if not taps:
            return {}
        reported = output.hidden_states or ()
        # Gemma 3n carries several streams [streams, rows, tokens, d], of which its layers work on one.
        if (stream := getattr(self._adapter.decoder.config, "altup_active_idx", None)) is not None:
            reported = [own[stream] if own.ndim == 4 else own for own in reported]
        states = {layer: reported[-1 if layer == self.depth else layer] for layer in taps if len(reported) > self.depth}
        if not states or any(own.shape != reported[-1].shape or own.ndim != 3 for own in states.values()):
            raise self._refusal("it does not report one state per token and layer")
        if self._finish is None:
            self._finish = self._find_finish(reported[-1][0, -1:], output.logits[0, -1:])
        return states

    def _find_finish(self, last_state: Tensor, logits: Tensor) -> Finish:
        """A decoder's settings do not say whether the model around it applies them, but its logits do."""
        raw = None if self._head is None else self._head(last_state[None])[0].to(logits.device)
        if raw is not None and raw.shape == logits.shape:
            allowed = logits > -1e4  # some models ban their image codes

            def error(finish: Finish) -> float:
                return float((_finished(raw, finish) - logits)[allowed].float().norm())

            best = min(self._finishes(), key=error)
            if error(best) <= tolerance_for(raw.dtype) * float(logits[allowed].float().norm()):
                return best
        raise self._refusal("its logits are not its head's reading of its last state")

    def _finishes(self) -> Iterator[Finish]:
        config = self._adapter.decoder.config
        named = [(name, value) for name in _FINISHES if isinstance(value := getattr(config, name, None), int | float)]
        for count in range(len(named) + 1):
            yield from combinations(named, count)

    def _refusal(self, reason: str) -> UnsupportedError:
        model = type(self._adapter.model).__name__
        return UnsupportedError(
            f"DeCo, DoLa and other readers of hidden states cannot run on {model}: {reason}. {_INSTEAD}"
        )


def _finished(logits: Tensor, finish: Finish) -> Tensor:
    for name, value in finish:
        logits = _FINISHES[name](logits, value)
    return logits
