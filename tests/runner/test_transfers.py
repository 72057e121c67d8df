"""The forms that operations take on an accelerator, run on a CPU: what they send, read and ask of attention."""

import threading
from collections import Counter

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import mmdecode as mm
from mmdecode.checking import device as probes
from mmdecode.checking.report import Mismatch
from mmdecode.core import checksum, noise
from mmdecode.core.prompt import Visual
from mmdecode.runner import attention, decode, prefill
from mmdecode.runner.kernels import packing
from mmdecode.runner.stack import StackRuntime
from tests.runner.test_rope import DYNAMIC
from tests.support import tiny
from tests.support.plugins import Amplify

OPTIONS = {"max_new_tokens": 6, "eos_token_id": None, "seed": 0}
CPU = torch.device("cpu")


@pytest.fixture
def accelerate(monkeypatch):
    """A call after which every tensor claims to be on an accelerator."""
    monkeypatch.setenv("MMDECODE_KERNEL", "plain")
    return lambda: monkeypatch.setattr(torch.Tensor, "is_cpu", False)


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.attention = []  # the decoder's: query, keys, mask and options

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.counts[func.__name__] += 1
        if func is F.scaled_dot_product_attention and len(args) == 4:
            self.attention.append((args[0], args[1], args[3], kwargs))
        return func(*args, **(kwargs or {}))


def generate(family, questions=tiny.QUESTIONS[:1], **options):
    model, processor = tiny.shared(family)
    return mm.generate(model, **tiny.inputs(processor, questions), **{**OPTIONS, **options}).tolist()


def sent(monkeypatch, module):
    """The masks that a module sends to the device."""
    masks, send = [], module.send

    def noted(values, device):
        masks.extend([values] * (getattr(values, "dtype", None) == "bool"))
        return send(values, device)

    monkeypatch.setattr(module, "send", noted)
    return masks


def test_a_mask_never_comes_with_grouped_heads(accelerate):
    expected = generate("gemma3")
    accelerate()
    with Calls() as calls:
        assert generate("gemma3") == expected
    masked = [(query, keys, options) for query, keys, mask, options in calls.attention if mask is not None]
    assert any(query.shape[1] == 4 for query, _, _ in masked)  # of the prefill, where no head is folded
    assert all(query.shape[1] == keys.shape[1] and not options["enable_gqa"] for query, keys, options in masked)


def test_layers_share_a_prefills_masks(monkeypatch):
    masks = sent(monkeypatch, prefill)
    generate("gemma3")
    assert len(masks) == 2  # one for each window, in four layers
    masks.clear()
    generate("llava", methods=Amplify())
    assert len(masks) == len({mask.shape for mask in masks}) > 0


@pytest.mark.parametrize(
    ("family", "options", "hides"),
    [
        ("llava", {}, False),
        ("llava", {"methods": "vcd", "runtime": "portable"}, False),
        ("llava", {"questions": [tiny.QUESTIONS[0], ([tiny.picture(1)], "What is that here?")]}, True),
        ("llava", {"num_beams": 2}, True),
        ("llava_next", {}, True),
    ],
    ids=["one row", "branches", "unequal rows", "beams", "window"],
)
def test_a_step_has_a_mask_only_if_it_hides_something(family, options, hides, accelerate, monkeypatch):
    expected = generate(family, **options)
    accelerate()
    masks = sent(monkeypatch, decode)
    with Calls() as calls:
        assert generate(family, **options) == expected
    *_, mask, last = calls.attention[-1]
    assert (mask is not None, bool(masks), last["is_causal"]) == (hides, hides, False)


def test_cudnn_is_off_until_the_last_thread_leaves():
    enabled, inside, leave = torch.backends.cuda.cudnn_sdp_enabled, threading.Event(), threading.Event()

    def other():
        with attention.without_cudnn:
            inside.set()
            leave.wait(60)

    thread = threading.Thread(target=other)
    with pytest.raises(KeyError), attention.without_cudnn:
        assert not enabled()
        thread.start()
        inside.wait(60)
        raise KeyError
    during = enabled()
    leave.set()
    thread.join()
    assert (during, enabled()) == (False, True)


