"""Encoder-decoders, and the types that are not chat models."""

import torch
import transformers as tf

from tests.zoo.kit import CROP, SAM, SQUARE, Unbuildable, assemble, make, recipe, words


@recipe()
def florence2(kind):
    images = tf.CLIPImageProcessor(**CROP)
    images.image_seq_length = 17
    processor = assemble("Florence2", words(image="<image>"), images, "")
    stages = {"depths": [1, 1], "patch_size": [7, 3], "patch_stride": [4, 2], "patch_padding": [3, 1]}
    widths = {"embed_dim": [16, 32], "num_heads": [2, 2], "num_groups": [2, 2], "patch_prenorm": [False, True]}
    return make(kind, processor, most_images=1, gain=0.7, vision={**stages, **widths, "window_size": 4})


def pictures(images):
    """The layout of a model that takes an image and no prompt."""
    return lambda _, questions: images([own[0] for own, _ in questions], return_tensors="pt")


@recipe()
def pix2struct(kind):
    images = tf.Pix2StructImageProcessor(patch_size={"height": 4, "width": 4}, max_patches=32)
    vision = {"hidden_size": 64, "patch_embed_hidden_size": 48, "seq_len": 32}
    return make(kind, None, pictures(images), 1, words(), vision=vision)


@recipe()
def pp_formulanet(kind):
    vision = SAM | {"decoder_hidden_size": 64, "post_conv_in_channels": 8}
    vision |= {"post_conv_mid_channels": 16, "post_conv_out_channels": 16}
    return make(kind, None, pictures(tf.BlipImageProcessor(**SQUARE)), 1, words(), vision=vision)


@recipe("vision-encoder-decoder")
def vision_encoder_decoder(kind):
    decoder = {"model_type": "trocr", "is_decoder": True, "add_cross_attention": True}
    images = tf.ViTImageProcessor(**SQUARE)
    return make(kind, None, pictures(images), 1, words(), gain=0.7, encoder={"model_type": "vit"}, decoder=decoder)


@recipe()
def udop(kind):
    tokens, images = words(), tf.ViTImageProcessor(**SQUARE)

    def lay_out(_, questions):
        batch = tokens([text for _, text in questions], padding=True, return_tensors="pt")
        return {**batch, **pictures(images)(None, questions), "bbox": torch.zeros(*batch.input_ids.shape, 4)}

    return make(kind, None, lay_out, 1, tokens, gain=0.7, image_size=32, patch_size=8)


@recipe()
def mistral4(kind):
    raise Unbuildable("It is a language model with no image input, although transformers lists it here.")


@recipe()
def evolla(kind):
    raise Unbuildable("It reads proteins, not images, although transformers lists it here.")


@recipe("pi0", "pi05")
def robot(kind):
    raise Unbuildable("It predicts a robot's actions, not text, and has no `generate`.")
