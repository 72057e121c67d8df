"""A tiny LLaVA whose tokenizer has every byte and some longer tokens, so that it can write JSON and any script."""

from functools import cache

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import mmdecode as mm
from tests.support import tiny

_MERGES = (
    '{ " | " : | " , | Ġ " | " } | Ġ {" | c a | ca t | Ġ cat | d o | do g | Ġ dog | e s | y es | Ġ yes | n o | Ġ no'
)
_MERGES += " | n a | m e | na me | t r | u e | tr ue | a b | Ġ a | e d | 1 2 | . Ċ"


def tokenizer():
    specials = ["<unk>", "<pad>", "<s>", "</s>", "<image>"]
    merges = [tuple(pair.split()) for pair in _MERGES.split("|")]
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    names = {"unk_token": "<unk>", "pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens={"image_token": "<image>"},
        **names,
    )


def build(**text):
    tokens = tokenizer()
    images = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor = tf.LlavaProcessor(images, tokens, 8, "default", tiny.template("<image>"), num_additional_image_tokens=1)
    config = tf.LlavaConfig(
        vision_config=tiny.vision_config(model_type="clip_vision_model"),
        # Like most real heads, this one is wider than its tokenizer.
        text_config=tiny.text_config(tokens, model_type="llama", vocab_size=len(tokens) + 3, **text),
        image_token_id=tokens.image_token_id,
    )
    with torch.random.fork_rng():
        return tiny.randomise(tf.LlavaForConditionalGeneration(config), tokens), processor


shared = cache(build)


def vlm():
    return mm.wrap(*shared())


def save(folder):
    for part in shared():
        part.save_pretrained(folder)
    return str(folder)
