"""The open engine: mixed requests, failures, the scheduler and the caches."""

from dataclasses import replace

import pytest
import torch

import mmdecode as mm
from mmdecode.runner.layers import LayerRunner
from tests.support import slow, tiny
from tests.support.plugins import FAILURES, Amplify, Broken, Fragile, Picky, Steer

PICTURE = tiny.picture(0)
NEVER_ENDS = {"eos_token_id": [1]}
MIXED = (
    {},
    {"methods": "vcd+ngram:nodes=4", "temperature": 1.0},
    {"methods": "fastv+deco"},
    {"methods": "zipvl:keep=0.5+m3id", "num_beams": 2},
    {"methods": "opera:beams=2,candidates=2"},
    {"methods": [Amplify(), Steer(), "jacobi:window=4"], "repetition_penalty": 1.3},
    {"methods": [Picky(), "icd"]},
)


def finished(engine, requests):
    outputs = {output.tag: output for output in engine.run(replace(own, tag=at) for at, own in enumerate(requests))}
    return [outputs[at] for at in range(len(outputs))]


def passes(monkeypatch, name):
    """The items of each of the runner's passes."""
    seen, original = [], getattr(LayerRunner, name)
    monkeypatch.setattr(
        LayerRunner, name, lambda self, items, *rest: seen.append(items) or original(self, items, *rest)
    )
    return seen


@pytest.mark.parametrize("name", sorted(tiny.BUILDERS))
def test_requests_with_different_methods_share_passes_and_equal_their_solo_runs(name, monkeypatch):
    vlm, pool = tiny.vlm(name), tiny.questions(name)
    asked = [
        (pool[at % len(pool)], {"max_new_tokens": 8, "seed": at, **NEVER_ENDS, **own}) for at, own in enumerate(MIXED)
    ]
    alone = [vlm.ask(*question, **options).tokens for question, options in asked]
    inputs = tiny.inputs(vlm.processor, pool[:1])
    assert [alone[0]] == slow.new_tokens(vlm.model.generate(**inputs, max_new_tokens=8, **NEVER_ENDS), inputs, end=1)

    decodes = passes(monkeypatch, "decode")
    requests = [vlm.request(*question, **options) for question, options in asked]
    assert [output.tokens for output in finished(mm.Engine(vlm), requests)] == alone
    assert max(map(len, decodes)) == len(MIXED) + 3  # with the branches of VCD, M3ID and ICD

    cramped = finished(mm.Engine(vlm, mm.EngineConfig(cache_bytes=4e5, prefill_tokens=16)), requests)
    assert [output.tokens for output in cramped] == alone


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.8, "top_k": 9, "top_p": 0.8, "min_p": 0.05},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 12},
        {"num_beams": 3, "length_penalty": 0.5},
        {"num_beams": 2, "temperature": 1.0, "top_k": 1},
        {"stop_strings": ("a", "e", "Z", "7")},
    ],
    ids=str,
)
def test_sampling_params_mean_what_transformers_options_do(options):
    vlm = tiny.vlm("llava")
    params = mm.SamplingParams(max_new_tokens=30, seed=4, **options)
    outputs = finished(mm.Engine(vlm), [mm.Request(vlm.prompt(*pair), params, [mm.VCD()]) for pair in tiny.QUESTIONS])
    for output, pair in zip(outputs, tiny.QUESTIONS, strict=True):
        answer = vlm.ask(*pair, methods="vcd", max_new_tokens=30, seed=4, **options)
        assert (list(output.new_tokens), output.new_text) == (answer.tokens, answer.text)
        assert output.stats.finish_reason == answer.stats.finish_reason


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda prompt: mm.Request(prompt, methods=["vcd"]), "vlm.request also takes specs"),
        (lambda prompt: mm.Request(prompt, methods=mm.VCD()), "must be a list"),
        (lambda prompt: mm.Request("What is this?"), "vlm.prompt"),
        (lambda prompt: mm.Request(prompt, 16), "mm.SamplingParams"),
        (lambda prompt: mm.Request(prompt, mm.SamplingParams(top_p=0.5)), "only affect sampling"),
        (lambda prompt: mm.Request(prompt, mm.SamplingParams(num_beams=10**6)), "at most 1,024"),
        (lambda prompt: mm.Request(prompt, mm.SamplingParams(num_beams=2), [Picky()]), "not for beam search"),
        (lambda prompt: mm.Request(prompt, methods=[Steer(layer=4)]), "0 to 3"),
        (lambda prompt: mm.Request(mm.Prompt((20,) * 5000)), "context holds"),
    ],
)
def test_add_refuses_at_once_and_does_no_heavy_work(make, message):
    vlm = tiny.vlm("llava")
    engine, prompt = mm.Engine(vlm), vlm.prompt(PICTURE)
    with vlm.model.model.vision_tower.register_forward_pre_hook(lambda *_: pytest.fail("the image was encoded")):
        with pytest.raises(mm.MMDecodeError, match=message):
            engine.add(make(prompt))
        assert not len(engine) and engine.step() == []
        engine.add(mm.Request(prompt))


