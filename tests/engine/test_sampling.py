import itertools
from collections import Counter

import pytest
import torch
from scipy import stats

import mmdecode as mm
from mmdecode.core import noise
from tests.support import slow, tiny

CPU = torch.device("cpu")


def test_the_hash_is_splitmix64():
    def reference(key, counter):
        state = (key + counter * 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return (state >> 16) / 2**48

    expected = torch.tensor([[reference(key, counter) for counter in range(1, 6)] for key in (0, 2**52 + 3)])
    torch.testing.assert_close(noise.uniform([0, 2**52 + 3], 5, CPU), expected)


def test_noise_has_the_right_distribution():
    keys = [noise.derive(seed, 0) for seed in range(50)]
    assert stats.kstest(noise.gumbel(keys, 2000, CPU).flatten(), "gumbel_r").pvalue > 0.01
    assert stats.kstest(noise.normal(keys, (3, 667), CPU).flatten(), "norm").pvalue > 0.01


@pytest.mark.parametrize("methods", [[], ["ngram:nodes=6"]], ids=["plain", "drafted"])
def test_samples_follow_the_enumerated_model(methods):
    model, processor = tiny.shared("llava")
    batch, length, count = tiny.inputs(processor, [([], "Hi")]), 3, 1500

    def enumerate_outputs(temperature):
        chances = {(): 1.0}
        for _ in range(length):
            tops = {tokens: slow.logits(model, batch, tokens).topk(3) for tokens in chances}
            chances = {
                (*tokens, int(token)): chances[tokens] * float(chance)
                for tokens, top in tops.items()
                for token, chance in zip(top.indices, (top.values.double() / temperature).softmax(0), strict=True)
            }
        return chances

    options = {"do_sample": True, "temperature": 1.5, "top_k": 3, "eos_token_id": None, "max_new_tokens": length}
    samples = mm.generate(model, **batch, methods=methods, num_return_sequences=count, seed=0, **options)
    seen = Counter(map(tuple, samples[:, -length:].tolist()))

    def fit(chances):
        assert seen.keys() <= chances.keys()
        return stats.chisquare([seen[key] for key in chances], [count * p for p in chances.values()]).pvalue

    assert fit(enumerate_outputs(1.5)) > 0.01
    assert fit(enumerate_outputs(0.9)) < 1e-6  # the test can tell


def test_neighbouring_seeds_and_positions_are_independent():
    draws = [noise.gumbel([noise.derive(seed, at) for seed in range(4000)], 3, CPU).argmax(1) for at in (0, 1)]
    for first, second in ((draws[0], draws[1]), (draws[0][::2], draws[0][1::2])):
        pairs = Counter(zip(first.tolist(), second.tolist(), strict=True))
        assert stats.chisquare([pairs[key] for key in itertools.product(range(3), repeat=2)]).pvalue > 0.01
