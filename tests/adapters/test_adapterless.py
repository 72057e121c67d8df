"""Models with no adapter, against stock `generate` on inputs that the tests build themselves."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers as tf
from PIL import ImageOps

import mmdecode as mm
from mmdecode.adapters.generic import GenericAdapter
from mmdecode.cli.commands import ask
from mmdecode.errors import UnsupportedError
from tests import zoo
from tests.support import tiny

# A two-way prefix, tiles, convolution layers, shared keys and windows, cross-attention, positions on three axes.
KINDS = ["paligemma", "aya_vision", "lfm2_vl", "gemma4", "mllama", "paddleocr_vl"]
IMAGES, TEXT = tiny.QUESTIONS[0]
LENGTH = 5

specimen = cache(zoo.build)


def wrapped(kind):
    return mm.wrap(specimen(kind).model, specimen(kind).processor)


def along(model, inputs, tokens, **options):
    """Stock's output when it is made to write these tokens."""
    start = inputs["input_ids"].shape[1]
    options |= {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": len(tokens)}
    return model.generate(**inputs, prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids) - start]], **options)


def logits_along(model, inputs, tokens):
    return torch.cat(along(model, inputs, tokens).logits)


def guided(kind, method, **options):
    """The tokens and scores of a guide with no cut-off."""
    own = specimen(kind)
    options |= {"max_new_tokens": LENGTH, "return_dict_in_generate": True, "output_scores": True, "seed": 0}
    output = mm.generate(own.model, **own.inputs(), methods=method, **options)
    return output.sequences[0, -LENGTH:].tolist(), torch.cat(output.scores)


