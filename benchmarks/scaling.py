"""Time per record and peak memory of `mm.run` and `mm.export` as the input grows, on a small random-weight LLaVA.

python -m benchmarks.scaling [SIZE...] [--tsv GIGABYTES...]

Every photo is different and has six questions, which lie far apart in the file. `--tsv` adds files in VLMEvalKit's
form, with a photo of 200 kB in each row. Each size runs in a fresh process on one thread, and is timed in CPU seconds,
from reading the input to the ordered output.
"""

import argparse
import base64
import io
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count, takewhile
from pathlib import Path

import torch
from PIL import Image

import mmdecode as mm
from benchmarks.timing import machine
from tests.support import tiny


def make_input(folder: Path, size: int) -> Path:
    photos = -(-size // 6)
    for number in range(photos):
        Image.new("RGB", (32, 32), number).save(folder / f"{number}.bmp")
    with (folder / "questions.jsonl").open("w") as file:
        for number in range(size):
            record = {"question_id": number, "image": f"{number % photos}.bmp", "text": f"Is it {number // photos}?"}
            print(json.dumps(record), file=file)
    return folder / "questions.jsonl"


def make_table(folder: Path, gigabytes: float) -> Path:
    Image.effect_noise((560, 560), 90).save(photo := io.BytesIO(), "JPEG", quality=85)
    with (folder / "questions.tsv").open("wb") as file:
        file.write(b"index\timage\tquestion\tA\tB\tanswer\n")
        for number in takewhile(lambda _: file.tell() < gigabytes * 1e9, count()):
            content = base64.b64encode(photo.getvalue() + b"%d" % number)  # what follows a JPEG makes each another
            file.write(b"%d\t%b\tWhich is it?\tThis\tThat\tA\n" % (number, content))
    return folder / "questions.tsv"


def timed(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def measure(make: Callable[[Path], Path]) -> str:
    torch.set_num_threads(1)
    settings = {"model": tiny.vlm("llava"), "max_new_tokens": 2, "progress": False}
    with tempfile.TemporaryDirectory() as name:
        questions, output = make(Path(name)), Path(name, "out.jsonl")
        mm.run(questions, Path(name, "warm-up.jsonl"), limit=32, **settings)
        summaries = []
        run, resume = (timed(lambda: summaries.append(mm.run(questions, output, **settings))) for _ in range(2))
        size = summaries[0].records
        assert (summaries[0].failed, summaries[1].resumed) == (0, size)
        export = timed(lambda: mm.export(output, to="csv"))
        megabytes = questions.stat().st_size / 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return (
        f"{size:,} records in {megabytes:,.0f} MB: {1000 * run / size:.2f} ms each, peak {peak:.0f} MiB; "
        f"resuming the finished run takes {resume:.1f} s, and exporting it as CSV {export:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", type=int, nargs="*", default=[1_000, 10_000, 100_000])
    parser.add_argument("--tsv", type=float, nargs="*", default=[], metavar="GIGABYTES")
    given = parser.parse_args()
    inputs = [partial(make_input, size=size) for size in given.sizes]
    inputs += [partial(make_table, gigabytes=gigabytes) for gigabytes in given.tsv]
    print(machine())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for line in pool.map(measure, inputs):
            print(line, flush=True)


if __name__ == "__main__":
    main()
