"""`fast` and the precisions as users give them: to `mm.wrap`, `mm.load`, the commands and runs."""

import gc
import json
import weakref

import pytest
import torch
from transformers import ImageGPTConfig

import mmdecode as mm
from mmdecode.cli import main
from mmdecode.core.approximation import EXACT
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.errors import UnsupportedError
from mmdecode.runner.kernels import packing
from tests.fast.conftest import error
from tests.support import generators, tiny


@pytest.mark.parametrize("family", sorted(tiny.EVERY_BUILDER))
def test_it_takes_what_each_family_allows(family):
    exact, fast = tiny.vlm(family), mm.wrap(*tiny.shared(family), fast=True)
    before, answer, after = (vlm.ask(*tiny.QUESTIONS[0], max_new_tokens=4) for vlm in (exact, fast, exact))
    assert answer.stats.approximation == str(fast.approximation)
    if before.stats.runtime == "tuned/native" and getattr(exact.adapter.decoder.config, "head_dim", 16) % 16 == 0:
        assert answer.stats.runtime == "tuned/int8"
    assert fast.approximation.patch_keep == 1  # which is known to be safe only on SmolVLM's real encoder
    assert (after.tokens, after.stats.approximation) == (before.tokens, "exact")


def test_each_part_can_be_set_alone():
    def chosen(**options):
        approximation = mm.wrap(*tiny.shared("llava"), **options).approximation
        return approximation.encoder_precision, approximation.decoder_precision

    assert chosen() == chosen(encoder_precision="float32", decoder_precision="exact") == (None, None)
    assert chosen(encoder_precision="bfloat16") == ("bfloat16", None)
    assert chosen(decoder_precision="auto") == chosen(fast=True, encoder_precision="exact") == (None, "int8")
    assert chosen(fast=True, encoder_precision="int8", decoder_precision="exact") == ("int8", None)


def test_the_decoder_stays_exact_where_a_copy_would_not_fit(monkeypatch):
    monkeypatch.setattr(packing, "available_memory", lambda: 1000)
    assert mm.wrap(*tiny.build("llava"), fast=True).approximation.decoder_precision is None


