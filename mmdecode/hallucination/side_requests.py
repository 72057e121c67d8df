"""Questions that a method puts to the model while it works on a request."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.method import WithSideRequests
from mmdecode.core.params import SamplingParams
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.core.results import Choice
from mmdecode.core.state import RequestState
from mmdecode.hallucination.wording import Wording


def side_request(
    row: RequestState,
    text: str,
    max_new_tokens: int = 1,
    annotate: Callable[[Choice], Any] | None = None,
) -> Request:
    """A fresh question about a request's images, for a hook to yield. It starts from their cached keys and values.

    It sees neither the request's question nor its answer, and is decoded greedily with no method. What `annotate`
    makes of each token is in the output's `notes`.
    """
    if row.prompt.images:
        prompt = Wording(row).asking(text)
    else:
        message = {"role": "user", "content": [{"type": "text", "text": text}]}
        prompt = VisionAdapter.of(row.engine.adapter).chat([message], [])
    return plain_request(row, prompt, max_new_tokens, annotate=annotate)


def prompt_key(prompt: Prompt) -> Hashable:
    return prompt.ids, *((visual.key, visual.frame) for visual in prompt.images)


def recall_texts(row: RequestState, key: Hashable, requests: Sequence[Request]) -> WithSideRequests[list[str]]:
    """The answers to side requests, made once for all the requests that give the same `key`."""
    memory = row.engine.memory
    texts: list[str] | None = None if memory is None else memory.get(key)
    if texts is None:
        outputs = yield [replace(request, share_key=(key, number)) for number, request in enumerate(requests)]
        texts = [output.text for output in outputs]
        if memory is not None:
            memory.put(key, texts)
    return texts


def shared_answer(row: RequestState, prompt: Prompt, length: int) -> WithSideRequests[str]:
    """The model's plain greedy answer to another prompt, made once for all the requests that ask the same."""
    key = ("answer", prompt_key(prompt), length, row.request.end_tokens)
    (text,) = yield from recall_texts(row, key, [plain_request(row, prompt, length)])
    return text


def plain_request(
    row: RequestState, prompt: Prompt, length: int, annotate: Callable[[Choice], Any] | None = None
) -> Request:
    """For a greedy answer with no method."""
    return Request(prompt, SamplingParams(length, end_tokens=row.request.end_tokens), annotate=annotate)
