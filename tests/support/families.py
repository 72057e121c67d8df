"""Tiny models of further families, configured as their published checkpoints are. Use them through `tiny`."""

import transformers as tf

from tests.support import tiny

SPARSE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3_VISION = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64, "num_position_embeddings": 36}


@tiny.relative
def qwen3_vl_moe():
    rope = {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {**QWEN3_VISION, "deepstack_visual_indexes": [0, 1]}
    return tiny.qwen("Qwen3VLMoe", tf.Qwen3VLVideoProcessor(), vision, rope, "Qwen3VL", head_dim=16, **SPARSE)


def _hybrid(name, **text):
    """Three recurrent layers, then one with gated attention that rotates a part of each head."""
    rope = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes = {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    return tiny.qwen(name, tf.Qwen3VLVideoProcessor(), QWEN3_VISION, rope, "Qwen3VL", **heads, **sizes, **text)


@tiny.relative
def qwen3_5():
    return _hybrid("Qwen3_5")


@tiny.relative
def qwen3_5_moe():
    return _hybrid("Qwen3_5Moe", shared_expert_intermediate_size=32, **SPARSE)
