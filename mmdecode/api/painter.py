"""Drawing pictures with an image generator."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from mmdecode.adapters.generators.base import Condition, Generator
from mmdecode.api.drawing import Picture, Sketch, drawing_of
from mmdecode.core.noise import Seed, row_seeds
from mmdecode.errors import require


class Painter:
    """An image generator. `mm.load` and `mm.wrap` make one; threads may share it.

    A prompt is a text, a class number, or `None` for an unconditional model. Its methods take these options:

    - `methods`: method objects or specs, such as `["jacobi"]`.
    - `guidance`, `negative_prompt`: classifier-free guidance, by default at the model's own scale; 1 is none.
    - `temperature`: 1 by default; 0 is greedy.
    - `size`: a side in pixels or `(width, height)`, for models that have more than one.
    - `image`: a picture to start from. `keep` is the share of its top that stays, by default half; or else `mask` is
      white where it is drawn anew.
    - `progress`: show a bar on stderr. `on_preview`: called with a `Sketch` of each picture after each pass.
    - `top_k`, `top_p`, `runtime`: for discrete tokens. `iterations`, `steps`: for continuous ones. `steps`: 1 or 2
      for a distilled student.
    - `draft`: add `Jacobi` for discrete tokens, unless there is a drafter. "auto" does so in float32 only.
    - `batch_size`, `compile`.
    """

    def __init__(self, generator: Generator) -> None:
        self.generator, self.model, self.processor = generator, generator.model, generator.processor

    def draw(self, prompt: Condition = None, *, seed: Seed = None, **options: Any) -> Picture:
        return self.draw_many([prompt], seed=seed, **options)[0]

    def draw_many(
        self, prompts: Iterable[Condition] | Condition = None, *, count: int = 1, seed: Seed = None, **options: Any
    ) -> list[Picture]:
        """`count` pictures of each prompt, in order. Each has its own seed, with which `draw` makes it again."""
        pictures = dict(self.draw_each(prompts, count=count, seed=seed, **options))
        return [pictures[index] for index in range(len(pictures))]

    def draw_each(
        self,
        prompts: Iterable[Condition] | Condition = None,
        *,
        count: int = 1,
        seed: Seed = None,
        progress: bool = False,
        on_preview: Callable[[Sketch], object] | None = None,
        each: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> Iterator[tuple[int, Picture]]:
        """`draw_many`, giving each picture with its index as soon as it is finished.

        `each` has options for each prompt, over the common ones. Prompts with equal options are drawn together.
        """
        require(isinstance(count, int) and count > 0, "count must be a whole number, 1 or more.")
        require(on_preview is None or callable(on_preview), "on_preview must be a function that takes a Sketch.")
        listed = prompts if isinstance(prompts, Iterable) and not isinstance(prompts, str) else [prompts]
        conditions = [condition for condition in map(self.generator.condition, listed) for _ in range(count)]
        require(each is None or len(each) * count == len(conditions), "each needs one set of options for each prompt.")
        seeds = row_seeds(seed, len(conditions))
        groups: dict[str, list[int]] = {}
        for index in range(len(conditions)):
            groups.setdefault(_key(each[index // count] if each else {}), []).append(index)

        pause = 0.1 if sys.stderr.isatty() else 5.0  # a log gets a line now and then
        with ExitStack() as stack:
            bar, left = None, len(conditions)
            for indices in groups.values() or [[]]:
                drawing = drawing_of(self.generator, {**options, **(each[indices[0] // count] if each else {})})
                if bar is None:
                    shown = tqdm(total=drawing.length * left, unit="token", disable=not progress, mininterval=pause)
                    bar = stack.enter_context(shown)
                bar.total = bar.n + drawing.length * left  # this group may have another size than the last
                left -= len(indices)
                preview = partial(_renumbered, on_preview, indices) if on_preview else None
                own_conditions, own_seeds = [conditions[at] for at in indices], [seeds[at] for at in indices]
                pictures = drawing.run(own_conditions, own_seeds, bar.update, preview)
                yield from ((indices[at], picture) for at, picture in pictures)


def _key(options: Mapping[str, Any]) -> str:
    """Equal for equal options. `repr` leaves most of an array out, so a picture is known by its identity."""
    in_memory = {name for name in options.keys() & {"image", "mask"} if not isinstance(options[name], str | Path)}
    return repr({name: id(value) if name in in_memory else value for name, value in options.items()})


def _renumbered(on_preview: Callable[[Sketch], object], indices: Sequence[int], sketch: Sketch) -> None:
    on_preview(replace(sketch, index=indices[sketch.index]))
