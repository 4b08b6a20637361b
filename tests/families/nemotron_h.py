"""Nemotron-H: each block is one of Mamba-2, attention without rope, or squared-ReLU experts."""

import math

import numpy as np

from .family import Family, heads

FFN_NAMES = ("up_proj", "down_proj")


def _layers(pattern):
    """`M` is Mamba-2, `E` experts and `*` attention."""
    return {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


def _mamba_heads(count, dim, groups, state):
    sizes = {"mamba_num_heads": count, "mamba_head_dim": dim}
    return sizes | {"n_groups": groups, "ssm_state_size": state}


def _ffn_widths(routed, shared):
    widths = dict.fromkeys(["intermediate_size", "moe_intermediate_size"], routed)
    return widths | {"moe_shared_expert_intermediate_size": shared}


NEMOTRON_3_NANO = {
    **_layers("MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"),
    **heads(32, 2),
    **_mamba_heads(64, 64, 8, 128),
    **_ffn_widths(1856, 3712),
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "attention_bias": False,
    "bos_token_id": 1,
    "chunk_size": 128,
    "conv_kernel": 4,
    "eos_token_id": 2,
    "expand": 2,  # Unused: Mamba's width is that of its heads.
    "head_dim": 128,
    "hidden_size": 2688,
    "layer_norm_epsilon": 1e-5,
    "mamba_hidden_act": "silu",
    "mamba_proj_bias": False,
    "max_position_embeddings": 262144,
    "mlp_bias": False,
    "mlp_hidden_act": "relu2",
    "n_group": 1,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "norm_eps": 1e-5,
    "norm_topk_prob": True,
    "num_experts_per_tok": 6,
    "pad_token_id": 0,
    "partial_rotary_factor": 1.0,
    "rope_theta": 10000,  # Unused: attention has no rope.
    "routed_scaling_factor": 2.5,
    "sliding_window": None,
    "tie_word_embeddings": False,
    "time_step_floor": 0.0001,
    "time_step_limit": [0.0, math.inf],
    "time_step_max": 0.1,
    "time_step_min": 0.001,
    "topk_group": 1,
    "torch_dtype": "bfloat16",
    "use_bias": False,
    "use_conv_bias": True,
    "vocab_size": 131072,
}


def _mamba(weights, config, module):
    count = config["mamba_num_heads"]
    width = count * config["mamba_head_dim"]
    channels = width + 2 * config["n_groups"] * config["ssm_state_size"]
    weights.linear(f"{module}.in_proj", width + channels + count)
    weights.convolution(f"{module}.conv1d", channels, config["conv_kernel"])
    weights.tensors[f"{module}.conv1d.bias"] = weights.normal(channels, deviation=0.5)
    # A head forgets at a rate of exp(A_log) * softplus(dt + dt_bias): in about 7 to 70 tokens.
    weights.tensors[f"{module}.A_log"] = weights.spread(-2.2, -1.0, count).astype(np.float32)
    weights.put(f"{module}.dt_bias", weights.spread(-2.5, -1.0, count))
    weights.tensors[f"{module}.D"] = (2.5 * weights.gains(count) + 0.7).astype(np.float32)
    weights.norm(f"{module}.norm", width)
    weights.linear(f"{module}.out_proj", weights.hidden, width, gain=0.6)


def _experts(weights, config, module):
    count, shared = config["n_routed_experts"], config["moe_shared_expert_intermediate_size"]
    router = weights.projection(count, weights.hidden, gain=1.5)
    weights.tensors[f"{module}.gate.weight"] = router.astype(np.float32)
    weights.selection_bias(f"{module}.gate.e_score_correction_bias", count)
    width = config["moe_intermediate_size"]
    weights.experts(f"{module}.experts", count, width, gain=0.25, names=FFN_NAMES)
    weights.ffn(f"{module}.shared_experts", shared, gain=0.25, names=FFN_NAMES)


def build(weights, config):
    weights.ends("backbone.embeddings", "backbone.norm_f", tied=False)
    for index, kind in enumerate(config["hybrid_override_pattern"]):
        weights.residual_norm(f"backbone.layers.{index}.norm")
        mixer = f"backbone.layers.{index}.mixer"
        if kind == "M":
            _mamba(weights, config, mixer)
        elif kind == "E":
            _experts(weights, config, mixer)
        else:
            weights.attention(mixer)


FAMILIES = {
    "nemotron_h": Family(
        NEMOTRON_3_NANO,
        build,
        # Like the published pattern, this has a mixer that no FFN follows.
        awkward={
            **_layers("MEM*E"),
            **heads(6, 2),
            **_mamba_heads(9, 10, 3, 20),
            **_ffn_widths(100, 140),
            "head_dim": 20,
            "hidden_size": 72,
            "n_routed_experts": 7,
            "num_experts_per_tok": 3,
        },
        blocks={
            **_layers("MEM*E"),
            **heads(4, 2),
            **_mamba_heads(8, 64, 2, 128),
            **_ffn_widths(256, 512),
            "head_dim": 64,
            "hidden_size": 256,
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
        },
        wide=_layers("M*E") | {"n_routed_experts": 9},
    )
}
