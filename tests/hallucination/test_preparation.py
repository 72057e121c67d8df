"""What methods do to images and prompts, what they share between requests, and what they refuse."""

from contextlib import contextmanager
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ImageOps
from torch.testing import assert_close

import mmdecode as mm
from mmdecode.hallucination import savcd
from mmdecode.hallucination.distortions import TRANSFORMS
from mmdecode.hallucination.wording import Wording
from tests.hallucination import reference
from tests.support import tiny
from tests.support.calls import call


@contextmanager
def encodings(model):
    """A list that grows by one for each image that LLaVA encodes."""
    calls = []
    with model.model.multi_modal_projector.register_forward_pre_hook(lambda *_: calls.append(None)):
        yield calls


@pytest.mark.parametrize("size", [(48, 40), (3, 200), (1, 1)], ids=str)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_keep_the_size_and_follow_their_seed(name, size):
    image, state = tiny.picture(0, size), torch.get_rng_state()
    first, again, other = (TRANSFORMS[name](image, Random(seed)) for seed in (1, 1, 2))
    assert first.size == size
    assert first.tobytes() == again.tobytes()
    assert torch.equal(torch.get_rng_state(), state)
    if size == (48, 40):
        assert first.tobytes() != image.tobytes()
        assert (first.tobytes() == other.tobytes()) == name.endswith("flip")


def test_ritual_draws_every_transform():
    answers = tiny.vlm("llava").ask_many([tiny.picture(0)] * 36, "Hm?", methods="ritual", seed=0, max_new_tokens=1)
    assert {name for answer in answers for name in answer.stats.counts} == {f"ritual_{name}" for name in TRANSFORMS}


def test_ritual_transforms_the_raw_image_before_it_is_cropped_or_tiled(family):
    case = reference.Case(*tiny.shared(family), tiny.picture(1, (70, 45)), "What is this?")
    tokens = tiny.vlm(family).ask(case.image, case.text, methods="ritual:transform=vflip", max_new_tokens=16).tokens
    assert tokens == reference.ritual(case)(tokens[:-1]).argmax(-1).tolist()


@pytest.mark.parametrize(
    ("reply", "name"),
    [
        ("Reason: noise would not hide left and right.\nChoice: Horizontal flip", "hflip"),
        ("Choice: random mask\n\nQuestion: Where?\nChoice: random crop", "mask"),
        ("Colour inversion.", "invert"),
        ("Reason: a vertical flip would do.\nChoice: none", "noise"),
        ("", "noise"),
    ],
)
def test_savcd_reads_the_reply(reply, name):
    assert savcd.chosen(reply) == name


def test_savcd_asks_the_model_once_about_a_question(monkeypatch):
    vlm, options, asked = tiny.vlm("llava"), {"seed": 0, "max_new_tokens": 12}, []
    first, second = vlm.ask_many([tiny.picture(0), tiny.picture(1)], "Upside down?", methods="savcd", **options)
    assert first.stats.counts["side_passes"] == first.stats.passes - len(first.tokens) > 0
    assert second.stats.counts == {"savcd_noise": 1}  # a random model's reply names no distortion

    def reply(row, prompt, length):
        asked.append(prompt)
        yield from ()
        return "Choice: vertical flip"

    monkeypatch.setattr(savcd, "shared_answer", reply)
    answer = vlm.ask(tiny.picture(0), "Upside down?", methods="savcd", **options)
    assert vlm.processor.decode(asked[0].ids).endswith("Question: Upside down?.a:")
    assert answer.tokens == vlm.ask(tiny.picture(0), "Upside down?", methods="savcd:distortion=vflip", **options).tokens
    assert answer.stats.counts == {"savcd_vflip": 1}


def test_savcd_distortions():
    asking, image = call(tiny.vlm("llava")), tiny.picture(0, (32, 32))
    (visual,) = asking.prompt(image, "Hm?").images
    original = visual.pixels.clone()

    def pixels(name):
        return savcd.distort(asking.adapter, name, visual, 5).pixels

    assert_close(pixels("hflip"), asking.prompt(ImageOps.mirror(image), "Hm?").images[0].pixels)
    assert_close(pixels("vflip"), asking.prompt(ImageOps.flip(image), "Hm?").images[0].pixels)
    changed = (pixels("mask") != original).any(0).nonzero()
    assert len(changed) == 16 * 16
    assert (changed.amax(0) - changed.amin(0)).tolist() == [15, 15]
    assert not pixels("mask")[:, changed[:, 0], changed[:, 1]].any()
    squares = original.unfold(1, 12, 1).unfold(2, 12, 1).flatten(1, 2).transpose(0, 1)
    enlarged = torch.nn.functional.interpolate(squares, (32, 32), mode="bilinear")
    assert (enlarged - pixels("crop")).abs().amax((1, 2, 3)).min() < 1e-5
    assert torch.equal(visual.pixels, original)


def test_wording_on_a_real_template(smolvlm):
    asking, image = call(smolvlm, max_side=512, system="Be brief."), tiny.picture(0)
    words = Wording(SimpleNamespace(engine=asking.engine, prompt=asking.prompt(image, "Is there a cat?")))
    assert words.question == "Is there a cat?"
    assert words.asking("Describe it.").ids == asking.prompt(image, "Describe it.").ids
    assert words.preceded_by("A <image> dog.").ids.count(asking.adapter.image_token) == 64
    assert words.preceded_by("A dog.").ids == asking.prompt(image, "A dog.\nIs there a cat?").ids
    assert asking.adapter.text(words.without_images().ids) == "System: Be brief.\nUser:Is there a cat?\nAssistant:"


