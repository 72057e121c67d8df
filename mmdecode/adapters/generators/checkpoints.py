"""Finding and reading the checkpoints that were published outside transformers, without running code from them."""

from __future__ import annotations

import argparse
import json
import pickle
import re
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from mmdecode.errors import MMDecodeError, require, unknown

M = TypeVar("M", bound=nn.Module)

CARD = "generator.json"
VERSION = 1
_OWN_WEIGHTS = "generator.safetensors"

# Each hub repository, and the file that its bare name stands for.
PUBLISHED = {
    "FoundationVision/LlamaGen": "c2i_B_256.pt",
    "peizesun/llamagen_t2i": "t2i_XL_stage2_512.pt",
    "jadechoghari/mar": "mar-base.safetensors",
    "FoundationVision/var": "var_d16.pth",
    "Zigeng/VAR_CoDe": "drafter_8.pth",
    "microsoft/distilled_decoding": "VAR-DD/var-d16.pth",
}
LLAMAGEN_AUTOENCODER, VAR_AUTOENCODER = "vq_ds16_c2i.pt", "vae_ch160v4096z32.pth"
# Repositories that build on these models do not repeat their autoencoders.
_AUTOENCODER_HOMES = {LLAMAGEN_AUTOENCODER: "FoundationVision/LlamaGen", VAR_AUTOENCODER: "FoundationVision/var"}
_FILES = re.compile(
    r"(c2i|t2i)_\w+\.(pt|safetensors)|mar-\w+\.safetensors|checkpoint-last\.pth"
    r"|(var[_-]d|drafter_|refiner_)\d+\.pth|llamagen-\w+\.pt"
)
# MAR's and the students' averaged weights are the ones to sample from.
_WRAPPERS = ("model_ema", "model", "module", "state_dict", "var_wo_ddp")
_STUDENT_WRAPPERS = ("ema_parameters", "ema")
_NUMBERS = {"heads": 256, "grid": 256, "split": 2**16, "restart": 2**16}  # among the settings, with their limits


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def require_keys(name: str, missing: Sequence[str]) -> None:
    require(not missing, f"The checkpoint {name!r} is missing keys: {_listed(missing)}.")


def refuse_keys(name: str, unused: Collection[str], known: str | None = None) -> None:
    """A model with more parts would otherwise pass for one without them. `known` keys are those that do no work."""
    strange = sorted(key for key in unused if not (known and re.fullmatch(known, key)))
    require(
        not strange,
        f"The checkpoint {name!r} has tensors that are no part of this model: {_listed(strange)}. It is probably "
        "another architecture, and would draw nonsense.",
    )


class Weights(dict[str, Tensor]):
    """A state dict that names its file when a key is missing."""

    def __init__(self, tensors: Mapping[str, Tensor], path: Path) -> None:
        super().__init__(tensors)
        self.path = path

    def __missing__(self, key: str) -> Tensor:
        raise MMDecodeError(f"The checkpoint {str(self.path)!r} is missing keys, among them {key}.")

    def count(self, prefix: str) -> int:
        """How many numbered modules there are under `prefix`."""
        numbers = (re.match(rf"{re.escape(prefix)}\.(\d{{1,3}})\.", key) for key in self)
        return 1 + max((int(number[1]) for number in numbers if number), default=0)

    def renamed(self, changes: Mapping[str, str | Callable[[re.Match[str]], str]]) -> Weights:
        """With each pattern replaced in every key."""
        tensors: dict[str, Tensor] = self
        for pattern, replacement in changes.items():
            tensors = {re.sub(pattern, replacement, key): value for key, value in tensors.items()}
        return Weights(tensors, self.path)

    def fill(
        self,
        module: M,
        device: torch.device,
        dtype: torch.dtype | None,
        known: str | None = None,
        in_float32: str | None = None,
    ) -> M:
        """Give these weights to a module that was built on the meta device. The last two are patterns of keys."""
        wanted = module.state_dict()
        require_keys(str(self.path), [key for key in wanted if key not in self])
        refuse_keys(str(self.path), self.keys() - wanted.keys(), known)
        dtype = dtype or self[next(iter(wanted))].dtype
        tensors = {}
        for key, like in wanted.items():
            require(
                self[key].shape == like.shape,
                f"In {str(self.path)!r}, {key} has the shape {list(self[key].shape)}, not {list(like.shape)}.",
            )
            own = torch.float32 if in_float32 and re.match(in_float32, key) else dtype
            tensors[key] = self[key].to(device, own if like.is_floating_point() else like.dtype, copy=True)
        module.load_state_dict(tensors, assign=True)
        return module.to(device).eval().requires_grad_(False)


