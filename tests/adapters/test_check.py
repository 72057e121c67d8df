import json
from dataclasses import replace

import pytest
import torch

import mmdecode as mm
from mmdecode.adapters import families
from mmdecode.adapters.gemma3 import Gemma3
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.cli import main
from mmdecode.core.tree import Tree
from tests.support import generators, tiny

QUICK = {"max_new_tokens": 8, "speed": False}


def failed(report):
    return {finding.name for finding in report.findings if finding.result == "FAILED"}


@pytest.mark.parametrize("name", sorted(tiny.EVERY_BUILDER))
def test_every_family_passes(name):
    report = mm.check(tiny.vlm(name), tiny.picture(0), **QUICK)
    assert report.ok and len(report.findings) >= 6, report


@pytest.mark.parametrize(
    ("name", "refused"),
    [("granite4_vision", ["tiledrop"]), ("fast_vlm", ["patchmerge", "tiledrop"])],
    ids=["granite4_vision", "fast_vlm"],
)
def test_every_method_runs_on_the_least_usual_families(name, refused):
    report = mm.check(tiny.vlm(name), tiny.picture(0), all_methods=True, max_new_tokens=2, speed=False)
    assert [finding.name for finding in report.findings if finding.result != "ok"] == refused, report


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_rounding_is_no_failure(family, dtype):
    model, processor = tiny.build(family)
    report = mm.check(mm.wrap(model.to(dtype), processor), tiny.picture(0), max_new_tokens=32, speed=False)
    assert report.ok, report


def test_it_finds_the_faults_of_an_adapter(monkeypatch):
    monkeypatch.setattr(VisionAdapter, "registry", dict(families()))

    class Careless(Gemma3):
        model_types = ("gemma3",)

        def arrange(self, layout, prompt):
            return layout

        def with_canvas(self, visual, canvas):
            return replace(visual, source=None)

    expected = {"Equals stock generate", "The same in a left-padded batch", "Pixels and boxes"}
    assert failed(mm.check(tiny.vlm("gemma3"), **QUICK)) == expected


def test_it_finds_a_fault_in_drafting(monkeypatch):
    visibility = Tree.visibility
    monkeypatch.setattr(Tree, "visibility", lambda *arguments: visibility(*arguments) | True)
    assert failed(mm.check(tiny.vlm("llava"), **QUICK)) == {"Drafting changes nothing", "The same under VCD"}


def test_an_image_generator():
    report = mm.check(generators.llamagen(grid=4))
    assert report.ok and [len(group) for group in report.timings] == [2]
    assert "16 of 16 tokens equal" in str(report)


def test_the_command(tiny_folder, capsys, monkeypatch):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["check", "--model", tiny_folder, "--max-new-tokens", "4", *arguments])
        return stop.value.code, capsys.readouterr().out

    code, out = run("-m", "deco+fastv+ngram", "--all-methods", "--json")
    report = json.loads(out)
    results = {finding["name"]: finding["result"] for finding in report["findings"]}
    assert code == 0 and (results["DeCo+FastV+NGram"], results["opera"], results["tiledrop"]) == ("ok", "ok", "refused")
    assert [timing["peak_bytes"] > 1e8 for timing in report["timings"][0]] == [True] * 5
    assert run("-m", "tiledrop")[0] == run("missing.jpg")[0] == 2
    monkeypatch.setattr(VisionAdapter, "embed", lambda *_: 1 / 0)
    code, out = run("--no-speed")
    assert code == 1 and "| It runs | FAILED | ZeroDivisionError" in out and "torch 2." in out
