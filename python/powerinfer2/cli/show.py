"""Describe a model, without loading its weights."""

import argparse
import json
from typing import Any

from .. import _core, _sources
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    parser.add_argument("--json", action="store_true", help="print the file's whole header")


def main(arguments: argparse.Namespace) -> None:
    source = (arguments.model, arguments.weights, arguments.revision, None)
    path, header = _sources.open_model(*source, lambda path: (path, _core.read_header(path)))
    if arguments.json:
        print(header)
        return
    rows = {"file": f"{path} ({_size(path.stat().st_size)})", **_describe(json.loads(header))}
    for name, value in rows.items():
        print(f"{name:<14}{value}")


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
    clusters = [c for layer in layers for e in layer["ffn"]["experts"] for c in e["clusters"]]
    largest = max(clusters, key=_stored_bytes)
    ffn = f"{sum(cluster['neurons'] for cluster in experts[0]['clusters'])} neurons"
    if len(experts) > 1:
        ffn = f"{shape['active_experts']} of {len(experts)} experts, each of {ffn}"
    streamed = _stored_bytes(clusters)
    embedding = header["embedding"]
    kv_bytes = 4 * len(layers) * shape["kv_heads"] * shape["head_dim"]
    return {
        "model": f"{source['name']} ({source['family']})",
        "weights": f"{source['parameters']:,} in {source['weights']}",
        "layers": f"{len(layers)} of width {shape['hidden']}",
        "attention": f"{shape['heads']} heads of {shape['head_dim']}, {shape['kv_heads']} for KV",
        "FFN": f"{ffn} ({shape['activation']})",
        "vocabulary": f"{shape['vocabulary']:,}",
        "context": f"up to {shape['context_limit']:,} tokens, at {_size(kv_bytes)} each",
        "chat template": "yes" if header["text"]["chat_template"] else "no",
        "always in RAM": _size(_stored_bytes([layers, header["head"]]) - streamed),
        "clusters": f"{_size(streamed)} in {len(clusters):,} of up to {largest['neurons']} neurons "
        f"({_size(_stored_bytes(largest))})",
        "embeddings": _size(_stored_bytes(embedding)) if embedding else "tied to the head",
    }
