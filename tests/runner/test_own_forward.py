"""Batches, drafts and dropping through a model's own forward pass, above all with Qwen3.5's recurrent layers."""

import logging

import pytest
import torch

import mmdecode as mm
from mmdecode.adapters.generic import GenericAdapter
from mmdecode.errors import UnsupportedError
from mmdecode.runner.kernels import operators
from mmdecode.runner.kernels.linears import PLAIN, best_kernel
from tests import zoo
from tests.support import slow, tiny

LENGTH = 24


@pytest.fixture
def calls(monkeypatch):
    """The rows and new tokens of each pass over generated tokens."""
    shapes, extend = [], mm.VisionAdapter.extend

    def counted(adapter, tokens, *arguments, **options):
        shapes.append(tuple(tokens.shape))
        return extend(adapter, tokens, *arguments, **options)

    monkeypatch.setattr(mm.VisionAdapter, "extend", counted)
    return shapes


def stock_tokens(family, question, count):
    model, processor = tiny.shared(family)
    inputs = tiny.inputs(processor, [question])
    return model.generate(**inputs, max_new_tokens=count, eos_token_id=None)[0, -count:].tolist()


def ask(family, question=tiny.QUESTIONS[0], **options):
    return tiny.vlm(family).ask(*question, runtime="generic", eos_token_id=[], **options)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "llava"])
def test_requests_share_a_pass_as_they_come_and_go(family, calls):
    vlm, limits = tiny.vlm(family), [3, 9, 6, 5]
    pairs = zip(tiny.QUESTIONS, limits, strict=True)
    requests = [vlm.request(*question, max_new_tokens=limit, eos_token_id=[], tag=limit) for question, limit in pairs]
    for _ in range(2):  # the first time, each kind of call is also tried
        calls.clear()
        engine = mm.Engine(vlm, mm.EngineConfig(runtime="generic", max_requests=3))
        answers = {output.tag: list(output.tokens) for output in engine.run(requests)}
        for question, limit in zip(tiny.QUESTIONS, limits, strict=True):
            assert answers[limit] == stock_tokens(family, question, limit)
    assert sum(rows for rows, _ in calls) == sum(limits) - len(limits)
    assert len(calls) == max(limits) - 1


class Scripted(mm.Drafter, mm.Proposer):
    """Guesses a known answer, but for its token at every `period`th place, and a wrong sibling of each guess."""

    size = 9

    def __init__(self, answer, period):
        self.script = [token if (at + 1) % period else token ^ 1 for at, token in enumerate(answer)]

    def drafting(self, engine):
        return self

    def draft(self, rows, limit):
        chains = [self.script[len(row.tokens) :][:4] for row in rows]
        right = [[mm.Guess(at - 1, token, 0.9) for at, token in enumerate(chain)] for chain in chains]
        return [[*own, *(mm.Guess(guess.parent, guess.token ^ 2, 0.1) for guess in own)] for own in right]


