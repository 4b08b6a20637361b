"""From a GGUF file's tensors to those of its family: their names, and how they were rearranged."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .header import Header, Tensor

_MAX_EXPERTS = 4096
_PREDICTOR = {"fc1": "mlp.predictor.fc1", "fc2": "mlp.predictor.fc2"}
_QKV = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
# The start of a layer's names, the tensors outside the layers, and those inside.
_LLAMA = (
    "model.layers",
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm"},
    _QKV
    | {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
    | {
        "attn_norm": "input_layernorm",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate_inp": "mlp.gate",
    },
)
_FALCON = (
    "transformer.h",
    {"token_embd": "transformer.word_embeddings", "output_norm": "transformer.ln_f"},
    {
        "attn_norm": "input_layernorm",
        "attn_qkv": "self_attention.query_key_value",
        "attn_output": "self_attention.dense",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    },
)
_OPT = (
    "model.decoder.layers",
    {
        "token_embd": "model.decoder.embed_tokens",
        "position_embd": "model.decoder.embed_positions",
        "output_norm": "model.decoder.final_layer_norm",
    },
    _QKV
    | {
        "attn_norm": "self_attn_layer_norm",
        "attn_output": "self_attn.out_proj",
        "ffn_norm": "final_layer_norm",
        "ffn_up": "fc1",
        "ffn_down": "fc2",
    },
)
# Their queries and keys are reordered, for a rope that turns neighbouring dimensions.
_PAIRED = ("llama", "mistral", "mixtral", "granitemoe", "bamboo")


class Translator:
    def __init__(self, header: Header, config: dict[str, Any], label: str) -> None:
        self._header, self._config = header, config
        family = config["model_type"]
        self._layers, outer, inner = {"falcon": _FALCON, "opt": _OPT}.get(family, _LLAMA)
        self._outer, self._inner = outer | {"output": "lm_head"}, inner | _PREDICTOR
        if config.get("num_ln_in_parallel_attn") == 2:
            self._inner |= {"attn_norm": "ln_mlp", "attn_norm_2": "ln_attn"}
        self._head = config["head_dim"] if family in _PAIRED else None
        # PowerInfer's SmallThinker files keep the usual name for their transposed down.
        self._by_name = label.lower().endswith(".powerinfer.gguf")

    def entries(
        self, name: str, tensor: Tensor, shard: str
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """As `Stored` in the converter. A name that is not known stays, and is refused there."""
        module, _, suffix = name.rpartition(".")
        layer, own = "", ""
        if match := re.fullmatch(r"blk\.(\d+)\.(\w+)", module):
            layer, own = f"{self._layers}.{match[1]}", match[2]
        if len(tensor.shape) == 1 and tensor.block[0] > 1:
            raise self._header.error(f"has the vector {name} in {tensor.kind}")

        if re.fullmatch("ffn_(gate|up|gate_up|down)_exps", own) and len(tensor.shape) == 3:
            yield from self._experts(layer, own.removesuffix("_exps"), suffix, tensor, shard)
        # Early files of Mixtral have a tensor for each expert.
        elif old := re.fullmatch(r"blk\.(\d+)\.ffn_(gate|up|down)\.(\d+)", module):
            name = f"{self._layers}.{old[1]}.mlp.experts.{old[3]}.{old[2]}_proj.{suffix}"
            yield name, _entry(tensor, shard)
        elif module in self._outer:
            yield f"{self._outer[module]}.{suffix}", _entry(tensor, shard)
        else:
            transposed = own == "ffn_down_t" and len(tensor.shape) == 2
            for part, rows in self._unfused(own.removesuffix("_t"), tensor).items():
                entry = _entry(rows, shard, transposed=transposed)
                entry["paired"] = self._head if part in ("attn_q", "attn_k") else None
                known = self._inner.get(part)
                yield f"{layer}.{known}.{suffix}" if known else name, entry

    def _experts(
        self, layer: str, own: str, suffix: str, tensor: Tensor, shard: str
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """Cuts up a tensor that has a matrix for each expert."""
        hidden, (count, height, width) = self._config["hidden_size"], tensor.shape
        transposed = own == "ffn_down" and width == hidden and (height != hidden or self._by_name)
        for expert in range(min(count, _MAX_EXPERTS + 1)):
            offset = tensor.offset + expert * tensor.bytes // count
            matrix = replace(tensor, shape=(height, width), offset=offset)
            parts = self._unfused(own, matrix) if own == "ffn_gate_up" else {own: matrix}
            for part, rows in parts.items():
                name = f"{layer}.mlp.experts.{expert}.{part.removeprefix('ffn_')}_proj.{suffix}"
                yield name, _entry(rows, shard, transposed=transposed)

    def _unfused(self, own: str, tensor: Tensor) -> dict[str, Tensor]:
        """The parts of a tensor that has several matrices, or their biases, one below another."""
        config, height = self._config, tensor.shape[0]
        # llama.cpp keeps the name of up for a dense FFN's gate and up together.
        is_double_up = own == "ffn_up" and height == 2 * (config["intermediate_size"] or 0)
        if own == "attn_qkv" and own not in self._inner:
            heads, head_dim = config["num_attention_heads"] or 0, config["head_dim"]
            keys = (config["num_key_value_heads"] or heads) * head_dim
            heights = {"attn_q": heads * head_dim, "attn_k": keys, "attn_v": keys}
        elif own == "ffn_gate_up" or is_double_up:
            heights = {"ffn_gate": height // 2, "ffn_up": height // 2}
        else:
            return {own: tensor}
        if sum(heights.values()) != height or min(heights.values()) < 1:
            raise self._header.error(f"has {own} with {height} rows, against its metadata")
        parts, offset = {}, tensor.offset
        for part, rows in heights.items():
            parts[part] = replace(tensor, shape=(rows, *tensor.shape[1:]), offset=offset)
            offset += parts[part].bytes
        return parts


def _entry(tensor: Tensor, shard: str, *, transposed: bool = False) -> dict[str, Any]:
    return {
        "shard": shard,
        "offset": tensor.offset,
        "kind": tensor.kind,
        "block": tensor.block,
        "shape": tensor.shape[::-1] if transposed else tensor.shape,
        "transposed": transposed,
    }
