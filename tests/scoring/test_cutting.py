"""The control that cuts greedy captions, against cutting the texts and scoring them one length at a time."""

import random
from dataclasses import replace

import numpy as np
import pytest

from mmdecode.records import Record
from mmdecode.scoring.benchmark import Settings, total
from mmdecode.scoring.chair import Chair
from mmdecode.scoring.comparison import analyse
from mmdecode.scoring.cutting import Cuts
from mmdecode.scoring.entries import Entry
from mmdecode.scoring.intervals import RESAMPLES
from mmdecode.scoring.sets import Answers

WORDS = ("a", "a", "a", "the", ",", "cat", "dogs", "hot dog", "seat", "toilet", "bus", "train track", "knife", "tie")


@pytest.fixture
def chair(synonyms):
    return Chair(Settings(synonyms=synonyms))


def captions(texts, truths):
    pairs = enumerate(zip(texts, truths, strict=True))
    return [Entry(Record({}, "a", n), photo=str(n), answer=text, label=frozenset(truth)) for n, (text, truth) in pairs]


def rows(chair, sets):
    controls = Cuts(chair, sets[0], "greedy").controls(sets)
    return {row["name"]: row for row in analyse(chair, [*sets, *controls])["sets"]}


def test_a_worked_example(chair):
    truths = [{"cat", "dog"}, {"bus", "person"}]
    sets = [
        Answers("baseline", "baseline", captions(["A cat, a knife, a dog", "A tie, a bus, a man, a cat"], truths)),
        Answers("terse", "method", captions(["A cat", "A man"], truths)),
        Answers("full", "method", captions(["A cat, a dog", "A man, a bus"], truths)),
    ]
    found = rows(chair, sets)
    assert list(found) == ["baseline", "terse", "full", "greedy cut as terse"] and "cut" not in found["full"]
    # Five words leave "A cat, a knife" and "A tie, a bus".
    assert found["terse"]["cut"] == {"control": "greedy cut as terse", "words": 5}
    assert [found["greedy cut as terse"]["scores"][key] for key in ("recall", "chair_i", "length")] == [0.5, 0.5, 5]
    assert found["terse"]["differences"]["greedy cut as terse"]["chair_i"]["value"] == -0.5
    assert found["terse"]["relative"]["baseline"]["recall"] == {"value": -0.5, "low": -0.5, "high": -0.5}


@pytest.mark.parametrize("seeds", [1, 2])
def test_every_resample_matches_the_cut_anew(chair, seeds):
    draw, photos, longest = random.Random(0), 12, 16
    truths = [draw.sample(["cat", "dog", "chair", "toilet", "bus", "hot dog"], 3) for _ in range(photos)]
    *greedy, terse = (
        captions([" ".join(draw.choices(WORDS, k=draw.randrange(most))) for _ in truths], truths)
        for most in (*[longest] * seeds, 7)
    )
    found = rows(chair, [Answers("baseline", "baseline", greedy[0], repeats=greedy[1:]), Answers("m", "method", terse)])

    def cut(entry, length):
        ends = [0, *(word.end for word in chair.synonyms.words(entry.answer))]
        return replace(entry, answer=entry.answer[: ends[: length + 1][-1]])

    def resampled(entries):
        tallies = chair.tally(entries)
        return chair.metrics({key: weights @ [tally[key] for tally in tallies] for key in total(tallies)})

    # The first row is the photos as they are.
    weights = np.vstack(
        [np.ones(photos), np.random.default_rng(0).multinomial(photos, [1 / photos] * photos, RESAMPLES)]
    )
    mine = resampled(terse)
    by_length = [[resampled([cut(entry, length) for entry in run]) for run in greedy] for length in range(longest)]
    table = {key: np.mean([[run[key] for run in runs] for runs in by_length], 1) for key in mine}
    lengths = np.abs(table["recall"] - mine["recall"]).round(9).argmin(0)
    assert found["m"]["cut"]["words"] == lengths[0] and len(set(lengths)) > 3
    for key in ("chair_s", "chair_i", "recall", "length", "repetition"):
        value, *samples = mine[key] - table[key][lengths, np.arange(len(lengths))]
        expected = [value, *np.quantile(samples, [0.025, 0.975])]
        assert list(found["m"]["differences"]["greedy cut as m"][key].values()) == pytest.approx(expected)
