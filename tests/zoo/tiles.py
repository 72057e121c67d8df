"""Families that cut an image into tiles."""

import transformers as tf

from tests.support.tiny import PINPOINTS
from tests.zoo.grids import rope
from tests.zoo.kit import CLIP, CROP, SAM, SQUARE, WINDOWS, assemble, make, marks, need_timm, nested, recipe, words


@recipe()
def aya_vision(kind):
    tokens = words("<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>", "TILE_GLOBAL", "TILE_", image="<|IMG_PATCH|>")
    images = tf.GotOcr2ImageProcessor(**SQUARE, max_patches=4)
    processor = assemble("AyaVision", tokens, images, "<image>", patch_size=16, img_size=32)
    return make(kind, processor, text=WINDOWS | {"logit_scale": 0.9})


@recipe()
def lfm2_vl(kind):
    places = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]
    tokens = words("<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *places, image="<image>")
    counts = {"max_tiles": 4, "min_image_tokens": 4, "max_image_tokens": 12}
    images = tf.Lfm2VlImageProcessor(tile_size=16, encoder_patch_size=4, **counts)
    text = {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 8}
    vision = {"patch_size": 4, "num_patches": 16, "vision_use_head": False}
    return make(kind, assemble("Lfm2Vl", tokens, images), nested, text=text, vision=vision)


@recipe()
def llama4(kind):
    marks = ("<|image|>", "<|tile_x_separator|>", "<|tile_y_separator|>")
    tokens = words(*marks, boi="<|image_start|>", eoi="<|image_end|>", image="<|patch|>")
    processor = assemble("Llama4", tokens, tf.Llama4ImageProcessor(**SQUARE, max_patches=4), "<|image|>", patch_size=8)
    vision = {"intermediate_size": 128} | dict.fromkeys(
        ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 48
    )
    text = {"no_rope_layer_interval": 2, "interleave_moe_layer_step": 2, "floor_scale": 8}
    return make(kind, processor, text=text, vision=vision)


@recipe()
def mllama(kind):
    processor = assemble("Mllama", words("<|python_tag|>", image="<|image|>"), tf.MllamaImageProcessor(**SQUARE))
    vision = {"num_global_layers": 1, "intermediate_layers_indices": [1], "vision_output_dim": 64}
    return make(kind, processor, nested, text={"num_hidden_layers": 6, "cross_attention_layers": [1, 4]}, vision=vision)


@recipe()
def cohere2_vision(kind):
    images = tf.Cohere2VisionImageProcessor(**SQUARE, max_patches=4, patch_size=2)
    processor = assemble("Cohere2Vision", words(**marks("boi eoi image img_line_break")), images)
    return make(kind, processor, text=WINDOWS | {"logit_scale": 0.9}, alignment_intermediate_size=96)


@recipe()
def llava_next_video(kind):
    images = tf.LlavaNextImageProcessor(**CROP, image_grid_pinpoints=PINPOINTS)
    processor = assemble("LlavaNextVideo", words(**marks("image video")), images, **CLIP)
    return make(kind, processor, image_grid_pinpoints=PINPOINTS)


@recipe()
def granite4_vision(kind):
    images = tf.LlavaNextImageProcessor(**CROP, image_grid_pinpoints=PINPOINTS)
    processor = assemble("Granite4Vision", words(image="<image>"), images, **CLIP, downsample_rate="1/2")
    layers = {"deepstack_layer_map": [[-1, 0], [-2, 1]], "spatial_target_layers": [2, 3]}
    changes = {"text": {"attention_multiplier": 0.2}, "vision": {"hidden_size": 64}, "downsample_rate": "1/2"}
    return make(kind, processor, image_grid_pinpoints=PINPOINTS, **layers, **changes)


@recipe()
def granite_docling(kind):
    places = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    tokens = words("<fake_token_around_image>", "<global-img>", *places, image="<image>")
    images = tf.GraniteDoclingImageProcessor(**SQUARE, max_patches=4)
    processor = assemble("GraniteDocling", tokens, images, image_seq_len=4)
    text = {"embedding_multiplier": 1.2, "logits_scaling": 1.2, "residual_multiplier": 0.8, "attention_multiplier": 0.2}
    return make(kind, processor, nested, text=text, vision={"scale_factor": 2, "deepstack_visual_indexes": [0, 1]})


@recipe()
def qianfan_ocr(kind):
    tokens = words("<image>", **marks("start_image end_image context_image"))
    images = tf.GotOcr2ImageProcessor(**SQUARE, max_patches=4)
    processor = assemble("QianfanOCR", tokens, images, "<image>", image_seq_length=4)
    vision = {"image_size": [32, 32], "patch_size": [8, 8]}
    return make(kind, processor, vision=vision, image_token_id=tokens.context_image_token_id)


@recipe()
def ovis2(kind):
    indicators = [f"<IMG_{name}>" for name in ("START", "GRID", "COL", "ROW", "END")]
    tokens = words("<image>", *indicators, image="<IMG_ATOM>")
    images = tf.Ovis2ImageProcessor(**SQUARE, crop_to_patches=True, max_patches=4)
    processor = assemble("Ovis2", tokens, images, "<image>", image_seq_length=4)
    ids = tokens.convert_tokens_to_ids(indicators)
    return make(kind, processor, vision={"hidden_stride": 2}, visual_indicator_token_ids=ids)


@recipe()
def perception_lm(kind):
    need_timm()
    images = tf.PerceptionLMImageProcessor(**SQUARE, tile_size=32, max_num_tiles=4)
    processor = assemble("PerceptionLM", words(**marks("image video")), images, patch_size=8)
    tower = {"embed_dim": 32, "depth": 2, "num_heads": 2, "img_size": 32, "patch_size": 8, "ref_feat_shape": [4, 4]}
    vision = {"architecture": "vit_pe_lang_large_patch14_448", "model_args": tower}
    return make(kind, processor, vision=vision, projector_pooling_ratio=2)


@recipe()
def deepseek_ocr2(kind):
    """Every view takes 144 tokens, as the tower has that many queries."""
    images = tf.DeepseekOcr2ImageProcessor(size={"height": 48, "width": 48}, tile_size=48, max_patches=2)
    processor = assemble("DeepseekOcr2", words(image="<image>"), images, patch_size=1)
    sam = SAM | {"image_size": 48, "patch_size": 1, "downsample_channels": [16, 32], "global_attn_indexes": []}
    text = {"num_experts_per_tok": 2, "mlp_layer_types": ["dense", "sparse"] * 2}
    return make(kind, processor, text=text, vision={"sam": sam})


@recipe()
def unlimited_ocr(kind):
    images = tf.UnlimitedOcrImageProcessor(**SQUARE, tile_size=16, max_patches=4, maximum_pad_value=16)
    processor = assemble("UnlimitedOcr", words(image="<image>"), images, patch_size=4)
    return make(kind, processor, text={"sliding_window": 4}, vision={"sam": SAM | {"downsample_channels": [16, 32]}})


@recipe("minicpmv4_6", "minicpmv4_7", "minicpm_ocr")
def minicpm(kind):
    name = {"minicpmv4_6": "MiniCPMV4_6", "minicpmv4_7": "MiniCPMV4_7", "minicpm_ocr": "MiniCPMOcr"}[kind]
    tokens = words(**marks("image video image_start image_end slice_start slice_end image_id_start image_id_end"))
    images = getattr(tf, f"{name.replace('4_7', '4_6')}ImageProcessor")(
        scale_resolution=32, patch_size=4, max_slice_nums=4
    )
    videos = getattr(tf, f"{name.replace('4_7', '4_6')}VideoProcessor")()
    text = {"layer_types": ["linear_attention", "full_attention"] * 2}
    text |= rope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5)
    ids = {}
    if kind == "minicpmv4_7":
        roles = ("image_start", "image_end", "slice_start", "slice_end")
        ids = {f"{role}_id": getattr(tokens, f"{role}_token_id") for role in roles}
        ids["newline_id"] = tokens.encode("\n")[0]
    processor = assemble(name, tokens, images, video_processor=videos)
    return make(kind, processor, text=text, vision={"patch_size": 4, "insert_layer_id": 1}, insert_layer_id=1, **ids)


