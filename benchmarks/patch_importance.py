"""Fits what `PatchMerge` knows of an encoder: which patches will matter at its end. Only the tuning half is used.

    python -m benchmarks.patch_importance COCO --model HuggingFaceTB/SmolVLM-256M-Instruct

A patch's importance is how far its final state lies from the image's median. Its logarithm is fitted by ridge
regression on each layer's normed input, and the result is written into the package.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

import mmdecode as mm
from benchmarks.pope_questions import halves
from mmdecode.api.vlm import VLM
from mmdecode.runner.encoder.importance import FOLDER, signature

_RIDGE = 300.0
_HELD_OUT = 10  # photos


def observed(vlm: VLM, photos: Sequence[Path]) -> Iterator[tuple[Tensor, Tensor]]:
    """Per photo, each layer's inputs [layers, patches, width + 1], and the logarithm to be told [patches]."""
    encoder, inputs, outputs = vlm.adapter.encoder, [], []
    hooks = [
        own.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0])) for own in encoder.encoder.layers
    ]
    hooks.append(encoder.post_layernorm.register_forward_hook(lambda _, __, output: outputs.append(output[0])))
    for photo in photos:
        vlm.adapter.features(vlm.prompt(photo, max_side=512).images[0])
        states, final = torch.stack(inputs), outputs.pop()
        inputs.clear()
        distances = (final - final.median(0).values).norm(dim=1)
        yield F.pad(F.layer_norm(states, states.shape[-1:]), (0, 1), value=1.0), distances.log()
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("coco", type=Path)
    parser.add_argument("--model", required=True)
    given = parser.parse_args()
    vlm, photos = mm.load(given.model, device="cpu", encoder_precision="auto"), halves(given.coco)["tuning"]

    gram, moments = torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    for states, targets in observed(vlm, photos[_HELD_OUT:]):
        gram = gram + (states.mT @ states).double()
        moments = moments + (states.mT @ targets).double()
    fit = torch.linalg.solve(gram + _RIDGE * torch.eye(gram.shape[1]), moments).float()  # [layers, width + 1]
    usual = float(moments[0, -1] / gram[0, -1, -1])

    states, targets = zip(*observed(vlm, photos[:_HELD_OUT]), strict=True)
    told = (torch.cat(states, 1) @ fit[:, :, None])[:, :, 0]
    correlations = torch.corrcoef(torch.cat([torch.cat(targets)[None], told]))[0, 1:]
    print("Correlation on held-out photos, by layer:", *(f"{value:.2f}" for value in correlations))

    known = signature(vlm.adapter.encoder.encoder.layers)
    tensors = {"signature": known, "weight": fit[:, :-1].half().contiguous(), "bias": fit[:, -1] - usual}
    save_file(tensors, FOLDER / f"{Path(given.model).name}.safetensors", {"model": given.model})


if __name__ == "__main__":
    main()
