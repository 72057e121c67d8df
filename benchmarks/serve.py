"""`mmdecode serve` against other servers and against `ask`: one tile, distinct photos, 64 greedy tokens.

    python -m benchmarks.serve clients PHOTOS [--clients 8] [--rounds 3] [--llama-server BINARY --gguf FOLDER]
    python -m benchmarks.serve single PHOTOS [--count 12] [--fast]

All servers stay loaded, and only one has work at a time. Build llama-server on the machine that is timed, with
`cmake -DGGML_NATIVE=ON`, since a prebuilt one may leave out most of the processor's instructions. It needs `gguf`.
As shipped, it encodes an image of one tile twice, which `prompt tokens` shows. For equal work, have
`mtmd_image_preprocessor_idefics3::preprocess` return after the overview when the grid has one cell.
"""

import argparse
import base64
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import httpx
import openai
import torch

import mmdecode as mm
from benchmarks.captions import SIDE
from benchmarks.timing import interleave, machine, ratio
from mmdecode.defaults import DEFAULT_MODEL, DETAILED_PROMPT

TOKENS = 64
PEER = "transformers serve"
# SmolVLM's own template, for llama-server, which hands it a marker in each image's place.
LLAMA_TEMPLATE = "<|im_start|>User:{{ messages[-1]['content'] }}<end_of_utterance>\nAssistant:"


class Reply(NamedTuple):
    first_token_seconds: float
    prompt_tokens: int
    new_tokens: int
    text: str


def one_tile_copy(vlm: mm.VLM, folder: Path) -> str:
    """The peers have no `max_side`, so the size goes into the processor."""
    vlm.processor.image_processor.size = {"longest_edge": SIDE}
    vlm.processor.save_pretrained(folder)
    vlm.model.save_pretrained(folder)
    return str(folder)


@contextmanager
def started(command: Sequence[object]) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words, url = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)], f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            while not is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{words[0]} has ended:\n{log.read()}")
                time.sleep(0.5)
            http = openai.DefaultHttpxClient(trust_env=False)
            yield openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=http)
        finally:
            process.kill()


def is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


def request(client: openai.OpenAI, model: str, photo: Path) -> Reply:
    began, first, text = time.perf_counter(), 0.0, ""
    url = f"data:image/jpeg;base64,{base64.b64encode(photo.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": DETAILED_PROMPT}]
    fields = {"max_tokens": TOKENS, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    for chunk in client.chat.completions.create(model=model, messages=[{"role": "user", "content": content}], **fields):
        if chunk.choices and chunk.choices[0].delta.content:
            first = first or time.perf_counter() - began
            text += chunk.choices[0].delta.content
        usage = chunk.usage
    return Reply(first, usage.prompt_tokens, usage.completion_tokens, text.strip())


def burst(client: openai.OpenAI, model: str, clients: int, photos: Sequence[Path]) -> list[Reply]:
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(partial(request, client, model), photos))


def ours(folder: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", "mmdecode", "serve", "--model", folder, "--device", "cpu", *flags]


def llama_server(vlm: mm.VLM, given: argparse.Namespace) -> list[object]:
    from benchmarks.gguf_files import decoder_file, projector_file

    decoder = decoder_file(vlm.model, given.gguf, "q8_0", vlm.processor.tokenizer)
    projector = projector_file(vlm.model, given.gguf, "f16", vlm.processor.image_processor)
    files = ["-m", decoder, "--mmproj", projector, "--chat-template", LLAMA_TEMPLATE, "--offline"]
    return [given.llama_server, *files, "-np", given.clients, "-c", 1024 * given.clients, "-t", torch.get_num_threads()]


def clients(vlm: mm.VLM, folder: str, photos: list[Path], given: argparse.Namespace) -> None:
    transformers = Path(sys.executable).with_name("transformers")
    commands = {
        PEER: [transformers, "serve", folder, "--device", "cpu", "--dtype", "float32"],
        **({"llama-server": llama_server(vlm, given)} if given.llama_server else {}),
        "exact": ours(folder),
        "--fast": ours(folder, "--fast"),
    }
    size = 2 * given.clients
    warm_up, photos = photos[:2], photos[2 : 2 + size * given.rounds]
    with ExitStack() as stack:
        servers = {name: stack.enter_context(started(command)) for name, command in commands.items()}
        contenders = {name: partial(burst, client, folder, given.clients) for name, client in servers.items()}
        runs = interleave(contenders, [photos[at : at + size] for at in range(0, len(photos), size)], [warm_up])

    seconds = {name: [own for own, _ in rounds] for name, rounds in runs.items()}
    replies = {name: [reply for _, own in rounds for reply in own] for name, rounds in runs.items()}
    for name, own in replies.items():
        same = sum(reply.text == peer.text for reply, peer in zip(own, replies[PEER], strict=True))
        figures = {
            "requests/s": f"{len(own) / sum(seconds[name]):.3f}",
            **{f"against {peer}": str(ratio(seconds[peer], seconds[name])) for peer in list(commands)[:-2]},
            "median first token": f"{median(reply.first_token_seconds for reply in own):.1f} s",
            "prompt tokens": f"{fmean(reply.prompt_tokens for reply in own):.0f}",
            "new tokens": f"{fmean(reply.new_tokens for reply in own):.1f}",
            "the peer's text": f"{same} of {len(own)}",
        }
        print(name, json.dumps(figures))


def single(vlm: mm.VLM, folder: str, photos: list[Path], given: argparse.Namespace) -> None:
    """Neither side drafts, since the server's table would learn from photo to photo and `ask`'s would not."""
    vlm = mm.wrap(vlm.model, vlm.processor, fast=given.fast)
    with started(ours(folder, "--no-draft", *["--fast"] * given.fast)) as client:
        contenders = {
            "ask": lambda photo: vlm.ask(photo, DETAILED_PROMPT, max_new_tokens=TOKENS).text,
            "server": lambda photo: request(client, folder, photo).text,
        }
        runs = interleave(contenders, photos[3 : 3 + given.count], photos[:3])
    (asked, asked_texts), (served, served_texts) = (zip(*own, strict=True) for own in runs.values())
    same = sum(first == second for first, second in zip(asked_texts, served_texts, strict=True))
    print(f"ask {fmean(asked):.2f} s, server {fmean(served):.2f} s: {ratio(asked, served)}; {same} texts are equal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["clients", "single"])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3, help="of two requests from each client")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--gguf", type=Path, default=Path("gguf"), help="where llama.cpp's files are kept")
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--fast", action="store_true")
    given = parser.parse_args()

    print(machine())
    vlm = mm.load(given.model, device="cpu")
    with tempfile.TemporaryDirectory() as scratch:
        measure = clients if given.what == "clients" else single
        measure(vlm, one_tile_copy(vlm, Path(scratch)), sorted(given.photos.glob("*.jpg")), given)


if __name__ == "__main__":
    main()
