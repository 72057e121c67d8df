"""Families that cut an image of any shape into a grid of patches, as Qwen2-VL does."""

import transformers as tf
from tokenizers import models, normalizers, pre_tokenizers

from tests.zoo.kit import LATENT, WINDOWS, assemble, make, marks, recipe, words

PIXELS = {"size": {"shortest_edge": 256, "longest_edge": 1280}, "patch_size": 4}
PADS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
QWEN = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>", **PADS}
BRACKETS = marks("image_start image_end image video_start video_end video")
GLM = BRACKETS | {"video_start": "<|begin_of_video|>", "video_end": "<|end_of_video|>"}
DEEPSTACK = {"deepstack_visual_indexes": [0, 1]}
WINDOWED = {"window_size": 16, "fullatt_block_indexes": [2]}
INDEXED = {"layer_types": ["linear_attention", "indexed_attention"] * 2}
MOSTLY_SPARSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}


def rope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [*sections], **more}}


def plain(kind, name="Qwen3VL", images="Qwen2VL", roles=QWEN, wrap=True, pixels=(), vision=(), **changes):
    """`roles` begins with the tokens before and after an image, which the chat template writes if `wrap` is set."""
    start, end, *_ = roles.values()
    images = getattr(tf, f"{images}ImageProcessor")(**PIXELS | dict(pixels))
    processor = assemble(name, words(**roles), images, start + roles["image"] + end if wrap else None)
    return make(kind, processor, vision={"patch_size": 4, **dict(vision)}, **changes)


@recipe("qwen3_vl_moe", "cosmos3_omni")
def qwen3(kind):
    return plain(kind, text=rope(4, 2, 2, mrope_interleaved=True), vision=DEEPSTACK)


@recipe("qwen3_5", "qwen3_5_moe")
def qwen3_5(kind):
    layers = {"layer_types": ["linear_attention", "full_attention"] * 2}
    return plain(kind, text=layers | rope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5))


@recipe("qwen4", "qwen4_exp", "qwen4_moe")
def qwen4(kind):
    text = INDEXED | rope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5)
    text |= {"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    text |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
    if kind != "qwen4":
        text |= {"ple_layer_ids": [3], "heads_per_ngram": 2, "ngram_vocab_size_base": 200, "split_ngram_parts": 2}
    return plain(kind, text=text)


@recipe("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")
def thinker(kind):
    roles = QWEN | {"vision_bos": QWEN["vision_start"], "vision_eos": QWEN["vision_end"]}
    roles |= marks("audio audio_bos audio_eos")
    name, vision = ("Qwen2_5Omni", WINDOWED) if kind.startswith("qwen2") else ("Qwen3OmniMoe", DEEPSTACK)
    specimen = plain(kind, name, roles=roles, text=rope(4, 2, 2), vision=vision)
    specimen.model.config.vision_start_token_id = specimen.processor.tokenizer.vision_start_token_id
    return specimen


@recipe()
def cohere_compass(kind):
    roles = {role: token.upper() for role, token in QWEN.items()}
    ropes = {"sliding_attention": rope(4, 2, 2)["rope_parameters"], "full_attention": None}
    text = WINDOWS | {"rope_parameters": ropes, "logit_scale": 0.9}
    return plain(kind, "CohereCompass", "CohereCompass", roles, text=text, vision=DEEPSTACK)


@recipe()
def cosmos3_edge(kind):
    specimen = plain(kind, "Cosmos3Edge", "Cosmos3Edge", text=rope(4, 2, 2), vision={"num_patches": 16})
    specimen.processor.return_mm_token_type_ids = True  # the model needs them
    return specimen


@recipe()
def dots3_note(kind):
    roles = QWEN | {"image": "<|imgpad|>", "audio": "<|audio_comp_pad|>"}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "v_head_dim": 16}
    sliding = heads | {"q_lora_rank": 32, "kv_lora_rank": 24, "qk_nope_head_dim": 8}
    text = LATENT | {f"swa_{name}": size for name, size in sliding.items()} | {"sliding_window": 12}
    vision = {"pyramid_num_routed": [-1, 4, 4], "moe_intermediate_size": 16, "adapter_in_dim": 32}
    audio = {"adapter_input_size": 32}
    return plain(
        kind, "Dots3Note", roles=roles, pixels={"temporal_patch_size": 1}, text=text, vision=vision, audio=audio
    )


