"""A method's key, and what `run` and `compare` do with it."""

import copy
import json
import re
import subprocess
import sys
import threading
from dataclasses import MISSING, dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pytest
import torch

import mmdecode as mm
from mmdecode.api import registry, specs
from mmdecode.core import notation
from mmdecode.core.controls import Ablation, Sharpening
from mmdecode.jobs.compare_sets import contenders
from mmdecode.jobs.tasks import fingerprint
from tests.support import batch, tiny

OPTIONS = {"max_new_tokens": 3, "progress": False}
PLUG_IN = """
import enum, functools, logging, re
from dataclasses import dataclass, field
from typing import NamedTuple
import numpy as np, torch
import mmdecode as mm
import nearby

LOG, UNSET, WORDS, PATTERN = logging.getLogger("plug"), object(), {"a", "b", "c"}, re.compile("a+")

class Mode(enum.Enum):
    SOFT = 1

class Pair(NamedTuple):
    low: float = 0.25

@functools.lru_cache
def helper(size, scale=2, other=UNSET):
    return [scale * size for word in WORDS if word in {"x", "y"} and PATTERN.match(word)]

class Parent(mm.Guide):
    limit = 7

    @property
    def weight(self):
        return 1.5

    @staticmethod
    def taps(depth):
        return (11,)

@dataclass(frozen=True)
class Plug(Parent):
    '''Its first description.'''
    mode: Mode = Mode.SOFT
    parts: list = field(default_factory=lambda: [Pair(), np.arange(3), torch.ones(2, dtype=torch.bfloat16)])

    @torch.no_grad()
    def guide(self, scores, evidence):
        '''The first wording.'''
        from later import shift
        LOG.debug("called")
        return scores + len(helper(13)) + nearby.offset() + shift
"""
FILES = {"plug": PLUG_IN, "nearby": "def offset():\n    return 17\n\nUNUSED = 23\n", "later": "shift = 19\n"}


@dataclass(frozen=True, eq=False)
class Favour(mm.Guide):
    tokens: object

    def guide(self, scores, evidence):
        return scores.index_fill(-1, self.tokens, 1e4)


class Counting(mm.Guide):
    def __init__(self, token, **more):
        self._token, self.calls = token, 0
        vars(self).update(more)

    def guide(self, scores, evidence):
        self.calls += 1
        return scores.index_fill(-1, torch.tensor([self._token]), 1e4)


@dataclass(frozen=True)
class Weighted(mm.Guide):
    alpha: float = 1.0
    beta: float = 0.1
    token: int = 40

    def guide(self, scores, evidence):
        return scores.index_fill(-1, torch.tensor([self.token]), 1e4)


def favour(token):
    return Favour(torch.tensor([token]))


@pytest.fixture
def questions(tmp_path):
    for number in range(2):
        tiny.picture(number).save(tmp_path / f"{number}.png")
    records = [{"image": f"{number}.png", "text": "Is there a cat?", "label": "yes"} for number in range(2)]
    return batch.write(tmp_path / "questions.jsonl", records)


@pytest.fixture
def run(questions, tmp_path):
    return lambda methods: mm.run(
        questions, tmp_path / "out.jsonl", model=tiny.vlm("llava"), methods=methods, **OPTIONS
    )


@pytest.fixture
def compare(questions, tmp_path):
    options = {"output": tmp_path / "out", "model": tiny.vlm("llava"), "controls": False, **OPTIONS}
    return partial(mm.compare, "pope", questions, **options)


def answers(result):
    return {row["name"]: batch.read(row["answers"])[0]["answer"] for row in result["sets"] if "answers" in row}


def write_modules(folder, old="", new=""):
    for name, text in FILES.items():
        (folder / f"{name}.py").write_text(text.replace(old, new))


