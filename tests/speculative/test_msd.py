import copy
import json
import pickle
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import mmdecode as mm
from mmdecode.speculative.checkpoint import Checkpoint
from mmdecode.speculative.network import Network, Shape
from tests.speculative import layouts
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*hardly ever right")


def published(folder, family):
    return layouts.msd(folder, tiny.shared(family)[0]).weights


@pytest.mark.parametrize("search", [{}, {"do_sample": True}], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    ("methods", "visual"), [([], "raw"), (["vcd", "fastv"], "pooled"), (["vcd"], "absent")], ids=str
)
@pytest.mark.pairwise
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
    for version in (3, 1):
        (folder / "drafter.json").write_text(json.dumps({"format": "mmdecode-drafter", "version": version, **settings}))
        with pytest.raises(mm.MMDecodeError, match="version 3") if version == 3 else nullcontext():
            tiny.vlm("llava").ask(tiny.picture(0), methods=(method := mm.MSD(folder, nodes=4)), max_new_tokens=4)
    torch.testing.assert_close(method.checkpoint.network.state_dict(), tensors)
    for name, value in {"heads": 0, "hidden_size": 64.0, "epsilon": "x", "visual": "x", "decoupled": "false"}.items():
        damaged = {"format": "mmdecode-drafter", "version": 1, "about": {}, "shape": {**settings["shape"], name: value}}
        (folder / "drafter.json").write_text(json.dumps(damaged))
        with pytest.raises(mm.MMDecodeError, match=f"its {name} cannot be"):
            Checkpoint.load(str(folder))


@pytest.mark.parametrize(
    "ids", [torch.arange(9).int(), torch.arange(9.0), torch.arange(-1, 8), torch.arange(0)], ids=str
)
def test_a_damaged_vocabulary_is_refused(ids, tmp_path):
    checkpoint = Checkpoint.load(tiny.drafter("llava", tmp_path / "good"))
    replace(checkpoint, vocabulary=ids).save(tmp_path / "bad")
    with pytest.raises(mm.MMDecodeError, match="no list of 64-bit token ids"):
        Checkpoint.load(str(tmp_path / "bad"))


def test_a_used_drafter_can_be_sent_to_a_worker(tmp_path):
    vlm, method = tiny.vlm("llava"), mm.MSD(tiny.drafter("llava", tmp_path), nodes=4)
    first = vlm.ask(tiny.picture(0), methods=method, max_new_tokens=5)
    for other in (pickle.loads(pickle.dumps(method)), copy.deepcopy(method)):
        assert vlm.ask(tiny.picture(0), methods=other, max_new_tokens=5).tokens == first.tokens
