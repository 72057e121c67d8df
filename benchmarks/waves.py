"""Generators that draw many tokens a pass, at their published sizes with random weights. Pixels are not decoded.

python -m benchmarks.waves var      VAR-d16 against a plain cached loop, one guided picture
python -m benchmarks.waves code     VARCoDe with d24 and d16 against d24 alone
python -m benchmarks.waves nar      NAR-B against LlamaGen-B
"""

import argparse
import statistics
from functools import partial

import torch
import transformers as tf
from torch.nn import functional as F

import mmdecode as mm
from benchmarks.generators import CODES, fill
from benchmarks.timing import interleave, machine, ratio
from mmdecode.adapters.generators.autoencoders import GreyLevels, Painting
from mmdecode.adapters.generators.llamagen import ClassEmbedding, LlamaGen, LlamaGenNetwork
from mmdecode.adapters.generators.nar import NAR
from mmdecode.adapters.generators.quantiser import Quantiser
from mmdecode.adapters.generators.var import VAR
from mmdecode.adapters.generators.var_network import VARNetwork
from tests.support.plain_var import plain_var

SIDES, LABEL = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16), 207


class Blank(Painting):
    def forward(self, tokens):
        return tokens.new_zeros(1, 1, 1)


def var_of(depth, quantiser, device):
    with torch.device("meta"):
        network = VARNetwork(
            classes=1000, sides=SIDES, codes=4096, channels=32, width=64 * depth, depth=depth, heads=depth
        )
    return mm.wrap(VAR(fill(network, torch.float32).to(device), quantiser, Blank()))


def drawing(painter, **options):
    return lambda seed: painter.draw(LABEL, seed=seed, **options)


def var(device):
    painter = var_of(16, Quantiser(4096, 32).to(device), device)
    fast = mm.wrap(painter.generator, fast=True)
    cut_offs = tf.LogitsProcessorList([tf.TopKLogitsWarper(900), tf.TopPLogitsWarper(0.95)])

    def sample(logits):
        return torch.multinomial(F.softmax(cut_offs(None, logits), -1), 1)[:, 0]

    return {
        "plain loop": lambda seed: plain_var(painter.generator, LABEL, 5.0, sample),
        "ours": drawing(painter),
        f"fast ({fast.generator.runtime().name})": drawing(fast),
    }


def code(device):
    quantiser = Quantiser(4096, 32).to(device)
    large, small = var_of(24, quantiser, device), var_of(16, quantiser, device)
    relayed = {f"varcode, {scales} scales": drawing(large, methods=mm.VARCoDe(small, scales)) for scales in (8, 6)}
    return {"d24": drawing(large), **relayed}


def nar(device):
    def painter(family, depth):
        sizes = {"codes": CODES, "grid": 16, "width": 768, "inner": 2048, "depth": depth, "heads": 12}
        with torch.device("meta"):
            network = LlamaGenNetwork(ClassEmbedding(1000, 768), two_heads=family is NAR, **sizes)
        return mm.wrap(family(fill(network, torch.float32).to(device), GreyLevels(CODES)))

    raster, diagonal = painter(LlamaGen, 12), painter(NAR, 13)
    return {
        "LlamaGen-B": drawing(raster),
        "NAR-B": drawing(diagonal),
        "LlamaGen-B, zipar:window=8": drawing(raster, methods="zipar:window=8"),
        "LlamaGen-B, fast": drawing(mm.wrap(raster.generator, fast=True)),
        "NAR-B, fast": drawing(mm.wrap(diagonal.generator, fast=True)),
    }


@torch.no_grad()
def main() -> None:
    parts = {part.__name__: part for part in (var, code, nar)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--pictures", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    runs = interleave(parts[arguments.part](arguments.device), range(arguments.pictures), warm_up=[0])
    seconds = {name: [taken for taken, _ in run] for name, run in runs.items()}
    against = partial(ratio, next(iter(seconds.values())))
    print(machine() if arguments.device == "cpu" else torch.cuda.get_device_name())
    for name, own in seconds.items():
        print(f"| {name} | {statistics.fmean(own):.3g} | {against(own)} |")


if __name__ == "__main__":
    main()
