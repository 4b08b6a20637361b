"""Reads a Llama's or a Mixtral's rounded weights back from a `.pi2` file.

It follows docs/format.md, and shares no code with the converter or the engine.
"""

import json
import struct

import numpy as np

PANEL_ROWS, BLOCK_COLUMNS, SUPERBLOCK_BLOCKS = 16, 32, 8
# For each width and each quad: the plane, the lowest bit and the width of each part of its codes.
PACKINGS = {
    2: [[(quad // 4, 2 * (quad % 4), 2)] for quad in range(8)],
    3: [[(quad // 2, 3 * (quad % 2), 3)] for quad in range(6)]
    + [[(0, 6, 2), (2, 6, 1)], [(1, 6, 2), (2, 7, 1)]],
    4: [[(quad // 2, 4 * (quad % 2), 4)] for quad in range(8)],
    5: [[(quad, 0, 5)] for quad in range(5)]
    + [[(0, 5, 3), (3, 5, 2)], [(1, 5, 3), (4, 5, 2)], [(2, 5, 3), (3, 7, 1), (4, 7, 1)]],
    6: [
        *([(plane, 0, 6)] for plane in (0, 1, 2)),
        [(plane, 6, 2) for plane in (0, 1, 2)],
        *([(plane, 0, 6)] for plane in (3, 4, 5)),
        [(plane, 6, 2) for plane in (3, 4, 5)],
    ],
    8: [[(quad, 0, 8)] for quad in range(8)],
}
# The bytes that a row has at the start of each superblock, and at the start of each block.
FACTOR_BYTES = {
    "flat": (0, 2),
    "flat-minimum": (0, 4),
    "nested": (2, 1),
    "nested-minimum": (4, 2),
    "halves": (2, 2),
    "halves-minimum": (4, 2),
}


def padded(size):
    return -(-size // BLOCK_COLUMNS) * BLOCK_COLUMNS


def layout(encoding):
    """A format of the header, with the two short spellings written out."""
    if encoding == "q8":
        return {"bits": 8, "scales": "flat"}
    return encoding.get("blocks") or {"bits": 4, "scales": "flat", "table": encoding["q4"]}


def _levels(planes, bits, scales, table=None):
    """`[panel, row, column]`, from one block of each panel."""
    planes = planes.reshape(-1, bits, PANEL_ROWS, 4)
    codes = np.zeros((len(planes), PANEL_ROWS, 8, 4), np.uint8)
    for quad, parts in enumerate(PACKINGS[bits]):
        filled = 0
        for plane, lowest, width in parts:
            codes[:, :, quad] |= (planes[:, plane] >> lowest & (1 << width) - 1) << filled
            filled += width
    codes = codes.reshape(-1, PANEL_ROWS, BLOCK_COLUMNS)
    if table:
        return np.array(table)[codes]
    if bits == 8:
        return codes.view(np.int8)
    return codes if scales.endswith("minimum") else codes.astype(int) - (1 << bits - 1)


def _factors(units, own, scales):
    """The scales and the minimums of one block of each panel, as `[panel, half, row]`."""

    def arrays(raw, dtype):
        return raw.copy().view(dtype).reshape(len(raw), -1, PANEL_ROWS)

    if scales.startswith("flat"):
        both = arrays(own, np.float16).astype(np.float64)
        return both[:, :1], both[:, 1:] if scales == "flat-minimum" else 0 * both
    eighth, counts = arrays(units, np.float16).astype(np.float64) / 8, arrays(own, np.int8)
    if scales == "nested-minimum":
        return eighth[:, :1] * counts[:, :1], eighth[:, 1:] * counts[:, 1:]
    if scales == "halves-minimum":
        return eighth[:, :1] * (counts & 15), eighth[:, 1:] * (counts >> 4 & 15)
    return eighth * counts, 0 * eighth


def dequantize(data, encoding, rows, columns):
    """The matrix at the start of `data`, and the bytes that follow it."""
    panels, blocks = padded(rows) // PANEL_ROWS, padded(columns) // BLOCK_COLUMNS
    matrix, rest = _panels(data, encoding, panels, blocks)
    return matrix[:rows, :columns], rest


def _panel_bytes(encoding, blocks):
    spelled = layout(encoding)
    unit_bytes, own_bytes = FACTOR_BYTES[spelled["scales"]]
    superblocks = -(-blocks // SUPERBLOCK_BLOCKS)
    return PANEL_ROWS * (superblocks * unit_bytes + blocks * (own_bytes + 4 * spelled["bits"]))


def _panels(data, encoding, panels, blocks):
    spelled = layout(encoding)
    unit_bytes, own_bytes = (PANEL_ROWS * size for size in FACTOR_BYTES[spelled["scales"]])
    block_bytes = own_bytes + 4 * PANEL_ROWS * spelled["bits"]
    panel_bytes = _panel_bytes(encoding, blocks)
    rest, parts = np.frombuffer(data, np.uint8, panels * panel_bytes).reshape(panels, -1), []
    for block in range(blocks):
        if block % SUPERBLOCK_BLOCKS == 0:
            units, rest = np.hsplit(rest, [unit_bytes])
        own, planes, rest = np.hsplit(rest, [own_bytes, block_bytes])
        scale, minimum = (
            factor.swapaxes(1, 2).repeat(BLOCK_COLUMNS // factor.shape[1], axis=2)
            for factor in _factors(units, own, spelled["scales"])
        )
        parts.append(scale * _levels(planes, **spelled) - minimum)
    matrix = np.concatenate(parts, axis=2).reshape(panels * PANEL_ROWS, -1)
    return matrix, data[panels * panel_bytes :]


def _single_row(data, encoding, width):
    """A row of the bundle at the start of `data`, and the bytes that follow it."""
    spans = -(-width // (PANEL_ROWS * BLOCK_COLUMNS))
    panel, rest = _panels(data, encoding, 1, spans)
    return panel.reshape(PANEL_ROWS, spans, -1).swapaxes(0, 1).ravel()[:width], rest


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
        head = self._projection(header["head"], [vocabulary], hidden)[0]
        table = header["embedding"] and header["embedding"]["table"]
        found = {
            "model.embed_tokens": self._matrix(table, vocabulary, hidden) if table else head,
            "model.norm": self._vector(header["head_norm"])[:hidden],
            "lm_head": head,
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
            up, _ = dequantize(data, up_format, neurons, hidden)
            clusters.append([gate, up, self.cluster_down(ffn, cluster, hidden).T])
        for cluster in expert["cold"]["clusters"] if expert["cold"] else ():
            data = memoryview(self._section(cluster["data"]))
            for _ in range(cluster["neurons"]):
                gate, data = _single_row(data, gate_format, hidden)
                up, data = _single_row(data, up_format, hidden)
                down, data = _single_row(data, down_format, hidden)
                clusters.append([gate, up, down])
        gate, up, down = map(np.vstack, zip(*clusters, strict=True))
        scales = self._column_scales(ffn, hidden)
        return {"gate": gate * scales, "up": up * scales, "down": down.T}

    def cluster_down(self, ffn, cluster, hidden):
        """The down matrix of a dense cluster, which is its last."""
        encoding, neurons = ffn["formats"][2], cluster["neurons"]
        size = padded(hidden) // PANEL_ROWS * _panel_bytes(encoding, neurons // BLOCK_COLUMNS)
        return dequantize(self._section(cluster["data"])[-size:], encoding, hidden, neurons)[0]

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
