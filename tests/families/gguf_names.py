"""GGUF's names for the families' tensors."""

import re


def _ffn(module, suffix="", parts=("gate_proj", "up_proj", "down_proj")):
    roles = ("gate", "up", "down")
    return {
        f"{module}.{part}": f"ffn_{role}{suffix}" for part, role in zip(parts, roles, strict=True)
    }


_ENDS = {
    "embed_tokens": "token_embd",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "embedding_norm": "token_embd_norm",
    "embeddings": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "norm_f": "output_norm",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_ATTENTION = {
    **{f"{module}.{x}_proj": f"attn_{x}" for module in ("self_attn", "mixer") for x in "qkv"},
    **{f"self_attn.{x}_{norm}": f"attn_{x}_norm" for norm in ("norm", "layernorm") for x in "qk"},
    **dict.fromkeys(["self_attn.o_proj", "self_attn.out_proj", "mixer.o_proj"], "attn_output"),
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.sinks": "attn_sinks.weight",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q_a", "q_b", "kv_b")},
    **{f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in ("q_a", "kv_a")},
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
}
_RECURRENT = {
    **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
    **{
        f"{module}.{part}": name
        for module in ("linear_attn", "mixer")
        for part, name in {
            "A_log": "ssm_a",
            "D": "ssm_d",
            "conv1d": "ssm_conv1d",
            "dt_bias": "ssm_dt.bias",
            "in_proj": "ssm_in",
            "in_proj_a": "ssm_alpha",
            "in_proj_b": "ssm_beta",
            "in_proj_qkv": "attn_qkv",
            "in_proj_z": "attn_gate",
            "norm": "ssm_norm",
            "out_proj": "ssm_out",
        }.items()
    },
}
_FFN = {
    **_ffn("mlp"),
    **_ffn("mlp.experts", "_exps"),
    **_ffn("mlp.shared_expert", "_shexp"),
    **_ffn("mlp.shared_experts", "_shexp"),
    **_ffn("mixer.experts", "_exps"),
    **_ffn("mixer.shared_experts", "_shexp"),
    **_ffn("feed_forward", parts=("w1", "w3", "w2")),
    **_ffn("feed_forward.experts", "_exps", parts=("w1", "w3", "w2")),
    "mlp.gate_up_proj": "ffn_up",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    # Stacked experts have no `.weight` in a checkpoint. gpt-oss's have suffixes of their own.
    **{
        f"{module}.{part}_proj{suffix}": f"ffn_{part}_exps.{own or 'weight'}"
        for module in ("experts", "mlp.experts")
        for part in ("gate_up", "down")
        for suffix, own in (("", ""), ("_bias", "bias"), ("_blocks", ""), ("_scales", "scales"))
    },
}
_ROUTER = {
    **dict.fromkeys(["mlp.gate", "mlp.router", "mixer.gate"], "ffn_gate_inp"),
    **dict.fromkeys(["feed_forward.gate", "router.proj"], "ffn_gate_inp"),
    **{f"{module}.gate.e_score_correction_bias": "exp_probs_b.bias" for module in ("mlp", "mixer")},
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_NORMS = {
    **dict.fromkeys(["input_layernorm", "operator_norm", "norm"], "attn_norm"),
    **dict.fromkeys(["post_attention_layernorm", "pre_feedforward_layernorm"], "ffn_norm"),
    **{f"post_feedforward_layernorm{end}": f"post_ffw_norm{end}" for end in ("", "_1", "_2")},
    "ffn_norm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "layer_scalar": "layer_output_scale.weight",
}
_PER_LAYER_INPUT = {
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_MTP = {
    **{name: f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"shared_head.{name}": f"nextn.shared_head_{name}" for name in ("head", "norm")},
}
_LAYER = _ATTENTION | _RECURRENT | _FFN | _ROUTER | _NORMS | _PER_LAYER_INPUT | _MTP
# Qwen's `mtp.*` tensors, as GLM names the same ones.
_QWEN_MTP = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}
_KEEP_POST_ATTENTION_NAME = ("qwen35", "qwen35moe", "gemma4", "gpt-oss")


def gguf_name(key, architecture, layer_count):
    """All the experts of a layer get one name. An MTP block becomes the layer after the last."""
    key, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias|)", key).groups()
    key = re.sub(r"^(model\.language_model|model|backbone)\.", "", key)
    key = re.sub(r"experts\.\d+\.", "experts.", key)
    if key.startswith("mtp."):
        module = key.removeprefix("mtp.").removeprefix("layers.0.")
        key = f"layers.{layer_count}.{_QWEN_MTP.get(module, module)}"
    if key in _ENDS:
        return _ENDS[key] + suffix
    _, index, module = key.split(".", 2)
    name = _LAYER[module]
    if module == "post_attention_layernorm" and architecture in _KEEP_POST_ATTENTION_NAME:
        name = "post_attention_norm"
    return f"blk.{index}.{name.removesuffix(suffix)}{suffix}"
