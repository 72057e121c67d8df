"""Token generators at their real size, with random weights and guidance. Pixels are not decoded.

    python -m benchmarks.generators llamagen-b [windows] [stock] [automatic]
    python -m benchmarks.generators janus-pro-1b

`windows`: the cost of a pass, whose ratio to a plain one is the tokens per pass at which that window breaks even.
`stock`: plain decoding against a transformers loop. `automatic`: Jacobi against plain decoding, starting each picture
with no timings, both where guesses are often right and where they hardly ever are.
"""

import argparse
import contextlib
import statistics
from functools import partial
from itertools import pairwise

import torch
import transformers as tf
from torch import nn

import mmdecode as mm
from benchmarks.timing import interleave, machine, now, ratio
from mmdecode.adapters.generators.autoencoders import GreyLevels
from mmdecode.adapters.generators.llamagen import ClassEmbedding, LlamaGen, LlamaGenNetwork
from mmdecode.api.drawing import drawing_of
from mmdecode.search import costs
from tests.support import generators

CODES = 16384
WINDOWS = (1, 2, 4, 8, 16, 32, 64)


def fill(model, stored):
    """Random weights, rounded as the published ones are. To save time and memory, every fourth layer shares its
    float32 values: four layers are still far larger than any cache, and each layer is packed on its own."""
    made = {}
    for name, module in model.named_modules():
        for key, weight in list(module.named_parameters(recurse=False)):
            alias = (*(str(int(part) % 4) if part.isdigit() else part for part in name.split(".")), key)
            if alias not in made:
                scale = 1.0 if isinstance(module, nn.Embedding) else weight.shape[-1] ** -0.5
                values = torch.full(weight.shape, float(key != "bias")) if weight.ndim == 1 else None
                made[alias] = (torch.randn(weight.shape) * scale).to(stored).float() if values is None else values
            setattr(module, key, nn.Parameter(made[alias], requires_grad=False))
    return model.eval()


class LlamaGenB:
    prompt, side, stock_side, pictures = 207, 16, 10, 2

    def __init__(self):
        with torch.device("meta"):
            sizes = {"width": 768, "inner": 2048, "depth": 12, "heads": 12}
            self.network = LlamaGenNetwork(ClassEmbedding(1000, 768), codes=CODES, grid=16, **sizes)
        self.painter = mm.wrap(LlamaGen(fill(self.network, torch.float32), GreyLevels(CODES)))

    def stock(self, length):
        llama, top_k = self.network.llama, tf.TopKLogitsWarper(2000)
        embeds, cache = self.network.cls_embedding(torch.tensor([[self.prompt], [1000]])), tf.DynamicCache()
        for _ in range(length):
            wanted, unwanted = llama(inputs_embeds=embeds, cache=cache, use_cache=True).logits[:, -1].chunk(2)
            token = torch.multinomial(top_k(None, unwanted + 4 * (wanted - unwanted)).softmax(-1), 1)
            embeds = llama.model.embed_tokens(token.expand(2, 1))


class JanusPro1B:
    """With a small text vocabulary and vision encoder, which drawing does not use."""

    prompt, side, stock_side, pictures = "a red fox", 12, 4, 1

    def __init__(self):
        small, self.processor = generators.janus()
        config = small.config.to_dict()
        config["text_config"] |= {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24}
        config["text_config"] |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
        config["vq_config"] |= {"num_embeddings": CODES, "projection_dim": 2048, "image_token_embed_dim": 2048}
        with torch.device("meta"):
            self.model = tf.JanusForConditionalGeneration(tf.JanusConfig(**config))
        decoder = self.model.model.language_model
        decoder.rotary_emb, self.model.generation_config = (
            type(decoder.rotary_emb)(decoder.config),
            small.generation_config,
        )
        self.painter = mm.wrap(fill(self.model, torch.bfloat16), self.processor)

    def stock(self, length):
        ids = torch.tensor([self.painter.generator.tokenize(self.prompt, None)])
        self.model.model.vision_model.config.num_image_tokens = length
        self.model.generate(ids, torch.ones_like(ids), generation_mode="image", do_sample=True, top_k=0)


def resize(model, side):
    model.painter.generator.grid = (side, side)
    model.painter.generator.paint = lambda tokens, frame: torch.zeros(1, 1, 1)


def windows(model):
    def passes(window, seed):
        """The seconds of four passes after the prefill, at a temperature where the window stays full."""
        times = []

        def tick(tokens):
            times.append(now())
            if len(times) == 5:
                raise InterruptedError

        drawing = drawing_of(model.painter.generator, {"methods": mm.Jacobi(window), "temperature": 0.05})
        with contextlib.suppress(InterruptedError):
            list(drawing.run([model.prompt], [seed], tick))
        return [later - earlier for earlier, later in pairwise(times)]

    resize(model, model.side)
    runs = interleave({window: partial(passes, window) for window in WINDOWS}, range(max(2, model.pictures)))
    times = {window: [seconds for _, own in run for seconds in own] for window, run in runs.items()}
    for window, own in times.items():
        cost = statistics.median(own)
        print(
            f"window {window:2}: {1000 * cost:6.1f} ms ({1000 * min(own):.1f} to {1000 * max(own):.1f}), "
            f"breaks even at {cost / statistics.median(times[1]):.2f} tokens per pass"
        )


def stock(model):
    resize(model, model.stock_side)
    length = model.stock_side**2
    model.stock(2)
    contenders = {"stock": lambda _: model.stock(length), "ours": lambda s: model.painter.draw(model.prompt, seed=s)}
    peer, ours = ([seconds for seconds, _ in run] for run in interleave(contenders, range(2)).values())
    each = [f"{1000 * statistics.fmean(seconds) / length:.1f}" for seconds in (peer, ours)]
    print(f"{length} tokens: stock {each[0]} and plain {each[1]} ms per token, {ratio(peer, ours)}")


def automatic(model):
    def draw(methods, temperature, seed):
        costs._known.clear()
        return model.painter.draw(model.prompt, seed=seed, methods=methods, temperature=temperature)

    resize(model, model.side)
    for temperature in (0.05, 3.0):
        runs = interleave({name: partial(draw, name, temperature) for name in (None, "jacobi")}, range(model.pictures))
        rate = statistics.fmean(model.side**2 / picture.stats.passes for _, picture in runs["jacobi"])
        speed = ratio(*([seconds for seconds, _ in run] for run in runs.values()))
        print(f"{model.side**2} tokens at temperature {temperature}: {rate:.2f} tokens per pass, {speed}", flush=True)


def main() -> None:
    models, parts = {"llamagen-b": LlamaGenB, "janus-pro-1b": JanusPro1B}, (windows, stock, automatic)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=models)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--pictures", type=int)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        model = models[arguments.model]()
        model.pictures = arguments.pictures or model.pictures
        resize(model, 2)
        print(f"{arguments.model}, {model.painter.draw(model.prompt).stats.runtime}; {machine()}")
        for part in parts:
            if part.__name__ in arguments.parts or not arguments.parts:
                part(model)


if __name__ == "__main__":
    main()
