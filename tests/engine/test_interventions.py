"""Interventions, against the stock model with the same edits made by a patch or a hook."""

from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface, eager_mask

import mmdecode as mm
from examples.look_at_the_image import LookAtTheImage
from mmdecode.runner.kernels.fused import FusedLayers
from tests.support import slow, tiny
from tests.support.drafters import Oracle
from tests.support.plugins import Amplify, AmplifyAll, Steer

QUESTION = tiny.QUESTIONS[1]
OPTIONS = {"max_new_tokens": 10, "eos_token_id": [1], "seed": 0}


@contextmanager
def amplified(model, inputs, alpha, first_layer, whole_prompt):
    ids = inputs["input_ids"][0]

    def attention(module, query, key, value, mask, scaling, **_):
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
        scores = query @ key.transpose(2, 3) * scaling
        if module.layer_idx >= first_layer:
            rows = slice(0 if whole_prompt else len(ids) - 1, None)
            visual = (ids == model.config.image_token_id).nonzero()[:, 0]
            scores[:, :, rows, visual] += alpha * scores[:, :, rows, visual].abs()
        return ((scores + mask).softmax(-1) @ value).transpose(1, 2), None

    AttentionInterface.register("amplified", attention)
    AttentionMaskInterface.register("amplified", eager_mask)
    config = model.get_decoder().config
    config._attn_implementation_internal, before = "amplified", config._attn_implementation
    try:
        yield
    finally:
        config._attn_implementation_internal = before


@pytest.mark.parametrize("method", [Amplify(), AmplifyAll(), LookAtTheImage(1.5)], ids=lambda method: method.name)
@pytest.mark.parametrize("name", [*tiny.FAMILIES, "gemma3"])
def test_edited_scores(name, method):
    vlm = mm.wrap(*tiny.build(name))
    inputs = tiny.inputs(vlm.processor, [QUESTION])
    with amplified(vlm.model, inputs, method.alpha, min(method.layers(4)), method.edits_prompt):
        expected = slow.greedy(lambda tokens: slow.logits(vlm.model, inputs, tokens), 10)
    assert expected != vlm.ask(*QUESTION, **OPTIONS).tokens
    for others in ([], [Oracle({0: expected})]):
        assert vlm.ask(*QUESTION, methods=[method, *others], **OPTIONS).tokens == expected
    engine = mm.Engine(vlm, mm.EngineConfig(prefill_tokens=9, runtime="portable"))
    (output,) = engine.run([vlm.request(*QUESTION, methods=method, **OPTIONS)])
    assert output.tokens == expected


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}], ids=str)
@pytest.mark.parametrize("name", [*tiny.FAMILIES, "qwen3_vl"])
def test_edited_hidden_states(name, search):
    model, processor = tiny.build(name)
    inputs, options = tiny.inputs(processor, tiny.QUESTIONS[:2]), {"max_new_tokens": 10, **search}
    with model.get_decoder().layers[1].register_forward_hook(lambda _, __, hidden: hidden + 2 * hidden.roll(1, -1)):
        expected = model.generate(**inputs, **options)
    assert not torch.equal(expected, model.generate(**inputs, **options))
    assert torch.equal(mm.generate(model, **inputs, methods=Steer(), **options), expected)


@dataclass(frozen=True)
class Watch(mm.Intervention):
    sites: list

    def layers(self, depth):
        return [0, 3]

    def edit_scores(self, scores, site):
        assert scores.shape == (4, len(site.positions), len(site.visual)) == (4, *site.visible.shape)
        self.sites.append((site.branch, site.layer, site.positions[-1].item(), int(site.visual.sum())))
        return scores


def test_a_site_knows_its_branch_its_position_and_the_visual_keys_that_are_left():
    vlm, sites = tiny.vlm("llava"), []
    methods = ["m3id", "fastv:layer=2,dropped=0.75"]
    options = {**OPTIONS, "max_new_tokens": 2}
    assert (
        vlm.ask(*QUESTION, methods=[*methods, Watch(sites)], **options).tokens
        == vlm.ask(*QUESTION, methods=methods, **options).tokens
    )
    visual = {(0, 0): 16, (0, 3): 4, (1, 0): 0, (1, 3): 0}  # M3ID's branch has no image
    assert set(sites) == {(*where, position, count) for where, count in visual.items() for position in (-1, 0, 1)}


def test_only_layers_with_edited_scores_leave_the_native_kernel(monkeypatch):
    vlm, fused, call = tiny.vlm("llava"), set(), FusedLayers.__call__
    monkeypatch.setattr(FusedLayers, "__call__", lambda self, at, *rest: fused.update(at) or call(self, at, *rest))
    answer = vlm.ask(*QUESTION, methods=[Amplify(first=3), Steer()], **OPTIONS)
    if answer.stats.runtime != "tuned/native":
        pytest.skip("the native kernel is not available")
    assert fused == {0, 1, 2}


def test_padding_to_static_shapes_follows_the_edits(monkeypatch):
    monkeypatch.setattr("mmdecode.runner.tuned._compiled_step", lambda cuda: mm.Runtime.step)
    vlm, options = tiny.vlm("llava"), {**OPTIONS, "seed": [0, 1, 2]}
    for methods in ([Amplify(), Steer(), "jacobi:window=3"], ["fastv", "vcd", "jacobi:window=3"], ["opera:beams=2"]):
        plain, padded = (
            vlm.ask_many(tiny.QUESTIONS[1:], methods=methods, compile=on, **options) for on in (False, True)
        )
        assert [answer.tokens for answer in padded] == [answer.tokens for answer in plain]


def test_an_edit_of_the_wrong_shape_is_named():
    class Sloppy(mm.Intervention):
        def edit_hidden(self, hidden, site):
            return hidden.mean(0)

    with pytest.raises(mm.MMDecodeError, match=r"Sloppy.edit_hidden must return"):
        tiny.vlm("llava").ask(*QUESTION, methods=Sloppy())
