"""Families that give every image the same number of tokens."""

import transformers as tf
from tokenizers.processors import TemplateProcessing

from tests.zoo.kit import CLIP, CROP, SAM, SQUARE, assemble, flat, make, marks, need_timm, nested, recipe, words


def plain(kind, **changes):
    """LLaVA's layout."""
    return make(kind, assemble("Llava", words(image="<image>"), tf.CLIPImageProcessor(**CROP), **CLIP), **changes)


@recipe()
def idefics2(kind):
    tokens = words("<fake_token_around_image>", "<image>", "<end_of_utterance>")
    images = tf.Idefics2ImageProcessor(size={"shortest_edge": 16, "longest_edge": 32})
    processor = assemble("Idefics2", tokens, images, "<image>", image_seq_len=8)
    perceiver = {"hidden_size": 64, "resampler_n_latents": 8, "resampler_n_heads": 4, "resampler_head_dim": 16}
    return make(kind, processor, nested, perceiver=perceiver, image_token_id=tokens.convert_tokens_to_ids("<image>"))


@recipe("blip-2")
def blip2(kind):
    tokens = words(bos=True)
    processor = assemble("Blip2", tokens, tf.BlipImageProcessor(**SQUARE), "", num_query_tokens=8)
    image = tokens.convert_tokens_to_ids("<image>")
    text = {"word_embed_proj_dim": 64}
    return make(kind, processor, most_images=1, text=text, image_token_index=image)


@recipe()
def vipllava(kind):
    return plain(kind, vision_feature_layer=[-2, 1])


@recipe()
def video_llava(kind):
    processor = assemble("VideoLlava", words(**marks("image video")), tf.VideoLlavaImageProcessor(**CROP), patch_size=8)
    return make(kind, processor)


@recipe()
def fast_vlm(kind):
    need_timm()
    images = tf.CLIPImageProcessor(size={"shortest_edge": 128}, crop_size={"height": 128, "width": 128})
    options = {"patch_size": 64, "vision_feature_select_strategy": "full"}
    tower = {"inference_mode": True, "layers": [1] * 5, "embed_dims": [8, 16, 32, 32, 32]}
    processor = assemble("Llava", words(image="<image>"), images, **options)
    return make(kind, processor, vision={"model_args": tower, "hidden_size": 64})


@recipe()
def deepseek_vl(kind):
    processor = assemble(
        "DeepseekVL", words(image="<image>"), tf.DeepseekVLImageProcessor(**SQUARE), num_image_tokens=16
    )
    return make(kind, processor, vision={"vision_use_head": False})


@recipe()
def deepseek_vl_hybrid(kind):
    images = tf.DeepseekVLHybridImageProcessor(**SQUARE, high_res_size=SQUARE["size"])
    processor = assemble("DeepseekVLHybrid", words(image="<image>"), images, num_image_tokens=16)
    return make(kind, processor, vision={"vision_use_head": False}, high_res_vision=SAM)


@recipe()
def got_ocr2(kind):
    tokens = words("<|im_start|>", "<|im_end|>", "<img>", "</img>", image="<imgpad>")
    processor = assemble("GotOcr2", tokens, tf.GotOcr2ImageProcessor(**SQUARE), "<img><imgpad></img>")
    processor.num_image_tokens = 4
    return make(kind, processor, most_images=1, vision=SAM)


@recipe()
def pp_chart2table(kind):
    images = tf.PPChart2TableImageProcessor(**SQUARE)
    return make(
        kind, assemble("PPChart2Table", words(image="<image>"), images, "<image>" * 4), most_images=1, vision=SAM
    )


@recipe()
def aria(kind):
    processor = assemble("Aria", words(image="<image>"), tf.AriaImageProcessor(), size_conversion={490: 8})
    processor.images_kwargs = {"max_image_size": 490}  # the smallest that it allows
    vision = {"image_size": 490, "patch_size": 35}
    return make(kind, processor, vision=vision, projector_patch_to_query_dict={196: 8})


@recipe()
def instructblipvideo(kind):
    """Its processor takes clips, so the specimen shows it each image as four frames."""
    tokens, frames = words(bos=True), tf.InstructBlipVideoVideoProcessor(**SQUARE)
    processor = tf.InstructBlipVideoProcessor(frames, tokens, words(), num_query_tokens=4)

    def lay_out(processor, questions):
        return flat(processor, [([[image] * 4 for image in images], text) for images, text in questions])

    changes = {"text": {"model_type": "llama"}, "video_token_index": tokens.convert_tokens_to_ids("<video>")}
    return make(kind, processor, lay_out, 1, num_query_tokens=4, **changes)


@recipe()
def idefics(kind):
    tokens = words("<fake_token_around_image>", "<image>")
    processor = assemble("Idefics", tokens, tf.IdeficsImageProcessor(**SQUARE), "")
    perceiver = {"resampler_n_latents": 8, "resampler_depth": 2, "resampler_n_heads": 2, "resampler_head_dim": 16}
    changes = {"use_resampler": True, "cross_layer_interval": 2, "qk_layer_norms": True}

    def lay_out(processor, questions):
        return processor(text=[[*images, text] for images, text in questions], padding=True, return_tensors="pt")

    return make(kind, processor, lay_out, perceiver=perceiver, **changes)


@recipe("kosmos-2")
def kosmos2(kind):
    processor = tf.Kosmos2Processor(tf.CLIPImageProcessor(**CROP), words(), num_patch_index_tokens=4)
    processor.num_image_tokens = 8
    return make(kind, processor, most_images=1, latent_query_num=8)


@recipe("kosmos-2.5")
def kosmos2_5(kind):
    images = tf.Kosmos2_5ImageProcessor(patch_size={"height": 4, "width": 4}, max_patches=32)
    processor = assemble("Kosmos2_5", words(**marks("boi eoi image")), images, "", num_image_tokens=8)
    processor.images_kwargs = {"max_patches": 32}
    vision = {"patch_embed_hidden_size": 48, "max_num_patches": 32}
    return make(kind, processor, most_images=1, vision=vision, latent_query_num=8)


@recipe()
def git(kind):
    return make(kind, assemble("Git", words(bos=True), tf.CLIPImageProcessor(**CROP), ""), most_images=1, gain=0.7)


@recipe()
def blip(kind):
    tokens = words()
    ends = [("<s>", 2), ("</s>", 3)]  # `generate` drops the last token
    tokens.backend_tokenizer.post_processor = TemplateProcessing("<s> $A </s>", special_tokens=ends)
    processor = assemble("Blip", tokens, tf.BlipImageProcessor(**SQUARE), "")
    return make(kind, processor, most_images=1, gain=0.7, text={"encoder_hidden_size": 32, "sep_token_id": 3})
