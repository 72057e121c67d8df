import argparse
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import mmdecode as mm
from mmdecode.adapters.generators import checkpoints
from mmdecode.adapters.generators.autoencoders import GreyLevels
from mmdecode.adapters.generators.llamagen import ClassEmbedding, LlamaGen, LlamaGenNetwork
from tests.support import generators, tiny


@pytest.mark.parametrize(
    ("family", "prompt", "options"), [("janus", "a fox", {}), ("emu3", "a fox", {"size": 6}), ("imagegpt", None, {})]
)
def test_folders_of_transformers_models(tmp_path, family, prompt, options):
    model, processor = getattr(generators, family)()
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    loaded = mm.load(tmp_path, device="cpu")
    expected = mm.wrap(model, processor).draw(prompt, seed=0, **options)
    for painter in (loaded, mm.wrap(loaded.model)):
        picture = painter.draw(prompt, seed=0, **options)
        assert picture.image.tobytes() == expected.image.tobytes() and picture.settings["model"] == str(tmp_path)

    weights = load_file(tmp_path / "model.safetensors")
    lost = next(key for key in weights if "mlp" in key)
    save_file({key: value.clone() for key, value in weights.items() if key != lost}, tmp_path / "model.safetensors")
    with pytest.raises(mm.MMDecodeError, match=r"missing keys: .*mlp"):
        mm.load(tmp_path, device="cpu")
    save_file({**weights, "second_head.weight": torch.zeros(2)}, tmp_path / "model.safetensors")
    with pytest.raises(mm.MMDecodeError, match=r"no part of this model: .*second_head"):
        mm.load(tmp_path, device="cpu")


@pytest.fixture
def published(golden, tmp_path):
    """LlamaGen's files as its authors saved them."""
    weights = load_file(golden.weights("llamagen_c2i")) | {"freqs_cis": torch.zeros(3)}
    torch.save({"model": weights, "args": argparse.Namespace(lr=0.1)}, tmp_path / "c2i_B_256.pt")
    torch.save({"model": load_file(golden.weights("llamagen_vq"))}, tmp_path / "vq_ds16_c2i.pt")
    return tmp_path


def test_llamagen_by_folder_file_and_hub_name(published, monkeypatch):
    monkeypatch.setattr(checkpoints, "hf_hub_download", lambda repository, file: str(published / file))
    names = [
        published,
        published / "c2i_B_256.pt",
        "FoundationVision/LlamaGen",
        "FoundationVision/LlamaGen/c2i_B_256.pt",
    ]
    painters = [mm.load(name, heads=4, device="cpu") for name in names]
    assert {painter.generator.size for painter in painters} == {(64, 64)}  # 16 tokens a side, by the file's name
    assert painters[2].generator.source == names[3]
    assert painters[0].draw(3, seed=0).tokens == painters[2].draw("3", seed=0).tokens
    shutil.copy(published / "c2i_B_256.pt", published / "c2i_L_384.pt")
    with pytest.raises(mm.MMDecodeError, match="several checkpoints"):
        mm.load(published)
    with pytest.raises(mm.MMDecodeError, match="is an image generator"):
        mm.load("jadechoghari/mar", makes="text")


def test_llamagen_from_text(golden, tmp_path):
    tokenizer = tiny.tokenizer()
    config = tf.T5Config(vocab_size=len(tokenizer), d_model=24, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    for part in (generators.randomise(tf.T5EncoderModel(config)), tokenizer):
        part.save_pretrained(tmp_path)
    settings = {"heads": 4, "grid": 4, "vae": golden.weights("llamagen_vq"), "text_encoder": str(tmp_path)}
    painter = mm.load(golden.weights("llamagen_t2i"), device="cpu", **settings)
    prompts = ["a red fox", "A <b>Red</b>  fox https://example.org/fox", "a cat"]
    fox, marked, cat = painter.draw_many(prompts, seed=[0, 0, 0])
    assert fox.tokens == marked.tokens != cat.tokens
    assert painter.draw("a red fox", seed=0, negative_prompt="a cat").tokens != fox.tokens
    with pytest.raises(mm.MMDecodeError, match="this model reads 120"):
        painter.draw("x" * 121)


def test_mar_in_its_authors_layout_uses_the_averaged_weights(golden, tmp_path):
    weights, folder = load_file(golden.weights("mar")), tmp_path / "mar" / "mar_base"
    for place in (folder, tmp_path / "vae"):
        place.mkdir(parents=True)
    raw = {key: -value for key, value in weights.items()}
    torch.save({"model": raw, "model_ema": weights, "args": argparse.Namespace()}, folder / "checkpoint-last.pth")
    with pytest.raises(mm.MMDecodeError, match="needs its autoencoder"):
        mm.load(folder, heads=4)
    torch.save({"model": load_file(golden.weights("mar_vae"))}, tmp_path / "vae" / "kl16.ckpt")
    options = {"seed": 0, "steps": 3, "iterations": 2}
    picture = mm.load(folder, heads=4, device="cpu").draw(1, **options)
    assert picture.tokens == golden.mar().draw(1, **options).tokens and picture.image.size == (16, 16)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(golden, published, dtype):
    picture = golden.mar(dtype=dtype).draw(1, seed=0, steps=3, iterations=4, methods="recap")
    assert len(picture.tokens) == 16
    painter = mm.load(published, heads=4, grid=4, dtype=dtype, device="cpu")
    assert len(painter.draw(1, seed=0, methods="jacobi:variant=coupled").tokens) == 16


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("llamagen_c2i", "layers.1.feed_forward.w2.weight"),
        ("llamagen_c2i", "output.weight"),
        ("llamagen_vq", "decoder.conv_out.bias"),
        ("mar", "diffloss.net.res_blocks.1.mlp.2.bias"),
    ],
)
def test_missing_keys_are_named(golden, tmp_path, name, key):
    weights, path = load_file(golden.weights(name)), tmp_path / "broken.safetensors"
    save_file({other: value for other, value in weights.items() if other != key}, path)
    model, vae = (golden.weights("llamagen_c2i"), path) if name == "llamagen_vq" else (path, None)
    with pytest.raises(mm.MMDecodeError, match=rf"broken.safetensors' is missing keys.*{key}"):
        mm.load(model, heads=4, grid=4, vae=vae)


