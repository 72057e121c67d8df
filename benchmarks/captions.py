"""One timed `generate` call that captions photos, the same way for every contender."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.timing import now
from mmdecode.utils.images import open_image

PROMPT, TOKENS, SIDE = "Describe this image in detail.", 128, 512


@dataclass
class Run:
    """Also the streamer that notes when the first token arrives, the same way for every contender."""

    began: float
    puts: int = 0
    first: float = 0.0
    whole: float = 0.0
    rows: Sequence[list[int]] = ()
    passes: int = 0

    def put(self, tokens: Any) -> None:
        self.puts += 1
        if self.puts == 2:  # the first call brings the prompt
            self.first = now() - self.began

    def end(self) -> None:
        self.whole = now() - self.began

    @property
    def steps(self) -> int:
        return sum(len(row) - 1 for row in self.rows)

    @property
    def per_token(self) -> float:
        return (self.whole - self.first) / self.steps


def prepare(processor: Any, photos: Sequence[Path], prompt: str = PROMPT) -> Any:
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
    text = processor.apply_chat_template([message], add_generation_prompt=True)
    images = [[open_image(photo)] for photo in photos]
    return processor(text=[text] * len(photos), images=images, size={"longest_edge": SIDE}, return_tensors="pt")


def timed(generate: Callable[..., Any], end: int, inputs: Any) -> Run:
    run = Run(now())
    output = generate(**inputs, max_new_tokens=TOKENS, streamer=run, return_dict_in_generate=True)
    rows = output.sequences[:, inputs["input_ids"].shape[1] :].tolist()
    run.rows = [row[: row.index(end) + 1] if end in row else row for row in rows]
    stock = run.steps if len(rows) > 1 else run.puts - 2  # it streams once per pass, assisted or not
    run.passes = sum(stats.passes - 1 for stats in output.stats) if hasattr(output, "stats") else stock
    return run
