"""Known answers for the integer arithmetic that mmdecode needs of a device, and that torch does not promise."""

import numpy as np
import torch

from mmdecode.checking.report import expect
from mmdecode.core import noise
from mmdecode.core.checksum import row_checksums
from mmdecode.core.host import read_with_indices

# SplitMix64's first outputs from the seed 1234567.
_SEED = 1234567
_OUTPUTS = (6457827717110365317, 3203168211198807973, 9817491932198370423, 4593380528125082431)
_SCORES = (-1.5, 3.25, -1e9, -np.inf)
_INDICES = (0, 1, 2**24 + 1, 2**31 - 1)  # past what a float holds exactly


def arithmetic(device: torch.device) -> str:
    """Raises `Mismatch`, saying what would go wrong on this device."""
    drawn = noise.uniform([_SEED], len(_OUTPUTS), device)[0].cpu()
    expect(
        np.allclose(drawn.numpy(), [output / 2**64 for output in _OUTPUTS], rtol=0, atol=1e-6),
        "64-bit products do not wrap around, so samples and noised images would not follow their seeds",
    )

    values = torch.arange(1, 257, dtype=torch.float32, device="cpu").view(4, -1).reciprocal()
    expect(
        torch.equal(row_checksums(values.to(device)).cpu(), row_checksums(values)),
        "64-bit sums do not wrap around, so different images or prompts could be taken for the same",
    )

    scores = torch.tensor(_SCORES, dtype=torch.float32, device=device)
    expect(
        read_with_indices(scores, torch.tensor(_INDICES, device=device)) == (list(_SCORES), list(_INDICES)),
        "floats do not keep their bits when viewed as integers, so beam search would misread its scores",
    )
    return "64-bit integers wrap around, and floats keep their bits as integers"
