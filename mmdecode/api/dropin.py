"""`generate` and `decoder`: the engine behind the arguments and return value of transformers' `generate`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mmdecode import compat
from mmdecode.adapters import adapt, families
from mmdecode.adapters.generic import KNOWN_INPUTS, parameters
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.api.call import one_call
from mmdecode.api.dropin_output import StreamerFeed, generation_output
from mmdecode.api.setup import HFGenerationSetup, refuse
from mmdecode.api.specs import Methods, resolve
from mmdecode.api.vlm import VLM
from mmdecode.core.method import Method
from mmdecode.core.noise import Seed, row_seeds
from mmdecode.core.processors import is_pure
from mmdecode.core.request import Request
from mmdecode.core.state import RequestState
from mmdecode.engine.engine import Engine
from mmdecode.engine.methods import beam_width, check_methods
from mmdecode.errors import UnsupportedError, require, unknown

_IMPLIED = ("mm_token_type_ids", "token_type_ids")  # say nothing that the placeholders do not
# transformers would hand these to the vision encoder, or else drop them before the loop could refuse them.
_ENCODER_OPTIONS = (
    "vision_feature_layer",
    "vision_feature_select_strategy",
    "vision_aspect_ratio",
    "interpolate_pos_encoding",
)
_VIDEO = "pixel_values_videos"
_LABELS = "labels"  # PaliGemma's processor makes them for training, and stock `generate` ignores them too
_ADDED_BY_GENERATE = ("attention_mask", "use_cache", "logits_to_keep")


def generate(
    model: Any,
    inputs: Tensor | None = None,
    *,
    methods: Methods = None,
    seed: Seed = None,
    processor: Any = None,
    streamer: Any = None,
    runtime: str = "auto",
    compile: bool = False,
    **options: Any,
) -> Any:
    """`model.generate(...)` with decoding methods.

    `model` may also be what `mm.load` or `mm.wrap` has returned, which brings its processor and `fast` along.
    `seed` is one number, or one per row. `processor` is needed only by methods that read or write text or raw
    images, and is otherwise loaded by the model's name. With `return_dict_in_generate`, the result also has
    `stats`, `seeds` and `claims`, one per request.
    """
    with _ending(streamer):
        call = _Generation(resolve(methods), seed, streamer, runtime, compile)
        require(processor is None or not isinstance(model, VLM), "A wrapped model has its processor already.")
        adapter = model.adapter if isinstance(model, VLM) else adapt(model, processor)
        options.pop(_LABELS, None)
        images = {name: options.pop(name) for name in (*adapter.input_names, *_IMPLIED) if name in options}
        refuse(options)
        ids, mask = options.pop("input_ids", inputs), options.pop("attention_mask", None)
        is_batch = isinstance(ids, Tensor) and ids.ndim == 2
        require(is_batch, "input_ids must be a tensor [batch, length], as the processor gives.")
        require(mask is None or mask.shape == ids.shape, "attention_mask must have the shape of input_ids.")
        # The processors are built where the ids are, and must be where the scores will be.
        mask = None if mask is None else mask.to(adapter.device)
        setup = HFGenerationSetup.make(adapter, ids.to(adapter.device), mask, call.methods, options)
        return call.run(adapter, setup, images, ids.device)


def decoder(
    *methods: Methods,
    seed: Seed = None,
    processor: Any = None,
    streamer: Any = None,
    stop_strings: str | Sequence[str] | None = None,
    tokenizer: Any = None,
    runtime: str = "auto",
    compile: bool = False,
    **options: Any,
) -> Callable[..., Any]:
    """A value for `model.generate(custom_generate=...)`, and for a pipeline's `generate_kwargs`.

    transformers withholds the streamer and the tokenizer from a custom loop, so `streamer` and `stop_strings`
    are given here. Other generation options go to `model.generate` as usual.
    """
    try:
        listed = [method for item in (*methods, options.pop("methods", None)) for method in resolve(item)]
        if options:
            raise unknown("mm.decoder option", min(options), set(inspect.signature(decoder).parameters) - {"options"})
    except BaseException:
        if streamer is not None:
            streamer.end()
        raise
    call = _Generation(listed, seed, streamer, runtime, compile)
    names = {"seed", _VIDEO, *_IMPLIED, *(name for kind in families().values() for name in kind.inputs)}

    def decode(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> Any:
        with _ending(streamer):
            _refuse_forward_arguments(model, input_ids, rest, known={*names, *_generic_inputs(model)})
            adapter = adapt(model, processor)
            ids, mask = input_ids.to(adapter.device), rest.get("attention_mask")
            setup = HFGenerationSetup(ids, mask, logits_processor, stopping_criteria, generation_config)
            require(
                input_ids.device == adapter.device or all(map(is_pure, logits_processor)),
                f"transformers has built its logits processors on {input_ids.device}, where the inputs are. "
                f"Move the inputs to {adapter.device}, or use mm.generate.",
            )
            setup.stop_at(stop_strings, tokenizer, adapter)
            return replace(call, seed=rest.get("seed", seed)).run(adapter, setup, rest, input_ids.device)

    # transformers hands over untouched whatever the signature names. Otherwise it would encode the images
    # itself and discard their pixels.
    *fixed, rest = inspect.signature(decode).parameters.values()
    named = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for name in sorted({*names, *KNOWN_INPUTS, *_ENCODER_OPTIONS})
    ]
    decode.__signature__ = inspect.Signature([*fixed, *named, rest])  # type: ignore[attr-defined]
    return decode


@contextmanager
def _ending(streamer: Any) -> Iterator[None]:
    """A streamer is ended after an error too, or its reader would wait for ever."""
    try:
        yield
    finally:
        if streamer is not None:
            streamer.end()


def _generic_inputs(model: Any) -> set[str]:
    """A model with no adapter is given all that its forward pass names, as far as it arrives here untouched."""
    if model.config.model_type in families():
        return set()
    return {*KNOWN_INPUTS, *_ENCODER_OPTIONS} & parameters(type(model))


def _refuse_forward_arguments(model: Any, ids: Tensor, arguments: Mapping[str, Any], known: Collection[str]) -> None:
    """What `generate` would have passed on to the model's forward pass must not be dropped."""
    own = dict(arguments)
    own[compat.cache_keyword()] = compat.is_callers_cache(own.get(compat.cache_keyword()))
    own["mm_encoder_outputs"] = own.get("mm_encoder_outputs") or None
    positions = own.get("position_ids")
    own["position_ids"] = positions is not None and not compat.are_default_positions(model, ids, own, positions)
    refuse(own | ({_VIDEO: None} if _VIDEO in parameters(type(model)) else {}))
    given = {name for name, value in own.items() if value is not None and value is not False}
    as_configured = {name for name in _ENCODER_OPTIONS if own.get(name) == getattr(model.config, name, None)}
    if dropped := given - {*known, _LABELS, *_ADDED_BY_GENERATE, *as_configured}:
        raise UnsupportedError(
            f"{min(dropped)} is not supported: mmdecode passes no further arguments to the model's forward pass. "
            "Set it in the model's config if it is there, or use model.generate without mm.decoder."
        )


