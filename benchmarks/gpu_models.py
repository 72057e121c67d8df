"""Models of real shapes with random weights in bfloat16, and prompts for them. Nothing is downloaded."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as tf
from torch import Tensor

_GPU = "cuda"
_TEXT_TOKENS, _IMAGE_AT = 30, 5
_SMALL_TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}


@dataclass(frozen=True)
class Subject:
    model: Any
    image_ids: list[int]  # what stands for one image in a prompt
    images: Callable[[Tensor], dict[str, Tensor]]  # from a batch's ids, the processor's other outputs

    def batch(self, rows: int) -> dict[str, Tensor]:
        text = torch.randint(3, 900, (rows, _TEXT_TOKENS))
        image = torch.tensor(self.image_ids).expand(rows, -1)
        ids = torch.cat([text[:, :_IMAGE_AT], image, text[:, _IMAGE_AT:]], 1)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **self.images(ids)}
        return {name: values.to(self.model.device) for name, values in inputs.items()}


def _build(config: Any, small: bool) -> Any:
    with torch.device("cpu" if small else _GPU):
        model = tf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config = tf.GenerationConfig(pad_token_id=0)  # with no end token, every answer is as long
    return model


def llava(small: bool) -> Subject:
    """LLaVA-1.5-7B, whose sizes are transformers' defaults. An image is 576 tokens."""
    vocabulary, side = (1064, 56) if small else (32064, 336)
    text = tf.LlamaConfig(vocab_size=vocabulary, max_position_embeddings=4096, **(_SMALL_TEXT if small else {}))
    config = tf.LlavaConfig(text_config=text, image_token_id=vocabulary - 64)
    if small:
        config.vision_config.update({**_SMALL_TEXT, "num_hidden_layers": 2, "image_size": side})

    def images(ids: Tensor) -> dict[str, Tensor]:
        return {"pixel_values": torch.randn(len(ids), 3, side, side, dtype=torch.bfloat16)}

    return Subject(_build(config, small), [config.image_token_id] * (side // 14) ** 2, images)


def qwen(small: bool) -> Subject:
    """Qwen2.5-VL-3B, with an image of 672 pixels a side, which is 576 tokens too."""
    vocabulary, patches = (1064, 8) if small else (151936, 48)
    text = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "num_attention_heads": 16}
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "depth": 32, "num_heads": 16}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3] if small else [16, 24, 24]}
    if small:
        text, vision = _SMALL_TEXT, {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}
    start, end, image, video = range(vocabulary - 4, vocabulary)
    tokens = {"vocab_size": vocabulary, "bos_token_id": 1, "eos_token_id": 2}
    config = tf.Qwen2_5_VLConfig(
        text_config={**text, **tokens, "num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={**vision, "out_hidden_size": text["hidden_size"]},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
        tie_word_embeddings=True,
    )
    model = _build(config, small)

    def images(ids: Tensor) -> dict[str, Tensor]:
        inputs = {
            "pixel_values": torch.randn(len(ids) * patches**2, 3 * 2 * 14 * 14, dtype=torch.bfloat16),
            "image_grid_thw": torch.tensor([[1, patches, patches]] * len(ids)),
        }
        if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
            inputs["mm_token_type_ids"] = (ids == image).long()
        return inputs

    return Subject(model, [start, *[image] * (patches // 2) ** 2, end], images)


SUBJECTS = {"LLaVA-1.5-7B": llava, "Qwen2.5-VL-3B": qwen}
