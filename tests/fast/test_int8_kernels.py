"""The 8-bit kernels against the same rounding written out in torch, in each build that this processor can run."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from mmdecode import compat
from mmdecode.runner.kernels import flash, native
from mmdecode.runner.kernels.chains import Chain, Norm
from mmdecode.runner.kernels.native import Format, Matrix, Mode
from tests.fast.conftest import error, threads


@pytest.fixture(scope="module", params=["own", "no VNNI", "AVX2", "AVX2, no VNNI"])
def narrow(request):
    """The largest byte on the side that has only 7 bits where there is no VNNI."""
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        if "AVX2" in request.param:
            patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
        if "no VNNI" in request.param:
            patch.setattr(compat, "cpu_has_vnni", lambda: False)
            patch.setattr(compat, "cpu_has_avx_vnni", lambda: False)
        native.library.cache_clear()
        has_vnni = compat.cpu_has_vnni if native.library().mm_lanes() == 16 else compat.cpu_has_avx_vnni
        yield 127 if has_vnni() else 63
    native.library.cache_clear()


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape)))


def in_blocks(rows, limit, scale=lambda exact: exact):
    blocks = F.pad(rows, (0, -rows.shape[1] % 32)).unflatten(1, (-1, 32))
    scales = scale(blocks.abs().amax(2, keepdim=True) / limit)
    return ((blocks * (1 / scales)).nan_to_num().round() * scales).flatten(1)[:, : rows.shape[1]]


def half_above(exact):
    half = exact.half()
    return torch.where(half.float() < exact, (half.view(torch.int16) + 1).view(torch.float16), half).float()


def linear(inputs, outputs, seed=0):
    module = nn.Linear(inputs, outputs, device="meta")
    module.weight = nn.Parameter(randn(outputs + seed, inputs)[seed:] / inputs**0.5)
    module.bias = nn.Parameter(randn(outputs + seed)[seed:])
    return module


@given(rows=st.integers(1, 210), inputs=st.integers(1, 130), half=st.integers(1, 50), gated=st.booleans())
def test_blocks_are_q8_0(narrow, rows, inputs, half, gated):
    weight, bias, hidden = randn(2 * half, inputs), randn(2 * half), randn(1, rows, inputs)[0]
    matrix = Matrix(weight, bias, gated, Format.INT8_BLOCKS)
    for digits, seen in ((3, hidden), (1, in_blocks(hidden, narrow))):
        expected = F.linear(seen, in_blocks(weight, 127, half_above), bias)
        expected = F.silu(expected[:, :half]) * expected[:, half:] if gated else expected
        ours = matrix(hidden, digits)
        assert error(ours, expected) < 1e-5
        with threads(3):
            assert torch.equal(matrix(hidden[rows // 2 :], digits), ours[rows // 2 :])


def test_blocks_take_as_many_bytes_as_q8_0(narrow):
    assert Matrix(randn(64, 96), None, format=Format.INT8_BLOCKS)._panels.nbytes == 64 * 3 * 34


def test_the_largest_bytes_do_not_overflow(narrow):
    module = linear(256, 32)
    module.weight.copy_(torch.tensor([1.0, -1.0]).repeat(16)[:, None].expand(-1, 256))
    hidden = torch.tensor([[1.0], [-1.0]]).expand(-1, 256)
    for product in (Chain([module]), lambda x: Matrix(module.weight, module.bias, format=Format.INT8_BLOCKS)(x, 1)):
        assert error(product(hidden), module(hidden)) < 1e-3


@pytest.mark.parametrize("pair", [(127, 0), (127, 127), (63.5, 63.5), (127, -127), (100, 27)], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_no_pair_of_weights_overflows_on_the_largest_activations(narrow, pair, sign):
    module, hidden = linear(66, 1), torch.ones(1, 66)
    module.weight.copy_(sign * torch.tensor([127, 0, *pair * 32]))
    hidden[0, 1] = 0  # so that all the others are the highest byte
    assert error(Chain([module])(hidden), module(hidden)) < 0.01


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf], ids=["nan", "-nan", "inf", "-inf"])
def test_what_is_not_a_number_spoils_its_own_row_only(narrow, value):
    module, hidden = linear(40, 8), randn(3, 40)
    hidden[0], hidden[1, 35] = 0, value
    for product in (Chain([module]), Matrix(module.weight, module.bias, format=Format.INT8_BLOCKS)):
        output = product(hidden)
        assert torch.equal(output[0], module.bias)
        assert output.isfinite().all(1).tolist() == [True, False, True]


@given(rows=st.integers(1, 110), inputs=st.integers(1, 100), outputs=st.integers(1, 70), offset=st.floats(-3, 3))
def test_channels_have_a_scale_per_output_and_per_token(narrow, rows, inputs, outputs, offset):
    module, hidden = (
        linear(inputs, outputs),
        (randn(1, rows, inputs)[0] + offset) * torch.logspace(-3, 3, rows)[:, None],
    )
    steps = module.weight.abs().amax(1, keepdim=True) / 127
    if narrow < 127:
        pairs = F.pad(module.weight, (0, inputs % 2)).unflatten(1, (-1, 2)).sum(2)
        steps = steps.maximum(pairs.abs().amax(1, keepdim=True) / 126)
    weight = (module.weight * (1 / steps)).round() * steps
    token_steps = (hidden.amax(1, keepdim=True).clamp(min=0) - hidden.amin(1, keepdim=True).clamp(max=0)) / 254
    ours = Chain([module])(hidden)
    # No input is further from its byte than half a step, or a whole one at the top of its range.
    bound = token_steps * weight.abs().sum(1) * 0.5 + token_steps * weight.abs().amax(1)
    assert ((ours - F.linear(hidden, weight, module.bias)).abs() <= bound + 1e-5).all()
    with threads(3):
        assert torch.equal(Chain([module])(hidden[rows // 2 :]), ours[rows // 2 :])


ACTIVATIONS = {Mode.GELU: F.gelu, Mode.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x), Mode.GATE: F.silu}


@pytest.mark.parametrize("mode", [Mode.GELU, Mode.QUICK_GELU], ids=lambda mode: mode.name)
def test_activations(narrow, mode):
    module = linear(1, 1)
    module.weight.fill_(1), module.bias.zero_()
    values = torch.cat([torch.linspace(-12, 12, 500), torch.tensor([-1e4, -100, 100, 1e4])])[:, None]
    torch.testing.assert_close(Chain([module], mode=mode)(values), ACTIVATIONS[mode](values), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("mode", ACTIVATIONS, ids=lambda mode: mode.name)
@pytest.mark.parametrize("centres", [True, False])
def test_a_whole_mlp(narrow, mode, centres):
    first, second = [linear(72, 107, seed) for seed in range(1 + (mode == Mode.GATE))], linear(107, 72)
    hidden, norm = 5 * randn(2, 61, 72) + 4, Norm(randn(72), randn(1, 72)[0] if centres else None, 20.0, centres)
    normed = F.layer_norm(hidden, [72], *norm[:3]) if centres else F.rms_norm(hidden, [72], norm.weight, norm.epsilon)
    inner = ACTIVATIONS[mode](first[0](normed)) * (first[1](normed) if mode == Mode.GATE else 1)
    assert error(Chain(first, norm, mode, second)(hidden), second(inner)) < 3 / 127


@given(heads=st.integers(1, 3), tokens=st.integers(1, 150), size=st.sampled_from([5, 16, 64, 72, 80, 256]))
def test_attention_in_8_bits(narrow, heads, tokens, size):
    # Real heads have a large part in common, which must not use up the bits.
    query, key, value = randn(3, 2, tokens, heads, size).transpose(2, 3) + 3 * randn(3, 1, heads, 1, size)
    bias, scale = randn(2, tokens), size**-0.5
    bias[1, 1:80] = torch.finfo(torch.float32).min
    expected = F.scaled_dot_product_attention(query, key, value, bias[:, None, None], scale=scale)
    ours = flash.int8_attention(query, key, value, scale, bias)
    assert (ours - expected).norm() < 0.015 * value.std(2, correction=0).norm() * tokens**0.5 + 1e-4
    assert error(flash.attention(query, key, value, scale, bias), expected) < 1e-5
    with threads(5):
        assert torch.equal(flash.int8_attention(query, key, value, scale, bias), ours)


@given(tokens=st.integers(2, 200), cut=st.floats(0, 0.99), window=st.integers(1, 300))
def test_a_prompts_attention_is_the_same_to_the_bit_however_it_is_cut(narrow, tokens, cut, window):
    query, (key, value) = randn(1, 6, tokens, 16), randn(2, 1, 2, tokens, 16)
    visible = torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - window)
    whole = flash.attention(query, key, value, 0.3, **({"causal": True} if window >= tokens else {"visible": visible}))
    assert error(whole, F.scaled_dot_product_attention(query, key, value, visible, scale=0.3, enable_gqa=True)) < 1e-5
    start = int(cut * tokens)
    rows, keys = slice(start, start + 7), slice(max(0, start - window + 1) // 16 * 16, start + 7)
    with threads(3):
        part = flash.attention(query[:, :, rows], key[:, :, keys], value[:, :, keys], 0.3, visible=visible[rows, keys])
    assert torch.equal(part, whole[:, :, rows])


def test_the_sampled_checksum_notices_any_row_or_column(narrow):
    weight = randn(300, 100)
    before = native.sampled_checksum([weight])
    for edited in (*weight, *weight.T):
        edited.neg_()
        assert native.sampled_checksum([weight]) != before
        edited.neg_()
    with threads(3):
        assert native.sampled_checksum([weight]) == before