def assert_same_distribution(scores, expected):
    torch.testing.assert_close(scores.log_softmax(-1), expected.log_softmax(-1), atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("kind", [*KINDS, "deepseek_vl_hybrid", "kosmos-2.5"])
def test_vcd_noises_every_pixel_tensor_and_needs_no_processor(kind, monkeypatch):
    own, given = specimen(kind), []
    generate = type(own.model).generate
    with monkeypatch.context() as patch:
        patch.setattr(
            type(own.model), "generate", lambda model, **inputs: given.append(inputs) or generate(model, **inputs)
        )
        tokens, scores = guided(kind, mm.VCD(beta=0))
    clean = own.inputs()
    clean.pop("labels", None)  # PaliGemma's processor adds them for training
    noised = {name: given[1][name] for name in clean}
    colours = {name for name, value in clean.items() if "pixel_values" in name or name == "flattened_patches"}
    assert {name for name in clean if not torch.equal(clean[name], noised[name])} == colours
    if "flattened_patches" in clean:  # these number the patches
        assert torch.equal(noised["flattened_patches"][..., :2], clean["flattened_patches"][..., :2])
    assert_same_distribution(
        scores, 2 * logits_along(own.model, clean, tokens) - logits_along(own.model, noised, tokens)
    )


@pytest.mark.parametrize("kind", [*KINDS[1:], "llama4", "minicpmv4_6"])
def test_m3id_contrasts_with_the_question_alone(kind):
    own = specimen(kind)
    tokens, scores = guided(kind, mm.M3ID(rate=0.3, beta=0), processor=own.processor)
    seeing, blind = (logits_along(own.model, own.inputs([(images, TEXT)]), tokens) for images in (IMAGES, []))
    weights = torch.tensor([[math.expm1(0.3 * position)] for position in range(LENGTH)])
    assert_same_distribution(scores, seeing + weights * (seeing - blind))


@pytest.mark.parametrize("kind", KINDS)
def test_icd_contrasts_with_the_role_before_the_question(kind):
    own = specimen(kind)
    tokens, scores = guided(kind, mm.ICD(beta=0, role="Be wrong."), processor=own.processor)
    plain, told = (
        logits_along(own.model, own.inputs([(IMAGES, text)]), tokens) for text in (TEXT, f"Be wrong.\n{TEXT}")
    )
    assert_same_distribution(scores, 2 * plain - told)


@pytest.mark.parametrize("question", [tiny.QUESTIONS[0], tiny.QUESTIONS[2]], ids=["one image", "two"])
@pytest.mark.parametrize("kind", KINDS)
def test_ritual_prepares_the_transformed_images_anew(kind, question):
    own, (images, text) = specimen(kind), question
    tokens = wrapped(kind).ask(images, text, methods=mm.RITUAL(beta=0, transform="vflip"), max_new_tokens=LENGTH).tokens
    plain = logits_along(own.model, own.inputs([question]), tokens)
    flipped = logits_along(own.model, own.inputs([([*map(ImageOps.flip, images)], text)]), tokens)
    assert tokens == (plain + 3 * flipped).argmax(-1).tolist()
    assert not torch.allclose(plain, flipped, atol=1e-2)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3", "internvl", "llava_next"])
def test_it_finds_the_images_where_the_familys_adapter_does(family):
    own = tiny.vlm(family)
    generic = mm.wrap(GenericAdapter(own.model, own.processor))
    for methods in ("m3id:rate=0.5", "icd+deco", "ritual:transform=hflip"):
        answers = [vlm.ask(*tiny.QUESTIONS[1], methods=methods, max_new_tokens=LENGTH) for vlm in (own, generic)]
        assert answers[0].tokens == answers[1].tokens
        assert answers[1].stats.runtime == "generic"


@pytest.mark.parametrize(
    ("family", "decoder"),
    [("llava", {"model_type": "gptj", "rotary_dim": 8}), ("instructblip", {"model_type": "gpt2"})],
    ids=["llava", "instructblip"],
)
def test_a_make_that_its_familys_adapter_does_not_take_runs_without_it(family, decoder):
    model, processor = tiny.build(family, **decoder)
    stock = model.generate(**tiny.inputs(processor), max_new_tokens=LENGTH)
    answer = mm.wrap(model, processor).ask(IMAGES, TEXT, max_new_tokens=LENGTH)
    assert answer.tokens == stock[0, -LENGTH:].tolist()


class Lens(mm.Guide):
    def taps(self, depth):
        return [2]

    def guide(self, scores, evidence):
        return evidence.lens([2])[:, 0]


@pytest.mark.parametrize("kind", ["paligemma", "aya_vision", "gemma4"])
def test_an_early_layer_is_read_as_the_model_reads_its_last(kind):
    model = specimen(kind).model
    tokens, scores = guided(kind, Lens())
    steps = along(model, specimen(kind).inputs(), tokens, output_hidden_states=True).hidden_states
    decoder, config = model.model.language_model, model.config.text_config
    with torch.no_grad():
        expected = model.lm_head(decoder.norm(torch.cat([step[2][:, -1] for step in steps])))
    expected *= getattr(config, "logit_scale", 1)
    if cap := getattr(config, "final_logit_softcapping", None):
        expected = cap * torch.tanh(expected / cap)
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_request_stands_alone(kind):
    """Whatever shares its passes, and whatever is drafted for it."""
    vlm, questions = wrapped(kind), [tiny.QUESTIONS[0], tiny.QUESTIONS[1], (IMAGES, "Why?")]
    options = {"temperature": 1.0, "max_new_tokens": LENGTH}
    alone = [vlm.ask(*pair, methods="vcd", seed=seed, **options).tokens for seed, pair in enumerate(questions)]
    for methods in (["vcd"], ["vcd", mm.NGram(nodes=3)]):
        together = vlm.ask_many(questions, methods=methods, seed=[0, 1, 2], batch_size=2, **options)
        assert [answer.tokens for answer in together] == alone


@pytest.mark.parametrize("kind", KINDS)
def test_beams_and_end_tokens_equal_stock(kind):
    model, inputs = specimen(kind).model, specimen(kind).inputs(tiny.QUESTIONS[:2])
    end = int(model.generate(**inputs, max_new_tokens=3)[0, -1])
    for options in ({"num_beams": 3}, {"eos_token_id": end}):
        stock = model.generate(**inputs, max_new_tokens=6, **options)
        assert mm.generate(model, **inputs, max_new_tokens=6, **options).tolist() == stock.tolist()


@pytest.mark.parametrize("kind", ["lighton_ocr", "llava_next_video"])
def test_noise_does_not_depend_on_the_padding_of_a_prepared_batch(kind):
    own, options = specimen(kind), {"methods": "vcd", "max_new_tokens": 1, "output_scores": True}
    together = mm.generate(
        own.model, **own.inputs(tiny.QUESTIONS[:2]), seed=[0, 1], return_dict_in_generate=True, **options
    )
    for row, question in enumerate(tiny.QUESTIONS[:2]):
        alone = mm.generate(own.model, **own.inputs([question]), seed=[row], return_dict_in_generate=True, **options)
        torch.testing.assert_close(together.scores[0][row], alone.scores[0][0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("configured", "given"),
    [
        ({"prefill_chunk_size": 4}, {"prefill_chunk_size": None}),
        ({"cache_implementation": "static"}, {"cache_implementation": "dynamic"}),
        ({"stop_strings": ["never"]}, {}),
    ],
    ids=["chunks", "cache", "stop strings"],
)
def test_the_models_generation_config_does_not_get_past_the_caller(configured, given):
    own = zoo.build("paligemma")
    own.model.generation_config.update(**configured)
    options = {"max_new_tokens": LENGTH, "tokenizer": own.processor.tokenizer, **given}
    assert (
        mm.generate(own.model, **own.inputs(), **options).tolist()
        == own.model.generate(**own.inputs(), **options).tolist()
    )


def test_a_generate_of_the_users_own_is_not_passed_over_in_silence():
    own = zoo.build("paligemma")
    stock = own.model.generate
    own.model.generate = lambda **options: stock(**options, suppress_tokens=[9])
    with pytest.warns(UserWarning, match="`generate` of its own"):
        mm.generate(own.model, **own.inputs(), max_new_tokens=1)


def test_phi4_which_is_listed_as_a_language_model(tmp_path):
    """Its placeholder is named in the encoder's config, and its encoder lies inside its decoder."""
    small = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    sound = {"num_blocks": 1, "ext_pw_out_channel": 32, "depthwise_separable_out_channel": 32, "nemo_conv_channels": 32}
    sight = {"num_hidden_layers": 2, "image_size": 16, "patch_size": 4, "crop_size": 16, "image_token_id": 4}
    tokens = tiny.tokenizer("<image>", "<audio>")
    config = tf.Phi4MultimodalConfig(
        **tiny.text_config(tokens), vision_config=small | sight, audio_config=small | sound | {"audio_token_id": 5}
    )
    model = tiny.randomise(tf.AutoModelForCausalLM.from_config(config), tokens)
    inputs = {
        "input_ids": torch.tensor([[2, 9, *[4] * 13, 10, 11]]),
        "image_pixel_values": torch.linspace(-2, 2, 1536).view(1, 2, 3, 16, 16),
        "image_sizes": torch.tensor([[16, 16]]),
        "image_attention_mask": torch.ones(1, 2, 4, 4),
    }
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_scores": True}
    output = mm.generate(model, **inputs, methods=mm.M3ID(rate=1, beta=0), **options)
    written = output.sequences[0, -2:].tolist()
    seeing, blind = (
        logits_along(model, own, written) for own in (inputs, {"input_ids": torch.tensor([[2, 9, 10, 11]])})
    )
    assert_same_distribution(output.scores[1][0], (seeing + math.expm1(1) * (seeing - blind))[1])

    mm.generate(model, **inputs, methods="dola", max_new_tokens=2)
    assert torch.equal(logits_along(model, inputs, written), seeing)


def test_idefics_takes_two_images():
    own = specimen("idefics")
    stock = own.model.generate(**own.inputs(tiny.QUESTIONS[2:3]), max_new_tokens=3)
    assert wrapped("idefics").ask(*tiny.QUESTIONS[2], max_new_tokens=3).tokens == stock[0, -3:].tolist()


def test_it_leaves_no_state_on_the_model_and_serves_threads():
    own = zoo.build("paddleocr_vl")
    vlm, questions = mm.wrap(own.model, own.processor), tiny.QUESTIONS[:3] * 2
    expected = [vlm.ask(*pair, max_new_tokens=LENGTH).tokens for pair in questions]
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(lambda pair: vlm.ask(*pair, max_new_tokens=LENGTH).tokens, questions)] == expected
    assert own.model.model.rope_deltas is None


def test_a_chat_gives_what_ask_gives():
    vlm = wrapped("aya_vision")
    chat = vlm.chat(max_new_tokens=3)
    chat.ask(IMAGES, TEXT)
    second = chat.ask(tiny.picture(1), "And this?")
    assert second.tokens == vlm.ask(None, chat.messages[:-1], max_new_tokens=3).tokens


def test_half_precision_and_a_model_without_a_chat_template():
    own = zoo.build("paligemma")
    own.processor.chat_template = None
    inputs = own.processor(text=f"<image>{TEXT}", images=IMAGES, return_tensors="pt").to(torch.bfloat16)
    stock = own.model.to(torch.bfloat16).generate(**inputs, max_new_tokens=LENGTH)
    assert (
        mm.wrap(own.model, own.processor).ask(IMAGES, TEXT, max_new_tokens=LENGTH).tokens == stock[0, -LENGTH:].tolist()
    )


class Blanked(mm.Guide):
    def branches(self, row):
        prefix = row.prefills[0].prefix
        return [replace(prefix, embeds=torch.zeros_like(prefix.embeds))]

    def guide(self, scores, evidence):
        return scores - evidence.branches[0]


@pytest.mark.parametrize(
    "method",
    ["fastv", "divprune", "visionzip", "mustdrop", "tiledrop", "patchmerge", "opera", "damro", "revisit", Blanked()],
    ids=lambda method: getattr(method, "name", method),
)
def test_what_needs_an_adapter_is_refused_by_name(method):
    with pytest.raises(UnsupportedError, match=f"(?i){getattr(method, 'name', method)}"):
        wrapped("aya_vision").ask(IMAGES, TEXT, methods=method)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
def test_other_refusals_say_what_would_work():
    own = specimen("aya_vision")
    with pytest.raises(UnsupportedError, match=r"picture itself.*vlm\.ask"):
        mm.generate(own.model, **own.inputs(tiny.QUESTIONS[1:2]), methods="ritual", processor=own.processor)
    with pytest.raises(UnsupportedError, match="no question with 0 images"):
        wrapped("paligemma").ask(None, TEXT)
    unnamed = zoo.build("vipllava")
    adapter = GenericAdapter(unnamed.model)
    adapter._marks = frozenset()
    with pytest.raises(UnsupportedError, match="Finding the image"):
        mm.generate(adapter, **unnamed.inputs(), methods="m3id")
    with pytest.raises(UnsupportedError, match="show_kept"):
        wrapped("aya_vision").ask(IMAGES, show_kept=True)
    with pytest.raises(mm.MMDecodeError, match="no image came"):
        mm.generate(own.model, own.inputs()["input_ids"])
    with pytest.raises(UnsupportedError, match=r"input_features.*text, images and video"):
        mm.generate(specimen("gemma4").model, **specimen("gemma4").inputs(), input_features=torch.zeros(1, 4, 8))
    with pytest.raises(UnsupportedError, match="does not show which rows"):
        mm.generate(specimen("lighton_ocr").model, **specimen("lighton_ocr").inputs(tiny.QUESTIONS))
    with pytest.raises(UnsupportedError, match="takes no images"):
        mm.wrap(tf.LlamaForCausalLM(tf.LlamaConfig(**tiny.text_config(own.processor.tokenizer))))


def test_drafters_that_are_models(tmp_path):
    own, vlm = specimen("aya_vision"), wrapped("aya_vision")
    tokens = own.processor.tokenizer
    tiny.randomise(tf.LlamaForCausalLM(tf.LlamaConfig(**tiny.text_config(tokens))), tokens).save_pretrained(tmp_path)
    tokens.save_pretrained(tmp_path)
    question = [{"role": "user", "content": [{"type": "image"}, "and", {"type": "image"}, "?"]}]
    answers = [vlm.ask(IMAGES * 2, question, methods=own, max_new_tokens=6) for own in ([], mm.DraftModel(tmp_path, 3))]
    assert answers[0].tokens == answers[1].tokens
    with pytest.raises(UnsupportedError, match="DraftModel can show the images"):
        vlm.ask(IMAGES, methods=mm.DraftModel(vlm))
    for number in range(4):
        tiny.picture(number).save(tmp_path / f"{number}.png")
    with pytest.raises(UnsupportedError, match="needs an adapter"):
        mm.train_drafter(tmp_path, tmp_path / "drafter", model=vlm)


def test_an_encoder_decoder_is_refused_before_its_weights_are_read(tmp_path):
    zoo.build("pix2struct").model.config.save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match="encoder-decoder"):
        mm.load(tmp_path)


