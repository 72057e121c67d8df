"""The ways in which a model may be run more quickly than exactly."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Approximation:
    """What was chosen for one model on one device. By default, nothing."""

    encoder_precision: str | None = None  # "int8" or "bfloat16"; `None` for the model's own
    encoder_kernel: str | None = None  # what does that arithmetic
    decoder_precision: str | None = None  # "int8"
    patch_keep: float = 1.0  # as `PatchMerge.keep`, for requests that have no `PatchMerge`

    def __str__(self) -> str:
        parts = [
            self.encoder_precision and f"{self.encoder_precision} encoder ({self.encoder_kernel})",
            self.patch_keep < 1 and f"patchmerge:keep={self.patch_keep}",
            self.decoder_precision and f"{self.decoder_precision} decoder",
        ]
        return ", ".join(part for part in parts if part) or "exact"


EXACT = Approximation()
