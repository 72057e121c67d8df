import copy
import json
import re
from unittest import mock

import pytest
import torch

import mmdecode as mm
from mmdecode.cli import main
from mmdecode.speculative.checkpoint import Checkpoint
from mmdecode.training import online
from mmdecode.training.online import OnlineLearner
from tests.speculative import layouts
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*hardly ever right")

OPTIONS = {"max_new_tokens": 12, "progress": False}


@pytest.fixture
def records(tmp_path):
    """One photo, asked about again and again."""
    tiny.picture(0).save(tmp_path / "0.png")
    return [{"id": number, "image": str(tmp_path / "0.png")} for number in range(96)]


@pytest.fixture
def unhurried(monkeypatch):
    monkeypatch.setattr(online, "SHARE", 100.0)


def passes(lines):
    return sum(line["stats"]["passes"] for line in lines)


@pytest.mark.parametrize("layout", ["msd", "vispec", "specforge_defaults"])
def test_it_learns_and_the_answers_stay(layout, records, tmp_path, unhurried):
    vlm = tiny.vlm("llava")
    getattr(layouts, layout)(tmp_path / "drafter", vlm.model)
    method = mm.MSD(tmp_path / "drafter", nodes=6)
    before = copy.deepcopy(method.checkpoint.network.state_dict())
    learning = list(mm.run(records[:64], tmp_path / "a.jsonl", model=vlm, methods=method, learn=True, **OPTIONS))
    fixed = list(mm.run(records[:16], tmp_path / "b.jsonl", model=vlm, methods=method, **OPTIONS))
    assert [line["answer"] for line in learning[-16:]] == [line["answer"] for line in fixed]
    assert passes(learning[-16:]) < 0.8 * passes(fixed)
    assert passes(fixed) == passes(learning[:16])  # the caller's drafter is as it was
    torch.testing.assert_close(method.checkpoint.network.state_dict(), before, atol=0, rtol=0)


def test_worse_weights_are_never_used(records, tmp_path, unhurried, monkeypatch, capsys):
    monkeypatch.setattr(online, "_RATE", -3.0)  # uphill
    monkeypatch.setattr(torch.optim, "AdamW", lambda weights, *_, **more: torch.optim.Adam(weights))
    folder = tiny.drafter("llava", tmp_path / "drafter")
    options = {**OPTIONS, "progress": True, "learn": True, "save_drafter": tmp_path / "saved"}
    mm.run(records[:48], tmp_path / "a.jsonl", model=tiny.vlm("llava"), methods=mm.MSD(folder), **options)
    assert re.search("won 0 of [2-9] trials", capsys.readouterr().err)
    saved, given = (Checkpoint.load(str(own)).network.state_dict() for own in (tmp_path / "saved", folder))
    torch.testing.assert_close(saved, given, atol=0, rtol=0)


def test_it_keeps_to_its_share_of_the_time(records, tmp_path, monkeypatch):
    """On a simulated clock, where an answer takes 1, a step of training 0.6 and a trial 0.4."""
    spent = {"learn": 0.0, "_step": 0.0, "_try": 0.0}

    def timed(name, seconds):
        function = getattr(OnlineLearner, name)

        def call(*arguments):
            spent[name] += seconds
            return function(*arguments)

        monkeypatch.setattr(OnlineLearner, name, call)

    for name, seconds in {"learn": 1.0, "_step": 0.6, "_try": 0.4}.items():
        timed(name, seconds)
    monkeypatch.setattr(OnlineLearner, "clock", lambda: sum(spent.values()))
    method = mm.MSD(tiny.drafter("llava", tmp_path / "drafter"))
    mm.run(records, tmp_path / "a.jsonl", model=tiny.vlm("llava"), methods=method, learn=True, **OPTIONS)
    assert spent["_try"] and 0.04 < 1 - spent["learn"] / sum(spent.values()) <= 0.05


def test_the_command_saves_on_request_and_refuses_early(records, tiny_folder, tmp_path, unhurried, capsys):
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records[:40])))
    own, eagle = tiny.drafter("llava", tmp_path / "own"), tmp_path / "eagle"
    layouts.speculators(eagle, tiny.shared("llava")[0])

    def run(*arguments):
        common = ["run", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--max-new-tokens", 12]
        with pytest.raises(SystemExit) as stop:
            main([*map(str, [*common, *arguments])])
        return stop.value.code, " ".join(capsys.readouterr().err.split())

    for arguments, message in [
        (["--learn"], "needs one trained drafter"),
        (["-m", f"msd:path={own}", "--save-drafter", tmp_path / "new"], "Add --learn"),
        (["-m", f"msd:path={own}", "--learn", "--save-drafter", tmp_path], "holds neither this drafter"),
        (["-m", f"msd:path={own}", "--learn", "--save-drafter", tiny.drafter("llava", tmp_path / "other")], "neither"),
        (["-m", f"msd:path={own}", "--learn", "--save-drafter", tmp_path / "in.jsonl/new"], "Cannot write"),
        (["-m", f"msd:path={eagle}", "--learn", "--save-drafter", tmp_path / "new"], "only MSD's kind can be saved"),
    ]:
        code, error = run("--model", "no/such-model", *arguments)
        assert code == 2 and message in error
    code, error = run("--model", tiny_folder, "-m", f"msd:path={own}", "--learn", "--save-drafter", tmp_path / "new")
    assert code == 0 and "The drafter learnt for" in error
    saved, given = (Checkpoint.load(str(folder)).network for folder in (tmp_path / "new", own))
    assert not torch.equal(saved.fc.weight, given.fc.weight)

    # The same command resumes, from what was learnt.
    learnt = saved.fc.weight.clone()
    assert run("--model", tiny_folder, "-m", f"msd:path={own}", "--learn", "--save-drafter", tmp_path / "new")[0] == 0
    resumed = OnlineLearner([mm.MSD(own)], tiny.vlm("llava").adapter, tmp_path / "new")
    assert torch.equal(resumed.drafter.checkpoint.network.fc.weight, learnt)


def test_a_lack_of_memory_ends_only_the_learning(records, tmp_path, unhurried, monkeypatch, capsys):
    monkeypatch.setattr(OnlineLearner, "_step", mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    method = mm.MSD(tiny.drafter("llava", tmp_path / "drafter"))
    summary = mm.run(records[:40], tmp_path / "a.jsonl", model=tiny.vlm("llava"), methods=method, learn=True, **OPTIONS)
    assert not summary.failed and OnlineLearner._step.call_count == 1
    assert "stopped learning for lack of memory" in capsys.readouterr().err
