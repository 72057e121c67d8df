"""From transformers' generation options to the engine's requests.

transformers itself merges the configs and builds the processors and criteria, so they mean what they do there.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, StopStringCriteria
from transformers.generation import EosTokenCriteria, MaxLengthCriteria

from mmdecode import compat
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.method import Method
from mmdecode.core.params import SamplingParams, check_beams
from mmdecode.core.processors import HFProcessors
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.engine.methods import beam_width
from mmdecode.errors import MMDecodeError, UnsupportedError, require, unknown
from mmdecode.runner import changes

_ARGUMENTS = (
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
    "tokenizer",
)
OPENAI_OPTIONS = ("stop", "logit_bias", "frequency_penalty", "presence_penalty")  # transformers lacks these
ASK_OPTIONS = (
    *OPENAI_OPTIONS,
    *("max_side", "frames", "fps", "system", "explain", "show_kept"),
    *("schema", "regex", "choices", "top_logprobs", "whole_sentences"),
)
_OF_SOME_CALLS = ("methods", "seed", "draft", "batch_size", "runtime", "compile")
_MAX_SEQUENCES = 16_384
_DRAFTER = "use a drafter such as mm.NGram()"
_OWN_CACHE = "mmdecode keeps a cache of its own"
_STOCK = "use model.generate for it"
REFUSED = {
    **dict.fromkeys(("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"), _DRAFTER),
    **dict.fromkeys(("cache", "past_key_values", "cache_implementation"), _OWN_CACHE),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "token_healing", "synced_gpus"), _STOCK),
    **dict.fromkeys(("penalty_alpha", "constraints", "force_words_ids", "prefill_chunk_size"), _STOCK),
    **dict.fromkeys(("position_ids", "mm_encoder_outputs"), "pass the processor's output as it is"),
    "inputs_embeds": "pass the processor's output to mm.generate. A BLIP model's own generate hides it from mm.decoder",
    "pixel_values_videos": "this model takes no video; pass frames as images",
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


def _checked(given: Mapping[str, Any], adapter: VisionAdapter) -> dict[str, Any]:
    refuse(given)
    options = {name: value for name, value in given.items() if name in _option_names() or name not in REFUSED}
    if strange := options.keys() - _option_names():
        name = min(strange)
        of_other_calls = {*adapter.input_names, *_OF_SOME_CALLS}
        require(name not in ASK_OPTIONS, f"{name} is an option of vlm.ask, and not of generate.")
        require(name not in of_other_calls, f"{name} does not apply to this call. Leave it out.")
        raise unknown("option", name, {*_option_names(), *ASK_OPTIONS, *of_other_calls})
    for name in ("max_new_tokens", "num_beams"):
        value = options.get(name)
        require(value is None or (isinstance(value, int) and value > 0), f"{name} must be a whole number above 0.")
    return options


def _check_copies(beams: int | None, sequences: object) -> None:
    check_beams(beams or 1)
    too_many = isinstance(sequences, int) and sequences > _MAX_SEQUENCES
    require(not too_many, f"num_return_sequences must be at most {_MAX_SEQUENCES:,}. For more, use ask_many.")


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
        _check_copies(self.config.num_beams, self.config.num_return_sequences)

    @classmethod
    def make(
        cls,
        adapter: VisionAdapter,
        ids: Tensor,
        mask: Tensor | None,
        methods: Sequence[Method],
        options: Mapping[str, Any],
    ) -> HFGenerationSetup:
        options = {**adapter.generation_defaults, **_checked(options, adapter)}
        if changes.own_generate(adapter.model):
            warnings.warn(
                f"{type(adapter.model).__name__} has a `generate` of its own, and any options that it sets are not "
                "applied here. Pass them yourself, or call it with custom_generate=mm.decoder(...).",
                stacklevel=1,
            )
        config = options.get("generation_config") or adapter.generator.generation_config
        if width := beam_width(methods, options.get("num_beams")):
            options["num_beams"] = width
        sequences = options.get("num_return_sequences") or config.num_return_sequences
        _check_copies(options.get("num_beams") or config.num_beams, sequences)  # before the rows are repeated so often
        tokenizer = options.pop("tokenizer", None)
        # transformers keeps the tokenizer from a custom loop, so it cannot build this criterion for one.
        stops = options.get("stop_strings", config.stop_strings)
        if stops:
            options["stop_strings"] = None
        try:
            setup = cls(*compat.prepare_generation(adapter.generator, ids, mask, options))
        except MMDecodeError:
            raise
        except (ValueError, TypeError) as error:
            raise MMDecodeError(str(error)) from error
        setup.stop_at(stops, tokenizer, adapter)
        return setup

    def stop_at(self, strings: str | Sequence[str] | None, tokenizer: Any, adapter: VisionAdapter) -> None:
        if strings:
            listed = [strings] if isinstance(strings, str) else list(strings)
            criterion = StopStringCriteria(tokenizer, listed) if tokenizer else adapter.stop_criterion(listed)
            self.criteria = [*self.criteria, criterion]

    @property
    def copies(self) -> int:
        """How often transformers has repeated each row."""
        return int(max(self.config.num_beams, self.config.num_return_sequences))

    @property
    def pad(self) -> int:
        return compat.pad_token(self.config) or 0

    def requests(self, prompts: Sequence[Prompt], seeds: Sequence[int], methods: Sequence[Method]) -> list[Request]:
        """One request per prompt. For sampling, a prompt is listed once per returned sequence."""
        config = self.config
        # The engine applies the length and the end tokens itself, without reading anything back from the device.
        criteria = [item for item in self.criteria if type(item) not in (MaxLengthCriteria, EosTokenCriteria)]
        record = bool(config.return_dict_in_generate and (config.output_scores or config.output_logits))
        ids = self.ids[:: config.num_beams]
        processors = HFProcessors(ids, self.processors, criteria, self.pad, record)
        params = self._params()
        return [
            Request(prompt, replace(params, seed=seed), methods, processors=processors, place=place)
            for place, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True))
        ]

    def _params(self) -> SamplingParams:
        config = self.config
        limits = [item.max_length for item in self.criteria if type(item) is MaxLengthCriteria]
        ends = [item.eos_token_id.tolist() for item in self.criteria if type(item) is EosTokenCriteria]
        stops = [text for item in self.criteria if type(item) is StopStringCriteria for text in item.stop_strings]
        return SamplingParams(
            max_new_tokens=max(1, min(limits, default=config.max_length) - self.ids.shape[1]),
            temperature=(config.temperature or 1.0) if config.do_sample else 0.0,
            top_k=(config.top_k or 0) if config.do_sample else 0,
            top_p=min(config.top_p, 1.0) if config.do_sample and config.top_p is not None else 1.0,
            min_p=(config.min_p or 0.0) if config.do_sample else 0.0,
            repetition_penalty=config.repetition_penalty or 1.0,
            no_repeat_ngram_size=max(0, config.no_repeat_ngram_size or 0),
            min_new_tokens=max(0, config.min_new_tokens or 0),
            stop_strings=tuple(filter(None, stops)),
            num_beams=config.num_beams,
            length_penalty=config.length_penalty,
            early_stopping=config.early_stopping,
            end_tokens=frozenset(token for own in ends for token in own),
        )
