"""Phi-3 and Phi-4-mini: fused projections; a window in one, partial LongRoPE in the other."""

import numpy as np

from .family import Family, heads


def longrope(pairs, *, longest=40.0, short=1.0):
    """Made-up factors, which rise from the fastest pair to the slowest as the published ones do."""
    factors = {
        "long_factor": np.geomspace(1.1, longest, pairs).round(3).tolist(),
        "short_factor": np.geomspace(1.0, short, pairs).round(3).tolist(),
    }
    return {"rope_scaling": factors | {"type": "longrope"}}


_BOTH = {
    "architectures": ["Phi3ForCausalLM"],
    "model_type": "phi3",
    "attention_bias": False,
    "hidden_act": "silu",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "torch_dtype": "bfloat16",
}
PHI_3_MINI_4K = {
    **_BOTH,
    **heads(32, 32),
    "bos_token_id": 1,
    "eos_token_id": 32000,
    "max_position_embeddings": 4096,
    "pad_token_id": 32000,
    "rope_scaling": None,
    "sliding_window": 2047,
    "tie_word_embeddings": False,
    "vocab_size": 32064,
}
PHI_4_MINI = {
    **_BOTH,
    **heads(24, 8),
    **longrope(48),
    "bos_token_id": 199999,
    "eos_token_id": 199999,
    "full_attn_mod": 1,
    "interpolate_factor": 1,
    "lm_head_bias": False,
    "max_position_embeddings": 131072,
    "mlp_bias": False,
    "pad_token_id": 199999,
    "partial_rotary_factor": 0.75,
    "sliding_window": 262144,
    "tie_word_embeddings": True,
    "vocab_size": 200064,
}


def build(weights, config):
    weights.llama_ends()
    rows = weights.hidden + 2 * config["num_key_value_heads"] * weights.head_dim
    width = config["intermediate_size"]
    for layer in weights.llama_layers():
        weights.linear(f"{layer}.self_attn.qkv_proj", rows)
        weights.linear(f"{layer}.self_attn.o_proj", weights.hidden, gain=1.5)
        weights.linear(f"{layer}.mlp.gate_up_proj", 2 * width)
        weights.linear(f"{layer}.mlp.down_proj", weights.hidden, width, gain=0.7)


_FEW = {"num_hidden_layers": 2}
_AWKWARD = _FEW | {"hidden_size": 72, "intermediate_size": 200, "rope_theta": 500.0}
_BLOCKS = _FEW | {"hidden_size": 256, "intermediate_size": 512}
_UNSCALED = {"original_max_position_embeddings": 512}
# LongRoPE takes its long factors beyond this many positions, which `checkpoints.IDS` exceeds.
SHORT_CONTEXT = 128
_SCALED = {"original_max_position_embeddings": SHORT_CONTEXT, "max_position_embeddings": 4096}
FAMILIES = {
    "phi3": Family(
        PHI_3_MINI_4K,
        build,
        awkward=_AWKWARD | _UNSCALED | heads(3, 3) | {"sliding_window": 45},
        blocks=_BLOCKS | _UNSCALED | heads(4, 4),
        wide=_FEW | {"sliding_window": 4096},  # llama.cpp ignores this family's window.
        tokenizer="spaces",
    ),
    "phi4_mini": Family(
        PHI_4_MINI,
        build,
        awkward=_AWKWARD | _SCALED | heads(3, 1) | longrope(9, short=4.0),
        blocks=_BLOCKS | _SCALED | heads(4, 2) | longrope(24, short=4.0),
        wide=_FEW,
    ),
}
