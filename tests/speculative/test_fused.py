"""The native kernel's levels against those of the runner, which `test_published` holds to a slow version."""

import pytest
import torch

import mmdecode as mm
from mmdecode.runner.kernels import drafter, native
from mmdecode.runner.kernels.linears import best_kernel
from mmdecode.speculative import bound, levels
from mmdecode.speculative.predicting import Predicting
from tests.speculative.spying import drafts_of
from tests.support import tiny
from tests.support.drafters import Oracle

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*hardly ever right"),
    pytest.mark.skipif(native.library() is None or best_kernel() != "native", reason="no native kernel"),
]


@pytest.fixture
def drafted(tmp_path, monkeypatch):
    """Every draft of a batch in which some guesses are accepted, and the answers outgrow their first room."""
    vlm, folder = tiny.vlm("llava"), tiny.drafter("llava", tmp_path)
    options = {"max_new_tokens": 90, "eos_token_id": [1], "temperature": 0.8, "top_p": 0.95, "seed": [0, 1, 2, 3]}
    oracle = Oracle({seed: own.tokens for seed, own in enumerate(vlm.ask_many(tiny.QUESTIONS, **options))})
    drafts = drafts_of(Predicting, monkeypatch)

    def run():
        drafts.clear()
        answers = vlm.ask_many(tiny.QUESTIONS, methods=[mm.MSD(folder, top_k=2), oracle], batch_size=3, **options)
        assert [own.tokens for own in answers] == list(oracle.outputs.values())
        return {(seed, len(tokens)): odds for seed, tokens, odds in drafts}

    return run


def test_both_ways_give_the_same_trees(drafted, monkeypatch):
    monkeypatch.setattr(drafter, "_TABLE_ROOM", 8)
    rounded = drafted()
    monkeypatch.setattr(bound, "USES_INT8", False)
    with monkeypatch.context() as patch:
        patch.delattr(levels.RunnerLevels, "roots")  # so that it cannot have been used
        fused = drafted()
    monkeypatch.setenv("MMDECODE_KERNEL", "plain")
    plain = drafted()
    assert fused.keys() == plain.keys() and max(len(path) for odds in plain.values() for path in odds) > 3
    for place, odds in plain.items():
        assert fused[place] == pytest.approx(odds, rel=1e-3)
    firsts = [(next(iter(own[place])) for own in (rounded, plain)) for place in rounded.keys() & plain.keys()]
    assert rounded != fused and sum(ours == theirs for ours, theirs in firsts) > 0.95 * len(firsts) > 50


@pytest.mark.parametrize("width", [3, 16, 1000])
def test_likeliest_equals_topk(width):
    generator = torch.Generator().manual_seed(0)
    logits, noise = torch.randn(3, width, generator=generator), torch.randn(3, 2 * width, generator=generator)
    ids = torch.randperm(2 * width, generator=generator)[:width]
    chances, tokens = drafter.likeliest(logits, [noise[0], None, noise[2]], ids, 1.4, 3)
    best, columns = (1.4 * (logits + noise[:, ids] * torch.tensor([[1], [0], [1]]))).softmax(1).topk(3)
    torch.testing.assert_close(torch.tensor(chances), best)
    assert tokens == ids[columns].tolist()


def test_impossible_tokens_and_nan_get_no_chance():
    logits = torch.tensor([[-torch.inf, 1.0, -torch.inf], [torch.nan] * 3])
    (chances, broken), (tokens, _) = drafter.likeliest(logits, [None, None], None, 1.0, 2)
    assert (chances, tokens[0]) == ([1.0, 0.0], 1) and not any(chance > 0 for chance in broken)
