import json
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mmdecode as mm
from mmdecode.core import noise
from mmdecode.core.host import top
from mmdecode.speculative import ngram
from mmdecode.speculative.ngram import grow, predict
from mmdecode.speculative.table import Table
from tests.support import tiny
from tests.support.clock import simulated_clock


def learnt(text, order=2, capacity=1000):
    table = Table(order, capacity)
    for index in range(1, len(text)):
        table.learn(text[:index], {text[index]: 1})
    return table


def test_longer_contexts_win_and_shorter_ones_fill_in():
    table = learnt([1, 2, 3, 1, 2, 3, 9, 2, 4, 8, 2, 4, 7, 2, 4])
    assert [token for _, token in predict([table], (1, 2))] == [3, 4]
    assert [token for _, token in predict([table], (5, 2))] == [4, 3]
    assert predict([table], (5, 5)) == []


@given(st.lists(st.integers(0, 2), min_size=8, max_size=40))
def test_the_tree_holds_the_likeliest_paths(text):
    table, context = learnt(text), tuple(text[-2:])

    def chance(path):
        history, total = context, 1.0
        for token in path:
            total *= {t: p for p, t in predict([table], history)}.get(token, 0.0)
            history = (history[-1], token)
        return total

    best = sorted((chance(path) for depth in range(1, 5) for path in product(range(3), repeat=depth)), reverse=True)
    assert [guess.odds for guess in grow([table], context, 2, 4)] == pytest.approx([p for p in best[:4] if p >= 0.02])


def test_the_hosts_noise_is_the_samplers():
    keys = [0, 1, noise.derive(7, 3)]
    expected = noise.gumbel(keys, 3000, torch.device("cpu"))
    found = torch.tensor([[noise.gumbel_at(key, column) for column in range(3000)] for key in keys])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_table_that_knows_the_distribution_guesses_the_sample():
    """Ranked by probability alone, the first guess would be right three times in ten."""
    chances, table, hits = [0.3, 0.25, 0.2, 0.15, 0.1], Table(1, 10), 0
    table.learn([0], {token: 200 * chance for token, chance in enumerate(chances)})
    for key in range(200):
        sample = (torch.tensor(chances).log() + noise.gumbel([key], 5, torch.device("cpu"))[0]).argmax()
        (guess,) = grow([table], (0,), 1, 1, lambda level, token, key=key: noise.gumbel_at(key, token))
        hits += guess.token == sample
    assert hits > 0.7 * 200


def test_sampling_takes_fewer_passes_for_seeing_the_noise(monkeypatch):
    def passes():
        options = {"max_new_tokens": 100, "eos_token_id": [1], "temperature": 1.5, "seed": [*range(8)]}
        answers = tiny.vlm("llava").ask_many([tiny.picture(0)] * 8, methods=mm.NGram(nodes=4, order=1), **options)
        return sum(answer.stats.passes for answer in answers)

    seeing = passes()
    monkeypatch.setattr(ngram, "_noise_of", lambda row: None)
    assert seeing < 0.95 * passes()


def test_memory_is_bounded():
    table = learnt([token for index in range(3000) for token in (0, index)], capacity=100)
    assert len(table) == 100
    assert len(table.followers((0,))) <= 12  # the context that stayed in use survived


def test_the_object_learns_across_requests():
    vlm, method = tiny.vlm("llava"), mm.NGram(nodes=8)
    cold, warm = (vlm.ask(tiny.picture(0), methods=method, max_new_tokens=40, min_new_tokens=40) for _ in range(2))
    assert cold.tokens == warm.tokens
    assert warm.stats.passes < cold.stats.passes / 2


@pytest.mark.parametrize(("per_node", "drafts_pay"), [(0.01, True), (1.5, False)])
def test_tree_size_follows_the_cost_of_a_pass(monkeypatch, per_node, drafts_pay):
    """On a simulated clock, where a pass costs 1 and each further node `per_node`."""
    clock = simulated_clock(monkeypatch, per_node)
    vlm, method = mm.wrap(*tiny.build("llava")), mm.NGram()
    for _ in range(2):
        clock[0] = 0.0
        vlm.ask(tiny.picture(0), methods=method, max_new_tokens=150, eos_token_id=[1])
    assert clock[0] < 149 / 2 if drafts_pay else 149 <= clock[0] < 149 / 0.97


def test_saved_tables(tmp_path):
    table, loaded, path = learnt([1, 2, 3, 1, 2, 4]), Table(2, 100), tmp_path / "table.json"
    table.save(path)
    loaded.load(path)
    assert loaded.followers((1, 2)) == {3: 1, 4: 1} and len(loaded) == len(table)
    stored = json.loads(path.read_text())
    for content, message in [
        (json.dumps({**stored, "version": 99}), "version 99"),
        (json.dumps({**stored, "entries": [[[1], [[2, -1]]]]}), "positive"),
        ("[]", "another kind of file"),
        ("{", "Cannot read"),
    ]:
        path.write_text(content)
        with pytest.raises(mm.MMDecodeError, match=message):
            loaded.load(path)


@pytest.mark.parametrize("size", [5, 64, 200, 1000, 4096, 4111])
def test_top_equals_topk(size):
    logits = torch.randn(50, size, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(top(logits, 4), tuple(logits.topk(4)))
