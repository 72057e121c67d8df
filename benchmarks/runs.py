"""`mm.run` against stock loops on SmolVLM-256M: one tile, greedy, float32, from image files to answers.

python -m benchmarks.runs pope COCO        six questions per photo, against a one-by-one and a batched loop
python -m benchmarks.runs vcd COCO         the same with VCD, against a plain two-pass loop
python -m benchmarks.runs together COCO    the three POPE files in one run
python -m benchmarks.runs caption COCO --stock-batch 32

COCO holds `images/` and `pope_{adversarial,popular,random}.jsonl`.
"""

import argparse
import hashlib
import math
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import mmdecode as mm
from benchmarks.timing import interleave, machine, now, ratio
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.noise import derive
from mmdecode.core.prompt import Visual
from mmdecode.defaults import DEFAULT_MODEL
from mmdecode.hallucination.vcd import noised
from mmdecode.records import read_records
from mmdecode.utils.images import open_image

Work = tuple[Sequence[tuple[Path, str]], int]  # (photo, prompt) pairs, and the most tokens of an answer

ONE_WORD, CAPTION, SIDE = "\nAnswer the question using a single word or phrase.", "Describe this image in detail.", 512


def prepare(vlm: Any, pairs: Sequence[tuple[Path, str]]) -> Any:
    chats = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}] for _, text in pairs]
    return vlm.processor(
        text=[vlm.processor.apply_chat_template(chat, add_generation_prompt=True) for chat in chats],
        images=[[open_image(photo)] for photo, _ in pairs],
        size={"longest_edge": SIDE},
        padding=True,
        padding_side="left",
        return_tensors="pt",
    ).to(vlm.model.device)


def stock(vlm: Any, batch: int, work: Work) -> list[str]:
    pairs, tokens = work
    answers = []
    for start in range(0, len(pairs), batch):
        inputs = prepare(vlm, pairs[start : start + batch])
        ids = vlm.model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        answers += vlm.processor.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [answer.strip() for answer in answers]


@torch.no_grad()
def two_pass(vlm: Any, work: Work) -> list[str]:
    """VCD as its authors run it: two cached forward passes per token. The noise is the run's, so answers compare."""
    (pairs, most), method, answers = work, mm.VCD(), []
    ends = torch.tensor(vlm.model.generation_config.eos_token_id).flatten().tolist()
    for photo, text in pairs:
        clean = dict(prepare(vlm, [(photo, text)]))
        key = derive(derive(0, "photo", hashlib.sha256(photo.read_bytes()).digest()), "image", "vcd", 0)
        pixels = noised(Visual(clean["pixel_values"], 0), method.noise_step, key).pixels
        feeds, tokens = [clean, {**clean, "pixel_values": pixels}], list[int]()
        while len(tokens) < most and not set(tokens) & set(ends):
            outputs = [vlm.model(**feed, use_cache=True, logits_to_keep=1) for feed in feeds]
            real, distorted = (output.logits[0, -1] for output in outputs)
            scores = (1 + method.alpha) * real - method.alpha * distorted
            token = scores.masked_fill(real < real.max() + math.log(method.beta), -math.inf).argmax()
            tokens.append(int(token))
            feeds = [{"input_ids": token.view(1, 1), "cache": output.cache} for output in outputs]
        answers.append(vlm.processor.decode(tokens, skip_special_tokens=True).strip())
    return answers


def ours(vlm: Any, methods: str | None, work: Work) -> list[str]:
    """A whole run each time: nothing is kept from the one before, not even the n-gram table."""
    records = [{"image": photo, "question": text} for photo, text in work[0]]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"methods": methods, "max_side": SIDE, "max_new_tokens": work[1], "progress": False}
        return [line["answer"] for line in mm.run(records, Path(folder, "out.jsonl"), model=vlm, **settings)]


def pope(coco: Path, variants: Sequence[str]) -> dict[Path, list[tuple[Path, str]]]:
    questions: dict[Path, list[tuple[Path, str]]] = {}
    for record in (record for variant in variants for record in read_records(coco / f"pope_{variant}.jsonl")):
        photo = coco / "images" / record.fields["image"]
        questions.setdefault(photo, []).append((photo, record.fields["text"] + ONE_WORD))
    return questions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["pope", "vcd", "together", "caption"])
    parser.add_argument("coco", type=lambda name: Path(name).absolute())
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, help="default: 3, or 1 for captions")
    parser.add_argument("--photos", type=int, help="per round; default: 1, or 32 for captions")
    parser.add_argument("--stock-batch", type=int, nargs="+", help="default: 1 and 6 for pope, 32 for captions, else 1")
    given = parser.parse_args()
    vlm, captions = mm.load(given.model, dtype="float32"), given.part == "caption"

    if captions:
        questions = {photo: [(photo, CAPTION)] for photo in sorted((given.coco / "images").absolute().glob("*.jpg"))}
    else:
        questions = pope(given.coco, ["adversarial", "popular", "random"][: 3 if given.part == "together" else 1])
    groups, size = list(questions.values()), given.photos or (32 if captions else 1)
    rounds: list[Work] = [
        ([pair for group in groups[number * size : (number + 1) * size] for pair in group], 128 if captions else 8)
        for number in range(given.rounds or (1 if captions else 3))
    ]
    batches = given.stock_batch or {"pope": [1, 6], "caption": [32]}.get(given.part, [1])
    peers: dict[str, Callable[[Work], list[str]]] = {f"stock, batch {n}": partial(stock, vlm, n) for n in batches}
    if given.part == "vcd":
        peers = {"two-pass loop": partial(two_pass, vlm)}
    contenders = {"mm.run": partial(ours, vlm, "vcd" if given.part == "vcd" else None), **peers}
    interleave(contenders, [], warm_up=[(groups[-1][:1], 2)])
    encoding, features = list[float](), VisionAdapter.features

    def timed_features(*arguments: Any) -> Any:
        began, result = now(), features(*arguments)
        encoding.append(now() - began)
        return result

    with mock.patch.object(VisionAdapter, "features", timed_features):
        runs = interleave(contenders, rounds)

    count = sum(len(pairs) for pairs, _ in rounds)
    print(f"{machine()}\n{count} records about {size * len(rounds)} photos in {len(rounds)} rounds")
    seconds = {name: [time for time, _ in run] for name, run in runs.items()}
    answers = {name: [answer for _, own in run for answer in own] for name, run in runs.items()}
    for name in runs:
        same = sum(a == b for a, b in zip(answers[name], answers["mm.run"], strict=True))
        versus = f"; mm.run is {ratio(seconds[name], seconds['mm.run'])}, {same} of {count} answers the same"
        print(
            f"{name}: {sum(seconds[name]):.1f} s, {count / sum(seconds[name]):.2f} per second{versus * (name in peers)}"
        )
    print(f"mm.run spent {sum(encoding) / sum(seconds['mm.run']):.0%} of its time in the vision encoder")


if __name__ == "__main__":
    main()
