"""Every call and command line that version 0.1 took is still taken."""

import pytest

import mmdecode as mm
from tests.compat import surface
from tests.compat.harness import assert_as_released, released

SURFACE = released("surface")


def recorded(kind):
    return [key.removeprefix(f"{kind} ") for key in SURFACE if key.startswith(f"{kind} ")]


def test_names():
    assert set(SURFACE["names"]) <= set(mm.__all__)
    assert all(hasattr(mm, name) for name in SURFACE["names"])


@pytest.mark.parametrize("name", recorded("signature"))
def test_signatures(name):
    now, then = surface.signature(name), SURFACE[f"signature {name}"]
    assert_as_released(now, then)
    added = now.keys() - then.keys() - {"*", "**"}
    assert all("default" in now[parameter] for parameter in added)


@pytest.mark.parametrize("name", recorded("members"))
def test_base_classes(name):
    assert set(SURFACE[f"members {name}"]) <= set(surface.members(name))


@pytest.mark.parametrize("name", recorded("command"))
def test_flags(name):
    now, then = surface.commands()[name], SURFACE[f"command {name}"]
    assert then.keys() <= now.keys()
    for flag, traits in then.items():
        assert now[flag]["value"] == traits["value"], flag
        assert now[flag]["many"] or not traits["many"], flag
    for flag in now:
        assert not now[flag]["required"] or (flag in then and then[flag]["required"]), flag
