from fastapi.testclient import TestClient

import mmdecode as mm
from mmdecode.defaults import DEFAULT_MODEL
from tests.conftest import REPOSITORY
from tests.support import literate, tiny
from tests.support.serving import CHAT, about, serving
from tests.test_docs import blocks


def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.setattr(mm, "load", lambda _: literate.vlm(), raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    tiny.picture(0).save("cat.jpg")
    names = {}
    with serving(literate.vlm(), name=DEFAULT_MODEL, presets={"verified": "verify"}) as server:
        for block in blocks(REPOSITORY / "docs/serving.md", "python"):
            exec(block.replace("http://127.0.0.1:8000", server.url), names)
    with TestClient(names["app"], base_url="http://localhost") as client:
        reply = client.post(CHAT, json={"model": "guarded", "messages": about(), "max_tokens": 5, "seed": 0}).json()
    expected = literate.vlm().ask(None, about(), methods="vcd:alpha=0.5", max_new_tokens=5, seed=0)
    assert reply["choices"][0]["message"]["content"] == expected.text
