"""MAR: the diffusion head at MAR-B's shape, and the approximate methods on the models of examples/train_digits.py.

python -m benchmarks.masked head [--compile]
python -m benchmarks.masked time digits
python -m benchmarks.masked speculation digits
    python -m benchmarks.masked quality digits
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.svm import SVC

import mmdecode as mm
from benchmarks.timing import interleave, machine, ratio
from examples.train_digits import training_digits
from mmdecode.adapters.generators.denoiser import Chain, Denoiser, Head, schedule
from mmdecode.core import noise

CPU = torch.device("cpu")
GUIDANCE = 2.0


def straightforward(head, conditions, draws):
    """The whole network at every step, on both branches as one batch."""
    steps, state = schedule(100, CPU), draws[0]
    for index in reversed(range(100)):
        times = steps.times[index].expand(2 * len(state))
        wanted, unwanted = head(state.repeat(2, 1), times, conditions.flatten(0, 1)).chunk(2)
        (wanted, variance), step = wanted.chunk(2, 1), steps[index]
        guided = unwanted[:, :16] + GUIDANCE * (wanted - unwanted[:, :16])
        state, log_deviation = step.gaussian(state, step.from_state * state - step.from_noise * guided, variance)
        state = state + log_deviation.exp() * draws[index] if index else state
    return state


def hoisted(denoiser, conditions, draws):
    guidance = torch.full((conditions.shape[1], 1), GUIDANCE)
    return Chain(denoiser, schedule(100, CPU), conditions, guidance, 1.0).run(draws).tokens


def time_head(compile):
    head = Head(channels=16, conditioning=768, width=1024, depth=6).eval()
    samplers = {"loop": partial(straightforward, head), "hoisted": partial(hoisted, Denoiser(head))}
    if compile:
        samplers["compiled"] = partial(hoisted, Denoiser(head, compile=True))
    for tokens in (1, 4, 16):
        items = [(torch.randn(2, tokens, 768), torch.randn(100, tokens, 16)) for _ in range(3)]
        contenders = {name: lambda item, sampler=sampler: sampler(*item) for name, sampler in samplers.items()}
        runs = interleave(contenders, items, items[:1] if compile or tokens == 1 else ())
        seconds = {name: [taken for taken, _ in run] for name, run in runs.items()}
        for name in list(samplers)[1:]:
            pairs = zip(runs["loop"], runs[name], strict=True)
            error = max(float((a - b).abs().max() / a.abs().max()) for (_, a), (_, b) in pairs)
            print(
                f"{tokens:2} tokens: loop {1000 * np.mean(seconds['loop']):.0f} ms, {name} "
                f"{1000 * np.mean(seconds[name]):.0f} ms, {ratio(seconds['loop'], seconds[name])}; error {error:.0e}"
            )


def contenders(folder):
    large, small = (mm.load(folder / name, device="cpu") for name in ("mar-large", "mar-small"))
    rows = {f"plain, {count} iterations": (large, {"iterations": count}) for count in (16, 12, 8, 4)}
    rows["ReCAP"] = (large, {"methods": mm.ReCAP()})
    rows["CSpD, gamma 4"] = (large, {"methods": mm.CSpD(small, gamma=4)})
    rows["the draft alone"] = (small, {})
    rows["SpeculativeDenoising"] = (large, {"methods": mm.SpeculativeDenoising()})
    return {name: partial(painter.draw_many, guidance=GUIDANCE, **options) for name, (painter, options) in rows.items()}


def time_methods(folder):
    torch.set_num_threads(1)  # these models are too small to share out
    draws = {name: lambda n, draw=draw: draw([n], seed=n)[0] for name, draw in contenders(folder).items()}
    runs = interleave(draws, range(8), [9])
    plain = [seconds for seconds, _ in next(iter(runs.values()))]
    for name, run in runs.items():
        seconds, stats = [taken for taken, _ in run], [picture.stats for _, picture in run]
        counts = {key: float(np.mean([own.counts[key] for own in stats])) for key in stats[0].counts}
        print(f"{name:22}{1000 * np.mean(seconds):5.0f} ms  {ratio(plain, seconds)}  {stats[0].passes} passes {counts}")


def time_speculation(folder):
    """In a batch, and at MAR-B's shape. There the weights are random, so only the cost of a call means anything."""
    torch.set_num_threads(1)
    draws = contenders(folder)
    pair = {
        name: partial(draws[name], seed=0, batch_size=8) for name in ("plain, 16 iterations", "SpeculativeDenoising")
    }
    plain, ours = ([seconds for seconds, _ in run] for run in interleave(pair, [range(8)] * 3).values())
    print(f"digits, 8 pictures at once: {ratio(plain, ours)}")

    denoiser = Denoiser(Head(channels=16, conditioning=768, width=1024, depth=6).eval(), bound=1.0)
    chain = Chain(denoiser, schedule(100, CPU), torch.randn(2, 4, 768), torch.full((4, 1), GUIDANCE), 1.0)
    pair = {
        "plain": lambda _: chain.run(torch.randn(100, 4, 16)),
        "speculative": lambda seed: mm.SpeculativeDenoising().sample(
            chain, [noise.derive(seed, n) for n in range(4)], 16
        ),
    }
    plain, ours = interleave(pair, range(3)).values()
    speed, calls = ratio([s for s, _ in plain], [s for s, _ in ours]), np.mean([int(c.max()) for _, (_, c) in ours])
    print(f"MAR-B's head, 4 tokens: {speed}, in {calls:.0f} calls instead of 100")


def frechet(first, second):
    spread = np.cov(first.T), np.cov(second.T)
    roots = np.sqrt(np.linalg.eigvals(spread[0] @ spread[1]).real.clip(0)).sum()
    return np.square(first.mean(0) - second.mean(0)).sum() + np.trace(spread[0] + spread[1]) - 2 * roots


def quality(folder, count):
    """The Fréchet distance to the held-out digits in pixel space, and how often a classifier reads the class."""
    levels, labels = (part.numpy() for part in training_digits())
    held_out, judge = load_digits().data[::5], SVC().fit(levels, labels)
    random, wanted = np.random.default_rng(0), [index % 10 for index in range(count)]
    print(f"{'training digits':22}distance {frechet(levels[random.permutation(len(levels))[:count]], held_out):5.1f}")
    for name, draw in contenders(folder).items():
        pictures = draw(wanted, seed=noise.derive("quality"), batch_size=100)
        greys = np.stack([np.asarray(picture.image)[..., 0].ravel() for picture in pictures]) * (16 / 255)
        spread = np.std([frechet(greys[random.integers(count, size=count)], held_out) for _ in range(30)])
        read = np.mean(judge.predict(greys) == wanted)
        print(f"{name:22}distance {frechet(greys, held_out):5.1f} +- {spread:.1f}, read {read:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["head", "time", "speculation", "quality"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path("digits"))
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--pictures", type=int, default=400)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        if arguments.part == "head":
            time_head(arguments.compile)
        elif arguments.part == "time":
            time_methods(arguments.folder)
        elif arguments.part == "speculation":
            time_speculation(arguments.folder)
        else:
            quality(arguments.folder, arguments.pictures)
    print(machine())


if __name__ == "__main__":
    main()
