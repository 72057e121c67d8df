from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmdecode as mm
from mmdecode.api import registry, specs
from mmdecode.jobs.compare_sets import contenders

TEXTS = st.lists(st.sampled_from([*"a+,= '\"/\\(:1\n{}", "{a,b}", "+a.py:", "none", "first=", "+vcd"]), max_size=6).map(
    "".join
)


@dataclass(frozen=True)
class Worded(mm.Guide):
    first: str = ""
    second: int | str | None = None
    words: tuple[str, ...] = ()
    last: str = ""

    def guide(self, scores, evidence):
        return scores


@settings(max_examples=400)
@given(st.builds(Worded, TEXTS, TEXTS | st.none(), st.lists(TEXTS, max_size=3).map(tuple), TEXTS))
def test_any_text_survives_its_spec(method):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "builtin", lambda: {"worded": Worded, "vcd": mm.VCD})
        assert specs.resolve(specs.spec(method)) == [method]


@pytest.mark.parametrize(
    "role", ["You're lost, and sad.", 'Say "no", twice', '"No" is all', "1+1=2", "C:\\a b", "'tis"]
)
def test_text_that_needs_no_quotes_gets_none(role):
    text = f"icd:alpha=1.0,beta=0.1,role={role}"
    assert specs.spec(mm.ICD(role=role)) == text and specs.resolve(text) == [mm.ICD(role=role)]


def test_quoted_values():
    drafter, guide = specs.resolve("""msd:path="llava+msd,depth=1", depth=3+icd:role='It''s, a=b'""")
    assert (drafter.path, drafter.depth, guide.role) == ("llava+msd,depth=1", 3, "It's, a=b")
    assert specs.parse('dola:layers="1,2"').layers == (1, 2)
    _, own = contenders(['icd:role="a+b"+system="Be brief, x=y+z",top_k=3'], [], {}, controls=False)
    assert (own.methods[0].role, own.options) == ("a+b", {"system": "Be brief, x=y+z", "top_k": 3})


def test_a_path_needs_no_quotes_if_there_is_no_other_reading(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mm.MMDecodeError, match=r'in quotes, as in path="llava\+msd"'):
        specs.resolve("msd:path=llava+msd")
    with pytest.raises(mm.MMDecodeError, match="Did you mean 'fastv'"):
        specs.resolve("icd:role=Lost+fastvv")
    for name in ("llava+msd", "llava+vcd"):
        (tmp_path / name).mkdir()
    drafter, guide = specs.resolve("msd:path=llava+msd,depth=2+vcd")
    assert (drafter.path, drafter.depth, guide) == ("llava+msd", 2, mm.VCD())
    assert contenders(["msd:path=llava+msd"], [], {}, controls=False)[1].methods[0].path == "llava+msd"
    assert [method.name for method in specs.resolve("msd:path=llava+vcd")] == ["MSD", "VCD"]
