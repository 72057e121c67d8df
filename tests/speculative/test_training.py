import json
import subprocess
import sys
import time

import pytest
import torch

import mmdecode as mm
from mmdecode.cli import main
from mmdecode.core.noise import derive
from mmdecode.speculative.checkpoint import Checkpoint
from tests.support import batch, tiny


@pytest.fixture
def images(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for number in range(10):
        tiny.picture(number).save(folder / f"{number}.png")
    (folder / "broken.jpg").write_bytes(b"no image")
    return folder


@pytest.mark.parametrize("methods", [[], ["vcd:alpha=3,beta=0"]], ids=["plain", "guided"])
def test_training_learns_the_models_text(images, tmp_path, methods):
    vlm, options = tiny.vlm("llava"), {"max_new_tokens": 24, "methods": methods}
    mm.train_drafter(images, tmp_path / "out", model=vlm, prompts=["What?"], epochs=160, sampled=0, **options)
    options["methods"] = [*methods, mm.MSD(tmp_path / "out", nodes=8)]
    seeds = [derive(0, f"{number}.png") for number in range(10)]
    answers = vlm.ask_many([images / f"{number}.png" for number in range(10)], "What?", seed=seeds, **options)
    assert sum(a.stats.new_tokens for a in answers) > 1.6 * sum(a.stats.passes for a in answers)


def rate(answers):
    return sum(own.stats.new_tokens - 1 for own in answers) / sum(own.stats.passes - 1 for own in answers)


def test_sampled_answers_teach_it_sampled_text(images, tmp_path):
    vlm, rates = tiny.vlm("llava"), []
    for share in (0, 1):
        folder = tmp_path / str(share)
        mm.train_drafter(images, folder, model=vlm, prompts=["What?"] * 4, epochs=40, sampled=share, max_new_tokens=24)
        options = {"temperature": 1.0, "seed": 99, "max_new_tokens": 24, "methods": mm.MSD(folder, nodes=8)}
        rates.append(rate(vlm.ask_many([tiny.picture(number) for number in range(10)] * 3, "What?", **options)))
    assert rates[1] > rates[0] + 0.1


@pytest.mark.parametrize("heads", ["medusa", "flash", "hydra"])
def test_heads_learn_several_levels(images, tmp_path, heads):
    vlm, options = tiny.vlm("llava"), {"max_new_tokens": 24}
    mm.train_drafter(
        images, tmp_path / "out", model=vlm, prompts=["What?"], epochs=200, sampled=0, heads=heads, **options
    )
    photos = [images / f"{number}.png" for number in range(10)]
    plain = vlm.ask_many(photos, "What?", **options)
    one, several = (
        vlm.ask_many(photos, "What?", methods=mm.MSD(tmp_path / "out", 8, depth=depth), **options) for depth in (1, 6)
    )
    assert [own.tokens for own in several] == [own.tokens for own in plain]
    assert rate(several) > rate(one) + 0.15 > 1.45


def test_a_plug_in_may_use_the_name_key_for_something_else(images, tmp_path):
    class Keyed(mm.Guide):
        def key(self, token):
            return token + 1

        def guide(self, scores, evidence):
            return scores

    options = {"prompts": ["What?"], "epochs": 1, "max_new_tokens": 4, "limit": 2}
    mm.train_drafter(images, tmp_path / "out", model=tiny.vlm("llava"), methods=Keyed(), **options)
    assert tiny.vlm("llava").ask(None, "Hi", methods=mm.MSD(tmp_path / "out"), max_new_tokens=2).tokens


def test_the_command_resumes_after_a_kill(images, tiny_folder, tmp_path, capsys):
    output, progress = tmp_path / "out", tmp_path / "out/training/progress.json"
    arguments = ["train-drafter", str(images), "-o", str(output), "--model", tiny_folder, "-p", "What?", "--json"]
    arguments += ["--max-new-tokens", "12", "--epochs", "120"]

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return stop.value.code, *capsys.readouterr()

    with subprocess.Popen([sys.executable, "-m", "mmdecode", *arguments], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (progress.exists() and "step" in json.loads(progress.read_text())):
            time.sleep(0.01)
        process.kill()
    assert 0 < json.loads(progress.read_text())["done"] < 1
    shards = {path: path.stat().st_mtime_ns for path in output.glob("training/answers-*")}
    code, out, _ = run(*arguments)
    assert code == 0 and json.loads(out)["tokens_per_pass"] >= 1
    assert shards == {path: path.stat().st_mtime_ns for path in output.glob("training/answers-*")}

    arguments[3] = str(tmp_path / "unbroken")
    assert run(*arguments)[0] == 0
    resumed, unbroken = (Checkpoint.load(str(folder)).network.state_dict() for folder in (output, arguments[3]))
    torch.testing.assert_close(resumed, unbroken)
    code, _, err = run(*arguments, "--visual", "absent")
    assert code == 2 and "other settings (visual)" in err
    assert run("train-drafter", str(images), "-o", str(images))[0] == 2


def test_two_processes_share_the_work(images, tiny_folder, tmp_path):
    launch, variables = batch.accelerate()
    arguments = ["train-drafter", images, "-o", tmp_path / "out", "--model", tiny_folder, "-p", "What?", "--json"]
    command = [sys.executable, *launch, "-m", "mmdecode", *arguments, "--device=cpu", "--max-new-tokens=12"]
    done = subprocess.run([*command, "--epochs=64"], capture_output=True, env=batch.environment(**variables))
    assert done.returncode == 0, done.stderr.decode()
    (line,) = [line for line in done.stdout.splitlines() if line.startswith(b"{")]
    assert json.loads(line)["tokens_per_pass"] >= 1
    assert len(list(tmp_path.glob("out/training/answers-*"))) == 3
    # At most 7 images are learnt from, in steps of 8 answers per process.
    assert json.loads((tmp_path / "out/training/progress.json").read_text())["step"] in (24, 28)
