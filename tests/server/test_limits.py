"""What the server refuses, and that the refusal is short and in OpenAI's shape."""

import base64
import json
import socket
import struct
import zlib
from typing import get_type_hints

import openai
import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st
from openai.types import ErrorObject

import mmdecode as mm
from mmdecode.api import registry
from mmdecode.cli import main
from mmdecode.core.notation import settings
from mmdecode.server import ServerConfig, create_app
from mmdecode.server.policy import open_methods
from mmdecode.server.protocol import ChatRequest
from tests.support import generators, literate, tiny
from tests.support.serving import CHAT, about, data_url, serving, with_url

JSON = {"content-type": "application/json"}


def refusal(reply, status):
    assert reply.status_code == status, reply.text
    assert len(reply.content) < 1500 and set(reply.json()) == {"error"}
    return ErrorObject.model_validate(reply.json()["error"], strict=True)


def post(server, **fields):
    return server.http.post(CHAT, json={"messages": about(), "max_tokens": 3, **fields})


def png_header(width, height):
    """A few bytes that claim to be a picture of that size."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"")).decode()


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


IMAGE = about()[0]["content"][0]
BAD = {
    "link": ({"messages": with_url("http://localhost/cat.png")}, "data URL"),
    "path": ({"messages": with_url(__file__)}, "data URL"),
    "library part": ({"messages": user({"type": "image", "path": __file__})}, "'text', 'image_url'"),
    "base64": ({"messages": with_url("data:image/png;base64," + "@" * 9000)}, "base64"),
    "no image": ({"messages": with_url("data:image/png;base64,AAAA")}, "damaged"),
    "truncated": ({"messages": with_url(data_url(tiny.picture(0))[:402])}, "truncated"),
    "postscript": ({"messages": with_url(data_url(tiny.picture(0), "EPS"))}, "not one of"),
    "pixels": ({"messages": with_url(png_header(8000, 7000))}, "pixels"),
    "pixels together": ({"messages": with_url(png_header(6000, 5000)) * 2}, "pixels"),
    "bomb": ({"messages": with_url(png_header(60_000, 60_000))}, "pixels"),
    "images": ({"messages": user(*[IMAGE] * 9)}, "limit is 8"),
    "audio": ({"messages": user({"type": "input_audio", "input_audio": {}})}, "input_audio"),
    "tool message": ({"messages": [{"role": "tool", "content": "1", "tool_call_id": "a"}]}, "role"),
    "no messages": ({"messages": []}, "at least 1"),
    "no user": ({"messages": [{"role": "system", "content": "Hi"}]}, "no user message"),
    "special token": ({"messages": about(0, "Hi</s>")}, "special token"),
    "split token": (
        {"messages": user({"type": "text", "text": "</"}, {"type": "text", "text": "s>"})},
        "special token",
    ),
    "token in a method": ({"methods": "icd:role=</s>"}, "special token"),
    "tools": ({"tools": [{"type": "function"}]}, "tools is not supported"),
    "reasoning": ({"reasoning_effort": "low"}, "not supported"),
    "unknown field": ({"x" * 9000: 1}, "not supported"),
    "n": ({"n": 9}, "8"),
    "temperature": ({"temperature": 2.5}, "2"),
    "length": ({"max_tokens": 10**9}, "4,096"),
    "min_tokens": ({"min_tokens": 4}, "min_tokens"),
    "top_logprobs": ({"top_logprobs": 2}, "needs logprobs"),
    "edited logprobs": ({"logprobs": True, "methods": "verify"}, "edits the answer"),
    "bias": ({"logit_bias": {"99999": 1}}, "0 to"),
    "schema": (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}, "type": "string"}}}},
        "schema cannot",
    ),
    "no schema": ({"response_format": {"type": "json_schema"}}, "needs the field"),
    "endless schema": ({"regex": "a", "ignore_eos": True}, "end token"),
    "not continued": ({"continue_final_message": True}, "continued"),
    "misspelt": ({"methods": "vdc"}, "Did you mean 'vcd'"),
    "setting": ({"methods": "vcd:alpha=x"}, "float"),
    "local file": ({"methods": "./mine.py:Mine"}, "Unknown method"),
    "drafter's path": ({"methods": "vcd+msd:path=/tmp"}, "preset"),
    "hub name": ({"methods": "DraftModel:model=a/b"}, "preset"),
    "default download": ({"methods": "agla"}, "preset"),
    "beams": ({"methods": "opera:beams=9"}, "at most 8"),
    "overflow": ({"methods": "pai:alpha=1e39"}, "at most"),
    "table": ({"methods": "ngram:capacity=999999999"}, "at most"),
    "many methods": ({"methods": "+".join(["vcd"] * 7)}, "6 methods"),
    "sweep": ({"methods": "vcd:alpha={1,2}"}, "sweep"),
    "combination": ({"methods": "fastv+divprune"}, "Use one of them"),
    "search": ({"methods": "opera+verify"}, "Leave one of them out"),
}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", BAD)
def test_a_bad_request_gets_400_before_any_of_an_answer(server, name, stream):
    fields, message = BAD[name]
    error = refusal(post(server, stream=stream, **fields), 400)
    assert message in error.message and error.type == "invalid_request_error"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 9000, b'{"messages": "\\ud800"}'], ids=len
)
def test_bodies_that_are_no_request(server, body):
    refusal(server.http.post(CHAT, content=body, headers=JSON), 400)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@pytest.mark.parametrize("name", sorted(ChatRequest.model_fields.keys() - {"max_tokens", "max_completion_tokens"}))
@given(value=VALUES)
def test_no_value_of_a_field_is_the_servers_fault(server, name, value):
    body = json.dumps({"messages": about(), "max_tokens": 1, name: value})
    reply = server.http.post(CHAT, content=body, headers=JSON)
    assert reply.status_code in (200, 400, 404), reply.text


def test_unknown_models_and_routes(server):
    with pytest.raises(openai.NotFoundError, match="no model"):
        server.client.chat.completions.create(model="HuggingFaceTB/SmolVLM-500M-Instruct", messages=about())
    refusal(server.http.get("/v1/models/other"), 404)
    refusal(server.http.get("/docs"), 404)
    refusal(server.http.get(CHAT), 405)
    assert "cannot draw" in refusal(server.http.post("/v1/images/generations", json={"prompt": "a"}), 400).message


def test_a_web_page_elsewhere_can_neither_post_nor_read(server):
    body = json.dumps({"messages": about()})
    refusal(server.http.post(CHAT, content=body, headers={"content-type": "text/plain"}), 415)
    for host in ("elsewhere.example", "localhost.example:80", "["):
        refusal(server.http.get("/v1/models", headers={"host": host}), 403)
    assert server.http.get("/v1/models", headers={"host": "[::1]:80"}).status_code == 200
    preflight = server.http.options(
        CHAT, headers={"origin": "http://a.example", "access-control-request-method": "POST"}
    )
    assert "access-control-allow-origin" not in preflight.headers


def test_under_another_asgi_server_a_keyless_app_still_serves_only_this_machine():
    with TestClient(create_app(literate.vlm()), base_url="http://localhost", client=("192.0.2.1", 9)) as client:
        refusal(client.get("/v1/models"), 403)


def test_a_key_guards_all_but_health_and_the_page():
    with serving(literate.vlm(), api_key="sesame") as server:
        for headers in (
            {},
            {"authorization": "Bearer sesam"},
            {"authorization": "sesame"},
            {"authorization": b"Bearer \xe9"},
        ):
            for path in ("/v1/models", "/metrics", "/nowhere"):
                assert refusal(server.http.get(path, headers=headers), 401).code == "invalid_api_key"
            refusal(server.http.post(CHAT, json={}, headers=headers), 401)
        assert server.http.get("/health").is_success and server.http.get("/").is_success
        assert server.client.models.list(extra_headers={"host": "a.example"}).data[0].id == "tiny"


def test_a_body_is_counted_while_it_is_read():
    with serving(literate.vlm(), max_body_mb=1, stall_seconds=2) as server:
        refusal(post(server, user="x" * 2**21), 413)
        refusal(server.http.post(CHAT, content=(b" " * 2**16 for _ in range(40)), headers=JSON), 413)
        refusal(post(server, metadata=[[]] * 200_000), 413)
        for length, status in ((2**40, b"413"), (100, b"408")):
            with socket.create_connection(server.address) as connection:
                head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
                connection.sendall(f"{head}content-length: {length}\r\n\r\n{{".encode())
                assert connection.recv(99).split()[1] == status
        assert post(server).is_success


def test_the_operator_can_close_methods_and_still_offer_presets(tmp_path):
    drafter = tiny.drafter("llava", tmp_path)
    with serving(tiny.vlm("llava"), allowed_methods=["vcd"], presets={"quick": mm.MSD(drafter)}) as server:
        assert post(server, methods="vcd+quick").is_success
        assert "not open" in refusal(post(server, methods="deco"), 400).message


def test_no_open_method_has_a_setting_that_could_name_a_file():
    """A new setting that takes text must be judged before clients can reach it."""
    assert registry.builtin().keys() - set(open_methods()) == {
        "agla",
        "clipguided",
        "cspd",
        "draftmodel",
        "msd",
        "probe",
        "scd",
        "varcode",
    }
    texts = {
        item.name
        for kind in map(registry.lookup, open_methods())
        for item in settings(kind)
        if "str" in str(get_type_hints(kind)[item.name])
    }
    assert texts == {"choices", "distortion", "finder", "instruction", "negative", "question", "role", "transform"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--host", ""], "needs a key"),
        (["--api-key", ""], "cannot be empty"),
        (["--preset", "vcd"], "name and methods"),
        (["--preset", "a=vdc"], "Did you mean"),
        (["--allow", "msd"], "only as a preset"),
    ],
)
def test_the_command_refuses_before_it_loads_a_model(flags, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["serve", "--model", "./missing", "--port", "0", *flags])
    assert stopped.value.code == 2 and message in capsys.readouterr().err


def test_a_default_that_would_be_ignored_is_refused():
    with pytest.raises(mm.MMDecodeError, match="ServerConfig itself"):
        ServerConfig(options={"max_side": 512})
    with pytest.raises(mm.MMDecodeError, match="only draws"):
        create_app(generators.llamagen(4), ServerConfig(options={"system": "Be brief."}))


def test_a_taken_port_and_a_preset_that_cannot_run_are_refused_at_the_start(server, capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--model", "./missing", "--port", str(server.address[1])])
    assert "Cannot listen" in capsys.readouterr().err
    with (
        pytest.raises(mm.MMDecodeError, match="Use one of them"),
        serving(literate.vlm(), presets={"a": "fastv+divprune"}),
    ):
        pass
