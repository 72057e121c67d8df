"""The private names in `compat.py` exist. Some are read with a default, so a renaming would raise nothing."""

import ast
import inspect
import pkgutil
import re
from functools import cache

import pytest
import torch
from accelerate import PartialState
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from transformers import DynamicCache, GenerationMixin

from mmdecode import compat
from tests.support import tiny
from tests.versions.releases import RELEASE, excuse

OURS = {"_config"}
# The last minor release that is known to lack each.
LATER = {"_is_user_defined": (5, 12), "_prepare_position_ids_for_generation": (5, 0)}
LATER["_output_capturing_hooks_installed"] = (5, 0)


def model():
    return tiny.shared("llava")[0]


@cache
def entered():
    """The config and the cache that `generate` hands to its loop."""
    keyword = compat.cache_keyword()
    inputs = {"input_ids": torch.tensor([[9, 10]]), keyword: DynamicCache()}
    _, _, config, arguments = compat.enter_generation(model(), inputs)
    return config, arguments[keyword]


def reporting():
    model, processor = tiny.build("llava")
    model(**tiny.inputs(processor), output_hidden_states=True)
    return model.model.language_model


def dispatched():
    return add_hook_to_module(nn.Linear(1, 1), AlignDevicesHook("cpu"))


def owners(owner, names):
    return dict.fromkeys(names.split(), owner)


OWNERS = {
    **owners(lambda: entered()[0], "_pad_token_tensor _eos_token_tensor"),
    **owners(lambda: entered()[1], "_is_user_defined"),
    **owners(lambda: model().config, "_attn_implementation"),
    **owners(
        lambda: GenerationMixin, "_prefill _prepare_position_ids_for_generation _update_model_kwargs_for_generation"
    ),
    **owners(nn.Identity, "_parameters _buffers _modules _forward_hooks _forward_pre_hooks"),
    **owners(nn.Identity, "_forward_hooks_with_kwargs _forward_pre_hooks_with_kwargs"),
    **owners(lambda: nn.modules.module, "_global_forward_hooks _global_forward_pre_hooks"),
    **owners(lambda: torch.compile(nn.Identity(), backend="eager"), "_orig_mod"),
    **owners(lambda: torch, "_dynamo _C"),
    **owners(lambda: torch._C, "_cuda_endAllocateToPool"),
    **owners(lambda: torch.cpu, "_is_avx512_bf16_supported _is_vnni_supported _is_amx_tile_supported"),
    **owners(lambda: torch.zeros(1), "_version"),
    **owners(lambda: torch.ops.mkldnn, "_reorder_linear_weight _linear_pointwise"),
    **owners(reporting, "_output_capturing_hooks_installed"),
    **owners(dispatched, "_hf_hook _old_forward"),
    **owners(lambda: PartialState, "_reset_state"),
}


def test_every_private_name_is_listed():
    nodes = list(ast.walk(ast.parse(inspect.getsource(compat))))
    words = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    words |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    assert {word for word in words if re.fullmatch(r"_[a-zA-Z]\w*", word)} - OURS == OWNERS.keys()


@pytest.mark.parametrize("name", OWNERS)
def test_it_exists(name):
    exists = hasattr(OWNERS[name](), name)
    excuse(not exists and LATER.get(name, ()) >= RELEASE, f"there is no {name}, and `compat` does without")
    if name.startswith("_cuda") and not torch.backends.cuda.is_built():
        pytest.skip("this build of torch has no CUDA")
    assert exists


def test_the_scan_of_transformers_models_is_cached():
    assert hasattr(pkgutil.resolve_name(f"transformers.utils.import_utils:{compat.MODEL_SCAN}"), "cache_info")


def test_the_compilers_settings_exist():
    compat.mark_static_address(torch.zeros(1))
    with compat.recompile_limit(77):
        assert torch._dynamo.config.recompile_limit == 77


def test_what_transformers_leaves_on_a_model_is_not_taken_for_the_users():
    model, processor = tiny.build("llava")
    model(**tiny.inputs(processor), output_hidden_states=True)
    assert not any(map(compat.user_hooks, model.modules()))


@pytest.mark.parametrize("name", [compat.RAY_CLUSTER_SWITCH, compat.RAY_API_SERVER])
def test_rays_names_exist(name):
    pytest.importorskip("ray")
    assert pkgutil.resolve_name(name) is not None
