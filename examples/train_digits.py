"""Train five small class-conditional generators on scikit-learn's 8x8 digits, in about eight minutes on one core.

    python examples/train_digits.py digits
    mmdecode draw 7 -n 16 --model digits/tokens -o sevens.png
    mmdecode draw 7 -n 16 --model digits/mar-large -m cspd:draft=digits/mar-small,gamma=4 -o drafted.png
    mmdecode draw 7 -n 16 --model digits/var-large -m varcode:refiner=digits/var-small -o relayed.png

`tokens` is a LlamaGen over the 17 grey levels. The two MARs draw 16 continuous tokens of 2x2 pixels. The two VARs
draw seven scales, each of which adds grey to the picture so far.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from tqdm import trange

import mmdecode as mm
from mmdecode.adapters.generators.checkpoints import save
from mmdecode.adapters.generators.denoiser import TIMESTEPS, schedule
from mmdecode.adapters.generators.llamagen import ClassEmbedding, LlamaGenNetwork
from mmdecode.adapters.generators.mar import MARNetwork
from mmdecode.adapters.generators.quantiser import Quantiser
from mmdecode.adapters.generators.var_network import VARNetwork

CLASSES, LEVELS, HEADS = 10, 17, 4
SIDES = (1, 2, 3, 4, 5, 6, 8)


def training_digits():
    """Grey levels [n, 64] and labels [n]. Every fifth digit is held out, for judging the results."""
    levels, labels = (torch.tensor(part).long() for part in load_digits(return_X_y=True))
    kept = torch.arange(len(labels)) % 5 > 0
    return levels[kept], labels[kept]


def token_network():
    sizes = {"width": 64, "inner": 128, "depth": 2, "heads": HEADS}
    return LlamaGenNetwork(ClassEmbedding(CLASSES, sizes["width"]), codes=LEVELS, grid=8, **sizes)


def token_loss(network, levels, labels):
    embeds = torch.cat([network.cls_embedding(labels)[:, None], network.llama.model.embed_tokens(levels[:, :-1])], 1)
    return F.cross_entropy(network.llama(inputs_embeds=embeds, use_cache=False).logits.flatten(0, 1), levels.flatten())


def mar_network(width, depth):
    sizes = {"width": width, "depth": depth, "heads": HEADS, "head_width": width, "head_depth": depth + 1}
    return MARNetwork(classes=CLASSES, places=16, channels=4, prefix=2, **sizes)


def mar_loss(network, levels, labels):
    """Predict the noise in the masked tokens, and the variance that best matches each true reverse step."""
    places, known = torch.rand(len(levels), 16).argsort(), int(16 * torch.rand(()) ** 1.5)
    patches = F.pixel_unshuffle(levels.view(-1, 1, 8, 8) / 8 - 1, 2).flatten(2).transpose(1, 2)
    tokens = patches.take_along_dim(places[..., None], 1)
    conditions, clean = network(labels, tokens[:, :known], places)[:, known:], tokens[:, known:]

    times, noise = torch.randint(TIMESTEPS, clean.shape[:2]), torch.randn_like(clean)
    step = schedule(TIMESTEPS, clean.device)[times]
    state = (clean + step.from_noise * noise) / step.from_state
    predicted, variance = network.diffloss.net(state, times, conditions).chunk(2, -1)

    guess = (step.from_state * state - step.from_noise * predicted.detach()).clamp(-1, 1)
    mean, log_deviation = step.gaussian(state, guess, variance)
    true_mean, true_log_deviation = step.gaussian(state, clean, -torch.ones_like(variance))
    gap = true_log_deviation - log_deviation
    divergence = ((2 * gap).exp() + ((mean - true_mean) / log_deviation.exp()) ** 2 - 1) / 2 - gap
    return F.mse_loss(predicted, noise) + divergence.mean()


def var_network(width, depth):
    return VARNetwork(classes=CLASSES, sides=SIDES, codes=LEVELS, channels=1, width=width, depth=depth, heads=HEADS)


def var_loss(network, levels, labels):
    tokens, inputs = Quantiser.of_grey_levels(LEVELS).encode(levels.view(-1, 1, 8, 8) / 8 - 1, network.pyramid)
    return F.cross_entropy(network(labels, inputs).flatten(0, 1), tokens.flatten())


def train(network, loss, steps, batch, name):
    levels, labels = training_digits()
    optimiser = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.95), weight_decay=0.02, fused=True)
    for step in (bar := trange(steps, desc=name, mininterval=2)):
        optimiser.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 50, math.cos(math.pi / 2 * step / steps) ** 2)
        chosen = torch.randint(len(labels), (batch,))
        # A tenth of the labels are dropped, which trains the unconditional branch that guidance needs.
        value = loss(network, levels[chosen], labels[chosen].masked_fill(torch.rand(batch) < 0.1, CLASSES))
        optimiser.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        bar.set_postfix(loss=value.item(), refresh=False)


MODELS = {  # the network, its loss, steps, batch size, and what its weights do not say
    "tokens": (token_network, token_loss, 1000, 32, {"heads": HEADS, "grid": 8}),
    "mar-small": (partial(mar_network, 48, 1), mar_loss, 2500, 48, {"heads": HEADS, "grid": 4}),
    "mar-large": (partial(mar_network, 64, 3), mar_loss, 2500, 48, {"heads": HEADS, "grid": 4}),
    "var-small": (partial(var_network, 32, 2), var_loss, 1500, 24, {}),
    "var-large": (partial(var_network, 64, 4), var_loss, 1500, 24, {}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder for the models and a sheet of samples from each")
    parser.add_argument("--steps", type=int, help="train each model for this many steps instead")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} already exists")
    for name, (build, loss, steps, batch, settings) in MODELS.items():
        torch.manual_seed(0)
        train(network := build(), loss, arguments.steps or steps, batch, name)
        save(network, arguments.folder / name, pixels=True, **settings)
        painter = mm.load(arguments.folder / name)
        pictures = painter.draw_many(range(CLASSES), count=10, guidance=2, seed=0, batch_size=100)
        mm.contact_sheet([picture.image for picture in pictures]).save(arguments.folder / f"{name}.png")


if __name__ == "__main__":
    main()
