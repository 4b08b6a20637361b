"""Writes a family's `blocks` checkpoint as the F16 file that llama.cpp's converter makes of it.

The model's keys are the converter's own, from the `RECORD`. The tensors are rearranged here, and
the `RECORD` has digests of the converter's to check them against.
"""

import functools
import json
import re
import zlib
from pathlib import Path

import gguf
import numpy as np

from . import config, tensors
from .family import text_config
from .gguf_names import gguf_name
from .gguf_variants import FUSE_EXPERTS, FUSE_QKV, NO_MTP, VARIANTS, vocabulary

RECORD = Path(__file__).parents[1] / "reference" / "family_gguf.json"
OTHER_MODALITIES = re.compile("visual|vision|audio")
F32_MATRICES = re.compile(r"ffn_gate_inp|conv1d|shortconv\.conv|ssm_norm")
# The parts of fused tensors, in the order of their rows.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
UNTURNED = 1e30  # The divisor of a pair's frequency that keeps the pair from turning.


@functools.cache
def recorded():
    return json.loads(RECORD.read_text())


def digests(path):
    """Each tensor's type, shape and checksum.

    F32 values lose their last 12 bits, because PyTorch and numpy round `exp` differently.
    """
    result = {}
    for tensor in gguf.GGUFReader(path).tensors:
        data = tensor.data.view(np.uint32) >> 12 if tensor.data.dtype == np.float32 else tensor.data
        shape = "x".join(map(str, tensor.shape[::-1]))
        result[tensor.name] = f"{tensor.tensor_type.name} {shape} {zlib.crc32(data):08x}"
    return dict(sorted(result.items()))


def _matching(arrays, pattern):
    return [name for name in arrays if re.search(pattern, name)]


def _change(arrays, pattern, change):
    for name in _matching(arrays, pattern):
        arrays[name] = change(arrays[name])


def _fuse(arrays, fused):
    first = FUSED[fused][0]
    for name in _matching(arrays, rf"\.{first}\."):
        parts = [name.replace(first, part) for part in FUSED[fused]]
        if all(part in arrays for part in parts):
            rows = np.concatenate([arrays.pop(part) for part in parts], axis=-2)
            arrays[name.replace(first, fused)] = rows


