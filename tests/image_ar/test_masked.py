"""MAR's loop, CSpD, ReCAP and speculation across denoising steps."""

import math
from functools import partial

import pytest
import torch
from scipy.stats import chisquare, ks_2samp, norm

import mmdecode as mm
from mmdecode.adapters.generators import denoiser
from mmdecode.adapters.generators.base import Context
from mmdecode.adapters.generators.denoiser import Chain, Trajectory, schedule
from mmdecode.core import noise
from mmdecode.image_ar import cspd, denoising
from mmdecode.image_ar.masked import plan
from tests.support import generators

CPU = torch.device("cpu")
OPTIONS = {"iterations": 8, "steps": 6, "seed": 5, "guidance": 2.0}


@pytest.fixture(scope="module")
def painter():
    return generators.mar()


def same(first, second):
    return torch.allclose(torch.tensor(first.tokens), torch.tensor(second.tokens), atol=2e-3)


def slow_draw(network, label, seed, iterations, steps, guidance, temperature):
    """The paper's sampler, one token and one branch at a time, with the head as it is trained."""
    order = noise.uniform([noise.derive(seed, "order")], 16, CPU)[0].argsort().tolist()
    betas, times = schedule(steps, CPU).betas.tolist(), schedule(steps, CPU).times
    signal = [math.prod(1 - beta for beta in betas[: k + 1]) for k in range(steps)]
    tokens, masked = torch.zeros(16, 4), 16
    for index in range(iterations):
        known = sorted(order[: 16 - masked])
        places = known + [place for place in range(16) if place not in known]
        both = network(torch.tensor([label, 10]), tokens[known].expand(2, -1, -1), torch.tensor([places] * 2))
        left = max(1, min(masked - 1, math.floor(16 * math.cos(math.pi * (index + 1) / (2 * iterations)))))
        scale = 1 + (guidance - 1) * (16 - left) / 16
        for place in order[16 - masked : 16 - left if index + 1 < iterations else 16]:
            draws = noise.normal([noise.derive(seed, "token", place)], (steps, 4), CPU)[0]
            x = draws[0]
            for k in reversed(range(steps)):
                (wanted, v), (unwanted, _) = network.diffloss.net(x, times[k], both[:, places.index(place)]).view(
                    2, 2, 4
                )
                clean = (x - (1 - signal[k]) ** 0.5 * (unwanted + scale * (wanted - unwanted))) / signal[k] ** 0.5
                epsilon = (x - signal[k] ** 0.5 * clean.clamp(-1, 1)).double() / (1 - signal[k]) ** 0.5
                x = ((x - betas[k] * epsilon / (1 - signal[k]) ** 0.5) / (1 - betas[k]) ** 0.5).float()
                if k:
                    narrow = betas[k] * (1 - signal[k - 1]) / (1 - signal[k])
                    log_variance = ((1 + v) * math.log(betas[k]) + (1 - v) * math.log(narrow)) / 2
                    x = x + temperature * (log_variance / 2).exp() * draws[k]
            tokens[place] = x
        masked = left
    return tokens


def test_the_loop_matches_a_slow_one(painter):
    pictures = painter.draw_many([3, 8], temperature=0.9, **OPTIONS)
    for picture in pictures:
        expected = slow_draw(painter.model, picture.prompt, picture.seed, 8, 6, 2.0, 0.9)
        torch.testing.assert_close(torch.tensor(picture.tokens), expected.detach(), rtol=0, atol=5e-3)
        assert (picture.stats.passes, picture.stats.new_tokens, picture.image.size) == (8, 16, (8, 8))
    assert (expected.abs() < 0.99).float().mean() > 0.1  # not everything is clipped


@pytest.mark.parametrize("iterations", [1, 2, 64, 255, 256])
def test_every_iteration_fills_something(iterations):
    steps = plan(256, iterations, 3.0)
    assert [step.start for step in steps] == [0, *(step.stop for step in steps[:-1])] and steps[-1].stop == 256
    assert all(step.stop > step.start for step in steps)


