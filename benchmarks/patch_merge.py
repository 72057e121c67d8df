"""What `PatchMerge` saves on a GPU: the encoders of two real shapes, with random weights in bfloat16.

python -m benchmarks.patch_merge            # --small rehearses it on a CPU
"""

import argparse
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch

from benchmarks.gpu_models import SUBJECTS
from benchmarks.timing import interleave, ratio
from mmdecode.adapters import adapt
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.prompt import Visual

KEEPS = (1.0, 0.6, 0.4)
_LARGE = 3  # times the usual side, for an encoder that takes any size


def enlarged(visual: Visual) -> Visual:
    grid = tuple(_LARGE * side for side in visual.extras["grid"])
    pixels = torch.randn_like(visual.pixels.repeat(_LARGE**2, 1))
    return Visual(pixels, visual.tokens * _LARGE**2, {"grid": grid})


def race(adapter: VisionAdapter, visual: Visual, count: int) -> dict[str, list[float]]:
    def encode(keep: float, turn: int) -> None:
        adapter.features(replace(visual, patch_keep=keep))

    timings = interleave({str(keep): partial(encode, keep) for keep in KEEPS}, range(count), warm_up=range(3))
    return {keep: [seconds for seconds, _ in runs] for keep, runs in timings.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--count", type=int, default=10)
    given = parser.parse_args()
    print("a CPU" if given.small else torch.cuda.get_device_name(), f"torch {torch.__version__}", sep=", ")
    for name, build in SUBJECTS.items():
        subject = build(given.small)
        adapter, batch = adapt(subject.model), subject.batch(1)
        (usual,) = adapter.split(batch["input_ids"], None, batch)[0].images
        for visual in [usual, *([enlarged(usual)] if "grid" in usual.extras else [])]:
            seconds = race(adapter, visual, given.count)
            for keep, own in seconds.items():
                against = ratio(seconds["1.0"], own)
                print(f"{name}, {visual.tokens} tokens, keep {keep}: {1e3 * fmean(own):.1f} ms, {against}", flush=True)


if __name__ == "__main__":
    main()
