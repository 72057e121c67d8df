"""Families that turn an image into ids from a codebook."""

import transformers as tf

from tests.zoo.kit import CROP, assemble, extend, make, marks, recipe, words

CODES = 32
ENCODER = {"base_channels": 32, "channel_multiplier": [1] * 4, "num_res_blocks": 1, "embed_dim": 8}
ENCODER |= {"latent_channels": 8, "attn_resolutions": []}


@recipe()
def chameleon(kind):
    codes = [f"IMGIMG{''.join(chr(ord('A') + int(digit)) for digit in str(code))}Z" for code in range(CODES)]
    tokens = words(*codes, **marks("image boi eoi sep"))
    processor = assemble("Chameleon", tokens, tf.ChameleonImageProcessor(**CROP), image_seq_length=16)
    vq = ENCODER | {"num_embeddings": CODES, "resolution": 32}
    return make(kind, processor, vq=vq, vocabulary_map=tokens.get_vocab())


@recipe()
def emu3(kind):
    codes = [f"<|visual token {code:06}|>" for code in range(CODES)]
    tokens = words("<|extra_200|>", "*", *codes, **marks("image boi eoi image_wrapper eof"))
    processor = assemble("Emu3", tokens, tf.Emu3ImageProcessor(min_pixels=256, max_pixels=1280))
    processor.chat_template = processor.chat_template.removeprefix("<s>")
    return make(kind, processor, vq=ENCODER | {"codebook_size": CODES}, vocabulary_map=tokens.get_vocab())


@recipe()
def apertus1p5(kind):
    tokens = words("*", **marks("image boi eoi eol image_wrapper audio boa eoa"))
    first = extend(tokens, *[f"<code {code}>" for code in range(CODES + 4)])
    images = tf.Apertus1p5ImageProcessor(size={"min_pixels": 256, "max_pixels": 1280}, spatial_factor=8)
    return make(
        kind,
        assemble("Apertus1p5", tokens, images),
        text={"output_vocab_size": first},
        vision=ENCODER | {"codebook_size": CODES},
        audio={"codebook_size": 4, "codebook_dim": 32, "num_filters": 2, "num_lstm_layers": 1},
        image_token_offset=first,
        audio_token_offset=first + CODES,
    )
