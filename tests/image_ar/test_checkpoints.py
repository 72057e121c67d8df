"""The files of VAR, NAR and the students as their authors saved them, and tensors that no loader knows."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import mmdecode as mm
from mmdecode.adapters.generators import checkpoints
from tests.image_ar.test_golden_waves import STUDENTS
from tests.support.generators import Forced

LOADS = {
    "llamagen_c2i": ("llamagen_vq", {"heads": 4, "grid": 4}),
    "mar": ("mar_vae", {"heads": 4}),
    "var": ("var_vae", {}),
    "var_shared": ("var_vae", {}),
    "nar_c2i": (None, {"heads": 2, "grid": 5, "pixels": True}),
    **STUDENTS,
}


def load(golden, name, path=None, vae=None, **options):
    usual, settings = LOADS[name]
    vae = vae or (usual and golden.weights(usual))
    return mm.load(path or golden.weights(name), vae=vae, device="cpu", **settings, **options)


def changed(golden, name, path, **tensors):
    save_file({**load_file(golden.weights(name)), **tensors}, path)
    return path


@pytest.mark.parametrize("key", ["adapter.weight", "blocks.0.attn.gate", "layers.0.attention.q_norm.weight"])
@pytest.mark.parametrize("name", LOADS)
def test_unknown_tensors_are_refused(golden, tmp_path, name, key):
    extra, path = {key: torch.zeros(2)}, tmp_path / "odd.safetensors"
    with pytest.raises(mm.MMDecodeError, match=rf"odd.safetensors' has tensors that are no part of this model: {key}"):
        load(golden, name, changed(golden, name, path, **extra))
    if vae := LOADS[name][0]:
        with pytest.raises(mm.MMDecodeError, match=f"no part of this model: {key}"):
            load(golden, name, vae=changed(golden, vae, path, **extra))


@pytest.mark.parametrize(
    ("name", "key"),
    [("var", "blocks.1.attn.q_bias"), ("var", "lvl_1L"), ("nar_c2i", "medusa_norm.weight"), ("dd_var", "head.bias")],
)
def test_missing_keys_are_named(golden, tmp_path, name, key):
    weights = load_file(golden.weights(name))
    del weights[key]
    save_file(weights, tmp_path / "broken.safetensors")
    with pytest.raises(mm.MMDecodeError, match=f"missing keys.*{key}"):
        load(golden, name, tmp_path / "broken.safetensors")


def test_a_nar_under_llamagens_name_is_a_nar(golden, tmp_path):
    torch.save({"module": load_file(golden.weights("nar_c2i"))}, tmp_path / "c2i_L_384.pt")
    picture = mm.load(tmp_path, heads=2, pixels=True, device="cpu").draw(1)
    assert (len(picture.tokens), picture.stats.passes) == (256, 31)


@pytest.fixture
def hub(golden, tmp_path, monkeypatch):
    """The repositories' files, with the buffers and encoders that the golden ones leave out."""
    var, code, student = (load_file(golden.weights(name)) for name in ("var", "code", "dd_var"))
    var |= {"attn_bias_for_masking": torch.zeros(1, 1, 91, 91), "blocks.2.attn.zero_k_bias": torch.zeros(32)}
    unused = dict.fromkeys(["encoder.conv_in.weight", "quant_conv.bias", "quantize.ema_vocab_hit_SV"], torch.zeros(1))
    raw = {key: -value for key, value in student.items()}
    files = {
        "FoundationVision/var/var_d16.pth": var,
        "FoundationVision/var/var_d20.pth": {"epoch": 3, "trainer": {"var_wo_ddp": var, "vae_local": unused}},
        "FoundationVision/var/vae_ch160v4096z32.pth": load_file(golden.weights("var_vae")) | unused,
        "FoundationVision/LlamaGen/vq_ds16_c2i.pt": {"model": load_file(golden.weights("llamagen_vq"))},
        "Zigeng/VAR_CoDe/drafter_4.pth": var,
        "Zigeng/VAR_CoDe/refiner_4.pth": code,
        "Zigeng/VAR_CoDe/refiner_3.pth": code,
        "microsoft/distilled_decoding/VAR-DD/var-d16.pth": {"trainer": {"var_wo_ddp": raw, "ema_parameters": student}},
        "microsoft/distilled_decoding/LlamaGen-DD/llamagen-B.pt": {
            "model": {"n_d_embed.weight": torch.zeros(1)},
            "ema": load_file(golden.weights("dd_llamagen")),
        },
    }
    for name, stored in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(stored, tmp_path / name)
    monkeypatch.setattr(
        checkpoints, "hf_hub_download", lambda repository, file, **hub: str(tmp_path / repository / file)
    )
    return tmp_path


