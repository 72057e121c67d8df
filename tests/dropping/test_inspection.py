"""What the adapters show of their encoders, against the encoders' own eager attention."""

from dataclasses import replace

import pytest
import torch

from mmdecode.adapters import adapt
from mmdecode.core.encoder_cache import EncoderCache
from tests.support import tiny


def first_image(adapter, question=tiny.QUESTIONS[0]):
    batch = tiny.inputs(adapter.processor, [question])
    return adapter.split(batch["input_ids"], None, batch)[0].images[0]


@torch.no_grad()
def test_inspecting_changes_neither_the_features_nor_the_model(family):
    model, processor = tiny.build(family)
    adapter = adapt(model, processor)
    visual = first_image(adapter)
    inspection = adapter.inspect(visual, [0, -1])
    plain = adapter.features(visual)
    torch.testing.assert_close(inspection.features.embeds, plain.embeds, atol=1e-4, rtol=1e-4)
    assert torch.equal(inspection.features.boxes, plain.boxes)
    assert max(len(module._forward_hooks) for module in model.modules()) <= 1
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("name", ["llava", "idefics3"])
@torch.no_grad()
def test_attention_equals_the_eager_weights(name):
    model, processor = tiny.build(name)
    adapter = adapt(model, processor)
    visual, layer = first_image(adapter), adapter.feature_layer
    options = {}
    if name == "idefics3":
        mask = torch.ones(len(visual.pixels), 32, 32, dtype=torch.bool)
        mask[:, 16:] = False
        visual = replace(visual, extras={**visual.extras, "mask": mask})
        options["patch_attention_mask"] = mask[:, ::8, ::8].contiguous()
    glimpse = adapter.inspect(visual, [layer]).layers[layer]
    model.set_attn_implementation("eager")
    pixels = visual.pixels.view(-1, 3, 32, 32)
    stock = adapter.encoder(pixels, output_attentions=True, output_hidden_states=True, **options)
    weights = stock.attentions[layer].mean(1)
    assert adapter.has_cls == (name == "llava")
    expected = weights[:, 0] if adapter.has_cls else weights.mean(1)
    torch.testing.assert_close(glimpse.attention(adapter.has_cls), expected, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(glimpse.states, stock.hidden_states[layer], atol=1e-4, rtol=1e-4)
    if adapter.per_patch:
        torch.testing.assert_close(adapter.project(glimpse.states[0, 1:]), adapter.features(visual).embeds)


@torch.no_grad()
def test_patches_map_to_the_token_that_shows_them(family):
    """The first layer's keys depend on a patch's own pixels alone, so painting one token's area moves its key."""
    adapter = adapt(*tiny.shared(family))
    visual = first_image(adapter)
    visual = adapter.with_canvas(visual, adapter.canvas(visual))
    before = adapter.inspect(visual, [0])
    for token in (1, 6, 9):
        canvas = adapter.canvas(visual).clone()
        left, top, right, bottom = (before.features.boxes[token] * torch.tensor(canvas.shape[:0:-1] * 2)).round().int()
        canvas[:, top:bottom, left:right] += 1
        after = adapter.inspect(adapter.with_canvas(visual, canvas), [0])
        moved = before.per_token((after.layers[0].keys - before.layers[0].keys).abs().sum((1, 3))) > 1e-3
        if adapter.marks_tiles:
            moved &= before.features.tile < before.features.tile.max()
        assert moved.nonzero().flatten().tolist() == [token]


@torch.no_grad()
def test_tiles_are_remembered_one_by_one():
    model, processor = tiny.shared("idefics3")
    adapter, memory, calls = adapt(model, processor), EncoderCache(), []
    batch = tiny.inputs(processor)
    (prompt,) = adapter.split(batch["input_ids"], None, batch)
    with adapter.encoder.register_forward_hook(lambda *_: calls.append(1)):
        some = adapter.features(adapter.with_tiles(prompt, 0, [2]).images[0], memory)
        assert len(calls) == 2
        whole = adapter.features(prompt.images[0], memory)
        assert len(calls) == 5
    wanted = whole.select(torch.isin(whole.tile, torch.tensor([2, 4])).nonzero()[:, 0])
    assert torch.equal(some.embeds, wanted.embeds)
    assert torch.equal(some.boxes, wanted.boxes)


@torch.no_grad()
def test_unfilled_placeholders_are_removed(family):
    adapter = adapt(*tiny.shared(family))
    batch = tiny.inputs(adapter.processor, tiny.QUESTIONS[2:3])
    (prompt,) = adapter.split(batch["input_ids"], None, batch)
    whole = adapter.prefix(prompt)
    short = adapter.merge(prompt, [adapter.features(visual).select(torch.arange(3)) for visual in prompt.images])
    assert short.layout.image[short.layout.visual].tolist() == [0, 0, 0, 1, 1, 1]
    expected = whole.select(short.layout.origin, renumber=True)
    assert torch.equal(short.embeds, expected.embeds)
    assert torch.equal(short.layout.positions, expected.layout.positions)
