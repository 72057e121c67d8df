import json
import subprocess
import sys

import pytest
import torch

import mmdecode as mm
from mmdecode.adapters import adapt
from mmdecode.api import specs
from mmdecode.cli import main
from mmdecode.utils.terminal import printable
from tests.support import slow, tiny
from tests.support.calls import call


def stock_tokens(vlm, batch, count=12):
    return slow.new_tokens(vlm.model.generate(**batch, max_new_tokens=count), batch)[0]


def test_one_image_several_and_none(family):
    vlm = tiny.vlm(family)
    for question in tiny.QUESTIONS:
        answer = vlm.ask(*question, max_new_tokens=12)
        assert answer.tokens == stock_tokens(vlm, tiny.inputs(vlm.processor, [question]))
        assert answer.stats.new_tokens == answer.stats["passes"] == len(answer.tokens)
        assert 0 < answer.stats.first_token_seconds <= answer.stats.seconds


def test_a_conversation(family):
    vlm, first, second = tiny.vlm(family), tiny.picture(1), tiny.picture(2, (30, 60))
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief"}]},
        {"role": "user", "content": [{"type": "image", "image": first}, {"type": "text", "text": "What?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "A cat"}]},
        {"role": "user", "content": [{"type": "text", "text": "And"}, {"type": "image", "image": second}]},
    ]
    batch = vlm.processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert vlm.ask(None, messages, max_new_tokens=12).tokens == stock_tokens(vlm, batch)
    short = [{"role": "user", "content": "What?"}, {"role": "assistant", "content": "A cat"}, messages[3]]
    assert vlm.ask(first, short, system="Be brief", max_new_tokens=12).tokens == stock_tokens(vlm, batch)


def test_stream_joins_up_to_the_answer():
    vlm, options = tiny.vlm("llava"), {"max_new_tokens": 30, "methods": "ngram"}
    next(vlm.stream(tiny.picture(0), **options))  # abandoned
    stream = vlm.stream(tiny.picture(0), **options)
    assert torch.is_grad_enabled()
    pieces = list(stream)
    assert len(pieces) > 3
    assert "".join(pieces) == stream.answer.text == vlm.ask(tiny.picture(0), **options).text


def test_ask_many_encodes_a_recurring_image_once():
    vlm, prompts, encodings = tiny.vlm("llava"), ["A?", "Bee?", "Sea, then?"], []
    with vlm.model.model.vision_tower.register_forward_hook(lambda *_: encodings.append(1)):
        answers = vlm.ask_many(tiny.picture(0), prompts, max_new_tokens=8, batch_size=2)
    assert len(encodings) == 1
    assert [a.tokens for a in answers] == [vlm.ask(tiny.picture(0), p, max_new_tokens=8).tokens for p in prompts]
    with pytest.raises(mm.MMDecodeError, match="2 images and 3 prompts"):
        vlm.ask_many([tiny.picture(0)] * 2, prompts)


@pytest.mark.parametrize("size", [(1, 1), (3, 1), (9000, 3), (2, 700)], ids=str)
def test_extreme_shapes(family, size):
    answer = tiny.vlm(family).ask(tiny.picture(0, size), methods="vcd+fastv", max_new_tokens=3, min_new_tokens=3)
    assert len(answer.tokens) == 3 and answer.stats.visual_tokens_kept > 0


@pytest.mark.parametrize(("name", "side", "tokens"), [("idefics3", 32, (20, 4)), ("qwen2_5_vl", 16, (16, 4))])
def test_max_side(name, side, tokens):
    answers = [tiny.vlm(name).ask(tiny.picture(0, (64, 64)), max_side=cap, max_new_tokens=1) for cap in (None, side)]
    assert tuple(answer.stats.visual_tokens_kept for answer in answers) == tokens


def test_images_are_recovered_from_pixels(family):
    model, processor = tiny.shared(family)
    adapter, image = adapt(model, processor), tiny.picture(0, (64, 64) if family == "idefics3" else (32, 32))
    batch = tiny.inputs(processor, [([image], "?")])
    (visual,) = adapter.split(batch["input_ids"], None, batch)[0].images
    assert adapter.image(visual).tobytes() == image.tobytes()
    torch.testing.assert_close(adapter.with_image(visual, image).pixels, visual.pixels, atol=0.1, rtol=0)


def test_bad_prompts(family):
    vlm = tiny.vlm(family)
    with pytest.raises(mm.MMDecodeError, match="contains the placeholder"):
        vlm.ask(tiny.picture(0), f"What is {vlm.processor.image_token}?")
    with pytest.raises(mm.MMDecodeError, match="context holds 4,096"):
        vlm.ask(tiny.picture(0), "word " * 1000)
    with pytest.raises(mm.MMDecodeError, match="list of messages"):
        vlm.ask(tiny.picture(0), ["What?"])
    with pytest.raises(mm.MMDecodeError, match="only affects sampling"):
        vlm.ask(tiny.picture(0), top_p=0.9)


def test_specs():
    assert specs.resolve(["VCD: alpha=1e+0, noise-step=20+fastv"]) == [mm.VCD(alpha=1, noise_step=20), mm.FastV()]
    assert specs.parse("ngram:nodes=auto").nodes is None
    method = mm.VCD(alpha=0.25, beta=0.5)
    assert specs.parse(specs.spec(method)) == method


def cli(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code, *capsys.readouterr()


def test_ask_on_the_command_line(tiny_folder, tmp_path, capsys):
    tiny.picture(0).save(path := tmp_path / "a picture.png")
    common = (
        "ask",
        path,
        "-p",
        "What",
        "--prompt-template",
        "{prompt}?",
        "--model",
        tiny_folder,
        "--max-new-tokens",
        40,
    )
    expected = tiny.vlm("llava").ask(path, "What?", methods="vcd", seed=1, max_new_tokens=40)
    code, out, _ = cli(capsys, *common, "-m", "vcd", "--seed", 1, "--json")
    result = json.loads(out)
    assert (code, result["text"], result["tokens"]) == (0, expected.text, expected.tokens)
    assert result["stats"].keys() >= {"new_tokens", "passes", "seconds", "first_token_seconds", "runtime"}
    assert cli(capsys, *common, "-m", "vcd", "--seed", 1)[:2] == (0, expected.text + "\n")
    assert cli(capsys, *common, "--num-beams", 2)[0] == 0


def test_the_command_line_drafts_unless_it_cannot():
    assert [method.name for method in call(tiny.vlm("llava"), "vcd", draft=True).methods] == ["VCD", "NGram"]
    assert call(tiny.vlm("llava"), num_beams=3, draft=True).methods == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ask", "absent.jpg"], "does not exist"),
        (["ask", "-p", "Hi", "-m", "ngran"], "Did you mean 'ngram'"),
        (["ask", "-p", "Hi", "--device", "gpu"], "Unknown device"),
        (["ask", "-p", "Hi", "--dtype", "float8"], "Unknown dtype"),
        (["ask", "-p", "Hi", "--model", "./no/such/folder"], "Cannot load the model"),
        (["ask", "-p", "Hi", "--prompt-template", "Answer"], "has no {prompt}"),
        (["ask", "--max-new-tokens", "0"], "--max-new-tokens"),
        (["ask"], "Give an image"),
    ],
    ids=str,
)
def test_mistakes_exit_with_2(capsys, arguments, message):
    code, out, err = cli(capsys, *arguments)
    assert (code, out) == (2, "")
    assert message in err and "Traceback" not in err


def test_methods_are_listed_with_their_settings(capsys):
    code, out, _ = cli(capsys, "methods")
    assert code == 0 and "alpha=1.0, beta=0.1, noise_step=500" in out and "qwen2_5_vl" in out


def test_a_setting_with_a_default_factory_is_not_listed_as_required(tmp_path, capsys):
    (tmp_path / "listed.py").write_text(
        "from dataclasses import dataclass, field\n"
        "import mmdecode as mm\n"
        "@dataclass(frozen=True)\n"
        "class Listed(mm.Method):\n"
        "    scale: float\n"
        "    layers: list[int] = field(default_factory=lambda: [1, 2])\n"
    )
    code, out, _ = cli(capsys, "methods", f"{tmp_path}/listed.py:Listed")
    assert code == 0 and "scale=(required), layers=1/2" in out


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mmdecode", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "ask" in done.stdout
    assert " torch\n" not in done.stderr and " typer\n" in done.stderr


def test_control_characters_stay_text():
    assert printable("a\x1b[2Jb\r\n\tc") == "a\\x1b[2Jb\\r\n\tc"


def test_whole_settings_take_whole_floats_and_refuse_the_rest():
    assert repr(mm.Jacobi(window=8.0).window) == "8" and mm.NGram(capacity=float("inf")).table.capacity > 10**99
    for value in (8.5, True, float("nan"), 10**400, "8"):
        with pytest.raises(mm.MMDecodeError, match="must be a whole number"):
            mm.NGram(nodes=value)
