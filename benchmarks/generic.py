"""The generic runner against stock `generate`: one tile, 128 tokens, float32.

The model has an adapter, which is set aside, so that it takes the route of a model that has none.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean

import mmdecode as mm
from benchmarks.captions import prepare, timed
from benchmarks.timing import interleave, machine, ratio
from mmdecode.adapters.generic import GenericAdapter
from mmdecode.defaults import DEFAULT_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=10, help="photos, or batches")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--with", dest="sets", action="append", default=[], metavar="SPEC[+SPEC]")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    given = parser.parse_args()

    vlm = mm.load(given.model, device="cpu")
    adapter, end = GenericAdapter(vlm.model, vlm.processor), vlm.model.generation_config.eos_token_id
    calls = {"stock": vlm.model.generate, "no method": partial(mm.generate, adapter)}
    calls |= {spec: partial(mm.generate, adapter, methods=spec, seed=0) for spec in given.sets}
    photos = sorted(given.photos.glob("*.jpg"))
    first, *batches = (prepare(vlm.processor, photos[n * given.batch :][: given.batch]) for n in range(given.count + 1))
    timings = interleave({name: partial(timed, call, end) for name, call in calls.items()}, batches, [first])
    results = {name: [run for _, run in runs] for name, runs in timings.items()}

    stock = results["stock"]
    titles = ["", "Decode, ms per token", "Against stock", "Whole request, s", "Against stock", "Stock's tokens"]
    print(f"{machine()}\n\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name, runs in results.items():
        decode, whole = [run.per_token for run in runs], [run.whole for run in runs]
        same = [a == b for ours, own in zip(runs, stock, strict=True) for a, b in zip(ours.rows, own.rows, strict=True)]
        cells = [name, f"{1e3 * fmean(decode):.1f}", ratio([run.per_token for run in stock], decode)]
        cells += [f"{fmean(whole):.2f}", ratio([run.whole for run in stock], whole), f"{sum(same)} of {len(same)}"]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