@recipe()
def ernie4_5_vl_moe(kind):
    text = rope(3, 3, 2) | {"moe_intermediate_size": [32, 16]}
    return plain(kind, "Ernie4_5_VLMoe", "Ernie4_5_VLMoe", BRACKETS, text=text)


@recipe()
def exaone4_5(kind):
    return plain(kind, "Exaone4_5_", text=WINDOWS, vision=WINDOWED)


@recipe()
def llava_onevision1_5(kind):
    return plain(kind, "Exaone4_5_", pixels={"temporal_patch_size": 1})


@recipe()
def hyperclovax_vision_v2(kind):
    return plain(kind, "HyperCLOVAXVisionV2", vision=WINDOWED)


@recipe("glm4v", "glm4v_moe", "glm46v", "glmga", "glm_ocr")
def glm4(kind):
    name = "Glm4v" if kind.startswith("glm4v") else "Glm46V"
    text = rope(2, 3, 3) if kind == "glm_ocr" else rope(2, 1, 1, partial_rotary_factor=0.5)
    pixels = {"size": {"shortest_edge": 512, "longest_edge": 2560}}  # counted over two frames
    return plain(kind, name, "Glmga" if kind == "glmga" else name, GLM, pixels=pixels, text=text)


@recipe()
def glm5_next(kind):
    text = LATENT | INDEXED | MOSTLY_SPARSE | {"qk_rope_head_dim": 0, "index_kpool": 4}
    pixels = {"size": {"longest_edge": 1}, "min_image_tokens": 4, "max_image_tokens": 20}
    return plain(kind, "Glm5Next", "Glm5Next", GLM, pixels=pixels, text=text)


@recipe()
def hunyuan_vl(kind):
    ids = {"im_start_id": 5, "im_end_id": 6, "im_newline_id": 4}
    return plain(kind, "HunYuanVL", "HunYuanVL", BRACKETS, text=rope(2, 2, 2, 2), **ids)


@recipe()
def hy_v4_vl(kind):
    return plain(kind, "HYV4VL", "HYV4VL", text=rope(2, 1, 1))


@recipe()
def kimi_k25(kind):
    pixels = {"size": {"max_height": 16, "max_width": 16}, "max_patches": 64}
    return plain(kind, "Kimi_K25", "Kimi_K25", pixels=pixels, text=LATENT, projection_hidden_size=32)


@recipe()
def lfm3_vl(kind):
    return plain(kind, "Lfm3Vl", text={"layer_types": ["conv", "sliding_attention", "conv", "full_attention"]})


@recipe()
def minimax_m3_vl(kind):
    named = tf.MiniMaxM3VLProcessor
    roles = {role: getattr(named, f"{role.upper()}_TOKEN") for role in QWEN}
    text = {"layer_types": ["full_attention", "indexed_attention"] * 2, "rotary_dim": 8, "index_n_heads": 2}
    text |= MOSTLY_SPARSE | {"index_block_size": 4, "index_topk_blocks": 4}
    return plain(kind, "MiniMaxM3VL", "MiniMaxM3VL", roles, wrap=False, text=text)


