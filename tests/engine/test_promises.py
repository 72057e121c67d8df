"""The five promises of docs/architecture.md, on every kind of model."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mmdecode as mm
from tests.support import slow, tiny
from tests.support.drafters import Oracle

RUNTIMES = ("tuned", "portable")
SAMPLING = {"do_sample": True, "temperature": 0.9, "top_k": 20}
COMBINATIONS = ([], ["vcd"], ["fastv"], ["vcd", "fastv"])


@pytest.mark.parametrize("runtime", ["auto", "portable"])
@pytest.mark.parametrize("name", sorted(tiny.BUILDERS))
def test_greedy_tokens_and_logits_equal_stock(name, runtime):
    model, processor = tiny.shared(name)
    batch = tiny.inputs(processor, tiny.questions(name))
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "return_dict_in_generate": True, "output_logits": True}
    stock = model.generate(**batch, **options)
    ours = mm.generate(model, **batch, runtime=runtime, **options)
    assert ours.stats[0].runtime.startswith("tuned" if runtime == "auto" and name != "gemma3" else "portable")
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, atol=3e-4, rtol=1e-4)
    assert len({tuple(row[-20:]) for row in ours.sequences.tolist()}) == len(tiny.questions(name))


@pytest.mark.parametrize("methods", ["vcd:alpha=0", "fastv:keep=1", "ngram", "vcd:alpha=0+fastv:keep=1+ngram:nodes=6"])
def test_neutral_settings_equal_stock(family, methods):
    model, processor = tiny.shared(family)
    batch = tiny.inputs(processor, tiny.QUESTIONS)
    stock = model.generate(**batch, max_new_tokens=40)
    assert torch.equal(mm.generate(model, **batch, methods=methods, max_new_tokens=40), stock)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("search", [{}, SAMPLING, {"repetition_penalty": 1.3}], ids=["greedy", "sampled", "lockstep"])
@pytest.mark.parametrize("methods", COMBINATIONS, ids="+".join)
@pytest.mark.pairwise
def test_drafting_is_invisible(family, methods, search, runtime):
    model, processor = tiny.shared(family)
    batch = tiny.inputs(processor, tiny.QUESTIONS)
    options = {"max_new_tokens": 24, "seed": 5, "return_dict_in_generate": True, "runtime": runtime, **search}
    plain = mm.generate(model, **batch, methods=methods, **options)
    oracle = Oracle(dict(zip(plain.seeds, slow.new_tokens(plain.sequences, batch), strict=True)))
    for drafters in ([oracle], [mm.NGram(), oracle]):
        drafted = mm.generate(model, **batch, methods=[*methods, *drafters], **options)
        assert torch.equal(drafted.sequences, plain.sequences)
        assert sum(s.passes for s in drafted.stats) < 0.8 * sum(s.passes for s in plain.stats)


@pytest.mark.parametrize(
    "search", [{"temperature": 1.0}, {"num_beams": 3}, {"num_beams": 2, "temperature": 1.0}], ids=str
)
def test_a_request_stands_alone(family, search):
    vlm, questions, seeds = tiny.vlm(family), [*tiny.QUESTIONS, (tiny.QUESTIONS[0][0], "And?")], [11, 12, 13, 14, 15]
    for methods in (["vcd"], ["vcd", "fastv"]):
        options = {"methods": methods, "max_new_tokens": 20, **search}
        alone = [vlm.ask(*pair, seed=seed, **options).tokens for pair, seed in zip(questions, seeds, strict=True)]
        for size in (2, 8):
            together = vlm.ask_many(questions[::-1], seed=seeds[::-1], batch_size=size, **options)
            assert [answer.tokens for answer in together[::-1]] == alone


def test_randomness_comes_from_the_seed_alone():
    vlm, options = tiny.vlm("llava"), {"methods": "vcd", "temperature": 1.0, "max_new_tokens": 12}
    state = torch.get_rng_state()
    answers = vlm.ask_many([tiny.picture(0)] * 3, "Hm?", seed=7, **options)
    assert torch.equal(torch.get_rng_state(), state)
    assert answers[0].seed == 7
    assert len({tuple(answer.tokens) for answer in answers}) == 3
    assert vlm.ask(tiny.picture(0), "Hm?", seed=answers[2].seed, **options).tokens == answers[2].tokens

    torch.manual_seed(1)
    first, second = (vlm.ask(tiny.picture(0), **options) for _ in range(2))
    torch.manual_seed(1)
    assert vlm.ask(tiny.picture(0), **options).tokens == first.tokens != second.tokens


def snapshot(model):
    modules = [
        (
            name,
            {key: id(value) for key, value in vars(module).items()},
            len(module._forward_hooks),
            len(module._forward_pre_hooks),
        )
        for name, module in model.named_modules()
    ]
    weights = {name: tensor.clone().tolist() for name, tensor in model.state_dict().items()}
    return (
        modules,
        weights,
        model.config.to_dict(),
        model.config._attn_implementation,
        model.generation_config.to_dict(),
    )


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_call_leaves_the_model_as_it_was(family, runtime, failure):
    model, processor = tiny.build(family)
    batch = tiny.inputs(processor)
    stock = model.generate(**batch, max_new_tokens=8)  # also lets transformers install its own hooks first
    before = snapshot(model)

    def fail(ids, scores):
        if ids.shape[1] > batch["input_ids"].shape[1] + 2:
            raise failure
        return scores

    with pytest.raises(failure):
        mm.generate(model, **batch, methods="vcd+fastv+ngram", logits_processor=[fail], runtime=runtime, seed=0)
    assert torch.equal(mm.generate(model, **batch, max_new_tokens=8, runtime=runtime), stock)
    assert snapshot(model) == before
    assert torch.is_grad_enabled()


def test_importing_patches_nothing():
    program = """
