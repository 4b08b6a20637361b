"""Drives llama.cpp's quantizer and records its importance matrix. It runs in the peer's Python.

quantizer.py importance F16.gguf TEXT OUTPUT.npz THREADS
quantizer.py quantize F16.gguf OUTPUT.gguf KIND THREADS [IMPORTANCE.npz]
"""

import ctypes
import sys
from ctypes import POINTER, c_char, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import llama_cpp as llama
import numpy as np

# Tokens that are evaluated from one empty context, as by `llama-imatrix`.
CHUNK = 512
# The ggml types of a "tuned" file's attention: Q8_0 for K and V, and Q5_K for the output.
TUNED_TYPES = {rb"attn_k\.weight": 8, rb"attn_v\.weight": 8, rb"attn_output\.weight": 13}


class Tensor(ctypes.Structure):
    """`ggml_tensor`, up to its name."""


Tensor._fields_ = [
    ("type", c_int32),
    ("buffer", c_void_p),
    ("shape", c_int64 * 4),
    ("strides", c_size_t * 4),
    ("op", c_int32),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("sources", POINTER(Tensor) * 10),
    ("view_source", c_void_p),
    ("view_offset", c_size_t),
    ("data", c_void_p),
    ("name", c_char * 64),
]


def array_of(tensor: Tensor, dtype: type) -> np.ndarray:
    """A view of a tensor of 4-byte values, with four axes and the rows' axis last."""
    shape, strides = tensor.shape[::-1], tensor.strides[::-1]
    span = 4 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
    return np.ndarray(shape, dtype, (c_char * span).from_address(tensor.data), strides=strides)


class Importance:
    """The mean square of each input of each matrix in the layers, and for each expert apart."""

    def __init__(self) -> None:
        self.sums: dict[str, np.ndarray] = {}
        self.counts: dict[str, np.ndarray] = {}
        self.op_name = llama.llama_cpp._lib.ggml_op_name
        self.op_name.restype = c_char_p

    def on_node(self, address: int, asking: bool, _: object) -> bool:
        """llama.cpp first asks whether a node is of interest, and calls again once it has run."""
        node = Tensor.from_address(address)
        if asking:
            is_product = self.op_name(node.op) in (b"MUL_MAT", b"MUL_MAT_ID")
            return is_product and node.sources[0].contents.name.startswith(b"blk.")
        weights = node.sources[0].contents
        columns, expert_count = weights.shape[0], weights.shape[2]
        squares = np.square(array_of(node.sources[1].contents, np.float32))
        if self.op_name(node.op) == b"MUL_MAT_ID":
            experts = array_of(node.sources[2].contents, np.int32)[0, 0]  # Tokens by top-k.
            squares = np.broadcast_to(squares[0], (*experts.shape, columns))
        else:
            experts = np.zeros(squares.shape[:-1], np.int32)
        name = weights.name.decode()
        sums = self.sums.setdefault(name, np.zeros((expert_count, columns)))
        counts = self.counts.setdefault(name, np.zeros((expert_count, 1)))
        for expert in np.unique(experts):
            routed = squares[experts == expert]
            sums[expert] += routed.sum(axis=0, dtype=np.float64)
            counts[expert] += len(routed)
        return True

    def means(self) -> dict[str, np.ndarray]:
        """An expert that no token reached gets ones, as in `llama-quantize`."""
        return {
            name: np.where(counts, self.sums[name] / np.maximum(counts, 1), 1).astype(np.float32)
            for name, counts in self.counts.items()
        }


def record_importance(gguf: str, text: str, output: str, threads: str) -> None:
    llama.llama_backend_init()
    tokenizer = llama.Llama(gguf, vocab_only=True, verbose=False)
    ids = tokenizer.tokenize(Path(text).read_bytes(), add_bos=False, special=False)
    start_ids = tokenizer.tokenize(b"", add_bos=True)
    model = llama.llama_model_load_from_file(gguf.encode(), llama.llama_model_default_params())
    importance, options = Importance(), llama.llama_context_default_params()
    options.n_ctx = options.n_batch = options.n_ubatch = CHUNK
    options.n_threads = options.n_threads_batch = int(threads)
    options.cb_eval = llama.ggml_backend_sched_eval_callback(importance.on_node)
    context = llama.llama_init_from_model(model, options)
    batch, length = llama.llama_batch_init(CHUNK, 0, 1), CHUNK - len(start_ids)
    for start in range(0, len(ids), length):
        chunk = start_ids + ids[start : start + length]
        batch.n_tokens = len(chunk)
        for place, token in enumerate(chunk):
            batch.token[place], batch.pos[place] = token, place
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
            batch.logits[place] = True  # The last layer's FFN sees only tokens that want logits.
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        if llama.llama_decode(context, batch):
            sys.exit("llama_decode failed")
    with Path(output).open("wb") as file:
        np.savez(file, **importance.means())


def quantize(gguf: str, output: str, kind: str, threads: str, importance: str = "") -> None:
    file_type, _, variant = kind.partition("-")
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{file_type}")
    options.nthread = int(threads)
    means = list(np.load(importance).items()) if importance else []
    # Both lists end with an empty entry.
    if importance:
        entries = [(name.encode(), np.ctypeslib.as_ctypes(v.ravel()), v.size) for name, v in means]
        options.imatrix = (llama.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    if variant == "tuned":
        overrides = llama.llama_model_tensor_override * (len(TUNED_TYPES) + 1)
        options.tt_overrides = overrides(*TUNED_TYPES.items())
    sys.exit(llama.llama_model_quantize(gguf.encode(), output.encode(), ctypes.byref(options)))


if __name__ == "__main__":
    {"importance": record_importance, "quantize": quantize}[sys.argv[1]](*sys.argv[2:])
