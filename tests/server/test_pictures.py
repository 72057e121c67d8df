"""`/v1/images/generations`."""

import base64
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from openai.types import ImagesResponse
from PIL import Image

import mmdecode as mm
from mmdecode.adapters.generators.checkpoints import save
from tests.support import generators
from tests.support.serving import about, serving


def generate(server, prompt, extra=None, **fields):
    raw = server.client.images.with_raw_response.generate(
        prompt=prompt, extra_body={"seed": 3, **(extra or {})}, **fields
    )
    reply = ImagesResponse.model_validate(raw.http_response.json(), strict=True)
    return [Image.open(io.BytesIO(base64.b64decode(own.b64_json))) for own in reply.data]


def pixels(images):
    return [image.tobytes() for image in images]


@pytest.mark.parametrize("family", ["llamagen", "mar", "var", "nar"])
def test_pictures_are_those_of_draw(family):
    painter = generators.llamagen(4) if family == "llamagen" else getattr(generators, family)()
    with serving(painter) as server, ThreadPoolExecutor() as pool:
        served = list(pool.map(lambda label: generate(server, str(label), {"guidance": 2}, n=2), range(3)))
        assert generate(server, "1", output_format="jpeg", response_format="b64_json")[0].format == "JPEG"
        with pytest.raises(openai.BadRequestError, match="only draws"):
            server.client.chat.completions.create(model="tiny", messages=about())
    for label, images in enumerate(served):
        drawn = painter.draw_many(label, count=2, seed=3, guidance=2)
        assert pixels(images) == pixels(picture.image for picture in drawn)
        assert json.loads(images[1].text["mmdecode"])["seed"] == drawn[1].seed


def test_only_the_operator_names_a_refiner(tmp_path):
    large, method = generators.var(), f"varcode:refiner={tmp_path}"
    save(generators.var(1).model, tmp_path, pixels=True)
    with serving(large, presets={"quick": method}) as server:
        assert pixels(generate(server, "2", model="quick")) == [large.draw(2, seed=3, methods=method).image.tobytes()]
        for asked in (method, "varcode"):
            with pytest.raises(openai.APIStatusError, match="varcode") as refusal:
                generate(server, "2", {"methods": asked})
            assert refusal.value.status_code in (400, 403)


def test_a_request_waits_for_the_last_pass_of_an_abandoned_one(tmp_path):
    large, begun, go_on = generators.var(), threading.Event(), threading.Event()
    save(generators.var(1).model, tmp_path, pixels=True)

    def hold(*arguments):
        begun.set()
        go_on.wait(10)

    large.model.word_embed.register_forward_hook(hold)
    with serving(large, methods=f"varcode:refiner={tmp_path}") as server:
        with pytest.raises(httpx.TimeoutException):
            server.http.post("/v1/images/generations", json={"prompt": "1"}, timeout=0.5)
        assert begun.wait(10)
        threading.Timer(0.7, go_on.set).start()
        assert len(generate(server, "1")) == 1


def test_a_model_that_answers_and_draws_does_both():
    janus = mm.wrap(*generators.janus())
    with serving(janus, methods="vcd", presets={"strong": "cfg:scale=9"}) as server:
        assert pixels(generate(server, "a cat", size="auto")) == [janus.draw("a cat", seed=3).image.tobytes()]
        assert pixels(generate(server, "a cat", model="strong")) == [
            janus.draw("a cat", seed=3, guidance=9).image.tobytes()
        ]
        reply = server.client.chat.completions.create(
            model="tiny", messages=about(), seed=0, max_tokens=6, temperature=0
        )
        assert (
            reply.choices[0].message.content == janus.ask(None, about(), methods="vcd", seed=0, max_new_tokens=6).text
        )

        for fields, message in [
            ({"response_format": "url"}, "response_format"),
            ({"size": "5x7"}, "pixels only"),
            ({"size": "9999x9999"}, "too large"),
            ({"n": 9}, "8"),
            ({"extra": {"stream": True}}, "stream"),
            ({"extra": {"methods": "cspd"}}, "preset"),
            ({"extra": {"negative_prompt": "</s>"}}, "special token"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                generate(server, "a cat", **fields)
