"""PowerInfer's placement policy: what goes to the GPU. It is decided before the rest of a plan.

Everything is valued in the bytes that a token uses, which for neurons is their firing frequency
times their size. It ignores `memory` and `threads`, so that those still never change an answer.
"""

import json
import math
from bisect import bisect_left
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


class Matrices(NamedTuple):
    bytes: int
    used: float


@dataclass(frozen=True)
class Layer:
    attention: Matrices
    predictors: Matrices
    cluster_bytes: int
    neuron_bytes: float
    neurons: Sequence[int]
    firings: Sequence[float]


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


def sync_bytes(gpu: Gpu, device: Device) -> float:
    """The bytes that the GPU has to take over to repay one synchronization."""
    rates = device.rates(device.cores)
    saving = 1 / min(rates.stream, rates.gemv * _WEIGHT_BYTES) - 1 / gpu.stream
    return gpu.sync_seconds / saving if saving > 0 else math.inf


def place(stock: Stock, device: Device, memory: int) -> GpuPlacement:
    """The best use of `memory` on the device's GPU."""
    if (gpu := device.gpu) is None:
        raise PlanError(
            f"the profile of {device.name} has no GPU; leave `gpu_memory` out, or save the profile "
            "with `powerinfer2 plan --gpu-memory SIZE --save-device FILE`"
        )
    layers, is_software = stock.layers, gpu.kind == "software"
    # Nothing repays a software adapter, so there the synchronization is ignored.
    toll = 0 if is_software else sync_bytes(gpu, device)
    unit, scale = (
        _unit({layer.cluster_bytes for layer in layers}),
        max(len(own.firings) for own in layers),
    )
    capacity = max(memory - stock.working, 0) // unit

    def of_clusters(layer: Layer) -> Ladder:
        used = [firings * layer.neuron_bytes for firings in layer.firings]
        # Among equals a layer's early clusters win, so that both sides have work in every layer.
        gains = tuple(scale * (round(size) + 1) - rank for rank, size in enumerate(used))
        least = 1 + bisect_left(list(accumulate(used)), toll)
        return Ladder(-(-layer.cluster_bytes // unit), gains, least)

    def of_matrices(matrices: Matrices, syncs: int) -> Ladder:
        worth = round(max(matrices.used - syncs * toll, 0))
        return Ladder(max(-(-matrices.bytes // unit), 1), (scale * worth,) if worth else ())

    ffns = [of_clusters(layer) for layer in layers]
    others = [of_matrices(layer.attention, 2) for layer in layers]
    others += [of_matrices(layer.predictors, 1) for layer in layers]
    others.append(of_matrices(stock.head, 1))
    if is_software:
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
