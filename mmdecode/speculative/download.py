"""Finding a drafter's files, in a folder or on the hub."""

from __future__ import annotations

import os
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from mmdecode.errors import MMDecodeError, require

SETTINGS, WEIGHTS = "drafter.json", "drafter.safetensors"
CONFIG, SAFE_WEIGHTS, PICKLED_WEIGHTS = "config.json", "model*.safetensors", "pytorch_model.bin"  # of published ones


def locate(name: str, revision: str | None, token: str | None) -> Path:
    folder = Path(name).expanduser()
    if os.path.isdir(folder):  # `Path.is_dir` raises for a name that is too long
        require(revision is None, f"The drafter {name!r} is a folder, which has no revisions. Leave revision out.")
        return folder
    token = token.strip() if isinstance(token, str) else token  # one that was read from a file ends in a newline
    is_sendable = not isinstance(token, str) or (token.isascii() and token.isprintable())
    require(is_sendable, "The drafter's token holds characters that no token has.")
    folder = _download(name, [SETTINGS, WEIGHTS, CONFIG, SAFE_WEIGHTS], revision, token)
    if not any(folder.glob("*.safetensors")):  # many have their weights both ways
        folder = _download(name, [CONFIG, PICKLED_WEIGHTS], revision, token)
    return folder


def _download(name: str, patterns: list[str], revision: str | None, token: str | None) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, token=token, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise MMDecodeError(f"The drafter {name!r} {_why_missing(error, revision)}") from None


def _why_missing(error: Exception, revision: str | None) -> str:
    """The hub's client wraps most causes in an error that tells only of its cache."""
    cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
    if isinstance(cause, GatedRepoError):
        return f"is gated. Ask for access on the hub, and log in with `hf auth login` or give a token: {cause}"
    if isinstance(cause, RepositoryNotFoundError | HFValidationError):
        return f"is neither a folder nor on the hub: {cause}"
    if isinstance(cause, RevisionNotFoundError):
        return f"has no revision {revision!r}: {cause}"
    if isinstance(cause, OfflineModeIsEnabled):
        return "is not a folder and has not been downloaded, and HF_HUB_OFFLINE forbids asking the hub."
    if isinstance(cause, HfHubHTTPError) and cause.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        return f"could not be downloaded, as the hub is limiting requests. Try again later: {cause}"
    return f"is not a folder, and could not be downloaded: {cause}"
