"""Gemma and its relatives."""

from copy import deepcopy

import transformers as tf

from tests.zoo.kit import SQUARE, WINDOWS, Unbuildable, assemble, make, nested, recipe, words

SHARING = {"num_hidden_layers": 6, "layer_types": WINDOWS["layer_types"][:2] * 3, "num_kv_shared_layers": 2}
MARKS = {role: f"<{role}>" for role in ("boi", "boa", "eoi", "image", "eoa", "audio")}


@recipe()
def paligemma(kind):
    images = tf.SiglipImageProcessor(**SQUARE)
    images.image_seq_length = 16
    processor = assemble("PaliGemma", words(image="<image>"), images)
    processor.chat_template = processor.chat_template.removeprefix("<s>")  # the processor puts it after the images
    return make(kind, processor, nested)


@recipe()
def gemma3n(kind):
    if not tf.utils.is_timm_available():
        raise Unbuildable("Its vision tower needs timm, which is not installed.")
    tokens = words(boi="<boi>", boa="<boa>")
    first = len(tokens)  # the image tokens follow the text's, and the audio tokens come last
    for role in ("eoi", "image", "eoa", "audio"):
        tokens._set_model_specific_special_tokens({f"{role}_token": MARKS[role]})
        tokens.add_tokens([MARKS[role]], special_tokens=True)
    processor = assemble("Gemma3n", tokens, tf.SiglipImageProcessor(**SQUARE), image_seq_length=16)
    stages = [[{"block_type": "cn", "kernel_size": 3, "out_chs": 8, "stride": 2, "act_layer": None}] for _ in "ab"]
    tower = {"block_args": stages, "stem_size": 8, "msfa_output_resolution": 4}
    specimen = make(
        kind,
        processor,
        nested,
        text={**SHARING, "laurel_rank": 8, "activation_sparsity_pattern": [0.5, 0.5, 0.0, 0.0, 0.0, 0.0]},
        vision={"hidden_size": 2048, "vocab_offset": first, "vocab_size": 2, "model_args": deepcopy(tower)},
        audio={"vocab_offset": first + 2, "vocab_size": 2, "conf_num_hidden_layers": 1},
        vision_soft_tokens_per_image=16,
    )
    specimen.model.config.vision_config.model_args = tower  # timm uses up the one that it is given
    return specimen


@recipe()
def gemma4(kind):
    images = tf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2)
    processor = assemble("Gemma4", words(**MARKS, video="<|video|>"), images)
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    text = {"global_head_dim": 32, "use_bidirectional_attention": "vision", "final_logit_softcapping": 30.0}
    vision = {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 64}
    return make(kind, processor, nested, text=SHARING | experts | text, vision=vision)
