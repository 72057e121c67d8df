import mmdecode as mm
from tests.conftest import REPOSITORY
from tests.support import literate, tiny
from tests.test_docs import blocks


def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.setattr(mm, "load", lambda _: literate.vlm(), raising=False)
    monkeypatch.chdir(tmp_path)
    tiny.picture(0).save("cat.jpg")
    names = {"__name__": __name__}
    for block in blocks(REPOSITORY / "docs/structured.md", "python"):
        exec(block, names)
    assert names["answer"].logprobs
