"""What is particular to each family. `engine/test_promises.py` compares all of them with stock, from tensors."""

import json

import pytest
import torch
import transformers as tf
from PIL import Image

import mmdecode as mm
from mmdecode.adapters import adapt
from mmdecode.api.messages import conversation
from mmdecode.core.encoder_cache import EncoderCache
from tests.support import slow, tiny

EVERY = pytest.mark.parametrize("name", sorted(tiny.EVERY_BUILDER))


def prompt(adapter, images, text="Hm?", max_side=None):
    return adapter.chat(*conversation(images, text, None), max_side)


@EVERY
def test_a_saved_model_answers_as_stock_does_through_its_processor(name, tmp_path):
    vlm, (model, processor) = mm.load(tiny.save(name, tmp_path), device="cpu"), tiny.shared(name)
    answers = vlm.ask_many(tiny.questions(name), max_new_tokens=10)
    for question, answer in zip(tiny.questions(name), answers, strict=True):
        batch = tiny.inputs(processor, [question])
        assert [answer.tokens] == slow.new_tokens(model.generate(**batch, max_new_tokens=10), batch)
    assert isinstance(vlm, mm.Painter) == (name == "janus")


@EVERY
def test_the_decoder_route(name):
    model, processor = tiny.shared(name)
    batch, options = tiny.inputs(processor, tiny.questions(name)), {"max_new_tokens": 6}
    if name == "instructblip":
        with pytest.raises(mm.MMDecodeError, match=r"mm\.generate"):
            model.generate(**batch, **options, custom_generate=mm.decoder("vcd", seed=0))
        return
    guided = mm.generate(model, **batch, **options, methods="vcd:alpha=3,beta=0", seed=0)
    assert not torch.equal(guided, model.generate(**batch, **options))
    route = mm.decoder("vcd:alpha=3,beta=0", seed=0)
    assert torch.equal(model.generate(**batch, **options, custom_generate=route), guided)


@EVERY
@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000)], ids=str)
def test_odd_shapes(name, size):
    methods = "ritual+savcd:distortion=noise+pooldrop"
    answer = tiny.vlm(name).ask(tiny.picture(0, size), methods=methods, max_new_tokens=2, show_kept=True, seed=0)
    assert answer.stats.visual_tokens_kept >= 1 and answer.stats.new_tokens and answer.kept.getbbox()


