"""Whatever a user does to a model that changes stock's tokens changes ours alike, or is refused."""

import copy
from functools import wraps

import peft
import pytest
import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations import sdpa_attention
from transformers.masking_utils import sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

import mmdecode as mm
from mmdecode.errors import UnsupportedError
from mmdecode.runner.kernels import linears, packing
from tests.support import slow, tiny

QUESTIONS = [(tiny.picture(0), "What is this?"), (tiny.picture(0), "Describe it in detail.")]
LENGTH = 6
VECTOR = 3 * torch.randn(64, generator=torch.Generator().manual_seed(0))


def stock(model, processor):
    """Each question alone, so that no change sees padding."""
    batches = [tiny.inputs(processor, [([image], text)]) for image, text in QUESTIONS]
    return [slow.new_tokens(model.generate(**batch, max_new_tokens=LENGTH), batch)[0] for batch in batches]


def ours(model, processor):
    """The tokens and the runtime, with a batch, a shared image and the drafter that the commands add."""
    answers = mm.wrap(model, processor).ask_many(QUESTIONS, max_new_tokens=LENGTH, draft=True)
    return [answer.tokens for answer in answers], answers[0].stats.runtime.partition("/")[0]


@pytest.fixture(scope="module")
def unchanged():
    return stock(*tiny.shared("llava"))


@pytest.fixture
def fresh():
    model, processor = tiny.shared("llava")
    return copy.deepcopy(model), processor


def part(model, name=""):
    return model.get_decoder().get_submodule(name)


def around(patch, owner, name, before=lambda options: options, after=lambda result: result):
    original = getattr(owner, name)

    @wraps(original)
    def patched(*arguments, **options):
        return after(original(*arguments, **before(options)))

    patch.setattr(owner, name, patched)


def shifted(hidden):
    return hidden + VECTOR


def last_shifted(hidden):
    return torch.cat([hidden[:, :-1], shifted(hidden[:, -1:])], 1)


def on_output(name, edit):
    return lambda model, patch: part(model, name).register_forward_hook(lambda module, given, output: edit(output))


def edited(field, edit):
    def apply(output):
        output[field] = edit(output[field])
        return output

    return apply


def sharper(attend):
    return lambda module, query, *rest, **options: attend(module, 4 * query, *rest, **options)


def registered_attention(model, patch):
    AttentionInterface.register("sharper", sharper(sdpa_attention.sdpa_attention_forward))
    AttentionMaskInterface.register("sharper", sdpa_mask)
    model.set_attn_implementation({"text_config": "sharper"})


def eager_attention(model, patch):
    model.set_attn_implementation({"text_config": "eager"})
    patch.setattr(llama, "eager_attention_forward", sharper(llama.eager_attention_forward))


def torch_attention(model, patch):
    attend = nn.functional.scaled_dot_product_attention
    patch.setattr(
        nn.functional,
        "scaled_dot_product_attention",
        lambda query, *rest, **options: attend(4 * query, *rest, **options),
    )


def without_the_image(mask):
    """Only long texts are affected, as with any code that knows where the image is."""
    mask = mask.clone()
    mask[..., 20:, 3:19] = -1e9
    return mask


def mask_hook(name):
    def hook(module, arguments, options):
        return arguments, {**options, "attention_mask": without_the_image(options["attention_mask"])}

    def change(model, patch):
        model.set_attn_implementation({"text_config": "eager"})
        part(model, name).register_forward_pre_hook(hook, with_kwargs=True)

    return change


def mask_builder(model, patch):
    model.set_attn_implementation({"text_config": "eager"})
    around(patch, llama, "create_causal_mask", after=without_the_image)


def mask_in_a_patched_layer(model, patch):
    def before(options):
        mask = options.get("attention_mask")
        return options if mask is None else {**options, "attention_mask": without_the_image(mask)}

    model.set_attn_implementation({"text_config": "eager"})
    around(patch, llama.LlamaAttention, "forward", before)


def on_image_places(hidden):
    if hidden.shape[1] > 19:
        hidden = hidden.clone()
        hidden[:, 3:19] = 0
    return hidden


class AfterThreeSteps:
    """Steers from the third generated token on."""

    def __init__(self):
        self.steps = 0

    def __call__(self, module, given, output):
        self.steps = self.steps + 1 if output.shape[1] == 1 else 0
        return shifted(output) if self.steps >= 3 else output


class Steered(nn.Module):
    def __init__(self, inner, edit):
        super().__init__()
        self.inner, self.edit = inner, edit

    def forward(self, *arguments, **options):
        return self.edit(self.inner(*arguments, **options))


