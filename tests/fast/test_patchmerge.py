"""PatchMerge, against a slow version that keeps the full grid throughout."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

import mmdecode as mm
from mmdecode.adapters import adapt, encoding
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.errors import UnsupportedError
from mmdecode.runner.encoder import merging
from mmdecode.runner.encoder.importance import Importance, importance_of
from tests.fast.conftest import error, wrap_forward
from tests.support import tiny

OPTIONS = {"max_new_tokens": 8, "seed": 0}
TRANSFORMERS = sorted(set(tiny.EVERY_BUILDER) - {"fast_vlm"})


@torch.no_grad()
def encoded(vlm, keep, image=tiny.QUESTIONS[1][0]):
    (visual,) = vlm.prompt(image, "What?").images
    return vlm.adapter.features(replace(visual, patch_keep=keep))


def slowly_merged(groups, states, count, has_cls, importance):
    """`groups` are lists of patches, and `states` each group's."""
    while len(groups) > count:
        pairs = []
        for odd in range(1, len(groups), 2):
            costs = {}
            for even in range(2 * has_cls, len(groups), 2):
                members = [states[at] for at in (odd, even) for _ in groups[at]]
                mean = torch.stack(members).mean(0)
                costs[even] = float(sum(importance(own) * (own - mean).square().sum() for own in members))
            pairs.append((min(costs.values()), odd, min(costs, key=costs.get)))
        chosen = sorted(pairs)[: len(groups) - count]
        for _, odd, even in chosen:
            a, b = len(groups[odd]), len(groups[even])
            states[even] = (a * states[odd] + b * states[even]) / (a + b)
            groups[even] = groups[even] + groups[odd]
        left = [at for at in range(len(groups)) if at not in {odd for _, odd, _ in chosen}]
        groups, states = [groups[at] for at in left], [states[at] for at in left]
    return groups, states


class Slowly:
    """Hooks that give each layer every patch, as a copy of its group, so that attention needs no bias."""

    def __init__(self, blocks, shares, has_cls, importance):
        self.shares, self.has_cls, self.importance = shares, has_cls, importance
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(lambda _, given, index=index: (self.enter(index, given[0][0]), *given[1:]))
            block.register_forward_hook(self.leave, prepend=True)

    def enter(self, index, full):
        if not index:
            self.groups = [[patch] for patch in range(len(full))]
        count = round(self.shares[min(index, len(self.shares) - 1)] * len(full))
        means = [full[group].mean(0) for group in self.groups]
        self.groups, means = slowly_merged(self.groups, means, count, self.has_cls, partial(self.importance, index))
        copies = torch.empty_like(full)
        for group, mean in zip(self.groups, means, strict=True):
            copies[group] = mean
        self.offsets = full - copies
        return copies[None]

    def leave(self, block, given, output):
        return output + self.offsets


@pytest.mark.parametrize(("keep", "fitted"), [(0.8, False), (0.5, False), (0.3, False), (0.5, True)])
@pytest.mark.parametrize(("family", "depth"), [("llava", 2), ("gemma3", 3), ("janus", 3), ("instructblip", 3)])
def test_against_the_slow_version(family, depth, keep, fitted, monkeypatch):
    vlm, weight = mm.wrap(*tiny.build(family)), fitted * torch.arange(3 * 32.0).sin().view(3, 32) / 6
    if fitted:
        monkeypatch.setattr(encoding, "importance_of", lambda _: Importance("", torch.ones(1), weight, torch.zeros(3)))

    def importance(layer, state):
        return (F.layer_norm(state, [32]) @ weight[layer]).clamp(-1.5, 1.5).exp()

    ours, exact = encoded(vlm, keep).embeds, encoded(vlm, None).embeds
    Slowly(vlm.adapter._blocks, merging.shares(keep, depth), vlm.adapter.has_cls, importance)
    assert error(ours, encoded(vlm, None).embeds) < 1e-4 < 0.01 < error(ours, exact)


