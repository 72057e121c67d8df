"""Encoder-decoders, and the types that are not chat models."""

import transformers as tf

from tests.zoo.kit import CROP, assemble, make, recipe, words


@recipe()
def florence2(kind):
    images = tf.CLIPImageProcessor(**CROP)
    images.image_seq_length = 17
    processor = assemble("Florence2", words(image="<image>"), images, "")
    stages = {"depths": [1, 1], "patch_size": [7, 3], "patch_stride": [4, 2], "patch_padding": [3, 1]}
    widths = {"embed_dim": [16, 32], "num_heads": [2, 2], "num_groups": [2, 2], "patch_prenorm": [False, True]}
    return make(kind, processor, most_images=1, vision={**stages, **widths, "window_size": 4})
