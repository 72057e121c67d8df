"""Requests are added, aborted, failed, preempted and rewound at random. Each equals its solo run; nothing leaks."""

import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import mmdecode as mm
from tests.support import tiny
from tests.support.plugins import FAILURES, Amplify, Fragile, Picky, Steer

FAMILY = "llava"
QUESTIONS = (*tiny.QUESTIONS, (tiny.QUESTIONS[0][0], "And what else is there? " * 6), (tiny.QUESTIONS[0][0], "Why?"))
FRAGILE = Fragile()


@cache
def kinds():
    """The same objects every time, so that requests of one kind are guided and searched together."""
    with tempfile.TemporaryDirectory() as folder:
        msd = mm.MSD(tiny.drafter(FAMILY, Path(folder)), 5)
        assert msd.checkpoint  # read while the folder is there
    vcd, ngram = mm.VCD(), mm.NGram(nodes=5)
    return {
        "plain": {},
        "sampled": {"methods": [vcd, ngram], "temperature": 1.0},
        "penalised": {"methods": [ngram], "repetition_penalty": 1.4, "stop_strings": ["Xy"]},
        "dropped": {"methods": [mm.FastV(), vcd, mm.DeCo()]},
        "evicted": {"methods": [mm.ZipVL(keep=0.5), msd]},
        "beams": {"methods": [vcd], "num_beams": 3},
        "opera": {"methods": [mm.OPERA(beams=2, candidates=2)]},
        "edited": {"methods": [Amplify(), Steer(), ngram]},
        "guarded": {"methods": [Picky(), vcd, msd], "temperature": 0.8},
        "guarded again": {"methods": [Picky(3), mm.DraftModel(tiny.vlm(FAMILY), 4)]},
        "described": {"methods": [mm.CODE(length=4)]},
        "fragile": {"methods": [FRAGILE]},
    }


def options(kind):
    return {"max_new_tokens": 10, "min_new_tokens": 3, "seed": 1, **kinds()[kind]}


@cache
def solo(kind, question):
    return tiny.vlm(FAMILY).ask(*QUESTIONS[question], **options(kind))


@cache
def request(kind, question):
    return tiny.vlm(FAMILY).request(*QUESTIONS[question], **options(kind))


questions = st.integers(0, len(QUESTIONS) - 1)


class Serving(RuleBasedStateMachine):
    @initialize(
        max_requests=st.integers(1, 6),
        cache_bytes=st.sampled_from([1, 2**18, 2**19, 2**30]),
        prefill_tokens=st.sampled_from([12, 2048]),
        prefix_cache_bytes=st.sampled_from([0, 2**17, 2**30]),
        runtime=st.sampled_from(["auto", "portable"]),  # only the second shares pools where there is a kernel
    )
    def start(self, **config):
        self.engine = mm.Engine(tiny.vlm(FAMILY), mm.EngineConfig(**config))
        self.expected, self.tokens, self.text = {}, {}, {}

    def submit(self, own, expected):
        id = self.engine.add(own)
        self.expected[id], self.tokens[id], self.text[id] = expected, [], ""

    @rule(chosen=st.lists(st.tuples(st.integers(0, 11), questions), min_size=1, max_size=3))
    def add(self, chosen):
        for number, question in chosen:
            kind = list(kinds())[number]
            self.submit(request(kind, question), solo(kind, question))

    @rule(hook=st.sampled_from(FAILURES), question=questions)
    def add_one_that_fails(self, hook, question):
        self.submit(request("fragile", question), solo("fragile", question))
        self.submit(replace(request("fragile", question), tag=hook), hook)

    @rule(count=st.integers(1, 6))
    def step(self, count=1):
        for output in (output for _ in range(count) for output in self.engine.step()):
            self.tokens[output.id] += output.new_tokens
            self.text[output.id] += output.new_text
            expected = self.expected[output.id]
            if isinstance(expected, str):
                assert output.finished == (output.error is not None)
                assert not output.finished or expected in str(output.error).lower()
            else:
                assert output.error is None
                assert (
                    self.tokens[output.id]
                    == expected.tokens[: None if output.finished else len(self.tokens[output.id])]
                )
                assert not output.finished or self.text[output.id] == expected.text
            if output.finished:
                del self.expected[output.id]

    @precondition(lambda self: self.expected)
    @rule(data=st.data())
    def abort(self, data):
        id = data.draw(st.sampled_from(sorted(self.expected)))
        self.engine.abort(id)
        del self.expected[id]

    @rule()
    def preempt(self):
        """All that can be, side requests included."""
        scheduler = self.engine.scheduler
        budget, scheduler.budget = scheduler.budget, 1
        self.step()
        scheduler.budget = budget

    @invariant()
    def every_sequence_has_an_owner_and_a_lane_of_its_own(self):
        engine, cache = self.engine, self.engine.runner.cache
        owned = [
            branch.seq for group in engine.scheduler.running for branch in group.branches if branch.seq is not None
        ]
        assert len(engine) == len(self.expected)
        assert engine.runner.sequences == len(owned) + len(engine.executor.prefix_cache)
        assert engine.executor.prefix_cache.nbytes <= engine.config.prefix_cache_bytes
        lanes = [(slot.pool, slot.lane) for sequence in cache.sequences.values() for slot in sequence.slots]
        assert len(lanes) == len(set(lanes))
        assert set(lanes) == {(pool, lane) for pool in cache.pools for lane in range(pool.used)}

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        for _ in range(5000):
            if self.expected:
                self.step()
        assert not self.expected and not self.engine.scheduler.running and not self.engine.scheduler.waiting
        assert not FRAGILE.held
        for kind in ("evicted", "guarded", "guarded again"):
            (proposer,) = self.engine.intake.methods_for(request(kind, 0)).proposers
            runner = proposer.runner.runner if kind == "guarded again" else proposer.runner  # a whole model's
            assert not runner.sequences
        self.engine.clear_caches()
        assert (self.engine.runner.sequences, self.engine.runner.allocated_bytes) == (0, 0)


TestServing = Serving.TestCase
TestServing.settings = settings(max_examples=40, stateful_step_count=20, phases=[Phase.generate])


def test_the_guards_of_this_machine_do_rewind():
    assert all(
        any(solo(kind, at).stats.counts.get("rewinds") for at in range(3)) for kind in ("guarded", "guarded again")
    )
