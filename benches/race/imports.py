"""Checks conversion: GGUF files against llama.cpp, the speed of an import, and a large mixture."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from statistics import median

import cap
import numpy as np
import publish
from evaluation import Evaluation
from models import HOME, REAL, SUBJECTS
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
IMPORT_CAP_MIB = 400
# An import may run in a child process, so CPU time and the peak include children.
TIMED_IMPORT = """
import json, os, resource, sys, time, powerinfer2
start = time.perf_counter()
with powerinfer2.convert(*sys.argv[1:], weights="auto").open("rb") as result:
    os.fsync(result.fileno())
seconds = time.perf_counter() - start
own_peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
peak = max(own_peak, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
print(json.dumps({"seconds": seconds, "cpu_seconds": sum(os.times()[:4]), "peak_kib": peak}))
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
    """Each file's ids against llama.cpp's, and its KL on the prose as each kind of weights."""
    peer, rows = Peer(HOME), []
    peer.install()
    warnings.simplefilter("ignore", powerinfer2.PowerInferWarning)
    for subject in (SUBJECTS["small"], SUBJECTS["moe"]):
        evaluation = Evaluation(subject, peer, prose, windows_per_text=2)
        for kind in ("Q8_0", "Q4_K_M", "Q4_0"):
            gguf = peer.gguf(subject.name, subject.checkpoint, kind)
            expected = json.loads(
                subprocess.check_output([peer.python, "-c", TOKENIZE, gguf, prose])
            )
            row = {"model": subject.name, "file": kind}
            row["KL in llama.cpp"] = f"{evaluation.of_llama_cpp(gguf).divergences['prose']:.4f}"
            for weights in ("auto", "q4", "q8"):
                with tempfile.TemporaryDirectory(dir=HOME) as folder:
                    path = powerinfer2.convert(gguf, Path(folder, "model.pi2"), weights=weights)
                    row[f"as {weights}"] = f"{evaluation.of_ours(path).divergences['prose']:.4f}"
                    with powerinfer2.load(path) as model:
                        same = model.tokenize(prose.read_bytes().decode()) == expected
                        reply = model.chat(
                            [{"role": "user", "content": "What is the capital of France?"}],
                            max_tokens=16,
                        )
                print(f"{gguf.name} as {weights}: {reply.text!r}", file=sys.stderr)
            rows.append(row | {"ids": f"{'the same' if same else 'OTHER'} {len(expected):,}"})
    return rows


def import_speed(gguf: Path, rounds: int) -> publish.Row:
    """Each round starts from a cold page cache, and ends when the result is on the disk."""
    results = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory(dir=HOME) as folder:
            cap.evict(gguf)
            command = [sys.executable, "-c", TIMED_IMPORT, gguf, Path(folder, "imported.pi2")]
            results.append(json.loads(cap.run(command, "", IMPORT_CAP_MIB)))
    middle = {key: median(result[key] for result in results) for key in results[0]}
    mib = gguf.stat().st_size / 2**20
    return {
        "file": gguf.stem,
        "MiB": f"{mib:.0f}",
        "seconds": f"{middle['seconds']:.1f}",
        "CPU seconds": f"{middle['cpu_seconds']:.1f}",
        "MiB/s": f"{mib / middle['seconds']:.0f}",
        "peak MiB": f"{middle['peak_kib'] / 1024:.0f}",
        "machine": publish.machine(len(os.sched_getaffinity(0))),
    }


def import_speeds(arguments: argparse.Namespace) -> list[publish.Row]:
    if not (files := arguments.gguf):
        peer = Peer(HOME)
        peer.install()
        files = [
            peer.gguf(name, SUBJECTS[name].checkpoint, kind)
            for name in arguments.models
            for kind in arguments.files
        ]
    rows = [import_speed(gguf, arguments.rounds) for gguf in files]
    if arguments.publish:
        publish.merge("import-speed", rows, key=("file",))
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


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = parser.add_subparsers(required=True, dest="table")
    gguf = tables.add_parser("gguf", help="ids, and the cost of rounding a GGUF file again")
    gguf.add_argument("prose", type=Path, help="a text file")
    gguf.set_defaults(measure=lambda arguments: gguf_files(arguments.prose))
    speed = tables.add_parser("speed", help=f"MiB a second, under a cap of {IMPORT_CAP_MIB} MiB")
    speed.add_argument("gguf", nargs="*", type=Path, help="in place of --models and --files")
    speed.add_argument("--models", nargs="+", choices=REAL, default=["moe", "dense"])
    speed.add_argument("--files", nargs="+", metavar="KIND", default=["Q4_K_M-imatrix"])
    speed.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    speed.add_argument("--publish", action="store_true", help="rewrite the docs' rows")
    speed.set_defaults(measure=import_speeds)
    large = tables.add_parser("large", help="a generated mixture, converted under a cap")
    large.add_argument("--layers", type=int, nargs="+", default=[1, 3, 11])
    large.set_defaults(measure=lambda arguments: large_mixture(arguments.layers))
    arguments = parser.parse_args(command_line)
    print(*publish.table(arguments.measure(arguments)), sep="\n")


if __name__ == "__main__":
    main()
