"""Comparing our loop with the model's own forward pass, on a few tokens."""

import copy
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mmdecode.core.model import OwnForward
from mmdecode.core.prompt import Prompt
from mmdecode.core.prompt_state import PromptState
from mmdecode.core.tree import Tree
from mmdecode.runner.agreement import differ, tolerance_for
from mmdecode.runner.generic import GenericRunner
from mmdecode.runner.interface import DecodeItem, ModelRunner, PrefillItem
from mmdecode.runner.layers import LayerRunner
from mmdecode.runner.sandbox import Hook, Watcher, isolated, sandboxed

# Two prompts and a chain of two tokens on each, so that code which treats a call's last token apart is found out.
_PROMPT_LENGTHS = (7, 4)
_NODES = 2
# A hook may wait for a text with an image in it, or for some steps. It is cheap to try those on the hook alone.
_LONG_TEXT = 1024
_STEPS = 16

_verdicts: WeakKeyDictionary[nn.Module, tuple[Hashable, str | None]] = WeakKeyDictionary()


def _logits(runner: ModelRunner, adapter: OwnForward) -> Tensor:
    middle = adapter.vocabulary // 2
    tokens = [token for token in range(middle, adapter.vocabulary)[:32] if token not in adapter.placeholders]
    prefills, trees = [], []
    for number, length in enumerate(_PROMPT_LENGTHS):
        embed = partial(adapter.prefix, Prompt(tuple(tokens[number:][:length])))
        prompt = PromptState(embed, runner.runtime.depth, runner)
        prefills.append(PrefillItem(runner.create(), prompt, len(prompt.prefix)))
        trees.append(Tree())
        trees[-1].grow(tokens[length:][:_NODES])
    first = runner.prefill(prefills).output.logits
    step = runner.decode([DecodeItem.of(item.seq, tree) for item, tree in zip(prefills, trees, strict=True)])
    return torch.cat([first, *(step.output.logits[start : start + _NODES] for start in step.starts)])


def _stand_in(adapter: OwnForward, watch: Watcher | None = None) -> OwnForward:
    copied = copy.copy(adapter)
    copied.model = sandboxed(adapter.model, watch)
    return copied


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A hook's arguments, with `change` applied to their states [1, tokens, ...]."""
    if type(value) is tuple:
        return tuple(_mapped(item, change) for item in value)
    if type(value) is dict:
        return {name: _mapped(item, change) for name, item in value.items()}
    return change(value) if _is_states(value) else value


def _is_states(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim >= 3 and len(value) == 1


def _states(value: Any) -> Iterator[Tensor]:
    if type(value) in (tuple, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _states(item)
    elif _is_states(value):
        yield value


def _outcome(hook: Hook, arguments: tuple[Any, ...], tokens: int) -> list[Tensor]:
    """The states that a hook passes on when it is given one token so many times."""
    given = _mapped(arguments, lambda states: torch.cat([states[:, :1]] * tokens, 1))
    result = hook(*given)
    return [*_states(given[-1] if result is None else result)]


def _treats_tokens_alike(hook: Hook, arguments: tuple[Any, ...], tolerance: float) -> bool:
    """Whether a hook does the same to a token wherever in a text, and at whichever step, it comes."""
    hook = isolated(hook)
    try:
        first, *later = [_outcome(hook, arguments, tokens) for tokens in (*[1] * _STEPS, _LONG_TEXT)]
        pairs = [pair for own in later for pair in zip(own, first, strict=True)]
        return not any(differ(states.flatten(2), token.flatten(2), tolerance) for states, token in pairs)
    except Exception:  # it expects shapes that our passes may not have
        return False


@torch.no_grad()
def difference(adapter: OwnForward, runtime: str) -> str | None:
    """How a loop over the layers of that runtime differs from the model's own forward pass, if it does."""
    calls: dict[tuple[int, int], tuple[Hook, tuple[Any, ...]]] = {}  # the last of each hook on each module

    def watch(hook: Hook, arguments: tuple[Any, ...]) -> None:
        calls[id(hook), id(arguments[0])] = (hook, arguments)

    first, second = _stand_in(adapter, watch), _stand_in(adapter)
    try:
        ours = _logits(LayerRunner(first, first.runtime(runtime)), first)
    except Exception as error:  # any failure here is one that the model's own pass need not have
        return f"its layers cannot be called one by one ({str(error).rstrip('.')})"
    stock = _logits(GenericRunner(second, "probing"), second)
    tolerance = tolerance_for(stock.dtype)
    if differ(ours, stock, tolerance):
        return "its layers give other logits when they are called on several sequences at once than its own pass gives"
    if not all(_treats_tokens_alike(*call, tolerance) for call in calls.values()):
        return "a hook treats tokens differently by their place in the text"
    return None


def remembered_difference(adapter: OwnForward, runtime: str) -> str | None:
    """`difference`, found once for as long as the decoder's settings stay the same."""
    decoder = adapter.decoder
    numbers = [(name, value) for name, value in vars(decoder).items() if isinstance(value, int | float)]
    settings = (runtime, decoder.dtype, repr(vars(decoder.config)), *numbers)
    if decoder not in _verdicts or _verdicts[decoder][0] != settings:
        _verdicts[decoder] = (settings, difference(adapter, runtime))
    return _verdicts[decoder][1]
