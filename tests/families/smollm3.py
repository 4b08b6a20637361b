"""SmolLM3: Llama with no rope in every fourth layer."""

from .family import Family, heads, layers


def _layers(count, interval=4):
    """In spite of its name, `no_rope_layers` holds 1 for a layer that has rope."""
    has_rope = [int((index + 1) % interval != 0) for index in range(count)]
    rope = {"no_rope_layers": has_rope, "no_rope_layer_interval": interval}
    return layers(["full_attention"] * count) | rope


SMOLLM3_3B = {
    **_layers(36),
    **heads(16, 4),
    "architectures": ["SmolLM3ForCausalLM"],
    "model_type": "smollm3",
    "attention_bias": False,
    "bos_token_id": 128000,
    "eos_token_id": 128012,
    "hidden_act": "silu",
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "max_position_embeddings": 65536,
    "max_window_layers": 28,
    "mlp_bias": False,
    "pad_token_id": 128004,
    "rms_norm_eps": 1e-6,
    "rope_scaling": None,
    "rope_theta": 5000000.0,
    "sliding_window": None,
    "torch_dtype": "bfloat16",
    "use_sliding_window": False,
    "vocab_size": 128256,
}


def build(weights, config):
    # The config leaves `tie_word_embeddings` to this family's default.
    weights.ends("model.embed_tokens", "model.norm", tied=True)
    for layer in weights.llama_layers():
        weights.attention(f"{layer}.self_attn", gain=1.2)
        weights.ffn(f"{layer}.mlp", config["intermediate_size"], gain=0.5)


FAMILIES = {
    "smollm3": Family(
        SMOLLM3_3B,
        build,
        awkward={
            **_layers(3, interval=2),
            **heads(3, 1),
            "hidden_size": 60,
            "intermediate_size": 200,
            "rope_theta": 500.0,
        },
        blocks=_layers(4) | heads(4, 2) | {"hidden_size": 256, "intermediate_size": 512},
        wide=_layers(4),
    )
}