class NotWeights:
    pass


def test_bad_checkpoints(golden, published):
    (published / "cut.pt").write_bytes((published / "c2i_B_256.pt").read_bytes()[:5000])
    (published / "text.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    torch.save({"model": NotWeights()}, published / "code.pt")
    for name, options, message in [
        ("cut.pt", {}, "Cannot read"),
        ("text.safetensors", {}, "Cannot read"),
        ("code.pt", {}, "only running code"),
        ("absent.pt", {}, "does not exist"),
        ("vq_ds16_c2i.pt", {}, "holds no weights of LlamaGen"),
        ("c2i_B_256.pt", {}, "number of attention heads"),
        ("c2i_B_256.pt", {"head": 4}, "Did you mean 'heads'"),
        (golden.weights("llamagen_c2i"), {"heads": 4}, "grid="),
    ]:
        with pytest.raises(mm.MMDecodeError, match=message):
            mm.load(published / name, **options)
    Path(published, "generator.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(mm.MMDecodeError, match="version"):
        mm.load(published)


def test_imagenet_classes_by_name():
    network = LlamaGenNetwork(ClassEmbedding(1000, 16), codes=4, grid=2, width=16, inner=16, depth=1, heads=1)
    painter = mm.wrap(LlamaGen(network, GreyLevels(4)))
    assert painter.draw("Golden retriever").prompt == 207
    with pytest.raises(mm.MMDecodeError, match="Did you mean 'goldfish'"):
        painter.draw("goldfsh")


@pytest.mark.parametrize(
    ("family", "prompt", "options", "message"),
    [
        ("janus", "a fox", {"size": 512}, "8x8 pixels only"),
        ("janus", "a fox", {"size": "big"}, "A size is"),
        ("janus", 3, {}, "draws from a text"),
        ("janus", " ", {}, "draws from a text"),
        ("janus", "a <image_placeholder>", {}, "placeholder"),
        ("janus", "x" * 5000, {}, "context holds"),
        ("janus", "a fox", {"guidance": 1, "negative_prompt": "x"}, "no effect"),
        ("janus", "a fox", {"guidance": 2, "methods": "cfg"}, "set twice"),
        ("janus", "a fox", {"guidance": float("nan")}, "must be a number"),
        ("janus", "a fox", {"guidance_scale": 2}, "Did you mean 'guidance'"),
        ("janus", "a fox", {"methods": "vcd"}, "is for text"),
        ("janus", "a fox", {"methods": "cspd"}, "is for continuous"),
        ("janus", "a fox", {"iterations": 4}, "does not apply"),
        ("emu3", "a fox", {"size": (7, 6)}, "multiples of 2"),
        ("emu3", "a fox", {"size": 10**8}, "context holds"),
        ("imagegpt", "a fox", {}, "unconditional"),
        ("imagegpt", None, {"guidance": 3}, "no guidance"),
        ("llamagen", 10, {}, "Unknown class 10.*0 to 9"),
        ("llamagen", "fox", {}, "Unknown class 'fox'"),
        ("llamagen", None, {}, "Unknown class"),
    ],
)
def test_refusals(family, prompt, options, message):
    made = getattr(generators, family)()
    with pytest.raises(mm.MMDecodeError, match=message):
        (mm.wrap(*made) if isinstance(made, tuple) else made).draw(prompt, **options)