@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "MATH"])
def test_a_callers_choice_of_kernel_stands(backend):
    enabled, wanted = torch.backends.cuda.cudnn_sdp_enabled, backend == "CUDNN_ATTENTION"
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        with attention.without_cudnn:
            assert enabled() == wanted
        assert enabled() == wanted


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8], ids=str)
def test_an_images_key_is_made_on_its_device(dtype, accelerate, monkeypatch):
    accelerate()
    pixels = (torch.arange(3 * 111 * 111) % 251).view(3, 111, 111).to(dtype)
    changed = pixels.clone()
    changed[-1, -1, -1] += 1
    copied, cpu = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copied.append(tensor.nbytes) or cpu(tensor))
    images = (pixels, pixels.clone(), changed, pixels.flip(0), pixels.transpose(1, 2), pixels.view(111, 3, 111))
    first, same, *others = (Visual(own, 1).key for own in images)
    assert first == same and len({first, *others}) == 5
    assert 0 < max(copied) < pixels.nbytes / 500


def reads_per_step(**options):
    counts = []
    for tokens in (4, 8):
        with Calls() as calls:
            generate("llava", max_new_tokens=tokens, **options)
        counts.append(sum(calls.counts[name] for name in ("tolist", "item", "nonzero", "__bool__")))
    return (counts[1] - counts[0]) / 4


@pytest.mark.parametrize(
    ("plain", "options"),
    [
        ({"num_beams": 2}, {"methods": "opera:beams=2,candidates=2"}),
        ({"questions": tiny.QUESTIONS[:3]}, {"questions": tiny.QUESTIONS[:3], "methods": "revisit:beta=0.01"}),
    ],
    ids=["opera", "revisit"],
)
def test_a_method_adds_one_read_per_step(plain, options, accelerate):
    expected = generate("llava", **options)
    accelerate()
    assert generate("llava", **options) == expected
    assert reads_per_step(**options) == reads_per_step(**plain) + 1


@pytest.mark.parametrize("runtime", ["tuned", "portable"])
def test_dynamic_scaling_is_looked_up_until_it_begins(runtime, monkeypatch):
    model, processor = tiny.build("llava", rope_parameters=DYNAMIC, max_position_embeddings=64)
    batch, calls, rotary = tiny.inputs(processor), [], StackRuntime.rotary
    monkeypatch.setattr(StackRuntime, "rotary", lambda *given: calls.append(None) or rotary(*given))
    mm.generate(model, **batch, runtime=runtime, **OPTIONS)
    assert len(calls) == 2  # for the prompt, and for the table


def test_the_arithmetic_probes_pass_here():
    assert "wrap" in probes.arithmetic(CPU)


def test_the_arithmetic_probes_notice_each_fault(monkeypatch):
    answers = iter([torch.full((4,), 2**63 - 1), checksum.row_checksums(torch.ones(4, 2))])
    faults = [
        (noise, "_ROUNDS", ((30, 2**63 - 1), (27, 2**63 - 1)), "seeds"),
        (probes, "row_checksums", lambda values: next(answers), "taken for the same"),
        (probes, "read_with_indices", lambda scores, at: (scores.tolist(), at.float().long().tolist()), "beam search"),
    ]
    for owner, name, fault, complaint in faults:
        with monkeypatch.context() as patch, pytest.raises(Mismatch, match=complaint):
            patch.setattr(owner, name, fault)
            probes.arithmetic(CPU)


def test_packing_that_does_not_fit_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(packing, "available_memory", lambda: 1000)
    monkeypatch.setattr(packing, "best_kernel", lambda: "onednn")
    packing._say_unpacked.cache_clear()
    adapter = mm.wrap(*tiny.build("llava")).adapter
    assert [adapter.runtime().name for _ in range(2)] == ["tuned/plain"] * 2
    (record,) = (own for own in caplog.records if own.name == packing.__name__)
    assert record.levelname == "WARNING" and "does not fit in memory" in record.getMessage()
