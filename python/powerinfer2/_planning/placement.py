"""PowerInfer's placement policy: what goes to the GPU. It is decided before the rest of a plan.

It maximizes the firings on the GPU. A matrix counts as the firings that would save the same time.
It ignores `memory` and `threads`, so that those still never change an answer.
"""

import json
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ..errors import PlanError
from . import knapsack, smt
from .device import Device, Gpu
from .knapsack import Ladder
from .plan import GpuPlacement

# The size of a 4-bit weight, with its share of the scale.
_WEIGHT_BYTES = 9 / 16
# Sizes are rounded up to a common unit, which adds at most this share to a cluster.
_ROUNDING = 1 / 16
# Gains are whole numbers of this part of a firing.
_GRAIN = 1 / 64


class Matrices(NamedTuple):
    bytes: int
    used: float


@dataclass(frozen=True)
class Layer:
    attention: Matrices
    predictors: Matrices
    cluster_bytes: int
    neurons: Sequence[int]
    firings: Sequence[float]
    dense_bytes: Sequence[float]
    row_bytes: Sequence[float]


@dataclass(frozen=True)
class Stock:
    """All that could go to a GPU. `stock.rs` describes the fields."""

    working: int
    head: Matrices
    layers: Sequence[Layer]

    @classmethod
    def parse(cls, text: str) -> "Stock":
        fields = json.loads(text, object_hook=lambda o: Matrices(**o) if "used" in o else o)
        return cls(**fields | {"layers": [Layer(**layer) for layer in fields["layers"]]})

    def shares(self, clusters: Sequence[int]) -> tuple[float, float]:
        """Of all neurons, and of all firings, in so many clusters of each layer."""

        def share(lists: list[Sequence[float]]) -> float:
            placed = sum(sum(own[:count]) for own, count in zip(lists, clusters, strict=True))
            return min(placed / (sum(map(sum, lists)) or 1), 1)

        layers = self.layers
        return share([own.neurons for own in layers]), share([own.firings for own in layers])


class Savings(NamedTuple):
    """Seconds: those that the GPU saves on a byte of each kind, and those of a synchronization."""

    dense: float
    rows: float
    sync: float

    @classmethod
    def of(cls, gpu: Gpu, device: Device) -> "Savings":
        """Nothing could repay a software adapter, so it is taken to cost nothing."""
        rates = device.rates(device.cores)
        dense, rows = (1 / min(r, rates.gemv * _WEIGHT_BYTES) for r in (rates.stream, rates.rows))
        if gpu.kind == "software":
            return cls(dense, rows, 0)
        return cls(max(dense - 1 / gpu.stream, 0), max(rows - 1 / gpu.rows, 0), gpu.sync_seconds)

    def by_cluster(self, layer: Layer) -> list[float]:
        sizes = zip(layer.dense_bytes, layer.row_bytes, strict=True)
        return [self.dense * dense + self.rows * rows for dense, rows in sizes]


def place(stock: Stock, device: Device, memory: int) -> GpuPlacement:
    """The best use of `memory` on the device's GPU."""
    if (gpu := device.gpu) is None:
        raise PlanError(
            f"the profile of {device.name} has no GPU; leave `gpu_memory` out, or save the profile "
            "with `powerinfer2 plan --gpu-memory SIZE --save-device FILE`"
        )
    layers, savings = stock.layers, Savings.of(gpu, device)
    unit = _unit({layer.cluster_bytes for layer in layers})
    capacity = max(memory - stock.working, 0) // unit
    saved = sum(sum(savings.by_cluster(layer)) for layer in layers)
    firings_per_second = sum(sum(layer.firings) for layer in layers) / saved if saved else 0
    ranks = max(len(layer.firings) for layer in layers)

    def gain(firings: float, rank: int = 0) -> int:
        """Among equals a layer's early clusters win, so that both sides have work in each layer."""
        return ranks * (round(firings / _GRAIN) + 1) - rank

    def of_clusters(layer: Layer) -> Ladder:
        gains = tuple(gain(firings, rank) for rank, firings in enumerate(layer.firings))
        least = 1 + bisect_right(list(accumulate(savings.by_cluster(layer))), savings.sync)
        return Ladder(
            -(-layer.cluster_bytes // unit), gains, least if gpu.kind != "software" else 1
        )

    def of_matrices(matrices: Matrices, syncs: int) -> Ladder:
        seconds = matrices.used * savings.dense - syncs * savings.sync
        gains = (gain(seconds * firings_per_second),) if seconds > 0 else ()
        return Ladder(max(-(-matrices.bytes // unit), 1), gains)

    ffns = [of_clusters(layer) for layer in layers]
    others = [of_matrices(layer.attention, 2) for layer in layers]
    others += [of_matrices(layer.predictors, 1) for layer in layers]
    others.append(of_matrices(stock.head, 1))
    if gpu.kind == "software":
        spare = capacity - sum(ladder.size * len(ladder.gains) for ladder in ffns)
        counts = _solve(ffns, capacity) + _solve(others, max(spare, 0))
    else:
        counts = _solve(ffns + others, capacity)

    clusters, attention, predictors = (counts[i * len(layers) :][: len(layers)] for i in range(3))
    neuron_share, firing_share = stock.shares(clusters)
    return GpuPlacement(
        adapter=gpu.name,
        kind=gpu.kind,
        memory=memory,
        clusters=tuple(clusters),
        attention=tuple(layer for layer, taken in enumerate(attention) if taken),
        predictors=tuple(layer for layer, taken in enumerate(predictors) if taken),
        head=bool(counts[-1]),
        neuron_share=neuron_share,
        firing_share=firing_share,
    )


def _unit(sizes: set[int]) -> int:
    """Nearly always every layer's clusters have one size, and then it is that."""
    units = (-(-min(sizes) // parts) for parts in range(1, round(2 / _ROUNDING)))
    return next(unit for unit in units if all(-size % unit <= _ROUNDING * size for size in sizes))


def _solve(ladders: Sequence[Ladder], capacity: int) -> list[int]:
    if smt.is_wanted():
        try:
            return knapsack.solve(ladders, capacity, knapsack.by_z3)
        except smt.SolverError:
            pass  # It was too slow, or killed for its memory.
    return knapsack.solve(ladders, capacity, knapsack.by_table)
