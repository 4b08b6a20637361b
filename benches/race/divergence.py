"""The KL divergence of logits, and the two jobs for it that run in the peer's Pythons.

A job is JSON on the standard input: a model's `path`, `threads`, and `windows`. A window has its
token `ids`, and the path of its `reference` logits.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def divergence(exact: np.ndarray, rough: np.ndarray) -> float:
    """The mean over rows of KL(exact || rough), in nats."""

    def log_softmax(logits: np.ndarray) -> np.ndarray:
        shifted = logits.astype(np.float64) - logits.max()
        return shifted - np.log(np.exp(shifted).sum())

    pairs = ((log_softmax(p), log_softmax(q)) for p, q in zip(exact, rough, strict=True))
    return float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))


def save_references(job: dict[str, Any]) -> None:
    """Runs the checkpoint with transformers, in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(job["threads"])
    model = AutoModelForCausalLM.from_pretrained(job["path"], dtype=torch.float32)
    for window in job["windows"]:
        partial = Path(window["reference"]).with_suffix(".partial.npy")
        with torch.no_grad():
            np.save(partial, model(torch.tensor([window["ids"]])).logits[0].numpy())
        partial.rename(window["reference"])


def print_llama_cpp_scores(job: dict[str, Any]) -> None:
    """Prints a list with each window's divergence."""
    import llama_cpp as llama

    length = len(job["windows"][0]["ids"])
    sizes = {"n_ctx": length, "n_batch": length, "n_ubatch": length}
    threads = {"n_threads": job["threads"], "n_threads_batch": job["threads"]}
    model = llama.Llama(job["path"], logits_all=True, verbose=False, **sizes, **threads)
    scores = []
    for window in job["windows"]:
        model.reset()
        model.eval(window["ids"])
        scores.append(divergence(np.load(window["reference"]), model.scores[:length]))
    print(json.dumps(scores))


if __name__ == "__main__":
    jobs = {"reference": save_references, "llama.cpp": print_llama_cpp_scores}
    jobs[sys.argv[1]](json.load(sys.stdin))