def wrapped(name, edit):
    return lambda model, patch: part(model).set_submodule(name, Steered(part(model, name), edit))


def on_class(name, after):
    return lambda model, patch: around(patch, type(part(model, name)), "forward", after=after)


def on_instance(name, after):
    return lambda model, patch: around(patch, part(model, name), "forward", after=after)


def swapped(pair):
    return pair[::-1]


def rolled(logits):
    return logits.roll(1, -1)


def global_hook(model, patch):
    layer = part(model, "layers.1")
    return nn.modules.module.register_module_forward_hook(
        lambda module, given, output: last_shifted(output) if module is layer else None
    )


# What each change is, and whether it can stay on the layer runner and so keep drafters and droppers.
TOKENWISE = {
    "class of an mlp": on_class("layers.0.mlp", shifted),
    "class of a layer": on_class("layers.0", shifted),
    "class of the norms": on_class("norm", shifted),
    "class of the rotary module": on_class("rotary_emb", swapped),
    "an mlp": on_instance("layers.1.mlp", shifted),
    "a linear layer": on_instance("layers.1.mlp.down_proj", shifted),
    "the embedding": on_instance("embed_tokens", shifted),
    "the final norm": on_instance("norm", shifted),
    "the rotary module": on_instance("rotary_emb", swapped),
    "apply_rotary_pos_emb": lambda model, patch: around(
        patch, llama, "apply_rotary_pos_emb", after=lambda p: (-p[0], p[1])
    ),
    "rotate_half": lambda model, patch: around(patch, llama, "rotate_half", after=torch.neg),
    "hook on a layer": on_output("layers.1", shifted),
    "hook on the embedding": on_output("embed_tokens", shifted),
    "hook on the final norm": on_output("norm", shifted),
    "wrapper around an mlp": wrapped("layers.1.mlp", shifted),
    "fewer layers": lambda model, patch: setattr(model.config.text_config, "num_hidden_layers", 2),
    "bfloat16 embeddings": lambda model, patch: part(model, "embed_tokens").bfloat16().weight.data.neg_(),
}
OTHERS = {
    "class of the decoder": on_class("", edited("last_hidden_state", shifted)),
    "the decoder": on_instance("", edited("last_hidden_state", shifted)),
    "class of the model": lambda model, patch: around(patch, type(model), "forward", after=edited("logits", rolled)),
    "the model": lambda model, patch: around(patch, model, "forward", after=edited("logits", rolled)),
    "hook on the decoder": on_output("", edited("last_hidden_state", shifted)),
    "hook on the model": lambda model, patch: model.register_forward_hook(
        lambda *call: edited("logits", rolled)(call[2])
    ),
    "registered attention": registered_attention,
    "replaced sdpa": lambda model, patch: patch.setitem(
        ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", sharper(sdpa_attention.sdpa_attention_forward)
    ),
    "eager attention": eager_attention,
    "torch's attention": torch_attention,
    "mask hook on attention": mask_hook("layers.1.self_attn"),
    "mask hook on a layer": mask_hook("layers.1"),
    "mask hook on the decoder's builder": mask_builder,
    "mask in a patched class": mask_in_a_patched_layer,
    "last token": on_output("layers.1", last_shifted),
    "last token, by a global hook": global_hook,
    "last token of a linear layer": on_output("layers.1.mlp.down_proj", last_shifted),
    "last token, by a patched linear layer": on_instance("layers.1.mlp.down_proj", last_shifted),
    "last token, by a wrapper": wrapped("layers.1.mlp", last_shifted),
    "last token of the final norm": on_output("norm", last_shifted),
    "last token of the embedding": on_output("embed_tokens", last_shifted),
    "only while decoding": on_output("layers.1", lambda hidden: shifted(hidden) if hidden.shape[1] == 1 else hidden),
    "only the prompt": on_output("layers.1", lambda hidden: shifted(hidden) if hidden.shape[1] > 1 else hidden),
    "only the image's places": on_output("layers.1", on_image_places),
    "wrapper around a layer": wrapped("layers.1", shifted),
}


@pytest.mark.parametrize("name", [*TOKENWISE, *OTHERS])
def test_a_change_after_first_use_gives_stocks_tokens(name, fresh, unchanged, monkeypatch, request):
    mm.wrap(*fresh).ask(None, "Hi", max_new_tokens=1)
    handle = {**TOKENWISE, **OTHERS}[name](fresh[0], monkeypatch)
    if hasattr(handle, "remove"):
        request.addfinalizer(handle.remove)
    expected = stock(*fresh)
    assert expected != unchanged
    tokens, runtime = ours(*fresh)
    assert tokens == expected
    assert (runtime == "generic") == (name in OTHERS)