@dataclass(frozen=True)
class _Generation:
    methods: list[Method]
    seed: Seed
    streamer: Any
    runtime: str
    compile: bool

    def run(
        self, adapter: VisionAdapter, setup: HFGenerationSetup, images: Mapping[str, Any], device: torch.device
    ) -> Any:
        """The result is on `device`."""
        if self.streamer is not None:
            self.streamer.put(setup.ids.cpu())
        requests = self._requests(adapter, setup, images)
        check_methods(self.methods, adapter)
        # As in stock `generate`, the caller's batch runs whole.
        config = one_call(self.methods, several=len(requests) > 1)
        config = replace(
            config, max_requests=len(requests), cache_bytes=math.inf, runtime=self.runtime, compile=self.compile
        )
        rows: dict[int, RequestState] = {}
        feed = None if self.streamer is None else StreamerFeed(self.streamer, len(requests), setup.pad)
        for outputs in Engine(adapter, config).steps(requests):
            rows.update((output.row.request.place, output.row) for output in outputs)
            if feed is not None:
                feed.add(outputs)
        return generation_output(setup, [rows[place] for place in range(len(requests))], device)

    def _requests(self, adapter: VisionAdapter, setup: HFGenerationSetup, images: Mapping[str, Any]) -> list[Request]:
        config, copies = setup.config, setup.copies
        width = beam_width(self.methods, config.num_beams if config.num_beams > 1 else None) or 1
        if width > 1 and self.streamer is not None:
            raise UnsupportedError("A streamer cannot follow a beam search. Leave out one of them.")
        require(
            width == config.num_beams or (copies == 1 and (len(setup.ids) == 1 or not setup.processors)),
            f"Pass num_beams={width} to model.generate too, so that it builds its logits processors for that many.",
        )
        prompts = adapter.split(setup.ids[::copies], None if setup.mask is None else setup.mask[::copies], images)
        samples = copies // config.num_beams
        if samples > 1 and isinstance(self.seed, Sequence) and len(self.seed) == len(prompts) * samples:
            seeds = row_seeds(self.seed, len(self.seed))
        else:
            seeds = [seed for first in row_seeds(self.seed, len(prompts)) for seed in row_seeds(first, samples)]
        return setup.requests([prompt for prompt in prompts for _ in range(samples)], seeds, self.methods)
