"""LFM2 and LFM2-MoE: gated short convolutions between attention layers."""

from .family import ABSENT, Family, heads, layers

FFN_NAMES = ("w1", "w3", "w2")  # Gate, up and down.


def _layers(count, attention):
    return layers(["full_attention" if index in attention else "conv" for index in range(count)])


def _widths(hidden, ffn):
    """The dense model's config has several names for each width."""
    widths = dict.fromkeys(["hidden_size", "block_dim", "conv_dim"], hidden)
    return widths | dict.fromkeys(["intermediate_size", "block_ff_dim"], ffn)


_BOTH = heads(32, 8) | {
    "bos_token_id": 1,
    "conv_L_cache": 3,
    "conv_bias": False,
    "dtype": "bfloat16",
    "eos_token_id": 7,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "pad_token_id": 0,
}
LFM2_5_1_2B = {
    **_BOTH,
    **_widths(2048, 12288),
    **_layers(16, [2, 5, 8, 10, 12, 14]),
    "architectures": ["Lfm2ForCausalLM"],
    "model_type": "lfm2",
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
    "block_norm_eps": 1e-5,
    "block_use_swiglu": True,
    "num_heads": 32,
    "rope_theta": 1000000.0,
    "tie_embedding": True,
    "use_pos_enc": True,
    "vocab_size": 65536,
}
LFM2_5_8B_A1B = {
    **_BOTH,
    **_layers(24, [2, 6, 10, 14, 18, 21]),
    "architectures": ["Lfm2MoeForCausalLM"],
    "model_type": "lfm2_moe",
    "hidden_size": 2048,
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "norm_topk_prob": True,
    "num_dense_layers": 2,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "rope_parameters": {"rope_theta": 5000000.0, "rope_type": "default"},
    "routed_scaling_factor": 1.0,
    "use_expert_bias": True,
    "vocab_size": 128000,
}


def _dense_width(config):
    if not config.get("block_auto_adjust_ff_dim"):
        return config["intermediate_size"]
    width = int(config["block_ffn_dim_multiplier"] * (2 * config["block_ff_dim"] // 3))
    return width + -width % config["block_multiple_of"]


def build(weights, config):
    weights.ends("model.embed_tokens", "model.embedding_norm", tied=True)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        weights.residual_norm(f"{layer}.operator_norm")
        weights.residual_norm(f"{layer}.ffn_norm")
        if index in config.get("full_attn_idxs", ()) or (
            "layer_types" in config and config["layer_types"][index] == "full_attention"
        ):
            weights.attention(f"{layer}.self_attn", output="out_proj")
            weights.norm(f"{layer}.self_attn.q_layernorm", weights.head_dim, scale=1.3)
            weights.norm(f"{layer}.self_attn.k_layernorm", weights.head_dim)
        else:
            weights.linear(f"{layer}.conv.in_proj", 3 * weights.hidden)
            weights.convolution(f"{layer}.conv.conv", weights.hidden, config["conv_L_cache"])
            weights.linear(f"{layer}.conv.out_proj", weights.hidden, gain=0.35)
        ffn = f"{layer}.feed_forward"
        if "num_experts" not in config or index < config["num_dense_layers"]:
            weights.ffn(ffn, _dense_width(config), gain=0.5, names=FFN_NAMES)
            continue
        count, width = config["num_experts"], config["moe_intermediate_size"]
        weights.linear(f"{ffn}.gate", count, gain=1.5)
        weights.selection_bias(f"{ffn}.expert_bias", count)
        weights.experts(f"{ffn}.experts", count, width, names=FFN_NAMES)


_FEW_LAYERS = _layers(3, [1])
_FEW_EXPERTS = _FEW_LAYERS | {"num_dense_layers": 1, "num_experts": 8}
FAMILIES = {
    "lfm2": Family(
        LFM2_5_1_2B,
        build,
        # The first LFM2 models list their attention layers, and have no `intermediate_size`.
        awkward={
            **_widths(60, 290),
            **heads(3, 1),
            "num_heads": 3,
            "num_hidden_layers": 3,
            "full_attn_idxs": [1],
            "layer_types": ABSENT,
            "intermediate_size": ABSENT,
            "block_multiple_of": 20,
            "rope_theta": 500.0,
        },
        blocks=_FEW_LAYERS | _widths(256, 700) | heads(4, 2) | {"num_heads": 4},
        wide=_FEW_LAYERS,
    ),
    "lfm2_moe": Family(
        LFM2_5_8B_A1B,
        build,
        awkward={
            **_FEW_EXPERTS,
            **heads(6, 2),
            "hidden_size": 72,
            "intermediate_size": 200,
            "moe_intermediate_size": 100,
            "num_experts": 7,
            "num_experts_per_tok": 3,
            "routed_scaling_factor": 1.7,
            "rope_parameters": {"rope_theta": 500.0, "rope_type": "default"},
        },
        blocks={
            **_FEW_EXPERTS,
            **heads(4, 2),
            "hidden_size": 256,
            "intermediate_size": 512,
            "moe_intermediate_size": 256,
        },
        wide=_FEW_EXPERTS | {"num_experts": 6},
    ),
}