@given(keep=st.floats(0.01, 1), depth=st.integers(1, 40))
def test_keep_is_the_mean_share_over_the_layers(keep, depth):
    shares = merging.shares(keep, depth)
    assert sum(shares) / depth == pytest.approx(keep, abs=1e-6)
    assert shares == sorted(shares, reverse=True)


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_every_family_works_on_fewer_patches_and_gets_its_grid_back(family):
    vlm, lengths = mm.wrap(*tiny.build(family)), []
    mlp = next(own for name, own in vlm.adapter._blocks[-1].named_children() if name in ("mlp", "feed_forward"))
    mlp.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[-2]))
    exact = encoded(vlm, None)
    assert torch.equal(encoded(vlm, 1.0).embeds, exact.embeds)
    for keep in (0.6, 0.01):
        merged = encoded(vlm, keep)
        assert lengths[-1] <= max(2, round(keep * lengths[0]))
        assert torch.equal(merged.boxes, exact.boxes)
        assert merged.embeds.shape == exact.embeds.shape
        assert merged.embeds.isfinite().all()
        assert not torch.equal(merged.embeds, exact.embeds)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "pixtral"])
def test_merging_equal_patches_changes_nothing(family):
    """These encoders have only rotary positions, so a plain picture's patches are all alike in every layer."""
    vlm, plain = tiny.vlm(family), Image.new("RGB", (64, 48), "orange")
    assert error(encoded(vlm, 0.3, plain).embeds, encoded(vlm, None, plain).embeds) < 1e-4


