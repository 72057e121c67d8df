"""The example for Ray Serve, with two replicas on a private local cluster."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from importlib.util import find_spec

from tests.conftest import REPOSITORY, unavailable
from tests.support import batch, literate
from tests.support.serving import CHAT, Served, about


def host(folder, port):
    """In a process of its own, since Ray changes the one that starts it. It serves until its input ends."""
    from mmdecode.jobs.ray_data import start_private

    with ExitStack() as stack:
        start_private(stack, num_cpus=2, log_to_driver=False)
        import ray
        from ray import serve

        from examples import serve_on_ray

        stack.callback(ray.shutdown)
        serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
        serve.run(serve_on_ray.build({"model": folder, "replicas": "2", "cpus": "1"}))
        (deployment,) = serve.status().applications["default"].deployments.values()
        print("replicas:", deployment.replica_states["RUNNING"], flush=True)
        sys.stdin.read()


def test_replicas_give_the_answers_of_ask(tmp_path):
    if not find_spec("ray"):
        unavailable("ray is not installed")
    folder = literate.save(tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [sys.executable, "-m", "tests.server.test_ray_serve", folder, str(port)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(words, cwd=REPOSITORY, env=batch.environment(MMDECODE_API_KEY="sesame"), **pipes) as process,
        closing(Served(f"http://127.0.0.1:{port}", key="sesame")) as server,
    ):
        assert "replicas: 2\n" in process.stdout

        def answer(number):
            fields = {"model": folder, "messages": about(number), "seed": number, "max_tokens": 12}
            reply = server.client.chat.completions.create(
                **fields, stream=bool(number % 2), extra_body={"methods": "vcd"}
            )
            if number % 2:
                return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
            return reply.choices[0].message.content

        with ThreadPoolExecutor(8) as pool:
            texts = list(pool.map(answer, range(16)))
        assert server.http.post(CHAT, json={"messages": about()}).status_code == 401
    options = {"methods": "vcd", "temperature": 1, "max_new_tokens": 12}
    assert texts == [literate.vlm().ask(None, about(number), seed=number, **options).text for number in range(16)]


if __name__ == "__main__":
    host(*sys.argv[1:])
