"""The native kernels and the other packers against torch's own operators."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import mmdecode as mm
from mmdecode.runner.kernels import build, flash, linears, native
from mmdecode.runner.kernels.operators import FastOperators
from tests.conftest import unavailable
from tests.support import tiny


@pytest.fixture(scope="module")
def kernels():
    if native.library() is None:
        unavailable("the native kernels cannot be built here")


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@given(rows=st.integers(1, 210), inputs=st.integers(1, 70), outputs=st.integers(1, 100), biased=st.booleans())
def test_products_of_any_shape(kernels, dtype, rows, inputs, outputs, biased):
    weight, bias = randn(outputs, inputs).to(dtype).float(), randn(outputs) if biased else None
    hidden, matrix = randn(1, rows, inputs)[0], native.Matrix(weight, bias)
    torch.testing.assert_close(matrix(hidden), F.linear(hidden, weight, bias), atol=1e-4, rtol=1e-5)
    assert torch.equal(matrix(hidden)[-1:], matrix(hidden[-1:]))  # a row's bits do not depend on its neighbours


def test_weights_take_16_bits_only_where_that_is_exact(kernels):
    weight = randn(64, 64)
    sizes = [native.Matrix(weight.to(dtype).float(), None)._panels.nbytes for dtype in (torch.bfloat16, torch.float16)]
    assert sizes == [weight.nbytes // 2] * 2
    assert native.Matrix(weight, None)._panels.nbytes == weight.nbytes


@given(batch=st.integers(1, 2), heads=st.integers(1, 3), tokens=st.integers(1, 70), size=st.integers(1, 80))
def test_encoder_attention(kernels, batch, heads, tokens, size):
    query, key, value = 2 * randn(3, batch, heads, tokens, size)
    expected = F.scaled_dot_product_attention(query, key, value, scale=0.2)
    torch.testing.assert_close(flash.attention(query, key, value, 0.2), expected, atol=1e-4, rtol=1e-4)


@given(rows=st.integers(1, 9), vectors=st.integers(1, 5))
def test_the_norm(kernels, rows, vectors):
    hidden, weight = randn(16 * vectors, rows).T, randn(32 * vectors)[::2]
    torch.testing.assert_close(native.rms_norm(hidden, weight, 0.3), F.rms_norm(hidden, weight.shape, weight, 0.3))


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_any_number_of_threads_shares_out_a_layer(kernels, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_against_stock("tuned/native")
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [2, 7])
def test_any_number_of_threads_shares_out_the_encoder_operators(kernels, threads):
    query, key, value = randn(3, 1, 5, 37, 16)

    def results():
        return flash.attention(query, key, value, 0.2), native.gelu_tanh(query)

    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = results()
        torch.set_num_threads(threads)
        torch.testing.assert_close(results(), alone, atol=0, rtol=0)
    finally:
        torch.set_num_threads(before)


def test_the_kernel_reads_sequences_where_they_lie(kernels):
    vlm, pools = tiny.vlm("llava"), {}
    for runtime in ("tuned", "portable"):
        engine = mm.Engine(vlm, mm.EngineConfig(runtime=runtime))
        for text in "ABC":
            engine.add(vlm.request(None, text, min_new_tokens=8))
        engine.step()
        engine.step()
        pools[runtime] = len(engine.runner.cache.pools)
    assert pools == {"tuned": 3, "portable": 1}


def test_activations_hold_at_extreme_values(kernels):
    values = torch.cat([torch.linspace(-12, 12, 1020), torch.tensor([-1e4, -100, 100, 1e4])])
    torch.testing.assert_close(native.gelu_tanh(values), F.gelu(values, approximate="tanh"))
    gated = native.Matrix(torch.cat([torch.eye(32), torch.eye(32).flip(0)]), None, gated=True)
    rows = values.view(-1, 32)
    torch.testing.assert_close(gated(rows), F.silu(rows) * rows.flip(1))


def test_encoder_operators_leave_masked_attention_to_torch():
    query = randn(1, 4, 9, 16)
    calls = [{"is_causal": True}, {"attn_mask": randn(9, 9)}, {"attn_mask": None, "dropout_p": 0.0}]
    expected = [F.scaled_dot_product_attention(query, query, query, **options) for options in calls]
    with torch.no_grad(), FastOperators():
        ours = [F.scaled_dot_product_attention(query, query, query, **options) for options in calls]
    torch.testing.assert_close(ours, expected)


def check_against_stock(runtime, **text):
    model, processor = tiny.build("llava", **text)
    model.bfloat16().float()  # as a checkpoint saved in bfloat16 is
    batch = tiny.inputs(processor, tiny.QUESTIONS)
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "return_dict_in_generate": True, "output_logits": True}
    ours, stock = mm.generate(model, **batch, **options), model.generate(**batch, **options)
    assert ours.stats[0].runtime == runtime
    torch.testing.assert_close(ours.logits, stock.logits, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("kernel", ["native", "fbgemm", "onednn", "plain"])
def test_every_kernel_matches_stock(kernel, monkeypatch):
    if kernel != "plain" and not linears.works(kernel):
        unavailable(f"{kernel} is not available here")
    monkeypatch.setenv("MMDECODE_KERNEL", kernel)
    check_against_stock(f"tuned/{kernel}")


@pytest.mark.parametrize(
    "text",
    [
        {"model_type": "mistral", "sliding_window": 7},
        {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2},
        {"model_type": "qwen3", "head_dim": 128},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 64, "num_key_value_heads": 4},
        {"head_dim": 80, "num_key_value_heads": 1},
        {"hidden_size": 36, "intermediate_size": 50, "head_dim": 10},
    ],
    ids=str,
)
def test_decoder_variants(kernels, text):
    check_against_stock("tuned/native", **text)


@pytest.fixture
def fresh_probes():
    for probe in (native.library, linears.works):
        probe.cache_clear()
    yield
    for probe in (native.library, linears.works):
        probe.cache_clear()


def test_avx2_build(kernels, fresh_probes, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert native.library().mm_lanes() == 8
    check_against_stock("tuned/native", head_dim=64)
    query, key, value = randn(3, 1, 2, 37, 24)
    torch.testing.assert_close(
        flash.attention(query, key, value, 24**-0.5), F.scaled_dot_product_attention(query, key, value)
    )


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
def test_clang_build_on_several_threads(kernels, fresh_probes, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    monkeypatch.setattr(build, "_COMPILERS", ())
    test_any_number_of_threads_shares_out_a_layer(kernels, 3)


def test_a_machine_without_compiler_or_packed_operators(fresh_probes, monkeypatch, tmp_path):
    def missing(*arguments):
        raise RuntimeError("no such operator")

    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.ops.quantized, "linear_prepack_fp16", missing)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, *_: x.new_zeros(len(x), 40))  # wrong results
    check_against_stock("tuned/plain")
