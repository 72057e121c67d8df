"""The generic runner gives stock's results, and is chosen exactly where the loop over layers would not."""

import json

import pytest
import torch

import mmdecode as mm
from mmdecode.cli.commands import ask
from mmdecode.errors import UnsupportedError
from tests.support import slow, tiny

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SPARSE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOW = {"sliding_window": 12}
ALTERNATING = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}

UNUSUAL = {
    "granite": {"model_type": "granite", "embedding_multiplier": 12.0},
    "granitemoe": {"model_type": "granitemoe", "embedding_multiplier": 12.0, **EXPERTS},
    "attention sinks": {"model_type": "gpt_oss", "head_dim": 16, **EXPERTS, **WINDOW},
    "phi": {"model_type": "phi"},
    "gpt_neox": {"model_type": "gpt_neox"},
    "recurrent": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"] * 2},
    "soft-capping": {"model_type": "gemma2", "head_dim": 16, "attn_logit_softcapping": 1.0, **WINDOW},
    "llama4": {"model_type": "llama4_text", "head_dim": 16, "intermediate_size_mlp": 96, **EXPERTS},
    "stray window": WINDOW,
}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SCALED = {"rope_theta": 100.0, "factor": 4.0}
USUAL = {
    "gemma": {"model_type": "gemma", "head_dim": 16},
    "gemma2": {"model_type": "gemma2", "head_dim": 16, "attn_logit_softcapping": None, **WINDOW},
    "gemma3": {"model_type": "gemma3_text", "head_dim": 16, **ALTERNATING},
    "mistral": {"model_type": "mistral", **WINDOW},
    "ministral": {"model_type": "ministral", "head_dim": 16, **ALTERNATING},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, **ALTERNATING},
    "starcoder2": {"model_type": "starcoder2", **WINDOW},
    "olmo3": {"model_type": "olmo3", **ALTERNATING},
    "exaone4": {"model_type": "exaone4", **ALTERNATING},
    "phi3": {"model_type": "phi3", **WINDOW},
    "cohere": {"model_type": "cohere"},
    "cohere2": {"model_type": "cohere2", **ALTERNATING},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "qwen2_moe": {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 32, **SPARSE},
    "qwen3_moe": {"model_type": "qwen3_moe", **SPARSE},
    "mixtral": {"model_type": "mixtral", **EXPERTS},
    "ministral3": {"model_type": "ministral3", "head_dim": 16},
    "olmo": {"model_type": "olmo"},
    "olmo2": {"model_type": "olmo2"},
    "stablelm": {"model_type": "stablelm"},
    "smollm3": {"model_type": "smollm3"},
    "glm4": {"model_type": "glm4", "head_dim": 16},
    "deepseek_v3": {"model_type": "deepseek_v3", "num_key_value_heads": 4, **LATENT, **ROUTED},
    "yarn": {"rope_parameters": {"rope_type": "yarn", "original_max_position_embeddings": 1024, **SCALED}},
    "linear": {"rope_parameters": {"rope_type": "linear", **SCALED}},
    "biases and gelu": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "head_dim": 10},
}


def equals_stock(model, batch, runtime="auto", **options):
    """The name of the runtime that gave stock's tokens."""
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True, **options}
    stock, ours = model.generate(**batch, **options), mm.generate(model, **batch, runtime=runtime, **options)
    assert ours.sequences.tolist() == stock.sequences.tolist()
    torch.testing.assert_close(ours.logits[0], stock.logits[0], atol=2e-4, rtol=0)
    return ours.stats[0].runtime


def tokens(answers):
    return [answer.tokens for answer in answers]


@pytest.mark.parametrize("family", sorted(tiny.BUILDERS))
def test_every_family(family):
    model, processor = tiny.shared(family)
    assert equals_stock(model, tiny.inputs(processor, tiny.questions(family)), "generic") == "generic"
    equals_stock(model, tiny.inputs(processor, tiny.questions(family)[:2]), "generic", num_beams=2, max_new_tokens=4)

    vlm, options = tiny.vlm(family), {"max_new_tokens": 4, "temperature": 1.0, "seed": 0}
    asked = (tiny.picture(0), ["What is this?", "What is that?"])
    generic = vlm.ask_many(*asked, runtime="generic", **options)
    assert tokens(generic) == tokens(vlm.ask_many(*asked, **options))


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "qwen3_vl", "gemma3"])
def test_a_chat(family):
    chats = [tiny.vlm(family).chat(runtime=runtime, max_new_tokens=3) for runtime in ("generic", "auto")]
    for turn in [(tiny.picture(0), "What?"), (None, "Why?"), (tiny.picture(1), "And this?")]:
        assert chats[0].ask(*turn).tokens == chats[1].ask(*turn).tokens


