"""Writes the synthetic flagship: a Q4_K_M GGUF file with Qwen3.6-35B-A3B's shapes, of 20 GiB.

The weights are random, so the text means nothing. In each layer, the busiest 16% of the experts
serve about 65% of the uses. That skew is fixed, whereas a real model's drifts with the topic.
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cap
import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from models import HOME
from peer import Peer
from synthetic import ONES

ARCHITECTURE = "qwen35moe"
LAYERS, HIDDEN, TOKENS, ATTENTION_INTERVAL = 40, 2048, 248_320, 4
EXPERTS, TOP_K, NEURONS = 256, 8, 512
HEADS, KV_HEADS, HEAD_DIM = 16, 2, 256
DELTA_KEY_HEADS, DELTA_VALUE_HEADS, DELTA_DIM, TAPS = 16, 32, 128, 4
# The deviation of the experts' biases, as a share of that of a score from token to token.
ROUTER_SKEW = 0.75
# The variance that each layer adds to a residual stream that starts at 1.
LAYER_VARIANCE = 0.03
# The gains of the matrices that write to the residual stream, and of the head.
DOWN_GAIN, MIXER_GAIN, HEAD_GAIN = 0.35, 0.2, 2.0
# Rows are drawn in batches of about this size, which stay in the CPU's cache.
BATCH_BYTES = 1 << 19

BLOCKS = {
    Type.Q4_K: np.dtype([("d", "<f2"), ("dmin", "<f2"), ("scales", "V12"), ("codes", "V128")]),
    Type.Q6_K: np.dtype([("codes", "V192"), ("scales", "V16"), ("d", "<f2")]),
    Type.Q8_0: np.dtype([("d", "<f2"), ("codes", "V32")]),
}


def code_deviation(bits: int) -> float:
    """The standard deviation of a uniformly random code."""
    return math.sqrt((4**bits - 1) / 12)


@dataclass(frozen=True)
class Floats:
    """An F32 tensor of normally distributed values."""

    shape: tuple[int, ...]
    mean: float = 1
    deviation: float = 0
    kind: Type = Type.F32

    def batches(self, random: np.random.Generator) -> Iterator[np.ndarray]:
        yield random.normal(self.mean, self.deviation, self.shape).astype("<f4")


@dataclass(frozen=True)
class Router:
    """The residual stream starts with `ONES` ones, so the weights on them are an expert's bias."""

    layer: int
    shape: tuple[int, ...] = (EXPERTS, HIDDEN)
    kind: Type = Type.F32

    def batches(self, random: np.random.Generator) -> Iterator[np.ndarray]:
        spread = ROUTER_SKEW * math.sqrt(1 + LAYER_VARIANCE * self.layer)
        biases = spread * random.standard_normal((EXPERTS, 1))
        varying = random.standard_normal((EXPERTS, HIDDEN - ONES)) / math.sqrt(HIDDEN)
        yield np.hstack([np.tile(biases / ONES, ONES), varying]).astype("<f4")


