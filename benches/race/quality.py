"""Measures how far each engine's quantized model is from the unquantized one, on a text file.

The figure is the mean KL divergence, in nats, from transformers' float32 distribution.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

WINDOW = 512


def reference(checkpoint: str, ids: list[int]) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor(ids).view(-1, WINDOW)).logits.flatten(0, 1).numpy()


def llama_cpp(gguf: str, ids: list[int]) -> np.ndarray:
    import llama_cpp as llama

    model = llama.Llama(gguf, n_ctx=WINDOW, n_batch=WINDOW, logits_all=True, verbose=False)
    rows = []
    for start in range(0, len(ids), WINDOW):
        model.reset()
        model.eval(ids[start : start + WINDOW])
        rows.append(model.scores[:WINDOW].copy())
    return np.concatenate(rows)


def divergence(exact: np.ndarray, rough: np.ndarray) -> float:
    def log_softmax(logits: np.ndarray) -> np.ndarray:
        shifted = logits.astype(np.float64) - logits.max()
        return shifted - np.log(np.exp(shifted).sum())

    pairs = ((log_softmax(p), log_softmax(q)) for p, q in zip(exact, rough, strict=True))
    return float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))


def main() -> None:
    from models import HOME, REAL, SUBJECTS
    from peer import Peer

    import powerinfer2

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", choices=REAL, default=REAL)
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens each")
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8")[: 16 * WINDOW * arguments.windows]
    peer = Peer(HOME)
    peer.install()

    def in_peer(function: str, path: Path, ids: list[int]) -> np.ndarray:
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            command = [peer.python, __file__, "--peer", function, path, json.dumps(ids), file.name]
            subprocess.run(command, check=True, capture_output=True)
            return np.load(file.name)

    print("| model | weights | KL, ours | KL, llama.cpp | file MiB, ours | file MiB, llama.cpp |")
    print("|---" * 6 + "|")
    for name in arguments.models:
        checkpoint, exact = SUBJECTS[name].checkpoint(), None
        for weights, kind in (("q8", "Q8_0"), ("q4", "Q4_0")):
            path = powerinfer2.convert(checkpoint, HOME / f"{name}-{weights}.pi2", weights=weights)
            with powerinfer2.load(path) as model:
                ids = model.tokenize(text)[: WINDOW * arguments.windows]
                if len(ids) < WINDOW * arguments.windows:
                    sys.exit(f"{arguments.text} has only {len(ids)} tokens; lower --windows.")
                windows = np.reshape(ids, (-1, WINDOW))
                ours = np.concatenate([model.logits(window) for window in windows])
            exact = in_peer("reference", checkpoint, ids) if exact is None else exact
            gguf = peer.gguf(name, checkpoint, kind)
            cells = [f"{divergence(exact, x):.4f}" for x in (ours, in_peer("llama_cpp", gguf, ids))]
            cells += [str(file.stat().st_size >> 20) for file in (path, gguf)]
            print(f"| {name} | {weights}, {kind} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        function, path, ids, output = sys.argv[2:]
        run = {"reference": reference, "llama_cpp": llama_cpp}[function]
        np.save(output, run(path, json.loads(ids)))
    else:
        main()