def texts(path):
    return [json.loads(line)["answer"] for line in Path(path).read_text().splitlines()]


def test_the_commands(tmp_path, capsys):
    own, folder, photos = specimen("lfm2_vl"), tmp_path / "model", tmp_path / "photos"
    for part in (own.model, own.processor):
        part.save_pretrained(folder)
    photos.mkdir()
    for number in range(2):
        tiny.picture(number).save(photos / f"{number}.png")
    vlm = mm.load(folder)
    expected = [vlm.ask(photo, max_new_tokens=4).text for photo in sorted(photos.iterdir())]

    ask.command([str(photos / "0.png")], model=str(folder), max_new_tokens=4, as_json=True)
    assert json.loads(capsys.readouterr().out)["text"] == expected[0]
    mm.run(photos, tmp_path / "out.jsonl", model=str(folder), max_new_tokens=4, progress=False)
    assert texts(tmp_path / "out.jsonl") == expected

    rows = [{"image": str(photo), "text": "Is there a cat?", "label": "yes"} for photo in sorted(photos.iterdir())]
    compared = mm.compare("pope", rows, ["vcd"], tmp_path / "sets", model=vlm, max_new_tokens=4, progress=False)
    (answers,) = [Path(own["answers"]) for own in compared["sets"] if own["name"] == "vcd"]
    alone = mm.run(rows, tmp_path / "vcd.jsonl", model=vlm, methods="vcd", max_new_tokens=4, progress=False)
    assert texts(answers) == texts(alone.output)

    report = mm.check(vlm, max_new_tokens=3, max_side=64, all_methods=True, speed=False)
    assert report.ok, str(report)
    results = {finding.name: finding.result for finding in report.findings}
    assert {results[name] for name in ("vcd", "ritual", "icd", "m3id", "deco", "dola", "ngram")} == {"ok"}
    assert results["fastv"] == "refused"


@pytest.mark.parametrize("kind", [*KINDS, "fuyu"])
def test_a_side_question_has_the_tokens_of_a_fresh_one(kind):
    """PaliGemma's processor and Fuyu's add tokens that no chat template shows."""
    vlm, asked = wrapped(kind), []

    class Asks(mm.Method):
        def prepare(self, row):
            asked.append(mm.side_request(row, "Any cup?").prompt.ids)
            return row.prompt

    vlm.ask(IMAGES, TEXT, methods=Asks(), max_new_tokens=1)
    assert asked == [vlm.prompt(IMAGES, "Any cup?").ids]
