"""Alterations of the awkward checkpoints, each of which switches one feature off.

Features that no tensor or config key can switch off are in `reference/record_families.py`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import gemma4, gpt_oss, phi3, qwen3_5


@dataclass(frozen=True)
class Drop:
    """The arguments of `families.write` that switch a feature off."""

    changes: dict | None = None
    edit: Callable | None = None


def setting(**changes):
    return Drop(changes=changes)


def editing(pattern, change):
    """Calls `change` on each tensor whose name, less `.weight`, ends with `pattern`."""

    def edit(tensors):
        names = [name for name in tensors if re.search(rf"{pattern}(\.weight)?$", name)]
        assert names, pattern
        for name in names:
            change(tensors[name])

    return Drop(edit=edit)


def filled(pattern, value, part=...):
    def fill(array):
        array[part] = value

    return editing(pattern, fill)


def levelled(pattern, offset=0.0):
    """Makes gains equal and keeps their size, so that only their differences are lost."""

    def level(gains):
        size = np.sqrt(np.mean((gains.astype(np.float32) + offset) ** 2))
        gains[...] = size - offset

    return editing(pattern, level)


def _norms(*names, offset=0.0):
    return {name: levelled(rf"\.{name}", offset) for name in names}


def _taps(module, count):
    return {f"tap {tap}": filled(module, 0, np.s_[..., tap]) for tap in range(count)}


def _biases(*modules):
    return {f"{module} bias": filled(rf"{module}[._]bias", 0) for module in modules}


def _widen_ffns(tensors):
    """Pads Gemma's narrower FFNs with zeros, since only layers with shared KV may be wider."""
    for name in [name for name in tensors if ".mlp." in name]:
        padding = [(0, 200 if size == 200 else 0) for size in tensors[name].shape]
        tensors[name] = np.pad(tensors[name], padding)


_LLAMA_NORMS = ("input_layernorm", "post_attention_layernorm")
_LFM2 = _taps(r"conv\.conv", 3)
_LFM2 |= _norms("operator_norm", "ffn_norm", "embedding_norm", "q_layernorm", "k_layernorm")
_QWEN3_5 = {
    **_taps("conv1d", 4),
    **_norms(*_LLAMA_NORMS, "q_norm", "k_norm", offset=1.0),
    **_norms("linear_attn.norm"),
    "final norm": levelled(r"model\.norm", offset=1.0),
    "A_log": filled("A_log", 0),
    "decay": filled("A_log", -20),
    "dt bias": filled("dt_bias", 0),
    "decay's input": filled("in_proj_a", 0),
    "beta": filled("in_proj_b", 0),
    "partial rope": setting(**qwen3_5.rope(500.0, [7, 7, 6], turning=1.0)),
}
_SHARED_EXPERT = {
    "shared expert": filled(r"shared_expert\.down_proj", 0),
    "shared expert's gate": filled("shared_expert_gate", 0),
}
_GEMMA4 = {
    **_norms(*_LLAMA_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    **_norms("q_norm", "k_norm", "language_model.norm"),
    "layer scalar": filled("layer_scalar", 1),
    "softcap": setting(final_logit_softcapping=None),
    "window": setting(sliding_window=500),
    "partial rope": setting(**gemma4.rope(200.0, 3000.0, turning=1.0)),
    "local theta": setting(**gemma4.rope(3000.0, 3000.0)),
    "global theta": setting(**gemma4.rope(200.0, 200.0)),
}
_GPT_OSS = {
    **_biases("q_proj", "k_proj", "v_proj", "o_proj", "router", "gate_up_proj", "down_proj"),
    **_norms(*_LLAMA_NORMS),
    "sinks": filled("sinks", -30),
    "clamps": setting(swiglu_limit=1000.0),
    "window": setting(sliding_window=500),
    "alternation": setting(layer_types=["sliding_attention"] * 2),
    "yarn": setting(rope_scaling={"rope_type": "default"}),
    "yarn's attention factor": setting(**gpt_oss.short_yarn(attention_factor=1.0)),
    "untruncated yarn": setting(**gpt_oss.short_yarn(truncate=True)),
}


def _sigmoid_routing(bias):
    return {
        "selection bias": filled(bias, 0),
        "routed scale": setting(routed_scaling_factor=1.0),
        "renormalization": setting(norm_topk_prob=False),
    }


DROPS = {
    "lfm2": _LFM2,
    "lfm2_moe": _sigmoid_routing("expert_bias"),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _SHARED_EXPERT | {"stacked experts": filled(r"experts\.down_proj", 0)},
    "qwen3_5_moe_text": {"separate experts": filled(r"experts\.\d+\.down_proj", 0)},
    "gemma4_moe": {
        **_norms("pre_feedforward_layernorm_2", "router.scale"),
        **_norms("post_feedforward_layernorm_1", "post_feedforward_layernorm_2"),
        "per-expert scale": filled("per_expert_scale", 1),
        "dense branch": filled(r"mlp\.down_proj", 0),
    },
    "gemma4_dense": _GEMMA4,
    "gemma4_e": {
        **_norms("per_layer_projection_norm", "post_per_layer_input_norm"),
        "per-layer table": filled("embed_tokens_per_layer", 0),
        "per-layer projection": filled("per_layer_model_projection", 0),
        "shared KV": Drop({"num_kv_shared_layers": 0, "intermediate_size": 400}, _widen_ffns),
    },
    "gpt_oss": _GPT_OSS,
    "gpt_oss_bf16": {name: _GPT_OSS[name] for name in ("clamps", "gate_up_proj bias")},
    "nemotron_h": {
        **_taps("conv1d", 4),
        **_biases("conv1d", "dt"),
        **_norms("mixer.norm", "norm_f"),
        **_sigmoid_routing("e_score_correction_bias"),
        "block norm": levelled(r"\d\.norm"),
        "A_log": filled("A_log", 0),
        "decay": filled("A_log", -20),
        "D skip": filled(r"\.D", 0),
        "D of each head": levelled(r"\.D"),
        "shared expert": filled(r"shared_experts\.down_proj", 0),
    },
    "glm4_moe_lite": {
        **_norms("q_a_layernorm", "kv_a_layernorm"),
        **_sigmoid_routing("e_score_correction_bias"),
        "shared expert": filled(r"shared_experts\.down_proj", 0),
        "turning key": filled("kv_a_proj_with_mqa", 0, np.s_[-12:]),
    },
    "granite": {
        "attention multiplier": setting(attention_multiplier=20**-0.5),
        "embedding multiplier": setting(embedding_multiplier=1.0),
        "residual multiplier": setting(residual_multiplier=1.0),
        "logits scaling": setting(logits_scaling=1.0),
    },
    "smollm3": {"layers without rope": setting(no_rope_layers=[1, 1, 1])},
    "phi3": {"window": setting(sliding_window=None)},
    "phi4_mini": {
        "long factors": setting(**phi3.longrope(9, longest=4.0, short=4.0)),
        "partial rope": setting(partial_rotary_factor=1.0, **phi3.longrope(12, short=4.0)),
        "attention factor": setting(
            rope_scaling=phi3.longrope(9, short=4.0)["rope_scaling"] | {"attention_factor": 1.0}
        ),
    },
    "olmoe": {
        **_norms("q_norm", "k_norm"),
        "clip_qkv": setting(clip_qkv=None),
        "raw routing weights": setting(norm_topk_prob=True),
    },
    "qwen2_moe": {
        **_SHARED_EXPERT,
        **_biases("q_proj", "k_proj", "v_proj"),
        "raw routing weights": setting(norm_topk_prob=True),
    },
}