@pytest.fixture
def edited_key(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def key(old="", new=""):
        write_modules(tmp_path, old, new)
        try:
            return __import__("plug").Plug().key()
        finally:
            for name in FILES:
                sys.modules.pop(name, None)

    return key


def test_built_in_methods_keep_their_specs_as_keys():
    for kind in registry.builtin().values():
        method = kind(**{item.name: "folder" for item in notation.settings(kind) if item.default is MISSING})
        assert method.key() == specs.spec(method)
    assert mm.ICD(role="a+b").key() == "icd:alpha=1.0,beta=0.1,role=a+b"
    assert mm.CFG(negative="none").key() != mm.CFG().key()


def test_use_does_not_change_a_built_in_key():
    methods = [mm.NGram(), mm.SCD(tiny.vlm("llava")), mm.FastV(layer=1)]
    before = [method.key() for method in methods]
    for method in methods:
        tiny.vlm("llava").ask(tiny.picture(0), methods=method, max_new_tokens=4)
    assert all(before) and [method.key() for method in methods] == before


def test_settings_of_every_kind_count():
    def scorer(weight, default=0):
        return lambda image, texts, shift=default: [weight + shift for _ in texts]

    def makers():
        yield from (favour(1), favour(2), Favour(torch.tensor([[1]])), Favour(torch.tensor([1.0])))
        yield from (Favour(np.array([1])), Favour(np.array([2])), Favour({"a": 1}), Favour({"a": 2}))
        yield from (Favour(["a", "b"]), Favour(["a/b"]), Favour(torch.arange(4).view(2, 2)[1:, 1]))
        yield from (Counting(1), Counting(2), mm.VCD(alpha=np.float32(1)), mm.VCD(alpha=np.float32(2)))
        for each in (scorer(1), scorer(2), scorer(1, 1), partial(scorer(1), 3), np.mean, np.max, torch.add, len):
            yield mm.CLIPGuided(each)

    keys = [method.key() for method in makers()]
    assert all(keys) and len(set(keys)) == len(keys)
    assert keys == [method.key() for method in makers()]


def test_a_loaded_model_counts_by_its_weights_settings_and_hooks(tmp_path):
    model, _ = tiny.build("llava")
    copies = [copy.deepcopy(model) for _ in range(4)]
    copies[1].lm_head.weight.data[5, 3] += 1
    copies[2].config.text_config.rms_norm_eps = 0.5
    copies[3].lm_head.register_forward_hook(lambda module, inputs, output: -output)
    model.save_pretrained(tmp_path)
    keys = [mm.SCD(each).key() for each in copies]
    assert all(keys) and len(set(keys)) == 4 and mm.SCD(model).key() == keys[0]


def test_code_counts_and_its_layout_does_not(edited_key):
    key = edited_key()
    assert re.fullmatch(r"plug:.*#[0-9a-f]{16}", key)
    edits = [("scores +", "scores -"), ("scale=2", "scale=3"), ('"c"}', '"d"}'), ('"a+"', '"b+"'), ("= 7", "= 8")]
    edits += [(number, number + "1") for number in ("1.5", "11", "13", "17", "19", "0.25")]
    edits += [("    limit =", "    def start(self, row):\n        pass\n    limit =")]
    for edit in edits:
        assert edited_key(*edit) not in (key, None), edit
    for edit in [("first", "second"), ("import nearby", "import nearby\n\n# A remark."), ("23", "24")]:
        assert edited_key(*edit) == key, edit


def test_keys_are_the_same_in_another_process(edited_key, tmp_path):
    here = [edited_key(), mm.SCD(tiny.vlm("llava")).key()]
    program = "import mmdecode as mm, plug; from tests.support import tiny\n"
    program += "print(plug.Plug().key(), mm.SCD(tiny.vlm('llava')).key())"
    there = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=batch.environment(PYTHONHASHSEED="7"), capture_output=True
    )
    assert there.stdout.decode().split() == here, there.stderr


def test_declared_caches_do_not_count():
    @dataclass
    class Cached(mm.Guide):
        seen: list = field(default_factory=list, init=False, compare=False)

        @cached_property
        def lock(self):
            return threading.Lock()

        def guide(self, scores, evidence):
            return scores

    guide = Cached()
    key = guide.key()
    guide.seen.append(guide.lock)
    assert key and guide.key() == key


def test_another_method_is_not_resumed(run):
    run(favour(40))
    assert run(favour(40)).resumed == 2
    with pytest.raises(mm.MMDecodeError, match=r"methods was .* code and all that it holds"):
        run(favour(41))


def test_what_a_run_counts_is_no_setting_but_a_later_change_is(run):
    guide = Counting(40)
    run(guide)
    assert guide.calls and run(guide).resumed == run(Counting(40)).resumed == 2
    guide._token = 41
    with pytest.raises(mm.MMDecodeError, match="other settings"):
        run(guide)


def test_a_method_without_a_key_runs_but_is_never_resumed_or_merged(run, compare):
    first, second = (Counting(token, lock=threading.Lock()) for token in (40, 41))
    assert first.key() is None and Counting(40, marker=object()).key() is None
    assert run(first).failed == 0
    found = answers(compare([first, second]))
    assert len(set(found.values())) == 3
    for again in (lambda: run(first), lambda: compare([first, second])):
        with pytest.raises(mm.MMDecodeError, match=r"Define key\(\) on its class, or choose another output"):
            again()
    saved = compare([first, second], saved_only=True)
    assert answers(saved) == found and "Cannot verify" in saved["notes"][0]


