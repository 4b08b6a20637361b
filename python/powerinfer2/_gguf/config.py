"""From a GGUF file's architecture and metadata to the `config.json` of its family."""

from typing import Any

from ..errors import UnsupportedModelError
from .header import Header, Tensor

_FAMILIES = {"qwen3moe": "qwen3_moe"} | {
    name: name
    for name in ("llama", "qwen2", "qwen3", "granitemoe", "falcon", "opt", "bamboo", "smallthinker")
}
_INTEGERS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "sliding_window": "attention.sliding_window",
}
_REALS = {
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "rope_theta": "rope.freq_base",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_SOFTMAX = 1


def config(header: Header, tensors: dict[str, Tensor], divisors: list[float]) -> dict[str, Any]:
    """`divisors` are the values of `rope_freqs.weight`, if it has that."""
    if header.metadata.get("general.type") == "adapter" or "adapter.type" in header.metadata:
        raise UnsupportedModelError(
            f"{header.label} is an adapter, such as LoRA, and not a model; merge it into its base "
            "model with llama.cpp's `llama-export-lora`"
        )
    name = header.get("general.architecture", str)
    if name not in _FAMILIES:
        raise UnsupportedModelError(
            f"{header.label} has the architecture {name!r}; the known ones are "
            + ", ".join(sorted(_FAMILIES))
        )
    found: dict[str, Any] = {
        key: header.find(f"{name}.{own}", kind) or None
        for kind, keys in ((int, _INTEGERS), (float, _REALS))
        for key, own in keys.items()
    }
    for key in ("hidden_size", "num_hidden_layers", "num_attention_heads"):
        header.get(f"{name}.{_INTEGERS[key]}", int)
    if "token_embd.weight" not in tensors:
        raise header.error("has no weights")
    head_dim = found["head_dim"] or (found["hidden_size"] or 0) // (
        found["num_attention_heads"] or 1
    )
    if header.find(f"{name}.rope.dimension_count", int) not in (None, head_dim):
        raise UnsupportedModelError(f"{header.label} rotates only a part of each head")
    if any(key.startswith("prism.hadamard.") for key in header.metadata):
        raise UnsupportedModelError(f"{header.label} has weights that are Hadamard-rotated")
    found |= {
        "is_causal": header.find(f"{name}.attention.causal", int) != 0,
        "model_type": _FAMILIES[name],
        "head_dim": head_dim,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "hidden_act": "relu" if header.powerinfer else None,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "rope_theta": found["rope_theta"] or 10_000,
        "rope_scaling": _rope(header, name, divisors),
        "sparse_threshold": header.find("powerinfer.sparse_threshold", float),
    }
    return found | _own(header, name, found, tensors)


def _rope(header: Header, name: str, divisors: list[float]) -> dict[str, Any] | None:
    def real(key: str) -> float | None:
        return header.find(f"{name}.rope.{key}", float) or None

    factor = real("scaling.factor") or real("scale_linear")
    kind = header.find(f"{name}.rope.scaling.type", str) or ("linear" if factor else "none")
    if real("scaling.attn_factor") not in (None, 1):
        raise UnsupportedModelError(f"{header.label} sets `{name}.rope.scaling.attn_factor`")
    if divisors:
        return {"rope_type": "divisors", "divisors": divisors}
    scaling = {
        "rope_type": kind,
        "factor": factor or 1,
        "original_max_position_embeddings": real("scaling.original_context_length"),
        "beta_fast": real("scaling.yarn_beta_fast"),
        "beta_slow": real("scaling.yarn_beta_slow"),
    }
    return None if kind == "none" else scaling


def _own(
    header: Header, name: str, found: dict[str, Any], tensors: dict[str, Tensor]
) -> dict[str, Any]:
    """The keys that only one family has."""
    layers = range(min(found["num_hidden_layers"] or 0, 4096))
    match name:
        case "llama" if found["num_local_experts"]:
            return {"model_type": "mixtral"}
        case "llama" if found["sliding_window"]:
            return {"model_type": "mistral"}
        case "qwen3moe":
            dense = [layer for layer in layers if f"blk.{layer}.ffn_gate.weight" in tensors]
            return {"norm_topk_prob": True, "mlp_only_layers": dense}
        case "falcon":
            return {
                "new_decoder_architecture": True,
                "num_ln_in_parallel_attn": 1 + ("blk.0.attn_norm_2.weight" in tensors),
                "num_kv_heads": found["num_key_value_heads"],
                "ffn_hidden_size": found["intermediate_size"],
                "sorted_qkv": True,
            }
        case "opt":
            table = tensors.get("position_embd.weight")
            limit = table.shape[0] - 2 if table else None
            return {"ffn_dim": found["intermediate_size"], "max_position_embeddings": limit}
        case "smallthinker":
            # With a window, every fourth layer has neither that nor rope.
            windowed = [int(bool(found["sliding_window"] and layer % 4)) for layer in layers]
            gating = header.find(f"{name}.expert_gating_func", int)
            return {
                "moe_num_primary_experts": found["num_local_experts"],
                "moe_num_active_primary_experts": found["num_experts_per_tok"],
                "moe_ffn_hidden_size": found["moe_intermediate_size"] or found["intermediate_size"],
                "moe_primary_router_apply_softmax": gating == _SOFTMAX,
                "sliding_window_size": found["sliding_window"],
                "sliding_window_layout": windowed,
                "rope_layout": windowed if found["sliding_window"] else None,
            }
    return {}
