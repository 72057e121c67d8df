"""Bring your own model: the MNIST pixel transformer of github.com/teddykoker/image-gpt, which no library class holds.

    python examples/own_generator.py igpt_mnist.weights.safetensors digits.png

The file is that repository's state dict, saved with safetensors. A `Runtime` spells out one layer, and leaves
attention, with its cache and masks, to the engine. A `TokenGenerator` turns prompts into ids and tokens into pixels.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import mmdecode as mm

WIDTH, HEADS, DEPTH, LEVELS, SIDE = 16, 2, 8, 16, 28


def network() -> nn.Module:
    def block() -> nn.Module:
        mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        norms = {"ln_1": nn.LayerNorm(WIDTH), "ln_2": nn.LayerNorm(WIDTH)}
        return nn.ModuleDict({**norms, "attn": nn.MultiheadAttention(WIDTH, HEADS), "mlp": mlp})

    gpt = nn.Module()
    gpt.sos = nn.Parameter(torch.zeros(WIDTH))
    gpt.token_embeddings, gpt.position_embeddings = nn.Embedding(LEVELS, WIDTH), nn.Embedding(SIDE * SIDE, WIDTH)
    gpt.layers = nn.ModuleList(block() for _ in range(DEPTH))
    gpt.ln_f, gpt.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, LEVELS, bias=False)
    return gpt


class Layers(mm.Runtime):
    depth = DEPTH

    def __init__(self, gpt):
        self.gpt, self.blocks = gpt, list(gpt.layers)

    def layer(self, index, hidden, context):  # hidden: [tokens, width], for all pictures and guesses at once
        block = self.blocks[index]
        attention, hidden = block["attn"], block["ln_1"](hidden)  # in this model the norm replaces the residual
        qkv = F.linear(hidden, attention.in_proj_weight, attention.in_proj_bias)
        query, key, value = qkv.unflatten(1, (3, HEADS, -1)).unbind(1)
        hidden = hidden + attention.out_proj(context.attend(index, query, key, value, (WIDTH / HEADS) ** -0.5))
        return hidden + block["mlp"](block["ln_2"](hidden))

    def norm(self, hidden):
        return self.gpt.ln_f(hidden)

    def head(self, hidden):
        return self.gpt.head(hidden)


class PixelGPT(mm.TokenGenerator):
    depth, vocabulary, grid = DEPTH, LEVELS, (SIDE, SIDE)

    def __init__(self, path):
        weights, gpt = load_file(path), network()
        used = [name for name in weights if name != "centroids" and "clf_head" not in name]
        gpt.load_state_dict({name.removeprefix("gpt."): weights[name] for name in used})  # refuses unknown tensors
        super().__init__(gpt.eval())
        self.greys = weights["centroids"]
        self.table = torch.cat([gpt.token_embeddings.weight, gpt.sos[None]]).detach()

    def runtime(self, name="auto", compile=False):
        return Layers(self.model)

    def tokenize(self, condition, frame):
        return [LEVELS]  # the start token, which is the last row of the table

    def embed(self, tokens, positions):
        return self.table[tokens] + self.model.position_embeddings(positions)

    def paint(self, tokens, frame):
        return self.greys[tokens].view(1, SIDE, SIDE)


if __name__ == "__main__":
    if len(sys.argv) != 3 or Path(sys.argv[2]).exists():
        sys.exit("Give the file of weights, and a new name for the contact sheet.")
    pictures = mm.wrap(PixelGPT(sys.argv[1])).draw_many(count=9, methods=["jacobi:window=32"], seed=0, batch_size=9)
    mm.contact_sheet([picture.image for picture in pictures]).save(sys.argv[2])
    print(f"{sum(SIDE * SIDE / picture.stats.passes for picture in pictures) / len(pictures):.1f} tokens per pass")
