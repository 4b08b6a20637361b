"""Reads a Llama's or a Mixtral's rounded weights back from a `.pi2` file.

It follows docs/format.md, and shares no code with the converter or the engine.
"""

import json
import struct

import numpy as np

PANEL_ROWS, BLOCK_COLUMNS = 16, 32


def padded(size):
    return -(-size // BLOCK_COLUMNS) * BLOCK_COLUMNS


def dequantize(data, encoding, rows, columns):
    """The matrix at the start of `data`, and the bytes that follow it."""
    panels, blocks = padded(rows) // PANEL_ROWS, padded(columns) // BLOCK_COLUMNS
    block_bytes = 544 if encoding == "q8" else 288
    stored = np.frombuffer(data, np.uint8, panels * blocks * block_bytes)
    stored = stored.reshape(panels, blocks, block_bytes)
    scales = stored[..., : 2 * PANEL_ROWS].copy().view(np.float16)
    groups = stored[..., 2 * PANEL_ROWS :].reshape(panels, blocks, -1, PANEL_ROWS, 4)
    if encoding == "q8":
        steps = groups.view(np.int8)
    else:
        steps = np.array(encoding["q4"])[np.concatenate([groups & 15, groups >> 4], axis=-1)]
    # Panel, block, group, row, column in the group -> panel, row, block, group, column.
    matrix = np.einsum("pbgri,pbr->prbgi", steps, scales.astype(np.float64))
    return matrix.reshape(padded(rows), -1)[:rows, :columns], data[stored.size :]


class ModelFile:
    def __init__(self, path):
        self._data = path.read_bytes()
        (header_offset,) = struct.unpack_from("<Q", self._data, 16)
        self.header = json.loads(self._data[header_offset:])

    def tensors(self, config):
        """Under the checkpoint's names. An expert's neurons are in the file's order."""
        hidden, vocabulary, header = config["hidden_size"], config["vocab_size"], self.header
        queries = config["num_attention_heads"] * config["head_dim"]
        keys = config["num_key_value_heads"] * config["head_dim"]
        found = {
            "model.embed_tokens": self._matrix(header["embedding"]["table"], vocabulary, hidden),
            "model.norm": self._vector(header["head_norm"])[:hidden],
            "lm_head": self._projection(header["head"], [vocabulary], hidden)[0],
        }
        for index, layer in enumerate(header["layers"]):
            q, k, v = self._projection(layer["qkv"], [queries, keys, keys], hidden)
            parts = {
                "input_layernorm": self._vector(layer["attention_norm"])[:hidden],
                "post_attention_layernorm": self._vector(layer["ffn_norm"])[:hidden],
                **{"self_attn.q_proj": q, "self_attn.k_proj": k, "self_attn.v_proj": v},
                "self_attn.o_proj": self._projection(layer["output"], [hidden], queries)[0],
                **self._ffn(layer["ffn"], hidden),
            }
            found |= {f"model.layers.{index}.{name}": value for name, value in parts.items()}
        return {f"{name}.weight": value for name, value in found.items()}

    def _ffn(self, ffn, hidden):
        experts = [self._expert(ffn, expert, hidden) for expert in ffn["experts"]]
        if not ffn["router"]:
            return {f"mlp.{role}_proj": matrix for role, matrix in experts[0].items()}
        router = self._vector(ffn["router"]["weights"], np.float16).reshape(len(experts), -1)
        names = {"gate": "w1", "up": "w3", "down": "w2"}
        return {"block_sparse_moe.gate": router[:, :hidden]} | {
            f"block_sparse_moe.experts.{index}.{names[role]}": matrix
            for index, expert in enumerate(experts)
            for role, matrix in expert.items()
        }

    def _expert(self, ffn, expert, hidden):
        gate_format, up_format, down_format = ffn["formats"]
        clusters = []
        for cluster in expert["clusters"]:
            data, neurons = self._section(cluster["data"]), cluster["neurons"]
            gate, data = dequantize(data, gate_format, neurons, hidden)
            up, data = dequantize(data, up_format, neurons, hidden)
            down, _ = dequantize(data, down_format, hidden, neurons)
            clusters.append([gate, up, down.T])
        gate, up, down = map(np.vstack, zip(*clusters, strict=True))
        scales = self._column_scales(ffn, hidden)
        return {"gate": gate * scales, "up": up * scales, "down": down.T}

    def _projection(self, projection, heights, width):
        scales = self._column_scales(projection, width)
        matrices = zip(projection["matrices"], heights, strict=True)
        return [self._matrix(matrix, height, width) * scales for matrix, height in matrices]

    def _column_scales(self, owner, width):
        return self._vector(owner["column_scales"])[:width] if owner["column_scales"] else 1

    def _matrix(self, matrix, rows, columns):
        return dequantize(self._section(matrix["data"]), matrix["format"], rows, columns)[0]

    def _vector(self, extent, dtype=np.float32):
        return np.frombuffer(self._section(extent), dtype)

    def _section(self, extent):
        return self._data[extent["offset"] : extent["offset"] + extent["bytes"]]
