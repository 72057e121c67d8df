"""Worked examples, whose numbers come from running the arithmetic of the authors' code."""

from math import inf
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import mmdecode as mm
from mmdecode.core.model import Adapter, Output, Runtime
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.engine.engine import Engine
from mmdecode.hallucination.distortions import signal_share
from mmdecode.hallucination.opera import grow_columns, over_trust

Z = torch.tensor([[2, 1.5, 0.5, -0.5, -1]])


def close(actual, expected):
    assert_close(actual[0], torch.tensor(expected, dtype=torch.float32), atol=1e-5, rtol=0)


def with_branch(method, branch):
    return method.guide(Z, SimpleNamespace(logits=Z, branches=[torch.tensor([branch], dtype=torch.float32)]))


@pytest.mark.parametrize(("step", "signal", "noise"), [(500, 0.863017, 0.505175), (999, 0.285043, 0.958515)])
def test_vcd_noise_schedule(step, signal, noise):
    share = signal_share(step)
    assert (share**0.5, (1 - share) ** 0.5) == pytest.approx((signal, noise), abs=1e-5)


def test_vcd():
    scores = with_branch(mm.VCD(), [2.5, 0.5, 0, -4, -1])
    close(scores, [1.5, 2.5, 1, -inf, -inf])
    close(scores.softmax(-1), [0.231224, 0.628532, 0.140244, 0, 0])
    close((scores / 0.5).softmax(-1), [0.114195, 0.843795, 0.042010, 0, 0])
    assert with_branch(mm.VCD(beta=0), [2.5, 0.5, 0, -4, -1]).argmax() == 3
    close(with_branch(mm.VCD(beta=1), [2.5, 0.5, 0, -4, -1]), [1.5, -inf, -inf, -inf, -inf])


def test_ritual():
    scores = with_branch(mm.RITUAL(), [1, 1.5, 0, 3, -1])
    close(scores, [5, 6, 0.5, -inf, -inf])
    close(scores.softmax(-1), [0.268140, 0.728881, 0.002979, 0, 0])


def test_deco():
    early = torch.tensor([[[1, 0, 0, 4, 0], [0.5, 2.5, 1, 0, -1]]])
    evidence = SimpleNamespace(logits=Z, lens=lambda layers: early.clone(), runtime=SimpleNamespace(depth=3))
    scores = mm.DeCo(top_k=4, layers=[1, 2]).guide(Z, evidence)
    close(scores, [2.203978, 2.519889, 0.907956, -inf, -inf])
    close(scores.softmax(-1), [0.378054, 0.518504, 0.103442, 0, 0])
    close(mm.DeCo(alpha=0, top_k=2, layers=[1, 2]).guide(Z, evidence), [2, 1.5, -inf, -inf, -inf])
    assert list(mm.DeCo().taps(32)) == list(range(20, 29))


def test_opera_penalty():
    columns = torch.zeros(0)
    for row in ([0.30], [0.02, 0.40], [0.02, 0.20, 0.10]):
        columns = grow_columns(columns, torch.tensor(row), 50)
    columns = grow_columns(columns, torch.tensor([[0.02, 0.30, 0.04, 0.10], [0.02, 0.01, 0.30, 0.10]]), 50)
    assert_close(columns.exp(), torch.tensor([[15.0, 3000, 10, 5], [15, 100, 75, 5]]), rtol=2e-3, atol=0)
    penalty, location = over_trust(columns)
    assert_close(penalty, torch.tensor([3e-4, 1e-5]), rtol=2e-3, atol=0)
    assert location.tolist() == [1, 1]


class Stub(Adapter, Runtime):
    """One layer and one head that always give `Z`. The prompt is an image token and a word."""

    depth, vocabulary, device, model = 1, 5, torch.device("cpu"), None

    def __init__(self, attention):
        self.placeholders = frozenset({9})
        self.attention = attention  # from a response to its last token's weights: image, word, then the response

    def runtime(self, name="auto", compile=False):
        return self

    def embed(self, tokens, positions):
        return torch.zeros(len(tokens), 1)

    def layer(self, index, hidden, context):
        return context.attend(index, *[hidden[:, None]] * 3, 1.0)

    def norm(self, hidden):
        return hidden

    def head(self, hidden):
        return Z.repeat(len(hidden), 1)

    def step(self, hidden, step, taps):
        tree = self.row.tree
        weights = torch.zeros(len(hidden), 1, 2 + len(tree))
        for row, path in zip(weights, map(tree.path, range(tree.cached, len(tree))), strict=True):
            slots = [0, 1, *(2 + node for node in path)]
            row[0, slots] = torch.tensor(self.attention([tree.tokens[node] for node in path]))
        return Output(self.head(hidden), {}, {0: weights})


def passes(stub, method, count):
    class Tell(mm.Method):
        def prepare(self, row):
            stub.row = row
            return row.prompt

    request = Request(Prompt((9, 0)), mm.SamplingParams(count, end_tokens={4}), [method, Tell()])
    return (stub.row for _ in Engine(stub).steps([request]))


def test_opera_image_bonus():
    masses = {0: 0.1, 1: 0.7}
    stub = Stub(lambda tokens: [masses[tokens[0]], 0.9 - masses[tokens[0]], 0.1])
    *_, row = passes(stub, mm.OPERA(beams=2, candidates=2), 1)
    assert [beam.tokens for beam in row.beams] == [(1,), (0,)]
    assert [beam.score for beam in row.beams] == pytest.approx([-0.644397, -0.744397], abs=1e-5)


def test_opera_rollback_trace():
    def attention(tokens):
        response = [0.0] * len(tokens)
        if tokens[10:11] == [0]:
            response[10] = 0.04
        else:
            response[-1] = 0.01
        return [1 - sum(response), 0.0, *response]

    trace = []
    for row in passes(Stub(attention), mm.OPERA(beams=1, candidates=2, threshold=2), 16):
        if not row.finished:
            (beam,) = row.state["beams"].running
            if len(beam.tokens) >= 10 and (not trace or trace[-1][0] != beam.tokens[10:]):
                trace.append((beam.tokens[10:], beam.score))
    expected = [
        ((), -4.740770),
        ((0,), -5.214848),
        ((0, 0), -5.688925),
        ((0,), -5.214848),  # back to position 11, without token 0
        ((0, 1), -5.726104),
        ((0,), -5.214848),  # again, without 0 and 1
        ((0, 2), -5.926458),
        ((), -4.740770),  # position 11 is used up
        ((1,), -5.252027),
    ]
    assert trace[:9] == [(tokens, pytest.approx(score, abs=1e-3)) for tokens, score in expected]
    assert row.tokens == [0] * 10 + [1] + [0] * 5
    assert row.beams[0].score * 16 == pytest.approx(-7.622413, abs=1e-3)
    assert row.stats.counts["rollbacks"] == 3
