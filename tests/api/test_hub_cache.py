"""When `load` asks the hub. The cache is a real one, and the hub's part is played here."""

import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
from huggingface_hub import constants
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import mmdecode as mm
from mmdecode.api import hub_cache

NAME = "someone/tiny"
COMMIT = "a" * 40


class Hub:
    def __init__(self, source, cache, monkeypatch):
        self.source = source
        self.repository = cache / "models--someone--tiny"
        self.metadata = mock.Mock()
        self.loaders = [AutoConfig, AutoProcessor, AutoModelForImageTextToText]
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # so that no request is really made
        monkeypatch.setattr(hub_cache, "get_hf_file_metadata", self.metadata)
        for loader in self.loaders:
            monkeypatch.setattr(loader, "from_pretrained", mock.Mock(wraps=loader.from_pretrained))
        self.download(COMMIT)

    def download(self, commit):
        self.snapshot = shutil.copytree(self.source, self.repository / "snapshots" / commit)
        (self.repository / "refs").mkdir(exist_ok=True)
        (self.repository / "refs/main").write_text(commit)
        self.metadata.return_value = SimpleNamespace(commit_hash=commit)

    def is_asked(self, **options):
        """Load the model, and say whether any step was free to ask the hub."""
        self.metadata.reset_mock()
        assert mm.load(NAME, device="cpu", **options).model.name_or_path == NAME
        local = [loader.from_pretrained.call_args.kwargs.get("local_files_only") for loader in self.loaders]
        return self.metadata.called or not all(local)


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "own"))
    return Hub(tiny_folder, tmp_path / "hub", monkeypatch)


def test_only_the_first_load_of_a_commit_asks(hub):
    assert [hub.is_asked(), hub.is_asked()] == [True, False]
    hub.download("b" * 40)
    assert [hub.is_asked(), hub.is_asked()] == [True, False]


@pytest.mark.parametrize("options", [{"revision": "main"}, {"local_files_only": False}], ids=str)
def test_the_caller_can_insist(hub, options):
    hub.is_asked()
    assert hub.is_asked(**options)


def test_a_file_that_has_gone_is_asked_for(hub):
    hub.is_asked()
    (hub.snapshot / "generation_config.json").unlink()
    assert hub.is_asked()


def test_the_hub_is_asked_if_the_cache_fails_after_all(hub):
    hub.is_asked()
    AutoModelForImageTextToText.from_pretrained.side_effect = [OSError("No base model"), mock.DEFAULT]
    assert hub.is_asked()


def test_a_load_out_of_the_hubs_reach_proves_nothing(hub):
    hub.metadata.side_effect = ConnectionError
    assert [hub.is_asked(), hub.is_asked()] == [True, True]


def test_a_model_loads_where_no_note_can_be_written(hub, tmp_path):
    (tmp_path / "own").write_text("not a folder")
    assert [hub.is_asked(), hub.is_asked()] == [True, True]
