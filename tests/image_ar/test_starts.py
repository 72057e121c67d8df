"""Continuing and inpainting a given picture, and previews."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import mmdecode as mm
from tests.support import generators, tiny


def box(size, *corners):
    mask = Image.new("L", size)
    mask.paste(255, corners)
    return mask


def grid(picture):
    return np.array(picture.tokens).reshape(picture.image.height, -1)


def painter_of(family):
    made = generators.llamagen(6) if family == "llamagen" else getattr(generators, family)()
    painter = mm.wrap(*made) if isinstance(made, tuple) else made
    return painter, {"class": 3, "text": "a fox", "nothing": None}[painter.generator.takes]


@pytest.mark.parametrize("start", [{}, {"keep": 0.2}, {"mask": box((6, 6), 1, 2, 4, 5)}], ids=["half", "a row", "hole"])
@pytest.mark.parametrize(
    ("family", "methods"), [("llamagen", None), ("llamagen", "jacobi:window=5"), ("imagegpt", None), ("nar", None)]
)
def test_a_pictures_own_seed_completes_it_and_another_does_not(family, methods, start):
    """These models' pixels are their tokens, so the given part is exactly what that seed had drawn."""
    painter, prompt = painter_of(family)
    first = painter.draw(prompt, seed=1)
    same, other = painter.draw_many([prompt] * 2, seed=[1, 2], image=first.image, methods=methods, **start)
    assert same.tokens == first.tokens and same.image.tobytes() == first.image.tobytes()
    redrawn = np.array(start.get("mask") or box((6, 6), 0, 1 if start else 3, 6, 6)) > 0
    changed = grid(other) != grid(first)
    assert changed[redrawn].any() and not changed[~redrawn].any()


@pytest.mark.parametrize("methods", [None, "zipar:window=3"])
def test_the_kept_rows_take_one_pass_and_steer_the_rest(methods):
    painter = generators.llamagen(6)
    tops = painter.draw_many([1, 2], seed=0)
    ends = [painter.draw(3, seed=5, image=top.image, methods=methods) for top in tops]
    assert grid(ends[0])[3:].tolist() != grid(ends[1])[3:].tolist()
    assert (grid(ends[0])[:3] == grid(tops[0])[:3]).all()
    assert ends[0].stats.passes == (16 if methods else 19) and ends[0].settings["start"] != ends[1].settings["start"]


@pytest.mark.parametrize("methods", [None, "jacobi:window=5", "zipar:window=2"])
@pytest.mark.parametrize("family", ["janus", "emu3"])
def test_transformers_models_start_from_their_own_encoder(family, methods):
    (painter, prompt), photo = painter_of(family), tiny.picture(0).resize((8, 8))
    pixels, model = (torch.tensor(np.array(photo)).permute(2, 0, 1) / 127.5 - 1)[None], painter.model.model
    picture = painter.draw(prompt, image=photo, size=8, seed=0, methods=methods)
    with torch.no_grad():
        if family == "emu3":
            expected = model.get_image_tokens(pixels, torch.tensor([[8, 8]]))[:10]  # with two markers
        else:
            latents = model.vqmodel.quant_conv(model.vqmodel.encoder(pixels))[0].flatten(1).T
            expected = torch.cdist(F.normalize(latents), F.normalize(model.vqmodel.quantize.embedding.weight)).argmin(1)
            expected = expected[:8]
    assert picture.tokens[: len(expected)] == expected.tolist()
    assert (np.array(picture.image)[:4] == np.array(photo)[:4]).all()
    assert (np.array(picture.image)[4:] != np.array(photo)[4:]).any()


