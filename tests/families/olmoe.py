"""OLMoE: query and key norms across all heads, and routing weights that are not renormalized."""

from .family import Family, heads

OLMOE_1B_7B = heads(16, 16) | {
    "architectures": ["OlmoeForCausalLM"],
    "model_type": "olmoe",
    "attention_bias": False,
    "clip_qkv": None,
    "eos_token_id": 50279,
    "hidden_act": "silu",
    "hidden_size": 2048,
    "intermediate_size": 1024,
    "max_position_embeddings": 4096,
    "norm_topk_prob": False,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 16,
    "pad_token_id": 1,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": 50304,
}


def build(weights, config):
    weights.llama_ends()
    for layer in weights.llama_layers():
        weights.attention(f"{layer}.self_attn", gain=2.6)
        for name, count in (("q", "num_attention_heads"), ("k", "num_key_value_heads")):
            module = f"{layer}.self_attn.{name}"
            weights.norm(f"{module}_norm", config[count] * weights.head_dim, scale=1.2)
            # Quiet heads tell a norm across heads from a norm of each head.
            quiet_rows = config[count] // 3 * weights.head_dim
            weights.tensors[f"{module}_proj.weight"][:quiet_rows] /= 8
        weights.linear(f"{layer}.mlp.gate", config["num_experts"])
        count, width = config["num_experts"], config["intermediate_size"]
        weights.experts(f"{layer}.mlp.experts", count, width, gain=1.8)


_FEW = {"num_hidden_layers": 2, "num_experts": 8, "num_experts_per_tok": 3}
FAMILIES = {
    "olmoe": Family(
        OLMOE_1B_7B,
        build,
        awkward={
            **_FEW,
            **heads(6, 3),
            "clip_qkv": 1.5,
            "hidden_size": 72,
            "intermediate_size": 100,
            "num_experts": 7,
            "rope_theta": 500.0,
        },
        blocks=_FEW | heads(4, 4) | {"hidden_size": 256, "intermediate_size": 256},
        wide={"num_hidden_layers": 2, "num_experts": 10},
    )
}