def test_a_request_may_be_added_again_with_another_seed_but_not_with_other_settings():
    vlm, options = tiny.vlm("llava"), {"temperature": 1.0, "repetition_penalty": 2.0, "max_new_tokens": 8}
    request, engine = vlm.request(PICTURE, **options), mm.Engine(vlm, mm.EngineConfig(prefix_cache_bytes=0))
    outputs = finished(engine, [replace(request, params=replace(request.params, seed=seed)) for seed in range(3)])
    assert [output.tokens for output in outputs] == [vlm.ask(PICTURE, seed=seed, **options).tokens for seed in range(3)]
    for change in ({"params": replace(request.params, top_k=2)}, {"prompt": vlm.prompt(None, "Hm?")}):
        with pytest.raises(mm.MMDecodeError, match="was changed after"):
            engine.add(replace(request, **change))
    engine.add(foreign := vlm.request(PICTURE, logits_processor=[lambda ids, scores: scores]))
    with pytest.raises(mm.MMDecodeError, match="added before"):
        engine.add(foreign)


@pytest.mark.parametrize("hook", FAILURES)
def test_a_failing_request_fails_alone(hook):
    vlm, fragile = tiny.vlm("llava"), Fragile()
    options = {"methods": [fragile, "vcd"], "max_new_tokens": 8, "seed": 0, **NEVER_ENDS}
    methods = [fragile, mm.VCD()]
    requests = [replace(vlm.request(*pair, **options), methods=methods) for pair in tiny.QUESTIONS]
    requests[1] = replace(requests[1], tag=hook)
    engine = mm.Engine(vlm)
    outputs = sorted(engine.run(requests), key=lambda output: output.id)
    failed = outputs.pop(1)
    assert isinstance(failed.error, mm.MMDecodeError if hook == "nan" else Broken)
    assert failed.stats.finish_reason == "error" and not fragile.held
    assert [output.tokens for output in outputs] == [vlm.ask(*tiny.QUESTIONS[at], **options).tokens for at in (0, 2, 3)]


class Crashing(mm.Dropper):
    def drop(self, segment):
        yield 2
        raise Broken


def fail_on_call(*_):
    raise Broken


