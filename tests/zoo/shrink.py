"""Small configurations, made by replacing the sizes that a configuration class names."""

import inspect
import re

import transformers as tf


def table(rows):
    return {name: size for size, names in rows.items() for name in names.split()}


TEXT = table(
    {
        1: "n_group topk_group first_k_dense_replace",
        2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k",
        4: "num_hidden_layers num_layers layers encoder_layers decoder_layers num_attention_heads num_heads "
        "attention_heads encoder_attention_heads decoder_attention_heads swa_num_attention_heads linear_num_heads "
        "linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts",
        8: "qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input hc_lowrank index_n_heads",
        12: "sliding_window sliding_window_size attention_chunk_size",
        16: "head_dim d_kv v_head_dim kv_lora_rank linear_head_dim linear_key_head_dim linear_value_head_dim "
        "swa_head_dim query_pre_attn_scalar index_head_dim index_topk",
        32: "moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size q_lora_rank "
        "shared_intermediate_size moe_shared_expert_intermediate_size share_expert_dim moe_hidden_size",
        64: "hidden_size d_model embed_dim word_embed_proj_dim",
        96: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim d_ff encoder_ffn_dim "
        "decoder_ffn_dim",
        1024: "max_position_embeddings",
    }
)
TOWER = table(
    {
        2: "num_attention_heads num_heads attention_heads encoder_attention_heads num_key_value_heads",
        3: "num_hidden_layers depth encoder_layers",
        4: "pos_emb_height pos_emb_width posemb_grid_size",
        8: "patch_size output_channels downsample_hidden_size",
        16: "head_dim d_kv",
        32: "hidden_size embed_dim d_model image_size",
        36: "num_position_embeddings",
        48: "intermediate_size mlp_dim d_ff encoder_ffn_dim projection_intermediate_size projection_hidden_dim",
        64: "out_hidden_size projection_dim text_hidden_size output_dim adapter_out_dim max_image_size",
    }
)
OUTER = table({8: "num_query_tokens", 64: "hidden_size projection_dim projector_hidden_size"})
SPARE = "<spare>"  # stands for every special token that no prompt holds


def fields(config_class):
    """The defaults of a configuration class."""
    return {name: field.default for name, field in inspect.signature(config_class.__init__).parameters.items()}


def shrink(config_class, tokens, sizes=None, base=(), **changes):
    """A change to a sub-configuration is a dict of its own changes, under its name less `_config`."""
    defaults, values = fields(config_class), dict(base)
    parts = config_class.sub_configs
    sizes = sizes or (OUTER if "text_config" in parts else TEXT)
    for name, default in (defaults | values).items():
        if name in sizes and type(default) is int:
            values[name] = sizes[name]
        elif name in ("vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input"):
            values[name] = len(tokens)
        elif name == "tie_word_embeddings":
            values[name] = False  # a tied random head only repeats the last token
        elif role := re.fullmatch(r"(\w+)_token_(id|index)", name):
            values[name] = tokens.convert_tokens_to_ids(getattr(tokens, f"{role[1]}_token", None) or SPARE)
    for name in ("num_key_value_heads", "head_dim"):
        if sizes is TEXT and name in defaults:
            values[name] = sizes[name]
    full = config_class() if parts else None
    for name, part_class in parts.items():
        own = changes.pop(name.removesuffix("_config"), {})
        if not isinstance(own, dict):
            values[name] = own
        elif own or getattr(full, name) is not None:
            own, spec = dict(own), getattr(config_class, "sub_configs_defaults", {}).get(name)
            if "model_type" in own:
                part_class, spec = tf.CONFIG_MAPPING[own.pop("model_type")], None
            elif getattr(full, name) is not None:
                part_class = type(getattr(full, name))
            start = {key: value for key, value in getattr(spec, "init_kwargs", {}).items() if type(value) is not list}
            part_sizes = TEXT if name in ("text_config", "decoder") else TOWER
            values[name] = shrink(part_class, tokens, part_sizes, start, **own)
    return config_class(**values | changes)
