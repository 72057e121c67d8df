"""A method and a seed give the tokens that they gave in version 0.1."""

import re

import pytest

from tests.compat import cases
from tests.compat.harness import assert_as_released, released, tolerance_for

TOKENS, REAL = released("tokens"), released("real")


@pytest.mark.parametrize("name", TOKENS)
def test_tiny_models(name, models):
    assert_as_released(cases.CASES[name](models), TOKENS[name], tolerance_for(name))


@pytest.mark.parametrize("name", REAL)
def test_smolvlm(name, smolvlm, photos):
    assert_as_released(cases.real(name, smolvlm, photos), REAL[name])


def test_every_released_method_has_a_case():
    names = released("surface")["names"]
    methods = names[names.index("CODE") : names.index("train_drafter")]
    covered = {word for name in TOKENS for word in re.split("[/+:]", name)}
    assert {method.lower() for method in methods} <= covered
