"""mmdecode as a model of lmms-eval, for its generative image tasks."""

import io
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any, NoReturn

from accelerate import Accelerator
from lmms_eval.api.model import lmms
from tqdm import tqdm

from mmdecode.api import specs
from mmdecode.api.inputs import CUT_OFFS
from mmdecode.api.splitting import unquote
from mmdecode.defaults import DEFAULT_MODEL
from mmdecode.errors import MMDecodeError, UnsupportedError, require
from mmdecode.jobs.images import Photos
from mmdecode.jobs.settings import Settings
from mmdecode.jobs.tasks import Task, fingerprint
from mmdecode.jobs.worker import Worker, own_memory, with_table
from mmdecode.records.photos import is_video_name
from mmdecode.utils.images import open_image

_OTHERS = ("until", "image_aspect_ratio", "use_cache")  # generation options that mean nothing to transformers here
_RECORDS = ("images", "prompt", "prompt_template", "id_field", "image_field", "prompt_field", "limit", "workers")


class MMDecode(lmms):
    """`--model mmdecode --model_args pretrained=NAME,methods=vcd+ngram,max_side=512`, and the settings of `mm.run`."""

    is_simple = True

    def __init__(
        self,
        pretrained: str = DEFAULT_MODEL,
        methods: str | None = None,
        batch_size: int | str = Settings.batch_size,
        **given: Any,
    ) -> None:
        super().__init__()
        if unused := given.keys() & {*_RECORDS, "backend", "max_batch_size"}:
            raise MMDecodeError(f"{min(unused)} has no effect under lmms-eval. Leave it out.")
        require(str(batch_size).isdigit(), f"batch_size must be a number, not {batch_size!r}.")
        self.settings = Settings.of(model=pretrained, batch_size=int(batch_size), **given)
        self._chosen = {name: value for name, value in self.settings.options.items() if name in given}
        self.methods = with_table(specs.resolve(methods and unquote(methods)), self.settings)
        device = None
        if int(os.environ.get("WORLD_SIZE") or 1) > 1:
            self.accelerator = Accelerator()
            device = self.accelerator.device
        self.vlm = self.settings.load(device)
        self.device = self.vlm.model.device
        self.memory = own_memory(self.settings)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        # Per set of options, the requests about each image. Images are decoded again later instead of being held.
        groups: dict[str, dict[bytes, list[int]]] = {}
        for number, request in enumerate(requests):
            content = b"".join(sha256(os.fsencode(photo)).digest() for photo in self._photos(request))
            groups.setdefault(json.dumps(request.args[1], sort_keys=True), {}).setdefault(content, []).append(number)
        answers = [""] * len(requests)

        def report(number: int, result: dict[str, Any]) -> None:
            context, options, _, doc_id, task, _ = requests[number].args
            require("error" not in result, f"{task}, document {doc_id}: {result.get('error')}")
            answers[number] = _cut(result["answer"], options.get("until", ()))
            self.cache_hook.add_partial("generate_until", (context, options), answers[number])
            bar.update()

        with tqdm(total=len(requests), unit="request", disable=self.rank > 0 or not self.settings.progress) as bar:
            for options, photos in groups.items():
                settings = replace(self.settings, options=self._options(json.loads(options)))
                worker = Worker(self.vlm, self.methods, settings, self.memory)
                worker.answer(self._tasks(requests, list(photos.values())), report)
                worker.save_table()
                if worker.table_error:  # raising it would lose the answers
                    logging.getLogger(__name__).warning("%s", worker.table_error)
        return answers

    def _options(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """The task's options under those of `--model_args`. Greedy tasks list sampling options too."""
        options = {name: value for name, value in asked.items() if name not in _OTHERS and value is not None}
        if "max_gen_toks" in options:
            options["max_new_tokens"] = options.pop("max_gen_toks")
        if options.pop("do_sample", None) is False:
            options["temperature"] = 0.0
        options = {**self.settings.options, **options, **self._chosen}
        unused = () if options.get("temperature") else CUT_OFFS.keys() - self._chosen.keys()
        return {name: value for name, value in options.items() if name not in unused}

    def _tasks(self, requests: Sequence[Any], groups: list[list[int]]) -> Iterator[Task]:
        for group, numbers in enumerate(groups):
            photos, repeats = self._photos(requests[numbers[0]]), Counter[str]()
            for number in numbers:
                context, _, _, doc_id, task, split = requests[number].args
                repeats[name := fingerprint(task, split, doc_id)] += 1
                prompt = re.sub(r"<image>\s*", "", context)
                yield Task(number, group, photos, prompt, fingerprint(name, repeats[name]), yes_no=False)

    def _photos(self, request: Any) -> Photos:
        _, _, doc_to_visual, doc_id, task, split = request.args
        visuals = doc_to_visual(self.task_dict[task][split][doc_id]) or []
        files: list[str | bytes] = []
        for visual in visuals if isinstance(visuals, list | tuple) else [visuals]:
            if isinstance(visual, str) and is_video_name(visual):
                files.append(visual)
                continue
            open_image(visual).save(file := io.BytesIO(), "PPM")
            files.append(file.getvalue())
        return tuple(files)

    def loglikelihood(self, requests: Sequence[Any]) -> NoReturn:
        raise UnsupportedError("mmdecode generates answers and does not rank them. Use the task's generative form.")

    def generate_until_multi_round(self, requests: Sequence[Any]) -> NoReturn:
        raise UnsupportedError("mmdecode's lmms-eval model does not run tasks of several rounds.")


def _cut(answer: str, until: str | Sequence[str]) -> str:
    """lmms-eval adds a blank line to every task's stops, and its own models ignore that one too."""
    for stop in [until] if isinstance(until, str) else until:
        answer = answer.split(stop)[0] if stop not in ("", "\n\n") else answer
    return answer