@pytest.mark.parametrize(
    "change",
    [
        lambda vlm: vlm.request(PICTURE, methods=Crashing()),
        lambda vlm: vlm.request(PICTURE, logits_processor=[fail_on_call]),
        lambda vlm: vlm.request(PICTURE, stopping_criteria=[fail_on_call], num_beams=2),
        lambda vlm: replace(vlm.request(PICTURE), annotate=fail_on_call),
        lambda vlm: mm.Request(mm.Prompt((10**6,))),
    ],
    ids=["dropper", "processor", "criterion", "annotate", "token"],
)
def test_so_does_one_that_fails_in_a_pass_or_in_the_callers_code(change):
    vlm, options = tiny.vlm("llava"), {"methods": "fastv", "max_new_tokens": 6}
    first, failed, last = finished(
        mm.Engine(vlm), [vlm.request(PICTURE, **options), change(vlm), vlm.request(PICTURE, **options)]
    )
    assert failed.error is not None
    assert first.tokens == last.tokens == vlm.ask(PICTURE, **options).tokens


def test_a_plain_call_raises_the_error_and_releases_its_requests():
    fragile = Fragile()
    with pytest.raises(Broken):
        tiny.vlm("llava").ask_many([PICTURE] * 2, methods=[fragile, Crashing()])
    assert not fragile.held


def test_a_hook_may_abort_any_request():
    vlm = tiny.vlm("llava")
    engine = mm.Engine(vlm)

    class Aborting(mm.VCD):
        def start(self, row):
            engine.abort(0)
            engine.abort(1)

    requests = [vlm.request(PICTURE, methods=own, max_new_tokens=4, seed=0) for own in (Aborting(), None, None)]
    (output,) = engine.run(requests)
    assert (output.id, output.tokens) == (2, vlm.ask(PICTURE, max_new_tokens=4).tokens)


def test_a_second_loop_cannot_take_the_first_ones_outputs():
    vlm = tiny.vlm("llava")
    engine, request = mm.Engine(vlm), vlm.request(PICTURE, max_new_tokens=2)
    outer = engine.run([request] * 2)
    next(outer)
    with pytest.raises(mm.MMDecodeError, match="Use `add`"):
        next(engine.run([request]))
    assert len(list(outer)) == len(list(engine.run([request]))) == 1


def test_a_setting_changed_between_requests_takes_effect():
    class Movable(mm.Intervention):
        layer = 0

        def layers(self, depth):
            return [self.layer]

        def edit_hidden(self, hidden, site):
            return Steer().edit_hidden(hidden, site)

    vlm, method = tiny.vlm("llava"), Movable()
    engine = mm.Engine(vlm)
    for layer in (0, 2):
        method.layer = layer
        (output,) = engine.run([vlm.request(PICTURE, methods=method, max_new_tokens=8)])
        assert output.tokens == vlm.ask(PICTURE, methods=Steer(layer=layer), max_new_tokens=8).tokens


def test_a_dropper_cannot_wait_for_a_layer_that_never_comes():
    class Late(mm.Dropper):
        def drop(self, segment):
            yield 8

    with pytest.raises(mm.MMDecodeError, match="may yield 0 to 4"):
        tiny.vlm("llava").ask(PICTURE, methods=Late())


def test_one_request_that_is_too_large_does_not_shrink_the_batch_for_good(monkeypatch):
    vlm, prefill = tiny.vlm("llava"), LayerRunner.prefill

    def cramped(self, items, taps=()):
        if any(item.stop > 200 for item in items):
            raise MemoryError
        return prefill(self, items, taps)

    monkeypatch.setattr(LayerRunner, "prefill", cramped)
    engine = mm.Engine(vlm)
    outputs = finished(engine, [vlm.request(PICTURE, text, max_new_tokens=3) for text in ("A?", "long " * 50, "B?")])
    assert [type(output.error) for output in outputs] == [type(None), MemoryError, type(None)]
    assert engine.scheduler.max_requests == 8


def test_a_criterion_that_is_a_switch_stays_the_callers():
    class Switch:
        on = False

        def __call__(self, ids, scores, **_):
            return torch.tensor([self.on])

    switch = Switch()
    stream = tiny.vlm("llava").chat(stopping_criteria=[switch], max_new_tokens=30, **NEVER_ENDS).stream(PICTURE)
    next(stream)
    switch.on = True
    list(stream)
    assert stream.answer.stats.finish_reason == "stop" and len(stream.answer.tokens) < 5