def test_var_by_hub_name_and_path(golden, hub):
    expected = load(golden, "var").draw(1, seed=0).image.tobytes()
    for name in ("FoundationVision/var", "FoundationVision/var/var_d20.pth", hub / "FoundationVision/var/var_d16.pth"):
        assert mm.load(name, device="cpu").draw(1, seed=0).image.tobytes() == expected
    with pytest.raises(mm.MMDecodeError, match="heads does not apply"):
        mm.load("FoundationVision/var", heads=2)
    with pytest.raises(mm.MMDecodeError, match="needs its autoencoder"):
        mm.load(golden.weights("var"))


def test_a_tuned_pair_knows_its_scales_and_draws_only_together(golden, hub):
    io, large = golden.io("code"), mm.load("Zigeng/VAR_CoDe/drafter_4.pth", device="cpu")
    options = {"guidance": 2.5, "temperature": 0}
    picture = large.draw(int(io["labels"][0]), methods="varcode", **options)
    assert picture.tokens == io["greedy_tokens_n4"][0].tolist()
    for methods, message in [
        (None, "draws only as part of VARCoDe"),
        ("varcode:refiner=Zigeng/VAR_CoDe/refiner_3.pth", "tuned for scales=3, not 4"),
        ("varcode:refiner=Zigeng/VAR_CoDe/drafter_4.pth", "cannot be VARCoDe's refiner"),
    ]:
        with pytest.raises(mm.MMDecodeError, match=message):
            large.draw(1, methods=methods)


def test_a_refiner_is_fetched_like_its_drafter_and_must_share_its_autoencoder(golden, hub, monkeypatch):
    large, asked, download = mm.load("FoundationVision/var", cache_dir="mine"), [], checkpoints.hf_hub_download
    monkeypatch.setattr(checkpoints, "hf_hub_download", lambda *file, **own: asked.append(own) or download(*file))
    large.draw(1, methods="varcode")
    assert asked == [{"cache_dir": "mine"}]

    checkpoints.save(large.model, hub / "other", vae="vae.safetensors")
    changed(golden, "var_vae", hub / "other/vae.safetensors", **{"quantize.embedding.weight": torch.ones(64, 8)})
    with pytest.raises(mm.MMDecodeError, match="same autoencoder"):
        large.draw(1, methods=mm.VARCoDe(hub / "other"))


@pytest.mark.parametrize(
    ("name", "option"), [("dd_var", {"heads": 7}), ("dd_llamagen", {"sides": [1]}), ("nar_c2i", {"vae": "any.pt"})]
)
def test_an_option_that_would_do_nothing_is_refused(golden, name, option):
    with pytest.raises(mm.MMDecodeError, match=rf"{min(option)} (does not apply|out)"):
        load(golden, name, **option)


@pytest.mark.parametrize(("name", "file"), [("dd_var", ""), ("dd_llamagen", "/LlamaGen-DD/llamagen-B.pt")])
def test_students_use_their_averaged_weights(golden, hub, name, file):
    painter = mm.load(f"microsoft/distilled_decoding{file}", device="cpu", **STUDENTS[name][1])
    assert painter.draw(1, seed=0).tokens == load(golden, name).draw(1, seed=0).tokens
    with pytest.raises(mm.MMDecodeError, match="Give split= and restart="):
        mm.load("microsoft/distilled_decoding")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["var", "var_shared", "nar_c2i", *STUDENTS])
def test_half_precision_stays_close(golden, name, dtype):
    exact, half = load(golden, name), load(golden, name, dtype=dtype)
    assert getattr(torch, dtype) in {weight.dtype for weight in half.model.parameters()}
    assert half.draw(1, seed=0).image.size == exact.generator.size
    if name in STUDENTS:
        io = golden.io(name)
        theirs, ours = io["logits_1"], half.generator.predict(io["labels"], io["noise"], 0)[0]
    else:
        io = golden.io(name)
        forced = Forced(io["tokens"][0].tolist())
        half.draw(int(io["labels"][0]), temperature=0, methods=forced)
        theirs, ours = io["logits_cond"][0], forced.results()[0]
    assert (ours - theirs).norm() / theirs.norm() < 0.05
