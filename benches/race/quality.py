"""Measures how far each engine's quantized model is from the unquantized one, on three texts.

The figure is the mean KL divergence, in nats, from transformers' float32 distribution.
"""

import argparse
import json
import shlex
import subprocess
import sys
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from powerinfer2 import Model

WINDOW = 512
KINDS = ("prose", "code", "chat")
PEERS = {"q4": ("Q4_K_M", "Q4_0"), "q8": ("Q8_0",)}
# What the model gets of a 500 MiB cap, beside Python and the margin.
FAST_MEMORY = "460MiB"


def reference(checkpoint: str, ids: list[int]) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        windows = torch.tensor(ids).view(-1, 1, WINDOW)
        return np.concatenate([model(window).logits[0].numpy() for window in windows])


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


def in_peer(function: str, path: Path, ids: list[int]) -> np.ndarray:
    """One of the first two functions here, in the peer's Python. Its result is kept."""
    from models import HOME
    from peer import Peer

    saved = HOME / f"logits-{zlib.crc32(repr([str(path), ids]).encode()):08x}.npy"
    if not saved.exists():
        command = [Peer(HOME).python, __file__, "--peer", function, path, json.dumps(ids), saved]
        subprocess.run(command, check=True, capture_output=True)
    return np.load(saved)


def ours(model: "Model", ids: list[int], *, stepwise: bool = False) -> np.ndarray:
    windows = np.reshape(ids, (-1, WINDOW))
    return np.concatenate([model.logits(window, stepwise=stepwise) for window in windows])


def evaluation_ids(model: "Model", prose: Path, windows: int) -> list[int]:
    """So many windows of each of `KINDS`."""
    length = WINDOW * windows
    texts = [prose.read_text(encoding="utf-8"), Path(shlex.__file__).read_text()]
    messages = json.loads(Path(__file__).with_name("chat.json").read_text())
    parts = map(model.tokenize, [*(text[: 16 * length] for text in texts), messages])
    if len(ids := [token for part in parts for token in part[:length]]) < 3 * length:
        sys.exit("A text is too short; lower --windows.")
    return ids


def main() -> None:
    import publish
    from models import HOME, REAL, SUBJECTS
    from peer import Peer

    import powerinfer2

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, help="a text file")
    parser.add_argument("--models", nargs="+", choices=REAL, default=REAL)
    parser.add_argument("--weights", choices=PEERS, default="q4")
    parser.add_argument("--windows", type=int, default=2, help=f"of {WINDOW} tokens each")
    parser.add_argument("--reuse", action="store_true", help="keep the last run's .pi2 files")
    arguments = parser.parse_args()
    peer = Peer(HOME)
    peer.install()

    def row(name: str, label: str, file: Path, logits: np.ndarray, exact: np.ndarray) -> None:
        scores = map(divergence, np.split(exact, 3), np.split(logits, 3))
        cells = {kind: f"{kl:.4f}" for kind, kl in zip(KINDS, scores, strict=True)}
        size = {"model": name, "weights": label, "file MiB": str(file.stat().st_size >> 20)}
        rows.append(size | cells)
        print(*publish.table(rows)[-1 if rows[1:] else 0 :], sep="\n", flush=True)

    rows: list[publish.Row] = []
    for name in arguments.models:
        subject = SUBJECTS[name]
        path = subject.converted(reuse=arguments.reuse, weights=arguments.weights)
        with powerinfer2.load(path) as model:
            ids = evaluation_ids(model, arguments.prose, arguments.windows)
            exact = in_peer("reference", subject.checkpoint(), ids)
            row(name, arguments.weights, path, ours(model, ids), exact)
        if name == "moe" and arguments.weights == "q4":
            with powerinfer2.load(path, mode="fast", memory=FAST_MEMORY, context=WINDOW) as model:
                row(name, "q4, fast mode", path, ours(model, ids, stepwise=True), exact)
        for kind in PEERS[arguments.weights]:
            gguf = peer.gguf(name, subject.checkpoint, kind)
            row(name, kind, gguf, in_peer("llama_cpp", gguf, ids), exact)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        function, path, ids, output = sys.argv[2:]
        run = {"reference": reference, "llama_cpp": llama_cpp}[function]
        np.save(output, run(path, json.loads(ids)))
    else:
        main()
