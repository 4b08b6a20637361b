"""Dense Granite: Llama with four multipliers."""

from .family import Family, heads

GRANITE_3_3_8B = heads(32, 8) | {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "attention_bias": False,
    "attention_multiplier": 0.0078125,
    "bos_token_id": 0,
    "embedding_multiplier": 12.0,
    "eos_token_id": 0,
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 12800,
    "logits_scaling": 16.0,
    "max_position_embeddings": 131072,
    "mlp_bias": False,
    "num_hidden_layers": 40,
    "pad_token_id": 0,
    "residual_multiplier": 0.22,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "rope_theta": 10000000.0,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "vocab_size": 49159,
}


def build(weights, config):
    weights.llama_ends(multiplier=config["embedding_multiplier"], divisor=config["logits_scaling"])
    sharpness = 1.4 / (config["attention_multiplier"] * weights.head_dim**0.5)
    residual = config["residual_multiplier"]
    for layer in weights.llama_layers():
        weights.attention(f"{layer}.self_attn", sharpness=sharpness, gain=1.5 / residual)
        weights.ffn(f"{layer}.mlp", config["intermediate_size"], gain=0.7 / residual)


_FEW = {"num_hidden_layers": 2}
FAMILIES = {
    "granite": Family(
        GRANITE_3_3_8B,
        build,
        awkward=_FEW | heads(3, 1) | {"hidden_size": 60, "intermediate_size": 200},
        blocks=_FEW | heads(4, 2) | {"hidden_size": 256, "intermediate_size": 512},
        wide=_FEW,
    )
}