@pytest.mark.parametrize(
    ("methods", "count"),
    [("vcd", 2), ("vcd:alpha=0", 1), ("ritual+vcd", 3), ("icd", 1), ("code:length=4", 1), ("vdgd:length=4", 1),
     ("damro", 1), ("m3id", 1), ("opera", 1)],
)  # fmt: skip
def test_no_image_is_encoded_twice(methods, count):
    vlm, image = tiny.vlm("llava"), tiny.picture(0)
    with encodings(vlm.model) as calls:
        vlm.ask(image, "One?", methods=methods, max_new_tokens=2)
    assert len(calls) == count

    asking = call(vlm, methods, max_new_tokens=2)
    requests = [asking.ask(image, text, seed, image_seed=0) for seed, text in enumerate(["One?", "Two?", "Three?"])]
    with encodings(vlm.model) as calls:
        assert len(list(asking.engine.run(requests))) == 3
    assert len(calls) == count


def test_m3id_stays_finite_in_a_very_long_answer():
    logits = torch.tensor([[2.0, 1.5, 1.0]])
    evidence = SimpleNamespace(logits=logits, branches=[torch.tensor([[2.0, 0.5, 3.0]])], positions=[100_000])
    scores = mm.M3ID().guide(logits, evidence)
    assert scores.isfinite().all()
    assert scores.argmax() == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(dtype):
    model, processor = tiny.build("llava")
    methods = "vcd+ritual+deco+dola+revisit+damro+m3id+code:length=2+vdgd:length=2+savcd:distortion=crop+opera:beams=2"
    answer = mm.wrap(model.to(dtype), processor).ask(tiny.picture(0), methods=methods, max_new_tokens=4, explain=True)
    assert np.isfinite([token.probability for token in answer.explanation]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "opera+ngram"}, "not for beam search"),
        ({"methods": "opera:beams=1+ngram"}, "not for OPERA"),
        ({"methods": "opera", "num_beams": 3}, "searches with 5 beams"),
        ({"methods": "opera:threshold=1"}, "whole number of 2 or more"),
        ({"methods": "deco:layers=20-28"}, "between 0 .the embeddings. and 4"),
        ({"methods": "dola:layers=4"}, "and 3 on this model"),
        ({"methods": "ritual:transform=rotation"}, "Did you mean 'rotate'"),
        ({"methods": "vdgd:instruction=Describe"}, "has no {prompt}"),
        ({"methods": [mm.CLIPGuided(len), "opera:beams=1"]}, "each replace the search"),
        ({"methods": [mm.CLIPGuided(len), "ngram"]}, "not for CLIPGuided"),
        ({"methods": mm.CLIPGuided(len), "num_beams": 2}, "Leave num_beams out"),
        ({"methods": mm.CLIPGuided(len), "return_dict_in_generate": True, "output_scores": True}, "no scores"),
        ({"methods": "ritual", "processor": None}, "Pass processor="),
        ({"methods": "code", "processor": None}, "Pass processor="),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_come_before_any_heavy_work(options, message):
    model, processor = tiny.shared("llava")
    with encodings(model) as calls, pytest.raises(mm.MMDecodeError, match=message):
        mm.generate(model, **tiny.inputs(processor), max_new_tokens=2, **{"processor": processor, **options})
    assert not calls


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (mm.VCD, {"alpha": float("nan")}),
        (mm.VCD, {"noise_step": 1000}),
        (mm.RITUAL, {"alpha": "3"}),
        (mm.DeCo, {"top_k": 2.5}),
        (mm.DeCo, {"layers": []}),
        (mm.ICD, {"role": " "}),
        (mm.CLIPGuided, {"scorer": 3}),
    ],
)
def test_bad_settings_are_named(kind, settings):
    with pytest.raises(mm.MMDecodeError, match=f"{kind.__name__}'s {next(iter(settings))} must be"):
        kind(**settings)


def test_revisit_refuses_a_head_whose_rows_it_cannot_read():
    model, processor = tiny.build("llava")
    model.lm_head = torch.nn.Sequential(model.lm_head)
    with pytest.raises(mm.MMDecodeError, match="rows of the output head"):
        mm.wrap(model, processor).ask(tiny.picture(0), methods="revisit")


@pytest.mark.parametrize(
    ("family", "dropper"), [("llava", "mustdrop"), ("llava", "pyramiddrop"), ("idefics3", "divprune")]
)
def test_methods_that_read_visual_tokens_follow_a_dropper(family, dropper):
    vlm, options = tiny.vlm(family), {"max_new_tokens": 24, "seed": [1, 2]}
    for methods in ("revisit:layers=0-4", "damro:top_k=4", "opera:beams=2,candidates=2,alpha=5"):
        answers = vlm.ask_many(list(tiny.QUESTIONS[1:3]), methods=[methods, dropper], **options)
        plain = vlm.ask_many(list(tiny.QUESTIONS[1:3]), methods=dropper, **options)
        assert [answer.tokens for answer in answers] != [answer.tokens for answer in plain], methods
        assert answers[0].stats.visual_tokens_kept == plain[0].stats.visual_tokens_kept