@torch.no_grad()
def test_padding_stays_hidden():
    adapter = adapt(*tiny.shared("idefics3"))
    visual = adapter.pieces(mm.wrap(adapter).prompt(tiny.picture(0), "What?").images[0])[0]
    mask = torch.ones_like(visual.pixels[:, 0], dtype=torch.bool)
    mask[:, mask.shape[1] // 2 :] = False
    padded = replace(visual, extras={**visual.extras, "mask": mask}, patch_keep=0.75)
    noisy = replace(padded, pixels=padded.pixels + 0.01 * ~mask[:, None])
    ours, theirs = (adapter.features(own).embeds for own in (padded, noisy))
    shown = len(ours) // 2
    assert error(ours[:shown], theirs[:shown]) < 1e-5 < error(ours[shown:], theirs[shown:])


def test_a_large_image_is_matched_in_parts(monkeypatch):
    whole = encoded(tiny.vlm("qwen2_5_vl"), 0.5).embeds
    monkeypatch.setattr(merging, "_MATCHED_AT_ONCE", 3)
    torch.testing.assert_close(encoded(tiny.vlm("qwen2_5_vl"), 0.5).embeds, whole)


def test_a_hook_on_a_layer_sees_the_full_grid_and_can_change_it():
    vlm, shapes = mm.wrap(*tiny.build("idefics3")), set()
    before = encoded(vlm, 0.5).embeds
    block = vlm.adapter._blocks[1]
    block.register_forward_hook(lambda _, given, output: shapes.update([given[0].shape, output.shape]))
    torch.testing.assert_close(encoded(vlm, 0.5).embeds, before, atol=1e-4, rtol=1e-4)
    encoded(vlm, None)
    assert len(shapes) == 1
    block.register_forward_hook(lambda _, __, output: output.neg_())
    assert error(encoded(vlm, 0.5).embeds, before) > 0.5


@torch.no_grad()
def test_looking_inside_the_encoder_leaves_the_features_as_they_are(family):
    vlm = tiny.vlm(family)
    visual = vlm.adapter.pieces(vlm.prompt(*tiny.QUESTIONS[0]).images[0])[0]
    merged = replace(visual, patch_keep=0.5)
    seen, whole = vlm.adapter.inspect(merged, [-2]), vlm.adapter.inspect(visual, [-2])
    assert error(seen.features.embeds, vlm.adapter.features(merged).embeds) < 1e-5
    for part in ("queries", "keys", "states"):
        assert getattr(seen.layers[-2], part).shape == getattr(whole.layers[-2], part).shape


@pytest.mark.parametrize(
    "other", ["vcd", "ritual", "damro", "visionzip", "mustdrop", "fastv", "divprune", "vdgd:length=3"]
)
def test_guides_and_droppers_work_after_it(family, other, monkeypatch):
    vlm, passes, usual = tiny.vlm(family), [], mm.VisionAdapter.encoding

    def noted(self, visual, *rest):
        passes.append(visual.patch_keep)
        return usual(self, visual, *rest)

    monkeypatch.setattr(mm.VisionAdapter, "encoding", noted)
    first = vlm.ask(*tiny.QUESTIONS[1], methods=[other, "patchmerge:keep=0.4"], **OPTIONS)
    assert set(passes) == {0.4}
    assert first.stats.approximation == "patchmerge:keep=0.4"
    assert vlm.ask(*tiny.QUESTIONS[1], methods=["patchmerge:keep=0.4", other], **OPTIONS).tokens == first.tokens


def test_it_changes_the_answer_and_is_never_taken_for_the_exact_image(family):
    vlm, memory = tiny.vlm(family), EncoderCache()
    sets = [None, "patchmerge:keep=0.2", "patchmerge:keep=1"]
    exact, merged, neutral = (vlm.ask(*tiny.QUESTIONS[1], methods=own, memory=memory, **OPTIONS) for own in sets)
    assert neutral.tokens == exact.tokens != merged.tokens
    assert merged.tokens == vlm.ask(*tiny.QUESTIONS[1], methods=sets[1], **OPTIONS).tokens


@torch.no_grad()
def test_what_is_known_of_a_real_encoder_lessens_the_loss(smolvlm, photos, monkeypatch):
    fast = mm.wrap(smolvlm.model, smolvlm.processor, encoder_precision="int8")
    visuals = [fast.prompt(photo, max_side=512).images[0] for photo in photos[-2:]]

    def features(keep):
        return torch.cat([fast.adapter.features(replace(own, patch_keep=keep)).embeds for own in visuals])

    whole, knowing = features(1.0), features(0.6)
    monkeypatch.setattr(encoding, "importance_of", lambda _: None)
    assert error(knowing, whole) < error(features(0.6), whole)


def test_an_encoder_is_known_by_its_weights(smolvlm):
    *layers, last = smolvlm.adapter._blocks
    assert importance_of([*layers, copy.deepcopy(last).half()]) is importance_of([*layers, last]) is not None
    assert importance_of([last, *layers]) is None


def test_refusals():
    for keep in (0, 1.5, None, "half"):
        with pytest.raises(mm.MMDecodeError, match="keep"):
            mm.PatchMerge(keep)
    with pytest.raises(mm.MMDecodeError, match="twice"):
        tiny.vlm("llava").ask(*tiny.QUESTIONS[0], methods="patchmerge+patchmerge:keep=0.3")
    with pytest.raises(UnsupportedError, match="convolutional"):
        tiny.vlm("fast_vlm").ask_many([], methods="patchmerge")
    vlm = mm.wrap(*tiny.build("llava"))
    wrap_forward(vlm.adapter._blocks[1])
    with pytest.raises(UnsupportedError, match="tied to the original"):
        vlm.ask_many([], methods="patchmerge")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_on_a_gpu(family, dtype):
    model, processor = tiny.build(family)
    vlm = mm.wrap(model.to("cuda", dtype), processor)
    ours, expected = encoded(vlm, 0.6).embeds, encoded(tiny.vlm(family), 0.6).embeds
    assert torch.equal(encoded(vlm, 0.6).embeds, ours)
    # In half precision other patches may be matched, which costs no more than merging does at all.
    limit = 0.01 if dtype == torch.float32 else 1.5 * error(expected, encoded(tiny.vlm(family), None).embeds)
    assert error(ours.cpu(), expected) < limit
