"""Families that cut an image into tiles."""

import transformers as tf

from tests.zoo.kit import SQUARE, WINDOWS, assemble, make, nested, recipe, words


@recipe()
def aya_vision(kind):
    tokens = words("<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>", "TILE_GLOBAL", "TILE_", image="<|IMG_PATCH|>")
    images = tf.GotOcr2ImageProcessor(**SQUARE, max_patches=4)
    processor = assemble("AyaVision", tokens, images, "<image>", patch_size=16, img_size=32)
    return make(kind, processor, text=WINDOWS | {"logit_scale": 0.9})


@recipe()
def lfm2_vl(kind):
    places = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]
    tokens = words("<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *places, image="<image>")
    counts = {"max_tiles": 4, "min_image_tokens": 4, "max_image_tokens": 12}
    images = tf.Lfm2VlImageProcessor(tile_size=16, encoder_patch_size=4, **counts)
    text = {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 8}
    vision = {"patch_size": 4, "num_patches": 16, "vision_use_head": False}
    return make(kind, assemble("Lfm2Vl", tokens, images), nested, text=text, vision=vision)


@recipe()
def llama4(kind):
    marks = ("<|image|>", "<|tile_x_separator|>", "<|tile_y_separator|>")
    tokens = words(*marks, boi="<|image_start|>", eoi="<|image_end|>", image="<|patch|>")
    processor = assemble("Llama4", tokens, tf.Llama4ImageProcessor(**SQUARE, max_patches=4), "<|image|>", patch_size=8)
    vision = {"intermediate_size": 128} | dict.fromkeys(
        ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 48
    )
    text = {"no_rope_layer_interval": 2, "interleave_moe_layer_step": 2, "floor_scale": 8}
    return make(kind, processor, text=text, vision=vision)


@recipe()
def mllama(kind):
    processor = assemble("Mllama", words("<|python_tag|>", image="<|image|>"), tf.MllamaImageProcessor(**SQUARE))
    vision = {"num_global_layers": 1, "intermediate_layers_indices": [1], "vision_output_dim": 64}
    return make(kind, processor, nested, text={"num_hidden_layers": 6, "cross_attention_layers": [1, 4]}, vision=vision)
