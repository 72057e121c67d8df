"""With video too: stock's tokens, drafts that change nothing, and requests that stand alone."""

from functools import cache

import pytest
import torch
import transformers as tf

import mmdecode as mm
from mmdecode.checking.answering import every_method, video_methods
from mmdecode.core.method import Drafter
from mmdecode.errors import UnsupportedError
from tests.support import tiny
from tests.support.drafters import Oracle
from tests.support.videos import FAMILIES, RELATIVES, scenes, steps, stock_inputs
from tests.zoo import kit, sweep  # noqa: F401  (the sweep registers every recipe)

LENGTH = {"max_new_tokens": 5, "min_new_tokens": 5}
LOGITS = {**LENGTH, "return_dict_in_generate": True, "output_logits": True}
PHOTO = tiny.picture(9)
LONG = scenes(*range(9), fps=0.7)  # an odd count, and more steps in time than the grid has rows
OTHER = scenes(*range(20, 29), fps=3)


def assert_same(ours, stock):
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(torch.stack(ours.logits), torch.stack(stock.logits), atol=2e-4, rtol=0)


def new_tokens(model, inputs):
    return model.generate(**inputs, **LENGTH)[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("family", [*FAMILIES, *RELATIVES])
def test_prepared_videos_equal_stock(family):
    model, processor = tiny.shared(family)
    batch = stock_inputs(processor, [([LONG], "What happens?"), ([OTHER, LONG], "And here, in these two?")])
    stock = model.generate(**batch, **LOGITS)
    assert not torch.allclose(*stock.logits[0], atol=0.01)
    assert_same(mm.generate(model, **batch, **LOGITS), stock)
    assert_same(mm.generate(model, **batch, **LOGITS, runtime="generic"), stock)
    assert_same(model.generate(**batch, **LOGITS, custom_generate=mm.decoder()), stock)


@pytest.mark.parametrize("family", FAMILIES)
def test_beams_equal_stock(family):
    model, processor = tiny.shared(family)
    batch = {**stock_inputs(processor, [([LONG], "What happens?")]), **LENGTH, "num_beams": 2}
    assert torch.equal(mm.generate(model, **batch), model.generate(**batch))


@pytest.mark.parametrize("family", [*FAMILIES, *RELATIVES])
def test_ask_equals_stock(family):
    vlm = tiny.vlm(family)
    is_mixable = not family.startswith(("smolvlm", "glm"))  # stock takes no image beside their videos
    for media in [[LONG], *([[PHOTO, LONG], [LONG, PHOTO]] if is_mixable else [])]:
        inputs = stock_inputs(vlm.processor, [(media, "What?")])
        assert list(vlm.prompt(media, "What?").ids) == inputs["input_ids"][0].tolist()
        assert vlm.ask(media, "What?", **LENGTH).tokens == new_tokens(vlm.model, inputs)


def test_smolvlm_takes_an_image_and_a_video_together():
    vlm = tiny.vlm("smolvlm")
    inputs = stock_inputs(vlm.processor, [([LONG, PHOTO], "What?")])
    tiles = tiny.inputs(vlm.processor, [([PHOTO], "")])["pixel_values"]
    mended = {"input_ids": inputs["input_ids"], "pixel_values": torch.cat([inputs["pixel_values"], tiles], 1)}
    assert vlm.ask([LONG, PHOTO], "What?", **LENGTH).tokens == new_tokens(vlm.model, mended)


@pytest.mark.parametrize("family", [*FAMILIES, "glm4v"])
def test_videos_of_unequal_length_are_each_what_they_are_alone(family):
    """Three of the processors cannot take them together."""
    vlm, videos = tiny.vlm(family), [scenes(1, 2), steps(family, 3, 4, 5), scenes(6)]
    together = vlm.prompt(videos, "?")
    alone = [vlm.prompt(video, "?") for video in videos]
    assert [own.key for own in together.images] == [own.key for prompt in alone for own in prompt.images]
    frame = len(vlm.prompt(None, "?").ids) if family != "smolvlm" else None
    assert frame is None or len(together.ids) - frame == sum(len(prompt.ids) - frame for prompt in alone)
    assert vlm.ask(videos, "?", **LENGTH).stats.counts["frames"] == len(together.images)


def test_the_times_are_the_true_ones():
    video = mm.Video(scenes(*range(6)).frames, [0, 1, 2.5, 3.5, 70, 75], duration=80)
    smol, qwen3, qwen25 = map(tiny.vlm, ("smolvlm", "qwen3_vl", "qwen2_5_vl"))
    text = smol.adapter.text(smol.prompt(video, "?").ids)
    assert "six frames from a 0:01:20" in text and text.count("Frame from") == 6
    assert all(f"Frame from {time}:" in text for time in ("00:00", "00:01", "00:02", "00:03", "01:10", "01:15"))
    assert all(f"{time} seconds" in qwen3.adapter.text(qwen3.prompt(video, "?").ids) for time in (0.5, 3.0, 72.5))

    layout = qwen25.adapter.prefix(qwen25.prompt(video, "?")).layout
    times = layout.positions[layout.visual, 0].unique()
    rate = qwen25.model.config.vision_config.tokens_per_second
    assert (times - times[0]).tolist() == [0, int(2.5 * rate), 70 * rate]
    assert layout.positions[layout.visual[-1] + 1].tolist() == [times[-1] + 1] * 3


SHORT = {"opera": mm.OPERA(beams=2, candidates=2), "savcd": mm.SAVCD(distortion="invert")}
METHODS = {**every_method(), **SHORT, **video_methods(), "fastvid": mm.FastVID(0.75, segments=2)}
REFUSED = ("code", "tiledrop")
# Every family takes those that touch frames, pixels or places. One of each kind of position takes all.
CLOSE_TO_FRAMES = (*video_methods(), "vcd", "ritual", "savcd", "m3id", "damro", "visionzip", "mustdrop", "patchmerge")
CELLS = [
    (family, name)
    for family in FAMILIES
    for name in METHODS
    if name not in REFUSED and (name in CLOSE_TO_FRAMES or family in ("smolvlm", "qwen2_5_vl"))
]


@pytest.mark.parametrize(("family", "name"), CELLS)
def test_every_method_stands_alone_and_takes_a_drafter(family, name):
    vlm, method = tiny.vlm(family), METHODS[name]
    questions = [(steps(family, 1, 1, 2, 3, 3), "What happens?"), ([PHOTO, steps(family, 4, 5)], "And now?")]
    options = {"max_new_tokens": 4, "temperature": 0.0 if name in ("opera", "mvp") else 0.9}

    def tokens(methods, asked=questions, seeds=(0, 1)):
        return [answer.tokens for answer in vlm.ask_many(asked, methods=methods, seed=list(seeds), **options)]

    together = tokens([method])
    assert tokens([method], questions[1:], [1]) == together[1:]
    if isinstance(method, Drafter):
        assert tokens([]) == together
    elif name not in ("opera", "clipguided", "cntp"):  # these have a search of their own
        assert tokens([method, Oracle(dict(enumerate(together)))]) == together


@pytest.mark.parametrize("family", FAMILIES)
def test_drafters_that_see_the_video_change_nothing(family, tmp_path):
    vlm = tiny.vlm(family)
    plain = vlm.ask(LONG, **LENGTH)
    for drafter in (mm.DraftModel(vlm, 4), mm.MSD(tiny.drafter(family, tmp_path), 4)):
        assert vlm.ask(LONG, methods=drafter, **LENGTH).tokens == plain.tokens


@pytest.mark.parametrize("name", REFUSED)
def test_a_method_for_images_refuses_by_name(name):
    with pytest.raises(UnsupportedError, match=f"{METHODS[name].name} is for images"):
        tiny.vlm("smolvlm").ask(LONG, methods=METHODS[name])


@pytest.mark.parametrize("family", FAMILIES)
def test_fast_runs_on_frames(family):
    model, processor = tiny.shared(family)
    inputs = {**stock_inputs(processor, [([LONG], "What?")]), **LOGITS}
    exact = mm.generate(model, **inputs).logits[0]
    near = mm.generate(mm.wrap(model, processor, encoder_precision="int8"), **inputs).logits[0]
    assert 0 < (near - exact).abs().max() < 0.2 * exact.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_gpu(family):
    model, processor = tiny.build(family)
    video, on_cpu = steps(family, 1, 1, 2, 3, 3), tiny.vlm(family)
    vlm = mm.wrap(model.cuda(), processor)
    for methods in (None, "framedrop+evs:keep=0.6", "tcd+fastvid:keep=0.75,segments=2", "framepool"):
        assert vlm.ask(video, methods=methods, **LENGTH).tokens == on_cpu.ask(video, methods=methods, **LENGTH).tokens


@cache
def adapterless(kind):
    specimen = kit.RECIPES[kind](kind)
    processor = specimen.processor
    name = type(processor.video_processor).__name__
    processor.video_processor = getattr(tf, name)(**(kit.SQUARE if kind == "perception_lm" else kit.CROP))
    processor.chat_template = tiny.template(processor.image_token, processor.video_token)
    return mm.wrap(specimen.model, processor)


def test_a_processor_that_takes_frames_as_images_is_refused():
    specimen = kit.RECIPES["instructblipvideo"]("instructblipvideo")
    with pytest.raises(UnsupportedError, match="takes no video"):
        mm.wrap(specimen.model, specimen.processor).ask(LONG)


@pytest.mark.parametrize("kind", ["llava_next_video", "video_llava", "perception_lm"])
def test_models_without_an_adapter(kind):
    vlm, video = adapterless(kind), scenes(*range(8))
    batch = stock_inputs(vlm.processor, [([video], "What happens?"), ([scenes(*range(8, 16))], "And?")])
    stock = vlm.model.generate(**batch, **LOGITS)
    assert_same(mm.generate(vlm, **batch, **LOGITS), stock)
    assert_same(vlm.model.generate(**batch, **LOGITS, custom_generate=mm.decoder()), stock)

    plain = vlm.ask(video, "What happens?", **LENGTH, top_logprobs=0)
    assert plain.tokens == stock.sequences[0, -5:].tolist()
    assert vlm.ask(video, "What happens?", methods="ngram", **LENGTH).tokens == plain.tokens
    for guide in ("vcd", "ritual", "m3id:rate=1"):
        assert (
            vlm.ask(video, "What happens?", methods=guide, seed=0, **LENGTH, top_logprobs=0).logprobs != plain.logprobs
        )
    for method in video_methods().values():
        with pytest.raises(UnsupportedError, match=method.name):
            vlm.ask(video, methods=method)
