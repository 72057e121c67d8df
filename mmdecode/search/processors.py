"""The logits processors that `SamplingParams` call for, in transformers' order."""

from functools import lru_cache
from typing import Any

import torch
from transformers import generation

from mmdecode.core.model import Adapter
from mmdecode.core.params import SamplingParams
from mmdecode.core.processors import HFProcessors
from mmdecode.core.prompt import Prompt


def processors_for(params: SamplingParams, prompt: Prompt, adapter: Adapter) -> HFProcessors:
    ends = sorted(params.end_tokens or ())
    survivors = max(2, 1 + len(ends)) if params.num_beams > 1 else 1  # a beam must be able to go on
    warping = _warping(float(params.temperature), params.top_k, params.top_p, params.min_p, survivors)

    constraints: list[Any] = []
    if params.repetition_penalty != 1:
        constraints.append(generation.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty)))
    if params.no_repeat_ngram_size:
        constraints.append(generation.NoRepeatNGramLogitsProcessor(params.no_repeat_ngram_size))
    if params.min_new_tokens and ends:
        lengths = (len(prompt.ids), params.min_new_tokens)
        constraints.append(generation.MinNewTokensLengthLogitsProcessor(*lengths, ends, adapter.device))
    criteria = [adapter.stop_criterion(params.stop_strings)] if params.stop_strings else []
    if not constraints and not criteria:
        return warping
    ids = torch.tensor([prompt.ids], device=adapter.device)
    return HFProcessors(ids, [*constraints, *warping.processors], criteria)


@lru_cache(maxsize=256)
def _warping(temperature: float, top_k: int, top_p: float, min_p: float, survivors: int) -> HFProcessors:
    """One object for equal settings, so that their requests are processed together."""
    warpers: list[Any] = []
    if temperature not in (0, 1):
        warpers.append(generation.TemperatureLogitsWarper(temperature))
    if top_k:
        warpers.append(generation.TopKLogitsWarper(int(top_k), min_tokens_to_keep=survivors))
    if top_p < 1:
        warpers.append(generation.TopPLogitsWarper(top_p, min_tokens_to_keep=survivors))
    if min_p:
        warpers.append(generation.MinPLogitsWarper(min_p, min_tokens_to_keep=survivors))
    return HFProcessors(processors=warpers)
