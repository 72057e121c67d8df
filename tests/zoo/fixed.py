"""Families that give every image the same number of tokens."""

import transformers as tf

from tests.zoo.kit import CROP, SQUARE, assemble, make, nested, recipe, words


def plain(kind, **changes):
    """LLaVA's layout."""
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return make(kind, assemble("Llava", words(image="<image>"), tf.CLIPImageProcessor(**CROP), **options), **changes)


@recipe()
def idefics2(kind):
    tokens = words("<fake_token_around_image>", "<image>", "<end_of_utterance>")
    images = tf.Idefics2ImageProcessor(size={"shortest_edge": 16, "longest_edge": 32})
    processor = assemble("Idefics2", tokens, images, "<image>", image_seq_len=8)
    perceiver = {"hidden_size": 64, "resampler_n_latents": 8, "resampler_n_heads": 4, "resampler_head_dim": 16}
    return make(kind, processor, nested, perceiver=perceiver, image_token_id=tokens.convert_tokens_to_ids("<image>"))


@recipe("blip-2")
def blip2(kind):
    tokens = words(bos=True)
    processor = assemble("Blip2", tokens, tf.BlipImageProcessor(**SQUARE), "", num_query_tokens=8)
    image = tokens.convert_tokens_to_ids("<image>")
    text = {"word_embed_proj_dim": 64}
    return make(kind, processor, most_images=1, text=text, num_query_tokens=8, image_token_index=image)
