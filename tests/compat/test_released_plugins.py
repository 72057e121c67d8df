"""Plug-ins that were written for version 0.1 are handed the same things, and give the same tokens."""

import pytest

from tests.compat import plugins
from tests.compat.harness import assert_as_released, released


@pytest.mark.parametrize("name", plugins.CASES)
def test_plugin(name, models):
    assert_as_released(plugins.CASES[name](models), released("plugins")[name])