def test_an_interrupted_engine_says_so():
    vlm = tiny.vlm("llava")
    engine = mm.Engine(vlm)

    def interrupt(choice):
        raise KeyboardInterrupt

    engine.add(replace(vlm.request(PICTURE), annotate=interrupt))
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    with pytest.raises(mm.MMDecodeError, match="Make a new one"):
        engine.step()


def test_a_guide_may_give_requests_different_numbers_of_branches():
    class EachImage(mm.Guide):
        def branches(self, row):
            for at, image in enumerate(row.prompt.images):
                images = list(row.prompt.images)
                images[at] = replace(image, pixels=0 * image.pixels)
                yield replace(row.prompt, images=tuple(images))

        def guide(self, scores, evidence):
            return scores + sum(evidence.logits - branch for branch in evidence.branches)

    vlm, options = tiny.vlm("llava"), {"methods": EachImage(), "max_new_tokens": 8}
    alone = [vlm.ask(*pair, **options).tokens for pair in tiny.QUESTIONS]
    assert [answer.tokens for answer in vlm.ask_many(tiny.QUESTIONS, **options)] == alone
    assert alone[2] != vlm.ask(*tiny.QUESTIONS[2], max_new_tokens=8).tokens


@pytest.mark.parametrize("search", [{"methods": "jacobi:window=5"}, {"num_beams": 2}], ids=str)
def test_evidence_has_the_tokens_at_a_draft_or_a_beam(search):
    class NoRepeats(mm.Guide):
        def guide(self, scores, evidence):
            scores = scores.clone()
            for own, tokens in zip(scores, evidence.tokens, strict=True):
                own[tokens] = -1e4
            return scores

    options = {**search, "methods": [NoRepeats(), *filter(None, [search.get("methods")])], **NEVER_ENDS}
    assert len(set(tiny.vlm("llava").ask(PICTURE, max_new_tokens=30, **options).tokens)) == 30


@pytest.mark.parametrize("name", ["llava", "gemma3", "qwen3_vl", "llava_next"])
def test_a_long_prompt_is_prefilled_in_chunks_while_others_decode(name, monkeypatch):
    vlm, long = tiny.vlm(name), ([PICTURE, tiny.picture(1)], "What do they have in common? " * 8)
    inputs = tiny.inputs(vlm.processor, [long])
    stock = slow.new_tokens(vlm.model.generate(**inputs, max_new_tokens=6), inputs)
    engine, prefills = mm.Engine(vlm, mm.EngineConfig(prefill_tokens=10)), passes(monkeypatch, "prefill")
    short = engine.add(vlm.request(None, "Hi", max_new_tokens=200, **NEVER_ENDS))
    engine.step()
    engine.add(vlm.request(*long, max_new_tokens=6))
    steps = []
    while not any(output.finished for output in (steps[-1] if steps else ())):
        steps.append(engine.step())
    assert [steps[-1][-1].tokens] == stock
    assert len(prefills) > 20 and all(outputs[0].id == short for outputs in steps)


def test_short_prompts_do_not_pay_for_a_long_neighbour():
    vlm = tiny.vlm("llava")
    texts = ["word " * 400, *(f"{at} Hi there, what is new?" for at in range(15))]
    engine = mm.Engine(vlm, mm.EngineConfig(max_requests=16, prefill_tokens=4096))
    for text in texts:
        engine.add(vlm.request(None, text, **NEVER_ENDS))
    tokens = sum(output.stats.prompt_tokens for output in engine.step())
    engine.step()
    assert len(engine.scheduler.running) == 16
    assert engine.runner.allocated_bytes < 1.4 * tokens * engine.runner.runtime.token_bytes


