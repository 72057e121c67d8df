"""The passes of a model that has no adapter. Its own `generate` prepares each, so that it gets what it does there."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mmdecode import compat
from mmdecode.core.past import Past

_COLUMNS = ("position_ids", "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_MASK, _STATES = "attention_mask", "output_hidden_states"
_REMEMBERED = "rope_deltas"  # of the last prompt, by Qwen2-VL and its like, on the model itself
# Kept beside the forward arguments in `Past.private`.
_MODULE, _OUTPUT = "<module>", "<output>"


def stateless(model: Any) -> Any:
    """The model, or a twin that remembers a prompt in its place, so that no request disturbs another."""
    children = compat.named_children(model)
    twins = {name: _forgetful(child) for name, child in children.items() if hasattr(child, _REMEMBERED)}
    return _forgetful(model, {**children, **twins}) if twins or hasattr(model, _REMEMBERED) else model


def _forgetful(module: Any, children: Mapping[str, Any] | None = None) -> Any:
    twin = compat.twin(module, children)
    if hasattr(module, _REMEMBERED):
        setattr(twin, _REMEMBERED, None)
    return twin


def first_pass(model: Any, inputs: Mapping[str, Any], past: Past, hidden_states: bool) -> Any:
    module, ids, config, arguments = compat.enter_generation(stateless(model), inputs)
    arguments |= _reporting(hidden_states)
    output = compat.first_forward(module, ids, config, arguments)
    arguments.pop(_STATES, None)
    arguments[compat.cache_keyword()] = output.get(compat.cache_keyword())
    arguments.pop("inputs_embeds", None)
    changing = compat.changing_arguments(module, arguments, output)
    # A model that is given no positions counts them itself, perhaps with the padding.
    positions = module.prepare_inputs_for_generation(ids, **arguments).get("position_ids")
    past.rigid = positions is None or arguments.get("position_ids") is None or bool(changing - {*_COLUMNS, _MASK})
    if arguments.get(_MASK) is not None:
        arguments[_MASK] = True  # it is made anew for each pass
    past.options = {name: value for name, value in arguments.items() if isinstance(value, int | float | str | None)}
    _store(past, module, ids, arguments, output)
    return output


def next_pass(generator: Any, tokens: Tensor, past: Past, hidden_states: bool) -> Any:
    arguments = {**past.options, **past.private, **past.columns, compat.cache_keyword(): past.cache}
    module = arguments.pop(_MODULE, None) or stateless(generator)
    last_output = arguments.pop(_OUTPUT, {})
    ids = torch.cat([arguments.pop("input_ids"), tokens], 1)
    if past.is_padded or arguments.get(_MASK):
        arguments[_MASK] = past.attention_mask(0, ids.device)
    if "logits_to_keep" in arguments:
        arguments["logits_to_keep"] = tokens.shape[1]
    arguments |= _reporting(hidden_states)
    output = compat.next_forward(module, ids, tokens.shape[1], arguments, last_output)
    arguments[compat.cache_keyword()] = output.get(compat.cache_keyword())
    _store(past, module, ids, arguments, output)
    return output


def _reporting(hidden_states: bool) -> dict[str, bool]:
    return {_STATES: True} if hidden_states else {}


def _store(past: Past, module: Any, ids: Tensor, arguments: Mapping[str, Any], output: Any) -> None:
    rest = {name: value for name, value in arguments.items() if name not in (*past.options, _MASK, _STATES)}
    past.cache = rest.pop(compat.cache_keyword(), None)
    past.columns = {"input_ids": ids, **{name: rest.pop(name) for name in _COLUMNS if name in rest}}
    past.private = {**rest, _MODULE: module, _OUTPUT: output}
