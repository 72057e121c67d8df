"""The decoder and the image encoder of a loaded SmolVLM, as the GGUF files that llama.cpp reads."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch

TYPES = {name: gguf.GGMLQuantizationType[name.upper()] for name in ("f32", "f16", "q8_0")}

_ENCODER_NAMES = {
    "embeddings.patch_embedding": "patch_embd",
    "embeddings.position_embedding": "position_embd",
    "encoder.layers": "blk",
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "post_layernorm": "post_ln",
}


def decoder_file(model: Any, folder: Path, weights: str, tokenizer: Any = None) -> Path:
    """Written unless `folder` has it. Only libmtmd needs the vocabulary, which comes from `tokenizer`."""
    path = _path(model, folder, "decoder" if tokenizer else "decoder-no-vocab", weights)
    if path.exists():
        return path
    decoder = model.get_decoder()
    config, writer = decoder.config, gguf.GGUFWriter(None, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    if tokenizer:
        _add_vocabulary(writer, tokenizer, config.vocab_size)
    else:
        writer.add_tokenizer_model("no_vocab")
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers), {}
    for name, weight in {**decoder.state_dict(prefix="model."), "lm_head.weight": model.lm_head.weight.data}.items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring channels, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        tensors[names.get_name(name, try_suffixes=[".weight"])] = weight
    return _save(writer, tensors, weights, path)


def projector_file(model: Any, folder: Path, weights: str, image_processor: Any) -> Path:
    """The image encoder with its connector, written unless `folder` has it."""
    path = _path(model, folder, "projector", weights)
    if path.exists():
        return path
    config, writer = model.config.vision_config, gguf.GGUFWriter(None, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_image_size(config.image_size)
    writer.add_vision_preproc_image_size(config.image_size)
    writer.add_vision_image_mean(list(image_processor.image_mean))
    writer.add_vision_image_std(list(image_processor.image_std))
    writer.add_vision_patch_size(config.patch_size)
    writer.add_vision_embedding_length(config.hidden_size)
    writer.add_vision_block_count(config.num_hidden_layers)
    writer.add_vision_feed_forward_length(config.intermediate_size)
    writer.add_vision_head_count(config.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(config.layer_norm_eps)
    writer.add_vision_use_gelu(True)
    writer.add_vision_projector_scale_factor(model.config.scale_factor)
    writer.add_vision_projection_dim(model.config.text_config.hidden_size)
    tensors = {"mm.model.fc.weight": model.model.connector.modality_projection.proj.weight.data}
    for name, weight in model.model.vision_model.state_dict(prefix="v.").items():
        for ours, theirs in _ENCODER_NAMES.items():
            name = name.replace(ours, theirs)
        tensors[name] = weight
    return _save(writer, tensors, weights, path)


def _path(model: Any, folder: Path, part: str, weights: str) -> Path:
    if weights not in TYPES:
        raise ValueError(f"Weights must be one of {', '.join(TYPES)}, not {weights!r}.")
    return Path(folder, f"{Path(model.name_or_path).name}-{part}-{weights}.gguf")


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any, size: int) -> None:
    added = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(size))))
    writer.add_token_types([gguf.TokenType.CONTROL if n in added else gguf.TokenType.NORMAL for n in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)


def _save(writer: gguf.GGUFWriter, tensors: Mapping[str, torch.Tensor], weights: str, path: Path) -> Path:
    """Matrices take the type `weights`. The file gets its name once it is whole, so a broken one is never reused."""
    for name, tensor in tensors.items():
        kind = TYPES[weights if tensor.ndim == 2 and "position_embd" not in name else "f32"]
        writer.add_tensor(name, gguf.quantize(tensor.float().contiguous().numpy(), kind), raw_dtype=kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}.part")
    writer.write_header_to_file(unfinished)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return unfinished.replace(path)