@pytest.mark.parametrize("name", ["plain", "recap", "cspd", "speculative", "both"])
def test_a_picture_does_not_depend_on_its_batch(painter, name):
    methods = {
        "plain": None,
        "recap": "recap",
        "cspd": mm.CSpD(generators.mar(seed=1, depth=1), gamma=3),
        "speculative": "speculativedenoising:window=3",
        "both": "recap+speculativedenoising",
    }[name]
    batch = painter.draw_many([3, 8, 1], methods=methods, **OPTIONS)
    alone = painter.draw(8, methods=methods, **OPTIONS | {"seed": batch[1].seed})
    assert same(alone, batch[1]) and alone.stats.counts == batch[1].stats.counts
    assert same(batch[0], painter.draw(3, **OPTIONS)) == (name == "plain")
    assert alone.settings["approximate"] == (name in ("recap", "cspd", "both"))


def test_neutral_settings_are_ordinary_sampling(painter):
    plain = painter.draw(3, **OPTIONS)
    for method in (mm.ReCAP(cheap=0), mm.ReCAP(full=1), mm.CSpD(generators.mar(seed=1), prefill=1)):
        assert painter.draw(3, methods=method, **OPTIONS).tokens == plain.tokens
    own = painter.draw(3, methods=mm.CSpD(painter, gamma=1, prefill=0), **OPTIONS)
    assert same(own, plain) and own.stats.counts["accepted"] == 16
    for change in ({"guidance": 1}, {"negative_prompt": 4}, {"temperature": 0}, {"steps": 7}):
        assert not same(painter.draw(3, **OPTIONS | change), plain)


