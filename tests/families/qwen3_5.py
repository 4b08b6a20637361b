"""Qwen3.5, 3.6 and 3.8: gated delta nets between gated attention layers."""

from functools import partial

import numpy as np

from .family import Family, heads, layers


def _layers(count, interval):
    kinds = ["linear_attention"] * (interval - 1) + ["full_attention"]
    return layers((kinds * count)[:count]) | {"full_attention_interval": interval}


def rope(theta, sections, turning=0.25):
    parameters = {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": turning}
    return {"rope_parameters": parameters | {"mrope_interleaved": True, "mrope_section": sections}}


def _delta_heads(keys, key_dim, values, value_dim):
    return {
        "linear_num_key_heads": keys,
        "linear_key_head_dim": key_dim,
        "linear_num_value_heads": values,
        "linear_value_head_dim": value_dim,
    }


def _wrapped(architecture, text):
    model_type = text["model_type"].removesuffix("_text")
    vision = {"model_type": model_type, "depth": 27, "hidden_size": 1152, "num_heads": 16}
    vision |= {"intermediate_size": 4304, "out_hidden_size": text["hidden_size"], "patch_size": 16}
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "image_token_id": 248056,
        "text_config": text,
        "tie_word_embeddings": False,
        "vision_config": vision,
    }


_BOTH = rope(10000000, [11, 11, 10]) | {
    "attention_bias": False,
    "attn_output_gate": True,
    "dtype": "bfloat16",
    "eos_token_id": 248044,
    "head_dim": 256,
    "hidden_act": "silu",
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rms_norm_eps": 1e-6,
    "vocab_size": 248320,
}
QWEN3_8_27B = {
    **_BOTH,
    **_layers(64, 4),
    **heads(24, 4),
    **_delta_heads(16, 128, 48, 128),
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17408,
}
QWEN3_6_35B_A3B = {
    **_BOTH,
    **_layers(40, 4),
    **heads(16, 2),
    **_delta_heads(16, 128, 32, 128),
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "moe_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "shared_expert_intermediate_size": 512,
}


def _delta_net(weights, config, module):
    count, dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + count * dim
    weights.linear(f"{module}.in_proj_qkv", channels)
    weights.linear(f"{module}.in_proj_z", count * dim)
    weights.linear(f"{module}.in_proj_b", count, gain=1.5)
    weights.linear(f"{module}.in_proj_a", count, gain=2.0)
    weights.convolution(f"{module}.conv1d", channels, config["linear_conv_kernel_dim"])
    # A head forgets at a rate of exp(A_log) * softplus(a + dt_bias): in about 5 to 50 tokens.
    weights.tensors[f"{module}.A_log"] = weights.spread(-2.5, -1.0, count).astype(np.float32)
    weights.put(f"{module}.dt_bias", weights.spread(-2.2, -1.0, count))
    weights.tensors[f"{module}.norm.weight"] = weights.gains(dim).astype(np.float32)
    weights.linear(f"{module}.out_proj", weights.hidden, count * dim, gain=0.65)


def _attention(weights, config, module):
    weights.attention(module, gain=2.3)
    rows = 2 * config["num_attention_heads"] * weights.head_dim  # A head's query, then its gate.
    weights.linear(f"{module}.q_proj", rows, gain=1.5)
    weights.norm(f"{module}.q_norm", weights.head_dim, scale=1.4)
    weights.norm(f"{module}.k_norm", weights.head_dim)


def _ffn(weights, config, module, stacked):
    if "num_experts" not in config:
        weights.ffn(module, config["intermediate_size"], gain=0.5)
        return
    experts = weights.stacked_experts if stacked else weights.experts
    weights.linear(f"{module}.gate", config["num_experts"], gain=1.5)
    experts(f"{module}.experts", config["num_experts"], config["moe_intermediate_size"], gain=0.6)
    weights.ffn(f"{module}.shared_expert", config["shared_expert_intermediate_size"], gain=0.6)
    weights.linear(f"{module}.shared_expert_gate", 1, gain=2.0)


def _unused(weights, config):
    """A scrap of the vision tower, and a whole MTP block, which llama.cpp's converter keeps."""
    weights.tensors["model.visual.patch_embed.proj.weight"] = weights.normal(8, 3, 2, 4, 4)
    weights.linear("model.visual.blocks.0.attn.qkv", 24, 8, bias=1.0)
    weights.linear("mtp.fc", weights.hidden, 2 * weights.hidden)
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        weights.residual_norm(f"mtp.{name}")
    weights.llama_norms("mtp.layers.0")
    _attention(weights, config, "mtp.layers.0.self_attn")
    _ffn(weights, config, "mtp.layers.0.mlp", stacked=False)


def build(weights, config, wrapped=True):
    model = "model.language_model" if wrapped else "model"
    weights.gain_offset = 1.0
    weights.ends(f"{model}.embed_tokens", f"{model}.norm", tied=False)
    for layer, kind in zip(weights.llama_layers(model), config["layer_types"], strict=True):
        if kind == "linear_attention":
            _delta_net(weights, config, f"{layer}.linear_attn")
        else:
            _attention(weights, config, f"{layer}.self_attn")
        _ffn(weights, config, f"{layer}.mlp", stacked=wrapped)
    if wrapped:
        _unused(weights, config)


_AWKWARD = _layers(3, 2) | heads(3, 1) | rope(500.0, [2, 2, 1]) | _delta_heads(2, 20, 6, 12)
_AWKWARD |= {"hidden_size": 72, "head_dim": 40}
_BLOCKS = _layers(4, 4) | heads(4, 2) | rope(10000.0, [3, 3, 2]) | _delta_heads(2, 64, 4, 64)
_BLOCKS |= {"hidden_size": 256, "head_dim": 64}
_MOE_SHAPES = {
    "awkward": {
        **_AWKWARD,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 100,
        "shared_expert_intermediate_size": 84,
    },
    "blocks": {
        **_BLOCKS,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 256,
    },
    "wide": _layers(2, 2) | {"num_experts": 16},
}
FAMILIES = {
    "qwen3_5": Family(
        _wrapped("Qwen3_5ForConditionalGeneration", QWEN3_8_27B),
        build,
        awkward=_AWKWARD | {"intermediate_size": 200},
        blocks=_BLOCKS | _delta_heads(4, 64, 12, 64) | {"intermediate_size": 512},
        wide=_layers(2, 2),
    ),
    "qwen3_5_moe": Family(
        _wrapped("Qwen3_5MoeForConditionalGeneration", QWEN3_6_35B_A3B), build, **_MOE_SHAPES
    ),
    # The bare text model has a tensor for each expert, and lacks the MTP block that it declares.
    "qwen3_5_moe_text": Family(
        QWEN3_6_35B_A3B
        | {"architectures": ["Qwen3_5MoeForCausalLM"], "tie_word_embeddings": False},
        partial(build, wrapped=False),
        **_MOE_SHAPES,
    ),
}
