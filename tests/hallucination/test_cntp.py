import math

import pytest
import torch

import mmdecode as mm
from mmdecode.core import noise
from mmdecode.hallucination.cntp import perplexity
from mmdecode.search.continuations import Continuation
from tests.hallucination import reference
from tests.hallucination.reference import SEED, Case, nucleus
from tests.hallucination.test_examples import Z
from tests.support import tiny

SAMPLING = {"temperature": 0.8, "top_p": 0.9, "seed": SEED}


def warped(logits):
    p = (logits / 0.8).softmax(-1)
    kept = torch.zeros_like(p).index_fill(0, torch.tensor(nucleus(p, 0.9)), 1) * p
    return kept / kept.sum()


def slow_cntp(case, scores, most, length):
    """One trial after the other, with no cache."""
    tokens, winners = [], []

    def trial(number):
        own, chances = list(tokens), []
        while True:
            p = warped(scores(own)[-1])
            key = noise.derive(SEED, len(own), *(("trial", len(tokens), number) if number else ()))
            own.append(int((p.log() + noise.gumbel([key], len(p), p.device)[0]).argmax()))
            chances.append(float(p[own[-1]]))
            if count == 1 or len(own) == length or own[-1] == 3 or case.processor.decode(own[-1]) in set(".,?!:\n"):
                return math.prod(chances) ** (-1 / len(chances)), number, own

    while len(tokens) < length and tokens[-1:] != [3]:
        entropy = -sum(p * math.log(p) for p in warped(scores(tokens)[-1]).tolist() if p)
        count = int(1 + (most - 1) * min(max((entropy - 0.01) / 1.49, 0), 1))
        _, winner, tokens = min(map(trial, range(count)))
        winners.append(winner)
    return tokens, winners


def test_example():
    p = warped(Z[0])
    assert p[:3].tolist() == pytest.approx([0.592201, 0.316982, 0.090817], abs=1e-5)
    assert mm.CNTP().trials_for(p.log()) == 6
    chances = ([0.592201, 0.3, 0.9], [0.316982, 0.8, 0.9, 0.9])
    trials = [Continuation(mm.TRUNK, [], log_probabilities=[*map(math.log, own)]) for own in chances]
    assert [*map(perplexity, trials)] == pytest.approx([1.842422, 1.485414], abs=1e-5)


@pytest.mark.parametrize(("family", "guide"), [("llava", ""), ("llava", "+m3id"), ("qwen3_5", "")])
def test_it_equals_the_slow_version(family, guide):
    case = Case(*tiny.shared(family), tiny.picture(2, (32, 32)), "What is this?")
    expected, winners = slow_cntp(case, reference.m3id(case) if guide else case.logits, 3, 20)
    options = {"max_new_tokens": 20, "explain": True, **SAMPLING}
    answer = tiny.vlm(family).ask(case.image, case.text, methods=f"cntp:trials=3{guide}", **options)
    assert answer.tokens == expected == [token.token for token in answer.explanation]
    assert any(winners)  # so it is not what plain sampling gives


def test_one_trial_is_plain_sampling():
    vlm, options = tiny.vlm("llava"), {"max_new_tokens": 24, "repetition_penalty": 1.3, **SAMPLING}
    plain = vlm.ask(tiny.picture(0), **options)
    assert vlm.ask(tiny.picture(0), methods="cntp:trials=1", **options).tokens == plain.tokens


def test_it_streams_clause_by_clause():
    stream = tiny.vlm("llava").stream(tiny.picture(0), methods="cntp:trials=3", max_new_tokens=40, **SAMPLING)
    pieces = list(stream)
    assert len(pieces) > 1
    assert "".join(pieces) == stream.answer.text


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        ("cntp", {}, "Use a temperature"),
        ("cntp", {"temperature": 1, "num_beams": 2}, "Leave num_beams out"),
        ("cntp", {"temperature": 1, "logits_processor": [lambda ids, scores: scores]}, "your own logits processors"),
        ("cntp+ngram", {"temperature": 1}, "not for CNTP"),
        ("cntp:low=2", {"temperature": 1}, "low must be below"),
    ],
)
def test_refusals(methods, options, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        tiny.vlm("llava").ask_many([], methods=methods, **options)
