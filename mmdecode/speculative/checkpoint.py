"""Trained drafters on disk: mmdecode's own format, and the layout of the published MSD checkpoints."""

from __future__ import annotations

import json
import os
import pickle
from dataclasses import asdict, dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from mmdecode.core.model import Adapter
from mmdecode.errors import MMDecodeError, UnsupportedError, require
from mmdecode.speculative.network import Network, Shape
from mmdecode.utils.files import atomic_write, write_tensors

FORMAT, VERSION = "mmdecode-drafter", 1
SETTINGS, WEIGHTS = "drafter.json", "drafter.safetensors"
_PUBLISHED = ("config.json", "pytorch_model.bin", "model.safetensors")
_SIGNATURE = slice(32, 64)  # ordinary tokens, whose embeddings tell one model from another


def signature(adapter: Adapter) -> Tensor:
    tokens = torch.arange(adapter.vocabulary, device=adapter.device)[_SIGNATURE]
    with torch.no_grad():
        return adapter.embed(tokens, tokens).float().cpu()


@dataclass(eq=False)
class Checkpoint:
    network: Network
    signature: Tensor
    vocabulary: Tensor | None = None  # the token ids that it drafts, or None for all
    about: dict[str, Any] = field(default_factory=dict)

    def check(self, adapter: Adapter, name: str) -> None:
        """A fine-tuned copy of the drafter's model passes: its embeddings stay close."""
        theirs = signature(adapter)
        same = theirs.shape == self.signature.shape and F.cosine_similarity(theirs, self.signature).mean() > 0.9
        if not same or (self.vocabulary is not None and int(self.vocabulary.max()) >= adapter.vocabulary):
            raise UnsupportedError(
                f"The drafter {name!r} was made for another model ({self.about.get('model') or 'unnamed'}, hidden size "
                f"{self.network.shape.hidden_size}). `mmdecode train-drafter` makes one for this model."
            )

    def save(self, folder: Path) -> None:
        """Weights are stored in bfloat16, which also halves what a CPU reads per draft."""
        tensors = {name: weight.to("cpu", torch.bfloat16) for name, weight in self.network.state_dict().items()}
        tensors["signature"] = self.signature
        if self.vocabulary is not None:
            tensors["vocabulary"] = self.vocabulary.cpu()
        settings = {"format": FORMAT, "version": VERSION, "shape": asdict(self.network.shape), "about": self.about}
        write_tensors(folder / WEIGHTS, tensors)
        with atomic_write(folder / SETTINGS) as scratch:
            scratch.write_text(json.dumps(settings, indent=2), "utf-8")

    @classmethod
    def load(cls, name: str) -> Checkpoint:
        folder = Path(name).expanduser()
        if not os.path.isdir(folder):  # `Path.is_dir` raises for a name that is too long
            folder = _download(name)
        try:
            if (folder / SETTINGS).exists():
                return cls._own(json.loads((folder / SETTINGS).read_bytes()), load_file(folder / WEIGHTS))
            require((folder / "config.json").exists(), f"it holds neither {SETTINGS} nor config.json")
            safe = folder / "model.safetensors"
            tensors = load_file(safe) if safe.exists() else torch.load(folder / _PUBLISHED[1], "cpu", weights_only=True)
            return cls._published(json.loads((folder / "config.json").read_bytes()), dict(tensors))
        except KeyError as error:
            raise MMDecodeError(f"Cannot load the drafter {name!r}: {error} is missing.") from None
        except (
            OSError,
            ValueError,
            TypeError,
            RuntimeError,
            EOFError,
            SafetensorError,
            pickle.UnpicklingError,
        ) as error:
            raise MMDecodeError(f"Cannot load the drafter {name!r}: {error}") from None

    @classmethod
    def _own(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Checkpoint:
        require(settings["format"] == FORMAT, f"{SETTINGS} is another kind of file")
        require(
            settings["version"] == VERSION, f"it has version {settings['version']!r}; this mmdecode reads {VERSION}"
        )
        rows, vocabulary = tensors.pop("signature"), tensors.pop("vocabulary", None)
        return cls(_network(Shape(**settings["shape"]), tensors), rows, vocabulary, settings["about"])

    @classmethod
    def _published(cls, config: dict[str, Any], tensors: dict[str, Tensor]) -> Checkpoint:
        qwen, heads = config["model_type"].startswith("qwen"), config["num_attention_heads"]
        shape = Shape(
            config["hidden_size"],
            config["intermediate_size"],
            heads,
            config.get("num_key_value_heads") or heads,
            config["hidden_size"] // heads,
            config["rms_norm_eps"],
            config.get("rope_theta") or (1e6 if qwen else 1e4),
            input_norm=qwen,
            qkv_bias=qwen,
        )
        rows = tensors.pop("embed_tokens.weight")[_SIGNATURE].float()  # the target's own table is used instead
        weights = {name: weight for name, weight in tensors.items() if "rotary_emb" not in name}
        return cls(_network(shape, weights), rows, about={"model": config.get("_name_or_path")})


def _download(name: str) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=[SETTINGS, WEIGHTS, *_PUBLISHED]))
    except (OSError, ValueError) as error:
        raise MMDecodeError(f"The drafter {name!r} {_why_missing(error)}") from None


def _why_missing(error: Exception) -> str:
    """The hub's client wraps most causes in an error that tells only of its cache."""
    cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
    if isinstance(cause, GatedRepoError):
        return f"is gated. Ask for access on the hub, and log in with `hf auth login`: {cause}"
    if isinstance(cause, RepositoryNotFoundError | HFValidationError):
        return f"is neither a folder nor on the hub: {cause}"
    if isinstance(cause, OfflineModeIsEnabled):
        return "is not a folder and has not been downloaded, and HF_HUB_OFFLINE forbids asking the hub."
    if isinstance(cause, HfHubHTTPError) and cause.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        return f"could not be downloaded, as the hub is limiting requests. Try again later: {cause}"
    return f"is not a folder, and could not be downloaded: {cause}"


def _network(shape: Shape, weights: dict[str, Tensor]) -> Network:
    with torch.device("meta"):
        network = Network(shape)
    network.load_state_dict(weights, strict=True, assign=True)
    return network.requires_grad_(False).eval()
