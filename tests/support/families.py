"""Tiny models of further families, configured as their published checkpoints are. Use them through `tiny`."""

import torch
import transformers as tf

from tests.support import tiny

SPARSE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3_VISION = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64, "num_position_embeddings": 36}


@tiny.relative
def qwen3_vl_moe():
    rope = {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {**QWEN3_VISION, "deepstack_visual_indexes": [0, 1]}
    return tiny.qwen("Qwen3VLMoe", tf.Qwen3VLVideoProcessor, vision, rope, "Qwen3VL", head_dim=16, **SPARSE)


def _hybrid(name, **text):
    """Three recurrent layers, then one with gated attention that rotates a part of each head."""
    rope = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes = {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    return tiny.qwen(name, tf.Qwen3VLVideoProcessor, QWEN3_VISION, rope, "Qwen3VL", **heads, **sizes, **text)


@tiny.relative
def qwen3_5():
    return _hybrid("Qwen3_5")


@tiny.relative
def qwen3_5_moe():
    return _hybrid("Qwen3_5Moe", shared_expert_intermediate_size=32, **SPARSE)


GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.6,
    "logits_scaling": 8.0,
}


@torch.no_grad()
def _offset_multipliers(model):
    """As training does. Otherwise the layers would hardly change the embeddings, and no fault in them would show."""
    for name, weight in model.named_parameters():
        if any(part in name for part in ("embed_tokens", "multi_modal_projector.linear_2")):
            weight.div_(GRANITE["embedding_multiplier"])
        elif any(part in name for part in ("o_proj", "down_proj")):
            weight.div_(GRANITE["residual_multiplier"])
        elif "lm_head" in name:
            weight.mul_(GRANITE["logits_scaling"])


tiny.CALIBRATIONS.update(granite_vision=_offset_multipliers, granite4_vision=_offset_multipliers)


def _granite_images():
    square = {"height": 32, "width": 32}
    return tf.LlavaNextImageProcessor(size=square, crop_size=square, image_grid_pinpoints=[[32, 32], *tiny.PINPOINTS])


@tiny.relative
def granite_vision():
    tokens, images = tiny.tokenizer(image_token="<image>"), _granite_images()
    processor = tf.LlavaNextProcessor(images, tokens, 8, "full", tiny.template("<image>"))
    config = tf.LlavaNextConfig(
        vision_config=tiny.vision_config(model_type="siglip_vision_model"),
        text_config=tiny.text_config(tokens, model_type="granite", **GRANITE),
        image_token_id=tokens.image_token_id,
        image_grid_pinpoints=images.image_grid_pinpoints,
        vision_feature_layer=[-3, -2, -1],
        vision_feature_select_strategy="full",
    )
    return tf.LlavaNextForConditionalGeneration(config), processor


@tiny.relative
def granite4_vision():
    """Features go in before layers 0, 1 and 3."""
    tokens, images, rate = tiny.tokenizer(image_token="<image>"), _granite_images(), {"downsample_rate": "1/2"}
    processor = tf.Granite4VisionProcessor(images, tokens, 8, "full", tiny.template("<image>"), **rate)
    sizes = {"hidden_size": 64, "encoder_hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 1}
    config = tf.Granite4VisionConfig(
        vision_config=tiny.vision_config(model_type="siglip_vision_model", hidden_size=64),
        text_config=tiny.text_config(tokens, **GRANITE),
        qformer_config={
            "model_type": "blip_2_qformer",
            "num_hidden_layers": 1,
            "cross_attention_frequency": 1,
            **sizes,
        },
        image_token_index=tokens.image_token_id,
        image_grid_pinpoints=images.image_grid_pinpoints,
        vision_feature_select_strategy="full",
        deepstack_layer_map=[[-3, 1], [-1, 0]],
        spatial_target_layers=[3],
        **rate,
    )
    return tf.Granite4VisionForConditionalGeneration(config), processor


def _pixtral(name, block, text, **settings):
    tokens = tiny.tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    patch = 16 // block
    images = tf.PixtralImageProcessor(size={"longest_edge": 256}, patch_size={"height": patch, "width": patch})
    processor = tf.PixtralProcessor(images, tokens, patch, block, tiny.template("[IMG]"))
    config = getattr(tf, f"{name}Config")(
        vision_config=tiny.vision_config(model_type="pixtral", image_size=256, patch_size=patch, head_dim=16),
        text_config=tiny.text_config(tokens, **{"model_type": "mistral", "sliding_window": None, **text}),
        image_token_index=processor.image_token_id,
        vision_feature_layer=-1,
        tie_word_embeddings=False,
        **settings,
    )
    return getattr(tf, f"{name}ForConditionalGeneration")(config), processor


@tiny.relative
def pixtral():
    return _pixtral("Llava", 1, {"head_dim": 24}, vision_feature_select_strategy="full")


@tiny.builder
def mistral3(**text):
    return _pixtral("Mistral3", 2, {"head_dim": 24, **text}, spatial_merge_size=2)


@tiny.relative
def ministral3(period=16):
    """Queries grow at every multiple of `period`, which is 16,384 in the published models."""
    yarn = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4096 / period, "mscale": 1.0, "mscale_all_dim": 1.0}
    rope = {**yarn, "original_max_position_embeddings": period, "llama_4_scaling_beta": 0.1}
    return mistral3(model_type="ministral3", rope_parameters=rope)


@tiny.relative
def fast_vlm():
    tokens = tiny.tokenizer(image_token="<image>")
    sizes = {"size": {"shortest_edge": 192}, "crop_size": {"height": 192, "width": 192}}
    images = tf.CLIPImageProcessor(**sizes, image_mean=[0.0] * 3, image_std=[1.0] * 3)
    processor = tf.LlavaProcessor(images, tokens, 64, "full", tiny.template("<image>"))
    stages = {"inference_mode": True, "layers": [1, 1, 1, 1, 2], "embed_dims": [4, 8, 16, 32, 64]}
    encoder = {"architecture": "fastvit_mci3", "do_pooling": True, "global_pool": "avg", "hidden_size": 128}
    config = tf.FastVlmConfig(
        vision_config={"model_type": "timm_wrapper", "model_args": stages, **encoder},
        text_config=tiny.text_config(tokens, model_type="qwen2"),
        image_token_index=tokens.image_token_id,
    )
    return tf.FastVlmForConditionalGeneration(config), processor


def _glm(config_of, model_of, processor_of, images_of=None, **text):
    """Half of each head is rotated."""
    marks = [f"<|{edge}_of_{kind}|>" for kind in ("image", "video") for edge in ("begin", "end")]
    tokens = tiny.tokenizer(*marks, "<|image|>", "<|video|>")
    sizes = {"size": {"shortest_edge": 512, "longest_edge": 2560}, "patch_size": 4}
    images = getattr(tf, f"{images_of or processor_of}ImageProcessor")(**sizes)
    videos = getattr(tf, f"{images_of or processor_of}VideoProcessor")(
        size={"shortest_edge": 512, "longest_edge": 10240}, patch_size=4
    )
    chat = tiny.template(*(f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video")))
    processor = getattr(tf, f"{processor_of}Processor")(images, tokens, videos, chat_template=chat)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    widths = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
    config = getattr(tf, f"{config_of}Config")(
        vision_config={**widths, "depth": 3, "num_heads": 2, "patch_size": 4, "image_size": 24},
        text_config=tiny.text_config(tokens, **{"rope_parameters": rope, **text}),
        image_start_token_id=4,
        image_end_token_id=5,
        video_start_token_id=6,
        video_end_token_id=7,
        image_token_id=8,
        video_token_id=9,
    )
    return getattr(tf, f"{model_of}ForConditionalGeneration")(config), processor


@tiny.relative
def glm4v():
    return _glm("Glm4v", "Glm4v", "Glm4v")


@tiny.relative
def glm4v_moe():
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return _glm("Glm4vMoe", "Glm4vMoe", "Glm4v", head_dim=16, **experts)


@tiny.relative
def glm46v():
    return _glm("Glm46V", "Glm46V", "Glm46V")


@tiny.relative
def glmga():
    return _glm("Glmga", "Glm46V", "Glm46V", "Glmga")


@tiny.relative
def glm_ocr():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    return _glm("GlmOcr", "GlmOcr", "Glm46V", head_dim=16, rope_parameters=rope)
