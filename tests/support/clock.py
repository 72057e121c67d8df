from mmdecode.runner.layers import LayerRunner
from mmdecode.search.draft_budget import DraftBudget


def simulated_clock(monkeypatch, per_node):
    """Make tree sizing see a pass cost 1, and each further node `per_node`. Returns a list that holds the time."""
    clock, decode = [0.0], LayerRunner.decode

    def timed(runner, items, taps=()):
        clock[0] += 1 + per_node * (len(items[0].inputs) - 1)
        return decode(runner, items, taps)

    monkeypatch.setattr(LayerRunner, "decode", timed)
    monkeypatch.setattr(DraftBudget, "clock", lambda: clock[0])
    return clock
