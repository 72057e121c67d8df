"""The engine applies transformers' two minimum-length processors in a quicker form."""

import pytest
import torch
from transformers import MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor

from mmdecode.core.processors import HFProcessors

PROMPTS = torch.tensor([[4, 5, 6], [7, 8, 9]])


@pytest.mark.parametrize("ends", [2, [0, 11], [3, 12, 500], []], ids=["one", "two", "past the vocabulary", "none"])
@pytest.mark.parametrize("counts_prompt", [True, False])
def test_the_scores_are_those_of_transformers(ends, counts_prompt):
    stock = MinLengthLogitsProcessor(5, ends) if counts_prompt else MinNewTokensLengthLogitsProcessor(3, 2, ends)
    rules = HFProcessors(PROMPTS, [stock])
    scores = torch.randn(2, 12, generator=torch.Generator().manual_seed(0))
    for length in range(4):
        ids = torch.cat([PROMPTS, PROMPTS.new_ones(2, length)], 1)
        processed = rules.process([(row, [1] * length) for row in range(2)], scores, scores)
        assert torch.equal(processed, stock(ids, scores))
        assert bool(processed.isneginf().any()) == (length < 2 and ends != [])