def by_length(image, sentences):
    return [len(sentence) % 3 for sentence in sentences]


GUIDED = [
    mm.VCD(),
    mm.DeCo(),
    mm.DoLa(),
    mm.ICD(),
    mm.CODE(length=4),
    mm.DAMRO(),
    mm.ReVisiT(),
    mm.CLIPGuided(by_length, 2, 2),
]


@pytest.mark.parametrize("method", GUIDED, ids=lambda method: method.name)
@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_methods_give_what_they_give_on_the_layer_runner(family, method):
    vlm, options = tiny.vlm(family), {"methods": method, "max_new_tokens": 6, "seed": 0}
    assert (
        vlm.ask(*tiny.QUESTIONS[0], runtime="generic", **options).tokens
        == vlm.ask(*tiny.QUESTIONS[0], **options).tokens
    )


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_decoders_go_there_by_themselves(name):
    model, processor = tiny.build("llava", **UNUSUAL[name])
    assert equals_stock(model, tiny.inputs(processor, tiny.QUESTIONS[:2])) == "generic"
    equals_stock(model, tiny.inputs(processor), num_beams=2)

    vlm, questions = mm.wrap(model, processor), [(tiny.picture(0), text) for text in ("What is this?", "What now?")]
    for answer, (image, text) in zip(vlm.ask_many(questions, max_new_tokens=4), questions, strict=True):
        alone = tiny.inputs(processor, [([image], text)])
        assert [answer.tokens] == slow.new_tokens(model.generate(**alone, max_new_tokens=4), alone)
    assert vlm.ask(*questions[0], methods="vcd+deco", max_new_tokens=2).stats.runtime == "generic"
    with pytest.raises(UnsupportedError, match="must run on the generic runner"):
        vlm.ask(*questions[0], runtime="portable")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("multiplier", [12.0, 1.02])
def test_half_precision_does_not_hide_a_difference(dtype, multiplier):
    model, processor = tiny.build("llava", model_type="granite", embedding_multiplier=multiplier)
    assert mm.wrap(model.to(dtype), processor).ask(None, "Hi", max_new_tokens=1).stats.runtime == "generic"


@pytest.mark.parametrize("name", USUAL)
def test_usual_decoders_stay_on_the_layer_runner(name):
    model, processor = tiny.build("llava", **USUAL[name])
    assert equals_stock(model, tiny.inputs(processor, tiny.QUESTIONS[:2]), max_new_tokens=3) != "generic"
    for dtype in (torch.float16, torch.bfloat16):
        assert mm.Engine(mm.wrap(model.to(dtype), processor)).runner.runtime.name != "generic"


class Doubling(mm.Intervention):
    def edit_hidden(self, hidden, site):
        return 2 * hidden


@pytest.mark.parametrize("method", [mm.FastV(), mm.OPERA(), Doubling()], ids=lambda method: method.name)
def test_what_needs_the_layers_is_refused_by_name(method):
    with pytest.raises(UnsupportedError, match=f"{method.name} needs a runner .* generic"):
        tiny.vlm("llava").ask(tiny.picture(0), methods=method, runtime="generic")


def test_the_commands_add_no_drafter_there(tmp_path, capsys):
    model, processor = tiny.build("llava", **UNUSUAL["granite"])
    folder, photo, output = (str(tmp_path / name) for name in ("model", "photos/a.png", "out.jsonl"))
    for part in (model, processor):
        part.save_pretrained(folder)
    (tmp_path / "photos").mkdir()
    tiny.picture(0).save(photo)
    expected = mm.wrap(model, processor).ask(photo, max_new_tokens=4).text

    ask.command([photo], model=folder, max_new_tokens=4, as_json=True)
    asked = json.loads(capsys.readouterr().out)
    mm.run(tmp_path / "photos", output, model=folder, max_new_tokens=4, progress=False)
    ran = json.loads((tmp_path / "out.jsonl").read_text())
    assert asked["text"] == ran["answer"] == expected
    assert asked["stats"]["runtime"] == ran["stats"]["runtime"] == "generic"
