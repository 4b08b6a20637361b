"""llama.cpp's side of `family_parity.py`. Each job runs in one of the peer's Pythons.

family_jobs.py convert LLAMA_CPP_SOURCE
family_jobs.py quantize F16.gguf Q4_K_M.gguf FLOATS.gguf THREADS [MXFP4]
family_jobs.py logits Q4_K_M.gguf FLOATS.gguf OUTPUT.npz THREADS ID...
"""

import ctypes
import json
import sys
from functools import partialmethod
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

GGML_F32, GGML_MXFP4 = 0, 39
# The tokens whose logits are compared. llama.cpp spares the others the last layer's FFN.
ROWS = slice(3, None, 4)
# F32 is many times slower than Q4_K_M, so the reference covers only the first tokens.
REFERENCE_TOKENS = 256


def convert(source: str) -> None:
    """Runs the converter for each line of the standard input, and answers with a line.

    A line is JSON: a checkpoint's `folder`, the `output`, the converter's `flags`, and the keys of
    the `vocabulary`. The converter refuses tokenizers that it does not know, so the step that
    writes the `tokenizer.*` keys is replaced. Nothing else is.
    """
    sys.path.insert(0, source)
    import convert_hf_to_gguf as converter

    def set_vocab(model: Any, keys: dict[str, Any]) -> None:
        types = converter.gguf.GGUFValueType
        for key, value in keys.items():
            value_type = types.UINT32 if isinstance(value, int) else types.get_type(value)
            model.gguf_writer.add_key_value(key, value, value_type)

    for job in map(json.loads, sys.stdin):
        config = json.loads((Path(job["folder"]) / "config.json").read_text())
        kind = converter.get_model_class(config["architectures"][0])
        sys.argv[1:] = [
            job["folder"],
            "--outtype",
            "f16",
            "--outfile",
            job["output"],
            *job["flags"],
        ]
        vocabulary = partialmethod(set_vocab, job["vocabulary"])
        # The converter stores `--no-mtp` in the class, where the next job would find it.
        with mock.patch.multiple(kind, set_vocab=vocabulary, no_mtp=False):
            converter.main()
        print("converted", flush=True)


def quantize(f16: str, quantized: str, floats: str, threads: str, experts: str = "") -> None:
    """Writes the Q4_K_M file, and then that file's values as F32.

    With `experts` of `MXFP4`, the experts stay in that type, as in the published files of gpt-oss.
    """
    import llama_cpp as llama

    def run(source: str, target: str, file_type: int, overrides: dict[bytes, int]) -> None:
        options = llama.llama_model_quantize_default_params()
        options.ftype, options.nthread, options.allow_requantize = file_type, int(threads), True
        if overrides:
            entries = llama.llama_model_tensor_override * (len(overrides) + 1)
            options.tt_overrides = entries(*overrides.items())
        if llama.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(options)):
            sys.exit(f"llama.cpp could not quantize {source}")

    kept = {rb"_exps\.weight": GGML_MXFP4} if experts == "MXFP4" else {}
    run(f16, quantized, llama.LLAMA_FTYPE_MOSTLY_Q4_K_M, kept)
    run(quantized, floats, llama.LLAMA_FTYPE_ALL_F32, {})


def save_logits(quantized: str, floats: str, output: str, threads: str, *ids: str) -> None:
    """The `peer` has llama.cpp's defaults. The `reference` keeps even its KV cache in F32."""
    import llama_cpp as llama

    def logits(path: str, tokens: list[int], **changes: int) -> np.ndarray:
        model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
        if not model:
            sys.exit(f"llama.cpp could not load {path}")
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = len(ids)
        options.n_threads = options.n_threads_batch = int(threads)
        for name, value in changes.items():
            setattr(options, name, value)
        context = llama.llama_init_from_model(model, options)
        batch, rows = llama.llama_batch_init(len(tokens), 0, 1), range(len(tokens))[ROWS]
        batch.n_tokens = len(tokens)
        for place, token in enumerate(tokens):
            batch.token[place], batch.pos[place], batch.logits[place] = token, place, place in rows
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
        if llama.llama_decode(context, batch):
            sys.exit("llama_decode failed")
        size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        return np.array([llama.llama_get_logits_ith(context, row)[:size] for row in rows], "f")

    llama.llama_backend_init()
    tokens = [int(token) for token in ids]
    exact = {"type_k": GGML_F32, "type_v": GGML_F32}
    exact["flash_attn_type"] = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    reference = logits(floats, tokens[:REFERENCE_TOKENS], **exact)
    np.savez(output, peer=logits(quantized, tokens), reference=reference)


if __name__ == "__main__":
    {"convert": convert, "quantize": quantize, "logits": save_logits}[sys.argv[1]](*sys.argv[2:])
