"""Decoding on a GPU against stock `generate`: a model of LLaVA-1.5-7B's shape, with random weights in bfloat16.

Random weights say nothing of drafters, whose gain depends on the text, so there are none here. `--small` runs on a CPU.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as tf

import mmdecode as mm
from benchmarks.timing import interleave, machine, ratio
from mmdecode.checking.measure import Stopwatch

_IMAGE_TOKEN, _TEXT_TOKENS = 32000, 30


def llava(small: bool) -> Any:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = tf.LlavaConfig(text_config=tf.LlamaConfig(vocab_size=32064, **(sizes if small else {})))
    config.vision_config.update(sizes if small else {})
    with torch.device("cpu" if small else "cuda"):
        return tf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()


def batch(model: Any, rows: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(3, _IMAGE_TOKEN, (rows, _TEXT_TOKENS + 576))
    ids[:, 5 : 5 + 576] = _IMAGE_TOKEN
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["pixel_values"] = torch.randn(rows, 3, 336, 336, dtype=torch.bfloat16)
    return {name: values.to(model.device) for name, values in inputs.items()}


def decoding_seconds(generate: Callable[..., Any], tokens: int, inputs: dict[str, torch.Tensor]) -> float:
    generate(**inputs, max_new_tokens=tokens, eos_token_id=None, do_sample=False, streamer=(watch := Stopwatch()))
    return watch.seconds[1] * (tokens - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--small", action="store_true")
    given = parser.parse_args()
    torch.manual_seed(0)
    model = llava(given.small)
    ways = {"stock": model.generate, "no method": partial(mm.generate, model)}
    ways["vcd"] = partial(mm.generate, model, methods="vcd", seed=0)
    contenders = {name: partial(decoding_seconds, generate, given.tokens) for name, generate in ways.items()}

    print(f"{torch.cuda.get_device_name() if model.device.type == 'cuda' else 'No GPU'}; {machine()}\n")
    print("| Batch | | Tokens/s | Decoding against stock | Whole request against stock |\n|---|---|---|---|---|")
    for rows in (1, 8):
        first, *batches = (batch(model, rows) for _ in range(1 + given.rounds))
        runs = interleave(contenders, batches, [first])
        stock_whole, stock_decoding = zip(*runs["stock"], strict=True)
        for name, own in runs.items():
            whole, decoding = zip(*own, strict=True)
            rate = rows * (given.tokens - 1) * len(own) / sum(decoding)
            print(f"| {rows} | {name} | {rate:.0f} | {ratio(stock_decoding, decoding)} | {ratio(stock_whole, whole)} |")


if __name__ == "__main__":
    main()
