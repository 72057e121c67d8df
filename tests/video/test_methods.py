"""Each method for video against a worked example, or against a slow, obvious version."""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import mmdecode as mm
from mmdecode.dropping import evs, fastvid
from mmdecode.dropping.survey import Survey
from mmdecode.errors import UnsupportedError
from tests.support import tiny
from tests.support.videos import FAMILIES, scenes, steps, stock_inputs

FIRST = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
SHORT = {"max_new_tokens": 3}


@dataclass(frozen=True, eq=False)
class Spy(mm.Guide):
    """Notes the prompts that were decoded, and the main one as the decoder took it."""

    seen: dict = field(default_factory=dict)

    def start(self, row):
        self.seen.update(prompt=row.prompt, layout=row.layouts[0], branches=[own.prompt for own in row.prefills[1:]])

    def guide(self, scores, evidence):
        self.seen.setdefault("logits", evidence.logits[0])
        return scores


def watch(family, video, *methods):
    vlm, spy = tiny.vlm(family), Spy()
    answer = vlm.ask(video, "What?", methods=[*methods, spy], max_new_tokens=1)
    return SimpleNamespace(**spy.seen, answer=answer)


def embedded(family, video, method):
    """The decoder's input without the method, and with it."""
    vlm, taken = tiny.vlm(family), []

    class Watched(type(method)):
        def drop(self, segment):
            yield from super().drop(segment)
            taken.append(replace(segment.prefix, embeds=segment.prefix.embeds.clone()))

    vlm.ask(video, "What?", methods=Watched(**vars(method)), max_new_tokens=1)
    with torch.no_grad():
        return vlm.adapter.prefix(vlm.prompt(video, "What?")), taken[0]


def by_frame(prefix, values=None):
    values = prefix.embeds if values is None else values
    return torch.stack(
        [values[prefix.layout.image == image] for image in prefix.layout.image[prefix.layout.visual].unique()]
    )


def kept_frames(seen):
    return [visual.frame.number for visual in seen.prompt.images]


def first_logits(model, inputs):
    return model.generate(**inputs, **FIRST).logits[0][0]


# FrameDrop


def with_cell(values):
    """Grey frames in which one of the 64 cells changes."""
    frames = np.full((len(values), 64, 64, 3), 0.5)
    frames[:, 16:24, 32:40] = np.reshape(values, (-1, 1, 1, 1))
    return frames


def sharp(family):
    """A model whose frames keep 64 pixels a side, so that a cell stays one cell."""
    model, processor = tiny.build(family)
    processor.video_processor.size = {"shortest_edge": 256, "longest_edge": 2**20}
    return mm.wrap(model, processor)


def test_framedrop_compares_with_the_last_frame_that_it_kept():
    """Comparing neighbours would lose frame 2. The mean over the whole picture would keep none."""
    pairs = mm.Video(with_cell(np.repeat([0.50, 0.53, 0.57, 0.58, 0.80], 2)), fps=2)
    spy = Spy()
    answer = sharp("qwen3_vl").ask(pairs, methods=["framedrop", spy], **SHORT)
    assert [visual.frame.number for visual in spy.seen["prompt"].images] == [0, 2, 4]
    assert answer.stats.counts == {"frames_dropped": 2, "frames": 3}


@pytest.mark.parametrize("family", FAMILIES)
def test_framedrop_measures_colours_and_ignores_noise(family):
    levels = np.repeat([0.50, 0.53, 0.57, 0.58, 0.80], len(steps(family, 0).frames))
    noise = np.random.default_rng(0).normal(0, 0.004, (len(levels), 24, 32, 3))
    video = mm.Video(levels[:, None, None, None] + noise, fps=1)
    assert kept_frames(watch(family, video, mm.FrameDrop())) == [0, 2, 4]
    assert kept_frames(watch(family, video, mm.FrameDrop(threshold=0.1))) == [0, 4]


def test_framedrop_sees_a_change_in_either_frame_of_a_pair():
    assert kept_frames(watch("qwen2_vl", scenes(1, 1, 1, 2, 2, 2, 3, 2), mm.FrameDrop())) == [0, 1, 3]


