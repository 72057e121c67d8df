"""The first token's raw logits for a run's tasks, as a `Probe` will see them."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from mmdecode.api.call import Call
from mmdecode.api.vlm import VLM
from mmdecode.core.method import Method
from mmdecode.core.request import Request
from mmdecode.errors import MMDecodeError, require
from mmdecode.hallucination.probe_file import features, shaping_keys, words
from mmdecode.jobs.prompts import Prompts
from mmdecode.jobs.settings import Settings
from mmdecode.jobs.tasks import Task
from mmdecode.jobs.worker import image_seed, own_memory, record_seed
from mmdecode.records import Record
from mmdecode.utils.templates import fill

_QUESTION = "QuestionMarker"  # plain letters, which any tokenizer gives back


def checked_keys(methods: Sequence[Method]) -> list[str]:
    """What a probe stores of the methods that it is fitted with."""
    keys = []
    for method in methods:
        own = shaping_keys([method])
        require(own, f"{method.name} leaves the first token's own logits alone, so a probe is fitted without it.")
        require(own[0], f"{method.name} cannot be identified, so a probe cannot be tied to it. Define its key().")
        keys.append(str(own[0]))
    return keys


class FirstLogits:
    def __init__(self, vlm: VLM, methods: Sequence[Method], settings: Settings) -> None:
        self.settings = settings
        memory, options = own_memory(settings), {**settings.options, "max_new_tokens": 1}
        self.call = Call(vlm.adapter, methods=methods, batch_size=settings.batch_size, memory=memory, **options)
        self._prompts = Prompts(self.call, memory)

    def read(self, tasks: Iterable[Task], records: Sequence[Record]) -> tuple[NDArray[np.float32], list[set[bytes]]]:
        """[records, vocabulary], and the hashes of each record's photos."""
        photos: list[set[bytes]] = [set() for _ in records]

        def request(task: Task) -> Request:
            try:
                photos[task.number] = {self._prompts.content((photo,)) for photo in task.photos}
                return self._request(task)
            except ValueError as error:
                raise MMDecodeError(f"{records[task.number].where}: {error}") from None

        rows = {output.tag: output.notes[0] for output in self.call.run(map(request, tasks))}
        return torch.stack([rows[number] for number in range(len(records))]).numpy(), photos

    def frame(self) -> tuple[str, str]:
        """The text that every prompt has before and after its question."""
        prompt = self.call.prompt(Image.new("RGB", (64, 64)), fill(self.settings.prompt_template, _QUESTION))
        parts = words(self.call.adapter, prompt).split(_QUESTION)
        require(len(parts) > 1, "This model's template or tokenizer rewrites a question, so no probe can check it.")
        return parts[0], parts[-1]

    def _request(self, task: Task) -> Request:
        return self.call.request(
            self._prompts.make(task.photos, task.question),
            record_seed(self.settings, task),
            tag=task.number,
            image_seed=image_seed(self.settings, self._prompts.content(task.photos)),
            annotate=lambda choice: features(choice.logits),
        )
