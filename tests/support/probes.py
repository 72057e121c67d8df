"""Probes with given or random weights, for the tiny models."""

import torch

from mmdecode.hallucination.probe_file import FittedProbe, fingerprint


def saved(vlm, path, weights=None, bias=0.0):
    """The path of a probe that takes any prompt."""
    adapter = vlm.adapter
    if weights is None:
        weights = torch.randn(len(adapter.head.weight), generator=torch.Generator().manual_seed(0)) / 10
    FittedProbe(weights, bias, "tiny", fingerprint(adapter), "exact", "", "", []).save(path)
    return str(path)
