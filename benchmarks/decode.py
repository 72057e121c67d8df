"""Captioning with mmdecode against stock `generate`: one tile, 128 tokens, float32.

warm       fill the n-gram table from these photos
time       stock, no method, and each --with, in turns
memory     peak resident memory
bfloat16   how often rounding changes the tokens

In a --with, `ngram` starts empty and `warm` is an NGram that has read the table.
"""

import argparse
import resource
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import mmdecode as mm
from benchmarks.captions import PROMPT, SIDE, TOKENS, Run, prepare, timed
from benchmarks.timing import interleave, machine, ratio
from mmdecode.api.specs import parse
from mmdecode.defaults import DEFAULT_MODEL


def table(path: Path) -> mm.NGram:
    method = mm.NGram()
    method.table.load(path)
    return method


def maker(spec: str, path: Path) -> Callable[[], list[Any]]:
    """The methods of `spec`, with their tables made afresh, so that none learns from the photos that are timed."""
    parts = [part if part == "warm" else parse(part) for part in spec.split("+")]
    return lambda: [table(path) if m == "warm" else replace(m) if isinstance(m, mm.NGram) else m for m in parts]


def contenders(vlm: mm.VLM, given: argparse.Namespace) -> dict[str, Callable[[Any], Any]]:
    model, end = vlm.model, vlm.model.generation_config.eos_token_id
    sampling = {"do_sample": True, "temperature": given.temperature, "top_k": 0} if given.temperature else {}

    def ours(make: Callable[[], Any], inputs: Any) -> Run:
        return timed(
            partial(mm.generate, model, methods=make(), processor=vlm.processor, seed=0, **sampling), end, inputs
        )

    stock: dict[str, dict[str, Any]] = {"stock": {}}
    if given.prompt_lookup:
        # Left alone, it proposes image placeholders and then fails.
        stock["stock, prompt lookup"] = {
            "prompt_lookup_num_tokens": 5,
            "suppress_tokens": [model.config.image_token_id],
        }
    if given.assistant:
        stock["stock, assisted"] = {"assistant_model": mm.load(given.assistant, device=str(model.device)).model}
    found = {name: partial(timed, partial(model.generate, **own, **sampling), end) for name, own in stock.items()}
    found["no method"] = partial(ours, list)
    found |= {spec: partial(ours, maker(spec, given.table)) for spec in given.sets}
    if given.llama_cpp:
        from benchmarks.llamacpp import LlamaCpp

        found["llama.cpp"] = partial(LlamaCpp(model).run, TOKENS)
    return found


def race(vlm: mm.VLM, photos: Sequence[Path], given: argparse.Namespace) -> None:
    """The first photo warms up."""
    groups = [photos[:1], *(photos[1 + n * given.batch :][: given.batch] for n in range(given.count or 10))]
    first, *batches = (prepare(vlm.processor, group, given.prompt) for group in groups)
    timings = interleave(contenders(vlm, given), batches, [first])
    results = {name: [run for _, run in runs] for name, runs in timings.items()}
    peers = {
        name: [run.per_token for run in results[name]]
        for name in ("stock", "no method", "llama.cpp")
        if name in results
    }
    # Samples come from different generators, so there the reference is our own plain decoding.
    reference = [row for run in results["no method" if given.temperature else "stock"] for row in run.rows]

    titles = ["", "Tokens", "First token, s", "Decode, ms per token", *(f"Against {name}" for name in peers)]
    titles += ["Whole request, s", "Against stock", "Against no method", "Tokens per pass", "Same tokens"]
    print(f"{machine()}\n\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name, runs in results.items():
        decode, whole = [run.per_token for run in runs], [run.whole for run in runs]
        rows = [row for run in runs for row in run.rows]
        cells = [
            name,
            f"{fmean(map(len, rows)):.0f}",
            f"{fmean(run.first for run in runs):.2f}",
            f"{1e3 * fmean(decode):.1f}",
            *(ratio(peer, decode) for peer in peers.values()),
            f"{fmean(whole):.2f}",
            *(ratio([run.whole for run in results[peer]], whole) for peer in ("stock", "no method")),
            f"{sum(run.steps for run in runs) / sum(run.passes for run in runs):.2f}",
            f"{sum(a == b for a, b in zip(rows, reference, strict=True))} of {len(rows)}",
        ]
        print(f"| {' | '.join(map(str, cells))} |")


def peak(options: argparse.Namespace, photo: Path) -> None:
    """One request in this process, and its peak resident memory in MiB."""
    if options.who == "stock":
        model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
        model.generate(**prepare(AutoProcessor.from_pretrained(options.model), [photo]), max_new_tokens=TOKENS)
    else:
        methods = [mm.VCD(), table(options.table)] if options.who == "guarded" else []
        mm.load(options.model, device="cpu").ask(photo, PROMPT, methods=methods, max_side=SIDE, max_new_tokens=TOKENS)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10))


def rounding(vlm: mm.VLM, photos: Sequence[Path], path: Path) -> None:
    """In bfloat16: captions that differ, and how many tokens agreed before each first difference."""
    end, options = vlm.model.generation_config.eos_token_id, {"max_side": SIDE, "max_new_tokens": TOKENS}
    plain = [vlm.ask(photo, PROMPT, **options).tokens for photo in photos]
    others = {
        "stock": [timed(vlm.model.generate, end, prepare(vlm.processor, [photo])).rows[0] for photo in photos],
        "drafted": [vlm.ask(photo, PROMPT, methods=table(path), **options).tokens for photo in photos],
        "batched": [answer.tokens for answer in vlm.ask_many(photos, PROMPT, **options)],
    }
    for name, rows in others.items():
        pairs = list(zip(plain, rows, strict=True))
        agreed = sum(next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(a)) for a, b in pairs)
        print(f"{name}: {sum(a != b for a, b in pairs)} of {len(pairs)} captions differ, after {agreed} equal tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["warm", "time", "memory", "bfloat16"])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--table", type=Path, default=Path("table.json"))
    parser.add_argument("--with", dest="sets", action="append", default=[], metavar="SPEC[+SPEC]")
    parser.add_argument("--count", type=int, help="photos, or batches")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--llama-cpp", action="store_true")
    parser.add_argument("--prompt-lookup", action="store_true", help="add that of transformers")
    parser.add_argument("--assistant", metavar="MODEL", help="add transformers' assisted generation")
    parser.add_argument("--who", help=argparse.SUPPRESS)
    given = parser.parse_args()
    photos = sorted(given.photos.glob("*.jpg"))

    if given.who:
        return peak(given, photos[0])
    if given.part == "memory":
        command = [sys.executable, "-m", "benchmarks.decode", *sys.argv[1:], "--who"]
        peaks = {who: int(subprocess.check_output([*command, who])) for who in ("stock", "plain", "guarded")}
        return print(
            *(f"{who}: {size} MiB, {size / peaks['stock']:.2f}x stock" for who, size in peaks.items()), sep="\n"
        )

    vlm = mm.load(given.model, device="cpu", dtype="bfloat16" if given.part == "bfloat16" else None)
    if given.part == "warm":
        method = mm.NGram(nodes=1)
        vlm.ask_many(photos[: given.count or 160], PROMPT, methods=method, max_side=SIDE, max_new_tokens=TOKENS)
        method.table.save(given.table)
    elif given.part == "bfloat16":
        rounding(vlm, photos[: given.count or 8], given.table)
    else:
        race(vlm, photos, given)


if __name__ == "__main__":
    main()