def slow_encoder(weights, pixels):
    """LlamaGen's, from its own keys."""

    def conv(name, hidden, **options):
        weight = weights[f"{name}.weight"]
        return F.conv2d(hidden, weight, weights[f"{name}.bias"], **(options or {"padding": weight.shape[-1] // 2}))

    def norm(name, hidden):
        return F.group_norm(hidden, 32, weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-6)

    def residual(name, hidden):
        inner = conv(f"{name}.conv1", F.silu(norm(f"{name}.norm1", hidden)))
        inner = conv(f"{name}.conv2", F.silu(norm(f"{name}.norm2", inner)))
        return inner + (hidden if inner.shape == hidden.shape else conv(f"{name}.nin_shortcut", hidden))

    def attention(name, hidden):
        parts = [conv(f"{name}.{part}", norm(f"{name}.norm", hidden)).flatten(2).mT for part in "qkv"]
        return hidden + conv(f"{name}.proj_out", F.scaled_dot_product_attention(*parts).mT.reshape(hidden.shape))

    hidden = conv("encoder.conv_in", pixels[None])
    for level in (f"encoder.conv_blocks.{number}" for number in range(3)):
        for block in range(2):
            hidden = residual(f"{level}.res.{block}", hidden)
            hidden = attention(f"{level}.attn.{block}", hidden) if level.endswith("2") else hidden
        if not level.endswith("2"):
            hidden = conv(f"{level}.downsample.conv", F.pad(hidden, (0, 1, 0, 1)), stride=2)
    hidden = residual("encoder.mid.2", attention("encoder.mid.1", residual("encoder.mid.0", hidden)))
    return conv("quant_conv", conv("encoder.conv_out", F.silu(norm("encoder.norm_out", hidden))))[0].flatten(1).T


@pytest.fixture
def encoded(golden):
    weights = {key: value.float() for key, value in load_file(golden.weights("llamagen_vq")).items()}
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8))
    return weights, photo, slow_encoder(weights, torch.tensor(np.array(photo)).permute(2, 0, 1) / 127.5 - 1)


def test_llamagens_encoder(golden, encoded):
    weights, photo, latents = encoded
    codes = torch.cdist(F.normalize(latents), F.normalize(weights["quantize.embedding.weight"])).argmin(1).tolist()
    painter = mm.load(golden.weights("llamagen_c2i"), heads=4, grid=4, vae=golden.weights("llamagen_vq"), device="cpu")
    picture = painter.draw(1, image=photo, mask=box((16, 16), 13, 13, 15, 15), seed=0)
    assert picture.tokens[:15] == codes[:15] and len(set(codes)) > 3
    changed = (np.array(picture.image) != np.array(photo)).any(2)
    assert changed[13:15, 13:15].all() and changed.sum() == 4


def test_mars_encoder(golden, encoded, tmp_path):
    weights, photo, _ = encoded
    with pytest.raises(mm.MMDecodeError, match="has only its decoder"):
        golden.mar().draw(1, image=photo)

    weights["quant_conv.weight"] = torch.randn(32, 16, 1, 1, generator=torch.Generator().manual_seed(0))
    weights["quant_conv.bias"] = torch.zeros(32)
    means = slow_encoder(weights, torch.tensor(np.array(photo)).permute(2, 0, 1) / 127.5 - 1)[:, :16]
    whole = load_file(golden.weights("mar_vae"))
    names = {"conv_blocks": "down", ".res.": ".block.", "mid.0": "mid.block_1", "mid.1": "mid.attn_1"}
    for key, value in weights.items():
        for old, new in {**names, "mid.2": "mid.block_2"}.items():
            key = key.replace(old, new)
        whole |= {key: value} if key.startswith(("encoder", "quant_conv")) else {}
    save_file(whole, tmp_path / "kl16.safetensors")
    painter = mm.load(golden.weights("mar"), heads=4, vae=tmp_path / "kl16.safetensors", device="cpu")
    picture = painter.draw(1, image=photo, steps=2, seed=0)
    torch.testing.assert_close(torch.tensor(picture.tokens[:8]), 0.2325 * means[:8], atol=1e-4, rtol=0)


@pytest.mark.parametrize("methods", [None, "recap", "speculativedenoising", "cspd"])
def test_mar_sees_all_that_is_kept_even_below_the_hole(methods):
    painter, mask = generators.mar(), box((8, 8), 0, 0, 8, 4)
    methods = mm.CSpD(draft=generators.mar(1), gamma=2) if methods == "cspd" else methods
    photos = [tiny.picture(number).convert("L").resize((8, 8)) for number in (0, 1)]
    options = {"mask": mask, "steps": 4, "methods": methods}
    first, second = (painter.draw(1, seed=0, image=photo, **options) for photo in photos)
    patches = F.pixel_unshuffle(torch.tensor(np.array(photos[0]))[None] / 127.5 - 1, 2).flatten(1).T
    torch.testing.assert_close(torch.tensor(first.tokens[8:]), patches[8:], atol=1e-5, rtol=0)
    assert all(ours != theirs for ours, theirs in zip(first.tokens[:8], second.tokens[:8], strict=True))
    batched = painter.draw_many([2, 1], seed=[1, 0], image=photos[0], **options)[1]
    torch.testing.assert_close(torch.tensor(batched.tokens), torch.tensor(first.tokens), atol=1e-3, rtol=0)


def test_a_large_photo_and_its_mask_are_cut_alike(tmp_path):
    painter, photo = generators.llamagen(6), tiny.picture(0).resize((1000, 600))
    box((1000, 600), 200, 0, 400, 100).convert("RGB").save(tmp_path / "mask.png")
    pictures = painter.draw_many(1, count=6, seed=0, image=photo, mask=tmp_path / "mask.png", temperature=9)
    varies = np.ptp([grid(picture) for picture in pictures], axis=0) > 0
    assert np.argwhere(varies).tolist() == [[0, 0], [0, 1]]


def test_each_prompt_starts_from_its_own_array():
    dark = np.zeros((20, 20, 3), np.uint8)
    patched = dark.copy()
    patched[4:9, 4:16] = 255  # where `repr` has an ellipsis
    pictures = generators.llamagen(20).draw_many([1, 1], each=[{"image": dark}, {"image": patched}], keep=0.95)
    assert [grid(picture)[5, 5] for picture in pictures] == [0, 47]


def test_emu3_encodes_in_half_precision():
    model, processor = generators.emu3.__wrapped__()
    picture = mm.wrap(model.bfloat16(), processor).draw("a fox", image=tiny.picture(0), size=8)
    assert len(picture.tokens) == 23


PHOTO = Image.new("RGB", (6, 6), "red")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("var", {"image": PHOTO}, "cannot start from a picture"),
        ("student", {"image": PHOTO}, "takes no image"),
        ("llamagen", {"keep": 0.5}, "need the image"),
        ("llamagen", {"image": "absent.png"}, "absent.png"),
        ("llamagen", {"image": PHOTO, "keep": 1}, "below 1"),
        ("llamagen", {"image": PHOTO, "keep": 0.1}, "Not one token"),
        ("llamagen", {"image": PHOTO, "keep": 0.5, "mask": PHOTO}, "not both"),
        ("llamagen", {"image": PHOTO, "mask": PHOTO}, "mostly neither"),
        ("llamagen", {"image": PHOTO, "mask": Image.new("L", (6, 6))}, "no white"),
        ("llamagen", {"image": PHOTO, "mask": box((9, 6), 0, 0, 2, 2)}, "one shape"),
        ("llamagen", {"on_preview": True}, "must be a function"),
        ("mar", {"image": PHOTO, "iterations": 9}, "from 1 to 8"),
    ],
)
def test_refusals(family, options, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        painter_of(family)[0].draw(1, **options)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llamagen", {}),
        ("llamagen", {"methods": "jacobi:window=4"}),
        ("llamagen", {"methods": "zipar:window=2"}),
        ("llamagen", {"image": PHOTO}),
        ("emu3", {"size": 6}),
        ("nar", {}),
        ("var", {}),
        ("var", {"methods": mm.VARCoDe(generators.var(1), 2)}),
        ("mar", {"steps": 2, "iterations": 4}),
        ("student", {}),
    ],
)
def test_previews_lead_up_to_the_picture(family, options):
    (painter, prompt), sketches = painter_of(family), []
    pictures = painter.draw_many(prompt, count=3, batch_size=2, seed=0, on_preview=sketches.append, **options)
    assert pictures[2].tokens == painter.draw_many(prompt, count=3, batch_size=2, seed=0, **options)[2].tokens
    for index, picture in enumerate(pictures):
        own = [sketch for sketch in sketches if sketch.index == index]
        shares = [sketch.done for sketch in own]
        assert shares == sorted(set(shares)) and shares[-1] == 1 and 1 < len(own) <= picture.stats.passes
        assert own[0].image.size == picture.image.size
        assert own[0].image.tobytes() != own[-1].image.tobytes() == picture.image.tobytes()


def test_a_preview_shows_what_is_drawn_and_paints_only_when_asked():
    painter, sketches, painted = generators.nar(), [], []
    painter.generator.painting.register_forward_hook(lambda *arguments: painted.append(1))
    final = np.array(painter.draw(1, seed=0, on_preview=sketches.append).image)
    assert len(painted) == 1
    drawn, third = np.add.outer(range(6), range(6)) < 3, np.array(sketches[2].image)
    assert (third[drawn] == final[drawn]).all() and (third[~drawn] == 128).all()
