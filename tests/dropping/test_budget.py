"""What all droppers have in common: the budget, and how they combine with everything else."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mmdecode as mm
from mmdecode.adapters.features import grid
from mmdecode.core.method import Guide
from mmdecode.dropping.baselines import cells
from mmdecode.dropping.budget import ratio_for, reachable, scaled
from mmdecode.dropping.divprune import diverse
from mmdecode.runner.kv_cache import KVCache
from tests.dropping import models
from tests.support import calls, slow, tiny
from tests.support.drafters import Oracle

BLIND = ("divprune", "visionzip", "randomdrop", "pooldrop", "stridedrop")
DROPPERS = (*BLIND, "fastv", "pyramiddrop", "mustdrop", "zipvl", "evict")
PICTURE = tiny.picture(0)

every_dropper = pytest.mark.parametrize("name", DROPPERS)


def vlm(family, **changes):
    return mm.wrap(*models.build(family, **changes))


def test_keeping_all_equals_stock(family):
    model, processor = models.build(family)
    batch = tiny.inputs(processor, tiny.QUESTIONS)
    stock = model.generate(**batch, max_new_tokens=10)
    for name in DROPPERS:
        assert torch.equal(mm.generate(model, **batch, methods=f"{name}:keep=1", max_new_tokens=10), stock)


@every_dropper
def test_each_image_gets_its_budget_and_text_stays(family, name):
    for keep in (0.03, 0.1, 0.25, 0.6, 0.95):
        asking = calls.call(vlm(family), f"{name}:keep={keep}", max_new_tokens=1)
        (row,) = calls.rows(asking, [asking.ask(*tiny.QUESTIONS[2], seed=0)])
        totals = [visual.tokens for visual in row.prompt.images]
        layouts = row.computed if name == "mustdrop" else row.layouts
        means = [sum(int((layout.image == image).sum()) for layout in layouts) / models.DEPTH for image in (0, 1)]
        assert means == pytest.approx([max(1, keep * total) for total in totals], abs=0.6)
        assert row.stats.visual_tokens_kept == pytest.approx(sum(means))
        text = [token for token in row.prompt.ids if token != asking.adapter.image_token]
        assert all(layout.ids[layout.image < 0].tolist() == text for layout in row.layouts)


@every_dropper
def test_the_cache_shrinks_as_the_budget_says(name, monkeypatch):
    """By the storage that the cache really allocates, which is in steps of 16 slots."""
    sizes, prepare = [], KVCache.prepare

    def measured(cache, *arguments):
        prepare(cache, *arguments)
        sizes.append(sum(pool.store.untyped_storage().nbytes() for pool in cache.pools))

    monkeypatch.setattr(KVCache, "prepare", measured)
    options = {"max_new_tokens": 2, "min_new_tokens": 2}
    whole, cut = (vlm("idefics3").ask(PICTURE, methods=spec, **options).stats for spec in ([], f"{name}:keep=0.25"))
    per_token = 2 * 2 * 16 * 4 * models.DEPTH
    saved = 0.75 * whole.visual_tokens_kept
    exact = (whole.prompt_cache_bytes - cut.prompt_cache_bytes) / per_token
    assert saved < exact < saved + 16 if name == "mustdrop" else exact == pytest.approx(saved, abs=0.5)
    assert (sizes[0] - sizes[1]) / per_token == pytest.approx(exact, abs=15)


@pytest.mark.parametrize("name", [name for name in DROPPERS if name not in ("zipvl", "evict")])
def test_layers_compute_only_the_survivors(name):
    model, lengths = vlm("llava"), []
    layers = model.model.model.language_model.layers
    hooks = [
        layer.mlp.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1])) for layer in layers
    ]
    stats = model.ask(PICTURE, methods=f"{name}:keep=0.25", max_new_tokens=1).stats
    for hook in hooks:
        hook.remove()
    assert sum(lengths) / models.DEPTH == pytest.approx(stats.prompt_tokens - 0.75 * 49, abs=0.5)


def test_mustdrop_shortens_the_encoder_too():
    model, lengths = vlm("llava"), []
    layer = model.model.model.vision_tower.encoder.layers[1]
    with layer.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1])):
        model.ask(PICTURE, methods="mustdrop:keep=0.3,similarity=-1", max_new_tokens=1)
    assert lengths == [50 - 4 * 8]


@every_dropper
def test_batches_guides_and_drafts_change_nothing(family, name):
    """Questions about one image share a batch and a memory, and must still get the answers that they get alone."""
    model, methods = vlm(family), ["vcd", f"{name}:keep=0.3"]
    questions = [*tiny.QUESTIONS[1:], (PICTURE, "Red?"), (PICTURE, "What is at the top left?")]
    options, seeds = {"max_new_tokens": 8, "min_new_tokens": 8, "temperature": 0.7}, list(range(len(questions)))
    alone = [model.ask(*pair, methods=methods, seed=seed, **options).tokens for seed, pair in enumerate(questions)]
    drafted = model.ask_many(questions, methods=[*methods, Oracle(alone)], seed=seeds, batch_size=3, **options)
    assert [answer.tokens for answer in drafted] == alone
    assert all(answer.stats.passes < 8 for answer in drafted)


@every_dropper
def test_an_image_is_encoded_once_and_its_prefill_shared_only_if_the_question_has_no_say(name):
    model, encoded, lengths = vlm("llava"), [], []
    inner = model.model.model
    with (
        inner.vision_tower.register_forward_hook(lambda *_: encoded.append(1)),
        inner.language_model.layers[0].mlp.register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[1])),
    ):
        asking = calls.call(model, f"{name}:keep=0.5", batch_size=1, max_new_tokens=1)
        questions = ("Is it red?", "How many 3?")
        first, second = calls.rows(asking, (asking.ask(PICTURE, question, 0, image_seed=0) for question in questions))
    assert len(encoded) == 1
    assert (lengths[1] == len("How many 3?.a:")) == (name in BLIND)
    chosen = [[layout.origin[layout.visual].tolist() for layout in row.layouts] for row in (first, second)]
    assert (chosen[0] == chosen[1]) == (name in BLIND)


class Other(Guide):
    """Answers from a branch that shows another picture."""

    def __init__(self, as_embeddings):
        self.as_embeddings = as_embeddings

    def branches(self, row):
        batch = tiny.inputs(row.engine.adapter.processor, tiny.QUESTIONS[1:2])
        (prompt,) = row.engine.adapter.split(batch["input_ids"], None, batch)
        return [row.embed(prompt) if self.as_embeddings else prompt]

    def guide(self, scores, evidence):
        return evidence.branches[0]


@every_dropper
def test_a_branch_keeps_what_it_would_keep_alone(name):
    model, spec, options = vlm("llava"), f"{name}:keep=0.3", {"max_new_tokens": 10, "seed": 0}
    alone = model.ask(*tiny.QUESTIONS[1], methods=spec, **options).tokens
    assert model.ask(PICTURE, methods=[Other(False), spec], **options).tokens == alone
    embedded = model.ask(PICTURE, methods=[Other(True), spec], **options).tokens
    assert embedded != model.ask(*tiny.QUESTIONS[1], **options).tokens
    assert embedded == alone or name in ("visionzip", "mustdrop")


@pytest.mark.parametrize(
    "changes",
    [
        {"strategy": "full"},
        {"encoder": "siglip_vision_model", "strategy": "full", "vision_feature_layer": -1},
        {"vision_feature_layer": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("spec", ["visionzip:keep=0.4", "mustdrop:keep=0.4,similarity=0.2"])
def test_other_encoders_meet_the_budget(spec, changes):
    stats = vlm("llava", **changes).ask(PICTURE, methods=spec, max_new_tokens=2).stats
    assert stats.visual_tokens_kept == pytest.approx(0.4 * 49, abs=0.5)


@every_dropper
def test_blank_images_half_precision_and_beams(family, name):
    model, processor = tiny.build(family)
    half = mm.wrap(model.bfloat16(), processor)
    blank, options = Image.new("RGB", (40, 40), "white"), {"max_new_tokens": 3, "num_beams": 2}
    whole, cut = (half.ask(blank, methods=spec, **options).stats for spec in ([], f"{name}:keep=0.5"))
    assert cut.visual_tokens_kept == pytest.approx(whole.visual_tokens_kept / 2, abs=0.5)


def test_the_papers_schedules_are_reached():
    assert scaled((8, 16, 24), 32) == reachable([8, 16, 24], 32, 270 / 576) == [8, 16, 24]
    assert ratio_for([8, 16, 24], 32, 270 / 576, 576) == pytest.approx(0.5)
    assert ratio_for(reachable([2], 32, 171 / 576), 32, 171 / 576, 576) == pytest.approx(0.25)
    assert reachable([8, 16, 24], 32, 0.25) == [5, 16, 24]


@given(st.integers(1, 12), st.integers(1, 12), st.data())
def test_pooling_makes_exactly_that_many_rectangles(rows, columns, data):
    count = data.draw(st.integers(1, rows * columns))
    labels = cells(grid(rows, columns), count).view(rows, columns)
    assert labels.unique().tolist() == list(range(count))
    for label in range(count):
        inside = labels == label
        assert inside.sum() == inside.any(0).sum() * inside.any(1).sum()


def test_identical_tokens_are_never_chosen_twice():
    assert sorted(diverse(torch.ones(6, 4), 6).tolist()) == list(range(6))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("fastv:keep=0", "above 0 and at most 1"),
        ("divprune:keep=64", "is a fraction"),
        ("fastv:keep=0.5,dropped=0.5", "Give one of them"),
        ("fastv:layer=8", "last is 7"),
        ("pyramiddrop:layers=4/2", "rising order"),
        ("mustdrop:layers=3/11", "last is 7"),
        ("mustdrop:keep=0.5,gamma=0.01", "Give one of them"),
        ("visionzip:dominant=0", "1 or more"),
        ("zipvl:tau=2", "is a fraction"),
        ("tiledrop", "says where each tile lies"),
    ],
)
def test_bad_settings_are_refused_before_encoding(spec, message):
    model = vlm("llava")
    hook = model.model.model.vision_tower.register_forward_pre_hook(lambda *_: pytest.fail("the image was encoded"))
    with hook, pytest.raises(mm.MMDecodeError, match=message):
        model.ask(PICTURE, methods=spec)


@every_dropper
def test_a_prompt_that_ends_in_the_image(name):
    model, processor = models.build("llava")
    inputs = processor(text=["Look:<image>"], images=[PICTURE], return_tensors="pt")
    options = {"methods": f"{name}:keep=0.5", "max_new_tokens": 3, "min_new_tokens": 3}
    if name in (*BLIND, "zipvl"):
        assert len(slow.new_tokens(mm.generate(model, **inputs, **options), inputs)[0]) == 3
    else:
        with pytest.raises(mm.MMDecodeError, match="text after the image"):
            mm.generate(model, **inputs, **options)
