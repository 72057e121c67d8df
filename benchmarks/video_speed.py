"""The first token of a question about a video, against stock; and what a long file costs.

python -m benchmarks.video_speed first CLIP...    from the file to the first token, at one frame a second
python -m benchmarks.video_speed long CLIP        16 frames of an hour against 16 of a minute, both made of CLIP

Stock cannot read a file without torchcodec. It is given our reader, and so the same frames, in its own time.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import av

from mmdecode.defaults import DEFAULT_VIDEO_MODEL, DEFAULT_VIDEO_PROMPT
from mmdecode.utils.video import read_video

RATE, FRAMES = 30, 16


def first_tokens(clips: Sequence[Path], rounds: int, names: Sequence[str]) -> None:
    import mmdecode as mm
    from benchmarks.timing import interleave, machine, ratio
    from mmdecode.adapters.video import video_arguments

    exact = mm.load(DEFAULT_VIDEO_MODEL, dtype="float32")
    fast = mm.wrap(exact.model, exact.processor, fast=True)

    def stock(item: tuple[Path, float]) -> int:
        video = read_video(item[0], fps=item[1])
        chat = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": DEFAULT_VIDEO_PROMPT}]}]
        text = exact.processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = exact.processor(text=text, **video_arguments([video]), return_tensors="pt")
        exact.model.generate(**inputs.to(exact.model.device), max_new_tokens=1)
        return len(video.frames)

    def ours(vlm: mm.VLM, methods: str | None, **options: Any) -> Callable[[tuple[Path, float]], int]:
        return lambda item: vlm.ask(item[0], fps=item[1], methods=methods, max_new_tokens=1, **options).stats.counts[
            "frames"
        ]

    contenders = {
        "stock": stock,
        "exact": ours(exact, None),
        "framedrop": ours(exact, "framedrop"),
        "framedrop, hold": ours(exact, "framedrop:hold=true"),
        "fast": ours(fast, None),
        "fast, framedrop": ours(fast, "framedrop"),
        "fast, framedrop, hold": ours(fast, "framedrop:hold=true"),
        "fast, framedrop, max_side=512": ours(fast, "framedrop", max_side=512),
        "fast, evs": ours(fast, "evs"),
    }
    chosen = {name: own for name, own in contenders.items() if name == "stock" or name in (names or contenders)}
    runs = interleave(chosen, [(clip, 1.0) for clip in clips] * rounds, warm_up=[(clips[0], 0.1)])
    print(f"{machine()}; fast is: {fast.approximation}")
    for name, own in runs.items():
        seconds, frames = zip(*own, strict=True)
        against = ratio([time for time, _ in runs["stock"]], seconds)
        print(f"| {name} | {frames[: len(clips)]} | {', '.join(f'{own:.1f}' for own in seconds)} | {against} |")


def make_minute(clip: Path, path: Path) -> None:
    """H.264 with x264's usual keyframes, at most 250 frames apart."""
    with av.open(str(clip)) as source:
        frames = list(islice(source.decode(video=0), 60 * RATE))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", RATE, options={"preset": "veryfast"})
        stream.width, stream.height = frames[0].width, frames[0].height
        for number, frame in enumerate(islice(cycle(frames), 60 * RATE)):
            frame.pts, frame.time_base, frame.pict_type = number, Fraction(1, RATE), 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def repeat(minute: Path, path: Path, times: int) -> None:
    with av.open(str(path), "w") as container:
        for number in range(times):
            with av.open(str(minute)) as source:
                own = source.streams.video[0]
                stream = container.streams.video[0] if number else container.add_stream_from_template(own)
                shift = int(60 * number / own.time_base)
                for packet in (packet for packet in source.demux(own) if packet.size):
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    container.mux(packet)


def cost(path: Path, warm_up: Path, asks: bool) -> tuple[float, float]:
    """Seconds, and the process's peak memory in MB."""
    work: Callable[..., Any] = read_video
    if asks:
        import mmdecode as mm

        vlm = mm.load(DEFAULT_VIDEO_MODEL, dtype="float32", fast=True)

        def work(path: Path, frames: int) -> Any:
            return vlm.ask(path, frames=frames, max_new_tokens=1)

    work(warm_up, frames=1)
    began = time.perf_counter()
    work(path, frames=FRAMES)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - began, peak


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own. Its peak memory starts from that of this one, which must therefore stay small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def long_files(clip: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        apart(make_minute, clip, source := Path(folder, "source.mp4"))
        for suffix, asks in (("mp4", False), ("mkv", False), ("mp4", True)):
            files = [Path(folder, f"{minutes}.{suffix}") for minutes in (1, 60)]
            for path in files:
                apart(repeat, source, path, int(path.stem))
            pairs = [[apart(cost, path, source, asks) for path in files] for _ in range(rounds)]
            cells = []
            for measure, unit in enumerate(("s", "MB")):
                minute, hour = ([pair[own][measure] for pair in pairs] for own in (0, 1))
                ratios = [two / one for one, two in zip(minute, hour, strict=True)]
                cells.append(f"{median(minute):.4g} {unit} | {median(hour):.4g} {unit}")
                cells.append(f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
            print(f"| {'first token' if asks else 'reading'}, {suffix} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("first", "long"))
    parser.add_argument("clips", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", action="append", default=[], help="a contender to run besides stock")
    arguments = parser.parse_args()
    if arguments.what == "first":
        first_tokens(arguments.clips, arguments.rounds, arguments.only)
    else:
        long_files(arguments.clips[0], arguments.rounds)


if __name__ == "__main__":
    main()
