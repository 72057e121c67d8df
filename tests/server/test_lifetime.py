"""Clients that leave or stall, a full queue, failures, and stopping."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import mmdecode as mm
from tests.server import soak
from tests.support import literate
from tests.support.serving import CHAT, about, command, serving, wait_until

LONG = {"max_tokens": 4000, "ignore_eos": True}


def send(server, **fields):
    """A request whose reply is never read, on a connection with little room for it."""
    body = json.dumps({"messages": about(), **fields}).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(server.address)
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    connection.sendall(head.encode() + b"\r\n\r\n" + body)
    return connection


def post(server, **fields):
    return server.http.post(CHAT, json={"messages": about(), "max_tokens": 3, **fields})


def stream(server, **extra):
    return server.client.chat.completions.create(model="tiny", messages=about(), stream=True, extra_body=extra)


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
def test_a_disconnect_frees_a_running_request_and_a_waiting_one(streams):
    with serving(literate.vlm(), batch_size=1) as server:
        with send(server, stream=streams, **LONG), send(server, stream=streams, **LONG):
            wait_until(lambda: server.metric("num_requests_waiting") == server.metric("num_requests_running") == 1)
        wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == 2)
        wait_until(lambda: server.metric("num_requests_open") == server.metric("num_requests_running") == 0)
        engine = server.service.chats.thread.engine
        engine.clear_caches()
        assert len(engine) == engine.runner.sequences == 0
        assert server.metric("generation_tokens_total") < 4000 and post(server).is_success


def test_a_full_queue_is_refused_while_the_engine_is_busy(brake):
    with serving(literate.vlm(), methods=brake, batch_size=1, max_queue=1) as server, ThreadPoolExecutor() as pool:
        taken = [pool.submit(post, server, ignore_eos=True) for _ in range(2)]
        wait_until(lambda: server.metric("num_requests_open") == 2)
        full = post(server)
        assert (full.status_code, full.json()["error"]["code"], full.headers["retry-after"]) == (503, "queue_full", "1")
        assert server.http.get("/health").is_success
        brake.released.set()
        assert all(reply.result().is_success for reply in taken) and post(server).is_success


def test_a_client_that_never_reads_holds_up_nobody_and_is_dropped():
    with serving(literate.vlm(), batch_size=1, stall_seconds=3) as server:
        server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        fields = {"stream": True, "logprobs": True, "top_logprobs": 20, "ignore_eos": True, "max_tokens": 150}
        with send(server, **fields), send(server, **fields):
            wait_until(lambda: server.metric("request_success_total") == 2)
            assert post(server).is_success
            wait_until(lambda: server.metric("num_requests_open") == 0)


class Faulty(mm.Guide):
    def guide(self, scores, evidence):
        if max(evidence.positions) > 2:
            raise RuntimeError("a secret path")
        return scores


def test_a_late_failure_is_an_error_that_hides_its_cause_and_spares_the_others():
    with serving(literate.vlm(), presets={"faulty": Faulty()}) as server:
        with pytest.raises(openai.APIError, match="Its log has the cause"):
            list(stream(server, methods="faulty", **LONG))
        failed = post(server, methods="faulty", **LONG)
        assert (failed.status_code, failed.headers["x-should-retry"]) == (500, "false") and "secret" not in failed.text
        assert post(server).is_success


def test_a_broken_engine_is_made_anew_and_a_dead_one_is_reported(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("broken")

    with serving(literate.vlm()) as server:
        thread = server.service.chats.thread
        monkeypatch.setattr(thread.engine, "_collect", fail)
        assert [post(server).status_code for _ in range(2)] == [500, 200]
        monkeypatch.setattr(thread.engine, "_collect", fail)
        monkeypatch.setattr(thread, "_make_engine", fail)
        assert post(server).status_code == 500
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert post(server).json()["error"]["code"] == "engine_dead"


def test_a_silent_stream_is_kept_alive(brake, monkeypatch):
    monkeypatch.setattr("mmdecode.server.completions._PING_SECONDS", 0.01)
    body = {"messages": about(), "stream": True, "max_tokens": 3, "ignore_eos": True}
    with serving(literate.vlm(), methods=brake) as server, server.http.stream("POST", CHAT, json=body) as reply:
        lines = reply.iter_lines()
        assert ": ping" in lines
        brake.released.set()
        assert "data: [DONE]" in lines


def test_requests_that_outlast_the_draining_get_an_error(brake):
    with serving(literate.vlm(), methods=brake, drain_seconds=0) as server, ThreadPoolExecutor() as pool:
        chunks = stream(server, **LONG)
        whole = pool.submit(post, server, **LONG)
        wait_until(lambda: server.metric("num_requests_open") == 2)
        server.uvicorn.handle_exit(signal.SIGTERM, None)
        with pytest.raises(openai.APIError, match="stopping"):
            list(chunks)
        assert whole.result().status_code == 503
        brake.released.set()


def test_sigterm_drains_the_command(tmp_path):
    with command(literate.save(tmp_path), "--preset", "guarded=vcd", "--drain-seconds", "120") as server:
        chunks = stream(server, methods="guarded", max_tokens=1500, ignore_eos=True)
        next(chunks)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert post(server).json()["error"]["code"] == "stopping"
        assert list(chunks)[-1].choices[0].stats["new_tokens"] == 1500
        assert server.process.wait(60) == 0 and not server.process.stderr.read()


def test_a_short_soak_fails_no_good_request_and_leaves_nothing_behind():
    with serving(literate.vlm(), cache_mb=8) as server:
        outcomes = soak.soak(server, range(400))
        assert outcomes.keys() == set(soak.KINDS), outcomes
        wait_until(lambda: server.metric("num_requests_open") == server.metric("num_requests_running") == 0)
        wait_until(lambda: soak.living("RequestState", "Job", "Completion") <= 3)  # a thread's last local variables
