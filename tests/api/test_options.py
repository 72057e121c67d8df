"""An option is honoured or refused, and never dropped."""

import copy
import inspect
import json

import pytest
import torch
import transformers as tf

import mmdecode as mm
from mmdecode.adapters.generators import checkpoints
from mmdecode.adapters.llava import Llava
from mmdecode.api.messages import MAX_PROMPT_CHARACTERS
from mmdecode.cli.commands import ask, draw
from mmdecode.errors import UnsupportedError
from tests.support import generators, slow, tiny

DECODED = sorted(set(tiny.BUILDERS) - {"instructblip"})  # its own `generate` hides the prompt from a custom loop
PHOTO = tiny.picture(0)
SHORT = {"max_new_tokens": 4}


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for number in range(2):
        tiny.picture(number).save(folder / f"{number}.png")
    return folder


def run(photos, model, **options):
    output = photos.with_name("out.jsonl")
    mm.run(photos, output, model=model, progress=False, **{**SHORT, **options})
    return [json.loads(line) for line in output.read_text().splitlines()]


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", DECODED)
def test_ordinary_calls_of_the_decoder_are_not_refused(family):
    model, processor = tiny.shared(family)
    for questions, options in [(tiny.QUESTIONS, {}), (tiny.QUESTIONS[:1], {"num_beams": 2}), (tiny.QUESTIONS[3:], {})]:
        batch = tiny.inputs(processor, questions)
        ours = model.generate(**batch, custom_generate=mm.decoder(), max_new_tokens=2, **options)
        assert torch.equal(ours, model.generate(**batch, max_new_tokens=2, **options))


def test_a_pipeline_is_not_refused(family):
    model, processor = tiny.build(family)
    pipeline = tf.pipeline("image-text-to-text", model=model, processor=processor, device="cpu")
    chat = [{"role": "user", "content": [{"type": "image", "image": PHOTO}, {"type": "text", "text": "What?"}]}]
    options = {"return_full_text": False, "text": chat}
    ours = pipeline(**options, generate_kwargs={"custom_generate": mm.decoder(), **SHORT})
    assert ours[0]["generated_text"] == pipeline(**options, generate_kwargs={**SHORT})[0]["generated_text"]


@pytest.mark.parametrize("family", DECODED)
def test_every_other_argument_of_the_model_is_refused(family):
    model, processor = tiny.shared(family)
    batch = tiny.inputs(processor)
    encoders = [getattr(model.base_model, f"get_{kind}_features", None) for kind in ("image", "video")]
    names = {name for own in (model.forward, *filter(None, encoders)) for name in inspect.signature(own).parameters}
    harmless = {"kwargs", "labels", "use_cache", "logits_to_keep", *tiny.vlm(family).adapter.inputs, *batch}
    values = {
        "position_ids": 2 * torch.arange(batch["input_ids"].shape[1])[None],
        "cache": tf.DynamicCache(),
        "inputs_embeds": torch.zeros(*batch["input_ids"].shape, 64),
        "mm_encoder_outputs": {"image": tf.modeling_outputs.BaseModelOutputWithPooling(pooler_output=torch.ones(1))},
        "vision_feature_layer": 0,
        "vision_feature_select_strategy": "other",
        "vision_aspect_ratio": "anyres_max_1",
    }
    if family == "gemma3":
        names.remove("inputs_embeds")  # transformers refuses it first
    for name in sorted(names - harmless):
        given = {**batch, name: values.get(name, torch.ones(1, 3, dtype=torch.long)), "max_new_tokens": 1}
        with pytest.raises(mm.MMDecodeError, match=name):
            mm.generate(model, **given)
        if name in ("image_sizes", "video_grid_thw"):  # they describe a Pixtral image or a video, and there is none
            ours = model.generate(**given, custom_generate=mm.decoder())
            assert torch.equal(ours, model.generate(**batch, max_new_tokens=1))
        else:
            with pytest.raises(UnsupportedError, match=name):
                model.generate(**given, custom_generate=mm.decoder())


def test_labels_change_nothing_as_in_stock(family):
    model, processor = tiny.shared(family)
    batch = tiny.inputs(processor)
    given = {**batch, "labels": batch["input_ids"], **SHORT}
    stock = model.generate(**given)
    assert torch.equal(mm.generate(model, **given), stock)
    assert torch.equal(model.generate(**given, custom_generate=mm.decoder()), stock)


class Streamer:
    ends = 0

    def put(self, tokens):
        pass

    def end(self):
        self.ends += 1


class Interrupted(mm.Guide):
    def guide(self, scores, evidence):
        raise KeyboardInterrupt