def test_it_chooses_again_when_the_model_is_changed():
    vlm = mm.wrap(*tiny.build("llava"), decoder_precision="auto")
    assert vlm.approximation.decoder_precision == "int8"
    assert mm.wrap(vlm.adapter, decoder_precision="exact").approximation == EXACT
    with vlm.model.get_decoder().layers[0].register_forward_hook(lambda *_: None):
        assert vlm.ask(*tiny.QUESTIONS[0], max_new_tokens=1).stats.runtime == "portable"
    assert vlm.approximation.decoder_precision == "int8"
    vlm.model.bfloat16()
    assert vlm.approximation == EXACT


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llava", {"encoder_precision": "int4"}, "encoder_precision.*int8"),
        ("llava", {"decoder_precision": "bfloat16"}, "decoder_precision.*int8"),
        ("llava", {"fast": "no"}, "True or False"),
        ("fast_vlm", {"encoder_precision": "int8"}, "convolutional.*'auto'"),
        ("gemma3", {"decoder_precision": "int8"}, "Llama-shaped.*'auto'"),
    ],
    ids=["encoder", "decoder", "fast", "no transformer", "not tuned"],
)
def test_refusals(family, options, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        mm.wrap(*tiny.shared(family), **options)


def test_a_generator_must_be_in_float32_if_that_is_asked_for():
    generator = generators.llamagen().generator
    assert mm.wrap(generator, decoder_precision="float32").generator is generator
    generator.model.bfloat16()
    with pytest.raises(mm.MMDecodeError, match="loaded with dtype='float32'"):
        mm.wrap(generator, decoder_precision="float32")


def test_bad_options_are_refused_before_loading(tmp_path):
    ImageGPTConfig().save_pretrained(tmp_path)  # with no weights, whose lack would be the error
    with pytest.raises(UnsupportedError, match="for answering"):
        mm.load(tmp_path, fast=True)
    with pytest.raises(mm.MMDecodeError, match="encoder_precision"):
        mm.load("/no/such/model", encoder_precision="int4")
    with pytest.raises(UnsupportedError, match="for answering"):
        mm.load(tmp_path, makes="image", fast=True)
    with pytest.raises(mm.MMDecodeError, match="for answering"):
        mm.load("FoundationVision/var", encoder_precision="int8")


def test_the_rounded_copies_die_with_the_model():
    vlm = mm.wrap(*tiny.build("llava"), fast=True, encoder_precision="int8")
    vlm.ask(*tiny.QUESTIONS[0], methods="patchmerge", max_new_tokens=2)
    rounded = [weakref.ref(module) for module in vlm.model.modules() if module in packing._packs]
    del vlm
    gc.collect()
    assert len(rounded) > 7
    assert not any(module() for module in rounded)


def test_check_is_for_exact_models():
    with pytest.raises(mm.MMDecodeError, match="without fast"):
        mm.check(mm.wrap(*tiny.shared("llava"), decoder_precision="int8"))


def test_a_memory_serves_one_way_of_encoding():
    memory = EncoderCache()
    tiny.vlm("llava").ask(*tiny.QUESTIONS[0], memory=memory, max_new_tokens=1)
    with pytest.raises(mm.MMDecodeError, match="runs otherwise"):
        mm.wrap(*tiny.shared("llava"), encoder_precision="int8").ask(*tiny.QUESTIONS[0], memory=memory)


def test_ask_says_what_it_chose(tiny_folder, tmp_path, capsys):
    tiny.picture(0).save(photo := tmp_path / "a.png")
    arguments = ["--model", tiny_folder, "--max-new-tokens", "3", "--device", "cpu", "--json"]
    with pytest.raises(SystemExit, match="0"):
        main(["ask", str(photo), *arguments, "--fast", "--encoder-precision", "bfloat16"])
    output, told = capsys.readouterr()
    assert json.loads(output)["stats"]["approximation"] == "bfloat16 encoder (torch), int8 decoder"
    assert "Running as: bfloat16 encoder (torch), int8 decoder." in told


def test_an_audit_says_what_it_chose(tiny_folder, tmp_path, capsys):
    tiny.picture(0).save(photo := tmp_path / "a.png")
    with pytest.raises(SystemExit, match="0"):
        main(["audit", str(photo), "--caption", "A cat.", "--model", tiny_folder, "--device", "cpu", "--fast"])
    assert "Running as: " in capsys.readouterr().err


def test_a_manifest_records_it_and_a_resume_must_match(tiny_folder, tmp_path):
    tiny.picture(0).save(photo := tmp_path / "a.png")
    records, output = [{"image": photo, "question": text} for text in "AB"], tmp_path / "out.jsonl"
    fast, common = {"fast": True, "encoder_precision": "int8"}, {"max_new_tokens": 3, "progress": False}
    mm.run(records, output, model=tiny_folder, limit=1, **fast, **common)
    path = tmp_path / "out.jsonl.manifest.json"
    manifest = json.loads(path.read_text())
    assert manifest["settings"].items() >= fast.items()
    assert manifest["model"]["approximation"].items() >= {"encoder_precision": "int8", "patch_keep": 1.0}.items()

    with pytest.raises(mm.MMDecodeError, match="fast was true"):
        mm.run(records, output, model=tiny_folder, **common)
    with pytest.raises(mm.MMDecodeError, match=r"mm\.wrap"):
        mm.run(records, output, model=tiny.vlm("llava"), fast=True)
    elsewhere = json.loads(path.read_text())
    elsewhere["model"]["approximation"]["encoder_kernel"] = "another processor's"
    path.write_text(json.dumps(elsewhere))
    with pytest.raises(mm.MMDecodeError, match="approximation was"):
        mm.run(records, output, model=tiny_folder, **fast, **common)

    path.write_text(json.dumps(manifest))
    assert mm.run(records, output, model=mm.load(tiny_folder, **fast), **common).resumed == 1


@torch.no_grad()
def test_on_real_weights(smolvlm, photos):
    fast = mm.wrap(smolvlm.model, smolvlm.processor, fast=True, encoder_precision="int8")
    assert fast.approximation.patch_keep < 1
    (visual,) = smolvlm.prompt(photos[0], max_side=512).images
    rounded = mm.wrap(smolvlm.model, smolvlm.processor, encoder_precision="int8").adapter.features(visual)
    assert error(rounded.embeds, smolvlm.adapter.features(visual).embeds) < 0.15

    options = {"max_side": 512, "max_new_tokens": 24}
    (together, _), alone = fast.ask_many(photos[:2], **options), fast.ask(photos[0], methods="ngram", **options)
    assert together.tokens == alone.tokens
    assert "kitchen" in alone.text


@pytest.mark.gpu
def test_on_a_gpu(family):
    model, processor = tiny.build(family)
    fast, exact = mm.wrap(model.cuda(), processor, fast=True), mm.wrap(model, processor)
    assert str(fast.approximation) == "bfloat16 encoder (torch)"
    (visual,) = exact.prompt(*tiny.QUESTIONS[0]).images
    with torch.no_grad():
        assert 1e-4 < error(fast.adapter.features(visual).embeds, exact.adapter.features(visual).embeds) < 0.02
    with pytest.raises(UnsupportedError, match="cuda"):
        mm.wrap(model, processor, encoder_precision="int8")
