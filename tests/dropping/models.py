"""Small models with enough layers and visual tokens for every schedule and window to matter."""

from functools import cache

import torch
import transformers as tf

from tests.support import tiny

DEPTH = 8


def llava(encoder="clip_vision_model", strategy="default", **changes):
    """A grid of 7 by 7, which leaves a rim outside the windows."""
    tokens = tiny.tokenizer(image_token="<image>")
    images = tf.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    extra = int(encoder == "clip_vision_model")
    processor = tf.LlavaProcessor(
        images, tokens, 4, strategy, tiny.template("<image>"), num_additional_image_tokens=extra
    )
    config = tf.LlavaConfig(
        vision_config=tiny.vision_config(model_type=encoder, image_size=28, patch_size=4),
        text_config=tiny.text_config(tokens, model_type="llama", num_hidden_layers=DEPTH),
        image_token_id=tokens.image_token_id,
        vision_feature_select_strategy=strategy,
        **changes,
    )
    return tf.LlavaForConditionalGeneration(config), processor


def idefics3():
    """Up to 3 by 3 tiles of 4 by 4 tokens."""
    small, processor = tiny.idefics3()
    small.config.vision_config.patch_size, small.config.text_config.num_hidden_layers = 4, DEPTH
    processor.image_seq_len, processor.image_processor.size = 16, tf.image_utils.SizeDict(longest_edge=96)
    return type(small)(small.config), processor


def qwen2_5_vl():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
    vision = {**sizes, "window_size": 16, "fullatt_block_indexes": [2]}
    rope = {"mrope_section": [2, 3, 3]}
    return tiny.qwen("Qwen2_5_VL", tf.Qwen2VLVideoProcessor, vision, rope, num_hidden_layers=DEPTH)


@cache
def build(family, attention="sdpa", **changes):
    with torch.random.fork_rng():
        model, processor = {kind.__name__: kind for kind in (llava, idefics3, qwen2_5_vl)}[family](**changes)
    model.set_attn_implementation(attention)
    return tiny.randomise(model, processor.tokenizer), processor
