"""Gemma and its relatives."""

from copy import deepcopy

import transformers as tf

from tests.zoo.kit import SQUARE, WINDOWS, assemble, extend, make, marks, need_timm, nested, recipe, words

SHARING = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
}
EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
PATCHES = {"patch_size": 4, "pooling_kernel_size": 2}


@recipe()
def paligemma(kind):
    images = tf.SiglipImageProcessor(**SQUARE)
    images.image_seq_length = 16
    processor = assemble("PaliGemma", words(image="<image>"), images)
    processor.chat_template = processor.chat_template.removeprefix("<s>")  # the processor puts it after the images
    return make(kind, processor, nested)


@recipe()
def gemma3n(kind):
    need_timm()
    tokens = words(**marks("boi boa"))
    first = extend(tokens, **marks("eoi image eoa audio"))
    processor = assemble("Gemma3n", tokens, tf.SiglipImageProcessor(**SQUARE), image_seq_length=16)
    stages = [[{"block_type": "cn", "kernel_size": 3, "out_chs": 8, "stride": 2, "act_layer": None}] for _ in "ab"]
    tower = {"block_args": stages, "stem_size": 8, "msfa_output_resolution": 4}
    specimen = make(
        kind,
        processor,
        nested,
        text={**SHARING, "laurel_rank": 8, "activation_sparsity_pattern": [0.5, 0.5, 0.0, 0.0, 0.0, 0.0]},
        vision={"hidden_size": 2048, "vocab_offset": first, "vocab_size": 2, "model_args": deepcopy(tower)},
        audio={"vocab_offset": first + 2, "vocab_size": 2, "conf_num_hidden_layers": 1},
        vision_soft_tokens_per_image=16,
    )
    specimen.model.config.vision_config.model_args = tower  # timm uses up the one that it is given
    return specimen


def fourth(kind, name, text, vision, **changes):
    images = getattr(tf, f"{name}ImageProcessor")(**PATCHES, max_soft_tokens=70)  # the fewest that it allows
    processor = assemble(name, words(**marks("boi eoi image boa eoa audio"), video="<|video|>"), images)
    text = {"global_head_dim": 32, "use_bidirectional_attention": "vision", "final_logit_softcapping": 30.0, **text}
    return make(kind, processor, nested, text=text, vision=PATCHES | vision, **changes)


@recipe()
def gemma4(kind):
    return fourth(kind, "Gemma4", SHARING | EXPERTS | {"enable_moe_block": True}, {"position_embedding_size": 64})


@recipe()
def gemma4_unified(kind):
    text = WINDOWS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    return fourth(kind, "Gemma4Unified", text, {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 80})


@recipe()
def diffusion_gemma(kind):
    """It denoises a random canvas, so its output follows the global seed."""
    specimen = fourth(kind, "Gemma4", WINDOWS | EXPERTS, {"position_embedding_size": 64}, canvas_length=8)
    specimen.model.generation_config.max_denoising_steps = 4
    return specimen


def third():
    tokens = words(**marks("boi eoi image"))
    return assemble("Gemma3", tokens, tf.Gemma3ImageProcessor(**SQUARE), "<boi>", image_seq_length=4)


@recipe()
def shieldgemma2(kind):
    """With Gemma 3's processor, since its own replaces the question by safety policies."""
    return make(kind, third(), nested, text=WINDOWS, vision={"vision_use_head": False}, mm_tokens_per_image=4)


@recipe()
def t5gemma2(kind):
    encoder = {"text": WINDOWS, "vision": {"vision_use_head": False}, "mm_tokens_per_image": 4}
    return make(kind, third(), nested, encoder=encoder, decoder=WINDOWS)