def test_the_head_compiles_as_one_graph(painter, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(denoiser, "_compiled_predict", denoiser._compiled_predict.__wrapped__)
    compiled = painter.draw(3, compile=True, **OPTIONS)
    assert compiled.stats.runtime == "hoisted/compiled" and same(compiled, painter.draw(3, **OPTIONS))


def test_recap_passes(painter):
    stats = painter.draw(3, methods="recap:denoising=0.5", **OPTIONS).stats
    assert (stats.passes, stats.counts) == (6, {"cheap_passes": 2, "head_calls": 6 * 6 + 2 * 3})


@pytest.mark.parametrize("depth", [1, 2])
def test_a_cheap_pass_is_exact_until_a_token_is_added(depth):
    generator = generators.mar(depth=depth).generator
    random = torch.Generator().manual_seed(0)
    labels, tokens = torch.tensor([2, 10]), torch.randn(2, 9, 4, generator=random)
    places, saved = torch.rand(2, 16, generator=random).argsort(), Context()
    full = generator.conditions(labels, tokens[:, :7], places, record=saved)
    past = saved.without(7, 12)
    torch.testing.assert_close(generator.conditions(labels, tokens[:, :0], places[:, 7:12], past), full[:, 7:12])
    cheap, exact = (
        generator.conditions(labels, tokens[:, 7:], places[:, 7:12], past),
        generator.conditions(labels, tokens, places),
    )
    assert 0 < (cheap - exact[:, 7:12]).norm() < (full - exact)[:, 7:12].norm() / 2


def trajectory(token, deviation, earlier=0.0, shape=(1, 16)):
    return Trajectory(*(torch.full(shape, value) for value in (token, math.log(deviation), earlier)))


def test_cspd_ratio():
    target, draft = trajectory(0.0, 0.0064), trajectory(0.05, 0.0064)
    assert cspd.log_ratio(target, draft, 42).exp().item() == pytest.approx(0.758, abs=1e-3)
    assert cspd.log_ratio(target, draft, 1).item() / math.log(10) == pytest.approx(-212, abs=0.5)
    # Earlier steps count as target over draft, and the last one the other way round.
    assert cspd.log_ratio(trajectory(0.0, 2.0, 0.5), trajectory(0.0, 1.0), 42).item() == pytest.approx(
        8 - 16 * math.log(2)
    )


def residual_fit(samples, target, draft, weight=1.0):
    """The p-value of `samples` under max(P - weight Q, 0)."""
    points = torch.linspace(-10, 10, 20_001).double()
    density = torch.tensor(norm.pdf(points, *target) - weight * norm.pdf(points, *draft)).clamp(min=0)
    shares = (density.cumsum(0) / density.sum())[torch.searchsorted(points, samples.double())]
    return chisquare(shares.histc(20, 0, 1)).pvalue


def test_rejected_tokens_are_drawn_from_the_residual():
    count = 4000
    target, draft = trajectory(0.3, 1.2, math.log(2), (count, 1)), trajectory(0.0, 0.7, 0.0, (count, 1))
    normal = noise.normal(range(100), (count, 1), CPU)
    replaced = cspd.resample(target, draft, normal, noise.uniform(range(100, 200), count, CPU))[:, 0]
    assert residual_fit(replaced, (0.3, 1.2), (0.0, 0.7), 0.5) > 1e-3 > residual_fit(replaced, (0.3, 1.2), (0.0, 0.7))
    exact = denoising.residual(target[:2], draft[:2], [noise.derive(key) for key in range(count)])[:, 0]
    assert residual_fit(exact, (0.3, 1.2), (0.0, 0.7)) > 1e-3


def test_cspd_passes(painter):
    stats = painter.draw(3, methods=mm.CSpD(generators.mar(seed=1), gamma=3, prefill=0.25), **OPTIONS).stats
    assert (stats.passes, stats.counts["draft_passes"]) == (4, 6)
    assert stats.counts["accepted"] < stats.counts["drafted"] == 14


class Wavy(Chain):
    """A stand-in for the head whose drafts are often right and often wrong, and whose variance follows the state."""

    def estimate(self, step, state, modulation):
        return 2 * state.tanh() + 0.5, (2 * state).cos()


@pytest.mark.parametrize(("steps", "biased"), [(10, False), (4, False), (4, True)])
def test_speculative_denoising_keeps_the_distribution(monkeypatch, steps, biased):
    """The biased sampler redraws a rejected step from the target, instead of from the residual."""
    if biased:

        def redraw(target, draft, keys):
            return target[0] + target[1].exp() * noise.normal([noise.derive(key, 0) for key in keys], (1,), CPU)

        monkeypatch.setattr(denoising, "residual", redraw)
    count, head = 20_000, generators.mar().generator.denoiser()
    chain = Wavy(head, schedule(steps, CPU), torch.zeros(1, count, 32), torch.ones(count, 1), 0.9)
    with torch.no_grad():
        plain = chain.run(noise.normal([noise.derive(key) for key in range(count)], (steps, 1), CPU).transpose(0, 1))
        tokens, calls = mm.SpeculativeDenoising(4).sample(chain, [noise.derive("b", key) for key in range(count)], 1)
    assert calls.float().mean() < 0.9 * steps
    assert (ks_2samp(tokens[:, 0], plain.tokens[:, 0]).pvalue < 1e-3) == biased


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "jacobi"}, "does not run on continuous"),
        ({"methods": "recap+recap"}, "same loop"),
        ({"methods": "cspd+speculativedenoising"}, "aligns"),
        ({"methods": "cspd:draft=nowhere"}, "not a MAR"),
        ({"methods": "speculativedenoising", "temperature": 0}, "above 0"),
        ({"iterations": 17}, "from 1 to 16"),
        ({"top_k": 5}, "does not apply"),
    ],
)
def test_refusals(painter, options, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        painter.draw(3, **options)


def test_a_draft_must_fit(painter):
    with pytest.raises(mm.MMDecodeError, match="differ in classes"):
        painter.draw(3, methods=mm.CSpD(generators.mar(classes=5)))
