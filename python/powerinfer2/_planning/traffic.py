"""What a decode step reads from flash, as a function of the share of the FFN that is resident.

The miss curve cuts the neurons into equal bands, the most used first. A curve here has a value
for each number of bands that the hot segment may hold.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from .device import CoreClass
from .survey import Workload

# As in `flights.rs`: the most bundles in a read, and the longest gap as a share of the request.
_RUN = 8
_GAP = 1 / 4
# Aligning a read's two ends adds one block on average.
_BLOCK = 4096


def hinges(curve: Sequence[float]) -> list[float]:
    """Weights with which the curve is a sum of `max(0, missing - k / bands)`, for each `k`.

    `missing` is the share that is not resident. Such a sum is convex, which a solver handles with
    no case splits. Miss curves are convex too, but for noise, which sorting their steps removes.
    """
    steps = sorted(max(more - less, 0) for more, less in pairwise(curve))
    return [len(steps) * (step - before) for before, step in pairwise([0, *steps])]


@dataclass(frozen=True)
class BundleCurves:
    """For each, its `hinges`."""

    disk_seconds: list[float]
    cpu_seconds: list[float]
    kept_bytes: list[float]


class Traffic:
    def __init__(self, work: Workload) -> None:
        self._work = work
        self.clusters = hinges([work.needed_bytes * rate for rate in work.miss_rates])
        """The bytes of whole clusters, where there are no predictors."""
        self._band = max(work.stored_bytes, 1) / work.bundle_bytes / (len(work.miss_rates) - 1)
        needs = [max(more - less, 0) for more, less in pairwise(work.miss_rates)]
        scale = work.needed_bytes / work.bundle_bytes / self._band
        self._rates = [min(scale * need, 1) for need in sorted(needs, reverse=True)]
        gates = work.picked_gates.bytes / work.gate_bytes
        fired = work.fired.bytes / max(work.bundle_bytes - work.gate_bytes, 1)
        self._opened = min(fired / gates, 1) if gates else 1
        self._misses = functools.cache(self._cold_misses)
        self._reads = functools.cache(self._merged_reads)

    def bundles(
        self, issuer: CoreClass, cold_bytes: int, request: int, two_phase: bool
    ) -> BundleCurves:
        """The cost of fetching predicted bundles."""
        points = []
        for reads, total, kept in self._reads(cold_bytes, request, two_phase):
            each = issuer.read(total / reads if reads else _BLOCK)
            points.append((reads * each.seconds, reads * each.cpu_seconds, kept))
        return BundleCurves(*map(hinges, zip(*points, strict=True)))

    def _cold_misses(self, cold_bytes: int) -> list[list[float]]:
        """At each point: for each band that is not resident, a neuron's misses per token.

        An LRU holds what was used in the last few tokens (Che's approximation), and each neuron
        is a two-state Markov chain. A cache smaller than one token's needs never hits.
        """
        slots, fresh = cold_bytes / self._work.bundle_bytes, 1 - self._work.persistence

        def idle(rate: float, tokens: float) -> float:
            """The chance that a neuron which was not picked stays so for `tokens` more."""
            return float((1 - fresh * rate) ** tokens)

        points = []
        for rates in (self._rates[held:] for held in range(len(self._rates) + 1)):
            if self._band * sum(rates) < slots:
                low, high = 0.0, 12.0  # Bounds on the logarithm of the window, in tokens.
                for _ in range(10):
                    window = 2 ** ((low + high) / 2)
                    used = self._band * sum(1 - (1 - r) * idle(r, window - 1) for r in rates)
                    low, high = (
                        ((low + high) / 2, high) if used < slots else (low, (low + high) / 2)
                    )
                rates = [r * fresh * (1 - r) * idle(r, window - 1) for r in rates]
            points.append(rates)
        return points

    def _merged_reads(
        self, cold_bytes: int, request: int, two_phase: bool
    ) -> list[tuple[float, float, float]]:
        """At each point: the reads of a token, their bytes, and those of them that are wanted."""
        work = self._work
        parts = [(work.bundle_bytes, 1.0)]
        if two_phase:
            parts = [(work.gate_bytes, 1.0), (work.bundle_bytes - work.gate_bytes, self._opened)]
        points = []
        for rates in self._misses(cold_bytes):
            reads = total = kept = 0.0
            for part, share in parts:
                for rate in rates:
                    count = self._band * rate * share
                    starts, passed = self._merge(rate * share / work.expert_share, part, request)
                    reads += count * starts
                    total += count * (part + passed + starts * _BLOCK)
                    kept += count * part
            points.append((reads, total, kept))
        return points

    def _merge(self, density: float, part: int, request: int) -> tuple[float, float]:
        """For each wanted part of a bundle: the reads that it starts, and the gap read before it.

        The distance to the wanted bundle before it is geometric.
        """
        size, clear = self._work.bundle_bytes, 1 - min(max(density, 1e-6), 1)
        reach = int((request * _GAP + part) // size)
        joined = 1 - clear**reach
        if not joined:
            return 1, 0
        distance = (joined / (1 - clear) - reach * clear**reach) / joined
        longest = min(_RUN, 1 + max(request - part, 0) / (distance * size))
        starts = (1 - joined) / (1 - joined**longest) if joined < 1 else 1 / longest
        return starts, (1 - starts) * (distance * size - part)
