"""Many clients at once, of which some leave, dawdle or send rubbish. Each good answer is compared with `ask`'s.

The whole soak, on a server in a process of its own:

    python -m tests.server.soak
"""

import gc
import json
import random
import socket
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache

import psutil

from tests.support import literate
from tests.support.serving import CHAT, about, command, with_url

CLIENTS, REQUESTS, PARTS = 32, 5000, 10
KINDS = {"whole": 8, "streamed": 5, "slow": 2, "leaves": 2, "hangs up": 1, "bad": 2}
OPTIONS = [
    {},
    {"methods": "vcd"},
    {"methods": "ritual+fastv"},
    {"methods": "deco+mustdrop", "frequency_penalty": 0.5},
    {"methods": "pai+verify"},
    {"num_beams": 2},
    {"regex": r"[a-z]{3} \d\d", "methods": "vcd"},
    {"choices": ["a cat", "a dog"]},
    {"stop": ["a", "e"], "temperature": 0},
]
BAD = [
    b"{",
    b'{"messages": 3}',
    json.dumps({"messages": about(), "methods": "msd:path=x"}).encode(),
    json.dumps({"messages": with_url(about()[0]["content"][0]["image_url"]["url"][:402])}).encode(),
]
CHECKED = 6  # photos for which `ask` is the judge. Every other request brings a new one, so that the caches turn over


@cache
def expected(photo, option):
    return (
        literate.vlm()
        .ask(None, about(photo), **{"temperature": 1, **OPTIONS[option]}, seed=photo, max_new_tokens=12)
        .text
    )


def one(server, number):
    """What kind of request it was, or else what went wrong."""
    chance = random.Random(number)
    (kind,), option = chance.choices(list(KINDS), list(KINDS.values())), chance.randrange(len(OPTIONS))
    photo = chance.randrange(CHECKED) if number % 2 else CHECKED + number
    body = {"messages": about(photo), "seed": photo, "max_tokens": 12, **OPTIONS[option]}
    if kind == "bad":
        reply = server.http.post(CHAT, content=chance.choice(BAD), headers={"content-type": "application/json"})
        return kind if reply.status_code == 400 else f"a bad request got {reply.status_code}"
    if kind == "hangs up":
        hang_up(server, json.dumps({**body, "max_tokens": 2000}).encode(), chance)
        return kind
    text = answer(server, body, kind)
    return kind if kind == "leaves" or photo >= CHECKED or text == expected(photo, option) else f"{number} differs"


def hang_up(server, body, chance):
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    with socket.create_connection(server.address) as connection:
        connection.sendall(head.encode() + b"\r\n\r\n" + body[: chance.choice([len(body), len(body) // 2])])
        time.sleep(chance.random() / 2)


def answer(server, body, kind):
    arguments = {"model": "tiny", "messages": body.pop("messages"), "extra_body": body}
    if kind == "whole":
        return server.client.chat.completions.create(**arguments).choices[0].message.content
    pieces = []
    with closing(server.client.chat.completions.create(**arguments, stream=True)) as chunks:
        for chunk in chunks:
            pieces.append(chunk.choices[0].delta.content or "")
            if kind == "leaves" and len(pieces) == 2:
                return None
            time.sleep(0.1 * (kind == "slow"))
    assert chunk.choices[0].finish_reason
    return "".join(pieces)


def soak(server, numbers):
    with ThreadPoolExecutor(CLIENTS) as pool:
        return Counter(pool.map(lambda number: one(server, number), numbers))


def living(*names):
    gc.collect()
    return sum(type(thing).__name__ in names for thing in gc.get_objects())


def main():
    outcomes, megabytes, size = Counter(), [], REQUESTS // PARTS
    with tempfile.TemporaryDirectory() as folder, command(literate.save(folder), "--cache-mb", "16") as server:
        for start in range(0, REQUESTS, size):
            outcomes += soak(server, range(start, start + size))
            megabytes.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
            print(f"{start + size:,} requests: {megabytes[-1]:.0f} MB", flush=True)
        print(dict(outcomes), f"aborted: {server.metric('request_success_total', finished_reason='abort'):.0f}")
    assert outcomes.keys() == KINDS.keys(), "A request failed."
    assert megabytes[-1] < 1.02 * megabytes[PARTS // 2 - 1], "The memory grew over the second half."


if __name__ == "__main__":
    main()