@dataclass(frozen=True)
class Matrix:
    """Random codes under equal scales. Inputs of deviation 1 give outputs of deviation `gain`."""

    shape: tuple[int, ...]
    kind: Type = Type.Q4_K
    gain: float = 1
    updates_residual: bool = False
    """If so, each matrix of the stack starts with `ONES` rows of zeros, which spare the ones."""

    def batches(self, random: np.random.Generator) -> Iterator[np.ndarray]:
        *stack, rows, columns = self.shape
        block, per_row = BLOCKS[self.kind], columns // gguf.GGML_QUANT_SIZES[self.kind][0]
        step = max(ONES, BATCH_BYTES // (per_row * block.itemsize))
        for _ in range(math.prod(stack)):
            for first in range(0, rows, step):
                count = min(step, rows - first) * per_row
                noise = random.bit_generator.random_raw(count * block.itemsize // 8 + 1)
                blocks = np.frombuffer(noise, block, count).reshape(-1, per_row)
                self._set_scales(blocks)
                if self.updates_residual and first == 0:
                    blocks[:ONES].view(np.uint8).fill(0)
                yield blocks

    def _set_scales(self, blocks: np.ndarray) -> None:
        deviation = self.gain / math.sqrt(self.shape[-1])
        if self.kind == Type.Q4_K:
            # With every 6-bit scale and minimum at 63, a weight is 63 d (code - 7.5).
            d = np.float16(deviation / (63 * code_deviation(4)))
            blocks["d"], blocks["dmin"], blocks["scales"] = d, np.float16(7.5 * d), b"\xff" * 12
        else:
            # Q6_K's codes average -0.5, so half of the sub-blocks get a negative scale.
            blocks["d"] = np.float16(deviation / (16 * code_deviation(6)))
            blocks["scales"] = np.tile(np.int8([16, -16]), 8).tobytes()


@dataclass(frozen=True)
class Embeddings(Matrix):
    """Each row is `ONES` ones, which fill its first block, and then values of deviation 1."""

    kind: Type = Type.Q8_0

    def _set_scales(self, blocks: np.ndarray) -> None:
        blocks["d"] = np.float16(1 / code_deviation(8))
        blocks["d"][:, 0], blocks["codes"][:, 0] = 1 / 64, bytes([64] * ONES)


Tensor = Floats | Router | Matrix


def attention(mixed: Type) -> dict[str, Tensor]:
    queries, keys = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
    return {
        # Each head's query is followed by its output gate.
        "attn_q.weight": Matrix((2 * queries, HIDDEN)),
        "attn_q_norm.weight": Floats((HEAD_DIM,)),
        "attn_k.weight": Matrix((keys, HIDDEN)),
        "attn_k_norm.weight": Floats((HEAD_DIM,)),
        "attn_v.weight": Matrix((keys, HIDDEN), mixed),
        "attn_output.weight": Matrix((HIDDEN, queries), gain=MIXER_GAIN, updates_residual=True),
    }


def delta_net(mixed: Type) -> dict[str, Tensor]:
    values = DELTA_VALUE_HEADS * DELTA_DIM
    channels = 2 * DELTA_KEY_HEADS * DELTA_DIM + values
    return {
        "attn_qkv.weight": Matrix((channels, HIDDEN), mixed),
        "ssm_conv1d.weight": Floats((channels, TAPS), mean=0, deviation=0.5),
        "ssm_alpha.weight": Matrix((DELTA_VALUE_HEADS, HIDDEN)),
        "ssm_beta.weight": Matrix((DELTA_VALUE_HEADS, HIDDEN)),
        "ssm_a": Floats((DELTA_VALUE_HEADS,), mean=-0.5, deviation=0.1),
        "ssm_dt.bias": Floats((DELTA_VALUE_HEADS,), mean=-1, deviation=0.5),
        "attn_gate.weight": Matrix((values, HIDDEN)),
        "ssm_norm.weight": Floats((DELTA_DIM,)),
        "ssm_out.weight": Matrix((HIDDEN, values), gain=MIXER_GAIN, updates_residual=True),
    }


def experts(suffix: str, stack: tuple[int, ...], mixed: Type) -> dict[str, Tensor]:
    down = Matrix((*stack, HIDDEN, NEURONS), mixed, DOWN_GAIN, updates_residual=True)
    inputs = Matrix((*stack, NEURONS, HIDDEN))
    parts = {"gate": inputs, "up": inputs, "down": down}
    return {f"ffn_{part}_{suffix}.weight": matrix for part, matrix in parts.items()}


def tensors(layers: int) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {
        "token_embd.weight": Embeddings((TOKENS, HIDDEN)),
        "output_norm.weight": Floats((HIDDEN,)),
        "output.weight": Matrix((TOKENS, HIDDEN), Type.Q6_K, HEAD_GAIN),
    }
    for index in range(layers):
        # In a Q4_K_M file, about half of the layers have their value and down matrices in Q6_K.
        mixed = (Type.Q4_K, Type.Q6_K)[index % 2]
        mixer = delta_net if (index + 1) % ATTENTION_INTERVAL else attention
        layer = {
            "attn_norm.weight": Floats((HIDDEN,)),
            **mixer(mixed),
            "post_attention_norm.weight": Floats((HIDDEN,)),
            "ffn_gate_inp.weight": Router(index),
            **experts("exps", (EXPERTS,), mixed),
            "ffn_gate_inp_shexp.weight": Floats((HIDDEN,), mean=0, deviation=0.02),
            **experts("shexp", (), mixed),
        }
        named |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    return named


def add_shapes(writer: gguf.GGUFWriter, layers: int) -> None:
    writer.add_name("Synthetic 35B-A3B")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(layers)
    writer.add_context_length(1 << 18)
    writer.add_embedding_length(HIDDEN)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_uint32(f"{ARCHITECTURE}.full_attention_interval", ATTENTION_INTERVAL)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_rope_dimension_count(HEAD_DIM // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_rope_freq_base(1e7)
    writer.add_ssm_conv_kernel(TAPS)
    writer.add_ssm_state_size(DELTA_DIM)
    writer.add_ssm_group_count(DELTA_KEY_HEADS)
    writer.add_ssm_time_step_rank(DELTA_VALUE_HEADS)
    writer.add_ssm_inner_size(DELTA_VALUE_HEADS * DELTA_DIM)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(TOP_K)
    writer.add_expert_feed_forward_length(NEURONS)
    writer.add_expert_shared_feed_forward_length(NEURONS)


def add_tokenizer(writer: gguf.GGUFWriter, vocabulary: Path) -> None:
    """A vocabulary of fewer than `TOKENS` tokens is filled up with made-up words."""
    fields = gguf.GGUFReader(vocabulary).fields
    values = {key: fields[key].contents() for key in fields if key.startswith("tokenizer.")}
    missing = range(len(values[gguf.Keys.Tokenizer.LIST]), TOKENS)
    values[gguf.Keys.Tokenizer.LIST] += [f"Ġword{number}" for number in missing]
    values[gguf.Keys.Tokenizer.TOKEN_TYPE] += [int(gguf.TokenType.NORMAL)] * len(missing)
    for key, value in values.items():
        writer.add_key_value(key, value, fields[key].types[0])


def write(path: Path, layers: int, peer: Peer) -> None:
    """The vocabulary is Qwen3.5's, from llama.cpp's source. At most one tensor stays cached."""
    partial, named = path.with_suffix(".partial"), tensors(layers)
    writer = gguf.GGUFWriter(partial, ARCHITECTURE)
    add_shapes(writer, layers)
    add_tokenizer(writer, peer.llama_source / "models" / "ggml-vocab-qwen35.gguf")
    for name, tensor in named.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor.kind))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, tensor.kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    random = np.random.Generator(np.random.SFC64(0))
    with partial.open("ab") as file:
        for tensor in named.values():
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            file.writelines(batch.view(np.uint8) for batch in tensor.batches(random))
            file.flush()
            cap.evict(partial)
    partial.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, default=LAYERS, help="each takes about 0.5 GiB")
    arguments = parser.parse_args()
    peer = Peer(HOME)
    peer.install()
    write(arguments.output, arguments.layers, peer)


if __name__ == "__main__":
    main()