def _interleave_rope_halves(arrays, text):
    """As for Llama, the two values of a rotated pair become neighbours."""
    half = text.get("head_dim", text["hidden_size"] // text["num_attention_heads"]) // 2

    def interleaved(rows):
        return rows.reshape(-1, 2, half, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)

    _change(arrays, r"attn_[qk]\.", interleaved)


def _qwen3_5(arrays, text):
    """A checkpoint groups value heads by their key head. In GGUF the key heads take turns."""
    keys, values = text["linear_num_key_heads"], text["linear_num_value_heads"]
    width = values * text["linear_value_head_dim"]

    def tiled(rows):
        return rows.reshape(keys, values // keys, -1).swapaxes(0, 1).reshape(rows.shape)

    def tiled_values(rows):
        return np.concatenate([rows[:-width], tiled(rows[-width:])])

    _change(arrays, r"ssm_(a|dt|alpha|beta)\b|attn_gate", tiled)
    _change(arrays, "attn_qkv|ssm_conv1d", tiled_values)
    _change(arrays, "ssm_out", lambda matrix: tiled(matrix.T).T)
    _change(arrays, r"(?<!ssm_)norm\.weight", lambda gains: gains + 1)
    for name in _matching(arrays, "ffn_gate_up_exps"):
        halves = np.split(arrays.pop(name), 2, axis=1)
        arrays[name.replace("gate_up", "gate")], arrays[name.replace("gate_up", "up")] = halves


def _gemma4(arrays, text):
    pairs = text["global_head_dim"] // 2
    turning = pairs * text["rope_parameters"]["full_attention"]["partial_rotary_factor"]
    arrays["rope_freqs.weight"] = np.where(np.arange(pairs) < turning, 1, UNTURNED)


def _mxfp4_blocks(codes, exponents):
    """A checkpoint's byte has two neighbouring codes. GGUF's has two that are 16 apart."""
    codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*exponents.shape, 32)
    blocks = np.concatenate([exponents[..., None], codes[..., :16] | codes[..., 16:] << 4], axis=-1)
    return blocks.reshape(*exponents.shape[:2], -1)


def _gpt_oss(arrays, _):
    for name in _matching(arrays, r"_exps\.weight"):
        exponents = arrays.pop(name.replace("weight", "scales"), None)
        stack = arrays[name]
        arrays[name] = (
            stack.swapaxes(1, 2) if exponents is None else _mxfp4_blocks(stack, exponents)
        )
    for name in _matching(arrays, "ffn_gate_up_exps"):
        rows = arrays.pop(name)
        arrays[name.replace("gate_up", "gate")] = rows[:, ::2]
        arrays[name.replace("gate_up", "up")] = rows[:, 1::2]


def _nemotron_h(arrays, text):
    _interleave_rope_halves(arrays, text)  # Without rope, this leaves the scores as they are.
    _change(arrays, "ssm_[ad]$", lambda values: values[:, None])
    _change(arrays, "ssm_norm", lambda gains: gains.reshape(text["n_groups"], -1))


def _latent_attention(arrays, text):
    """Each head's keys are transposed, so that they can take a query into the latent space."""
    for name in _matching(arrays, "attn_kv_b"):
        heads = arrays.pop(name).reshape(text["num_attention_heads"], -1, text["kv_lora_rank"])
        keys, values = np.split(heads, [text["qk_nope_head_dim"]], axis=1)
        arrays[name.replace("kv_b", "k_b")] = keys.swapaxes(1, 2)
        arrays[name.replace("kv_b", "v_b")] = values


def _phi3(arrays, text):
    for length in ("long", "short") if text["rope_scaling"] else ():
        arrays[f"rope_factors_{length}.weight"] = np.array(text["rope_scaling"][f"{length}_factor"])


REARRANGEMENTS = {
    "deepseek2": _latent_attention,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "granite": _interleave_rope_halves,
    "nemotron_h_moe": _nemotron_h,
    "phi3": _phi3,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "smollm3": _interleave_rope_halves,
}


def _renamed(family, architecture, layer_count):
    """The text model's tensors as float32, but for MXFP4, with each layer's experts stacked."""
    groups = {}
    for key, values in tensors(family, "blocks").items():
        if not OTHER_MODALITIES.search(key):
            values = values if values.dtype == np.uint8 else values.astype(np.float32)
            groups.setdefault(gguf_name(key, architecture, layer_count), []).append(values)
    return {name: np.stack(group) if group[1:] else group[0] for name, group in groups.items()}


def _stored(name, values):
    if values.dtype == np.uint8:
        return values, gguf.GGMLQuantizationType.MXFP4
    is_matrix = values.ndim > 1 and name.endswith(".weight") and not F32_MATRICES.search(name)
    return values.astype(np.float16 if is_matrix else np.float32)


def arranged(name, *, fuses=True):
    """A variant's tensors, as `write` takes them. Older converters fuse nothing."""
    variant, architecture = VARIANTS[name], recorded()[name]["architecture"]
    text = text_config(config(variant.family, "blocks"))
    arrays = _renamed(variant.family, architecture, text["num_hidden_layers"])
    if NO_MTP in variant.flags:
        for key in _matching(arrays, rf"^blk\.{text['num_hidden_layers']}\."):
            del arrays[key]
    _change(arrays, r"(conv1d|\.conv)\.weight", np.squeeze)
    _change(arrays, "ssm_a$", lambda logarithms: -np.exp(logarithms))
    if rearrange := REARRANGEMENTS.get(architecture):
        rearrange(arrays, text)
    fusions = ["attn_qkv_gate", "ssm_beta_alpha"] * (architecture == "qwen35")
    fusions += ["ffn_gate_up_exps"] * (FUSE_EXPERTS in variant.flags)
    fusions += ["attn_qkv"] * (FUSE_QKV in variant.flags)
    for fused in fusions if fuses else ():
        _fuse(arrays, fused)
    return {key: _stored(key, values) for key, values in arrays.items()}


def write(path, name, arrays=None, *, changes=None):
    """Writes a variant. A tensor may be a pair of blocks and their type.

    `changes` has new values for model keys, less the architecture's prefix. `None` removes one.
    """
    record, types = recorded()[name], gguf.GGUFValueType
    writer, keys = gguf.GGUFWriter(path, record["architecture"]), dict(record["keys"])
    for key, value in (changes or {}).items():
        key = f"{record['architecture']}.{key}"
        field = keys.pop(key)
        keys |= {} if value is None else {key: field | {"value": value}}
    for key, field in keys.items():
        if isinstance(field["value"], list):
            writer.add_key_value(key, field["value"], types.ARRAY, types[field["type"]])
        else:
            writer.add_key_value(key, field["value"], types[field["type"]])
    for key, value in vocabulary(VARIANTS[name].family, "blocks").items():
        writer.add_key_value(key, value, types.get_type(value))
    for key, value in (arrays or arranged(name)).items():
        values, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(key, np.ascontiguousarray(values), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