def _state_dict(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Out of all that a training run saves."""
    if isinstance(stored.get("trainer"), Mapping):
        stored = stored["trainer"]
    nested = {key: value for key, value in stored.items() if isinstance(value, Mapping)}
    is_student = any("n_d_embed.weight" in own for own in nested.values())
    wrappers = (*_STUDENT_WRAPPERS, *_WRAPPERS) if is_student else _WRAPPERS
    return next((nested[key] for key in wrappers if key in nested), stored)


def read(path: Path) -> Weights:
    try:
        if path.suffix == ".safetensors":
            stored: Any = load_file(path)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):  # training scripts store their arguments
                stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise MMDecodeError(f"{str(path)!r} is damaged, or holds objects that only running code could load.") from None
    except (OSError, RuntimeError, EOFError, ValueError, LookupError, SafetensorError) as error:
        raise MMDecodeError(f"Cannot read the checkpoint {str(path)!r}: {error}") from error
    require(isinstance(stored, Mapping), f"{str(path)!r} holds no state dict.")
    stored = _state_dict(stored)
    return Weights({str(key): value for key, value in stored.items() if isinstance(value, Tensor)}, path)


@dataclass(frozen=True)
class Settings:
    """What weights do not say. For the published checkpoints, all of it is known."""

    heads: int | None = None  # of attention
    grid: int | None = None  # tokens along a side
    vae: str | None = None  # the autoencoder's file
    pixels: bool = False  # there is no autoencoder: a token is a grey level, or a square patch of them
    text_encoder: str = "google/flan-t5-xl"
    # Of a student, in scales for VAR's and in tokens for LlamaGen's:
    split: int | None = None  # how many it draws as codes
    restart: int | None = None  # how many its second step keeps
    sides: Sequence[int] | None = None  # of its scales

    def updated(self, given: Mapping[str, Any]) -> Settings:
        names = [item.name for item in fields(self)]
        if strange := given.keys() - names:
            raise unknown("checkpoint option", min(strange), names)
        for name in given.keys() & _NUMBERS:
            most = _NUMBERS[name]
            require(given[name] in range(1, most + 1), f"{name} must be a whole number from 1 to {most}.")
        if (sides := given.get("sides")) is not None:
            valid = isinstance(sides, list | tuple) and all(type(side) is int and 0 < side <= 256 for side in sides)
            require(valid, "sides must be a list of whole numbers from 1 to 256.")
        numbers: dict[str, Any] = {name: int(given[name]) for name in given.keys() & _NUMBERS}  # JSON may hold 3.0
        return replace(self, **{**given, **numbers})


@dataclass(frozen=True)
class Checkpoint:
    home: Path | str  # a folder, or a hub repository
    file: str
    settings: Settings = Settings()
    hub: Mapping[str, Any] = field(default_factory=dict)

    @property
    def hub_elsewhere(self) -> dict[str, Any]:
        """The options that also hold for another repository."""
        return {key: value for key, value in self.hub.items() if key not in ("revision", "subfolder")}

    def check_options(self, family: str, refused: Sequence[str]) -> None:
        both = self.settings.pixels and self.settings.vae is not None
        require(not both, f"{self.file} draws pixels itself, and has no autoencoder. Leave vae out.")
        for name in refused:
            is_default = getattr(self.settings, name) == getattr(Settings(), name)
            require(is_default, f"{name} does not apply to {self.file}, which is a {family}. Leave it out.")

    def weights(self) -> Weights:
        if isinstance(self.home, Path):
            return read(self.home / self.file)
        try:
            return read(Path(hf_hub_download(self.home, self.file, **self.hub)))
        except (OSError, EntryNotFoundError) as error:
            raise MMDecodeError(f"Cannot download {self.file} from {self.home}: {error}") from error

    def autoencoder(self, *usual: str) -> Weights:
        """From the file in the settings, or else the first of the `usual` ones beside the checkpoint."""
        if self.settings.vae is not None:
            return read(Path(self.settings.vae).expanduser())
        for name in usual:
            if isinstance(self.home, Path):
                if (self.home / name).is_file():
                    return read(self.home / name)
            else:
                home = _AUTOENCODER_HOMES.get(name, self.home)
                return Checkpoint(home, name, hub=self.hub if home == self.home else self.hub_elsewhere).weights()
        raise MMDecodeError(
            f"{self.file} needs its autoencoder. Put {usual[0]} beside it, or name the file with vae= (--vae)."
        )

    def heads(self, width: int, published: Mapping[int, int]) -> int:
        heads = self.settings.heads or published.get(width)
        if heads is None or width % heads:
            raise MMDecodeError(
                f"{self.file} has the width {width}, which no published model has. Give the number of attention "
                f"heads, a divisor of it, with heads= or in {CARD}."
            )
        return heads


def locate(name: str, hub: Mapping[str, Any], options: Mapping[str, Any]) -> Checkpoint | None:
    """The checkpoint that a file, a folder or `owner/repository[/file]` stands for; `None` if transformers' own."""
    path = Path(name).expanduser()
    if path.is_file():
        found = Checkpoint(path.parent, path.name, _card(path.parent))
    elif path.is_dir():
        files = sorted(file.name for file in path.iterdir() if _FILES.fullmatch(file.name) or file.name == _OWN_WEIGHTS)
        if not files:
            return None
        require(len(files) == 1, f"{name!r} holds several checkpoints. Name one of them: {', '.join(files)}.")
        found = Checkpoint(path, files[0], _card(path))
    else:
        parts = name.split("/", 2)
        repository = next((known for known in PUBLISHED if known.lower() == "/".join(parts[:2]).lower()), None)
        if repository is None:
            require(path.suffix not in (".pt", ".pth", ".safetensors"), f"The checkpoint {name!r} does not exist.")
            return None
        found = Checkpoint(repository, "".join(parts[2:]) or PUBLISHED[repository])
    return replace(found, settings=found.settings.updated(options), hub=hub)


def locate_sibling(name: str, hub: Mapping[str, Any], family: str) -> Checkpoint:
    """A second model that a method names, fetched with the first one's `hub` options."""
    checkpoint = locate(name, hub, {})
    if checkpoint is None:
        raise MMDecodeError(f"{name!r} is not a {family} checkpoint, a folder with one, or a published name.")
    return checkpoint


def _card(folder: Path) -> Settings:
    path = folder / CARD
    if not path.is_file():
        return Settings()
    try:
        card = json.loads(path.read_bytes())
    except ValueError as error:
        raise MMDecodeError(f"{str(path)!r} is not valid JSON: {error}") from None
    require(isinstance(card, dict) and card.pop("version", None) == VERSION, f'{path} needs "version": {VERSION}.')
    return Settings().updated({**card, "vae": str(folder / str(card["vae"]))} if card.get("vae") else card)


def save(network: nn.Module, folder: Path, **settings: Any) -> None:
    """Write a LlamaGen, NAR, VAR or MAR network that you trained to a folder that `mm.load` accepts."""
    Settings().updated(settings)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(network.state_dict(), folder / _OWN_WEIGHTS)
    (folder / CARD).write_text(json.dumps({"version": VERSION, **settings}, indent=2) + "\n")
