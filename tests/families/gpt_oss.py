"""gpt-oss: attention sinks, biases everywhere, and clamped experts in MXFP4 or bfloat16."""

import numpy as np

from .family import ABSENT, Family, changed, heads, layers
from .weights import bfloat16

FP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # Bit 3 of a code is its sign.


def _layers(count):
    return layers(["sliding_attention", "full_attention"] * (count // 2))


def _yarn(**changes):
    scaling = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    scaling |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
    return {"rope_scaling": scaling | changes}


def short_yarn(**changes):
    """YaRN whose ramp falls on pairs that turn far within `checkpoints.IDS`."""
    return _yarn(original_max_position_embeddings=128, beta_fast=7.0, **changes)


GPT_OSS_20B = {
    **_layers(24),
    **heads(64, 8),
    **_yarn(),
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "attention_bias": True,
    "eos_token_id": 200002,
    "experts_per_token": 4,
    "head_dim": 64,
    "hidden_act": "silu",
    "hidden_size": 2880,
    "initial_context_length": 4096,
    "intermediate_size": 2880,
    "max_position_embeddings": 131072,
    "num_experts_per_tok": 4,
    "num_local_experts": 32,
    "pad_token_id": 199999,
    "quantization_config": {
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
        "quant_method": "mxfp4",
    },
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
    "vocab_size": 201088,
}


def _mxfp4(weights, name, rows, columns, gains):
    """Random codes, 32 to a block and the even columns in low nibbles, under biased exponents."""
    shape = (len(gains), rows, columns // 32)
    weights.tensors[f"{name}_blocks"] = weights.random.randint(0, 256, (*shape, 16), np.uint8)
    steps = weights.random.randint(0, 2, shape)  # Scales of 1 and 2, whose mean square is 2.5.
    deviation = (np.mean(FP4_MAGNITUDES**2) * 2.5 * columns) ** 0.5
    exponents = np.round(np.log2(gains / deviation))[:, None, None] + steps
    weights.tensors[f"{name}_scales"] = (127 + exponents).astype(np.uint8)


def _bfloat16(weights, name, rows, columns, gains):
    """Unquantized experts are stored transposed: [expert, input, output]."""
    stack = [weights.normal(columns, rows, deviation=gain / columns**0.5) for gain in gains]
    weights.tensors[name] = np.stack(stack)


def _experts(weights, config, module):
    """Even experts are loud, so that the clamps bite. Odd ones show the activation's curve."""
    count, width = config["num_local_experts"], config["intermediate_size"]
    loud = np.arange(count) % 2 == 0
    matrices = _mxfp4 if "quantization_config" in config else _bfloat16
    matrices(weights, f"{module}.gate_up_proj", 2 * width, weights.hidden, np.where(loud, 12, 0.6))
    matrices(weights, f"{module}.down_proj", weights.hidden, width, np.where(loud, 0.025, 2.0))
    biases = weights.normal(count, 2 * width, deviation=0.5).astype(np.float32)
    biases[~loud, ::2] -= 1.5  # Gate and up rows alternate.
    weights.tensors[f"{module}.gate_up_proj_bias"] = bfloat16(biases)
    biases = weights.normal(count, weights.hidden, deviation=0.3)
    weights.tensors[f"{module}.down_proj_bias"] = biases


def build(weights, config):
    weights.llama_ends()
    for layer in weights.llama_layers():
        # YaRN's factor of 1.35 on both queries and keys sharpens the scores further.
        weights.attention(f"{layer}.self_attn", sharpness=0.8, bias=0.6)
        weights.tensors[f"{layer}.self_attn.o_proj.bias"] = weights.normal(
            weights.hidden, deviation=0.2
        )
        weights.put(f"{layer}.self_attn.sinks", weights.spread(2, 6, config["num_attention_heads"]))
        weights.linear(f"{layer}.mlp.router", config["num_local_experts"], gain=1.5, bias=1.0)
        _experts(weights, config, f"{layer}.mlp.experts")


_AWKWARD = {
    **_layers(2),
    **heads(6, 2),
    **short_yarn(),
    "experts_per_token": 3,
    "head_dim": 20,
    "initial_context_length": 128,
    "max_position_embeddings": 4096,
    "num_experts_per_tok": 3,
    "num_local_experts": 7,
    "sliding_window": 27,
}
# llama.cpp rounds the ends of YaRN's ramp, whatever a file says.
_WIDE = _layers(2) | _yarn(truncate=True) | {"num_local_experts": 5}
_BLOCKS = _WIDE | heads(4, 2) | {"hidden_size": 256, "intermediate_size": 256, "sliding_window": 48}
_BLOCKS |= {"max_position_embeddings": 131072, "num_local_experts": 8}
FAMILIES = {
    "gpt_oss": Family(
        GPT_OSS_20B,
        build,
        awkward=_AWKWARD | {"hidden_size": 96, "intermediate_size": 160},
        blocks=_BLOCKS,
        wide=_WIDE,
    ),
    "gpt_oss_bf16": Family(
        changed(GPT_OSS_20B, {"quantization_config": ABSENT}),
        build,
        awkward=_AWKWARD | {"hidden_size": 72, "intermediate_size": 100},
        blocks=_BLOCKS,
        wide=_WIDE,
    ),
}