@recipe("molmo2", "molmo3")
def molmo(kind):
    roles = {"image_start": "<im_start>", "image_end": "<im_end>", "image_patch": "<im_patch>", "image_col": "<im_col>"}
    roles |= {"low_res_image_start": "<low_res_im_start>", "image_low_res": "<im_low>"}
    pointers = marks("point_patch point_subpatch point_location segmentation_mask center_patch")
    tokens = words(**roles, **pointers, **marks("image video frame_start frame_end"))
    images = tf.Molmo2ImageProcessor(**SQUARE, max_crops=4, overlap_margins=[1, 1], patch_size=8)
    changes = {"image_patch_id": tokens.image_patch_token_id}
    if kind == "molmo3":
        names = ("point_patch_id", "point_subpatch_id", "point_loc_id", "seg_mask_id", "center_patch_id")
        changes |= dict(zip(names, tokens.convert_tokens_to_ids([*pointers.values()]), strict=True))
        changes["image_low_res_id"] = tokens.image_low_res_token_id
        changes |= {"point_query_dims": [16, 16, 16], "subpatch_hidden_size": 16, "patch_position_embedding_size": 16}
    vision = {"image_size": [32, 32], "num_position_embeddings": 16}
    processor = assemble(kind.capitalize(), tokens, images)
    return make(kind, processor, nested, vision=vision, adapter={"vision_feature_layer": [2, 1]}, **changes)


@recipe()
def step3p7(kind):
    tokens = words("<patch_start>", "<patch_end>", "<patch_newline>", "<im_start>", "<im_end>", image="<im_patch>")
    images = tf.Step3p7ImageProcessor(size={"height": 48, "width": 48}, patch_size=32, vision_patch_size=4)
    text = WINDOWS | {"mlp_layer_types": ["dense", "sparse"] * 2}
    return make(kind, assemble("Step3p7", tokens, images), text=text, vision={"image_size": 48, "patch_size": 4})
