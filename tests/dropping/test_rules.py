"""Each method against a slow version of its rule, by the logits of a batch of unequal prompts."""

import itertools
import math

import numpy as np
import pytest
import torch

import mmdecode as mm
from mmdecode.core import noise
from tests.dropping import models
from tests.dropping.models import DEPTH
from tests.dropping.reference import Reference, best, cosine
from tests.support import slow, tiny

STEPS, SEED = 5, 3


def agree(family, method, rule, runtime="tuned"):
    """`rule` prunes a `Reference`. The method must give its logits, which must differ from the plain ones."""
    model, processor = models.build(family)
    batch = tiny.inputs(processor, tiny.QUESTIONS)
    options = {"max_new_tokens": STEPS, "min_new_tokens": STEPS, "return_dict_in_generate": True, "output_logits": True}
    ours = mm.generate(model, **batch, methods=[method], runtime=runtime, seed=[SEED] * 4, **options)
    references = []
    for row, question in enumerate(tiny.QUESTIONS[:3]):
        with torch.no_grad():
            reference, tokens = Reference(family, question), ours.sequences[row, -STEPS:-1].tolist()
            plain = reference.run(tokens)[0]
            rule(reference)
            expected = reference.run(tokens)[0]
        torch.testing.assert_close(torch.stack(ours.logits)[:, row], expected, atol=1e-3, rtol=1e-3)
        assert (expected - plain).abs().max() > 0.02
        references.append(reference)
    return references


def schedule(cuts, mean, tokens):
    """The ratio at which a mean of `mean` of `tokens` is left, found by trying them all."""
    ratios, passed = np.linspace(0, 1, 20001), np.searchsorted(cuts, range(DEPTH), side="right")
    return ratios[np.abs((len(tokens) * ratios[:, None] ** passed).clip(1).mean(1) - mean).argmin()]


def some(share, tokens):
    return max(1, round(share * len(tokens)))


def by_last_token(cuts, ratio, behind, renumber):
    def rule(reference):
        for step, layer in enumerate(cuts, 1):
            scores = reference.attention(max(0, layer - behind))[-1]
            pairs = zip(reference.present(layer), reference.images, strict=True)
            chosen = [token for own, whole in pairs for token in best(own, scores, some(ratio(whole) ** step, whole))]
            reference.cut(layer, chosen, renumber)

    return rule


