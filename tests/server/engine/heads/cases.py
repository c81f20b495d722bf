"""Tiny models with published heads, shared by the tests and by `oracle.py`. Needs only numpy."""

import zlib

import numpy as np

VOCABULARY, HIDDEN, TOKENS, WINDOW = 96, 64, 7, 5

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
_QWEN = _COMMON | {
    "head_dim": 32,
    "full_attention_interval": 2,
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 1,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
_EXPERTS = _COMMON | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "rope_theta": 1000.0,
    "rope_scaling": None,
    "attention_bias": False,
}
_LATENT = _EXPERTS | {
    "num_key_value_heads": 2,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
_GEMMA = _COMMON | {
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "sliding_window": WINDOW,
    "head_dim": 32,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
    "tie_word_embeddings": True,
}

MODELS = {
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN
    | {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "deepseek_v3": _LATENT,
    "glm4_moe": _EXPERTS | {"head_dim": 32, "use_qk_norm": True, "partial_rotary_factor": 0.5},
    "glm4_moe_lite": _LATENT,
    "gemma4_text": _GEMMA,
}

_ASSISTANT = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": HIDDEN,
    "text_config": _GEMMA
    | {
        "model_type": "gemma4_text",
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    },
}
ASSISTANTS = {
    "assistant": _ASSISTANT,
    "clustered": _ASSISTANT
    | {"use_ordered_embeddings": True, "num_centroids": 12, "centroid_intermediate_top_k": 3},
}


def drawn(name, shape):
    """A tensor that depends on its name alone, so that no weights need storing."""
    # numpy promises that `RandomState` never changes its draws.
    chance = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith("token_ordering"):
        return chance.permutation(shape[0])
    noise = chance.standard_normal(shape).astype(np.float32)
    if name.endswith("pre_fc_norm_embedding.weight"):
        return -0.4 + 0.1 * noise  # As in Qwen's checkpoints.
    return 0.15 * noise if len(shape) > 1 else 0.8 + 0.1 * noise


def inputs():
    """Tokens, and hidden states for all but the last. That one is fed to the second depth."""
    return np.arange(3, 3 + 11 * (TOKENS + 1), 11)[None], 5 * drawn("hidden", (1, TOKENS, HIDDEN))
