"""Choosing the size of a batch's drafts, on simulated clocks."""

import warnings
from itertools import groupby

import pytest
import torch

import mmdecode as mm
from mmdecode.runner.layers import LayerRunner
from mmdecode.search.costs import Costs
from mmdecode.search.draft_budget import DraftBudget
from mmdecode.speculative.predicting import Predicting
from tests.speculative import layouts
from tests.speculative.spying import drafts_of
from tests.support import tiny


def timed(costs, *timings):
    for drafted, seconds in timings:
        costs.record(drafted, seconds)
        costs.record(drafted, seconds)
    return costs


def batch_clock(monkeypatch, model_depth, per_token, per_draft=0.0):
    """A pass costs 1, and `per_token` for each token of each row. Returns a list that holds the time."""
    clock, decode, guesses = [0.0], LayerRunner.decode, DraftBudget._guesses

    def timed_pass(runner, items, taps=()):
        if runner.runtime.depth == model_depth:
            clock[0] += 1 + per_token * sum(len(item.inputs) for item in items)
        return decode(runner, items, taps)

    def timed_draft(budget, rows, limit):
        clock[0] += per_draft if limit else 0
        return guesses(budget, rows, limit)

    monkeypatch.setattr(LayerRunner, "decode", timed_pass)
    monkeypatch.setattr(DraftBudget, "_guesses", timed_draft)
    monkeypatch.setattr(DraftBudget, "clock", lambda: clock[0])
    return clock


def test_a_batch_first_tries_a_size_that_could_pay():
    assert [size for size, _ in timed(Costs(rows=1), (0, 1.0)).estimates(99)] == [0, 1]
    assert [size for size, _ in timed(Costs(rows=16), (0, 1.0)).estimates(99)] == [0, 8]


def test_the_break_even_is_what_a_guess_costs_in_plain_tokens():
    assert Costs(rows=8).break_even(8) == timed(Costs(rows=8), (0, 16.0)).break_even(8) == 0
    # A plain token takes 2 and a drafted one 1, of which the next size is hoped to need 0.7.
    assert timed(Costs(rows=8), (0, 16.0), (4, 20.0)).break_even(8) == pytest.approx((4 + 0.7 * 4) / 8 / 2, abs=0.01)


def test_a_quicker_step_corrects_an_older_timing_of_a_plain_one():
    assert timed(Costs(), (0, 12.0), (3, 10.0)).plain == 10
    assert timed(Costs(), (3, 10.0), (0, 12.0)).plain == 12


def test_after_a_long_rest_only_the_smallest_size_looks_cheaper():
    costs = timed(Costs(rows=8), (0, 16.0), (4, 20.0), (8, 24.0), (16, 32.0))
    timed(costs, *[(0, 16.0)] * 150)
    assert costs.estimates(16) == [(0, 16.0), (4, 16.0), (8, 24.0), (16, 32.0)]


@pytest.mark.parametrize(("per_token", "low", "high"), [(0.01, 1.5, 20), (50, 0.98, 1)], ids=["cheap", "dear"])
def test_a_batch_gains_where_rows_are_cheap_and_hardly_loses_elsewhere(per_token, low, high, monkeypatch):
    vlm, ngram = mm.wrap(*tiny.build("llava")), mm.NGram()
    clock = batch_clock(monkeypatch, vlm.adapter.depth, per_token, per_draft=0.05 * (1 + 8 * per_token))
    pictures, times = [tiny.picture(number) for number in range(8)], []
    for methods in (ngram, ngram, None):
        clock[0] = 0.0
        vlm.ask_many(pictures, "What?", methods=methods, max_new_tokens=150, eos_token_id=[1], batch_size=8)
        times.append(clock[0])
    assert low < times[2] / times[1] <= high


