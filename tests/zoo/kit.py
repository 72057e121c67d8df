"""What the recipes share."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import torch
import transformers as tf
from tokenizers.processors import TemplateProcessing

from tests.support import tiny
from tests.zoo.shrink import SPARE, shrink

RECIPES = {}
# With seed 0, these answers repeat themselves or stay the same for another image.
SEEDS = {"apertus1p5": 1, "blip": 2, "chameleon": 1, "llava": 1, "molmo2": 1, "qwen2_5_vl": 1, "qwen3_vl_moe": 1}
MOST_PARAMETERS = 20_000_000
SQUARE = {"size": {"height": 32, "width": 32}}
CROP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
CLIP = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
SAM = {"patch_size": 4, "window_size": 4, "global_attn_indexes": [1], "mlp_dim": 48}
LATENT = {"num_key_value_heads": 4}  # latent attention does not group its heads
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 12}


class Unbuildable(Exception):
    """Stock transformers cannot generate with this type here; the message says why."""


@dataclass
class Specimen:
    model: "tf.PreTrainedModel"
    processor: "tf.ProcessorMixin | None"
    lay_out: Callable
    most_images: int = 2  # 2 stands for "several"

    def inputs(self, questions=tiny.QUESTIONS[:1]):
        """The left-padded batch for (images, text) pairs."""
        batch = tf.BatchFeature(dict(self.lay_out(questions))).to(torch.float32)  # Llama 4's pixels are bfloat16
        return dict(batch)


def recipe(*kinds):
    """Register a function from a model type to its specimen, by default for the type that it is named after."""

    def register(function):
        RECIPES.update(dict.fromkeys(kinds or [function.__name__], function))
        return function

    return register


def words(*specials, bos=False, **roles):
    """A tokenizer. `image="<x>"` gives it an `image_token`, which the configuration's `image_token_id` follows."""
    tokens = tiny.tokenizer(SPARE, *specials, **{f"{role}_token": token for role, token in roles.items()})
    if bos:
        tokens.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    return tokens


def marks(roles):
    """A token for each of these roles, for processors that ask the tokenizer what it is called."""
    return {role: f"<{role}>" for role in roles.split()}


def extend(tokens, *specials, **roles):
    """Add special tokens after the letters, for models that tell them from text by their ids. Returns the first id."""
    first = len(tokens)
    tokens.add_tokens([*specials, *roles.values()], special_tokens=True)
    tokens._set_model_specific_special_tokens({f"{role}_token": token for role, token in roles.items()})
    return first


def need_timm():
    if not tf.utils.is_timm_available():
        raise Unbuildable("Its vision tower needs timm, which is not installed.")


def assemble(name, tokens, images, placeholder=None, **options):
    """The processor `name`, given idle video and audio parts if it needs them."""
    processor_class = getattr(tf, f"{name}Processor")
    parts = {"image_processor": images, "tokenizer": tokens}
    spares = {
        "video_processor": (f"{name}VideoProcessor", "Qwen2VLVideoProcessor"),
        "feature_extractor": (f"{name}AudioFeatureExtractor", f"{name}FeatureExtractor", "WhisperFeatureExtractor"),
    }
    for part, names in spares.items():
        if part in processor_class.get_attributes() and part not in options:
            parts[part] = next(getattr(tf, one) for one in names if hasattr(tf, one))()
    processor = processor_class(**parts, **options)
    if placeholder != "":
        processor.chat_template = tiny.template(placeholder or tokens.image_token)
    return processor


def prompts(processor, questions):
    if not processor.chat_template:
        return [text for _, text in questions]
    contents = [[*[{"type": "image"}] * len(images), {"type": "text", "text": text}] for images, text in questions]
    chats = [[{"role": "user", "content": content}] for content in contents]
    return [processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) for chat in chats]


def flat(processor, questions, **options):
    images = [image for own, _ in questions for image in own]
    return _call(processor, questions, images, options)


def nested(processor, questions, **options):
    return _call(processor, questions, [own for own, _ in questions], options)


def _call(processor, questions, images, options):
    images = images if any(own for own, _ in questions) else None
    texts = prompts(processor, questions)
    return processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt", **options)


def make(kind, processor, lay_out=flat, most_images=2, tokens=None, gain=1.3, **changes):
    """The specimen whose configuration is the shrunken default with these changes."""
    tokens = tokens or processor.tokenizer
    config = shrink(tf.CONFIG_MAPPING[kind], tokens, **changes)
    with torch.device("meta"):
        size = tf.AutoModelForImageTextToText.from_config(deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"{kind} still has {size:,} parameters")
    model = randomise(tf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32), tokens, gain)
    return Specimen(model, processor, partial(lay_out, processor), most_images)


@torch.no_grad()
def randomise(model, tokens, gain=1.3):
    """As `tiny.randomise`, but fit for experts, gates and decays too. No special token is ever the likeliest.

    Decoders that normalise after each block need a lower `gain`, or they forget which token they were given.
    """
    generator = torch.Generator().manual_seed(SEEDS.get(model.config.model_type, 0))
    scales = {
        table.weight: float(getattr(table, "embed_scale", getattr(owner, "embed_scale", 1)))
        for owner in model.modules()
        for name, table in owner.named_children()
        if name in ("embed_tokens", "embeddings", "word_embeddings", "shared") and isinstance(table, torch.nn.Embedding)
    }
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            continue
        values = torch.randn(weight.shape, generator=generator)
        if weight in scales:
            weight.copy_(values * 2 / scales[weight])
        elif name.endswith("A_log"):
            weight.copy_(0.5 * values - 2)  # a long memory
        elif weight.ndim > 1:
            stacked = weight.ndim == 3 and "expert" in name
            weight.copy_(values * gain / (weight.shape[-1] if stacked else weight[0].numel()) ** 0.5)
        else:
            weight.copy_(0.1 * values + (0 if name.endswith("bias") else 1))
    speakers = [module for module in model.modules() if hasattr(module, "generate")]
    head = next(filter(None, (speaker.get_output_embeddings() for speaker in speakers))).weight
    head.mul_(2)
    head[[index for index in range(len(head)) if index >= len(tokens)]] = 0
    head[[index for index in tokens.added_tokens_decoder if index < len(head)]] = 0
    start = {"decoder_start_token_id": 2} if model.config.is_encoder_decoder else {}
    model.generation_config = type(model.generation_config)(pad_token_id=1, bos_token_id=2, eos_token_id=3, **start)
    return model.eval()


@recipe("gemma3", "idefics3", "instructblip", "internvl", "janus", "llava", "llava_next", "llava_onevision")
@recipe("qwen2_5_vl", "qwen2_vl", "qwen3_vl", "smolvlm")
def borrowed(kind):
    model, processor = tiny.BUILDERS[kind]()
    model = randomise(model, processor.tokenizer)
    return Specimen(model, processor, partial(tiny.inputs, processor), 1 if kind == "instructblip" else 2)