def test_framedrop_meets_a_budget_and_has_an_even_control():
    video = mm.Video([np.full((24, 32, 3), level) for level in (0.1, 0.12, 0.5, 0.52, 0.55, 0.56, 0.9, 0.91)], fps=1)
    assert kept_frames(watch("smolvlm", video, mm.FrameDrop(keep=3 / 8))) == [0, 2, 6]
    assert kept_frames(watch("smolvlm", video, mm.FrameDrop(keep=1 / 2))) == [0, 2, 4, 6]
    assert kept_frames(watch("smolvlm", video, mm.FrameDrop(keep=0.01))) == [0]
    assert kept_frames(watch("smolvlm", video, mm.FrameDrop(even=True))) == [0, 4, 7]


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "llava_onevision", "internvl", "glm46v"])
def test_dropping_frames_equals_stock_on_those_that_stay(family):
    vlm, video = tiny.vlm(family), steps(family, 1, 1, 2, 2, 2, 3, 3, size=(16, 16))
    size = len(video.frames) // 7
    left = video.select([size * step + at for step in (0, 2, 5) for at in range(size)])
    expected = stock_inputs(vlm.processor, [([left], "What?")])
    seen = watch(family, video, mm.FrameDrop())
    assert list(seen.prompt.ids) == expected["input_ids"][0].tolist()
    torch.testing.assert_close(seen.logits, first_logits(vlm.model, expected), atol=1e-4, rtol=0)
    prepared = mm.generate(vlm, **stock_inputs(vlm.processor, [([video], "What?")]), methods="framedrop", **FIRST)
    torch.testing.assert_close(prepared.logits[0][0], seen.logits)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_pairs_that_stay_keep_their_coordinates(family):
    video = steps(family, 1, 1, 2, 2, 2, 3)
    whole, dropped = watch(family, video).layout, watch(family, video, mm.FrameDrop()).layout
    stays = torch.isin(whole.image, torch.tensor([-1, 0, 2, 5]))
    assert torch.equal(dropped.positions, whole.positions[stays])


