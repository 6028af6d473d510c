"""Any architecture, tiny: its default config with small sizes, and with windows and thresholds that short rows pass."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ARCHITECTURES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS, THRESHOLD = 4, 16
MOST_WEIGHTS = 20_000_000

_DEPTHS = ["num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "num_blocks"]
_THRESHOLDS = """attention_chunk_size attention_window_size floor_scale index_num_local_tokens index_topk indexer_budget
    keep_window_size local_attention local_attention_window_len local_attn_chunk_length log_scaling_n_floor
    lsh_attn_chunk_length original_max_position_embeddings rel_extent sliding_window sliding_window_size window_size"""
_SIZES = {
    1: """n_group num_expert_group topk_group n_groups mamba_n_groups mamba_ngroups first_k_dense_replace
        num_dense_layers""",
    2: """num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts index_n_heads
        index_num_heads block_size max_window_layers zero_expert_num swa_num_key_value_heads""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads
        num_kv_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_heads
        linear_num_key_heads linear_num_value_heads swa_num_attention_heads rotary_dim index_block_size
        index_pool_size split_ngram_parts num_query_groups""",
    8: """head_dim d_head dim_head d_kv kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim swa_head_dim
        global_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size
        state_size mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim mamba_headdim mamba_chunk_size chunk_size
        mamba_dt_rank time_step_rank adapter_rank laurel_rank hc_lowrank hidden_size_per_layer_input loop_gate_rank
        query_pre_attn_scalar make_ngram_vocab_size_divisible_by""",
    16: """kv_lora_rank q_lora_rank o_lora_rank qk_head_dim index_head_dim indexer_head_dim moe_intermediate_size
        expert_ffn_hidden_size shared_expert_intermediate_size shared_experts_intermediate_size router_hidden_size
        shared_intermediate_size moe_shared_expert_intermediate_size""",
    32: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size output_embedding_size
        word_embed_proj_dim lru_width ple_embed_dim pronunciation_embed_dim shape_embed_dim dim_model_base
        adapter_in_dim adapter_out_dim adapter_input_size hidden_size_global""",
    64: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size ffn_dim d_ff
        dff dim_ff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size feed_forward_size mamba_d_ssm
        mlp_only_intermediate_size""",
    128: """vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size ngram_vocab_size_base
        pronunciation_vocab_size shape_vocab_size encoder_hash_byte_group_vocab""",
}
_TINY = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_TINY |= dict.fromkeys(_DEPTHS, LAYERS) | dict.fromkeys(_THRESHOLDS.split(), THRESHOLD)
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_compress_ratio": 4}
_OWN = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8}},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "gemma3n_text": {"num_kv_shared_layers": 2, "pad_token_id": 2},  # an embedding of zeros makes its gradient NaN
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "inkling_text": {"log_scaling_n_floor": THRESHOLD},
    "kolibri1_1": {"index_layers": [1, 3], "index_compression": 2, "index_num_sink_tokens": 2, "head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": THRESHOLD},
    "reformer": {"axial_pos_embds": False, "hash_seed": 0, "num_buckets": 4},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
"""What an architecture needs besides, where its sizes depend on one another or its defaults do not run."""


def settings_of(architecture):
    """The arguments of the architecture's config that make it tiny."""
    return _shrunk(transformers.AutoConfig.for_model(architecture))


def _shrunk(config):
    values = config.to_dict()
    depth = next((values[key] for key in _DEPTHS if values.get(key)), None)
    settings = {}
    for key, value in values.items():
        if isinstance(getattr(type(config), key, None), property):
            continue
        if key in config.sub_configs and isinstance(value, dict):
            settings[key] = _shrunk(getattr(config, key)) | {"model_type": value.get("model_type")}
        elif key == "num_key_value_heads" and value:
            settings[key] = 4 if value == values.get("num_attention_heads") else 2
        elif key == "rope_parameters" and value:
            settings[key] = _shrunk_rope(value)
        elif isinstance(value, list) and len(value) == depth:
            settings[key] = _one_of_each(value)
        elif key in _TINY and value:
            settings[key] = _TINY[key]
        elif isinstance(value, float) and any(word in key for word in ("drop", "jitter")):
            settings[key] = 0.0
    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1, "is_decoder": True, "initializer_range": 0.1}
    settings |= {key: value for key, value in special.items() if key in values}
    return settings | _OWN.get(config.model_type, {})


def _shrunk_rope(parameters):
    """They may be given once, or for each kind of layer."""
    shrunk = {key: _shrunk_rope(value) if isinstance(value, dict) else value for key, value in parameters.items()}
    if "original_max_position_embeddings" in shrunk:
        shrunk["original_max_position_embeddings"] = THRESHOLD
    return shrunk


def _one_of_each(per_layer):
    """A value for each of the few layers. The rarer kinds of layer come last, as they do in most models."""
    kinds = [kind for i, kind in enumerate(per_layer) if kind not in per_layer[:i]]
    return (kinds * LAYERS)[:LAYERS]


def with_full_attention(settings):
    """With full attention in every layer, so that more of the fast paths are on."""
    plain = {key: with_full_attention(value) if key == "text_config" else value for key, value in settings.items()}
    if "layer_types" in plain:
        plain["layer_types"] = ["full_attention"] * LAYERS
    elif "sliding_window" in plain:
        plain["sliding_window"] = None
    return plain


def build(architecture, settings):
    """The same weights at every call. The head is frozen, as under LoRA, and all else is trained."""
    config = transformers.AutoConfig.for_model(architecture, **copy.deepcopy(settings))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_WEIGHTS:
        raise ValueError(f"it still has {size:,} weights")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.get_output_embeddings().requires_grad_(False)
    return model
