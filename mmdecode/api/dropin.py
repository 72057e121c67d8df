"""`generate` and `decoder`: the engine behind the arguments and return value of transformers' `generate`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from mmdecode.adapters import adapt, families
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.api.setup import HFGenerationSetup, beam_width, refuse
from mmdecode.api.specs import Methods, resolve
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.method import Method
from mmdecode.core.noise import Seed, row_seeds
from mmdecode.core.request import RequestState
from mmdecode.engine.engine import Engine
from mmdecode.errors import UnsupportedError, require, unknown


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

    `seed` is one number, or one per row. `processor` is needed only by methods that read or write text or raw
    images, and is otherwise loaded by the model's name. With `return_dict_in_generate`, the result also has
    `stats` and `seeds`, one per request.
    """
    call = _Call(resolve(methods), seed, streamer, runtime, compile)
    adapter = adapt(model, processor)
    refuse(options)
    ids, mask = options.pop("input_ids", inputs), options.pop("attention_mask", None)
    require(
        isinstance(ids, Tensor) and ids.ndim == 2, "input_ids must be a tensor [batch, length], as the processor gives."
    )
    require(mask is None or mask.shape == ids.shape, "attention_mask must have the shape of input_ids.")
    images = {name: options.pop(name) for name in (*adapter.inputs, *_IMPLIED) if name in options}
    setup = HFGenerationSetup.make(adapter, ids, mask, call.methods, options)
    if streamer is not None:
        streamer.put(setup.ids.cpu())
    return call.run(adapter, setup, images)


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
    listed = [method for item in (*methods, options.pop("methods", None)) for method in resolve(item)]
    for name in options:
        raise unknown("mm.decoder option", name, set(inspect.signature(decoder).parameters) - {"options"})
    call = _Call(listed, seed, streamer, runtime, compile)

    def decode(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> Any:
        own_cache = getattr(rest.get("cache"), "_is_user_defined", False)
        encoded = rest.get("mm_encoder_outputs") or None
        refuse({**rest, "cache": own_cache, "position_ids": None, "mm_encoder_outputs": encoded})
        adapter = adapt(model, processor)
        setup = HFGenerationSetup(
            input_ids, rest.get("attention_mask"), logits_processor, stopping_criteria, generation_config
        )
        setup.stop_at(stop_strings, tokenizer, adapter)
        if streamer is not None:
            streamer.put(input_ids.cpu())
        return replace(call, seed=rest.get("seed", seed)).run(adapter, setup, rest)

    # transformers hands over untouched whatever the signature names. Otherwise it would encode the images
    # itself and discard their pixels.
    *fixed, rest = inspect.signature(decode).parameters.values()
    names = {"seed", "pixel_values_videos", *_IMPLIED, *(name for kind in families().values() for name in kind.inputs)}
    named = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in sorted(names)]
    decode.__signature__ = inspect.Signature([*fixed, *named, rest])  # type: ignore[attr-defined]
    return decode


_IMPLIED = ("mm_token_type_ids", "token_type_ids")  # say nothing that the placeholders do not


@dataclass(frozen=True)
class _Call:
    methods: list[Method]
    seed: Seed
    streamer: Any
    runtime: str
    compile: bool

    def run(self, adapter: VisionAdapter, setup: HFGenerationSetup, images: Mapping[str, Any]) -> Any:
        try:
            return _result(setup, self._decode(adapter, setup, images))
        finally:
            if self.streamer is not None:  # also after an error, or its reader would wait for ever
                self.streamer.end()

    def _decode(
        self, adapter: VisionAdapter, setup: HFGenerationSetup, images: Mapping[str, Any]
    ) -> list[RequestState]:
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
        requests = setup.requests([prompt for prompt in prompts for _ in range(samples)], seeds)
        engine = Engine(
            adapter,
            self.methods,
            beams=replace(setup.beams, width=width),
            batch_size=len(requests),
            memory=EncoderCache() if len(requests) > 1 else None,
            runtime=self.runtime,
            compile=self.compile,
        )
        rows: dict[int, RequestState] = {}
        sent = 0
        for stepped in engine.passes(requests):
            rows.update((row.request.place, row) for row in stepped)
            if self.streamer is not None and len(rows) == len(requests):
                running = [len(row.tokens) for row in rows.values() if not row.finished]
                ready = min(running, default=max(len(row.tokens) for row in rows.values()))
                for column in _padded([row.tokens[sent:ready] for row in rows.values()], setup.pad).T:
                    self.streamer.put(column)
                sent = ready
        return list(rows.values())


def _padded(rows: Sequence[Sequence[int]], fill: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows], dtype=torch.long)


def _result(setup: HFGenerationSetup, rows: Sequence[RequestState]) -> Any:
    config, rules, device = setup.config, rows[0].request.rules, setup.ids.device
    count = config.num_return_sequences if config.num_beams > 1 else 1
    # If a guide left fewer distinct beams than were asked for, the last one is repeated.
    beams = [(row, row.beams[min(rank, len(row.beams) - 1)]) for row in rows if row.beams for rank in range(count)]
    prompts = rules.prompts.repeat_interleave(len(beams) // len(rows) or 1, 0)
    tokens = [list(beam.tokens) for _, beam in beams] or [row.tokens for row in rows]
    # transformers' beam search pads with the end token when the padding id is 0.
    fill = (
        int(config._eos_token_tensor[0]) if beams and not setup.pad and config.eos_token_id is not None else setup.pad
    )
    sequences = torch.cat([prompts, _padded(tokens, fill).to(prompts)], 1)
    if not config.return_dict_in_generate:
        return sequences
    fields: dict[str, Any] = {
        "sequences": sequences,
        "scores": tuple(rules.scores) if config.output_scores else None,
        "logits": tuple(rules.logits) if config.output_logits else None,
    }
    output: Any
    if beams:
        width = rows[0].engine.search.width
        origins = [[row.request.place * width + slot for slot in beam.origins] for row, beam in beams]
        fields["beam_indices"] = _padded(origins, -1).to(device)
        if config.output_scores:
            fields["sequences_scores"] = torch.tensor([beam.score for _, beam in beams], device=device)
        output = GenerateBeamDecoderOnlyOutput(**fields)
    else:
        output = GenerateDecoderOnlyOutput(**fields)
    output.stats, output.seeds = [row.stats for row in rows], [row.request.seed for row in rows]
    return output
