"""Prefill time and cache size at LLaVA-1.5's shape: 576 visual tokens from a CLIP ViT-L/14, and random weights.

The decoder has LLaVA-1.5's 32 layers, narrowed to fit a small machine. The prefill is all the time to the first
token that is not spent in the encoder and its projector, so it includes the choice of tokens.

    python -m benchmarks.dropping_prefill
"""

import argparse
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers as tf

from benchmarks.timing import interleave, machine, now, ratio
from mmdecode.adapters import adapt
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.api.specs import resolve
from mmdecode.core.method import Method
from mmdecode.core.params import SamplingParams
from mmdecode.core.prompt import Prompt, Visual
from mmdecode.core.request import Request
from mmdecode.core.results import Stats
from mmdecode.engine.config import EngineConfig
from mmdecode.engine.engine import Engine

DROPPERS = ("FastV", "PyramidDrop", "MustDrop", "DivPrune", "VisionZip", "ZipVL")
_IMAGE_TOKEN, _BEFORE, _AFTER = 32000, 5, 25  # "USER: <image>", then a question and "ASSISTANT:"


def llava(width: int) -> Any:
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": width // 128}
    text = tf.LlamaConfig(hidden_size=width, intermediate_size=width * 11008 // 4096, vocab_size=32064, **heads)
    with torch.device("meta"):
        model = tf.LlavaForConditionalGeneration(tf.LlavaConfig(text_config=text))
    model.to_empty(device="cpu")
    pool = (0.02 * torch.randn(2**26)).bfloat16().float()  # as if from a checkpoint in half precision
    for name, weight in model.named_parameters():
        start = int(torch.randint(len(pool) - weight.numel(), ()))
        weight.copy_(pool[start : start + weight.numel()].view_as(weight) + ("norm" in name and "weight" in name))
    model.model.vision_tower.embeddings.position_ids = torch.arange(577)[None]
    model.model.language_model.rotary_emb = type(model.model.language_model.rotary_emb)(text)
    return model.eval()


def first_token(engine: Engine, methods: Sequence[Method], prompt: Prompt) -> tuple[float, Stats]:
    """The seconds spent in the encoder and the projector, and the request's statistics."""
    inner, marks = VisionAdapter.of(engine.adapter).model.model, []
    with (
        inner.vision_tower.register_forward_pre_hook(lambda *_: marks.append(now())),
        inner.multi_modal_projector.register_forward_hook(lambda *_: marks.append(now())),
    ):
        (output,) = engine.run([Request(prompt, SamplingParams(1, seed=0), methods)])
    return marks[1] - marks[0], output.stats


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024, help="of the decoder; LLaVA-1.5-7B's is 4096")
    parser.add_argument("--keep", type=float, default=0.25)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    torch.manual_seed(0)
    adapter = adapt(llava(given.width))
    runtime = adapter.runtime()
    methods = {"None": [], **{name: resolve(f"{name}:keep={given.keep}") for name in DROPPERS}}
    ids = torch.randint(3, 32000, (_BEFORE + _AFTER,)).tolist()
    ids[_BEFORE:_BEFORE] = [_IMAGE_TOKEN] * 576
    prompts = [Prompt(tuple(ids), (Visual(torch.randn(3, 336, 336), 576),)) for _ in range(given.repeats + 1)]
    engine = Engine(
        adapter, EngineConfig(encoder_cache_bytes=0, prefix_cache_bytes=0, detokenize=False, runtime=runtime)
    )
    contenders = {name: partial(first_token, engine, own) for name, own in methods.items()}
    runs = interleave(contenders, prompts[1:], warm_up=prompts[:1])
    firsts = {name: [seconds for seconds, _ in own] for name, own in runs.items()}
    prefills = {name: [seconds - encoder for seconds, (encoder, _) in own] for name, own in runs.items()}
    stats = {name: own[0][1][1] for name, own in runs.items()}

    size = sum(weight.numel() for weight in adapter.decoder.layers.parameters())
    print(f"{machine()}; {runtime.name}; {size / 1e6:.0f}M weights in the decoder's layers\n")
    print("| Dropper | Tokens kept | Cache | Prefill, s | Speed-up | First token, s | Speed-up |")
    print("|---" * 7 + "|")
    for name in methods:
        cells = [f"{statistics.fmean(t[name]):.2f} | {ratio(t['None'], t[name])}" for t in (prefills, firsts)]
        cache = stats[name].prompt_cache_bytes / stats["None"].prompt_cache_bytes
        print(f"| {name} | {stats[name].visual_tokens_kept:.1f} | {cache:.2f}x | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
