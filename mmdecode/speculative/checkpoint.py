"""A trained drafter on disk, and whether it suits a model."""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from mmdecode.core.model import Adapter
from mmdecode.errors import MMDecodeError, UnsupportedError, require
from mmdecode.speculative import published
from mmdecode.speculative.download import CONFIG, PICKLED_WEIGHTS, SAFE_WEIGHTS, SETTINGS, WEIGHTS, locate
from mmdecode.speculative.network import DraftNetwork, Network, Shape
from mmdecode.utils.files import atomic_write, write_tensors

FORMAT, VERSION = "mmdecode-drafter", 2
_SIGNATURE = slice(32, 64)  # ordinary tokens, whose embeddings tell one model from another
_MAX_JSON_BYTES = 2**24
_PADDING = 1024  # tokens by which two copies of one vocabulary may differ
_DAMAGE = (OSError, ValueError, TypeError, AttributeError, IndexError, RuntimeError, EOFError, ArithmeticError)


def signature(adapter: Adapter) -> Tensor:
    tokens = torch.arange(adapter.vocabulary, device=adapter.device)[_SIGNATURE]
    with torch.no_grad():
        return adapter.embed(tokens, tokens).float().cpu()


@dataclass(eq=False)
class Checkpoint:
    network: DraftNetwork
    signature: Tensor | None  # of the model that it was trained for
    vocabulary: Tensor | None = None  # the token ids that it drafts, or None for all
    about: dict[str, Any] = field(default_factory=dict)
    embeddings: Tensor | None = None  # a table of its own, which an EAGLE-3 drafter may have

    def check(self, adapter: Adapter, name: str) -> None:
        if mismatch := self._mismatch(adapter):
            made_for = self.about.get("model") or "unnamed"
            raise UnsupportedError(
                f"The drafter {name!r} was made for another model ({made_for}): {mismatch}. "
                "`mmdecode train-drafter` makes one for this model."
            )

    def _mismatch(self, adapter: Adapter) -> str | None:
        """A fine-tuned copy of the drafter's model passes: its embeddings stay close."""
        theirs, about = signature(adapter), self.about
        size, tokens = about.get("target_size", self.network.shape.hidden_size), about.get("target_tokens")
        family = getattr(adapter.model.config, "model_type", "")
        taps = self.network.taps(adapter.depth)
        if size != theirs.shape[1]:
            return f"its hidden size is {size}, and this model's {theirs.shape[1]}"
        if tokens and abs(tokens - adapter.vocabulary) > _PADDING:
            return f"its vocabulary has {tokens:,} tokens, and this model's {adapter.vocabulary:,}"
        if self.vocabulary is not None and int(self.vocabulary.max()) >= adapter.vocabulary:
            return "it drafts tokens that this model lacks"
        if about.get("model_type") and not family.startswith(str(about["model_type"])):
            return f"this model's type is {family}"
        if not set(taps) <= set(range(adapter.depth + 1)):
            return f"it reads the states {', '.join(map(str, taps))}, and this model has {adapter.depth} layers"
        if self.signature is None:
            return None
        is_close = theirs.shape == self.signature.shape and F.cosine_similarity(theirs, self.signature).mean() > 0.9
        return None if is_close else "their embeddings differ"

    def needs_own_embeddings(self, adapter: Adapter) -> bool:
        """Whether its table is more than a copy of the target's, as where that scales its embeddings."""
        if self.embeddings is None:
            return False
        return self.signature is None or not torch.allclose(signature(adapter), self.signature, rtol=0.01, atol=1e-4)

    def save(self, folder: Path) -> None:
        """Weights are stored in bfloat16, which also halves what a CPU reads per draft."""
        assert type(self.network) is Network and self.signature is not None
        tensors = {name: weight.to("cpu", torch.bfloat16) for name, weight in self.network.state_dict().items()}
        tensors["signature"] = self.signature
        if self.vocabulary is not None:
            tensors["vocabulary"] = self.vocabulary.cpu()
        settings = {"format": FORMAT, "version": VERSION, "shape": asdict(self.network.shape), "about": self.about}
        folder.mkdir(parents=True, exist_ok=True)
        write_tensors(folder / WEIGHTS, tensors)
        with atomic_write(folder / SETTINGS) as scratch:
            scratch.write_text(json.dumps(settings, indent=2), "utf-8")

    @classmethod
    def load(
        cls, name: str, revision: str | None = None, token: str | None = None, taps: tuple[int, ...] | None = None
    ) -> Checkpoint:
        folder = locate(name, revision, token)
        try:
            if (folder / SETTINGS).exists():
                return cls._own(_json(folder / SETTINGS), load_file(folder / WEIGHTS))
            require((folder / CONFIG).exists(), f"it holds neither {SETTINGS} nor {CONFIG}")
            return cls._published(published.read(_json(folder / CONFIG), _published_tensors(folder), taps))
        except KeyError as error:
            raise MMDecodeError(f"Cannot load the drafter {name!r}: {error} is missing.") from None
        except (*_DAMAGE, SafetensorError, StrictDataclassError, pickle.UnpicklingError) as error:
            raise MMDecodeError(f"Cannot load the drafter {name!r}: {error}") from None

    @classmethod
    def _own(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Checkpoint:
        """Version 1 lacks the shape's later fields, whose defaults describe it."""
        require(settings["format"] == FORMAT, f"{SETTINGS} is another kind of file")
        version = settings["version"]
        require(version in (1, VERSION), f"it has version {version!r}; this mmdecode reads 1 and {VERSION}")
        rows, vocabulary = tensors.pop("signature"), tensors.pop("vocabulary", None)
        shape = Shape(**settings["shape"])
        require(vocabulary is not None or shape.draft_heads == "none", "its heads have no vocabulary")
        require(vocabulary is None or _are_ids(vocabulary), "its vocabulary is no list of 64-bit token ids")
        require(rows.ndim == 2 and rows.is_floating_point(), "its signature is no matrix")
        return cls(_with_weights(lambda: Network(shape), tensors), rows.float(), vocabulary, dict(settings["about"]))

    @classmethod
    def _published(cls, found: published.Published) -> Checkpoint:
        network, table = _with_weights(found.make, found.weights), found.embeddings
        network.rotary()(torch.zeros(1), torch.zeros(1, 1))  # its scaling is otherwise first read in mid-answer
        rows = None if table is None or found.about.get("own_embeddings") else table[_SIGNATURE].float()
        # MSD's and ViSpec's tables are frozen copies, and the target's own is used instead.
        return cls(network, rows, found.vocabulary, found.about, None if network.predicts_states else table)


def _are_ids(ids: Tensor) -> bool:
    return ids.dtype == torch.int64 and ids.ndim == 1 and len(ids) > 0 and bool(ids.min() >= 0)


def _json(path: Path) -> Any:
    require(path.stat().st_size <= _MAX_JSON_BYTES, f"its {path.name} is larger than {_MAX_JSON_BYTES:,} bytes")
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"its {path.name} is not JSON: {error}") from None


def _published_tensors(folder: Path) -> dict[str, Tensor]:
    if shards := sorted(folder.glob(SAFE_WEIGHTS)):
        return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    require((folder / PICKLED_WEIGHTS).exists(), f"it holds neither model.safetensors nor {PICKLED_WEIGHTS}")
    return dict(torch.load(folder / PICKLED_WEIGHTS, "cpu", weights_only=True))


def _with_weights(make: Callable[[], DraftNetwork], weights: dict[str, Tensor]) -> DraftNetwork:
    with torch.device("meta"):
        network = make()
    wanted = network.state_dict().keys()
    for names, fault in (
        (weights.keys() - wanted, "has tensors unknown to"),
        (wanted - weights.keys(), "lacks tensors of"),
    ):
        require(not names, f"it {fault} the {network.kind} layout: {', '.join(sorted(names)[:6])}")
    network.load_state_dict(weights, assign=True)
    return network.requires_grad_(False).eval()