def test_a_hook_that_counts_steps_sees_stocks_steps(fresh, unchanged):
    part(fresh[0], "layers.1").register_forward_hook(AfterThreeSteps())
    answers = mm.wrap(*fresh).ask_many(QUESTIONS, max_new_tokens=LENGTH, draft=True, batch_size=1)
    assert [answer.tokens for answer in answers] == stock(*fresh) != unchanged


def test_a_refusal_names_the_slot_to_use_instead(fresh):
    OTHERS["last token"](fresh[0], None)
    with pytest.raises(UnsupportedError, match=r"NGram needs .* mm\.Intervention"):
        mm.wrap(*fresh).ask(*QUESTIONS[0], methods="ngram")


class Recorder:
    def __init__(self):
        self.seen = []

    def hook(self, module, given, output):
        self.seen.append(output.shape[1])


class RecordingModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def hook(self, module, given, output):
        self.seen.append(output.shape[1])


def record_in_a_closure(layer):
    seen = {"layers": [[]]}
    layer.register_forward_hook(lambda module, given, output: seen["layers"][0].append(output.shape[1]))
    return seen["layers"][0]


def record_in(kind):
    def install(layer):
        recorder = kind()
        layer.register_forward_hook(recorder.hook)
        return recorder.seen

    return install


def record_on_the_module(layer):
    layer.seen = []
    layer.register_forward_hook(lambda module, given, output: module.seen.append(output.shape[1]))
    return layer.seen


def record_in_a_patch(layer):
    seen, forward = [], layer.mlp.forward
    layer.mlp.forward = lambda hidden: seen.append(hidden.shape[1]) or forward(hidden)
    return seen


@pytest.mark.parametrize(
    "install",
    [record_in_a_closure, record_in(Recorder), record_in(RecordingModule), record_on_the_module, record_in_a_patch],
)
def test_code_that_only_records_sees_the_request_and_nothing_else(install, fresh, unchanged):
    seen = install(part(fresh[0], "layers.1"))
    answer = mm.wrap(*fresh).ask(*QUESTIONS[0], max_new_tokens=LENGTH)
    assert (answer.tokens, answer.stats.runtime) == (unchanged[0], "portable")
    assert seen == [answer.stats.prompt_tokens, *[1] * (LENGTH - 1)]


def test_a_hook_that_only_reads_keywords_keeps_drafters_and_droppers(fresh):
    options = {"methods": "fastv+ngram", "max_new_tokens": LENGTH}
    expected, seen = mm.wrap(*fresh).ask(*QUESTIONS[0], **options).tokens, []
    part(fresh[0], "layers.1.self_attn").register_forward_pre_hook(
        lambda module, arguments, keywords: seen.append(keywords["hidden_states"].norm()), with_kwargs=True
    )
    assert mm.wrap(*fresh).ask(*QUESTIONS[0], **options).tokens == expected
    assert seen


def test_activated_lora_is_refused(fresh):
    config = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5], target_modules=["down_proj"])
    with pytest.raises(UnsupportedError, match="activated LoRA"):
        ours(peft.get_peft_model(fresh[0], config), fresh[1])


def roll(weight, columns):
    weight.data.copy_(weight.data.roll(columns, 1))


@pytest.mark.parametrize("kernel", ["native", "fbgemm", "onednn", "plain"])
def test_edits_after_first_use_reach_every_kernel(kernel, fresh, unchanged, monkeypatch):
    if kernel != linears.PLAIN and not linears.works(kernel):
        pytest.skip(f"no {kernel} kernel here")
    monkeypatch.setattr(packing, "best_kernel", lambda: kernel)
    model, layer = fresh[0], part(fresh[0], "layers.0")
    edits = [
        lambda: roll(layer.self_attn.o_proj.weight, 16),
        lambda: roll(model.lm_head.weight, 2),
        lambda: setattr(layer.self_attn, "scaling", 1.0),
        lambda: [
            setattr(norm, "variance_epsilon", 9.0) for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        ],
        lambda: setattr(layer.input_layernorm, "variance_epsilon", 1e-6),
        lambda: setattr(layer.post_attention_layernorm, "variance_epsilon", 1e-6),
        lambda: setattr(layer.mlp.down_proj, "bias", nn.Parameter(VECTOR.clone())),
    ]
    before = ours(*fresh)[0]
    for edit in edits:
        edit()
        expected = stock(*fresh)
        assert expected != before
        assert (before := ours(*fresh)[0]) == expected
