"""Describe a model, or trace a few of its tokens."""

import argparse
import json
from pathlib import Path
from typing import Any

from .. import _core, _sources
from .._model_file import open_repairing
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_loading(parser)
    parser.add_argument("--json", action="store_true", help="print the file's whole header")
    parser.add_argument("--trace", metavar="FILE", help="load it, and write a Chrome trace")


def main(arguments: argparse.Namespace) -> None:
    if arguments.trace:
        _trace(arguments)
    file = _sources.converted(arguments.model, arguments.weights, arguments.revision, None)
    path, header = file.path, open_repairing([file], lambda: _core.read_header(file.path))
    if arguments.json:
        print(header)
        return
    fields = json.loads(header)
    rows = {"file": f"{path} ({_size(path.stat().st_size)})", **_describe(fields)}
    if rates := fields["miss_rates"]:
        shares = (10, 25, 50, 75)
        misses = [f"{rates[share * (len(rates) - 1) // 100]:.0%} at {share}%" for share in shares]
        rows["miss rate"] = f"{', '.join(misses)} of the FFN cached"
    for name, value in rows.items():
        print(f"{name:<14}{value}")
    if any(layer["ffn"]["profile"] for layer in fields["layers"]):
        print("\nlayer  firing  skew   hot  predictor  recall  density")
        for index, layer in enumerate(fields["layers"]):
            print(f"{index:>5}", _sparsity(layer["ffn"]))


def _trace(arguments: argparse.Namespace) -> None:
    with flags.load_model(arguments, trace=True) as model:
        for step, _ in enumerate(
            model.stream("Once upon a time", max_tokens=12, temperature=1, seed=0)
        ):
            if step == 7:
                model.take_trace()  # The first steps fill the caches, and are not typical.
        Path(arguments.trace).write_text(model.take_trace())


def _clusters(expert: dict[str, Any]) -> list[dict[str, Any]]:
    return [*expert["clusters"], *(expert["cold"] or {}).get("clusters", [])]


def _sparsity(ffn: dict[str, Any]) -> str:
    profile, experts = ffn["profile"], ffn["experts"]
    hot = sum(cluster["neurons"] for expert in experts for cluster in expert["clusters"])
    neurons = sum(cluster["neurons"] for expert in experts for cluster in _clusters(expert))
    predictor = _stored_bytes([(expert["cold"] or {}).get("predictor") for expert in experts])
    return (
        f"{profile['firing_rate']:>7.1%}{profile['skew']:>6.0%}{hot / neurons:>6.0%}"
        f"{_size(predictor) if predictor else 'none':>11}"
        f"{profile['recall']:>8.1%}{profile['density']:>9.1%}"
    )


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.0f} KiB"


def _stored_bytes(node: object) -> int:
    """The sum of all the sections under a part of the header."""
    if isinstance(node, dict):
        return int(node["bytes"]) if "crc" in node else _stored_bytes(list(node.values()))
    return sum(map(_stored_bytes, node)) if isinstance(node, list) else 0


def _describe(header: dict[str, Any]) -> dict[str, str]:
    source, shape, layers = header["source"], header["architecture"], header["layers"]
    experts = layers[0]["ffn"]["experts"]
    clusters = [c for layer in layers for e in layer["ffn"]["experts"] for c in _clusters(e)]
    largest = max(clusters, key=_stored_bytes)
    ffn = f"{sum(cluster['neurons'] for cluster in _clusters(experts[0]))} neurons"
    if len(experts) > 1:
        ffn = f"{shape['active_experts']} of {len(experts)} experts, each of {ffn}"
    streamed = _stored_bytes(clusters)
    embedding, activation = header["embedding"], shape["activation"]
    kv_bytes = 4 * len(layers) * shape["kv_heads"] * shape["head_dim"]
    return {
        "model": f"{source['name']} ({source['family']})",
        "weights": f"{source['parameters']:,} in {source['weights']}",
        "layers": f"{len(layers)} of width {shape['hidden']}",
        "attention": f"{shape['heads']} heads of {shape['head_dim']}, {shape['kv_heads']} for KV",
        "FFN": f"{ffn} ({activation if isinstance(activation, str) else 'reglu'})",
        "vocabulary": f"{shape['vocabulary']:,}",
        "context": f"up to {shape['context_limit']:,} tokens, at {_size(kv_bytes)} each",
        "chat template": "yes" if header["text"]["chat_template"] else "no",
        "always in RAM": _size(_stored_bytes([layers, header["head"]]) - streamed),
        "clusters": f"{_size(streamed)} in {len(clusters):,} of up to {largest['neurons']} neurons "
        f"({_size(_stored_bytes(largest))})",
        "embeddings": _size(_stored_bytes(embedding)) if embedding else "tied to the head",
    }
