"""GLM-4.7-Flash: latent attention (MLA), and sigmoid routing beside a shared expert."""

from .family import Family, heads


def _latent(query_rank, kv_rank, plain, turning, value):
    ranks = {"q_lora_rank": query_rank, "kv_lora_rank": kv_rank}
    return ranks | {"qk_nope_head_dim": plain, "qk_rope_head_dim": turning, "v_head_dim": value}


GLM_4_7_FLASH = {
    **heads(20, 20),
    **_latent(768, 512, 192, 64, 256),
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "model_type": "glm4_moe_lite",
    "attention_bias": False,
    "dtype": "bfloat16",
    "eos_token_id": [154820, 154827, 154829],
    "first_k_dense_replace": 1,
    "hidden_act": "silu",
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "max_position_embeddings": 202752,
    "moe_intermediate_size": 1536,
    "n_group": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 47,
    "num_nextn_predict_layers": 1,
    "pad_token_id": 154820,
    "partial_rotary_factor": 1.0,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "routed_scaling_factor": 1.8,
    "tie_word_embeddings": False,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "vocab_size": 154880,
}


def _attention(weights, config, module):
    count, query_rank, rank = (
        config[key] for key in ("num_attention_heads", "q_lora_rank", "kv_lora_rank")
    )
    plain, turning = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    weights.linear(f"{module}.q_a_proj", query_rank, gain=2.0)
    weights.norm(f"{module}.q_a_layernorm", query_rank)
    weights.linear(f"{module}.q_b_proj", count * (plain + turning), query_rank)
    weights.linear(f"{module}.kv_a_proj_with_mqa", rank + turning, gain=1.8)
    weights.norm(f"{module}.kv_a_layernorm", rank)
    weights.linear(f"{module}.kv_b_proj", count * (plain + config["v_head_dim"]), rank)
    weights.linear(f"{module}.o_proj", weights.hidden, count * config["v_head_dim"], gain=1.2)


def build(weights, config):
    weights.llama_ends()
    count, width = config["n_routed_experts"], config["moe_intermediate_size"]
    for index in range(config["num_hidden_layers"] + 1):
        layer = f"model.layers.{index}"
        weights.llama_norms(layer)
        _attention(weights, config, f"{layer}.self_attn")
        if index < config["first_k_dense_replace"]:
            weights.ffn(f"{layer}.mlp", config["intermediate_size"], gain=0.5)
            continue
        weights.linear(f"{layer}.mlp.gate", count, gain=1.5)
        weights.selection_bias(f"{layer}.mlp.gate.e_score_correction_bias", count)
        weights.experts(f"{layer}.mlp.experts", count, width)
        weights.ffn(f"{layer}.mlp.shared_experts", width, gain=0.5)
    # The MTP block is named as one more layer, and has these tensors besides.
    mtp = f"model.layers.{config['num_hidden_layers']}"
    weights.linear(f"{mtp}.eh_proj", weights.hidden, 2 * weights.hidden)
    for name in ("enorm", "hnorm", "shared_head.norm"):
        weights.residual_norm(f"{mtp}.{name}")
    for name in ("embed_tokens", "shared_head.head"):
        weights.linear(f"{mtp}.{name}", config["vocab_size"])


# Without `scoring_func`, llama.cpp knows GLM's sigmoid only by its layer count and vocabulary.
_FEW = {"num_hidden_layers": 2, "n_routed_experts": 8, "scoring_func": "sigmoid"}
FAMILIES = {
    "glm4_moe_lite": Family(
        GLM_4_7_FLASH,
        build,
        awkward={
            **heads(5, 5),
            **_latent(52, 44, 18, 12, 22),
            "hidden_size": 72,
            "intermediate_size": 200,
            "moe_intermediate_size": 100,
            "n_routed_experts": 7,
            "num_experts_per_tok": 3,
            "num_hidden_layers": 3,
            "rope_theta": 500.0,
        },
        blocks={
            **_FEW,
            **heads(4, 4),
            **_latent(256, 256, 96, 32, 128),
            "hidden_size": 256,
            "intermediate_size": 512,
            "moe_intermediate_size": 256,
        },
        wide=_FEW | {"n_routed_experts": 6},
    )
}