import torch, transformers as tf
owners = (tf.GenerationMixin, tf.PreTrainedModel, torch.nn.Module, torch.nn.functional)
state = lambda: ([dict(vars(owner)) for owner in owners], list(tf.AttentionInterface()), torch.get_num_threads())
before = state()
from mmdecode import *
assert state() == before and VCD
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_threads_share_a_model_with_each_other_and_with_stock(runtime):
    vlm, table = tiny.vlm("llava"), mm.NGram()
    batch = tiny.inputs(vlm.processor)

    def work(seed):
        if seed % 4 == 3:
            return vlm.model.generate(**batch, max_new_tokens=24).tolist()
        options = {"temperature": 1.0, "max_new_tokens": 24, "runtime": runtime}
        return vlm.ask(tiny.picture(seed), methods=["vcd", "fastv", table], seed=seed, **options).tokens

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == [work(seed) for seed in range(12)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "vdc"}, "Did you mean 'vcd'"),
        ({"methods": "vcd:alpah=1"}, "Did you mean 'alpha'"),
        ({"methods": "vcd:alpha=much"}, "must be of type float"),
        ({"methods": "vcd:beta=2"}, "between 0 and 1"),
        ({"methods": [mm.VCD]}, "Pass an instance"),
        ({"max_new_token": 3}, "Did you mean 'max_new_tokens'"),
        ({"max_new_tokens": 0}, "above 0"),
        ({"methods": "ngram", "num_beams": 2}, "not for beam search"),
        ({"methods": "fastv+fastv"}, "Use one of them"),
        ({"methods": "ngram:nodes=4+ngram:nodes=8"}, "Give one size"),
        ({"output_attentions": True}, "use model.generate"),
        ({"prompt_lookup_num_tokens": 3}, "mm.NGram"),
        ({"cache_implementation": "static"}, "cache of its own"),
        ({"seed": [1, 2]}, "2 seeds for 1 rows"),
        ({"runtime": "tunde"}, "Did you mean 'tuned'"),
        ({"runtime": "portable", "compile": True}, "needs the tuned runtime"),
    ],
    ids=str,
)
def test_refusals_come_before_any_heavy_work(options, message):
    model, processor = tiny.shared("llava")
    hook = model.model.vision_tower.register_forward_pre_hook(lambda *_: pytest.fail("the image was encoded"))
    with hook, pytest.raises(mm.MMDecodeError, match=message):
        mm.generate(model, **tiny.inputs(processor), **options)


def test_unsupported_models_and_settings_are_named():
    with pytest.raises(mm.MMDecodeError, match=r"'Linear' are not supported.*llava"):
        mm.generate(torch.nn.Linear(1, 1), input_ids=torch.ones(1, 1, dtype=torch.long))
    with pytest.raises(mm.MMDecodeError, match="Did you mean 'noise_step'"):
        mm.VCD(noisestep=3)
