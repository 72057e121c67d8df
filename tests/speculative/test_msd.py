import json
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

import mmdecode as mm
from mmdecode.core.drafts import Guess
from mmdecode.speculative import msd
from mmdecode.speculative.checkpoint import Checkpoint
from mmdecode.speculative.network import Network, Shape
from tests.support import slow, tiny


def published(folder, family):
    """A random drafter with the keys and config of the authors' checkpoints."""
    model, qwen = tiny.shared(family)[0], family.startswith("qwen")
    shapes = {"fc.weight": (64, 128), "fc.bias": (64,), "layers.0.post_attention_layernorm.weight": (64,)}
    for name, shape in {"q": (64, 64), "k": (32, 64), "v": (32, 64), "o": (64, 64)}.items():
        shapes[f"layers.0.self_attn.{name}_proj.weight"] = shape
        if qwen and name != "o":
            shapes[f"layers.0.self_attn.{name}_proj.bias"] = shape[:1]
    for name, shape in {"gate": (80, 64), "up": (80, 64), "down": (64, 80)}.items():
        shapes[f"layers.0.mlp.{name}_proj.weight"] = shape
    if qwen:
        shapes["layers.0.input_layernorm.weight"] = (64,)
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(shape, generator=generator) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    weights["embed_tokens.weight"] = model.get_input_embeddings().weight.detach()[:-3].half()  # a shorter table
    weights["layers.0.self_attn.rotary_emb.inv_freq"] = torch.zeros(8)
    folder.mkdir(exist_ok=True)
    torch.save(weights, folder / "pytorch_model.bin")
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = {"model_type": "qwen2_vl" if qwen else "llava", "rms_norm_eps": 1e-5, "rope_theta": 500.0, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return weights


def reference_layer(w, inputs):
    """The drafter's layer, written out. `inputs` is [T, 64]."""

    def norm(x, name):
        return F.rms_norm(x, (64,), w[name], 1e-5) if name in w else x

    def project(x, name):
        return F.linear(x, w[f"layers.0.{name}_proj.weight"], w.get(f"layers.0.{name}_proj.bias"))

    x = norm(inputs, "layers.0.input_layernorm.weight")
    q, k, v = (project(x, f"self_attn.{name}").view(len(x), -1, 16).transpose(0, 1) for name in "qkv")
    turn = torch.polar(torch.ones(len(x), 8), torch.arange(len(x))[:, None] * 500.0 ** (-torch.arange(8) / 8))
    q, k = (torch.view_as_real(torch.complex(*part.chunk(2, -1)) * turn).flatten(2) for part in (q, k))
    weights = q @ k.repeat_interleave(2, 0).mT / 4 + torch.full((len(x), len(x)), -torch.inf).triu(1)
    hidden = inputs + project(
        (weights.softmax(-1) @ v.repeat_interleave(2, 0)).transpose(0, 1).flatten(1), "self_attn.o"
    )
    x = norm(hidden, "layers.0.post_attention_layernorm.weight")
    return hidden + project(F.silu(project(x, "mlp.gate")) * project(x, "mlp.up"), "mlp.down")


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl"])
def test_drafts_equal_a_slow_version_of_the_paper(name, tmp_path, monkeypatch):
    w, (model, processor), drafts = published(tmp_path, name), tiny.shared(name), []
    batch, grow = tiny.inputs(processor), msd.grow

    def spy(follower, rows, *arguments):
        drafts.append((list(rows[0].tokens), (result := grow(follower, rows, *arguments))[0]))
        return result

    monkeypatch.setattr(msd, "grow", spy)
    output = mm.generate(model, **batch, methods=mm.MSD(tmp_path, nodes=40, top_k=1, depth=3), max_new_tokens=12)
    assert torch.equal(output, model.generate(**batch, max_new_tokens=12))
    assert len(drafts) > 4
    for tokens, guesses in drafts:
        states = slow.forward(model, batch, tokens, output_hidden_states=True).hidden_states
        embeds, last = states[0][0], states[-1][0]
        visual = torch.tensor([*batch["input_ids"][0].tolist(), *tokens]) == model.config.image_token_id
        slots = F.linear(torch.cat([embeds[1:], last[:-1]], 1), w["fc.weight"], w["fc.bias"])
        slots = torch.where(visual[1:, None], embeds[1:], slots)
        chain = []
        for _ in range(3):
            state = reference_layer(w, slots)[-1]
            chain.append(int(model.lm_head(state).argmax()))
            fed = torch.cat([model.get_input_embeddings().weight[chain[-1]], state])
            slots = torch.cat([slots, F.linear(fed, w["fc.weight"], w["fc.bias"])[None]])
        assert [Guess(parent, token, 0) for parent, token, _ in guesses] == [
            Guess(parent, token, 0) for parent, token in enumerate(chain, -1)
        ]


@pytest.mark.parametrize("search", [{}, {"do_sample": True}], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    ("methods", "visual"), [([], "raw"), (["vcd", "fastv"], "pooled"), (["vcd"], "absent")], ids=str
)
def test_output_is_unchanged(family, methods, visual, search, tmp_path):
    model, processor = tiny.shared(family)
    tiny.drafter(family, tmp_path)
    batch, options = tiny.inputs(processor, tiny.QUESTIONS), {"max_new_tokens": 16, "seed": 2, **search}
    plain = mm.generate(model, **batch, methods=methods, **options)
    for drafters in ([mm.MSD(tmp_path, 24, visual)], [f"msd:path={tmp_path}", "ngram"]):
        assert torch.equal(mm.generate(model, **batch, methods=[*methods, *drafters], **options), plain)


def test_visual_modes():
    network, (embeds, states) = Network(Shape(64, 96, 4, 2, 16, 1e-5, 1e4)), torch.randn(2, 60, 64)
    visual = (torch.arange(60) >= 5) & (torch.arange(60) < 55)
    raw, pooled, absent = (network.slots(embeds, states, visual, mode) for mode in ("raw", "pooled", "absent"))
    assert torch.equal(raw[4:54], embeds[5:55])
    assert torch.equal(absent, torch.cat([raw[:4], raw[54:]]))
    assert len(pooled) == 9 + 32 and torch.equal(torch.cat([pooled[:4], pooled[36:]]), absent)
    sizes = torch.linalg.lstsq(pooled[4:36].T, embeds[5:55].sum(0)).solution  # means times group sizes add up
    assert sizes.round().sum() == 50 and torch.allclose(sizes, sizes.round(), atol=1e-3)


class Trap:
    def __reduce__(self):
        return print, ("executed",)


def test_wrong_checkpoints_are_refused(tmp_path, capsys):
    weights = published(tmp_path, "llava")
    with pytest.raises(mm.MMDecodeError, match="made for another model"):
        tiny.vlm("qwen2_5_vl").ask(tiny.picture(0), methods=mm.MSD(tmp_path))
    missing = {name: value for name, value in weights.items() if name != "fc.bias"}
    for content, message in [
        (missing, "fc.bias"),
        ({**weights, "extra": torch.ones(1)}, "extra"),
        (Trap(), "Cannot load"),
    ]:
        torch.save(content, tmp_path / "pytorch_model.bin")
        with pytest.raises(mm.MMDecodeError, match=message):
            tiny.vlm("llava").ask(tiny.picture(0), methods=mm.MSD(tmp_path))
    assert "executed" not in capsys.readouterr().out
    with pytest.raises(mm.MMDecodeError, match="neither a folder nor on the hub"):
        tiny.vlm("llava").ask(tiny.picture(0), methods="msd:path=./no/such/folder")


def test_a_version_1_drafter_opens(tmp_path):
    """Written here as the manual describes it, so that a change to the writer cannot hide one to the reader."""
    weights = published(tmp_path, "llava")
    (folder := tmp_path / "own").mkdir()
    sizes = {"hidden_size": 64, "intermediate_size": 80, "heads": 4, "kv_heads": 2, "head_size": 16}
    modes = {"input_norm": False, "qkv_bias": False, "visual": "raw", "decoupled": True}
    settings = {"shape": {**sizes, **modes, "epsilon": 1e-5, "rope_theta": 1e4}, "about": {"model": "tiny"}}
    tensors = {
        name: weight.bfloat16() for name, weight in weights.items() if "embed" not in name and "rotary" not in name
    }
    extras = {"signature": weights["embed_tokens.weight"][32:64].detach().clone(), "vocabulary": torch.arange(20, 60)}
    save_file(tensors | extras, folder / "drafter.safetensors")
    for version in (2, 1):
        (folder / "drafter.json").write_text(json.dumps({"format": "mmdecode-drafter", "version": version, **settings}))
        with pytest.raises(mm.MMDecodeError, match="version 2") if version == 2 else nullcontext():
            tiny.vlm("llava").ask(tiny.picture(0), methods=(method := mm.MSD(folder, nodes=4)), max_new_tokens=4)
    torch.testing.assert_close(method.checkpoint.network.state_dict(), tensors)
    for name, value in {"heads": 0, "hidden_size": 64.0, "epsilon": "x", "visual": "x", "decoupled": "false"}.items():
        damaged = {"format": "mmdecode-drafter", "version": 1, "about": {}, "shape": {**settings["shape"], name: value}}
        (folder / "drafter.json").write_text(json.dumps(damaged))
        with pytest.raises(mm.MMDecodeError, match=f"its {name} cannot be"):
            Checkpoint.load(str(folder))
