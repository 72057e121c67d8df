"""The ways in which a model may be run more quickly than exactly."""

from dataclasses import dataclass

from mmdecode.errors import MMDecodeError, require

_PRECISIONS = {
    "encoder_precision": ("auto", "int8", "bfloat16", "float32", "exact"),
    "decoder_precision": ("auto", "int8", "float32", "exact"),
}


@dataclass(frozen=True)
class FastOptions:
    """What was asked for. A precision that is not given is "auto" under `fast`, and otherwise "exact"."""

    fast: bool = False
    encoder_precision: str | None = None
    decoder_precision: str | None = None

    def __post_init__(self) -> None:
        require(isinstance(self.fast, bool), f"fast must be True or False, not {self.fast!r}.")
        for name, known in _PRECISIONS.items():
            if (value := getattr(self, name)) not in (None, *known):
                raise MMDecodeError(f"{name} must be one of {', '.join(known)}, not {value!r}.")

    def __bool__(self) -> bool:
        return bool(self.fast or {self.encoder_precision, self.decoder_precision} - {None, "exact"})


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
