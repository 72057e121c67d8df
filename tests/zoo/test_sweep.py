"""No type that transformers lists may differ from stock without an error, and the manual says what each does."""

import re

import pytest

from tests import zoo
from tests.zoo import sweep

STALE = f"docs/model-types.md is stale. Run: {sweep.COMMAND}"


def published():
    rows = re.findall(r"^\| `(.+?)` \| (\w+) \| (.*) \|$", sweep.PAGE.read_text("utf-8"), re.MULTILINE)
    return {kind: sweep.Entry(kind, route, [remarks]) for kind, route, remarks in rows}


@pytest.mark.parametrize("kind", zoo.TYPES)
def test_a_type_does_what_the_manual_says(kind):
    assert str(sweep.examine(kind)) == str(published().get(kind)), STALE


def test_the_manual_counts_them():
    entries = published()
    assert list(entries) == zoo.TYPES, STALE
    assert sweep.page(entries.values()) == sweep.PAGE.read_text("utf-8"), STALE
