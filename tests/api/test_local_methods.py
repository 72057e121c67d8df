import json
import subprocess
import sys
from pathlib import Path

import pytest

import mmdecode as mm
from mmdecode.api import local_methods, specs
from tests.support import batch, tiny

SOURCE = """\
from __future__ import annotations
from dataclasses import dataclass
import mmdecode as mm

TOKEN = 40

@dataclass(frozen=True)
class Mine(mm.Guide):
    alpha: float = 0.0

    def guide(self, scores, evidence):
        scores = scores.clone()
        scores[..., TOKEN] += self.alpha
        return scores
"""
WITH_NEIGHBOUR = SOURCE.replace("TOKEN = 40", "from local_tokens import TOKEN\nimport local_tokens")


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(SOURCE)
    return Path("mine.py")


def test_it_joins_other_specs_and_guides(tmp_path):
    Path("a+b").mkdir()
    Path("a+b/other.py").write_text(SOURCE)
    text = (
        f"vcd:alpha=1e+1+./mine.py:Mine:alpha=2+mine.py:Mine+{tmp_path}/mine.py:Mine+./a+b/other.py:Mine:alpha=3+fastv"
    )
    found = specs.resolve(text)
    assert [own.name for own in found] == ["VCD", *["Mine"] * 4, "FastV"]
    assert [own.alpha for own in found[:5]] == [10, 2, 0, 0, 3] and found[2] == found[3]
    answer = tiny.vlm("llava").ask(tiny.picture(0), methods="./mine.py:Mine:alpha=1000", max_new_tokens=3)
    assert list(answer.tokens) == [40] * 3


def test_an_edit_never_resumes_old_answers(mine, tmp_path):
    tiny.picture(0).save("0.png")
    questions = [{"image": "0.png", "text": "Is there a cat?", "label": "yes"}]
    settings = {"model": tiny.vlm("llava"), "max_new_tokens": 2, "progress": False}
    spec = "./mine.py:Mine:alpha=1000"

    def compared():
        return batch.read(mm.compare("pope", questions, spec, "out", controls=False, **settings)["sets"][1]["answers"])

    before = compared()
    assert [mm.run(questions, "a.jsonl", methods=spec, **settings).resumed for _ in range(2)] == [0, 1]
    mine.write_text(SOURCE.replace("40", "41"))  # of the same size, and perhaps in the same second
    with pytest.raises(mm.MMDecodeError, match="other settings"):
        mm.run(questions, "a.jsonl", methods=spec, **settings)
    assert compared()[0]["answer"] != before[0]["answer"]
    mine.write_text(f"# Only a comment is new.\n{SOURCE}")
    assert compared() == before


def test_each_file_imports_its_own_neighbours():
    path = list(sys.path)
    for token in (50, 51):
        Path(f"{token}").mkdir()
        Path(f"{token}/mine.py").write_text(WITH_NEIGHBOUR)
        Path(f"{token}/local_tokens.py").write_text(f"TOKEN = {token}")
        assert specs.parse(f"{token}/mine.py:Mine").guide.__globals__["TOKEN"] == token
    assert sys.path == path


def test_a_worker_needs_neither_the_file_nor_its_neighbours(mine):
    cloudpickle = pytest.importorskip("cloudpickle")  # as Ray's copy of it
    mine.write_text(WITH_NEIGHBOUR.replace("[..., TOKEN]", "[..., local_tokens.TOKEN]"))
    Path("local_tokens.py").write_text("TOKEN = 1")
    method = specs.parse("./mine.py:Mine:alpha=2")
    for module in local_methods.modules():
        cloudpickle.register_pickle_by_value(module)
    script = "import pickle, sys, torch; print(pickle.load(sys.stdin.buffer).guide(torch.zeros(2), None).tolist())"
    Path("elsewhere").mkdir()
    options = {"input": cloudpickle.dumps(method), "cwd": "elsewhere", "env": batch.environment()}
    assert subprocess.check_output([sys.executable, "-c", script], **options).strip() == b"[0.0, 2.0]"


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        (SOURCE, "./other.py:Mine", "./other.py does not exist"),
        (SOURCE, "vcd+./mine.py", r"as in \./mine\.py:Mine"),
        (SOURCE, "./mine.py:alpha=2", "Name the class"),
        (SOURCE, "./mine.py:mine", "Did you mean 'Mine'"),
        (SOURCE, "./mine.py:TOKEN", "not a method class"),
        (SOURCE, "./mine.py:Mine:alfa=1", "Did you mean 'alpha'"),
        (SOURCE.replace("float", "Real"), "./mine.py:Mine:alpha=1", "types of Mine's settings"),
        ("x = 1\nx = (", "./mine.py:Mine", "SyntaxError.*line 2"),
        ("x = 1\n1 / 0", "./mine.py:Mine", "line 2: ZeroDivisionError"),
        ("raise SystemExit(0)", "./mine.py:Mine", "line 1: SystemExit"),
    ],
)
def test_mistakes(mine, source, spec, message):
    mine.write_text(source)
    with pytest.raises(mm.MMDecodeError, match=message):
        specs.resolve(spec)


def test_only_the_users_own_spec_runs_a_file(mine):
    mine.write_text(f"{SOURCE}\nopen('ran', 'w').close()")
    spec = "./mine.py:Mine"
    for text in (spec, f"icd:role=a+{spec}", f"{{vcd,{spec}}}"):
        with pytest.raises(mm.MMDecodeError, match=r"built-in method|sweep"):
            specs.resolve_builtin(text)
    assert specs.resolve_builtin("vcd:alpha=2+fastv") == [mm.VCD(alpha=2), mm.FastV()]
    for name in "ab":
        batch.write(f"{name}.jsonl", [{"id": 1, "label": "yes", "answer": "Yes", "method": spec, "methods": [spec]}])
        Path(f"{name}.jsonl.manifest.json").write_text(json.dumps({"settings": {"methods": [spec]}}))
    mm.format_table(mm.compare("pope", answers={spec: "a.jsonl", "b": "b.jsonl"}, output="out"))
    assert not Path("ran").exists()
    specs.resolve(spec)
    assert Path("ran").exists()
