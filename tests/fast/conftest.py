from contextlib import contextmanager

import pytest
import torch

from mmdecode.runner.kernels import linears
from tests.conftest import unavailable


@pytest.fixture(scope="session", autouse=True)
def kernels():
    if linears.best_kernel() != "native":
        unavailable("the native kernels cannot be built here")


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def error(ours, expected):
    """Relative to the whole."""
    return float((ours.float() - expected.float()).norm() / expected.float().norm())


def wrap_forward(module):
    usual = module.forward
    module.forward = lambda *given, **options: usual(*given, **options)
