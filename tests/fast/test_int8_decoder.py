"""The 8-bit decoder: against stock on the same rounded weights, and the promises within it."""

from functools import cache

import pytest
import torch
from torch import nn

import mmdecode as mm
from mmdecode.errors import UnsupportedError
from mmdecode.runner.layers import LayerRunner
from tests.fast.conftest import error, threads
from tests.fast.test_int8_kernels import half_above, in_blocks
from tests.support import tiny
from tests.support.drafters import Oracle
from tests.support.plugins import Amplify, AmplifyAll

LOGITS = {"max_new_tokens": 12, "min_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
DECODERS = {
    "llama": ("llava", {}),
    "window": ("llava", {"model_type": "mistral", "sliding_window": 7}),
    "head norms": ("llava", {"model_type": "qwen3", "head_dim": 32, "intermediate_size": 100}),
    "biases and three axes": ("qwen2_5_vl", {}),
}


@cache
def fast(name):
    family, text = DECODERS[name]
    return mm.wrap(*tiny.build(family, **text), fast=True, encoder_precision="int8", decoder_precision="int8")


@pytest.mark.parametrize("name", DECODERS)
def test_it_is_the_stock_model_on_rounded_weights(name, monkeypatch):
    family, text = DECODERS[name]
    vlm, (rounded, processor) = (
        mm.wrap(*tiny.build(family, **text), decoder_precision="int8"),
        tiny.build(family, **text),
    )
    for module in (*rounded.get_decoder().layers.modules(), rounded.lm_head):
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(in_blocks(module.weight.detach(), 127, half_above))
    batch = tiny.inputs(processor, tiny.QUESTIONS)
    stock, exact = rounded.generate(**batch, **LOGITS), vlm.model.generate(**batch, **LOGITS)
    first = mm.generate(vlm, **batch, **LOGITS)
    assert first.stats[0].runtime == "tuned/int8"
    assert 1e-3 < error(first.logits[0], stock.logits[0]) < 0.08

    monkeypatch.setattr(LayerRunner, "_rounds", lambda *_: False)  # which leaves only the weights rounded
    ours = mm.generate(vlm, **batch, **LOGITS)
    assert error(torch.stack(ours.logits), torch.stack(stock.logits)) < 1e-4 < error(ours.logits[0], exact.logits[0])


def logits(vlm, questions, methods=None, **config):
    """Of each request's every token."""
    engine = mm.Engine(vlm, mm.EngineConfig(isolate_errors=False, **config))
    options = {"methods": methods, "max_new_tokens": 6, "min_new_tokens": 6, "seed": 1}
    requests = [vlm.request(*question, tag=at, **options) for at, question in enumerate(questions)]
    for request in requests:
        object.__setattr__(request, "annotate", lambda choice: choice.logits.clone())
    outputs = sorted(engine.run(requests), key=lambda output: output.tag)
    return [torch.stack(list(output.notes)) for output in outputs], outputs


@pytest.mark.parametrize("methods", [None, "vcd+fastv", Amplify(), AmplifyAll()], ids=["plain", "vcd", "last", "all"])
@pytest.mark.parametrize("name", DECODERS)
def test_a_request_stands_alone(name, methods):
    """Rounding would make any difference in a prompt's sums a hundred times as large as this allows."""
    vlm, (image, text) = fast(name), tiny.QUESTIONS[1]
    questions = [(image, text + " Be brief."), tiny.QUESTIONS[0], (image, text), tiny.QUESTIONS[2]]
    alone = [logits(vlm, [question], methods)[0][0] for question in questions]
    for config in ({}, {"prefill_tokens": 13}, {"max_requests": 1}):
        with threads(3):
            together, outputs = logits(vlm, questions, methods, **config)
        assert max(map(error, together, alone)) < 2e-5
    assert methods or outputs[2].stats.cached_tokens


def test_edited_and_plain_prompts_share_a_pass():
    vlm, sets = fast("llama"), [AmplifyAll(), None, AmplifyAll(), None]
    requests = [
        vlm.request(*question, methods=methods, max_new_tokens=8, tag=at)
        for at, (question, methods) in enumerate(zip(tiny.QUESTIONS, sets, strict=True))
    ]
    together = {output.tag: output.tokens for output in mm.Engine(vlm).run(requests)}
    assert together == {request.tag: next(mm.Engine(vlm).run([request])).tokens for request in requests}


@pytest.mark.parametrize("methods", [[], ["vcd", "patchmerge"], ["deco", "fastv"]], ids=["plain", "vcd", "deco"])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_speculation_is_invisible(methods, temperature):
    vlm, seeds = fast("llama"), list(range(len(tiny.QUESTIONS)))
    options = {"seed": seeds, "temperature": temperature, "max_new_tokens": 24}
    plain = vlm.ask_many(list(tiny.QUESTIONS), methods=methods, **options)
    oracle = Oracle({seed: answer.tokens for seed, answer in zip(seeds, plain, strict=True)})
    drafted = vlm.ask_many(list(tiny.QUESTIONS), methods=[*methods, oracle], **options)
    assert [answer.tokens for answer in drafted] == [answer.tokens for answer in plain]
    assert sum(answer.stats.passes for answer in drafted) < sum(answer.stats.passes for answer in plain)


def test_an_answer_is_not_taken_for_part_of_a_later_prompt():
    vlm = fast("llama")
    engine, first = mm.Engine(vlm), vlm.request(*tiny.QUESTIONS[1], max_new_tokens=40, min_new_tokens=40)
    (output,) = engine.run([first])
    prompt = mm.Prompt((*first.prompt.ids, *output.tokens, 30), first.prompt.images)
    (later,) = engine.run([mm.Request(prompt, mm.SamplingParams(max_new_tokens=1))])
    assert later.stats.cached_tokens == len(first.prompt.ids)


def test_changed_weights_are_rounded_again():
    model, processor = tiny.build("llava")
    vlm = mm.wrap(model, processor, decoder_precision="int8")
    (before,), _ = logits(vlm, tiny.QUESTIONS[:1])
    model.get_decoder().layers[1].mlp.down_proj.weight.data[7] += 1
    (after,), _ = logits(vlm, tiny.QUESTIONS[:1])
    (exact,), _ = logits(mm.wrap(model, processor), tiny.QUESTIONS[:1])
    assert error(after[0], exact[0]) < 0.08 < 0.2 < error(before[0], exact[0])


def test_what_would_bypass_it_is_refused():
    vlm = mm.wrap(*tiny.build("llava"), decoder_precision="int8")
    for options in ({"runtime": "portable"}, {"runtime": "generic"}):
        with pytest.raises(UnsupportedError, match=r"needs the tuned runtime.*decoder_precision='exact'"):
            vlm.ask(*tiny.QUESTIONS[0], **options)
    vlm.model.get_decoder().layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="hooks"):
        vlm.ask(*tiny.QUESTIONS[0])