@pytest.mark.parametrize("period", [1, 3, 7, 100])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "llava"])
def test_a_rejected_draft_leaves_no_trace(family, period, calls):
    """Recurrent layers and windows go back to a saved state. Plain attention is cut."""
    expected = stock_tokens(family, tiny.QUESTIONS[0], LENGTH)
    for _ in range(2):
        calls.clear()
        answer = ask(family, methods=Scripted(expected, period), max_new_tokens=LENGTH)
        assert answer.tokens == expected
    assert answer.stats.passes <= 1 + -(-LENGTH // min(period, 3))
    assert len(calls) < 1.3 * answer.stats.passes
    assert max(new for _, new in calls) <= (5 if family == "llava" else 13)


def test_guides_sampling_and_drafts_combine():
    options = {"temperature": 1.0, "seed": 3, "max_new_tokens": 12}
    plain = ask("qwen3_5", methods="vcd+deco", **options)
    drafted = ask("qwen3_5", methods=["vcd+deco", Scripted(plain.tokens, 4)], **options)
    assert drafted.tokens == plain.tokens != ask("qwen3_5", **options).tokens
    assert drafted.stats.passes < plain.stats.passes


class EveryOther(mm.Dropper):
    before_decoder = True

    def drop(self, segment):
        kept = torch.ones(len(segment.layout), dtype=torch.bool)
        kept[segment.layout.visual[::2]] = False
        segment.keep(kept.nonzero()[:, 0])
        yield from ()


@torch.no_grad()
def test_a_dropper_before_the_decoder_gives_what_the_shorter_prompt_gives():
    model, processor = tiny.shared("qwen3_5")
    inputs, seen = tiny.inputs(processor), {}
    handle = model.model.language_model.register_forward_pre_hook(
        lambda _, __, given: seen.update(given), with_kwargs=True
    )
    model(**inputs)
    handle.remove()
    kept = torch.ones(inputs["input_ids"].shape[1], dtype=torch.bool)
    kept[(inputs["input_ids"][0] == model.config.image_token_id).nonzero()[::2, 0]] = False
    embeds, positions = seen["inputs_embeds"][:, kept], seen["position_ids"][-3:, :, kept]

    def scores(tokens):
        new = model.get_input_embeddings()(torch.tensor([tokens], dtype=torch.long))
        later = (positions.max() + 1 + torch.arange(len(tokens))).expand(3, 1, -1)
        given = {"inputs_embeds": torch.cat([embeds, new], 1), "position_ids": torch.cat([positions, later], 2)}
        return model(**given, attention_mask=torch.ones(given["inputs_embeds"].shape[:2])).logits[0, -1]

    answer = ask("qwen3_5", methods=EveryOther(), max_new_tokens=6)
    assert answer.tokens == slow.greedy(scores, 6) != stock_tokens("qwen3_5", tiny.QUESTIONS[0], 6)


@pytest.mark.parametrize("method", ["divprune:keep=0.5", "randomdrop", "pooldrop", "stridedrop", "visionzip:keep=0.5"])
@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_droppers_before_the_decoder_give_what_they_give_on_the_layer_runner(family, method):
    options = {"methods": method, "max_new_tokens": 6, "seed": 0}
    generic, layers = ask(family, **options), tiny.vlm(family).ask(*tiny.QUESTIONS[0], eos_token_id=[], **options)
    assert generic.tokens == layers.tokens
    assert generic.stats.visual_tokens_kept == layers.stats.visual_tokens_kept


@pytest.mark.parametrize("has_adapter", [True, False])
def test_large_layers_are_packed_and_follow_their_weights(has_adapter, monkeypatch):
    model, processor = tiny.build("llava", intermediate_size=1024, mlp_bias=True)
    subject, inputs = model if has_adapter else GenericAdapter(model), tiny.inputs(processor, tiny.QUESTIONS[:2])
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    packed, pack = [], operators.packed_linear

    def counting(module, kernel):
        linear = pack(module, kernel)
        return lambda hidden: packed.append(module) or linear(hidden)

    monkeypatch.setattr(operators, "packed_linear", counting)
    layer = model.model.language_model.layers[1].mlp.down_proj
    for _ in range(2):
        ours, stock = mm.generate(subject, **inputs, runtime="generic", **options), model.generate(**inputs, **options)
        torch.testing.assert_close(torch.stack(ours.logits), torch.stack(stock.logits), atol=2e-4, rtol=0)
        layer.weight.data.neg_()
    assert (layer in packed) == (best_kernel() != PLAIN)

    packed.clear()
    with torch.autocast("cpu"):
        mm.generate(subject, **inputs, runtime="generic", **options)
    layer.register_forward_hook(lambda *_: None)
    mm.generate(subject, **inputs, runtime="generic", **options)
    assert not packed


def test_a_dropper_that_breaks_its_promise_is_stopped():
    class Late(EveryOther):
        def drop(self, segment):
            yield 2

    with pytest.raises(UnsupportedError, match="between the layers"):
        ask("qwen3_5", methods=Late())


@pytest.mark.parametrize("fault", ["new tokens", "requests"])
def test_a_model_that_is_wrong_on_larger_calls_gets_single_ones(fault, monkeypatch, caplog):
    own = zoo.build("lfm2_vl")
    vlm, questions = mm.wrap(own.model, own.processor), tiny.QUESTIONS[:2]
    expected = [own.model.generate(**own.inputs([pair]), max_new_tokens=8)[0, -8:].tolist() for pair in questions]
    extend = type(vlm.adapter).extend

    def faulty(adapter, tokens, *arguments, **options):
        output = extend(adapter, tokens, *arguments, **options)
        output.logits = output.logits.roll(int(tokens.shape[fault == "new tokens"] > 1), -1)
        return output

    monkeypatch.setattr(type(vlm.adapter), "extend", faulty)
    with caplog.at_level(logging.WARNING, "mmdecode"):
        answers = vlm.ask_many(list(questions), methods=Scripted(expected[0], 3), max_new_tokens=8)
    assert [answer.tokens for answer in answers] == expected
    assert f"several {fault}" in caplog.text
