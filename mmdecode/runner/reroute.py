"""Reaching a model's queries and keys without touching the model.

transformers picks an attention function by a name in the config. Changing that name would affect every thread
that uses the model, so the name is changed on shallow twins, which share the originals' weights and hooks.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import AttentionInterface

from mmdecode import compat
from mmdecode.runner.layer_spec import NeedsOwnForward

M = TypeVar("M", bound=nn.Module)

# Takes queries, keys and values [batch, heads, tokens, size] and the scale; gives [batch, tokens, heads, size].
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]

_BACKEND = "mmdecode"
# Arguments of an attention function that say nothing new: the window is in the layer's spec, the order in the mask.
_REDUNDANT = frozenset({"scaling", "sliding_window", "is_causal", "position_ids", "use_cache", "output_attentions"})


def attentions_of(layer: nn.Module) -> list[nn.Module]:
    return [part for part in layer.children() if type(part).__name__.endswith("Attention")]


def reroute(root: M, targets: Collection[nn.Module], attend: Attend, strict: bool = False) -> M:
    """A twin of `root` whose `targets`, attention modules inside it, call `attend`.

    With `strict`, a mask or any other argument that `attend` would not get is refused.
    """
    AttentionInterface.register(_BACKEND, _dispatch)
    twins = {target: compat.twin(target) for target in targets}
    for target, twin in twins.items():
        vars(twin)["config"] = _Config(target.config, attend, strict)
    return substitute(root, twins)


def substitute(root: M, replacements: Mapping[nn.Module, Any]) -> M:
    """A twin of `root` with other modules in the place of some. What holds none of them is shared."""
    if root in replacements:
        replacement: M = replacements[root]
        return replacement
    children = compat.named_children(root)
    twins = {name: None if own is None else substitute(own, replacements) for name, own in children.items()}
    if all(twins[name] is child for name, child in children.items()):
        return root
    return compat.twin(root, twins)


class _Config(compat.AttentionConfig):
    def __init__(self, config: Any, attend: Attend, strict: bool) -> None:
        super().__init__(config, _BACKEND)
        self.attend = attend
        self.strict = strict


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if module.config.strict:
        _refuse_unknown({"attention_mask": attention_mask, **options})
    scale = options.get("scaling")
    return module.config.attend(query, key, value, query.shape[-1] ** -0.5 if scale is None else scale), None


def _refuse_unknown(options: dict[str, Any]) -> None:
    given = [name for name, value in options.items() if isinstance(value, Tensor) or value]
    if unknown := [name for name in given if name not in _REDUNDANT]:
        raise NeedsOwnForward(f"its attention takes {unknown[0]}, which only runtime='generic' passes on")
