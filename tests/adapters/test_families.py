"""What is particular to each family. `engine/test_promises.py` compares all of them with stock, from tensors."""

import json
from dataclasses import dataclass, field

import pytest
import torch
import transformers as tf
from PIL import Image

import mmdecode as mm
from mmdecode.adapters import adapt
from mmdecode.adapters.text import TextAdapter
from mmdecode.api.messages import conversation
from mmdecode.core.encoder_cache import EncoderCache
from tests.support import families, slow, tiny
from tests.support.drafters import Oracle
from tests.support.plugins import Steer

EVERY = pytest.mark.parametrize("name", sorted(tiny.EVERY_BUILDER))
# One of each decoder or layout that the tests of the engine and of the methods leave out.
FURTHER = ["qwen3_vl_moe", "granite_vision", "granite4_vision", "pixtral", "ministral3", "glm4v", "glm4v_moe"]
NEVER_ENDS = {"max_new_tokens": 6, "eos_token_id": None, "seed": 0}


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


@pytest.mark.parametrize("name", FURTHER)
def test_an_intervention_under_draft_trees_equals_a_hook_on_stock(name):
    (model, processor), question = tiny.shared(name), tiny.QUESTIONS[2]
    batch, layer = tiny.inputs(processor, [question]), tiny.vlm(name).adapter.decoder.layers[1]
    with layer.register_forward_hook(lambda _, __, hidden: Steer().edit_hidden(hidden, None)):
        expected = slow.greedy(lambda tokens: slow.logits(model, batch, tokens), 6)
    answer = tiny.vlm(name).ask(*question, methods=[Steer(), Oracle({0: expected})], **NEVER_ENDS)
    assert answer.tokens == expected != tiny.vlm(name).ask(*question, **NEVER_ENDS).tokens
    assert answer.stats.passes < 6


@pytest.mark.parametrize("name", FURTHER)
def test_dropped_and_cached_prompts_equal_the_models_own_pass(name):
    questions = [(tiny.QUESTIONS[2][0], text) for text in ("What is this?", "What is that?")]
    options = {"methods": "pooldrop", **NEVER_ENDS}
    ours = tiny.vlm(name).ask_many(questions, **options)
    own = [tiny.vlm(name).ask(*question, runtime="generic", **options) for question in questions]
    assert [answer.tokens for answer in ours] == [answer.tokens for answer in own]
    assert ours[0].stats.runtime != "generic"


@dataclass(frozen=True, eq=False)
class Reader(mm.Guide):
    seen: list = field(default_factory=list)

    def taps(self, depth):
        return [0, 2]

    def guide(self, scores, evidence):
        self.seen.append((evidence.lens([0], norm=False)[0, 0], evidence.lens([2])[0, 0]))
        return scores


@pytest.mark.parametrize("runtime", ["portable", "generic"])
@pytest.mark.parametrize("name", ["granite_vision", "granite4_vision"])
@torch.no_grad()
def test_granites_early_layers_are_read_with_its_multipliers(name, runtime):
    (model, processor), reader = tiny.shared(name), Reader()
    answer = tiny.vlm(name).ask(*tiny.QUESTIONS[0], methods=reader, runtime=runtime, max_new_tokens=2)
    states = slow.forward(model, tiny.inputs(processor), answer.tokens[:1], output_hidden_states=True).hidden_states
    read = torch.stack([states[0][0, -2:], model.model.language_model.norm(states[2][0, -2:])], 1)
    ours = torch.stack([torch.stack(step) for step in reader.seen])
    torch.testing.assert_close(ours, model.lm_head(read) / families.GRANITE["logits_scaling"], atol=3e-4, rtol=1e-4)


def test_revisit_reads_granites_head_with_its_divisor():
    """The same model, with the divisor moved into its head."""
    scaled, processor = tiny.build("granite_vision")
    plain, _ = tiny.build("granite_vision")
    config = plain.config.text_config
    plain.lm_head.weight = torch.nn.Parameter(plain.lm_head.weight / config.logits_scaling)
    config.logits_scaling = 1.0
    options = {"methods": "revisit", "max_new_tokens": 3, "return_dict_in_generate": True, "output_scores": True}
    outputs = [mm.generate(model, **tiny.inputs(processor), **options) for model in (scaled, plain)]
    torch.testing.assert_close(*(torch.cat(output.scores) for output in outputs), atol=1e-4, rtol=1e-4)


def test_a_granite_text_model_drafts_with_its_multipliers():
    config = tf.GraniteConfig(**tiny.text_config(tokens := tiny.tokenizer(), **families.GRANITE))
    model, ids = tiny.randomise(tf.GraniteForCausalLM(config), tokens), torch.tensor([9, 10, 11])
    adapter, stock = TextAdapter(model), model(ids[None], output_hidden_states=True)
    assert torch.equal(adapter.embed(ids, ids), stock.hidden_states[0][0])
    torch.testing.assert_close(adapter.runtime().head(stock.hidden_states[-1][0]), stock.logits[0])


def test_ministral_is_told_positions_that_bfloat16_cannot_hold():
    model, processor = tiny.build("ministral3")
    runtime, positions = adapt(model.bfloat16(), processor).runtime(), torch.tensor([0, 257, 16_383, 262_143])
    table = runtime.rotary(0, torch.zeros(1, 64, dtype=torch.bfloat16), positions[:, None])
    assert torch.equal(runtime._placement(0, table)["position_ids"][0], positions)


@pytest.mark.parametrize("name", ["pixtral", "mistral3"])
def test_pixtrals_break_tokens_belong_to_the_image_and_are_never_dropped(name):
    adapter = tiny.vlm(name).adapter
    asked = prompt(adapter, [tiny.picture(0, (32, 32)), tiny.picture(1, (48, 16))])
    spelt = [adapter.processor.tokenizer.decode(asked.ids[span]) for span in adapter.spans(asked)]
    assert spelt == ["[IMG][IMG][IMG_BREAK][IMG][IMG][IMG_END]", "[IMG][IMG][IMG][IMG_END]"]
    layout = adapter.prefix(asked).layout
    assert layout.ids[layout.visual].tolist() == [adapter.image_token] * 7


@torch.no_grad()
def test_fastvlm_is_inspected_at_its_last_attention():
    model, processor = tiny.build("fast_vlm")
    adapter, weights = adapt(model, processor), []
    (visual,) = prompt(adapter, tiny.picture(0)).images
    seen = adapter.inspect(visual, [adapter.feature_layer])
    attention = adapter.encoder.timm_model.stages[-1].blocks[-1].token_mixer
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda _, __, output: weights.append(output))
    torch.testing.assert_close(seen.features.embeds, adapter.encode(visual).embeds, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(seen.layers[-1].attention(False), weights[0].mean((1, 2)), atol=1e-4, rtol=1e-3)


def test_fastvlm_without_attention_is_refused_by_name():
    model, processor = tiny.build("fast_vlm")
    model.model.vision_tower.timm_model.stages[-1].blocks[-1].token_mixer = torch.nn.Identity()
    with pytest.raises(mm.MMDecodeError, match="VisionZip reads the vision encoder's attention"):
        mm.wrap(model, processor).ask(tiny.picture(0), methods="visionzip")
