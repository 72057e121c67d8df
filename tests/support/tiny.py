"""Small random-weight models of the real transformers classes, with their real processor classes."""

import string
from functools import cache
from importlib import import_module

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tokenizers.processors import TemplateProcessing

import mmdecode as mm
from mmdecode.adapters import adapt
from mmdecode.speculative.checkpoint import Checkpoint, signature
from mmdecode.speculative.network import Network, Shape

BUILDERS = {}  # every test that goes through the families takes these
EVERY_BUILDER = {}  # with their relatives, which only `tests/adapters` and `tests/versions` take, to save time
CALIBRATIONS = {}  # what a family does to its random weights
NESTING = (tf.Idefics3Processor, tf.SmolVLMProcessor, tf.Gemma3Processor, tf.LlavaOnevisionProcessor)


def builder(function):
    BUILDERS[function.__name__] = function
    return relative(function)


def relative(function):
    EVERY_BUILDER[function.__name__] = function
    return function


def tokenizer(*specials, **named):
    """One token per character, after the special ones."""
    specials = ["<unk>", "<pad>", "<s>", "</s>", *specials, *named.values()]
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = letters.pre_tokenize_str(string.ascii_letters + string.digits + " \n.,:?!'")[0][0]
    backend = Tokenizer(models.BPE({t: i for i, t in enumerate([*specials, *alphabet])}, [], unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = letters, decoders.ByteLevel()
    backend.add_special_tokens(specials)
    names = {"unk_token": "<unk>", "pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens=named,
        **names,
    )


def template(image, video=""):
    return (
        "<s>{% for m in messages %}{{ m['role'][0] }}:{% for p in m['content'] %}"
        "{% if p['type'] == 'image' %}"
        + image
        + "{% elif p['type'] == 'video' %}"
        + video
        + "{% else %}{{ p['text'] }}{% endif %}"
        "{% endfor %}.{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )


def text_config(tokens, **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "max_position_embeddings": 4096}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    ids = {"vocab_size": len(tokens), "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
    return {**sizes, **heads, **ids, **changes}


def vision_config(**changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    return {**sizes, "image_size": 32, "patch_size": 8, **changes}


def randomise(model, tokens):
    """Weights large enough that every token depends on the image, the positions and the history."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            values = torch.randn(weight.shape, generator=generator)
            if weight.ndim > 1:
                weight.copy_(values * (1.0 if "embed_tokens" in name else 1.3 / weight[0].numel() ** 0.5))
            else:
                weight.copy_(0.1 * values + (0 if name.endswith("bias") else 1))
        head = model.get_output_embeddings().weight
        head.mul_(2)
        head[[index for index, token in tokens.added_tokens_decoder.items() if token.content != "</s>"]] = 0
    drawing = {"guidance_scale": 5} if model.config.model_type == "janus" else {}
    model.generation_config = tf.GenerationConfig(pad_token_id=1, bos_token_id=2, eos_token_id=3, **drawing)
    return model.eval()


@builder
def llava(**text):
    tokens = tokenizer(image_token="<image>")
    images = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor = tf.LlavaProcessor(images, tokens, 8, "default", template("<image>"), num_additional_image_tokens=1)
    config = tf.LlavaConfig(
        vision_config=vision_config(model_type="clip_vision_model"),
        text_config=text_config(tokens, **{"model_type": "llama", **text}),
        image_token_id=tokens.image_token_id,
    )
    return tf.LlavaForConditionalGeneration(config), processor


def _tiling(name):
    markers = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokens = tokenizer("<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *markers)
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    images = getattr(tf, f"{name}ImageProcessor")(**sizes)
    video = [tf.SmolVLMVideoProcessor(**sizes)] if name == "SmolVLM" else []
    processor = getattr(tf, f"{name}Processor")(images, tokens, *video, 4, template("<image>"))
    config = getattr(tf, f"{name}Config")(
        vision_config=vision_config(),
        text_config=text_config(tokens, model_type="llama"),
        image_token_id=tokens.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=1,
    )
    return getattr(tf, f"{name}ForConditionalGeneration")(config), processor


@builder
def idefics3():
    return _tiling("Idefics3")


@builder
def smolvlm():
    return _tiling("SmolVLM")


def qwen(name, videos, vision, rope, processor_of=None, **text):
    tokens = tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 256, "longest_edge": 1280}, patch_size=4)
    videos = videos(size={"shortest_edge": 256, "longest_edge": 10240}, patch_size=4)
    chat = template(*(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")))
    processor = getattr(tf, f"{processor_of or name}Processor")(images, tokens, videos, chat_template=chat)
    rope = {"rope_type": "default", "rope_theta": 100.0, **rope}
    config = getattr(tf, f"{name}Config")(
        vision_config={"depth": 3, "num_heads": 2, "patch_size": 4, **vision},
        text_config=text_config(tokens, rope_parameters=rope, **text),
        vision_start_token_id=4,
        vision_end_token_id=5,
        image_token_id=6,
        video_token_id=7,
    )
    return getattr(tf, f"{name}ForConditionalGeneration")(config), processor


@builder
def qwen2_5_vl():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
    vision = {**sizes, "window_size": 16, "fullatt_block_indexes": [2]}
    return qwen("Qwen2_5_VL", tf.Qwen2VLVideoProcessor, vision, {"mrope_section": [2, 3, 3]})


@builder
def qwen2_vl():
    vision = {"embed_dim": 32, "hidden_size": 64}
    return qwen("Qwen2VL", tf.Qwen2VLVideoProcessor, vision, {"mrope_section": [2, 3, 3]})


@builder
def qwen3_vl():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64, "num_position_embeddings": 36}
    rope = {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {**sizes, "deepstack_visual_indexes": [0, 1]}
    return qwen("Qwen3VL", tf.Qwen3VLVideoProcessor, vision, rope, head_dim=16)


PINPOINTS = [[32, 64], [64, 32], [64, 64], [32, 96]]


@builder
def llava_next():
    tokens = tokenizer(image_token="<image>")
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    images = tf.LlavaNextImageProcessor(**sizes, image_grid_pinpoints=PINPOINTS)
    processor = tf.LlavaNextProcessor(images, tokens, 8, "default", template("<image>"), num_additional_image_tokens=1)
    config = tf.LlavaNextConfig(
        vision_config=vision_config(model_type="clip_vision_model"),
        text_config=text_config(tokens, model_type="mistral", sliding_window=40),
        image_token_id=tokens.image_token_id,
        image_grid_pinpoints=PINPOINTS,
    )
    return tf.LlavaNextForConditionalGeneration(config), processor


@builder
def llava_onevision():
    tokens, most = tokenizer(image_token="<image>", video_token="<video>"), {"vision_aspect_ratio": "anyres_max_2"}
    images = tf.LlavaOnevisionImageProcessor(size={"height": 32, "width": 32}, image_grid_pinpoints=PINPOINTS)
    videos, chat = tf.LlavaOnevisionVideoProcessor(size={"height": 32, "width": 32}), template("<image>", "<video>")
    processor = tf.LlavaOnevisionProcessor(images, tokens, videos, 16, "full", chat, **most)
    config = tf.LlavaOnevisionConfig(
        vision_config=vision_config(model_type="siglip_vision_model", vision_use_head=False),
        text_config=text_config(tokens, model_type="qwen2"),
        image_token_id=tokens.image_token_id,
        video_token_id=tokens.video_token_id,
        image_grid_pinpoints=PINPOINTS,
        **most,
    )
    return tf.LlavaOnevisionForConditionalGeneration(config), processor


@builder
def internvl():
    named = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokens = tokenizer(**named, video_token="<video>")
    images = tf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=4)
    videos = tf.InternVLVideoProcessor(size={"height": 32, "width": 32})
    processor = tf.InternVLProcessor(images, tokens, videos, 4, template("<IMG_CONTEXT>", "<video>"))
    config = tf.InternVLConfig(
        vision_config=vision_config(),
        text_config=text_config(tokens, model_type="qwen3", head_dim=16),
        image_token_id=tokens.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    return tf.InternVLForConditionalGeneration(config), processor


@builder
def gemma3(window=12):
    tokens = tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    images = tf.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    processor = tf.Gemma3Processor(images, tokens, template("<start_of_image>"), 16)
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": window}
    config = tf.Gemma3Config(
        vision_config=vision_config(image_size=64, vision_use_head=False),
        text_config=text_config(tokens, head_dim=16, query_pre_attn_scalar=64, tie_word_embeddings=False, **layers),
        mm_tokens_per_image=16,
        boi_token_index=tokens.boi_token_id,
        eoi_token_index=tokens.eoi_token_id,
        image_token_index=tokens.image_token_id,
        tie_word_embeddings=False,
    )
    return tf.Gemma3ForConditionalGeneration(config), processor


@builder
def instructblip(**text):
    tokens, words = tokenizer(), tokenizer()
    tokens.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    processor = tf.InstructBlipProcessor(tf.BlipImageProcessor(size={"height": 32, "width": 32}), tokens, words, 8)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = tf.InstructBlipConfig(
        vision_config=vision_config(),
        qformer_config={**sizes, "vocab_size": len(words), "cross_attention_frequency": 1},
        text_config=text_config(tokens, **{"model_type": "llama", **text}),
        num_query_tokens=8,
        image_token_index=tokens.convert_tokens_to_ids("<image>"),
    )
    return tf.InstructBlipForConditionalGeneration(config), processor


@builder
def janus(**text):
    tokens = tokenizer(image_token="<image_placeholder>", boi_token="<begin_of_image>", eoi_token="<end_of_image>")
    tokens.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    images = tf.JanusImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    processor = tf.JanusProcessor(images, tokens, template("<image_placeholder>").removeprefix("<s>"))
    processor.num_image_tokens = 16  # the first releases take no such argument
    sizes = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "latent_channels": 8}
    config = tf.JanusConfig(
        text_config=text_config(tokens, model_type="llama", **text),
        vision_config=vision_config(projection_dim=64, num_image_tokens=16),
        vq_config={**sizes, "num_embeddings": 96, "projection_dim": 64, "image_token_embed_dim": 64},
        image_token_id=tokens.image_token_id,
        tie_word_embeddings=False,
    )
    return tf.JanusForConditionalGeneration(config), processor


FAMILIES = ("idefics3", "llava", "qwen2_5_vl")  # one of each kind: tiles, a fixed grid, three-axis positions


def build(family, **changes):
    """A fresh model and processor, which a test may change."""
    with torch.random.fork_rng():
        model, processor = EVERY_BUILDER[family](**changes)
    model = randomise(model, processor.tokenizer)
    if family in CALIBRATIONS:
        CALIBRATIONS[family](model)
    return model, processor


@cache
def shared(family):
    """One model and processor for all tests that leave them alone."""
    return build(family)


def vlm(family):
    return mm.wrap(*shared(family))


def save(family, folder):
    """A folder that `mm.load` and `--model` accept."""
    for part in shared(family):
        part.save_pretrained(folder)
    return str(folder)


def drafter(family, folder):
    """An untrained MSD drafter for that model."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = Network(Shape(64, 96, 4, 2, 16, 1e-5, 1e4))
    Checkpoint(network, signature(adapt(*shared(family))), torch.arange(20, 60)).save(folder)
    return str(folder)


def picture(seed, size=(48, 40)):
    patches = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.BILINEAR)


# Unequal images, unequal text, two images and none.
QUESTIONS = (
    ([picture(0)], "What is this?"),
    ([picture(1, (64, 24))], "Describe the picture in a good deal of detail."),
    ([picture(2, (20, 50)), picture(3)], "Same?"),
    ([], "Say something."),
)


def questions(family):
    """Those that the family takes."""
    return [pair for pair in QUESTIONS if family != "instructblip" or len(pair[0]) == 1]


def inputs(processor, questions=QUESTIONS[:1], **options):
    """The processor's left-padded batch for (images, text) pairs."""
    texts = [
        processor.apply_chat_template(
            [{"role": "user", "content": [*[{"type": "image"}] * len(images), {"type": "text", "text": text}]}],
            add_generation_prompt=True,
            tokenize=False,
        )
        if processor.chat_template
        else text
        for images, text in questions
    ]
    images = [own for own, _ in questions]
    if not isinstance(processor, NESTING):
        images = [image for own in images for image in own]
    images = images if any(own for own, _ in questions) else None
    return processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt", **options)


import_module("tests.support.families")  # last, since it builds on this module
