"""From a GGUF file's tensors to those of its family: their names, and how they were rearranged."""

import re
from collections.abc import Iterator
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
        shape, transposed = tensor.shape, own == "ffn_down_t"
        own = own.removesuffix("_t")
        entry = {
            "shard": shard,
            "offset": tensor.offset,
            "kind": tensor.kind,
            "block": tensor.block,
        }
        entry["paired"] = self._head if own in ("attn_q", "attn_k") else None
        if len(shape) == 1 and tensor.block[0] > 1:
            raise self._header.error(f"has the vector {name} in {tensor.kind}")

        if own in ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps") and len(shape) == 3:
            hidden, (count, *matrix) = self._config["hidden_size"], shape
            transposed = own == "ffn_down_exps" and matrix[1] == hidden
            transposed &= matrix[0] != hidden or self._by_name
            entry |= {"shape": matrix[::-1] if transposed else matrix, "transposed": transposed}
            for expert in range(min(count, _MAX_EXPERTS + 1)):
                offset = tensor.offset + expert * tensor.bytes // count
                yield (
                    f"{layer}.mlp.experts.{expert}.{own[4:-5]}_proj.{suffix}",
                    entry | {"offset": offset},
                )
            return
        transposed &= len(shape) == 2
        entry |= {"shape": shape[::-1] if transposed else shape, "transposed": transposed}
        # Early files of Mixtral have a tensor for each expert.
        if old := re.fullmatch(r"blk\.(\d+)\.ffn_(gate|up|down)\.(\d+)", module):
            name = f"{self._layers}.{old[1]}.mlp.experts.{old[3]}.{old[2]}_proj.{suffix}"
        elif own in self._inner:
            name = f"{layer}.{self._inner[own]}.{suffix}"
        elif module in self._outer:
            name = f"{self._outer[module]}.{suffix}"
        yield name, entry