ERRORS = [
    {"methods": "vdc"},
    {"methods": 5},
    {"methods": Interrupted()},
    {"methods": "opera"},
    {"max_new_tokenz": 3},
    {"runtime": "fast"},
    {"seed": "one"},
    {"stop_strings": [5]},
]


@pytest.mark.parametrize("options", ERRORS, ids=lambda options: next(iter(options)))
def test_a_streamer_is_ended_once_after_any_error(options):
    model, processor = tiny.shared("llava")
    batch, streamers = tiny.inputs(processor), [Streamer(), Streamer()]
    errors = (mm.MMDecodeError, KeyboardInterrupt, TypeError, AttributeError)
    with pytest.raises(errors):
        mm.generate(model, **batch, processor=processor, streamer=streamers[0], **options)
    with pytest.raises(errors):
        model.generate(**batch, custom_generate=mm.decoder(processor=processor, streamer=streamers[1], **options))
    assert [streamer.ends for streamer in streamers] == [1, 1]


@pytest.mark.parametrize("name", ["explain", "show_kept"])
def test_a_run_refuses_what_its_output_cannot_hold(photos, name):
    with pytest.raises(mm.MMDecodeError, match=name):
        run(photos, tiny.vlm("llava"), **{name: True})
    assert len(run(photos, tiny.vlm("llava"))) == 2  # nothing was left behind that stops a second try


def test_configured_beams_work_with_default_flags(photos, tmp_path, capsys):
    model, processor = tiny.build("llava")
    batch = tiny.inputs(processor, [([PHOTO], "What is this?")])
    options = {"max_new_tokens": 12}
    model.lm_head.weight.data.mul_(0.3)  # so unsure that beams find another answer
    greedy = model.generate(**batch, **options)
    model.generation_config.num_beams = 4
    (expected,) = slow.new_tokens(model.generate(**batch, **options), batch)
    assert [expected] != slow.new_tokens(greedy, batch)

    folder = saved(tmp_path / "model", model, processor)
    ask.command([str(photos / "0.png")], "What is this?", model=folder, as_json=True, **options)
    assert json.loads(capsys.readouterr().out)["tokens"] == expected
    first, _ = run(photos, folder, prompt="What is this?", **options)
    assert first["answer"] == processor.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("dtype", "flag", "drafts"), [("float32", None, True), ("bfloat16", None, False), ("bfloat16", True, True)]
)
def test_the_commands_draft_by_default_only_in_float32(tiny_folder, tmp_path, monkeypatch, capsys, dtype, flag, drafts):
    used, drafting = [], mm.NGram.drafting
    monkeypatch.setattr(mm.NGram, "drafting", lambda *arguments: used.append(1) or drafting(*arguments))
    ask.command(None, "Hi", model=tiny_folder, dtype=dtype, draft=flag, max_new_tokens=2)
    assert bool(used) == drafts

    capsys.readouterr()
    folder = saved(tmp_path / "model", *generators.janus())
    draw.command("cat", tmp_path / "cat.png", model=folder, dtype=dtype, draft=flag, as_json=True)
    assert bool(json.loads(capsys.readouterr().out)["methods"]) == drafts


class Spelling(tf.LogitsProcessor):
    """Forces one token after another, and counts its calls to know which."""

    def __init__(self):
        self.calls = 0

    def __call__(self, ids, scores):
        self.calls += 1
        return scores.index_fill(1, torch.tensor([9 + self.calls]), 1e4)


class Owner:
    def __init__(self):
        self.processor = Spelling()

    def process(self, ids, scores):
        return self.processor(ids, scores)


def in_a_closure():
    inner = Spelling()
    return lambda ids, scores: inner(ids, scores)


def as_a_default():
    inner = Spelling()
    return lambda ids, scores, inner=inner: inner(ids, scores)


MAKERS = {"object": Spelling, "method": lambda: Owner().process, "closure": in_a_closure, "default": as_a_default}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_each_request_has_its_own_logits_processor(photos, make):
    vlm, expected = tiny.vlm("llava"), [10, 11, 12, 13]
    answers = vlm.ask_many(PHOTO, ["A?", "Be?", "C?"], logits_processor=[make()], batch_size=2, **SHORT)
    assert [answer.tokens for answer in answers] == [expected] * 3
    chat = vlm.chat(logits_processor=[make()], **SHORT)
    assert [chat.ask(None, text).tokens for text in "AB"] == [expected] * 2
    records = run(photos, vlm, logits_processor=[make()])
    assert [record["answer"] for record in records] == [vlm.adapter.text(expected)] * 2


