"""What a training run has done so far, kept on disk so that the same command carries on after a kill."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn
from torch.optim import Optimizer

from mmdecode.errors import MMDecodeError, require
from mmdecode.utils.files import atomic_write, write_tensors

FORMAT, VERSION = "mmdecode-drafter-training", 2
_FIRST_SETTINGS = {"heads": "none", "sampled": 0.0}  # those that version 1 lacks, as it worked


class Progress:
    def __init__(self, folder: Path, settings: Mapping[str, Any], writes: bool) -> None:
        self.folder, self._writes = folder / "training", writes
        self.state: dict[str, Any] = {"format": FORMAT, "version": VERSION, "settings": dict(settings), "seconds": 0.0}
        self._file, self._weights = self.folder / "progress.json", self.folder / "optimizer.safetensors"
        if self._file.exists():
            try:
                stored = json.loads(self._file.read_bytes())
                require(stored["format"] == FORMAT and stored["version"] in (1, VERSION), "its version is unknown")
                before = stored["settings"]
                if stored["version"] == 1:  # it goes on as it began, with any default that has come since
                    before = {**settings, "heads": "none", **before}
                    stored["settings"] = {**before, **_FIRST_SETTINGS}
                changed = [name for name, value in settings.items() if before[name] != value]
            except (ValueError, KeyError, TypeError) as error:
                raise MMDecodeError(f"Cannot resume from {str(self._file)!r}: {error}.") from None
            require(
                not changed,
                f"{str(folder)!r} holds a run with other settings ({', '.join(changed)}). Choose another folder.",
            )
            require(
                None not in settings.get("method_keys", ()),
                f"A method cannot be identified, so {str(folder)!r} cannot be resumed. Give it a `key()`.",
            )
            self.state = stored
        else:
            others = [path for path in folder.iterdir() if path != self.folder] if folder.is_dir() else folder.exists()
            require(not others, f"{str(folder)!r} exists and is not an empty folder. Choose another.")
        self._origin = time.monotonic() - self.state["seconds"]

    @property
    def seconds(self) -> float:
        """Spent in this process and the ones before it."""
        return time.monotonic() - self._origin

    def save(self, **facts: Any) -> None:
        self.state.update(facts, seconds=self.seconds)
        if self._writes:
            self.folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._file) as scratch:
                scratch.write_text(json.dumps(self.state), "utf-8")

    def store(self, network: nn.Module, optimizer: Optimizer) -> None:
        if self._writes:
            moments = optimizer.state_dict()["state"].items()
            tensors = {f"{number}/{name}": value for number, own in moments for name, value in own.items()}
            write_tensors(self._weights, {**tensors, **network.state_dict()})

    def restore(self, network: nn.Module, optimizer: Optimizer) -> None:
        if self._weights.exists():
            tensors, state = (
                {name: value.clone() for name, value in load_file(self._weights).items()},
                optimizer.state_dict(),
            )
            for name in [name for name in tensors if "/" in name]:
                number, moment = name.split("/")
                state["state"].setdefault(int(number), {})[moment] = tensors.pop(name)
            network.load_state_dict(tensors)
            optimizer.load_state_dict(state)
