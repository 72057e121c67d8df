"""Why a drafter could not be fetched. The hub's client is real; its one request is answered here."""

from unittest import mock

import pytest
from huggingface_hub import HfApi, constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, OfflineModeIsEnabled, RepositoryNotFoundError

import mmdecode as mm
from mmdecode.speculative.checkpoint import Checkpoint


def answer(kind, status):
    return kind(f"{status} for this name", response=mock.Mock(status_code=status, headers={}, json=dict))


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (answer(RepositoryNotFoundError, 404), "neither a folder nor on the hub"),
        (answer(GatedRepoError, 403), "is gated"),
        (answer(HfHubHTTPError, 429), "the hub is limiting requests"),
        (answer(HfHubHTTPError, 503), "could not be downloaded: 503 for this name"),
        (OfflineModeIsEnabled(), "HF_HUB_OFFLINE forbids"),
        (OSError("No space left on device"), "could not be downloaded: No space left"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_real_cause_is_named(error, words, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # for any request other than these
    for request in ("repo_info", "list_repo_tree"):
        monkeypatch.setattr(HfApi, request, mock.Mock(side_effect=error))
    with pytest.raises(mm.MMDecodeError, match=words):
        Checkpoint.load("someone/drafter")
