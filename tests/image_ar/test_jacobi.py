from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from scipy.stats import chisquare

import mmdecode as mm
from examples.own_generator import PixelGPT
from mmdecode.image_ar.coupling import Coupling, couple
from mmdecode.image_ar.window import Refining, Window
from mmdecode.search.costs import Costs
from tests.support import generators, tiny
from tests.support.clock import simulated_clock

SAMPLING = {"guidance": 2.5, "top_k": 12, "temperature": 1.5}


def tokens(pictures):
    return [picture.tokens for picture in pictures]


@pytest.fixture(scope="module")
def painter():
    return generators.llamagen()


@pytest.fixture(scope="module")
def plain(painter):
    return painter.draw_many([1, 7, 7], seed=3, **SAMPLING)


@pytest.mark.parametrize(
    "spec",
    [
        *(f"jacobi:window={window}" for window in (1, 4, 16, 64, "auto")),
        "jacobi:window=16,init=above",
        "jacobi:window=16,init=random",
        "jacobi:window=16+ngram",
    ],
)
def test_a_seed_gives_the_same_tokens_at_every_window(painter, plain, spec):
    pictures = painter.draw_many([1, 7, 7], seed=3, methods=spec, batch_size=2, **SAMPLING)
    assert tokens(pictures) == tokens(plain) and plain[1].tokens != plain[2].tokens
    assert pictures[0].image.tobytes() == plain[0].image.tobytes()
    if "auto" not in spec:
        assert all((picture.stats.passes == 100) == (spec == "jacobi:window=1") for picture in pictures)


@pytest.mark.parametrize("variant", ["identical", "coupled", "sjd"])
def test_a_picture_does_not_depend_on_its_batch(painter, variant):
    options = {"methods": mm.Jacobi(variant=variant), **SAMPLING}
    last = painter.draw_many([1, 7, 4], seed=3, batch_size=2, **options)[2]
    assert painter.draw(4, seed=last.seed, **options).tokens == last.tokens


def test_options_change_the_picture(painter, plain):
    for change in ({"guidance": 1}, {"top_k": 0}, {"top_p": 0.5}, {"temperature": 1}, {"negative_prompt": 2}):
        assert painter.draw(1, seed=3, **SAMPLING | change).tokens != plain[0].tokens
    spelt_out = painter.draw(1, seed=3, top_k=12, temperature=1.5, methods="cfg:scale=2.5")
    assert spelt_out.tokens == plain[0].tokens


class Stale(Coupling):
    """The fault of a released sampler: a slot that is accepted keeps the distribution that it had."""

    def choose(self, picks, scores):
        before = {row: (dict(Window.of(row).tokens), dict(Window.of(row).sources)) for row, _ in picks}
        chosen = super().choose(picks, scores)
        for (row, node), token in zip(picks, chosen.tolist(), strict=True):
            (guesses, sources), position = before[row], row.position(node)
            if guesses.get(position) == token:
                Window.of(row).sources[position] = sources[position]
        return chosen


@dataclass(frozen=True)
class StaleJacobi(mm.Jacobi):
    def search(self, engine):
        return Stale(engine)


def fit(method, grid, samples):
    """The p-value of the pictures' frequencies, with rare pictures pooled."""
    generator = generators.Enumerated(grid)
    pictures = mm.wrap(generator).draw_many(count=samples, seed=0, methods=method, temperature=0.8, batch_size=500)
    counts, chances = Counter(map(tuple, tokens(pictures))), generator.distribution(0.8)
    common = [picture for picture, chance in chances.items() if chance * samples >= 10]
    seen, expected = [counts[picture] for picture in common], [chances[picture] * samples for picture in common]
    return chisquare([*seen, samples - sum(seen)], [*expected, samples - sum(expected)]).pvalue


@pytest.mark.parametrize(
    ("spec", "grid"),
    [
        ("jacobi:window=4", (1, 5)),
        ("jacobi:window=4,variant=coupled", (1, 5)),
        ("jacobi:window=4,variant=sjd,init=random", (1, 5)),
        ("jacobi:window=4,variant=sjd,init=left", (1, 5)),
        ("jacobi:window=3,variant=sjd,init=above", (2, 2)),
        ("jacobi:window=3,variant=coupled,init=random", (2, 2)),
    ],
)
def test_exact_variants_follow_the_enumerated_distribution(spec, grid):
    assert fit(spec, grid, 4000) > 1e-3


