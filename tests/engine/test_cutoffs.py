"""Our top-k and top-p against transformers' own, to the bit."""

import pytest
import torch
import transformers as tf

from mmdecode.core.cutoffs import TopK, TopP


def rows():
    """Ordinary ones, and those with ties, bans and NaN."""
    scores = 3 * torch.randn(40, 300, generator=torch.Generator().manual_seed(0))
    scores[10:20] = scores[10:20].round()
    scores[20:30, 7:] = -torch.inf
    scores[30], scores[31], scores[32, 5], scores[33, 9] = 0.0, -torch.inf, torch.nan, torch.inf
    return [scores, scores[:10], scores.bfloat16(), *scores[:, None]]


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        *((TopK, tf.TopKLogitsWarper(k)) for k in (1, 5, 50, 300, 999)),
        *((TopP, tf.TopPLogitsWarper(p)) for p in (0.0, 0.3, 0.95, 1.0)),
        (TopP, tf.TopPLogitsWarper(0.1, filter_value=-50.0, min_tokens_to_keep=3)),
    ],
)
def test_they_equal_stock(ours, stock):
    for scores in rows():
        before = scores.clone()
        torch.testing.assert_close(ours(stock)(None, scores), stock(None, scores), atol=0, rtol=0, equal_nan=True)
        torch.testing.assert_close(scores, before, atol=0, rtol=0, equal_nan=True)
