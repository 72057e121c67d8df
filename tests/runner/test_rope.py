"""Frequencies that depend on the text's length follow each request's own length, as they do in stock."""

import copy
from functools import cache

import pytest

import mmdecode as mm
from tests.support import slow, tiny
from tests.support.drafters import Oracle

LIMIT, LENGTH = 40, 14
FACTORS = {"short_factor": [1.0] * 8, "long_factor": [1.0 + index for index in range(8)]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": LIMIT, **FACTORS}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 16.0}
KINDS = {
    "longrope": {"model_type": "phi3", "rope_parameters": LONGROPE, "original_max_position_embeddings": LIMIT},
    "dynamic": {"rope_parameters": DYNAMIC, "max_position_embeddings": LIMIT},
}
PHOTO = tiny.picture(0)
# With the image and the template: one stays below the limit, one crosses it, and two begin past it.
TEXTS = ["Hi", "What is this th", "What is this thing? " * 2, "What is this thing? " * 3]
OPTIONS = {"max_new_tokens": LENGTH, "eos_token_id": [1]}


def stock(model, processor, text, **options):
    """On a copy, since a dynamic rotary module remembers the longest text that it has seen."""
    batch = tiny.inputs(processor, [([PHOTO], text)])
    return slow.new_tokens(copy.deepcopy(model).generate(**batch, **OPTIONS, **options), batch, end=1)[0]


@cache
def built(kind):
    """The model, the texts whose prompts fit its context, and stock's answers."""
    model, processor = tiny.build("llava", **KINDS[kind])
    texts = TEXTS if kind == "longrope" else TEXTS[:2]
    return mm.wrap(model, processor), texts, [stock(model, processor, text) for text in texts]


@pytest.fixture(params=KINDS)
def case(request):
    return built(request.param)


@pytest.mark.parametrize("kind", KINDS)
def test_the_limit_matters(kind):
    _, texts, expected = built(kind)
    unchanging = {"longrope": {**LONGROPE, "long_factor": FACTORS["short_factor"]}, "dynamic": {"rope_theta": 100.0}}
    plain = tiny.build("llava", **{**KINDS[kind], "rope_parameters": unchanging[kind]})
    assert stock(*plain, texts[0]) == expected[0]
    assert stock(*plain, texts[1]) != expected[1]


@pytest.mark.parametrize("runtime", ["auto", "generic"])
def test_neighbours(case, runtime):
    vlm, texts, expected = case
    answers = vlm.ask_many(PHOTO, texts[::-1], runtime=runtime, **OPTIONS)
    assert [answer.tokens for answer in answers] == expected[::-1]


def test_drafts_that_cross_the_limit(case):
    vlm, texts, expected = case
    answers = vlm.ask_many(PHOTO, texts, methods=Oracle(dict(enumerate(expected))), seed=range(len(texts)), **OPTIONS)
    assert [answer.tokens for answer in answers] == expected
    assert answers[1].stats.passes < LENGTH


@pytest.mark.parametrize("runtime", ["auto", "generic"])
def test_beams(case, runtime):
    vlm, texts, _ = case
    expected = stock(vlm.model, vlm.processor, texts[1], num_beams=2)
    assert vlm.ask(PHOTO, texts[1], num_beams=2, runtime=runtime, **OPTIONS).tokens == expected


@pytest.mark.parametrize("runtime", ["auto", "generic"])
@pytest.mark.parametrize("budget", [{"prefill_tokens": 16}, {"max_requests": 1}, {"cache_bytes": 70_000}], ids=str)
def test_chunks_the_prefix_cache_and_preemption(case, budget, runtime):
    vlm, texts, expected = case
    engine = mm.Engine(vlm, mm.EngineConfig(runtime=runtime, **budget))
    for order in (range(len(texts)), reversed(range(len(texts)))):
        for output in engine.run(vlm.request(PHOTO, texts[at], tag=at, **OPTIONS) for at in order):
            assert output.tokens == expected[output.tag]


def test_a_chat_that_grows_past_the_limit():
    vlm, options = built("longrope")[0], {"max_new_tokens": 5}
    chat = vlm.chat(**options)
    for image, text in [(PHOTO, "Hi"), (None, "So?"), (None, "And then?")]:
        tokens = chat.ask(image, text).tokens
        assert tokens == vlm.ask(None, chat.messages[:-1], **options).tokens
