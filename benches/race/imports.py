"""Checks conversion: lone GGUF files against llama.cpp's ids, and a large mixture under a cap."""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import cap
import numpy as np
import publish
import quality
from models import HOME, SUBJECTS
from peer import Peer

import powerinfer2

TOKENIZE = """
import json, sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], vocab_only=True, verbose=False)
print(json.dumps(model.tokenize(open(sys.argv[2], "rb").read(), special=True)))
"""
CONVERT = """
import json, sys, time, powerinfer2
start = time.perf_counter()
path = powerinfer2.convert(sys.argv[1], sys.argv[1] + ".pi2")
seconds = time.perf_counter() - start
peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) >> 10
model = powerinfer2.load(path)
stats = model.generate("Once upon a time", max_tokens=32, temperature=1, seed=0).stats
print(json.dumps([path.stat().st_size >> 20, seconds, peak, stats.decode_tokens_per_second]))
"""
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}


def gguf_files(prose: Path) -> list[publish.Row]:
    peer, rows = Peer(HOME), []
    peer.install()
    warnings.simplefilter("ignore", powerinfer2.PowerInferWarning)
    for subject in (SUBJECTS["small"], SUBJECTS["moe"]):
        with powerinfer2.load(subject.converted(reuse=True)) as model:
            ids = quality.evaluation_ids(model, prose, 2)
        exact = np.split(quality.in_peer("reference", subject.checkpoint(), ids), 3)[0]
        for kind in ("Q8_0", "Q4_K_M", "Q4_0"):
            gguf = peer.gguf(subject.name, subject.checkpoint, kind)
            expected = json.loads(
                subprocess.check_output([peer.python, "-c", TOKENIZE, gguf, prose])
            )
            own = np.split(quality.in_peer("llama_cpp", gguf, ids), 3)[0]
            row = {
                "model": subject.name,
                "file": kind,
                "KL in llama.cpp": f"{quality.divergence(exact, own):.4f}",
            }
            for weights in ("q4", "q8"):
                with tempfile.TemporaryDirectory(dir=HOME) as folder:
                    path = powerinfer2.convert(gguf, Path(folder, "model.pi2"), weights=weights)
                    with powerinfer2.load(path) as model:
                        logits = quality.ours(model, ids[: len(exact)])
                        same = model.tokenize(prose.read_bytes().decode()) == expected
                        reply = model.chat(
                            [{"role": "user", "content": "What is the capital of France?"}],
                            max_tokens=16,
                        )
                row[f"as {weights}"] = f"{quality.divergence(exact, logits):.4f}"
                print(f"{gguf.name} as {weights}: {reply.text!r}", file=sys.stderr)
            rows.append(row | {"ids": f"{'the same' if same else 'OTHER'} {len(expected):,}"})
    return rows


def write_mixture(folder: Path, layers: int) -> None:
    """Every matrix is cut from one run of noise. Shards that are there already stay."""
    from safetensors.numpy import save_file

    random = np.random.default_rng(0)
    noise = (random.standard_normal(1 << 23, np.float32) * 0.02).astype(np.float16)
    places = {}

    def save(shard: str, shapes: dict[str, tuple[int, ...]]) -> None:
        def draw(*shape: int) -> np.ndarray:
            if len(shape) == 1:
                return np.ones(shape, np.float16)
            start = random.integers(1 << 22)
            return np.resize(noise[start : start + np.prod(shape)], shape)

        places.update({f"{name}.weight": shard for name in shapes})
        if not (folder / shard).exists():
            save_file(
                {f"{name}.weight": draw(*shape) for name, shape in shapes.items()}, folder / shard
            )

    table = (QWEN3_30B["vocab_size"], 2048)
    save(
        "outer.safetensors", {"model.embed_tokens": table, "lm_head": table, "model.norm": (2048,)}
    )
    parts = {
        "input_layernorm": (2048,),
        "post_attention_layernorm": (2048,),
        "mlp.gate": (128, 2048),
    }
    attention = {
        "q_proj": (4096, 2048),
        "k_proj": (512, 2048),
        "v_proj": (512, 2048),
        "o_proj": (2048, 4096),
    }
    parts |= {
        f"self_attn.{n}": s for n, s in (attention | {"q_norm": (128,), "k_norm": (128,)}).items()
    }
    expert = {"gate_proj": (768, 2048), "up_proj": (768, 2048), "down_proj": (2048, 768)}
    parts |= {
        f"mlp.experts.{e}.{name}": shape for e in range(128) for name, shape in expert.items()
    }
    for layer in range(layers):
        save(f"{layer}.safetensors", {f"model.layers.{layer}.{n}": s for n, s in parts.items()})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(QWEN3_30B | {"num_hidden_layers": layers}))
    (folder / "tokenizer.json").write_bytes(
        (SUBJECTS["small"].checkpoint() / "tokenizer.json").read_bytes()
    )


def large_mixture(counts: list[int]) -> list[publish.Row]:
    rows = []
    with tempfile.TemporaryDirectory(dir=HOME) as home:
        (folder := Path(home, "mixture")).mkdir()
        for layers in counts:
            write_mixture(folder, layers)
            for shard in folder.iterdir():
                cap.evict(shard)
            mib, seconds, peak, speed = json.loads(
                cap.run([sys.executable, "-c", CONVERT, folder], "", 1024)
            )
            cells = (layers, mib, f"{seconds:.0f}", peak, f"{speed:.1f}")
            titles = ("layers", "q4 MiB", "seconds to convert", "peak MiB", "decode tok/s")
            rows.append(dict(zip(titles, map(str, cells), strict=True)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = parser.add_subparsers(required=True, dest="table")
    tables.add_parser("gguf").add_argument("prose", type=Path, help="a text file")
    tables.add_parser("large").add_argument("--layers", type=int, nargs="+", default=[1, 3, 11])
    arguments = parser.parse_args()
    rows = (
        gguf_files(arguments.prose)
        if arguments.table == "gguf"
        else large_mixture(arguments.layers)
    )
    print(*publish.table(rows), sep="\n")


if __name__ == "__main__":
    main()
