"""Writes checkpoints as GGUF, with the `gguf` package's own writer and its own tensor names."""

import json
import re

import checkpoints
import gguf
import numpy as np

# The quantized types whose values an import keeps, and the bits that each then takes for a weight.
KEPT_TYPES = {
    **{"Q4_0": 4.5, "Q4_1": 5, "Q5_0": 5.5, "Q5_1": 6, "Q8_0": 8.5, "IQ4_NL": 4.5, "MXFP4": 4.5},
    **{"Q2_K": 2.625, "Q3_K": 3.5625, "Q4_K": 4.625, "Q5_K": 5.625, "Q6_K": 6.5625},
    **{"IQ4_XS": 4.3125, "IQ3_XXS": 4.3125, "IQ3_S": 4.3125, "TQ1_0": 2.625, "TQ2_0": 2.625},
    **{"IQ2_XXS": 3.3125, "IQ2_XS": 3.5625, "IQ2_S": 3.5625, "IQ1_S": 3.3125, "IQ1_M": 3.5625},
}
ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
KEYS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "num_kv_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "intermediate_size": "feed_forward_length",
    "ffn_hidden_size": "feed_forward_length",
    "ffn_dim": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "moe_ffn_hidden_size": "expert_feed_forward_length",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "moe_num_primary_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_num_active_primary_experts": "expert_used_count",
    "sliding_window": "attention.sliding_window",
    "sliding_window_size": "attention.sliding_window",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
# Those that the package does not know.
NAMES = {
    "model.decoder.embed_tokens": "token_embd",
    "model.decoder.embed_positions": "position_embd",
    "model.decoder.final_layer_norm": "output_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{"self_attn.out_proj": "attn_output", "self_attn_layer_norm": "attn_norm"},
    **{"final_layer_norm": "ffn_norm", "fc1": "ffn_up", "fc2": "ffn_down"},
    **{f"mlp.predictor.{half}": half for half in ("fc1", "fc2")},
}


def arranged(config, tensors, *, transposed=False):
    """The tensors under their GGUF names, rearranged as llama.cpp's converter does."""
    name = ARCHITECTURES.get(config["model_type"], config["model_type"])
    known = {own: arch for arch, own in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(
        known.get(name, gguf.MODEL_ARCH.LLAMA), config["num_hidden_layers"]
    )
    heads, result, experts = config["num_attention_heads"], {}, {}
    dim = config.get("head_dim", config["hidden_size"] // heads)
    for key, value in tensors.items():
        module, _, suffix = key.rpartition(".")
        if name in ("llama", "granitemoe", "bamboo") and re.search("[qk]_proj", key):
            value = (
                value.reshape(-1, 2, dim // 2, *value.shape[1:]).swapaxes(1, 2).reshape(value.shape)
            )
        if "query_key_value" in key:
            groups = value.reshape(config.get("num_kv_heads", 1), -1, dim, value.shape[1])
            parts = (groups[:, :-2], groups[:, -2], groups[:, -1])
            value = np.concatenate([part.reshape(-1, value.shape[1]) for part in parts])
        layer = re.fullmatch(r"\D*\.(\d+)\.(.*)", module)
        if "input_linear" in key:
            for part, half in zip(("gate", "up"), np.split(value, 2, 1), strict=True):
                result[f"blk.{layer[1]}.ffn_{part}_exps.weight"] = half
        elif layer and layer[2] in NAMES and (name == "opt" or "predictor" in key):
            result[f"blk.{layer[1]}.{NAMES[layer[2]]}.{suffix}"] = value
        elif (merged := re.sub(r"experts\.\d+\.", "experts.", module)) != module:
            experts.setdefault(f"{names.get_name(merged)}.weight", []).append(value)
        else:
            result[f"{NAMES.get(module) or names.get_name(module)}.{suffix}"] = value
    result |= {key: np.stack(values) for key, values in experts.items()}
    for key in [key for key in result if transposed and re.search("ffn_down.*weight", key)]:
        result[key.replace("down.", "down_t.")] = result.pop(key).swapaxes(-1, -2)
    return result


def vocabulary(kind):
    stored = json.loads(checkpoints.tokenizer(kind).to_str())
    added = {token["content"]: token for token in stored["added_tokens"]}
    ids = stored["model"]["vocab"] | {content: token["id"] for content, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    types = [
        (3 if added[t]["special"] else 4) if t in added else 6 if "<0x" in t else 1 for t in tokens
    ]
    metadata = {
        "tokenizer.ggml.model": "gpt2" if kind == "bytes" else "llama",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{i}]" for i in range(len(tokens), 350)],
        "tokenizer.ggml.token_type": types + [5] * (350 - len(tokens)),
        "tokenizer.ggml.bos_token_id": 0 if kind == "spaces" else None,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": checkpoints.TEMPLATE,
    }
    if kind == "bytes":
        merges = [" ".join(merge) for merge in stored["model"]["merges"]]
        return metadata | {"tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.merges": merges}
    return metadata | {"tokenizer.ggml.scores": [-float(index) for index in range(350)]}


def write(
    path, config=checkpoints.LLAMA, tensors=None, *, kind="bytes", metadata=(), magic=None, split=0
):
    """A tensor may be a pair of blocks and their type."""
    name = ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, name, split_max_tensors=split)
    fields = {f"{name}.{own}": config[key] for key, own in KEYS.items() if key in config}
    for key, value in (fields | vocabulary(kind) | dict(metadata)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, value in (tensors or arranged(config, checkpoints.weights(config))).items():
        values, own = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(key, np.ascontiguousarray(values), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if magic:
        path.write_bytes(magic + path.read_bytes()[4:])
    return path
