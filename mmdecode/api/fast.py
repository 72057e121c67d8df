"""From `fast` and the precisions that were asked for, to what is used on one model."""

from __future__ import annotations

import torch

from mmdecode.adapters.generators.base import Generator
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.approximation import EXACT, Approximation, FastOptions
from mmdecode.errors import UnsupportedError, require
from mmdecode.runner.encoder import probe
from mmdecode.runner.encoder.arithmetic import Arithmetic
from mmdecode.runner.selection import usable_decoder_precision
from mmdecode.runner.stack import float_dtype, home

_AUTO, _EXACT, _FLOAT32 = "auto", "exact", "float32"
_PATCH_KEEPS = {"SmolVLM-256M-Instruct": 0.8, "SmolVLM-500M-Instruct": 0.65}  # see docs/benchmarks/fast.md


def choose(options: FastOptions, adapter: VisionAdapter) -> Approximation:
    if not options:
        return EXACT
    usual = _AUTO if options.fast else _EXACT
    encoder = _encoder(adapter, options.encoder_precision or usual)
    return Approximation(
        encoder_precision=encoder.precision if encoder else None,
        encoder_kernel=encoder.kernel if encoder else None,
        decoder_precision=_decoder(adapter, options.decoder_precision or usual),
        patch_keep=_patch_keep(adapter) if options.fast else 1.0,
    )


def check_for_drawing(options: FastOptions) -> None:
    require(options.encoder_precision in (None, _EXACT), "encoder_precision is for answering. Leave it out.")


def rounded(options: FastOptions, generator: Generator) -> Generator:
    """An image generator with its weights rounded as was asked."""
    check_for_drawing(options)
    precision = options.decoder_precision or (_AUTO if options.fast else _EXACT)
    if precision == _FLOAT32:
        for weight in filter(torch.is_floating_point, generator.model.parameters()):
            _check_float32("decoder_precision", weight.dtype)
    return generator if precision in (_EXACT, _FLOAT32) else generator.rounded(precision)


def _check_float32(name: str, dtype: torch.dtype) -> None:
    require(dtype == torch.float32, f"{name}='float32' needs a model that is loaded with dtype='float32'.")


def _encoder(adapter: VisionAdapter, precision: str) -> Arithmetic | None:
    if precision == _FLOAT32:
        _check_float32("encoder_precision", adapter.model.dtype)
    if precision in (_EXACT, _FLOAT32):
        return None
    reason, chosen = adapter.encoder_obstacle, None
    if reason is None:
        device, dtype = home(adapter.encoder), float_dtype(adapter.encoder)
        is_narrow_already = dtype != torch.float32 and device.type != "cpu"
        if (precision == _AUTO and is_narrow_already) or (precision == "bfloat16" and dtype == torch.bfloat16):
            return None
        chosen = probe.quickest(device, None if precision == _AUTO else precision)
        reason = f"no kernel for it works on this {device.type} device"
    if chosen is None and precision != _AUTO:
        raise UnsupportedError(f"encoder_precision={precision!r} cannot be used: {reason}. 'auto' picks what can.")
    return chosen


def _decoder(adapter: VisionAdapter, precision: str) -> str | None:
    if precision == _FLOAT32:
        _check_float32("decoder_precision", adapter.model.dtype)
    if precision in (_EXACT, _FLOAT32):
        return None
    return usable_decoder_precision(adapter, precision)


def _patch_keep(adapter: VisionAdapter) -> float:
    """Only where it was measured to keep the quality and to save time."""
    known = adapter.known_encoder
    return _PATCH_KEEPS.get(known, 1.0) if known and home(adapter.encoder).type == "cpu" else 1.0
