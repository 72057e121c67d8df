"""The caller's own logits processors and stopping criteria, when one call makes several requests."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedTokenizerBase, ProcessorMixin

from mmdecode.core.processors import is_stateless
from mmdecode.errors import UnsupportedError
from mmdecode.utils.functions import copy_function

_HEAVY = (nn.Module, PreTrainedTokenizerBase, ProcessorMixin)  # tools that a processor holds, and no state of its own
_PROCESSORS = (LogitsProcessor, LogitsProcessorList)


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
    if isinstance(rule, FunctionType):
        return copy_function(rule, _copy_wrapped)
    held = getattr(getattr(rule, "__self__", rule), "__dict__", {}).values()
    return copy.deepcopy(rule, {id(value): value for value in held if isinstance(value, _HEAVY)})


def _copy_wrapped(variable: Any) -> Any:
    """A function may only wrap a processor that has state. Its other variables stay shared with the caller."""
    if isinstance(variable, CellType):
        with suppress(ValueError):  # a variable that has no value yet
            if isinstance(variable.cell_contents, _PROCESSORS):
                return CellType(_copy(variable.cell_contents))
    return _copy(variable) if isinstance(variable, _PROCESSORS) else variable


def _copy_processor(processor: Any) -> Any:
    try:
        return _copy(processor)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise UnsupportedError(
            f"Each request needs its own copy of the logits processor {type(processor).__name__}, which cannot be "
            f"copied ({error}). Call `ask` with a new one each time, or give its class a `__deepcopy__`."
        ) from error


def _copy_criterion(criterion: Any) -> Any:
    """One that a call does not change stays shared: it may be the caller's switch for cancelling.

    So does one that cannot be copied, since it holds a lock or an event.
    """
    try:
        return _copy(criterion) if _keeps_state(_copy(criterion)) else criterion
    except TypeError:
        return criterion


def _keeps_state(criterion: Any) -> bool:
    if is_stateless(criterion) or isinstance(criterion, FunctionType):
        return False
    state = getattr(getattr(criterion, "__self__", criterion), "__dict__", {})
    before = repr(state)
    try:
        criterion(torch.zeros(1, 2, dtype=torch.long), None)
    except Exception:  # it wants real input, so nothing is known of it
        return True
    return repr(state) != before
