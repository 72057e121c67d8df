"""The logits processors that `SamplingParams` call for, in transformers' order."""

from functools import lru_cache
from typing import Any

import torch
from transformers import generation

from mmdecode.core.host import send
from mmdecode.core.model import Adapter
from mmdecode.core.params import SamplingParams
from mmdecode.core.penalties import CountPenalties, LogitBias, StopAtLoop, StopText
from mmdecode.core.processors import HFProcessors
from mmdecode.core.prompt import Prompt
from mmdecode.errors import require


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
    own_processors, own_criteria = own_rules(params, prompt, adapter)
    constraints += own_processors
    criteria += own_criteria
    if not constraints and not criteria:
        return warping
    ids = torch.tensor([prompt.ids], device=adapter.device)
    return HFProcessors(ids, [*constraints, *warping.processors], criteria)


def own_rules(params: SamplingParams, prompt: Prompt, adapter: Adapter) -> tuple[list[Any], list[Any]]:
    """The processors and the criteria that transformers has no setting for."""
    processors: list[Any] = []
    if bias := params.logit_bias:
        require(
            max(bias) < adapter.vocabulary,
            f"logit_bias names the token {max(bias)}, and this model's are 0 to {adapter.vocabulary - 1}.",
        )
        processors.append(LogitBias(send(list(bias), adapter.device), send(list(bias.values()), adapter.device)))
    if params.frequency_penalty or params.presence_penalty:
        processors.append(CountPenalties(params.frequency_penalty, params.presence_penalty, len(prompt.ids)))
    criteria: list[Any] = [StopText(params.stop, adapter.detokenize, prompt)] if params.stop else []
    if params.trimmer is not None:
        criteria.append(StopAtLoop(params.trimmer, adapter.detokenize, len(prompt.ids)))
    return processors, criteria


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