@pytest.mark.parametrize("size", [(64, 64), (90, 30), (40, 64)], ids=str)
@pytest.mark.parametrize("name", sorted(set(tiny.EVERY_BUILDER) - {"instructblip", "fast_vlm"}))  # these mix all places
def test_boxes_and_patches_say_where_a_token_looks(name, size):
    """With the encoder's layers switched off, a change in one corner reaches only that corner's tokens."""
    model, processor = tiny.build(name)
    adapter = adapt(model, processor)
    with torch.no_grad():
        for weight in adapter._blocks.parameters():
            weight.zero_()
        (visual,) = prompt(adapter, tiny.picture(0, size)).images
        canvas = adapter.canvas(visual).clone()
        height, width = canvas.shape[1:]
        plain = adapter.with_canvas(visual, canvas.clone())
        canvas[:, : height // 5, -width // 5 :] += 3
        before, after = (adapter.inspect(own, [-1]) for own in (plain, adapter.with_canvas(visual, canvas)))
    changed = (before.features.embeds - after.features.embeds).norm(dim=1) > 1e-3
    _, top, right, _ = before.features.boxes.T
    assert changed[(right == 1) & (top == 0)].all()
    assert not changed[(right < 0.6) | (top > 0.4)].any()
    patches = before.per_token((before.layers[-1].states - after.layers[-1].states).norm(dim=2)) > 1e-3
    assert not (patches & ((right < 0.6) | (top > 0.4)))[before.features.boxes.any(1)].any()
    assert patches[(right == 1) & (top == 0)].all()


@EVERY
def test_a_method_prepares_another_image_as_the_processor_does(name):
    adapter = adapt(*tiny.shared(name))
    for count in (1, 2)[: int(min(2, adapter.most_images))]:
        first, second = (prompt(adapter, [tiny.picture(seed, (60, 31))] * count).images[0] for seed in (0, 1))
        assert torch.equal(adapter.with_image(first, second.source).pixels, second.pixels)


def test_internvl_finds_its_grid_and_max_side_limits_it():
    adapter = adapt(*tiny.shared("internvl"))
    sizes = {(128, 32): (1, 4), (32, 128): (4, 1), (70, 70): (2, 2), (64, 32): (1, 2), (20, 20): (0, 0)}
    assert {size: adapter.tiling(prompt(adapter, tiny.picture(0, size)).images[0]) for size in sizes} == sizes
    assert len(prompt(adapter, tiny.picture(0, (128, 32)), max_side=32).images[0].pixels) == 1


def test_gemma_takes_pan_and_scan_crops():
    model, processor = tiny.shared("gemma3")
    batch = tiny.inputs(processor, tiny.QUESTIONS[1:2], do_pan_and_scan=True, pan_and_scan_min_crop_size=16)
    assert len(batch["pixel_values"]) > 1
    assert torch.equal(mm.generate(model, **batch, max_new_tokens=8), model.generate(**batch, max_new_tokens=8))


def test_janus_takes_its_text_mode_and_refuses_the_other():
    model, processor = tiny.shared("janus")
    batch = {**tiny.inputs(processor), "max_new_tokens": 4}
    assert torch.equal(mm.generate(model, **batch, generation_mode="text"), model.generate(**batch))
    with pytest.raises(mm.MMDecodeError, match="To draw"):
        mm.generate(model, **batch, generation_mode="image")


def test_instructblip_encodes_an_image_once_and_asks_the_qformer_each_time():
    model, processor = tiny.build("instructblip")
    adapter, memory, calls = adapt(model, processor), EncoderCache(), []
    model.vision_model.register_forward_pre_hook(lambda *_: calls.append(1))
    first, second = (adapter.features(prompt(adapter, tiny.picture(0), text).images[0], memory) for text in "AB")
    assert len(calls) == 1 and not torch.allclose(first.embeds, second.embeds)


def test_icd_tells_only_the_qformer():
    (model, processor), (images, text) = tiny.shared("instructblip"), tiny.QUESTIONS[0]
    batch, told = (tiny.inputs(processor, [(images, words)]) for words in (text, f"Confused.\n{text}"))
    branch = {**batch, **{name: value for name, value in told.items() if name.startswith("qformer")}}

    def scores(tokens):
        main, other = (slow.forward(model, own, tokens).logits[0, -1] for own in (batch, branch))
        return 21 * main - 20 * other

    method = mm.ICD(alpha=20, beta=0, role="Confused.")
    answer = tiny.vlm("instructblip").ask(images, text, methods=method, max_new_tokens=8)
    assert answer.tokens == slow.greedy(scores, 8, end=3)
    assert answer.tokens != tiny.vlm("instructblip").ask(images, text, max_new_tokens=8).tokens


def test_instructblip_refuses_t5_and_a_second_image():
    with pytest.raises(mm.MMDecodeError, match="takes 1 image, not 2"):
        tiny.vlm("instructblip").ask([Image.new("RGB", (8, 8))] * 2)
    with torch.device("meta"):
        text = {"model_type": "t5", "num_layers": 1}
        model = tf.InstructBlipForConditionalGeneration(tf.InstructBlipConfig(text_config=text))
    with pytest.raises(mm.MMDecodeError, match="The Vicuna versions are"):
        mm.wrap(model)


@pytest.mark.parametrize("name", ["gemma3", "instructblip", "llava_onevision", "internvl"])
def test_a_batch_run_equals_single_questions(name, tmp_path):
    tiny.picture(0).save(tmp_path / "a.png")
    (tmp_path / "q.csv").write_text("image,question\na.png,What?\na.png,Where is it?\n")
    mm.run(tmp_path / "q.csv", tmp_path / "out.jsonl", model=tiny.vlm(name), max_new_tokens=6)
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    for line, text in zip(lines, ("What?", "Where is it?"), strict=True):
        assert line["answer"] == tiny.vlm(name).ask(tmp_path / "a.png", text, max_new_tokens=6).text
