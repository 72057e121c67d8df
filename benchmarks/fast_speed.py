"""The fast settings against stock `generate` and llama.cpp, taking turns on the same photos.

python -m benchmarks.fast_speed first PHOTOS      from the file to the first token, one tile, each part and all
python -m benchmarks.fast_speed tiled PHOTOS      the same with the processor's own tiling
python -m benchmarks.fast_speed caption PHOTOS    128 tokens from prepared inputs; --llama-cpp FOLDER adds that peer

`--draft-table` takes what `mmdecode run OTHER_PHOTOS --fast -m vcd --draft-table FILE` has learnt.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import mmdecode as mm
from benchmarks.captions import PROMPT, SIDE, TOKENS, Run, prepare, timed
from benchmarks.decode import table
from benchmarks.lower_resolution import LowerResolution
from benchmarks.timing import interleave, machine, ratio
from mmdecode.api.messages import conversation
from mmdecode.api.vlm import VLM
from mmdecode.defaults import DEFAULT_MODEL

Contenders = dict[str, Callable[[Any], Any]]


def rewrapped(vlm: VLM, **options: Any) -> Any:
    return mm.wrap(vlm.model, vlm.processor, **options)


def first_tokens(exact: VLM, tiled: bool) -> Contenders:
    side, fast = None if tiled else SIDE, rewrapped(exact, fast=True)

    def stock(photo: Path) -> None:
        messages, images = conversation(photo, PROMPT, None)
        size = {} if tiled else {"size": {"longest_edge": SIDE}}
        text = exact.processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = exact.processor(text=text, images=[images], return_tensors="pt", **size)
        exact.model.generate(**inputs, max_new_tokens=1)

    def ours(vlm: VLM, methods: str | None = None) -> Callable[[Path], Any]:
        return partial(vlm.ask, prompt=PROMPT, methods=methods, max_side=side, max_new_tokens=1)

    if tiled:
        return {"stock": stock, "fast": ours(fast), "fast, tiledrop": ours(fast, "tiledrop")}
    smaller = mm.wrap(LowerResolution(exact.model, exact.processor), fast=True)
    return {
        "stock": stock,
        "exact": ours(exact),
        "patchmerge alone": ours(exact, "patchmerge"),
        "encoder alone": ours(rewrapped(exact, encoder_precision="auto")),
        "fast without merging": ours(fast, "patchmerge:keep=1"),
        "fast": ours(fast),
        "fast, keep 0.65": ours(fast, "patchmerge:keep=0.65"),
        "fast, keep 0.55": ours(fast, "patchmerge:keep=0.55"),
        "fast, 416 pixels": ours(smaller, "patchmerge:keep=1"),
    }


def captions(exact: VLM, llama_folder: Path | None, draft_table: Path | None) -> Contenders:
    """Every caption has all its tokens, so that all do the same work."""
    fast, end = rewrapped(exact, fast=True), exact.model.generation_config.eos_token_id

    def ours(methods: Any) -> Callable[[Any], Run]:
        return partial(timed, partial(mm.generate, fast, methods=methods, seed=0, min_new_tokens=TOKENS), end)

    found: Contenders = {"stock": partial(timed, partial(exact.model.generate, min_new_tokens=TOKENS), end)}
    found |= {"fast": ours(None), "fast, vcd": ours("vcd")}
    if draft_table:  # read afresh, so that no caption is drafted from an earlier one's
        found["fast, vcd, warm"] = lambda inputs: ours(["vcd", table(draft_table)])(inputs)
    if llama_folder:
        from benchmarks.llamacpp import LlamaCppVision

        found["llama.cpp"] = partial(LlamaCppVision(exact.model, exact.processor, llama_folder).run, TOKENS)
    return found


def report(title: str, seconds: Mapping[str, Sequence[float]]) -> None:
    peers = [name for name in ("stock", "llama.cpp") if name in seconds]
    print(f"\n| {title} | ms |{''.join(f' Against {name} |' for name in peers)}\n{'|---' * (2 + len(peers))}|")
    for name, own in seconds.items():
        print(f"| {name} | {1e3 * fmean(own):.1f} |{''.join(f' {ratio(seconds[peer], own)} |' for peer in peers)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["first", "tiled", "caption"])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--count", type=int, default=10, help="photos, after one that warms up")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="where its model files are kept")
    parser.add_argument("--draft-table", type=Path, metavar="FILE")
    given = parser.parse_args()
    exact = mm.load(given.model, device="cpu")
    first, *photos = sorted(given.photos.glob("*.jpg"))[: given.count + 1]
    print(f"{machine()}\n{given.model} as: {rewrapped(exact, fast=True).approximation}")

    if given.part != "caption":
        timings = interleave(first_tokens(exact, given.part == "tiled"), photos, [first])
        return report("First token", {name: [seconds for seconds, _ in own] for name, own in timings.items()})
    warm_up, *batches = (prepare(exact.processor, [photo]) for photo in (first, *photos))
    timings = interleave(captions(exact, given.llama_cpp, given.draft_table), batches, [warm_up])
    for title, figure in (("First token", "first"), ("Each further token", "per_token"), ("Whole caption", "whole")):
        report(title, {name: [getattr(run, figure) for _, run in own] for name, own in timings.items()})


if __name__ == "__main__":
    main()
