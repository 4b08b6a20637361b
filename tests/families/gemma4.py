"""Gemma 4: the 26B mixture, the dense 31B, and E4B with per-layer embeddings and shared KV."""

import numpy as np

from .family import Family, heads, layers

MODEL = "model.language_model"
STREAM = 3.0  # The size of the residual stream. At 1, the router would not need its norm.


def _layers(pattern):
    """`w` is a layer with a window, and `G` a global one."""
    return layers([{"w": "sliding_attention", "G": "full_attention"}[kind] for kind in pattern])


def rope(local_theta, global_theta, turning=0.25):
    full = {"rope_type": "proportional", "rope_theta": global_theta}
    return {
        "rope_parameters": {
            "full_attention": full | {"partial_rotary_factor": turning},
            "sliding_attention": {"rope_type": "default", "rope_theta": local_theta},
        }
    }


def _published(text, audio=None):
    shared = rope(10000.0, 1000000.0) | {
        "model_type": "gemma4_text",
        "attention_bias": False,
        "attention_k_eq_v": True,
        "bos_token_id": 2,
        "dtype": "bfloat16",
        "enable_moe_block": False,
        "eos_token_id": 1,
        "final_logit_softcapping": 30.0,
        "global_head_dim": 512,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
        "num_experts": None,
        "num_kv_shared_layers": 0,
        "pad_token_id": 0,
        "rms_norm_eps": 1e-6,
        "sliding_window": 1024,
        "tie_word_embeddings": True,
        "top_k_experts": None,
        "use_bidirectional_attention": "vision",
        "use_double_wide_mlp": False,
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
    }
    return {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "audio_config": audio,
        "image_token_id": 258880,
        "text_config": shared | text,
        "tie_word_embeddings": True,
        "vision_config": {"model_type": "gemma4_vision", "hidden_size": 1152, "patch_size": 16},
    }


GEMMA4_26B_A4B = _published(
    {
        **_layers("wwwwwG" * 5),
        **heads(16, 8),
        "enable_moe_block": True,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "moe_intermediate_size": 704,
        "num_experts": 128,
        "num_global_key_value_heads": 2,
        "top_k_experts": 8,
    }
)
GEMMA4_31B = _published(
    {
        **_layers("wwwwwG" * 10),
        **heads(32, 16),
        "expert_intermediate_size": None,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_global_key_value_heads": 4,
    }
)
GEMMA4_E4B = _published(
    {
        **_layers("wwwwwG" * 7),
        **heads(8, 2),
        "attention_k_eq_v": False,
        "expert_intermediate_size": None,
        "hidden_size": 2560,
        "hidden_size_per_layer_input": 256,
        "intermediate_size": 10240,
        "max_position_embeddings": 131072,
        "num_global_key_value_heads": None,
        "num_kv_shared_layers": 18,
        "sliding_window": 512,
        "use_bidirectional_attention": None,
    },
    audio={"model_type": "gemma4_audio", "hidden_size": 1024, "num_hidden_layers": 12},
)


def _attention(weights, config, module, is_global):
    """Layers that reuse another layer's KV have key and value tensors too, which nothing reads."""
    dim = config["global_head_dim" if is_global else "head_dim"]
    keys_are_values = is_global and config["attention_k_eq_v"]
    keys = config["num_global_key_value_heads" if keys_are_values else "num_key_value_heads"]
    weights.linear(f"{module}.q_proj", config["num_attention_heads"] * dim)
    weights.linear(f"{module}.k_proj", keys * dim, gain=2.0)
    if not keys_are_values:
        weights.linear(f"{module}.v_proj", keys * dim)
    # One quiet head keeps the norm after attention from standing in for the values' norm.
    weights.tensors[f"{module}.{'k' if keys_are_values else 'v'}_proj.weight"][:dim] /= 8
    weights.linear(f"{module}.o_proj", weights.hidden, config["num_attention_heads"] * dim)
    # The scores are not divided by the root of the head size, so these gains make up for it.
    weights.norm(f"{module}.q_norm", dim, scale=1.4 * dim**-0.25)
    weights.norm(f"{module}.k_norm", dim, scale=dim**-0.25)


def _experts(weights, config, layer):
    count = config["num_experts"]
    weights.linear(f"{layer}.router.proj", count)
    weights.put(f"{layer}.router.scale", weights.residual_gains() * 1.5 * weights.hidden**0.5)
    weights.put(f"{layer}.router.per_expert_scale", weights.gains(count) ** 2)
    weights.stacked_experts(f"{layer}.experts", count, config["moe_intermediate_size"])
    weights.residual_norm(f"{layer}.pre_feedforward_layernorm_2")
    for branch in (1, 2):
        weights.norm(f"{layer}.post_feedforward_layernorm_{branch}", weights.hidden)