@recipe("muse_glimmer", "muse_spark")
def muse(kind):
    roles = {"image_start": "<|image_start|>", "image_end": "<|image_end|>", "image": "<|patch|>", "video": "<|video|>"}
    name, changes = "MuseGlimmer", {}
    if kind == "muse_spark":
        name, changes = "MuseSpark", {"audio": {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_hidden_layers": 4}}
        roles["audio"] = "<|audio|>"
    changes |= {"pixels": {"size": None, "max_image_tokens": 20}, "out_hidden_size": 128}
    return plain(kind, name, "MuseGlimmer", roles, wrap=False, text={"output_multiplier": 0.9}, **changes)


@recipe()
def ovis2_5(kind):
    return plain(kind, "Ovis2_5", "Ovis2_5", BRACKETS, wrap=False, vision={"window_size": 16})


@recipe()
def paddleocr_vl(kind):
    return plain(kind, "PaddleOCRVL", "PaddleOCRVL", text=rope(2, 3, 3))


@recipe()
def video_llama_3(kind):
    return plain(kind, "VideoLlama3", "VideoLlama3", wrap=False, pixels={"merge_size": 2})


@recipe("mistral3", "mistral_large4", "lighton_ocr")
def pixtral(kind):
    tokens = words(image="[IMG]", image_break="[IMG_BREAK]", image_end="[IMG_END]")
    images = tf.PixtralImageProcessor(size={"longest_edge": 32}, patch_size={"height": 4, "width": 4})
    name = "LightOnOcr" if kind == "lighton_ocr" else "Pixtral"
    processor = assemble(name, tokens, images, patch_size=4, spatial_merge_size=2)
    text = LATENT | {"kv_source_layers": [0, 1, 1, 3]} if kind == "mistral_large4" else {}
    return make(kind, processor, text=text, vision={"patch_size": 4})


INKLING = {"layer_types": ["hybrid_sliding", "hybrid"] * 2, "rel_extent": 24, "log_scaling_n_floor": 16}


@recipe("inkling2", "inkling2_loop")
def inkling2(kind):
    images = tf.Inkling2ImageProcessor(size={"height": 16, "width": 16})
    processor = assemble("Inkling2", words(image="<image>"), images)
    text = INKLING | {"n_layers_per_attn_res_block": 1 if kind == "inkling2_loop" else 2}
    if kind == "inkling2_loop":
        text |= {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "loop_num_passes": 2, "loop_gate_rank": 8}
    return make(kind, processor, text=text)


@recipe()
def inkling_mm_model(kind):
    tokens = words(**marks("image audio"), image_bos="<|content_image|>", audio_bos="<|content_audio_input|>")
    images = tf.InklingImageProcessor(size={"height": 12, "width": 12})
    processor = assemble("Inkling", tokens, images, "<|content_image|><image>")
    text = INKLING | MOSTLY_SPARSE | {"logits_mup_width_multiplier": 1.5}
    return make(kind, processor, text=text, vision={"patch_size": 12})


@recipe()
def nemotron_h_omni(kind):
    name = "NemotronH_Omni_Reasoning_V3"
    tokens = words("<img>", "</img>", "<so_start>", "<so_end>", **marks("image video"), audio="<so_embedding>")
    images = getattr(tf, f"{name}ImageProcessor")(patch_size=8, min_num_patches=16, max_num_patches=64)
    text = {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"] * 2, "use_mamba_kernels": False}
    text |= {"ssm_state_size": 8, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "chunk_size": 16}
    return make(kind, assemble(name, tokens, images), text=text, vision={"max_img_size": 128}, vision_hidden_size=32)


@recipe()
def fuyu(kind):
    """Its processor drops the space that a SentencePiece tokenizer puts before the placeholders, which are words."""
    tokens, placeholders = words("<0x04>"), ["|SPEAKER|", "|NEWLINE|"]
    backend, first = tokens.backend_tokenizer, len(tokens)
    vocabulary = tokens.get_vocab() | {word: index for index, word in enumerate(placeholders, first)}
    backend.model = models.BPE(vocabulary, [], unk_token="<unk>", ignore_merges=True)
    backend.normalizer = normalizers.Prepend(" ")
    splits = [pre_tokenizers.Split(word, "isolated") for word in placeholders]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, backend.pre_tokenizer])
    images = tf.FuyuImageProcessor(size={"height": 48, "width": 72}, patch_size={"height": 12, "width": 12})
    specimen = make(kind, assemble("Fuyu", tokens, images, ""), most_images=1, patch_size=12, image_token_id=first)
    specimen.model.get_output_embeddings().weight.data[first:] = 0
    return specimen
