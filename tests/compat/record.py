"""Records what version 0.1 does, into `released/`. A later version must never be recorded over it.

To add a case, copy this folder into a checkout of commit 7392638, run the following there, and copy `released/` back:

    python -m tests.compat.record [tokens] [plugins] [real] [surface] [files]

`real` reads the photos of the folder that MMDECODE_TEST_DATA names.
"""

import hashlib
import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from unittest import mock

import mmdecode as mm
from mmdecode.adapters.generators import checkpoints
from mmdecode.adapters.generators.llamagen import ClassEmbedding, LlamaGenNetwork
from mmdecode.adapters.generators.mar import MARNetwork
from mmdecode.jobs.output import Journal
from mmdecode.training.progress import Progress
from tests.compat import cases, plugins, stored, surface
from tests.compat.harness import RELEASED, Models, differences, plain, tolerance_for
from tests.support import batch, generators, tiny

RELEASE_DIGEST = "2bf83b7c4ecaa658"
# Kernel, runtime and relative noise on the weights. The noise is far above what another CPU's rounding adds.
VARIANTS = (("native", "auto", 0.0), ("plain", "auto", 0.0), ("native", "portable", 0.0), ("native", "auto", 2e-5))


def source_digest():
    sources = sorted(Path(mm.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def write(name, results):
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in results.items()]
    (RELEASED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def steady(defined):
    """The results of the cases that no variant changes."""
    results, left = {}, dict(defined)
    for kernel, runtime, jitter in VARIANTS:
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MMDECODE_KERNEL=kernel):
            models = Models(folder, runtime, jitter)
            for name, case in list(left.items()):
                result = plain(case(models))
                if reasons := differences(result, results.setdefault(name, result), tolerance_for(name)):
                    print(f"Left out {name} ({kernel}, {runtime}, {jitter}): {reasons[0]}")
                    del left[name]
    return {name: results[name] for name in left}


def record_real():
    photos = sorted(Path(os.environ["MMDECODE_TEST_DATA"], "data/coco/images").glob("*.jpg"))

    def case(name, models):
        vlm = mm.load(device="cpu")
        models.shaken(vlm.model)
        return cases.real(name, vlm, photos, models.runtime)

    write("real", steady({name: partial(case, name) for name in cases.REAL_CASES}))


@contextmanager
def interrupted(owner, name, when):
    """Ctrl-C, just after the first call of that method for which `when` holds."""
    original = getattr(owner, name)

    def interrupting(self, *arguments, **options):
        original(self, *arguments, **options)
        if when(self):
            raise KeyboardInterrupt

    with mock.patch.object(owner, name, interrupting), suppress(KeyboardInterrupt):
        yield


def record_inputs():
    Path("photos").mkdir()
    for number in range(4):
        tiny.picture(number, (24, 20)).save(f"photos/{number}.png")
    asked = [(photo, *pair) for pair in (("cat", "yes"), ("dog", "no")) for photo in range(3)]
    records = [
        {"question_id": number, "image": f"photos/{photo}.png", "text": f"Is there a {thing}?", "label": label}
        for number, (photo, thing, label) in enumerate(asked)
    ]
    batch.write("questions.jsonl", records)


def record_runs():
    stored.run("finished.jsonl", draft_table="table.json")
    calls = count(1)
    with interrupted(Journal, "append", lambda _: next(calls) == 4):
        stored.run("interrupted.jsonl")
    # As a killed run of two processes leaves it: one line is the second process's, and the last is torn.
    first, second, third, fourth = Path("interrupted.jsonl").read_bytes().splitlines(keepends=True)
    Path("interrupted.jsonl").write_bytes(first + second + fourth[:60])
    Path(".interrupted.jsonl.parts").mkdir(exist_ok=True)
    Path(".interrupted.jsonl.parts/1-100-1.jsonl").write_bytes(third)
    stored.compare()


def record_drafters():
    stored.train("drafter")
    steps = json.loads(Path("drafter/training/progress.json").read_text())["step"]
    shutil.rmtree("drafter/training")
    with interrupted(Progress, "save", lambda progress: progress.state.get("done", 0) >= 0.75):
        stored.train("half-trained")
    answers = stored.ask_with_drafter("drafter")
    passes = sum(answer.stats.passes for answer in answers)
    return {"steps": steps, "drafted tokens": [answer.tokens for answer in answers], "drafted passes": passes}


def record_pictures():
    causal = LlamaGenNetwork(ClassEmbedding(4, 16), codes=16, grid=4, width=16, inner=32, depth=1, heads=2)
    masked = MARNetwork(
        classes=4, places=4, channels=4, prefix=2, width=8, depth=1, heads=2, head_width=8, head_depth=1
    )
    checkpoints.save(generators.randomise(causal), Path("llamagen"), heads=2, grid=4, pixels=True)
    checkpoints.save(generators.randomise(masked), Path("mar"), heads=2, pixels=True)
    tokens = {}
    for name in stored.GENERATORS:
        picture = stored.draw(name)
        picture.save(f"{name}.png")
        tokens[name] = picture.tokens
    stored.show_kept()
    return tokens


def record_files():
    folder = RELEASED / "files"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with chdir(folder):
        stored.save_model("model")
        record_inputs()
        record_runs()
        facts = {**record_drafters(), **record_pictures()}
        shutil.rmtree("model")
    write("files", plain(facts))


PARTS = {
    "tokens": lambda: write("tokens", steady(cases.CASES)),
    "plugins": lambda: write("plugins", steady(plugins.CASES)),
    "real": record_real,
    "surface": lambda: write("surface", surface.describe()),
    "files": record_files,
}

if __name__ == "__main__":
    assert source_digest() == RELEASE_DIGEST, f"{mm.__file__} is not the release."
    RELEASED.mkdir(exist_ok=True)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
