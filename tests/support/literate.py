"""A tiny LLaVA whose tokenizer has every byte and some longer tokens, so that it can write JSON and any script."""

from functools import cache

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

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
    return _wrapped(backend, specials)


def byte_fallback_tokenizer():
    """Llama 2's kind: it adds a space before a text, and spells rare characters in byte tokens."""
    specials = ["<unk>", "<pad>", "<s>", "</s>", "<image>"]
    merges = [("▁", "i"), ("▁i", "s"), ("c", "a"), ("ca", "t"), ("▁", "cat")]
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = [*specials, *bytes_, "▁", *map(chr, range(33, 127)), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return _wrapped(backend, specials)


def _wrapped(backend, specials):
    backend.add_special_tokens(specials)
    names = {"unk_token": "<unk>", "pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens={"image_token": "<image>"},
        **names,
    )


def build(make_tokenizer=tokenizer, **text):
    tokens = make_tokenizer()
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
