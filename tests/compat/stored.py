"""The calls that made the files in `released/files`. They use relative paths, and run in a copy of that folder."""

import random
from contextlib import suppress

import torch

import mmdecode as mm
from mmdecode.cli import main
from tests.support import tiny

GENERATORS = {"llamagen": {"methods": ["jacobi"], "top_k": 10}, "mar": {"iterations": 3, "steps": 4}}


def save_model(folder):
    """A narrow LLaVA. A manifest holds a hash of the weights, so these come from whole numbers, alike on any CPU."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model, processor = tiny.build("llava", **sizes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            draws = random.Random(name)
            values = torch.tensor([int(draws.random() * 255) - 127 for _ in range(weight.numel())]) / 128
            values = values.view(weight.shape)
            if weight.ndim == 1:
                weight.copy_(values / 8 + (0 if name.endswith("bias") else 1))
            else:
                weight.copy_(values * (2 if "embed_tokens" in name or "lm_head" in name else 0.5))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def load():
    return mm.load("model", device="cpu")


def run(output, **more):
    settings = {"methods": "vcd+fastv", "temperature": 0.8, "max_new_tokens": 6, "seed": 3, "batch_size": 2}
    return mm.run("questions.jsonl", output, model="model", device="cpu", progress=False, **settings, **more)


def compare(**more):
    settings = {"model": "model", "device": "cpu", "max_new_tokens": 4, "progress": False, "gallery": 1}
    return mm.compare("pope", "questions.jsonl", ["vcd", "fastv+temperature=0.7"], "compared", **settings, **more)


def train(output):
    # The time never runs out, so the epochs alone decide the steps.
    settings = {"prompts": ["What?"], "max_new_tokens": 12, "epochs": 240, "minutes": 1e6}
    return mm.train_drafter("photos", output, model=load(), **settings)


def ask_with_drafter(folder):
    photos = [f"photos/{number}.png" for number in range(4)]
    return load().ask_many(photos, "What?", methods=mm.MSD(folder, nodes=8), max_new_tokens=12)


def draw(name):
    return mm.load(name, device="cpu").draw(1, seed=2, **GENERATORS[name])


def show_kept():
    arguments = ["ask", "photos/0.png", "--model", "model", "--device", "cpu", "-m", "fastv", "--max-new-tokens", "2"]
    with suppress(SystemExit):
        main([*arguments, "--show-kept", "kept.png"])
