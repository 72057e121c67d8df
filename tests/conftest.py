import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import mmdecode as mm
from tests.support import pairwise, tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

REPOSITORY = Path(__file__).parents[1]
# These files start first, so that the workers finish together.
SLOW = {"matrix", "processes", "real_model", "opera", "guides", "stress", "training", "devices", "budget"}
SLOW |= {"engine", "state_machine", "guards", "released_tokens", "sweep", "adapterless", "ray_serve", "lifetime"}
SLOW |= {"promises", "real_video"}


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared():
    """The folder of photos, labels and reference outputs, which is not part of the repository."""
    folder = Path(os.environ.get("MMDECODE_TEST_DATA", REPOSITORY.parent / "shared"))
    if not (folder / "data").is_dir():
        unavailable(f"no evaluation data in {folder}; set MMDECODE_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def photos(shared):
    return sorted((shared / "data/coco/images").glob("*.jpg"))


@pytest.fixture(scope="session")
def smolvlm():
    """SmolVLM-256M with its real weights. Tests that use it are marked `real`."""
    try:
        return mm.load(device="cpu")
    except mm.MMDecodeError as error:
        unavailable(f"the model could not be downloaded: {error}")


@pytest.fixture(scope="session")
def clips(shared):
    return shared / "data/videos"


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.save("llava", tmp_path_factory.mktemp("tiny-llava"))


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    return request.param


def pytest_addoption(parser):
    parser.addoption("--every-combination", action="store_true", help="do not thin the large products of parameters")


def pytest_collection_finish():
    """Spare the garbage collector the millions of objects that importing torch and transformers has made."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--every-combination"):
        items[:] = pairwise.thinned(items)
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOW)
    for item in items:
        if "smolvlm" in item.fixturenames:
            item.add_marker(pytest.mark.real)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
