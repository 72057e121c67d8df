"""A real server on loopback, in a thread or as the command, and the parts of requests to it."""

import base64
import io
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from mmdecode.server import ServerConfig
from mmdecode.server.listening import Server, address, bind
from mmdecode.server.service import Service
from tests.support import tiny

CHAT = "/v1/chat/completions"


@dataclass
class Served:
    url: str
    service: Service | None = None
    process: subprocess.Popen | None = None
    key: str | None = None
    uvicorn: Server | None = None
    listener: socket.socket | None = None

    def __post_init__(self):
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        http = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "-", max_retries=0, http_client=http)

    @property
    def address(self):
        return "127.0.0.1", int(self.url.rpartition(":")[2])

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"mmdecode:{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def close(self):
        self.http.close()
        self.client.close()


@contextmanager
def serving(model, **settings):
    config = ServerConfig(**{"name": "tiny", **settings})
    with bind("127.0.0.1", 0, config) as listener:
        server = Server(Service(model, config))
        listener.listen()
        served = Served(address(listener), server.service, key=config.api_key, uvicorn=server, listener=listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield served
        finally:
            served.close()
            server.should_exit = True
            thread.join(30)


@contextmanager
def command(folder, *flags):
    words = [sys.executable, "-m", "mmdecode", "serve", "--model", folder, "--name", "tiny", "--port", "0", *flags]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            served = Served(url, process=process)
            yield served
            served.close()
        finally:
            process.kill()


def data_url(image, kind="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def with_url(url, text="What is this?"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def about(number=0, text="What is this?"):
    return with_url(data_url(tiny.picture(number)), text)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