def test_a_long_rest_is_timed_only_at_its_end(tmp_path, monkeypatch):
    vlm = mm.wrap(*tiny.build("llava"))
    layouts.speculators(tmp_path, vlm.model)  # never right, so a try loses two steps, which 200 of rest pay for
    batch_clock(monkeypatch, vlm.adapter.depth, 0.03, per_draft=2)
    steps, record, skip = [], Costs.record, Costs.skip
    monkeypatch.setattr(Costs, "record", lambda *given: (steps.append("timed"), record(*given)))
    monkeypatch.setattr(Costs, "skip", lambda costs: (steps.append("skipped"), skip(costs)))
    vlm.ask(tiny.picture(0), methods=mm.MSD(tmp_path), max_new_tokens=300, eos_token_id=[1])
    runs = [(kind, len(list(run))) for kind, run in groupby(steps)]
    assert [kind for kind, _ in runs[:3]] == ["timed", "skipped", "timed"]
    assert runs[1][1] > 150 and runs[2][1] > 8


def test_a_table_learns_all_of_an_answer_while_drafting_rests(monkeypatch):
    monkeypatch.setattr(Costs, "plain", 0.0)  # so that nothing is ever drafted
    ngram = mm.NGram(order=3)
    tokens = tiny.vlm("llava").ask(tiny.picture(0), methods=ngram, max_new_tokens=20, eos_token_id=[1]).tokens
    assert all(tokens[at] in ngram.table.followers(tuple(tokens[at - 3 : at])) for at in range(3, 20))


def test_nothing_is_drafted_for_the_last_token(tmp_path, monkeypatch):
    drafts, method = drafts_of(Predicting, monkeypatch), mm.MSD(tiny.drafter("llava", tmp_path), nodes=4)
    tiny.vlm("llava").ask(tiny.picture(0), methods=method, max_new_tokens=2, eos_token_id=[1])
    assert not drafts
    tiny.vlm("llava").ask(tiny.picture(0), methods=method, max_new_tokens=3, eos_token_id=[1])
    assert len(drafts) == 1


@pytest.mark.parametrize(("per_draft", "tokens"), [(0.03, 20), (0.3, 250)])
def test_a_wrong_drafter_is_reported_soon_although_it_rests(per_draft, tokens, tmp_path, monkeypatch):
    vlm = mm.wrap(*tiny.build("llava"))
    layouts.speculators(tmp_path, vlm.model)
    batch_clock(monkeypatch, vlm.adapter.depth, 0.03, per_draft)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        vlm.ask(tiny.picture(0), methods=mm.MSD(tmp_path), max_new_tokens=tokens, eos_token_id=[1])
    assert sum("hardly ever right" in str(own.message) for own in caught) == 1


def test_a_few_guesses_in_a_large_batch_are_priced_as_a_few():
    costs = timed(Costs(rows=64), (0, 10.0), (32, 14.0), (2, 10.0), (2, 10.0))
    assert costs.estimates(8)[-1] == (8, pytest.approx(11, rel=0.03))
    assert costs.estimates(32)[-1] == (32, pytest.approx(14, rel=0.03))


def test_a_step_whose_rows_all_failed_is_not_timed_later(monkeypatch):
    class Failing(mm.Guide):
        broken = False

        def guide(self, scores, evidence):
            return scores * torch.nan if self.broken else scores

    vlm, failing = mm.wrap(*tiny.build("llava")), Failing()
    clock, seconds, record = batch_clock(monkeypatch, vlm.adapter.depth, 0), [], Costs.record
    monkeypatch.setattr(Costs, "record", lambda *given: (seconds.append(given[2]), record(*given)))
    engine, methods = mm.Engine(vlm), [failing, mm.NGram()]
    engine.add(vlm.request(tiny.picture(0), "What?", methods=methods, max_new_tokens=30, eos_token_id=[1]))
    for _ in range(4):
        engine.step()
    failing.broken = True
    assert engine.step()[0].error is not None
    failing.broken, clock[0] = False, clock[0] + 1000
    list(engine.run([vlm.request(tiny.picture(0), "What?", methods=methods, max_new_tokens=2, eos_token_id=[1])]))
    assert seconds and max(seconds) == 1
