"""The caller's own logits processors and stopping criteria, when one call makes several requests."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from mmdecode.core.processors import is_stateless
from mmdecode.errors import UnsupportedError

_HEAVY = (nn.Module, PreTrainedTokenizerBase, ProcessorMixin)  # tools that a processor holds, and no state of its own


def own_copies(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` for one request. An object may follow the text that it is called on, so each request needs its own."""
    copied = dict(options)
    if "logits_processor" in options:
        copied["logits_processor"] = [*map(_copy_processor, options["logits_processor"])]
    if "stopping_criteria" in options:
        copied["stopping_criteria"] = [*map(_copy_criterion, options["stopping_criteria"])]
    return copied


def _copy(rule: Any) -> Any:
    if is_stateless(rule):
        return rule
    held = getattr(getattr(rule, "__self__", rule), "__dict__", {}).values()
    return copy.deepcopy(rule, {id(value): value for value in held if isinstance(value, _HEAVY)})


def _copy_processor(processor: Any) -> Any:
    try:
        return _copy(processor)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise UnsupportedError(
            f"Each request needs its own copy of the logits processor {type(processor).__name__}, which cannot be "
            f"copied ({error}). Call `ask` with a new one each time, or give its class a `__deepcopy__`."
        ) from error


def _copy_criterion(criterion: Any) -> Any:
    """One that cannot be copied holds a lock or an event: it listens to another thread, for all requests."""
    try:
        return _copy(criterion)
    except TypeError:
        return criterion
