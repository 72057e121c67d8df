from types import SimpleNamespace

from mmdecode.engine.engine import Engine
from mmdecode.search import draft_budget as drafts


def simulated_clock(monkeypatch, per_node):
    """Make tree sizing see a pass cost 1, and each further node `per_node`. Returns a list that holds the time."""
    clock, step = [0.0], Engine._step

    def timed(engine, rows, cache):
        scores = step(engine, rows, cache)
        clock[0] += 1 + per_node * (len(rows[0].tree) - 1)
        return scores

    monkeypatch.setattr(Engine, "_step", timed)
    monkeypatch.setattr(drafts, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    return clock