def test_a_stale_distribution_fails_the_same_test():
    assert fit(StaleJacobi(4, "coupled"), (1, 5), 4000) < 1e-5


def test_coupling_twice_needs_the_latest_distribution():
    count, generator = 40_000, torch.Generator().manual_seed(0)
    first, second, third = (torch.tensor([1 - p, p]).expand(count, 2) for p in (0.2, 0.7, 0.5))
    uniform = torch.rand(2, count, 2, generator=generator)
    drafts = torch.multinomial(first, 1, generator=generator)[:, 0]
    once = couple(drafts, first, second, uniform[0])
    assert (once == drafts).float().mean() == pytest.approx(0.5, abs=0.01)  # the overlap, which is the most possible
    assert couple(once, second, third, uniform[1]).float().mean() == pytest.approx(0.5, abs=0.01)
    stale = torch.where((once == drafts)[:, None], first, second)
    assert couple(once, stale, third, uniform[1]).float().mean() == pytest.approx(0.67, abs=0.01)


@pytest.mark.parametrize(("init", "back"), [("left", 1), ("above", 10)])
def test_first_guesses_copy_a_neighbour(painter, monkeypatch, init, back):
    extend, checked = Refining._extend, []

    def watched(self, row, limit):
        known, chain = set(Window.of(row).tokens), extend(self, row, limit)
        whole = row.tokens + chain
        fresh = [at for at in range(len(row.tokens), len(whole)) if at not in known and at > 10 and at % 10]
        checked.extend(whole[at] == whole[at - back] for at in fresh)
        return chain

    monkeypatch.setattr(Refining, "_extend", watched)
    painter.draw(1, seed=0, temperature=30, methods=mm.Jacobi(8, init=init))
    assert len(checked) > 30 and all(checked)


def test_passes_on_a_trained_model(golden):
    painter = mm.wrap(PixelGPT(golden.weights("igpt_mnist")))
    passes = {
        variant: sum(p.stats.passes for p in painter.draw_many(count=4, seed=0, methods=mm.Jacobi(32, variant, "left")))
        for variant in ("identical", "coupled", "sjd")
    }
    assert max(passes["identical"], passes["coupled"]) < min(passes["sjd"], 4 * 784 / 5)


@pytest.mark.parametrize(
    ("per_node", "temperature", "most"), [(0.005, 30, 0.2), (0.3, 0.3, 1 / 0.95), (1, 1, 1 / 0.95)]
)
def test_the_window_follows_the_cost_of_a_pass(monkeypatch, per_node, temperature, most):
    """Hot sampling is easy to guess, and cold sampling from random weights is not."""
    clock = simulated_clock(monkeypatch, per_node)
    generators.llamagen(grid=24).draw(1, seed=0, temperature=temperature, methods="jacobi")
    assert clock[0] < most * 575


@pytest.mark.parametrize("options", [{}, {"temperature": 2.0}, {"temperature": 2.0, "repetition_penalty": 1.3}])
def test_on_text(options):
    def ask(methods):
        return tiny.vlm("llava").ask(tiny.picture(0), methods=methods, seed=1, max_new_tokens=40, **options)

    plain, drafted = ask("vcd"), ask("vcd+jacobi:window=8")
    assert drafted.tokens == plain.tokens and drafted.stats.passes <= plain.stats.passes
    assert (ask("vcd+jacobi:variant=coupled").tokens == plain.tokens) == (not options)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("jacobi:window=0", "between 1 and 256"),
        ("jacobi:init=above", "no token above"),
        ("jacobi:variant=sjd+ngram", "no second drafter"),
        ("cfg", "is for image"),
        ("recap", "is for continuous"),
    ],
)
def test_refusals_on_text(spec, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        tiny.vlm("llava").ask(tiny.picture(0), methods=spec)


def test_unlucky_first_timings_do_not_stop_drafting(monkeypatch):
    clock, painter, record = simulated_clock(monkeypatch, 0.005), generators.llamagen(grid=24), Costs.record
    spikes = [1.6] * 4
    monkeypatch.setattr(
        Costs,
        "record",
        lambda self, drafted, seconds: record(self, drafted, seconds * (spikes.pop() if drafted and spikes else 1)),
    )
    painter.draw(1, seed=0, temperature=30, methods="jacobi")
    assert not spikes and clock[0] < 575 / 2
