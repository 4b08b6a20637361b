"""Qwen2-MoE: Qwen2's biased attention, and a gated shared expert beside the routed ones."""

from .family import Family, heads

QWEN1_5_MOE_A2_7B = heads(16, 16) | {
    "architectures": ["Qwen2MoeForCausalLM"],
    "model_type": "qwen2_moe",
    "bos_token_id": 151643,
    "decoder_sparse_step": 1,
    "eos_token_id": 151645,
    "hidden_act": "silu",
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "max_position_embeddings": 32768,
    "max_window_layers": 21,
    "moe_intermediate_size": 1408,
    "norm_topk_prob": False,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
    "shared_expert_intermediate_size": 5632,
    "sliding_window": 32768,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "use_sliding_window": False,
    "vocab_size": 151936,
}


def build(weights, config):
    weights.llama_ends()
    for layer in weights.llama_layers():
        weights.attention(f"{layer}.self_attn", sharpness=1.1, bias=0.7)
        count, width = config["num_experts"], config["moe_intermediate_size"]
        weights.linear(f"{layer}.mlp.gate", count)
        weights.experts(f"{layer}.mlp.experts", count, width, gain=1.8)
        weights.ffn(f"{layer}.mlp.shared_expert", config["shared_expert_intermediate_size"])
        weights.linear(f"{layer}.mlp.shared_expert_gate", 1, gain=2.0)


def _widths(hidden, routed, shared):
    widths = dict.fromkeys(["intermediate_size", "shared_expert_intermediate_size"], shared)
    return widths | {"hidden_size": hidden, "moe_intermediate_size": routed}


_FEW = {"num_hidden_layers": 2, "num_experts": 8}
FAMILIES = {
    "qwen2_moe": Family(
        QWEN1_5_MOE_A2_7B,
        build,
        awkward={
            **_FEW,
            **heads(6, 2),
            **_widths(72, 100, 140),
            "num_experts": 7,
            "num_experts_per_tok": 3,
            "rope_theta": 500.0,
        },
        blocks=_FEW | heads(4, 2) | _widths(256, 256, 512),
        wide=_FEW | {"num_experts": 6},
    )
}
