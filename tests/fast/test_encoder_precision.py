"""An encoder on cheaper arithmetic, against the same encoder in float32."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import mmdecode as mm
from mmdecode.adapters import adapt
from mmdecode.core.approximation import Approximation
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.errors import UnsupportedError
from mmdecode.runner.encoder import probe
from mmdecode.runner.encoder.arithmetic import ARITHMETICS
from mmdecode.runner.kernels import chains, flash
from mmdecode.utils.files import cache_folder
from tests.fast.conftest import error, threads, wrap_forward
from tests.support import tiny

CPU = torch.device("cpu")
TRANSFORMERS = sorted(set(tiny.EVERY_BUILDER) - {"fast_vlm"})


@torch.no_grad()
def features(model, processor, kernel=None):
    exact = adapt(model, processor)
    (visual,) = mm.wrap(exact).prompt(*tiny.QUESTIONS[1]).images
    chosen = Approximation(ARITHMETICS[kernel].precision, kernel) if kernel else Approximation()
    own = exact.approximated(chosen).features(visual)
    return own.embeds if own.additions is None else torch.cat([own.embeds, own.additions.flatten(1)], 1)


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_every_family_comes_close_and_is_left_as_it_was(family):
    model, processor = tiny.shared(family)
    exact = features(model, processor)
    before = {module: (dict(vars(module)), list(module.children())) for module in model.modules()}
    for kernel, limit in (("native", 0.06), ("onednn", 0.06), ("torch", 0.02)):
        assert 1e-4 < error(features(model, processor, kernel), exact) < limit
    assert torch.equal(features(model, processor), exact)
    for module, (attributes, children) in before.items():
        assert vars(module).keys() == attributes.keys()
        assert list(module.children()) == children


@pytest.mark.parametrize("family", ["llava", "idefics3", "smolvlm", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_clip_siglip_and_qwen_have_their_norms_activations_and_attention_fused(family, monkeypatch):
    model, processor = tiny.shared(family)
    ran, call, attend = [], chains.Chain.__call__, flash.int8_attention
    monkeypatch.setattr(chains.Chain, "__call__", lambda self, x: ran.append(self._struct) or call(self, x))
    monkeypatch.setattr(flash, "int8_attention", lambda *given: ran.append(None) or attend(*given))
    features(model, processor, "native")
    mlps = sum(bool(own and own.second.panels and own.norm) for own in ran)
    outputs = sum(bool(own and not own.norm) for own in ran)
    assert ran.count(None) >= mlps == outputs >= len(adapt(model, processor)._blocks)


def test_a_result_does_not_depend_on_the_threads(family):
    with threads(3):
        shared = features(*tiny.shared(family), "native")
    with threads(1):
        assert torch.equal(features(*tiny.shared(family), "native"), shared)


class Doubled(nn.Linear):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


def replace_class(block):
    block.mlp.fc2.__class__ = Doubled


CHANGES = {
    "a hook on a product": lambda block: block.mlp.fc1.register_forward_hook(lambda _, __, output: -output),
    "a hook on a norm": lambda block: block.layer_norm1.register_forward_hook(lambda _, __, output: output.relu()),
    "a hook on the block": lambda block: block.register_forward_pre_hook(lambda _, given: (-given[0], *given[1:])),
    "a replaced forward": lambda block: setattr(block.mlp, "forward", torch.cos),
    "a class of the user's": replace_class,
    "another activation": lambda block: setattr(block.mlp, "activation_fn", nn.Tanh()),
    "one row, through data": lambda block: block.self_attn.v_proj.weight.data[5].fill_(3),
    "a norm's weights": lambda block: block.layer_norm2.weight.data.neg_(),
    "a norm's epsilon": lambda block: setattr(block.layer_norm2, "eps", 50.0),
}


@pytest.mark.parametrize("kernel", ARITHMETICS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_encoder_is_honoured(change, kernel):
    model, processor = tiny.build("llava")
    before = features(model, processor, kernel)
    CHANGES[change](adapt(model, processor)._blocks[1])
    exact = features(model, processor)
    assert error(features(model, processor, kernel), exact) < 0.06 < 0.15 < error(before, exact)


def test_pruning_is_honoured_each_time():
    model, processor = tiny.build("llava")
    for amount in (0.1, 0.9):
        prune.l1_unstructured(adapt(model, processor)._blocks[1].mlp.fc1, "weight", amount)
        assert error(features(model, processor, "native"), features(model, processor)) < 0.06


@torch.inference_mode()
def test_one_edited_weight_is_noticed_in_a_model_made_in_inference_mode():
    model, processor = tiny.build("llava")
    before = features(model, processor, "native")
    adapt(model, processor)._blocks[1].mlp.fc2.weight[0, 20] += 30
    assert error(features(model, processor, "native"), before) > 0.1


def test_an_encoder_that_would_run_its_own_layers_is_refused():
    model, processor = tiny.build("llava")
    wrap_forward(model.model.vision_tower)
    assert mm.wrap(model, processor, fast=True).approximation.encoder_precision is None
    with pytest.raises(UnsupportedError, match="tied to the original"):
        mm.wrap(model, processor, encoder_precision="int8")
    with pytest.raises(UnsupportedError, match="own layers ran"):
        features(model, processor, "native")


def test_a_dropper_leaves_no_other_features_behind():
    model, processor = tiny.build("llava")
    model.set_attn_implementation("eager")
    vlm, memory = mm.wrap(model, processor, encoder_precision="int8"), EncoderCache()
    vlm.ask(*tiny.QUESTIONS[0], methods="visionzip", memory=memory, max_new_tokens=1)
    (visual,) = vlm.prompt(*tiny.QUESTIONS[0]).images
    with torch.no_grad():
        assert torch.equal(vlm.adapter.features(visual, memory).embeds, vlm.adapter.features(visual).embeds)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_model_in_half_precision(dtype):
    model, processor = tiny.shared("llava")
    ours = features(copy.deepcopy(model).to(dtype), processor, "native")
    assert ours.dtype == dtype
    assert error(ours, features(model, processor)) < 0.06


@pytest.fixture
def fresh_probe(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    probe._seconds.cache_clear()
    yield
    probe._seconds.cache_clear()


@pytest.mark.parametrize(
    ("seconds", "any_precision", "int8"),
    [
        ({"float32": 10, "native": 3, "onednn": 7, "torch": 30}, "native", "native"),
        ({"float32": 10, "native": 3, "onednn": 2.9, "torch": 2.8}, "native", "native"),
        ({"float32": 10, "native": 3, "onednn": 2, "torch": 1}, "torch", "onednn"),
        ({"float32": 10, "onednn": 12, "torch": 30}, None, "onednn"),
        ({"float32": 10, "torch": 5}, "torch", None),
    ],
    ids=["VNNI", "a near tie", "AMX", "nothing pays", "no int8"],
)
def test_the_probe_takes_the_clearly_quickest(seconds, any_precision, int8, fresh_probe, monkeypatch):
    monkeypatch.setattr(probe, "_measure", lambda: seconds)
    assert probe.quickest(CPU) is ARITHMETICS.get(any_precision)
    assert probe.quickest(CPU, "int8") is ARITHMETICS.get(int8)


def test_the_probe_runs_once_and_leaves_out_what_is_wrong(fresh_probe, monkeypatch):
    monkeypatch.setattr(
        type(ARITHMETICS["onednn"]), "linear", lambda self, module: lambda hidden: -module(hidden).abs()
    )
    state = torch.get_rng_state()
    first = probe._seconds("native")
    assert first.keys() == {"float32", "native", "torch"}
    assert torch.equal(torch.get_rng_state(), state)

    monkeypatch.setattr(probe, "_measure", lambda: {"float32": 1.0})
    probe._seconds.cache_clear()
    assert probe._seconds("native") == first
    (stored,) = cache_folder().glob("arithmetic-*.json")
    for damaged in ("", "[1]", json.dumps({"native": 1}), json.dumps({"float32": "soon"})):
        stored.write_text(damaged)
        probe._seconds.cache_clear()
        assert probe._seconds("native") == {"float32": 1.0}
