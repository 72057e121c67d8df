"""From transformers' generation options to the engine's requests.

transformers itself merges the configs and builds the processors and criteria, so they mean what they do there.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, StopStringCriteria
from transformers.generation import EosTokenCriteria, MaxLengthCriteria

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.method import Method
from mmdecode.core.processors import HFProcessors
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.errors import MMDecodeError, UnsupportedError, require, unknown
from mmdecode.search.beam import BeamSettings

_ARGUMENTS = (
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
    "tokenizer",
)
_DRAFTER = "use a drafter such as mm.NGram()"
_OWN_CACHE = "mmdecode keeps a cache of its own"
_STOCK = "use model.generate for it"
REFUSED = {
    **dict.fromkeys(("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"), _DRAFTER),
    **dict.fromkeys(("cache", "past_key_values", "cache_implementation"), _OWN_CACHE),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "token_healing", "synced_gpus"), _STOCK),
    **dict.fromkeys(("penalty_alpha", "constraints", "force_words_ids", "prefill_chunk_size"), _STOCK),
    **dict.fromkeys(("position_ids", "mm_encoder_outputs"), "pass the processor's output as it is"),
    "inputs_embeds": "pass the processor's output to mm.generate. InstructBLIP's own generate hides it from mm.decoder",
    "pixel_values_videos": "video is not supported; pass frames as images",
    "dola_layers": "use mm.DoLa()",
    "compile_config": "pass compile=True",
}


@cache
def _option_names() -> frozenset[str]:
    return frozenset({*(name for name in vars(GenerationConfig()) if not name.startswith("_")), *_ARGUMENTS})


def refuse(options: Mapping[str, Any]) -> None:
    for name, advice in REFUSED.items():
        value = options.get(name)
        if value is not None and value is not False and not (isinstance(value, str) and value in ("dynamic", "hybrid")):
            raise UnsupportedError(f"{name} is not supported: {advice}.")


def beam_width(methods: Sequence[Method], asked: int | None) -> int | None:
    """The width that the caller or a method asks for."""
    for method in methods:
        if method.beam_width is not None:
            require(
                asked in (None, method.beam_width),
                f"{method.name} searches with {method.beam_width} beams, but num_beams is {asked}. "
                "Leave num_beams out, and set the width on the method.",
            )
            return method.beam_width
    return asked


@dataclass
class HFGenerationSetup:
    """What `generate` has prepared when it reaches its decoding loop."""

    ids: Tensor  # [batch * copies, T]
    mask: Tensor | None
    processors: list[Any]
    criteria: list[Any]
    config: Any

    def __post_init__(self) -> None:
        refuse(vars(self.config))
        require((self.config.num_beam_groups or 1) == 1, f"num_beam_groups is not supported: {_STOCK}.")

    @classmethod
    def make(
        cls,
        adapter: VisionAdapter,
        ids: Tensor,
        mask: Tensor | None,
        methods: Sequence[Method],
        options: Mapping[str, Any],
    ) -> HFGenerationSetup:
        refuse(options)
        options = {name: value for name, value in options.items() if name in _option_names() or name not in REFUSED}
        for name in options.keys() - _option_names():
            raise unknown("option", name, {*_option_names(), *adapter.inputs, "methods", "seed", "max_side"})
        for name in ("max_new_tokens", "num_beams"):
            value = options.get(name)
            require(value is None or (isinstance(value, int) and value > 0), f"{name} must be a whole number above 0.")
        options, given = {**adapter.generation_defaults, **options}, options.get("generation_config")
        if width := beam_width(methods, options.get("num_beams")):
            options["num_beams"] = width
        tokenizer = options.pop("tokenizer", None)
        # transformers keeps the tokenizer from a custom loop, so it cannot build this criterion for one.
        stops = options.get("stop_strings", (given or adapter.generator.generation_config).stop_strings)
        if stops:
            options["stop_strings"] = None

        def capture(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **rest: Any,
        ) -> HFGenerationSetup:
            return cls(input_ids, rest.get("attention_mask"), logits_processor, stopping_criteria, generation_config)

        try:
            # Given positions keep Qwen from storing its own on the model.
            inputs = {"attention_mask": mask, "position_ids": torch.zeros_like(ids)}
            setup: Any = GenerationMixin.generate(adapter.generator, ids, custom_generate=capture, **inputs, **options)
        except MMDecodeError:
            raise
        except (ValueError, TypeError) as error:
            raise MMDecodeError(str(error)) from error
        result: HFGenerationSetup = setup
        result.stop_at(stops, tokenizer, adapter)
        return result

    def stop_at(self, strings: str | Sequence[str] | None, tokenizer: Any, adapter: VisionAdapter) -> None:
        if strings:
            listed = [strings] if isinstance(strings, str) else list(strings)
            self.criteria = [*self.criteria, StopStringCriteria(tokenizer or adapter.processor.tokenizer, listed)]

    @property
    def beams(self) -> BeamSettings:
        return BeamSettings(self.config.num_beams, self.config.length_penalty, self.config.early_stopping)

    @property
    def copies(self) -> int:
        """How often transformers has repeated each row."""
        return int(max(self.config.num_beams, self.config.num_return_sequences))

    @property
    def pad(self) -> int:
        return 0 if self.config._pad_token_tensor is None else int(self.config._pad_token_tensor)

    def requests(self, prompts: Sequence[Prompt], seeds: Sequence[int], **fields: Any) -> list[Request]:
        """One request per prompt. For sampling, a prompt is listed once per returned sequence."""
        config, length = self.config, self.ids.shape[1]
        # The engine applies these two itself, without reading anything back from the device.
        limits = [item.max_length for item in self.criteria if type(item) is MaxLengthCriteria]
        ends = [
            token for item in self.criteria if type(item) is EosTokenCriteria for token in item.eos_token_id.tolist()
        ]
        others = [item for item in self.criteria if type(item) not in (MaxLengthCriteria, EosTokenCriteria)]
        record = bool(config.return_dict_in_generate and (config.output_scores or config.output_logits))
        rules = HFProcessors(self.ids[:: config.num_beams], self.processors, others, self.pad, record)
        most = max(1, min(limits, default=config.max_length) - length)
        return [
            Request(prompt, most, seed, bool(config.do_sample), frozenset(ends), rules, place, **fields)
            for place, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True))
        ]
