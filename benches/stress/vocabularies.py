"""Compares the stated least memory with a process's real peak growth, for large vocabularies.

Each argument is a GGUF file that has a vocabulary, such as those in llama.cpp's `models` folder.
It gets a tiny model with random weights, so that nearly all the memory is the tokenizer's.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

import powerinfer2

CONTEXT = 1024
WIDTH = 32
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
# Loads the model in the least memory, and then does all that takes memory for text.
WORK = f"""
import sys, powerinfer2

def resident(field):
    return int(open("/proc/self/status").read().partition(field)[2].split()[0]) << 10

before = resident("VmRSS:")
model = powerinfer2.load(sys.argv[1], memory=int(sys.argv[2]), context={CONTEXT})
schema = {{"type": "array", "items": {{"type": "string", "maxLength": 300}}, "minItems": 2}}
model.chat([{{"role": "user", "content": "Hello"}}], json_schema=schema, max_tokens=20)
try:  # This automaton grows with each character, until it has filled its room.
    endless = {{"type": "string", "pattern": r"^[\\p{{L}} ]{{5000,9000}}$"}}
    model.generate("Hello", json_schema=endless, temperature=9, seed=0)
except powerinfer2.ArgumentError:
    pass
for text in (" " * 500_000, "1,2." * 100_000):
    try:
        model.chat([{{"role": "user", "content": text}}], max_tokens=1)
    except powerinfer2.ContextError:
        pass
print(resident("VmHWM:") - before)
"""


def write_model(folder: Path, tokens: list[str], merges: list[list[str]] | list[str]) -> Path:
    """Converts a Llama of one narrow layer that has this byte-level vocabulary."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    vocabulary = {token: index for index, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    config = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": len(tokens)}
    files = {
        "tokenizer.json": {"pre_tokenizer": byte_level, "model": model, "decoder": byte_level},
        "tokenizer_config.json": {"chat_template": TEMPLATE},
        "config.json": config | {"tie_word_embeddings": True},
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents, ensure_ascii=False, indent=2))
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"]
    matrices += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {f"layers.0.{name}": (WIDTH, WIDTH) for name in matrices}
    shapes |= {f"layers.0.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    shapes |= {"embed_tokens": (len(tokens), WIDTH), "norm": (WIDTH,)}
    draw = np.random.default_rng(0).standard_normal
    weights = {f"model.{name}.weight": draw(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return powerinfer2.convert(folder, folder / "model.pi2", weights="q8")


def least_memory(path: Path) -> int:
    try:
        powerinfer2.load(path, memory=1, context=CONTEXT)
    except powerinfer2.BudgetError as refusal:
        return refusal.minimum
    raise AssertionError("one byte was enough")


def peak_growth(path: Path, memory: int) -> int:
    return int(subprocess.check_output([sys.executable, "-c", WORK, path, str(memory)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    print("| vocabulary | tokens | merges | spelled as | stated MiB | peak growth MiB |")
    print("|---" * 6 + "|")
    for file in parser.parse_args().files:
        fields = gguf.GGUFReader(file).fields
        tokens, lines = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "merges"))
        known = set(tokens)
        pairs = [line.split(" ") for line in lines]
        pairs = [pair for pair in pairs if len(pair) == 2 and {*pair, "".join(pair)} <= known]
        for spelling, merges in (("pairs", pairs), ("strings", list(map(" ".join, pairs)))):
            with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
                path = write_model(Path(folder), tokens, merges)
                stated = least_memory(path)
                sizes = [f"{size / 2**20:.0f}" for size in (stated, peak_growth(path, stated))]
            cells = [file.stem, f"{len(tokens):,}", f"{len(merges):,}", spelling, *sizes]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
