"""Comparing our loop with the model's own forward pass, on a few tokens."""

import copy
from collections.abc import Hashable
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mmdecode.core.model import OwnForward
from mmdecode.core.prompt import Prompt
from mmdecode.core.prompt_state import PromptState
from mmdecode.core.tree import Tree
from mmdecode.runner.generic import GenericRunner
from mmdecode.runner.interface import DecodeItem, ModelRunner, PrefillItem
from mmdecode.runner.layers import LayerRunner
from mmdecode.runner.sandbox import sandboxed

# Two prompts and a chain of two tokens on each, so that code which treats a call's last token apart is found out.
_PROMPT_LENGTHS = (7, 4)
_NODES = 2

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


def _stand_in(adapter: OwnForward) -> OwnForward:
    copied = copy.copy(adapter)
    copied.model = sandboxed(adapter.model)
    return copied


@torch.no_grad()
def difference(adapter: OwnForward, runtime: str) -> str | None:
    """How a loop over the layers of that runtime differs from the model's own forward pass, if it does."""
    first, second = _stand_in(adapter), _stand_in(adapter)
    try:
        ours = _logits(LayerRunner(first, first.runtime(runtime)), first)
    except Exception as error:  # any failure here is one that the model's own pass need not have
        return f"its layers cannot be called one by one ({str(error).rstrip('.')})"
    stock = _logits(GenericRunner(second, "probing"), second)
    tolerance = max(1e-4, 4 * torch.finfo(stock.dtype).eps)
    distance = (ours.to(stock.device).float() - stock.float()).norm(dim=1) / stock.float().norm(dim=1)
    if bool((distance > tolerance).any()):
        return "its layers give other logits when they are called on several sequences at once than its own pass gives"
    return None


def remembered_difference(adapter: OwnForward, runtime: str) -> str | None:
    """`difference`, found once for as long as the decoder's settings stay the same."""
    decoder = adapter.decoder
    numbers = [(name, value) for name, value in vars(decoder).items() if isinstance(value, int | float)]
    settings = (runtime, decoder.dtype, repr(vars(decoder.config)), *numbers)
    if decoder not in _verdicts or _verdicts[decoder][0] != settings:
        _verdicts[decoder] = (settings, difference(adapter, runtime))
    return _verdicts[decoder][1]
