"""The command for a GPU, rehearsed on a CPU so that it works the first time."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu, gpu_models
from benchmarks.timing import Ratio
from tests.support.replay import StandIn, standing_in


def test_the_small_mode():
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.gpu", "--small"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " skipped" in done.stdout and "failed:" not in done.stdout and "not measured" not in done.stdout
    rows = [line.split(" | ")[0][2:] for line in done.stdout.splitlines() if line.startswith("| ")]
    assert [rows.count(name) for name in (gpu.COMPILED, gpu.EAGER, *gpu.OURS)] == [2, 4, 4, 4, 4, 4]


@pytest.mark.parametrize(("name", "weights"), [("LLaVA-1.5-7B", 7_063_427_072), ("Qwen2.5-VL-3B", 3_754_622_976)])
def test_the_full_models_have_the_real_ones_size(name, weights, monkeypatch):
    monkeypatch.setattr(gpu_models, "_GPU", "meta")
    subject = gpu_models.SUBJECTS[name](small=False)
    assert sum(weight.numel() for weight in subject.model.parameters()) == weights
    assert subject.image_ids.count(subject.model.config.image_token_id) == 576
    assert subject.model.dtype == torch.bfloat16


def test_a_peer_that_fails_or_takes_too_long_is_reported():
    assert gpu.warm_up(gpu.COMPILED, lambda batch: 1 / 0, dict, 60) == "ZeroDivisionError: division by zero"
    assert gpu.warm_up(gpu.COMPILED, lambda batch: signal.pause(), dict, 0.01).startswith("OutOfTime")
    assert gpu.Race(1, {gpu.COMPILED: "why"}).ok and not gpu.Race(1, {"graphs": "why"}).ok


def test_a_failed_graph_is_not_timed_as_one(monkeypatch):
    subject = gpu_models.llava(small=True)
    monkeypatch.setattr(StandIn, "capture", lambda recorder, work: 1 / 0)
    ways = gpu.contenders(subject.model, 3, compiles=False)
    with standing_in():
        failures = [gpu.warm_up(name, ways[name], lambda: subject.batch(1), 0) for name in ("graphs", "graphs, vcd")]
    assert all("CUDA graph failed" in failure for failure in failures)


@pytest.mark.parametrize(
    ("targets", "ratios"), [((1.5, 3), (1.4, 2, 3)), ((1.15, 1.05), (1.2, 1.1, 1))], ids=["speed", "cost"]
)
def test_verdicts(targets, ratios):
    verdicts = [gpu.verdict(Ratio(own, own, own), *targets).rpartition(": ")[2] for own in ratios]
    assert verdicts == ["MISSED", "must met", "aim met"]
