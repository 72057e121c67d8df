"""A fitted probe on disk, with all that its first-token logits depended on."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.base import MethodBase, key_of
from mmdecode.core.method import Dropper, Intervention, overrides
from mmdecode.core.prompt import Prompt, digest
from mmdecode.errors import MMDecodeError, require
from mmdecode.utils.files import atomic_write

FORMAT, VERSION = "mmdecode-probe", 1
MOST_BYTES = 2**26

_SAMPLED = 64  # values of each weight that go into a model's fingerprint
_FLOOR = -1e4  # some models ban a token with a logit that would overflow any sum
_KINDS = {"model": str, "fingerprint": str, "approximation": str, "before": str, "after": str, "about": dict}


@dataclass(frozen=True, eq=False)
class FittedProbe:
    weights: Tensor  # [vocabulary] float32
    bias: float
    model: str  # its name, for messages
    fingerprint: str
    approximation: str
    before: str  # the prompt's text around the question: the chat template, system message and prompt template
    after: str
    methods: Sequence[str]  # as `shaping_keys` gives them
    about: dict[str, Any] = field(default_factory=dict)

    def probability(self, logits: Tensor) -> float:
        """Of class 1, from the first token's `logits` [vocabulary]."""
        require(
            logits.shape == self.weights.shape,
            f"The probe has {len(self.weights):,} weights, and the model gives {len(logits):,} logits.",
        )
        return float((features(logits).double() @ self.weights.double() + self.bias).sigmoid())

    def frames(self, text: str) -> bool:
        """Whether a prompt's `words` have what stood around every question that it was fitted on."""
        whole, before, after = ("".join(own.split()) for own in (text, self.before, self.after))
        return whole.startswith(before) and whole[len(before) :].endswith(after)

    def save(self, path: Path) -> None:
        content = {"format": FORMAT, "version": VERSION, **{name: getattr(self, name) for name in _KINDS}}
        content |= {"methods": list(self.methods), "bias": self.bias, "weights": self.weights.tolist()}
        with atomic_write(path) as scratch:
            scratch.write_text(json.dumps(content, allow_nan=False) + "\n", "utf-8")

    @classmethod
    def load(cls, name: str | os.PathLike[str]) -> FittedProbe:
        try:
            path = Path(name).expanduser()
            require(path.is_file(), "there is no such file. `mmdecode fit-probe` makes one")
            require(path.stat().st_size <= MOST_BYTES, f"it is larger than {MOST_BYTES // 2**20} MiB")
            return cls._of(json.loads(path.read_bytes()))
        except (OSError, ValueError, OverflowError, RecursionError) as error:
            cause = f"it is not whole JSON ({error})" if isinstance(error, json.JSONDecodeError) else error
            raise MMDecodeError(f"Cannot load the probe {os.fspath(name)!r}: {cause}.") from None

    @classmethod
    def _of(cls, content: Any) -> FittedProbe:
        require(isinstance(content, dict) and content.get("format") == FORMAT, "it is another kind of file")
        version = content.get("version")
        require(version == VERSION, f"it has version {version!r}; this mmdecode reads {VERSION}")
        for name, kind in {**_KINDS, "methods": list, "weights": list}.items():
            require(isinstance(content.get(name), kind), f"its {name} is missing or damaged")
        require(all(isinstance(key, str) for key in content["methods"]), "its methods are damaged")
        numbers = [*content["weights"], content.get("bias")]
        require(all(type(number) in (int, float) for number in numbers), "its weights and bias must be numbers")
        values = torch.tensor([*map(float, numbers)], dtype=torch.float32, device="cpu")
        require(values.isfinite().all(), "its weights and bias must be finite")
        return cls(values[:-1], content["bias"], methods=content["methods"], **{name: content[name] for name in _KINDS})


def features(logits: Tensor) -> Tensor:
    """What a probe reads: a float32 copy on the CPU."""
    return logits.float().cpu().clamp(min=_FLOOR)


def fingerprint(adapter: VisionAdapter) -> str:
    """A hash of a sample of every weight, in no order. Rounding to bfloat16 lets a float32 copy pass for such a one."""
    flat = (weight.detach().flatten() for weight in adapter.model.parameters() if not weight.is_meta)
    samples = (values[:: max(1, len(values) // _SAMPLED)].to(torch.bfloat16, copy=True) for values in flat)
    return digest(*sorted(map(digest, samples))).hex()[:16]


def words(adapter: VisionAdapter, prompt: Prompt) -> str:
    """A prompt's text without its images."""
    ids = list(prompt.ids)
    for span in reversed(adapter.spans(prompt)):
        del ids[span]
    return adapter.text(ids)


def shaping_keys(methods: Iterable[MethodBase]) -> list[str | None]:
    """The keys of those that may change the first token's raw logits."""
    return [key_of(method) for method in methods if _shapes_logits(method)]


def _shapes_logits(method: MethodBase) -> bool:
    rewrites = overrides(type(method), "prepare")
    return rewrites or isinstance(method, Dropper | Intervention)
