"""Models as users have them: wrapped, hooked, split, quantised, edited."""

import gc
import weakref

import peft
import pytest
import torch
from torch import nn
from transformers import AutoModelForImageTextToText

import mmdecode as mm
from mmdecode.runner.kernels import packing
from tests.support import tiny


def run(model, processor, runtime, **options):
    """Our tokens, after checking them against stock and which runtime ran."""
    batch = tiny.inputs(processor, tiny.QUESTIONS[:3])
    ours = mm.generate(model, **batch, max_new_tokens=12, return_dict_in_generate=True, **options)
    assert ours.stats[0].runtime.startswith(runtime)
    assert torch.equal(ours.sequences, model.generate(**batch, max_new_tokens=12))
    return ours.sequences.tolist()


def test_lora_wrapped_disabled_and_merged(family):
    model, processor = tiny.build(family)
    base = run(model, processor, "tuned")
    config = peft.LoraConfig(r=4, target_modules=r".*(text|language)_model.*(q|v|down)_proj", init_lora_weights=False)
    wrapped = peft.get_peft_model(model, config).eval()
    adapted = run(wrapped, processor, "portable", methods="ngram")
    assert adapted != base
    with wrapped.disable_adapter():
        assert run(wrapped, processor, "portable") == base
    assert run(wrapped.merge_and_unload(), processor, "tuned") == adapted


@pytest.mark.parametrize("part", ["", "self_attn", "mlp.down_proj"])
def test_hooks_run_and_see_their_own_module(part):
    model, processor = tiny.build("llava")
    base, module = run(model, processor, "tuned"), model.model.language_model.layers[1].get_submodule(part)

    def steer(hooked, arguments, output):
        assert hooked is module
        return (output[0] + 1, *output[1:]) if isinstance(output, tuple) else output + 1

    with module.register_forward_hook(steer):
        assert run(model, processor, "portable") != base
        with pytest.raises(mm.MMDecodeError, match="has hooks"):
            mm.generate(model, **tiny.inputs(processor), runtime="tuned")
    model(**tiny.inputs(processor), output_hidden_states=True)  # leaves transformers' own hooks behind
    assert run(model, processor, "tuned") == base


def test_hooks_and_patches_that_cannot_run_are_reported():
    model, processor = tiny.build("llava")
    batch = tiny.inputs(processor)
    with model.register_forward_hook(lambda *_: None), pytest.warns(UserWarning, match="do not run"):
        mm.generate(model, **batch, max_new_tokens=2)
    layer = model.model.language_model.layers[0]
    original = layer.forward
    layer.forward = lambda *arguments, **options: 2 * original(*arguments, **options)
    run(model, processor, "generic")
    with pytest.raises(mm.MMDecodeError, match="replaced `forward`"):
        mm.generate(model, **batch, max_new_tokens=2, runtime="portable")


def test_device_map_with_layers_offloaded_to_disk(tiny_folder, tmp_path):
    decoder = "model.language_model"
    places = {f"{decoder}.layers.{index}": "disk" if index % 2 else "cpu" for index in range(4)}
    places |= {f"{decoder}.{name}": "cpu" for name in ("norm", "rotary_emb")}
    places |= {f"{decoder}.embed_tokens": "disk", "lm_head": "disk", "model.vision_tower": "disk"}
    places |= {"model.multi_modal_projector": "cpu"}
    vlm = mm.load(tiny_folder, device_map=places, offload_folder=tmp_path)
    assert vlm.model.lm_head.weight.is_meta
    assert run(vlm.model, vlm.processor, "portable", methods="ngram") == run(*tiny.shared("llava"), "tuned")


class Int8Linear(nn.Linear):
    """Like bitsandbytes' layers: a subclass whose `weight` is not the matrix that it applies."""

    def __init__(self, source):
        super().__init__(source.in_features, source.out_features, bias=False)
        self.scale = source.weight.abs().max().item() / 7
        self.weight = nn.Parameter((source.weight / self.scale).round().to(torch.int8), requires_grad=False)

    def forward(self, hidden):
        return nn.functional.linear(hidden, self.weight.to(hidden.dtype) * self.scale)


def test_quantised_layers_run_as_they_are():
    model, processor = tiny.build("llava")
    base = run(model, processor, "tuned")
    for name, module in list(model.model.language_model.named_modules()):
        if type(module) is nn.Linear:
            model.model.language_model.set_submodule(name, Int8Linear(module))
    assert run(model, processor, "portable", methods="ngram") != base


@pytest.mark.parametrize("runtime", ["tuned", "portable"])
@pytest.mark.parametrize("attention", ["flash_attention_2", "eager"])
def test_the_decoders_attention_setting_does_not_matter(family, attention, runtime):
    model, processor = tiny.build(family)
    batch, options = tiny.inputs(processor, tiny.QUESTIONS), {"methods": "vcd+fastv+ngram:nodes=4", "seed": 0}
    expected = mm.generate(model, **batch, max_new_tokens=16, **options)
    config = model.get_decoder().config
    config._attn_implementation_internal = attention  # FlashAttention is not installed, so calling it would raise
    assert torch.equal(mm.generate(model, **batch, max_new_tokens=16, runtime=runtime, **options), expected)
    assert config._attn_implementation == attention


def test_weights_are_packed_once_and_again_after_any_change(tiny_folder):
    model = AutoModelForImageTextToText.from_pretrained(tiny_folder)
    processor, layers = tiny.shared("llava")[1], model.model.language_model.layers
    outputs = [run(model, processor, "tuned")]
    packs = [packing._packs[layer]["exact"][1] for layer in layers]
    edits = [
        lambda: layers[0].mlp.up_proj.weight.data[5, 7].add_(40),  # one value, with no version bump
        lambda: layers[0].self_attn.o_proj.weight.data.copy_(layers[0].self_attn.o_proj.weight.data.flip(0)),
        lambda: setattr(layers[0].input_layernorm, "weight", nn.Parameter(torch.full((64,), 3.0))),
        lambda: model.lm_head.weight.data.neg_(),
    ]
    for edit in edits:
        edit()
        outputs.append(run(model, processor, "tuned"))
        assert outputs[-1] != outputs[-2]
    assert [packing._packs[layer]["exact"][1] is pack for layer, pack in zip(layers, packs, strict=True)] == [
        False,
        True,
        True,
        True,
    ]


def test_packed_weights_die_with_the_model():
    model, processor = tiny.build("llava")
    run(model, processor, "tuned", methods="ngram")
    pack = weakref.ref(packing._packs[model.model.language_model.layers[0]]["exact"][1])
    del model
    gc.collect()
    assert pack() is None


@pytest.mark.parametrize("runtime", ["tuned", "portable"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.06), (torch.bfloat16, 0.5)], ids=str)
def test_half_precision(family, dtype, tolerance, runtime):
    model, processor = tiny.build(family)
    batch = tiny.inputs(processor, tiny.QUESTIONS).to(dtype)
    # One allowed token keeps both sides on the same text, whatever the rounding.
    options = {"max_new_tokens": 6, "prefix_allowed_tokens_fn": lambda row, ids: [30 + len(ids) % 5]}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    stock = model.to(dtype).generate(**batch, **options)
    ours = mm.generate(model, **batch, methods="vcd:alpha=0,beta=0+ngram", runtime=runtime, **options)
    torch.testing.assert_close(ours.logits, stock.logits, atol=tolerance, rtol=0)