def test_the_reference_itself_equals_stock(family):
    reference = Reference(family, tiny.QUESTIONS[2])
    with torch.no_grad():
        logits = reference.run([20, 30])[0][-1]
    torch.testing.assert_close(logits, slow.logits(reference.model, reference.inputs, [20, 30]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("spec", "layer", "share"),
    [
        ("fastv", 2, 0.5),
        ("fastv:layer=3,dropped=0.75,renumber=true", 3, 0.25),
        ("fastv:keep=0.55", 2, 0.4),
        ("fastv:keep=0.265", 1, 0.16),
        ("fastv:keep=0.11", 0, 0.11),
    ],
)
def test_fastv(family, spec, layer, share):
    agree(family, spec, by_last_token([layer], lambda _: share, 1, "renumber" in spec))


@pytest.mark.parametrize(
    ("spec", "cuts", "ratio", "runtime"),
    [
        ("pyramiddrop", [2, 4, 6], lambda _: 0.5, "portable"),
        ("pyramiddrop:layers=1/5,ratio=0.7,renumber=false", [1, 5], lambda _: 0.7, "tuned"),
        ("pyramiddrop:keep=0.25", [1, 4, 6], lambda tokens: schedule([1, 4, 6], len(tokens) / 4, tokens), "tuned"),
    ],
)
def test_pyramiddrop(family, spec, cuts, ratio, runtime):
    agree(family, spec, by_last_token(cuts, ratio, 0, "renumber" not in spec), runtime)


def test_divprune(family):
    def rule(reference):
        kept = []
        for own in reference.images:
            units = reference.embeds / reference.embeds.norm(dim=1, keepdim=True)
            distance = (1 - units @ units.T).tolist()
            chosen = [max(own, key=lambda a: min(distance[a][b] for b in own if b != a))]
            while len(chosen) < some(0.3, own):
                others = [token for token in own if token not in chosen]
                chosen.append(max(others, key=lambda a: min(distance[a][b] for b in chosen)))
            kept += chosen
        reference.cut(0, kept, True)

    agree(family, "divprune:keep=0.3", rule)


def test_random(family):
    def rule(reference):
        kept = []
        for number, own in enumerate(reference.images):
            draws = noise.uniform([noise.derive(SEED, "image", "randomdrop", number)], len(own), torch.device("cpu"))
            kept += best(own, dict(zip(own, draws[0], strict=True)), some(0.3, own))
        reference.cut(0, kept, True)

    agree(family, "randomdrop:keep=0.3", rule)


@pytest.mark.parametrize("spec", ["pooldrop", "stridedrop"])
def test_pooling_and_stride(spec):
    def rule(reference):
        kept = []
        for tile in itertools.chain(*reference.tiles()):
            kept += tile[::2, ::2].flatten().tolist()
            if spec == "pooldrop":
                pooled = torch.nn.functional.avg_pool2d(reference.embeds[tile].permute(2, 0, 1), 2)
                reference.embeds[tile[::2, ::2]] = pooled.permute(1, 2, 0)
        reference.cut(0, kept, True)

    agree("idefics3", spec, rule)


def test_evict(family):
    def rule(reference):
        for layer in range(DEPTH):
            scores = reference.attention(layer)[reference.question].sum(0)
            for own in reference.images:
                reference.evicted[layer] |= set(own) - set(best(own, scores, some(0.3, own)))

    agree(family, "evict:keep=0.3", rule)


@pytest.mark.parametrize("spec", ["zipvl:tau=0.8", "zipvl:keep=0.3"])
def test_zipvl(family, spec):
    def needed(scores, tau):
        ranked = sorted(scores, reverse=True)
        return next(n for n, held in enumerate(itertools.accumulate(ranked), 1) if held >= tau * sum(ranked))

    def rule(reference):
        length = len(reference.embeds)
        probes = sorted({*range(max(0, length - 64), length), *(n * max(0, length - 64) // 64 for n in range(64))})
        received = [reference.attention(layer)[probes].sum(0).tolist() for layer in range(DEPTH)]
        for own in reference.images:
            low, tau, lists = 0, 0.8, [[scores[token] for token in own] for scores in received]
            for _ in range(40 if "keep" in spec else 0):
                middle = (low + tau) / 2 if low else 0.01
                enough = sum(needed(scores, middle) for scores in lists) >= round(0.3 * DEPTH * len(own))
                low, tau = (low, middle) if enough else (middle, tau)
            for layer, scores in enumerate(received):
                normalised = {token: scores[token] / sum(probe >= token for probe in probes) for token in own}
                reference.evicted[layer] |= set(own) - set(best(own, normalised, needed(lists[layer], tau)))

    references = agree(family, spec, rule)
    assert len({len(gone) for gone in references[0].evicted}) > 1


def zipped(tokens, salience, keys, values, dominant, contextual):
    """The dominant tokens, and each anchor's new value."""
    chosen = best(tokens, salience, dominant)
    others = [token for token in tokens if token not in chosen]
    members = {anchor: [] for anchor in others[:: max(1, len(others) // contextual)][:contextual]}
    for token in others:
        if token not in members:
            members[max(members, key=lambda anchor: cosine(keys[token], keys[anchor]))].append(token)
    return chosen, {a: values[a] + sum(values[token] / len(own) for token in own) for a, own in members.items()}


@pytest.mark.parametrize(("spec", "dominant", "contextual"), [("dominant=6,contextual=4", 6, 4), ("keep=0.27", 11, 2)])
def test_visionzip_with_a_class_token(spec, dominant, contextual):
    def rule(reference):
        inner, kept = reference.model.model, []
        for own, pixels in zip(reference.images, reference.inputs["pixel_values"], strict=True):
            output = inner.vision_tower(pixels[None], output_attentions=True, output_hidden_states=True)
            layer, states = inner.vision_tower.encoder.layers[-2], output.hidden_states[-2][0]
            keys = layer.self_attn.k_proj(layer.layer_norm1(output.hidden_states[-3][0])).view(50, 2, -1).mean(1)
            salience = output.attentions[-2][0, :, 0].sum(0)
            chosen, context = zipped(range(1, 50), salience, keys, states, dominant - 1, contextual)
            kept += (slots := own[: dominant + contextual])
            reference.embeds[slots] = inner.multi_modal_projector(
                torch.stack([*states[[0, *chosen]], *context.values()])
            )
        reference.cut(0, kept, True)

    agree("llava", f"visionzip:{spec}", rule)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl"])
def test_visionzip_after_the_connector(name):
    def rule(reference):
        (salience, keys), kept = reference.encoder_view(), []
        for tile in itertools.chain(*reference.tiles()):
            chosen, context = zipped(tile.flatten().tolist(), salience, keys, reference.embeds, 3, 2)
            reference.embeds[list(context)] = torch.stack(list(context.values()))
            kept += [*chosen, *context]
        reference.cut(0, kept, True)

    agree(name, "visionzip:dominant=3,contextual=2", rule)


def alike_windows(grids, vectors, side, threshold, keep):
    found = []
    for grid in grids:
        for top, left in itertools.product(*(range(0, size - side + 1, side) for size in grid.shape)):
            members = grid[top : top + side, left : left + side].flatten().tolist()
            alike = np.mean([cosine(vectors[a], vectors[b]) for a, b in itertools.combinations(members, 2)])
            found += [(alike, members)] if alike >= threshold else []
    found, total = sorted(found, reverse=True), sum(grid.numel() for grid in grids)
    while total - len(found) * (side**2 - 1) < keep * total:
        found.pop()
    return [members for _, members in found]


def merge_stage(reference, threshold, keep):
    """MustDrop's first stage. Returns the salience of the tokens that are left."""
    if reference.family == "llava":
        tower, salience = reference.model.model.vision_tower, {}
        for own, pixels in zip(reference.images, reference.inputs["pixel_values"], strict=True):
            states = tower(pixels[None], output_hidden_states=True).hidden_states[1][0]
            windows = alike_windows([torch.arange(1, 50).view(7, 7)], states, 3, threshold, keep)
            rest = [patch for patch in range(1, 50) if not any(patch in window for window in windows)]
            states = torch.stack([states[0], *(states[window].mean(0) for window in windows), *states[rest]])[None]
            states, last = tower.encoder.layers[1](states, None), tower.encoder.layers[2]
            slots = own[: states.shape[1] - 1]
            reference.embeds[slots] = reference.model.model.multi_modal_projector(states[0, 1:])
            salience |= zip(slots, last.self_attn(last.layer_norm1(states))[1][0, :, 0, 1:].mean(0), strict=True)
    else:
        salience, _ = reference.encoder_view()
        for grids in reference.tiles():
            for first, *others in alike_windows(grids, reference.embeds, 2, threshold, keep):
                reference.embeds[first] = reference.embeds[[first, *others]].mean(0)
                salience[first] = salience[first] + sum(salience.pop(token) for token in others)
    reference.cut(0, salience, True)
    return salience


@pytest.mark.parametrize("keep", [None, 0.4, 0.9])
def test_mustdrop(family, keep):
    threshold = {"llava": 0.3, "idefics3": 0.55, "qwen2_5_vl": 0.3}[family]
    gamma, alpha, cuts = (0.001, 0.001, [1, 2, 3, 4]) if keep else (0.08, 0.04, [2, 5])

    def rule(reference):
        salience = merge_stage(reference, threshold, keep or 0)
        merged = reference.present(0)
        key_set = [token for own in merged for token in best(own, salience, math.ceil(0.08 * len(own)))]
        for step, layer in enumerate(cuts, 1):
            attention, kept = reference.attention(layer - 1)[reference.question], []
            summed, peak = attention.sum(0), attention.amax(0)
            for own, start, whole in zip(reference.present(layer), merged, reference.images, strict=True):
                bar = gamma * summed[own].sum()
                if keep is None:
                    kept += [j for j in own if not (summed[j] < bar and peak[j] < alpha and j not in key_set)]
                else:
                    rank = {j: 1e9 * (j in key_set) + float(max(summed[j] / bar, peak[j] / alpha)) for j in own}
                    kept += best(own, rank, some(schedule(cuts, keep * len(whole), start) ** step, start))
            reference.cut(layer, kept, True)
        for layer in range(cuts[0] - 1, cuts[-1]):
            reference.evicted[layer] = set(reference.alive[layer]) - set(reference.alive[-1])

    settings = {"keep": keep} if keep else {"gamma": gamma, "alpha": alpha, "layers": tuple(cuts)}
    references = agree(family, mm.MustDrop(similarity=threshold, **settings), rule)
    if keep != 0.9:
        assert any(len(r.embeds) > len(r.alive[0]) > len(r.alive[-1]) and any(r.evicted) for r in references)