@pytest.mark.parametrize("options", [{"methods": "vcd+ngram:nodes=4"}, {"num_beams": 2}], ids=str)
def test_a_full_cache_preempts_and_the_answers_stay_the_same(options):
    vlm, budget = tiny.vlm("llava"), 2**19
    requests = [vlm.request(tiny.picture(at), max_new_tokens=70, seed=at, **NEVER_ENDS, **options) for at in range(6)]
    roomy = finished(mm.Engine(vlm), requests)
    engine, outputs = mm.Engine(vlm, mm.EngineConfig(cache_bytes=budget, prefix_cache_bytes=0)), {}
    for stepped in engine.steps(requests):
        outputs |= {output.id: output for output in stepped}
        assert engine.runner.allocated_bytes <= budget or len(engine.scheduler.running) == 1
    assert [outputs[id].tokens for id in range(6)] == [output.tokens for output in roomy]
    assert sum(output.stats.preemptions for output in outputs.values()) > 0
    assert not any(output.stats.preemptions for output in roomy)


def test_a_long_answer_leaves_the_pool_of_short_ones():
    vlm = tiny.vlm("llava")
    engine = mm.Engine(vlm, mm.EngineConfig(max_requests=2))
    long = vlm.request(None, "Hi", max_new_tokens=1200, **NEVER_ENDS)
    neighbours = [vlm.request(None, "Ho", max_new_tokens=400, **NEVER_ENDS)] * 3
    outputs = finished(engine, [long, *neighbours])
    inputs = tiny.inputs(vlm.processor, [([], "Hi")])
    assert (
        slow.forward(vlm.model, inputs, outputs[0].tokens[:-1]).logits[0, -1200:].argmax(-1).tolist()
        == outputs[0].tokens
    )
    assert outputs[1].tokens == outputs[2].tokens == outputs[3].tokens


def test_only_equal_input_is_shared():
    vlm, text = tiny.vlm("llava"), "Tell me all about this picture, please."
    engine = mm.Engine(vlm)

    def cached(image=PICTURE, prompt=text, **options):
        (output,) = engine.run([vlm.request(image, prompt, max_new_tokens=5, **options)])
        assert output.tokens == vlm.ask(image, prompt, max_new_tokens=5, **options).tokens
        return output.stats.cached_tokens

    image_end = 3 + 16
    assert cached() == 0
    assert cached() == len(vlm.prompt(PICTURE, text).ids) - 1
    assert cached(prompt="Tell us.") == image_end + len("Tell ")
    assert cached(tiny.picture(1)) == 0
    assert cached(methods=Steer()) == 0 < cached(methods=Amplify())
    assert cached() == len(vlm.prompt(PICTURE, text).ids) - 1
    assert cached(methods="randomdrop:keep=0.9", seed=1) == cached(methods="randomdrop:keep=0.9", seed=2) == 0
    assert cached(methods="randomdrop:keep=0.9", seed=1) > 0
    assert cached(methods="revisit") == 0 < cached(methods="revisit")  # it needs the prompt's states too


def test_the_prefix_cache_keeps_to_its_bounds():
    vlm = tiny.vlm("llava")
    engine = mm.Engine(vlm, mm.EngineConfig(prefix_cache_bytes=200_000))
    finished(engine, [vlm.request(tiny.picture(at), max_new_tokens=3) for at in range(12)])
    assert 0 < len(engine.executor.prefix_cache) < 12 and engine.runner.allocated_bytes < 1.5 * 200_000


def test_a_long_prompt_needs_no_square_mask(monkeypatch):
    sizes, attend = [], torch.nn.functional.scaled_dot_product_attention

    def watched(query, key, value, attn_mask=None, **options):
        sizes.append(0 if attn_mask is None else attn_mask.numel())
        return attend(query, key, value, attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    for name in ("llava", "gemma3"):
        tiny.vlm(name).ask_many([PICTURE] * 2, ["word " * 780, "Hm?"], max_new_tokens=1)
    assert 0 < max(sizes) <= 2**21
