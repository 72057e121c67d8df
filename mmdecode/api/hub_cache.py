"""Knowing when the hub's cache holds all that a model needs, so that it can load without a request.

The cache cannot say so itself. After an interrupted download a model may well load, but without its generation config
or its chat template. So the files are noted once a load has succeeded with the hub in reach.
"""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import transformers
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from mmdecode.utils.files import atomic_write, cache_folder

T = TypeVar("T")

_CONFIG = "config.json"
# With any of these, the caller has said where the files come from, or wants others than the usual ones.
_CHOICES = ("revision", "local_files_only", "force_download", "subfolder", "variant", "use_safetensors", "gguf_file")


def cache_first(name: str, options: Mapping[str, Any], load: Callable[[Mapping[str, Any]], T]) -> T:
    """`load(options)`, which are those of `from_pretrained`, kept from the hub if the cache is known to suffice."""
    if is_complete(name, options):
        with suppress(OSError):  # it may need another repository's files too, as a LoRA does
            return load({**options, "local_files_only": True})
    loaded = load(options)
    _note_complete(name, options)
    return loaded


def snapshot(name: str, revision: str | None = None, cache_dir: str | Path | None = None) -> Path | None:
    """The cache's folder for a hub model, which is named after its commit."""
    if os.path.exists(name):
        return None
    try:
        config = try_to_load_from_cache(name, _CONFIG, cache_dir=cache_dir, revision=revision)
    except ValueError:  # no repository can have this name
        return None
    return Path(config).parent if isinstance(config, str) else None


def is_complete(name: str, options: Mapping[str, Any]) -> bool:
    folder = _default_snapshot(name, options)
    if folder is None:
        return False
    try:
        files = json.loads(_note(folder).read_bytes())
    except (OSError, ValueError, RuntimeError):  # the last if there is no home folder
        return False
    return all((folder / file).is_file() for file in files)


def _note_complete(name: str, options: Mapping[str, Any]) -> None:
    folder = _default_snapshot(name, options)
    if folder is None:
        return
    files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    with suppress(OSError, RuntimeError):  # the note only saves time
        note = _note(folder)
        note.parent.mkdir(parents=True, exist_ok=True)
        # Out of the hub's reach, transformers makes do with the files that it finds.
        if _latest_commit(name, options.get("token")) == folder.name:
            with atomic_write(note) as scratch:
                scratch.write_text(json.dumps(files))


def _default_snapshot(name: str, options: Mapping[str, Any]) -> Path | None:
    if any(options.get(choice) is not None for choice in _CHOICES):
        return None
    return snapshot(name, cache_dir=options.get("cache_dir"))


def _note(folder: Path) -> Path:
    """Another release of transformers may read other files."""
    key = sha256(os.fsencode(f"{folder.resolve()} {transformers.__version__}"))
    return cache_folder() / "models" / f"{key.hexdigest()[:32]}.json"


def _latest_commit(name: str, token: str | bool | None) -> str | None:
    try:
        return get_hf_file_metadata(hf_hub_url(name, _CONFIG), token=token).commit_hash
    except Exception:  # each release's HTTP client has errors of its own
        return None
