"""Reaching a model's queries and keys without touching the model.

transformers picks an attention function by a name in the config. Changing that name would affect every thread
that uses the model, so the name is changed on shallow twins, which share the originals' weights and hooks.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import AttentionInterface

M = TypeVar("M", bound=nn.Module)

# Takes queries, keys and values [batch, heads, tokens, size] and the scale; gives [batch, tokens, heads, size].
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]

_BACKEND = "mmdecode"


def reroute(root: M, targets: Collection[nn.Module], attend: Attend) -> M:
    """A twin of `root` whose `targets`, attention modules inside it, call `attend`."""
    AttentionInterface.register(_BACKEND, _dispatch)
    if root in targets:
        twin: Any = _twin(root)
        twin.config = _Config(root.config, attend)
    else:
        children = {
            name: None if child is None else reroute(child, targets, attend) for name, child in root._modules.items()
        }
        if all(children[name] is child for name, child in root._modules.items()):
            return root
        twin = _twin(root)
        twin._modules = children
    result: M = twin
    return result


class _Config:
    _attn_implementation = _BACKEND

    def __init__(self, config: Any, attend: Attend) -> None:
        self._config, self.attend = config, attend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _dispatch(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    scale = options.get("scaling")
    return module.config.attend(query, key, value, query.shape[-1] ** -0.5 if scale is None else scale), None


def _twin(module: M) -> M:
    twin = copy.copy(module)
    for name, value in vars(module).items():
        # accelerate and peft replace `forward` on the instance with callables bound to it.
        if isinstance(value, MethodType) and value.__self__ is module:
            vars(twin)[name] = MethodType(value.__func__, twin)
        elif isinstance(value, partial) and value.args[:1] and value.args[0] is module:
            vars(twin)[name] = update_wrapper(partial(value.func, twin, *value.args[1:], **value.keywords), value)
    for name in ("_forward_hooks", "_forward_pre_hooks"):
        hooks = vars(module)[name].items()
        vars(twin)[name] = OrderedDict((key, partial(_on_original, hook, module)) for key, hook in hooks)
    return twin


def _on_original(hook: Callable[..., Any], original: nn.Module, twin: nn.Module, *arguments: Any) -> Any:
    return hook(original, *arguments)