def test_a_key_of_ones_own(run):
    class Versioned(Counting):
        def key(self):
            return f"token {self._token}"

    run(Versioned(40, lock=threading.Lock()))
    assert run(Versioned(40, lock=threading.Lock())).resumed == 2
    with pytest.raises(mm.MMDecodeError, match="other settings"):
        run(Versioned(41))


def test_a_plug_in_may_have_settings_called_key_and_controls(compare):
    @dataclass(frozen=True)
    class Keyed(mm.Guide):
        key: int
        alpha: float
        controls: bool = False

        def guide(self, scores, evidence):
            return scores

    assert len(answers(compare([Keyed(1, 0.5), Keyed(2, 0.5)], controls=True))) == 6


def test_another_draft_model_resumes_a_run_but_is_another_set(run):
    other, processor = tiny.build("llava")
    other.lm_head.weight.data.mul_(2)
    drafters = [mm.DraftModel(tiny.vlm("llava")), mm.DraftModel(mm.wrap(other, processor))]
    run(drafters[0])
    assert run(drafters[1]).resumed == 2
    found = contenders(drafters, [], {}, controls=False)
    assert len({own.file_name(found[0]) for own in found}) == 3


def test_sets_that_differ_in_a_tensor_keep_their_own_answers(compare):
    both = answers(compare({"a": favour(40), "b": favour(41)}))
    assert both["a"] != both["b"] and answers(compare({"b": favour(41)}))["b"] == both["b"]


def test_the_default_folder_follows_the_key(compare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reports = [compare("vcd", output=None, methods=favour(token))["report"] for token in (40, 41, 40)]
    assert reports[0] == reports[2] != reports[1]


def test_a_named_set_never_vanishes(compare):
    sets = {"one": "vcd", "two": mm.VCD(), "nothing": [], "v": "vcd:alpha=0", "i": "icd:alpha=0"}
    sets |= {"x": Weighted(alpha=0), "y": Weighted(alpha=0, token=41)}
    result = compare(sets)
    files = {row["name"]: row["answers"] for row in result["sets"] if row["role"] != "control"}
    assert list(files) == ["baseline", *sets]
    assert (files["one"], files["nothing"]) == (files["two"], files["baseline"])
    assert len(set(files.values())) == 6 and answers(result)["x"] != answers(result)["y"]


def test_controls_come_from_the_methods():
    class Choosy(Counting):
        def controls(self):
            return [Ablation("token=0", Choosy(0)), Sharpening(2)]

    found = contenders({"v": "vcd", "w": Weighted(), "c": Choosy(1)}, [], {"temperature": 0.0}, controls=True)
    assert [own.controls[1:] for own in found[1:4]] == [
        ["cut-off only, vcd:alpha=0, T=1"],
        ["cut-off only, weighted:alpha=0, T=1"],
        ["cut-off only, token=0, T=1", "sampling, T=0.5"],
    ]
    assert mm.OPERA().controls() == ()


def as_released(output):
    """Version 0.1 stored no more than the text before the #."""
    path = Path(f"{output}.manifest.json")
    path.write_text(re.sub(r"#[0-9a-f]{16}", "", path.read_text()))
    return path


def test_a_released_run_of_a_plug_in_resumes_with_a_warning_every_time(run):
    output = run(favour(40)).output
    whole, manifest = batch.essence(batch.read(output)), as_released(output)
    batch.write(output, batch.read(output)[:1])
    for resumed in (1, 2):
        with pytest.warns(UserWarning, match="Cannot verify"):
            summary = run(favour(40))
        assert (summary.resumed, batch.essence(summary)) == (resumed, whole)
    assert json.loads(manifest.read_text())["unverified"] and mm.score("pope", output)["n"] == 2
    with pytest.raises(mm.MMDecodeError, match="other settings"):
        run(favour(41))


def test_a_released_comparison_of_a_plug_in_opens_with_a_note_and_is_run_anew(compare):
    first = compare([favour(40)])
    file = Path(first["sets"][1]["answers"])
    old = file.with_name(f"favour-{fingerprint(['favour:tokens=<Tensor>'], {})[:8]}.jsonl")
    as_released(file).rename(f"{old}.manifest.json")
    file.rename(old)
    saved = compare([favour(40)], saved_only=True, controls=True)
    assert saved["sets"][1]["answers"] == str(old) and any("Cannot verify" in note for note in saved["notes"])
    with pytest.raises(mm.MMDecodeError, match="from every set"):
        compare([favour(40), favour(41)], saved_only=True)
    assert compare([favour(40)])["sets"][1]["answers"] == str(file)
