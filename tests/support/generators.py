"""Small random-weight image generators of the real classes, and one whose distribution can be enumerated."""

import itertools
from dataclasses import dataclass, field
from functools import cache

import torch
import transformers as tf
from tokenizers.processors import TemplateProcessing

import mmdecode as mm
from mmdecode.adapters.generators.autoencoders import GreyLevels, GreyPatches
from mmdecode.adapters.generators.llamagen import ClassEmbedding, LlamaGen, LlamaGenNetwork
from mmdecode.adapters.generators.mar import MAR, MARNetwork
from mmdecode.adapters.generators.nar import NAR
from mmdecode.adapters.generators.quantiser import Quantiser
from mmdecode.adapters.generators.students import VARStudent, VARStudentNetwork
from mmdecode.adapters.generators.var import VAR
from mmdecode.adapters.generators.var_network import VARNetwork
from tests.support import tiny


def randomise(model, seed=0):
    """Weights large enough that every token depends on the prompt, its position and the tokens before it."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            values = torch.randn(weight.shape, generator=generator)
            if weight.ndim == 1:
                weight.copy_(0.1 * values + (0 if name.endswith("bias") else 1))
            else:
                table = any(part in name for part in ("embed_tokens", "embedding", "wte", "wpe", "learned", "class_"))
                weight.copy_(values * (1.0 if table else 1.3 / weight[0].numel() ** 0.5))
    return model.eval()


@cache
def janus(side=4):
    tokens = tiny.tokenizer(image_token="<image_placeholder>", boi_token="<begin_of_image>", eoi_token="<end_of_image>")
    tokens.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    images = tf.JanusImageProcessor(
        size={"height": 8 * side, "width": 8 * side}, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    template = tiny.template("<image_placeholder>").removeprefix("<s>")
    processor = tf.JanusProcessor(images, tokens, template)
    processor.num_image_tokens = side**2  # the first releases take no such argument
    sizes = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "latent_channels": 8}
    config = tf.JanusConfig(
        text_config=tiny.text_config(tokens, model_type="llama", num_hidden_layers=2),
        vision_config=tiny.vision_config(image_size=8 * side, projection_dim=64, num_image_tokens=side**2),
        vq_config={**sizes, "num_embeddings": 96, "projection_dim": 64, "image_token_embed_dim": 64},
        image_token_id=tokens.image_token_id,
    )
    model = randomise(tf.JanusForConditionalGeneration(config))
    extras = {"guidance_scale": 5, "generation_kwargs": {"boi_token_id": tokens.boi_token_id}}
    model.generation_config = tf.GenerationConfig(pad_token_id=1, bos_token_id=2, eos_token_id=3, **extras)
    return model, processor


@cache
def emu3():
    codes = [f"<|visual token {number:06d}|>" for number in range(40)]
    named = {"image_token": "<image>", "boi_token": "<|image start|>", "eoi_token": "<|image end|>"}
    named |= {"image_wrapper_token": "<|image token|>", "eof_token": "<|extra_201|>"}
    tokens = tiny.tokenizer("<|extra_200|>", "*", *codes, **named)
    sizes = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "hidden_size": 32}
    config = tf.Emu3Config(
        text_config=tiny.text_config(tokens, num_hidden_layers=2),
        vq_config={**sizes, "codebook_size": len(codes), "attn_resolutions": []},
        vocabulary_map=tokens.get_vocab(),
    )
    return randomise(tf.Emu3ForConditionalGeneration(config)), tf.Emu3Processor(tf.Emu3ImageProcessor(), tokens)


@cache
def imagegpt():
    config = tf.ImageGPTConfig(
        vocab_size=33, n_positions=36, n_embd=32, n_layer=2, n_head=2, scale_attn_by_inverse_layer_idx=True
    )
    clusters = torch.rand(32, 3, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return randomise(tf.ImageGPTForCausalImageModeling(config)), tf.ImageGPTImageProcessor(clusters=clusters.tolist())


def llamagen(grid=10):
    network = LlamaGenNetwork(ClassEmbedding(10, 64), codes=48, grid=grid, width=64, inner=96, depth=2, heads=4)
    return mm.wrap(LlamaGen(randomise(network), GreyLevels(48)))


def nar(grid=6):
    sizes = {"width": 64, "inner": 96, "depth": 3, "heads": 4}
    network = LlamaGenNetwork(ClassEmbedding(10, 64), codes=48, grid=grid, two_heads=True, **sizes)
    return mm.wrap(NAR(randomise(network), GreyLevels(48)))


def var(seed=0, **changes):
    sizes = {"classes": 10, "sides": (1, 2, 3, 5, 7), "codes": 48, "channels": 1, "width": 64, "depth": 2, "heads": 4}
    network = randomise(VARNetwork(**{**sizes, **changes}), seed)
    network.pos_1LC.data *= 3 / network.pos_1LC.std()  # or else the class would outweigh the place
    for name, weight in network.named_parameters():
        weight.data *= 0.3 if "ada_lin" in name else 1
    return mm.wrap(VAR(network, Quantiser.of_grey_levels(network.head.out_features), GreyPatches(1)))


def student():
    sizes = {"classes": 10, "sides": (1, 2, 3, 4), "codes": 48, "channels": 1, "width": 32, "depth": 2, "heads": 2}
    network = randomise(VARStudentNetwork(**sizes))
    return mm.wrap(VARStudent(network, Quantiser.of_grey_levels(48), GreyPatches(1), split=3, restart=2))


def mar(seed=0, **changes):
    sizes = {"width": 32, "depth": 2, "heads": 2, "head_width": 32, "head_depth": 2}
    network = MARNetwork(**{"classes": 10, "places": 16, "channels": 4, "prefix": 2, **sizes, **changes})
    return mm.wrap(MAR(randomise(network, seed), GreyPatches(4)))


@dataclass(frozen=True, eq=False)
class Forced(mm.Guide):
    """Makes the model take `tokens`, and keeps the logits that it and its guidance gave at each position."""

    runs_on = ("image",)

    tokens: list
    seen: dict = field(default_factory=dict)

    def guide(self, scores, evidence):
        self.seen.update(zip(evidence.positions, zip(evidence.logits, scores, strict=True), strict=True))
        wanted = torch.tensor([self.tokens[position] for position in evidence.positions])
        return torch.nn.functional.one_hot(wanted, scores.shape[1]).float()

    def results(self):
        return [torch.stack(part) for part in zip(*(self.seen[at] for at in sorted(self.seen)), strict=True)]


class Enumerated(mm.TokenGenerator, mm.Runtime):
    """Three tokens on a 2x2 grid or a row of 5, with independent random logits for every history.

    Attention with equal weights sums the history into a number, so the engine's cache and masks are part of it.
    """

    depth, vocabulary = 1, 3

    def __init__(self, grid):
        super().__init__(torch.nn.Embedding(1, 1))
        self.grid, self.length = grid, grid[0] * grid[1]
        self.table = torch.randn(4**self.length, 3, generator=torch.Generator().manual_seed(0))

    def runtime(self, name="auto", compile=False):
        return self

    def tokenize(self, condition, frame):
        return [-1]

    def embed(self, tokens, positions):
        return torch.stack([(tokens + 1) * 4.0 ** (positions - 1), positions + 1], 1)

    def layer(self, index, hidden, context):
        zeros = torch.zeros(len(hidden), 1, 1)
        return context.attend(index, zeros, zeros, hidden[:, None, :1].contiguous(), 1.0) * hidden[:, 1:]

    def norm(self, hidden):
        return hidden

    def head(self, hidden):
        return self.table[hidden[:, 0].round().long()]

    def paint(self, tokens, frame):
        return tokens.view(1, *self.grid) / 2

    def distribution(self, temperature):
        chances = {}
        for tokens in itertools.product(range(3), repeat=self.length):
            chance, history = 1.0, 0
            for position, token in enumerate(tokens):
                chance *= (self.table[history].double() / temperature).softmax(0)[token].item()
                history += (token + 1) * 4**position
            chances[tokens] = chance
        return chances