def test_a_processor_that_cannot_be_copied_is_refused_for_several_requests():
    processor, vlm = Spelling(), tiny.vlm("llava")
    processor.native = (token for token in ())
    with pytest.raises(UnsupportedError, match="own copy"):
        vlm.ask_many(PHOTO, ["A?", "B?"], logits_processor=[processor])
    assert vlm.ask(PHOTO, logits_processor=[processor], **SHORT).tokens == [10, 11, 12, 13]


@pytest.mark.parametrize("name", ["num_beams", "num_return_sequences"])
def test_ceilings(name):
    model, processor = tiny.shared("llava")
    options = {**tiny.inputs(processor), "do_sample": True, "max_new_tokens": 1}
    with pytest.raises(mm.MMDecodeError, match="at most"):
        mm.generate(model, **options, **{name: 1_000_000})
    with pytest.raises(mm.MMDecodeError, match="at most"):
        mm.generate(model, **options, generation_config=tf.GenerationConfig(do_sample=True, **{name: 20_000}))


def test_a_sliver_is_not_blown_up():
    fitted, _ = tiny.vlm("llava").adapter.fit(tiny.picture(0, (200_000, 1)), None)
    assert fitted.width * fitted.height <= 2_000_000


@pytest.mark.parametrize("name", ["prompt", "negative_prompt"])
def test_a_pictures_prompt_has_the_same_limit_as_a_question(name):
    with pytest.raises(mm.MMDecodeError, match="characters, and the limit"):
        mm.wrap(*generators.janus()).draw(**{"prompt": "cat", name: "a" * (MAX_PROMPT_CHARACTERS + 1)})


class OwnAdapter(Llava):
    pass


USES = {
    "ask": lambda own, photos: mm.wrap(own).ask(PHOTO, **SHORT),
    "chat": lambda own, photos: mm.wrap(own).chat(**SHORT).ask(PHOTO),
    "run": lambda own, photos: run(photos, mm.wrap(own)),
    "check": lambda own, photos: mm.check(mm.wrap(own), PHOTO, speed=False, **SHORT),
    "draft": lambda own, photos: tiny.vlm("llava").ask(PHOTO, methods=mm.DraftModel(mm.wrap(own), 4), **SHORT),
    "train": lambda own, photos: mm.train_drafter(
        photos, photos.with_name("drafter"), model=mm.wrap(own), prompts=["What?"], epochs=1, **SHORT
    ),
}


@pytest.mark.parametrize("use", USES)
def test_a_wrapped_adapter_is_the_one_that_runs(photos, monkeypatch, use):
    own, encode, encoders = OwnAdapter(*copy.deepcopy(tiny.shared("llava"))), Llava.encode, set()

    def noting(adapter, visual):
        if adapter.model is own.model:
            encoders.add(type(adapter))
        return encode(adapter, visual)

    monkeypatch.setattr(Llava, "encode", noting)
    USES[use](own, photos)
    assert encoders == {OwnAdapter}


@pytest.fixture
def mar_folder(tmp_path):
    checkpoints.save(generators.mar().model, tmp_path, heads=2, pixels=True)
    return tmp_path


def test_a_mars_draft_is_fetched_as_the_model_was(mar_folder, monkeypatch):
    asked = []

    def download(repository, file, **options):
        asked.append(options)
        raise OSError("It is not in the cache.")

    monkeypatch.setattr(checkpoints, "hf_hub_download", download)
    painter = mm.load(mar_folder, device="cpu", cache_dir="mine", local_files_only=True)
    with pytest.raises(mm.MMDecodeError, match="not in the cache"):
        painter.draw(1, methods=mm.CSpD("jadechoghari/mar"))
    assert asked == [{"cache_dir": "mine", "local_files_only": True}]


def test_a_mar_has_only_the_grid_of_its_weights(mar_folder):
    assert mm.load(mar_folder, device="cpu", grid=4).generator.grid == (4, 4)
    with pytest.raises(mm.MMDecodeError, match="4 tokens a side"):
        mm.load(mar_folder, device="cpu", grid=8)


def test_an_option_of_another_call_is_not_taken_for_a_misspelling():
    vlm = tiny.vlm("llava")
    with pytest.raises(mm.MMDecodeError, match="draft does not apply to this call"):
        vlm.request(PHOTO, draft=True)
    with pytest.raises(mm.MMDecodeError, match="seed does not apply to this call"):
        vlm.audit(PHOTO, "A cat.", seed=1)
    with pytest.raises(mm.MMDecodeError, match=r"max_side is an option of vlm\.ask"):
        mm.generate(vlm, **tiny.inputs(vlm.processor), max_side=64)
