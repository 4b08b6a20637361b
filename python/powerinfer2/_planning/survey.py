"""What a model needs and does. The core computes it, in `engine/src/planning`."""

import json
from dataclasses import dataclass
from typing import Literal

from . import records


@dataclass(frozen=True, slots=True)
class Memory:
    """In bytes, but for the fields that count pages."""

    minimum: int
    weights: int
    runtime: int
    draft: int
    """A part of `runtime`."""
    embedding: int
    scratch: tuple[tuple[int, int], ...]
    """For each prefill chunk."""
    cold_overhead: tuple[tuple[int, int], ...]
    """For each limit on a read of bundles. It is empty without predictors."""
    page: int
    clusters: int
    context_pages: int
    working_pages: int
    staging_pages: tuple[int, int]
    most_cold_pages: int
    kv_step: tuple[int, int]

    def kv(self, positions: int) -> int:
        size, step = self.kv_step
        return size * -(-positions // step)

    def scratch_for(self, chunk: int) -> int:
        return _at_least(self.scratch, chunk)

    def cold_overhead_for(self, request: int | None) -> int:
        return _at_least(self.cold_overhead, request or 0)

    def whole(self, chunk: int) -> int:
        """What holds every cluster beside a full context."""
        pages = (self.clusters + self.context_pages) * self.page
        return self.weights + self.runtime + self.scratch_for(chunk) + pages

    @property
    def ample(self) -> int:
        """More than this is of no use."""
        return max(self.minimum, self.whole(self.scratch[-1][0]) + self.embedding)


def _at_least(sizes: tuple[tuple[int, int], ...], key: int) -> int:
    """The size for the first key that is no less, or for the last."""
    larger = (size for option, size in sizes if option >= key)
    return next(larger, sizes[-1][1] if sizes else 0)


@dataclass(frozen=True, slots=True)
class Mass:
    weights: float
    bytes: float


@dataclass(frozen=True, slots=True)
class Workload:
    """For one token. `workload.rs` describes the fields."""

    layers: int
    foresight: Literal["always", "attention", "guessed", "none"]
    guesses: int
    attention_layers: int
    predictor_layers: int
    projections: Mass
    attention: float
    head: Mass
    narrow: Mass
    widen: Mass
    dense: Mass
    picked_gates: Mass
    all_gates: Mass
    fired: Mass
    layer_bytes: tuple[float, ...]
    output_bytes: float
    stored_bytes: float
    needed_bytes: float
    expert_share: float
    miss_rates: tuple[float, ...]
    gate_bytes: int
    bundle_bytes: int
    persistence: float


@dataclass(frozen=True, slots=True)
class Survey:
    name: str
    weights: str
    checksum: int | None
    draft: str | None
    parameters: int
    file_bytes: int
    ceiling: int
    """The model's share of the memory. The caller has `reserved` besides."""
    reserved: int
    context: int
    wanted_context: int
    memory: Memory
    work: Workload
    gpu_bytes: int
    """This and the next are what `memory` and `work` leave out, because it is on the GPU."""
    gpu_work: Workload

    @classmethod
    def parse(cls, text: str) -> "Survey":
        return records.build(cls, json.loads(text))

    @property
    def predicts(self) -> bool:
        return bool(self.memory.cold_overhead)
