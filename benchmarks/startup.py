"""From the command to its first token: `mmdecode ask` against a stock transformers script, each in a fresh process.

Both load a cached model in float32 on the CPU, and answer the same question about the same photo with one token.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks.timing import interleave, machine, ratio
from mmdecode.defaults import DEFAULT_MODEL, DEFAULT_PROMPT

# It imports nothing of ours, and is as quiet as the command.
STOCK = """
import sys

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

name, photo, question, side = sys.argv[1:]
processor = AutoProcessor.from_pretrained(name)
model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
text = processor.apply_chat_template(messages, add_generation_prompt=True)
image = Image.open(photo).convert("RGB")
inputs = processor(text=text, images=[image], size={"longest_edge": int(side)}, return_tensors="pt")
tokens = model.generate(**inputs, max_new_tokens=1, do_sample=False)
print(processor.decode(tokens[0, -1:], skip_special_tokens=True).strip(), flush=True)
"""
# The warm-up may write a checkout's bytecode, as installing it would have.
SETTINGS = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONDONTWRITEBYTECODE": ""}


@dataclass(frozen=True)
class Start:
    first_token: float  # seconds from starting the process
    cpu: float  # seconds of all its threads until then, which other programs disturb less
    text: str


def start(arguments: Sequence[str]) -> Start:
    """Run Python to its end, and note when it first printed."""
    command = [sys.executable, *arguments]
    environment = os.environ | SETTINGS
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as process:
        assert process.stdout is not None
        first = os.read(process.stdout.fileno(), 1)
        seconds = time.perf_counter() - began
        used = psutil.Process(process.pid).cpu_times()
        rest, complaints = process.communicate()
    if process.returncode:
        sys.exit(complaints.decode())
    return Start(seconds, used.user + used.system, (first + rest).decode().strip())


def stock(model: str, side: int, photo: Path) -> Start:
    return start(["-c", STOCK, model, str(photo), DEFAULT_PROMPT, str(side)])


def ours(model: str, side: int, photo: Path) -> Start:
    flags = [f"--model={model}", f"--max-side={side}", "--max-new-tokens=1", "--device=cpu"]
    return start(["-m", "mmdecode", "ask", str(photo), *flags])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=7, help="starts of each, after one to warm up")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="of the SmolVLM or Idefics3 family")
    parser.add_argument("--max-side", type=int, default=512)
    given = parser.parse_args()

    first, *photos = sorted(given.photos.glob("*.jpg"))[: given.count + 1]
    scripts = {"stock": stock, "ours": ours}
    contenders = {name: partial(script, given.model, given.max_side) for name, script in scripts.items()}
    timings = interleave(contenders, photos, [first])

    measures = {
        "First token": {name: [run.first_token for _, run in runs] for name, runs in timings.items()},
        "CPU time until then": {name: [run.cpu for _, run in runs] for name, runs in timings.items()},
        "Exit": {name: [seconds for seconds, _ in runs] for name, runs in timings.items()},
    }
    print(f"{machine()}\n\n| | Stock, s | Ours, s | Share of stock's time |\n|---|---|---|---|")
    for title, seconds in measures.items():
        share = ratio(seconds["ours"], seconds["stock"])
        print(f"| {title} | {fmean(seconds['stock']):.2f} | {fmean(seconds['ours']):.2f} | {share} |")
    same = [own.text == peer.text for (_, own), (_, peer) in zip(timings["ours"], timings["stock"], strict=True)]
    print(f"\nThe same token in {sum(same)} of {len(same)}.")


if __name__ == "__main__":
    main()
