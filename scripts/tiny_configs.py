"""A tiny random model of any causal-LM family, made by shrinking the family's default config."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

VOCABULARY, MAX_PARAMETERS = 320, 30_000_000
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size encoder_hash_byte_group_vocab",
    256: "max_position_embeddings n_positions max_seq_len",
    64: "hidden_size n_embd d_model emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff d_ff dim_ff ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size mlp_intermediate_size prefix_dense_intermediate_size",
    16: "head_dim d_head dim_head kv_channels global_head_dim swa_head_dim v_head_dim moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size expert_intermediate_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim "
    "linear_head_dim index_head_dim mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads num_kv_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads zero_expert_num",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
NEEDED = "head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_group topk_group".split()
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers depth".split()
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
# What a family needs beyond that to be consistent.
SPECIAL = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
}


def _shrink(settings: dict) -> dict:
    depth = next((settings[name] for name in DEPTHS if isinstance(settings.get(name), int)), 0)
    lists = [name for name, value in settings.items() if isinstance(value, list) and len(value) == depth > 2]
    # The first layer of each kind stays.
    kinds = [tuple(str(settings[name][n]) for name in lists if "type" in name) for n in range(depth)]
    kept = sorted({0, 1, *map(kinds.index, kinds)})
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            value = {kept.index(int(n)): _shrink(layer) for n, layer in value.items() if int(n) in kept}
        elif isinstance(value, dict):
            value = _shrink(value)
        elif name in lists:
            value = [SIZES.get(name, value[n]) for n in kept]
        elif name in DEPTHS and value:
            value = len(kept)
        elif name in SIZES and (type(value) is int and value > 0 or value is None and name in NEEDED):
            value = SIZES[name]
        elif name in TOKENS:
            value = TOKENS[name]
        elif name == "is_decoder":
            value = True
        elif name in ("initializer_range", "init_std"):
            value = 0.1  # sharp attention, so that a wrong angle shows
        small[name] = value
    if "qk_rope_head_dim" in small:  # latent attention derives these
        small = {name: value for name, value in small.items() if name not in ("head_dim", "qk_head_dim")}
    return small


def tiny_model(family: str) -> torch.nn.Module:
    """Of a multimodal family, the text model alone."""
    default = CONFIG_MAPPING[family]()
    if type(default.get_text_config()) in AutoModelForCausalLM._model_mapping:
        default = default.get_text_config()
    settings = _shrink(default.to_dict()) | SPECIAL.get(default.model_type, {})
    config = type(default).from_dict(settings)
    with torch.device("meta"):
        if (size := AutoModelForCausalLM.from_config(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"The config still has {size:,} parameters.")
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
