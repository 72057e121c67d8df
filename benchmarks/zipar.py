"""ZipAR beside exact Jacobi decoding on small trained models: passes, time, and what ZipAR's pictures lose.

python -m benchmarks.zipar GOLDEN/igpt_mnist.weights.safetensors 24 19 16 8

The divergence is log q - log p over a set's own pictures, where q is what it drew from and p is the plain model.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import mmdecode as mm
from benchmarks.timing import interleave, machine, ratio
from examples.own_generator import PixelGPT
from mmdecode.api.drawing import drawing_of


def divergences(generator, methods, prompts, seeds, guidance):
    """In nats, for each picture."""
    options = {"guidance": guidance, "top_k": 0, "batch_size": 32}
    drawing, plain = drawing_of(generator, {**options, "methods": methods}), drawing_of(generator, options)
    requests = (
        drawing.request(drawing.prompt(prompt), seed, prompt) for prompt, seed in zip(prompts, seeds, strict=True)
    )
    noted = (
        replace(own, annotate=lambda choice: float(choice.scores.log_softmax(-1)[choice.token])) for own in requests
    )
    outputs = list(drawing.engine.run(noted))
    under_plain = plain.log_likelihoods([drawing.picture(output, output.tag) for output in outputs])
    return np.array([sum(output.notes) for output in outputs]) - drawing.length * np.array(under_plain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("windows", type=int, nargs="+")
    parser.add_argument("--pictures", type=int, default=128, help="for the divergence")
    parser.add_argument("--timed", type=int, default=12)
    parser.add_argument("--guidance", type=float)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # these models are too small to share out
    painter = mm.load(arguments.model, device="cpu") if arguments.model.is_dir() else mm.wrap(PixelGPT(arguments.model))
    seeds, classes = range(3000, 3000 + arguments.pictures), painter.generator.classes
    prompts = [seed % classes if classes else None for seed in seeds]

    def drawing(methods):
        return lambda at: painter.draw(prompts[at], seed=seeds[at], methods=methods, guidance=arguments.guidance)

    specs = [None, "jacobi", *(f"zipar:window={window}" for window in arguments.windows)]
    runs = interleave({spec: drawing(spec) for spec in specs}, range(arguments.timed), warm_up=[0])
    print(f"{arguments.model.name}; {machine()}")
    for spec, run in runs.items():
        passes = np.mean([picture.stats.passes for _, picture in run])
        speed = ratio([taken for taken, _ in runs[None]], [taken for taken, _ in run])
        damage = ""
        if spec:
            nats = divergences(painter.generator, spec, prompts, seeds, arguments.guidance)
            low, high = np.quantile(np.random.default_rng(0).choice(nats, (2000, len(nats))).mean(1), [0.025, 0.975])
            damage = f"{nats.mean():.1f} ({low:.1f} to {high:.1f})"
        print(f"| {spec or 'plain'} | {passes:.0f} | {speed} | {damage} |", flush=True)


if __name__ == "__main__":
    main()