@pytest.mark.parametrize("family", ["smolvlm", "internvl"])
def test_prepared_images_are_not_taken_for_frames(family):
    vlm, photo = tiny.vlm(family), tiny.picture(1, (32, 32))
    inputs = tiny.inputs(vlm.processor, [([photo, photo], "Same?")])
    with pytest.warns(mm.InputWarning, match="FrameDrop is for video"):
        assert torch.equal(
            mm.generate(vlm, **inputs, methods="framedrop", **SHORT), vlm.model.generate(**inputs, **SHORT)
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_holding_equals_stock_on_a_video_that_freezes(family, encoded):
    vlm, count = tiny.vlm(family), len(steps(family, 0).frames)

    def video(*levels):
        return mm.Video([np.full((24, 32, 3), level) for level in np.repeat(levels, count)], fps=1)

    seen = watch(family, video(0.2, 0.23, 0.25, 0.8, 0.76), mm.FrameDrop(hold=True))
    assert len(encoded) == 2 and seen.answer.stats.counts == {"frames_dropped": 3, "frames": 5}
    frozen = stock_inputs(vlm.processor, [([video(0.2, 0.2, 0.2, 0.8, 0.8)], "What?")])
    torch.testing.assert_close(seen.logits, first_logits(vlm.model, frozen), atol=1e-4, rtol=0)


def test_holding_a_pair_does_not_repeat_its_move():
    held = watch("qwen2_vl", scenes(1, 2, 2, 2), mm.FrameDrop(hold=True)).prompt
    assert [own.key for own in held.images] == [own.key for own in watch("qwen2_vl", scenes(1, 2, 2, 2)).prompt.images]


def test_each_video_of_a_prompt_is_taken_alone():
    media = [scenes(1, 1, 2), tiny.picture(2, (32, 24)), scenes(2, 2, 2)]
    vlm = tiny.vlm("smolvlm")
    expected = vlm.prompt([media[0].select([0, 2]), media[1], media[2].select([0])], "What?")
    assert watch("smolvlm", media, mm.FrameDrop()).prompt.ids == expected.ids


def test_only_what_framedrop_leaves_must_fit_the_context():
    vlm, video = tiny.vlm("smolvlm"), scenes(*[1] * 200, *[2] * 100)
    assert vlm.ask(video, methods="framedrop", **SHORT).stats.counts["frames"] == 2
    with pytest.raises(mm.MMDecodeError, match="300 frames, and the limit here is"):
        vlm.ask(video)
    with pytest.raises(mm.MMDecodeError, match="context holds"):
        vlm.ask(video, methods="framedrop:keep=1")


@pytest.fixture
def encoded(monkeypatch):
    """The pixels of each pass through any encoder."""
    passes, encoding = [], mm.VisionAdapter.encoding

    def counting(adapter, visual, *watched):
        passes.append(visual.pixels)
        return encoding(adapter, visual, *watched)

    monkeypatch.setattr(mm.VisionAdapter, "encoding", counting)
    return passes


@pytest.mark.parametrize("family", FAMILIES)
def test_what_is_dropped_is_never_encoded_and_the_rest_only_once(family, encoded):
    vlm, video = tiny.vlm(family), steps(family, 1, 1, 2, 2, 3, 4, 5, 6)
    for methods, passes in [("framedrop+tcd", 6), ("framestride+tcd+icd", 4), ("framepool:frames=2,stride=2", 4)]:
        encoded.clear()
        vlm.ask(video, methods=methods, **SHORT)
        assert len(encoded) == passes
    encoded.clear()
    vlm.ask_many(video, ["What?", "Who?", "Where?"], batch_size=2, **SHORT)
    assert len(encoded) == 6


# STORM


@pytest.mark.parametrize("family", [*FAMILIES, "glm4v"])
def test_pooling_and_sampling_in_time(family):
    """Of eight frames 1 to 8: pooling gives 2.5 and 6.5, sampling 1, 3, 5 and 7, and both 2.5."""
    video = steps(family, *range(8), size=(16, 16))
    assert kept_frames(watch(family, video, mm.FrameStride())) == [0, 2, 4, 6]
    cases = [
        (mm.FramePool(), [(0, 4), (4, 8)]),
        (mm.FramePool(stride=2), [(0, 4)]),
        (mm.FramePool(5), [(0, 5), (5, 8)]),
    ]
    for method, groups in cases:
        whole, pooled = embedded(family, video, method)
        for values in ("embeds", *(["additions"] if whole.additions is not None else [])):
            frames = by_frame(whole, getattr(whole, values))
            expected = torch.stack([frames[start:stop].mean(0) for start, stop in groups])
            torch.testing.assert_close(by_frame(pooled, getattr(pooled, values)), expected)
    # A group has the time and the markers of its first frame.
    _, pooled = embedded(family, video, mm.FramePool())
    strided = watch(family, video, mm.FrameStride(4)).layout
    assert torch.equal(pooled.layout.ids, strided.ids) and torch.equal(pooled.layout.positions, strided.positions)


# EVS


def turned(change):
    """A unit vector whose cosine with (1, 0) is 1 - change, as an angle."""
    return math.acos(1 - change)


def test_evs_on_a_worked_example():
    angles = torch.tensor([[0, 0], [turned(0.02), turned(0.40)], [turned(0.30), turned(0.01)]]).cumsum(0)
    frames = torch.stack([angles.cos(), angles.sin()], 2)
    assert sorted(evs.most_changed(frames, 0.75).tolist()) == [0, 1, 3, 4]
    assert sorted(evs.most_changed(frames, 0.25).tolist()) == [0, 1]
    assert sorted(evs.most_changed(torch.ones(3, 2, 4), 0.5).tolist()) == [0, 1, 2]  # ties go to the earlier


@pytest.mark.parametrize("family", FAMILIES)
def test_evs_against_a_slow_version(family):
    whole, kept = embedded(family, [tiny.picture(7), steps(family, *range(5))], mm.EVS(0.5))
    layout = whole.layout
    tokens = [(layout.image == image).nonzero()[:, 0].tolist() for image in range(1, 6)]
    changes = {
        now: 1 - float(torch.cosine_similarity(whole.embeds[now], whole.embeds[before], 0))
        for earlier, later in pairwise(tokens)
        for before, now in zip(earlier, later, strict=True)
    }
    gone = sorted(changes, key=changes.get, reverse=True)[int(2.5 * len(tokens[0])) - len(tokens[0]) :]
    expected = [at for at in range(len(layout)) if at not in gone]
    assert gone and kept.layout.origin.tolist() == expected
    assert torch.equal(kept.embeds, whole.embeds[expected])
    positions = layout.positions[expected] if family.startswith("qwen") else torch.arange(len(expected))[:, None]
    assert torch.equal(kept.layout.positions, positions)


# FastVID


def test_fastvid_on_a_worked_example():
    """Of 196 tokens, each of six frames keeps 12. Frames 1 and 5 also get 21 anchors."""
    embeds = torch.randn(6 * 196, 8, generator=torch.Generator().manual_seed(0)) + 5
    segment = SimpleNamespace(
        prefix=mm.EmbeddedPrompt(mm.Layout.text(torch.zeros(len(embeds), dtype=torch.long)), embeds)
    )
    tokens = torch.arange(len(embeds)).view(6, 196)
    kept = mm.FastVID(segments=1).reduce(segment, tokens, -tokens.float())
    assert (kept // 196).bincount().tolist() == [12, 33, 12, 12, 12, 33]
    assert (kept[:72] % 196).tolist() == [*range(12)] * 6

    values, groups = torch.tensor([[1.0], [2.0], [3.0]]), torch.zeros(3, dtype=torch.long)
    assert fastvid.blend(values, torch.tensor([0]), groups, 0.6).item() == pytest.approx(1.4)


def test_fastvid_cuts_at_the_largest_changes_and_under_the_similarity():
    angles = torch.tensor([0, 0.1, 0.3, 1.3, 1.35, 1.65])
    frames = torch.stack([angles.cos(), angles.sin()], 1)
    assert fastvid.scenes(frames, 1, 0.9) == [range(3), range(3, 6)]
    assert fastvid.scenes(frames, 3, 0.9) == [range(3), range(3, 5), range(5, 6)]
    assert fastvid.scenes(frames, 8, 0.9) == [range(at, at + 1) for at in range(6)]


def slow_fastvid(frames, salience, method):
    """{(frame, place): embedding}, one token at a time."""
    count, size, width = frames.shape
    budget = int(method.keep * size)
    contextual, kept = int(method.context * budget), {}
    alike = [float(torch.cosine_similarity(frames[at].mean(0), frames[at + 1].mean(0), 0)) for at in range(count - 1)]
    lowest = sorted(range(count - 1), key=alike.__getitem__)[: method.segments - 1]
    starts = [0, *(at + 1 for at in range(count - 1) if at in lowest or alike[at] < method.similarity), count]
    rest = []
    for frame in range(count):
        ranked = sorted(range(size), key=lambda place, frame=frame: -salience[frame][place])
        kept |= {(frame, place): frames[frame, place] for place in ranked[: budget - contextual]}
        rest.append([(frame, place) for place in sorted(ranked[budget - contextual :])])

    def apart(one, two):
        return float((frames[one] - frames[two]).norm()) / width**0.5

    for start, stop in pairwise(starts):
        holders = range(stop - 1, start - 1, -method.stride)
        for own in (rest[frame] for frame in holders):
            density = {one: math.exp(-np.mean(sorted(apart(one, two) ** 2 for two in own)[:4])) for one in own}
            farthest = max(apart(one, two) for one in own for two in own)
            scores = {
                one: density[one]
                * min((apart(one, two) for two in own if (density[two], one) > (density[one], two)), default=farthest)
                for one in own
            }
            anchors = sorted(own, key=scores.get, reverse=True)[: contextual * (stop - start) // len(holders)]
            members = {anchor: [] for anchor in anchors}
            for token in (token for frame in range(start, stop) for token in rest[frame]):
                nearest = max(
                    anchors, key=lambda one, token=token: torch.cosine_similarity(frames[one], frames[token], 0)
                )
                members[nearest].append(frames[token])
            for anchor in anchors:
                kept[anchor] = method.beta * frames[anchor] + (1 - method.beta) * torch.stack(members[anchor]).mean(0)
    return kept


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_fastvid_against_a_slow_version(family):
    video, method = steps(family, *range(7)), mm.FastVID(0.6, segments=2, similarity=-1, stride=2)
    whole, kept = embedded(family, video, method)
    vlm = tiny.vlm(family)
    with torch.no_grad():
        looks = [vlm.adapter.inspect(own, [vlm.adapter.feature_layer]) for own in vlm.prompt(video, "What?").images]
    expected = slow_fastvid(by_frame(whole), [Survey.of(vlm.adapter, seen).salience for seen in looks], method)
    places = by_frame(whole, whole.layout.origin)
    origins = [int(places[token]) for token in sorted(expected)]
    assert kept.layout.origin[kept.layout.visual].tolist() == origins
    torch.testing.assert_close(
        kept.embeds[kept.layout.visual], torch.stack([expected[own] for own in sorted(expected)])
    )
    assert torch.equal(kept.layout.positions, whole.layout.positions[kept.layout.origin])


# TCD


def test_tcd_on_a_worked_example():
    logits, branch = torch.tensor([[2.0, 1.8, -1.0]]), torch.tensor([[2.4, 1.0, -4.0]])
    scores = mm.TCD().guide(logits, SimpleNamespace(logits=logits, branches=[branch]))
    assert scores[0].tolist() == pytest.approx([1.8, 2.2, -math.inf])


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "llava_onevision", "internvl"])
def test_tcd_contrasts_with_stock_on_every_fourth_frame(family):
    vlm, video = tiny.vlm(family), steps(family, *range(7), size=(16, 16))
    size = len(video.frames) // 7
    fewer = video.select([size * step + at for step in (0, 4) for at in range(size)])
    inputs, branch = (stock_inputs(vlm.processor, [([own], "What?")]) for own in (video, fewer))
    expected = 1.5 * first_logits(vlm.model, inputs) - 0.5 * first_logits(vlm.model, branch)
    guided = mm.generate(vlm, **inputs, methods="tcd:beta=0", **FIRST, output_scores=True)
    torch.testing.assert_close(guided.scores[0][0], expected, atol=2e-4, rtol=0)
    assert not torch.allclose(guided.scores[0], guided.logits[0], atol=1e-2)


def test_tcd_refuses_a_single_picture_but_not_a_still_video():
    vlm = tiny.vlm("smolvlm")
    for single in (scenes(1), tiny.picture(1)):
        with pytest.raises(UnsupportedError, match="TCD needs a video"):
            vlm.ask(single, methods="tcd")
    assert watch("smolvlm", scenes(1, 1, 1), mm.FrameDrop(), mm.TCD()).branches == []


# All of them


NEUTRAL = ["framedrop:keep=1", "framedrop:threshold=0", "framestride:stride=1", "framepool:frames=1", "evs:keep=1"]
NEUTRAL += ["fastvid:keep=1", "tcd:alpha=0,beta=0"]
ACTIVE = ["framedrop", "framestride", "framepool", "evs", "fastvid:keep=0.5"]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_is_stock_at_its_neutral_setting_and_acts_otherwise(family):
    vlm = tiny.vlm(family)
    inputs = stock_inputs(vlm.processor, [([steps(family, 1, 1, 2, 3, 3)], "What?")])
    stock = first_logits(vlm.model, inputs)
    for spec in NEUTRAL + ACTIVE:
        ours = mm.generate(vlm, **inputs, methods=spec, **FIRST, output_scores=True).scores[0][0]
        assert torch.allclose(ours, stock, atol=1e-4) == (spec in NEUTRAL), spec


@pytest.mark.parametrize("spec", [*ACTIVE, "tcd"])
def test_a_model_without_video_refuses_them(spec):
    for family in ("llava", "idefics3"):
        with pytest.raises(UnsupportedError, match="is for video, and this model takes none"):
            tiny.vlm(family).ask(tiny.picture(0), methods=spec)


@pytest.mark.parametrize("spec", ["evs", "fastvid:keep=0.5", "framepool"])
@pytest.mark.parametrize("guide", ["damro:top_k=2", "m3id", "tcd", "vcd"])
def test_they_combine_with_guides_whose_branches_have_other_frames(spec, guide):
    seen = watch("llava_onevision", scenes(*range(6)), spec, guide)
    assert len(seen.layout.visual) < 6 * 4


@pytest.mark.parametrize(
    "spec",
    [
        "framedrop:threshold=2",
        "framedrop:keep=0.5,threshold=0.1",
        "framestride:stride=0",
        "framepool:frames=0",
        "evs:keep=0",
        "fastvid:segments=0",
        "fastvid:context=2",
        "tcd:stride=1",
    ],
)
def test_bad_settings_are_refused(spec):
    with pytest.raises(mm.MMDecodeError, match=spec.rpartition("=")[0].rpartition(":")[2].rpartition(",")[2]):
        tiny.vlm("smolvlm").ask(scenes(1, 2), methods=spec)


@pytest.mark.parametrize("methods", ["framestride+{mvp}", "{mvp}+framestride"])
def test_mvp_describes_and_votes_on_the_frames_that_stay(methods, monkeypatch):
    vlm, shown = tiny.vlm("smolvlm"), set()
    merge = type(vlm.adapter).merge

    def watched(adapter, prompt, *features):
        shown.add(tuple(visual.frame.number for visual in prompt.images))
        return merge(adapter, prompt, *features)

    monkeypatch.setattr(type(vlm.adapter), "merge", watched)
    methods = methods.format(mvp="mvp:length=1,path_length=0")
    vlm.ask(scenes(0, 1, 2, 3), "Is it red?", methods=methods, max_new_tokens=1)
    assert shown == {(0, 2)}


def test_a_distorted_video_keeps_its_own_times():
    vlm, spy = tiny.vlm("qwen2_5_vl"), Spy()
    engine = mm.Engine(vlm)
    for fps in (2, 0.2):
        video = steps("qwen2_5_vl", 0, 1, fps=fps)
        list(engine.run([vlm.request(video, "What?", methods=["vcd", spy], seed=0, max_new_tokens=1)]))
    (branch,) = spy.seen["branches"]
    assert [own.frame for own in branch.images] == [own.frame for own in spy.seen["prompt"].images]


def test_a_guide_distorts_both_frames_of_a_pair():
    vlm, video = tiny.vlm("qwen3_vl"), scenes(1, 2)
    (flipped,) = vlm.prompt(video.map(lambda frame: frame.transpose(Image.Transpose.FLIP_LEFT_RIGHT)), "What?").images
    for guide in (mm.RITUAL(transform="hflip"), mm.SAVCD(distortion="hflip")):
        (branch,) = watch("qwen3_vl", video, guide).branches
        torch.testing.assert_close(branch.images[0].pixels, flipped.pixels, atol=0.02, rtol=0)


def test_the_strip_shows_which_frames_and_patches_stayed():
    video = mm.Video([Image.new("RGB", (32, 32), colour) for colour in ("red", "red", "lime", "blue")], fps=1)
    strip = tiny.vlm("smolvlm").ask(video, methods="framedrop+evs:keep=0.5", show_kept=True, **SHORT).kept
    assert strip.size == (10 + 4 * 170, 10 + 42 + 170)
    quarters = [(10 + 170 * frame + x, 52 + y) for frame in range(4) for y in (40, 120) for x in (40, 120)]
    colours = np.reshape([strip.getpixel(point) for point in quarters], (4, 4, 3))
    assert colours[0].tolist() == [[255, 0, 0]] * 4
    assert colours[1].max() < 40 and colours[1].std(1).max() == 0  # dark and grey
    assert (colours[2:].max(2) == 255).sum() == 2
