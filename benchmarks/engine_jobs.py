"""One side of `benchmarks/engine.py`. It reads a job per line, and must also run on the release."""

import gc
import json
import resource
import sys
import time
from functools import cache as remembered
from typing import Any

import torch

import mmdecode as mm

_CAPTION, _FOLLOW_UP = "Please describe this image in detail.", "What colours stand out?"
_TURN = 16  # tokens


@remembered
def vlm() -> Any:
    return mm.load(*sys.argv[1:], device="cpu")


class Turns:
    """A streamer that times decoding, and waits for the other side every few tokens, so both meet the same noise."""

    def __init__(self) -> None:
        self.tokens = -1  # the prompt comes first
        self.seconds = 0.0
        self._since = 0.0

    def put(self, _: object) -> None:
        self.tokens += 1
        if self.tokens > 1:
            self.seconds += time.perf_counter() - self._since
        if self.tokens % _TURN == 1:
            print(json.dumps(None), flush=True)
            sys.stdin.readline()
        self._since = time.perf_counter()

    def end(self) -> None:
        pass


def decode(methods: str | None, photos: list[str], length: int) -> dict[str, Any]:
    """The seconds from the batch's first tokens to its last. Every caption has the same length."""
    processor, watch = vlm().processor, Turns()
    chats = [
        [{"role": "user", "content": [{"type": "image", "path": photo}, {"type": "text", "text": _CAPTION}]}]
        for photo in photos
    ]
    inputs = processor.apply_chat_template(
        chats,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"size": {"longest_edge": 512}},
    )
    options = {"max_new_tokens": length, "eos_token_id": None, "seed": 0, "streamer": watch}
    ids = mm.generate(vlm().model, **inputs, methods=methods, **options)
    return {"seconds": watch.seconds, "tokens": ids[:, -length:].tolist()}


def _first_piece(start: Any) -> dict[str, Any]:
    """By the caller's clock, from the call to the first text."""
    began = time.perf_counter()
    stream = start()
    next(stream)
    seconds = time.perf_counter() - began
    list(stream)
    return {"seconds": seconds, "tokens": stream.answer.tokens}


def second_turn(photo: str, options: dict[str, Any]) -> dict[str, Any]:
    chat = vlm().chat(max_new_tokens=48, seed=0, **options)
    first = chat.ask(photo, _CAPTION).text
    return {"first": first, **_first_piece(lambda: chat.stream(None, _FOLLOW_UP))}


def afresh(photo: str, first: str, options: dict[str, Any]) -> dict[str, Any]:
    turns = (("user", _CAPTION), ("assistant", first), ("user", _FOLLOW_UP))
    history = [{"role": role, "content": text} for role, text in turns]
    return _first_piece(lambda: vlm().stream(photo, history, max_new_tokens=48, seed=0, **options))


def cache(limit: int, used: int) -> dict[str, Any]:
    """Cache slots at their peak, found from the tensors that are alive, so that neither side is taken at its word."""
    config, peak = vlm().model.config.text_config, 0
    slot = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim

    class Measure(mm.Guide):
        def guide(self, scores: Any, evidence: Any) -> Any:
            nonlocal peak
            if max(evidence.positions) not in (0, 1, used // 2, used - 1):  # a search of all objects is slow
                return scores
            tensors = (item for item in gc.get_objects() if type(item) is torch.Tensor and item.ndim == 6)
            stores = {item.untyped_storage().data_ptr(): item.untyped_storage().nbytes() for item in tensors}
            peak = max(peak, sum(stores.values()) // 4 // slot)
            return scores

    class End(mm.Guide):
        def guide(self, scores: Any, evidence: Any) -> Any:
            ended = scores.clone()
            for row, position in enumerate(evidence.positions):
                ended[row, vlm().model.generation_config.eos_token_id] = 1e4 if position == used - 1 else -1e4
            return ended

    texts = [f"Question {number}: what is the capital of France, and why is it there?" for number in range(15)]
    texts.insert(0, "Sum this up." + " word" * 1985)
    options = {"max_new_tokens": limit, "batch_size": 16}
    answers = vlm().ask_many([None] * 16, texts, methods=[Measure(), End()], **options)
    return {"slots": peak, "needed": sum(own.stats.prompt_tokens + own.stats.new_tokens for own in answers)}


def peak(route: str, layers: int, width: int) -> int:
    """MiB resident, on a random-weight LLaVA, since no small real model has so long a context."""
    from tests.support import tiny

    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": width * 3 // 2}
    model, processor = tiny.build("llava", max_position_embeddings=40_000, **sizes)
    questions = [([tiny.picture(0)], "word " * 3200), ([tiny.picture(0)], "Hm?")]
    if route == "stock":
        for question in questions:
            model.generate(**tiny.inputs(processor, [question]), max_new_tokens=4)
    else:
        mm.wrap(model, processor).ask_many(questions, max_new_tokens=4)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (decode, second_turn, afresh, cache, peak)}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(jobs[name](*arguments)), flush=True)
