"""Why a drafter could not be fetched. The hub's client is real; its one request is answered here."""

import shutil
from fnmatch import fnmatch
from unittest import mock

import pytest
from huggingface_hub import HfApi, constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, OfflineModeIsEnabled, RepositoryNotFoundError

import mmdecode as mm
from mmdecode.speculative import download
from mmdecode.speculative.checkpoint import Checkpoint
from tests.speculative import layouts
from tests.support import tiny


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


@pytest.mark.parametrize(("layout", "weights"), [("speculators", "model.safetensors"), ("vispec", "pytorch_model.bin")])
def test_a_hub_name_fetches_only_what_is_needed(layout, weights, monkeypatch, tmp_path):
    vlm, remote, local = tiny.vlm("llava"), tmp_path / "remote", tmp_path / "local"
    getattr(layouts, layout)(remote, vlm.model)
    for name in {"pytorch_model.bin", "training_state.pt", "config.py"} - {weights}:
        (remote / name).write_text("not wanted")
    local.mkdir()

    def fetch(name, *, revision, token, allow_patterns):
        assert (name, revision, token) == ("someone/drafter", "v2", "hf_x")
        for path in remote.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, local)
        return local

    monkeypatch.setattr(download, "snapshot_download", fetch)
    assert vlm.ask(
        tiny.picture(0), methods=mm.MSD("someone/drafter", revision="v2", token="hf_x\n"), max_new_tokens=3
    ).tokens
    assert {path.name for path in local.iterdir()} == {"config.json", weights}