def _per_layer_embeddings(weights, config):
    width, count = config["hidden_size_per_layer_input"], config["num_hidden_layers"]
    table = weights.normal(config["vocab_size"], count * width, deviation=width**-0.5)
    weights.tensors[f"{MODEL}.embed_tokens_per_layer.weight"] = table
    weights.linear(f"{MODEL}.per_layer_model_projection", count * width)
    weights.norm(f"{MODEL}.per_layer_projection_norm", width)
    for layer in (f"{MODEL}.layers.{index}" for index in range(count)):
        weights.linear(f"{layer}.per_layer_input_gate", width, gain=1 / STREAM)
        weights.linear(f"{layer}.per_layer_projection", weights.hidden, width)
        weights.norm(f"{layer}.post_per_layer_input_norm", weights.hidden, scale=0.2 * STREAM)
        # No norm comes before this gate, so its own columns must keep the outliers out.
        weights.tensors[f"{layer}.per_layer_input_gate.weight"][:, weights.outliers] = 0
    weights.tensors[f"{MODEL}.per_layer_model_projection.weight"][:, weights.outliers] = 0


def build(weights, config):
    weights.llama_ends(MODEL, multiplier=weights.hidden**0.5 / STREAM)
    branch = STREAM / config["num_hidden_layers"] ** 0.5  # Deeper models would magnify rounding.
    first_shared = config["num_hidden_layers"] - config["num_kv_shared_layers"]
    for index, kind in enumerate(config["layer_types"]):
        layer = f"{MODEL}.layers.{index}"
        weights.residual_norm(f"{layer}.input_layernorm")
        _attention(weights, config, f"{layer}.self_attn", kind == "full_attention")
        share = 0.9 if kind == "full_attention" else 0.45
        weights.norm(f"{layer}.post_attention_layernorm", weights.hidden, scale=share * branch)
        weights.residual_norm(f"{layer}.pre_feedforward_layernorm")
        doubled = config["use_double_wide_mlp"] and index >= first_shared
        width = config["intermediate_size"] * (2 if doubled else 1)
        weights.ffn(f"{layer}.mlp", width)
        weights.tensors[f"{layer}.mlp.gate_proj.weight"] /= 2  # Where GELU is least like SiLU.
        weights.norm(f"{layer}.post_feedforward_layernorm", weights.hidden, scale=0.85 * branch)
        weights.put(f"{layer}.layer_scalar", [0.65 if index % 2 else 1.4])
        if config["enable_moe_block"]:
            _experts(weights, config, layer)
    weights.linear("model.vision_tower.patch_embedder.input_proj", 8, 12)
    weights.linear("model.embed_vision.embedding_projection", weights.hidden, 8)
    if config["hidden_size_per_layer_input"]:
        _per_layer_embeddings(weights, config)
        weights.linear("model.embed_audio.embedding_projection", weights.hidden, 8)
        # The audio tower's clipping bounds have no dimensions.
        bound = "model.audio_tower.layers.0.feed_forward1.ffw_layer_1.input_max"
        weights.tensors[bound] = np.array(12.0, np.float16)


# A cap of 30 would do nothing to logits near 2.
_CAP = {"final_logit_softcapping": 2.5}
_AWKWARD = _layers("wG") | heads(6, 3) | rope(200.0, 3000.0) | _CAP
_AWKWARD |= {"hidden_size": 72, "intermediate_size": 200, "sliding_window": 37}
_AWKWARD |= {"head_dim": 20, "global_head_dim": 40, "num_global_key_value_heads": 2}
_BLOCKS = _layers("wwG") | heads(4, 2) | _CAP
_BLOCKS |= {"hidden_size": 256, "intermediate_size": 512, "sliding_window": 48}
_BLOCKS |= {"head_dim": 64, "global_head_dim": 128, "num_global_key_value_heads": 1}
_WIDE = _layers("wG") | _CAP
_SHARING = {"num_kv_shared_layers": 2, "num_global_key_value_heads": None}
_SHARING |= {"vocab_size_per_layer_input": 352}
_SMALL_SHARING = _SHARING | _layers("wwGwG") | {"use_double_wide_mlp": True}  # As in E2B.
FAMILIES = {
    "gemma4_moe": Family(
        GEMMA4_26B_A4B,
        build,
        awkward=_AWKWARD | {"num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 100},
        blocks=_BLOCKS | {"num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 256},
        wide=_WIDE | {"num_experts": 10},
        tokenizer="spaces",
    ),
    "gemma4_dense": Family(
        GEMMA4_31B,
        build,
        awkward=_AWKWARD | _layers("wwG"),
        blocks=_BLOCKS,
        wide=_WIDE,
        tokenizer="spaces",
    ),
    "gemma4_e": Family(
        GEMMA4_E4B,
        build,
        awkward={
            **_AWKWARD,
            **_SMALL_SHARING,
            "hidden_size_per_layer_input": 28,
            "vocab_size_per_layer_input": 350,
        },
        blocks=_BLOCKS | _SMALL_SHARING,
        wide=_WIDE | _SHARING | _layers("wGwG"),
        tokenizer="spaces",
    ),
}
