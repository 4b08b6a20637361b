"""Describe a model, or trace a few of its tokens."""

import argparse
from pathlib import Path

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
    path = file.path
    if arguments.json:
        print(open_repairing([file], lambda: _core.read_header_json(path)))
        return
    header = open_repairing([file], lambda: _core.read_header(path))
    rows = {"file": f"{path} ({_size(path.stat().st_size)})", **_describe(header)}
    if rates := header.miss_rates:
        shares = (10, 25, 50, 75)
        misses = [f"{rates[share * (len(rates) - 1) // 100]:.0%} at {share}%" for share in shares]
        rows["miss rate"] = f"{', '.join(misses)} of the FFN cached"
    for name, value in rows.items():
        print(f"{name:<14}{value}")
    if layers := header.sparsity:
        print("\nlayer  firing  skew   hot  predictor  recall  density")
        print(*map(_sparsity, layers), sep="\n")


def _trace(arguments: argparse.Namespace) -> None:
    with flags.load_model(arguments, trace=True) as model:
        for step, _ in enumerate(
            model.stream("Once upon a time", max_tokens=12, temperature=1, seed=0)
        ):
            if step == 7:
                model.take_trace()  # The first steps fill the caches, and are not typical.
        Path(arguments.trace).write_text(model.take_trace())


def _sparsity(own: _core.LayerSparsity) -> str:
    return (
        f"{own.layer:>5} {own.firing_rate:>7.1%}{own.skew:>6.0%}{own.hot_share:>6.0%}"
        f"{_size(own.predictor_bytes) if own.predictor_bytes else 'none':>11}"
        f"{own.recall:>8.1%}{own.density:>9.1%}"
    )


def _size(count: int) -> str:
    if count < 10 * 2**10:
        return f"{count:,} B"
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.0f} KiB"


def _largest_first(amounts: dict[str, int]) -> list[tuple[str, int]]:
    return sorted(amounts.items(), key=lambda item: -item[1])


def _precision(header: _core.Header) -> str:
    if not header.source_types:
        return f"in {header.weights}"
    shares = [
        (name, count / header.parameters) for name, count in _largest_first(header.source_types)
    ]
    # Norms and biases are a sliver of F32 in every file.
    listed = [f"{name} ({share:.1%})" for name, share in shares if share >= 0.001]
    how = "imported" if header.weights == "auto" else f"in {header.weights}, rounded"
    return f"{how} from {', '.join(listed)}"


def _describe(header: _core.Header) -> dict[str, str]:
    ffn, embeddings = f"{header.expert_neurons} neurons", header.embedding_bytes
    if header.experts > 1:
        ffn = f"{header.active_experts} of {header.experts} experts, each of {ffn}"
    if header.shared_neurons:
        ffn += f", and a shared one of {header.shared_neurons}"
    layers = f"{header.layers} of width {header.hidden}"
    if list(header.mixers) != ["attention"]:
        layers += ": " + ", ".join(f"{count} with {name}" for name, count in header.mixers.items())
    context = f"up to {header.context_limit:,} tokens, at {_size(header.kv_bytes)} each in f16"
    if header.state_bytes:
        context += f", beside {_size(header.state_bytes)} for windows and recurrences"
    layouts = _largest_first(header.layout_bytes)
    return {
        "model": f"{header.name} ({header.family})",
        "weights": f"{header.parameters:,} {_precision(header)}",
        "layouts": ", ".join(f"{name} ({_size(size)})" for name, size in layouts),
        "layers": layers,
        "attention": f"{header.heads} heads of {header.head_dim}, {header.kv_heads} for KV",
        "FFN": f"{ffn} ({header.activation})",
        "vocabulary": f"{header.vocabulary:,}",
        "context": context,
        "chat template": "yes" if header.has_chat_template else "no",
        "always in RAM": f"{_size(header.fixed_bytes)} of norms, routers, predictors and the like",
        "trunk": f"{_size(header.trunk_bytes)} of mixers and head, the last to leave RAM",
        "clusters": f"{_size(header.cluster_bytes)} in {header.clusters:,} of up to "
        f"{header.largest_cluster_neurons} neurons ({_size(header.largest_cluster_bytes)})",
        "embeddings": "tied to the head" if embeddings is None else _size(embeddings),
    }
