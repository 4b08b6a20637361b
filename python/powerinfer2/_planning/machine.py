"""What each part of a model's work takes on a device, once the cores are known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from .device import CoreClass, Device, Gpu
from .survey import Mass, Survey, Workload
from .traffic import BundleCurves, Traffic

# The parallel phases of a layer in decode: QKV, storing, attending, output, FFN and its sum.
_PHASES = 6


@dataclass(frozen=True)
class Turn:
    """The work that is predicted: a prompt's length, and the mean position while decoding."""

    prompt: int = 512
    position: int = 192


class Stage(NamedTuple):
    """The CPU's seconds if only compute counted, and if only memory did. It takes the longer."""

    compute: float
    memory: float
    gpu: float = 0
    """What it then waits for the GPU."""

    @property
    def seconds(self) -> float:
        return max(self.compute, self.memory) + self.gpu


@dataclass(frozen=True)
class Team:
    """Seconds, for some compute threads together."""

    threads: int
    head: Stage
    attention: Stage
    ffn: Stage
    prefill_attention: float
    """For each token of a batch, as is the next."""
    prefill_ffn: float
    streaming: float
    """For each byte from memory."""
    checking: float
    """For each byte's checksum."""
    issuing: float
    """For each second that one core takes to issue reads. An I/O core spares them that."""
    crowding: float
    """What the disk loses in each second that they compute."""


class ClusterRead(NamedTuple):
    """The requests that a cluster takes, and their seconds together."""

    pieces: float
    disk: float
    cpu: float
    idle: float
    """What they take on an idle disk, beyond their time in a full queue."""


class Machine:
    """One model on the `cores` of one device."""

    def __init__(self, survey: Survey, device: Device, cores: Sequence[int], turn: Turn) -> None:
        self.survey, self.device = survey, device
        self.cores = [core for core in device.cores if core in cores]
        self.turn = Turn(min(turn.prompt, survey.context), min(turn.position, survey.context))
        self.traffic = Traffic(survey.work)
        clusters = survey.memory.clusters
        self.cluster_bytes = survey.work.stored_bytes / clusters if clusters else survey.memory.page
        self.team = cache(self._team)
        self.cluster_read = cache(self._cluster_read)
        self.bundle_curves = cache(self._bundle_curves)
        self.bundle_latency = cache(self._bundle_latency)

    def compute_cores(self, io_core: int | None) -> list[int]:
        """The fastest first."""
        return [core for core in self.cores if core != io_core] or self.cores

    def _issuer(self, io_core: int | None) -> CoreClass:
        return self.device.class_of(self.cores[0] if io_core is None else io_core)

    def _team(self, io_core: int | None, threads: int) -> Team:
        device, work, turn = self.device, self.survey.work, self.turn
        rates = device.rates(self.compute_cores(io_core)[:threads])

        def stage(*masses: Mass, compute: float = 0, memory: float = 0) -> Stage:
            weights, size = sum(m.weights for m in masses), sum(m.bytes for m in masses)
            return Stage(compute + weights / rates.gemv, memory + size / rates.stream)

        # The sweep of the KV cache has its own bottleneck, whichever the matrices' is.
        kv_bytes, products = self.survey.memory.kv(turn.position), work.attention * turn.position
        sweep = max(products / rates.attention, kv_bytes / rates.stream)
        sweep += _PHASES * work.layers * rates.phase_seconds
        rows = (work.picked_gates.bytes + work.fired.bytes) / rates.rows
        crowded = threads + (io_core is not None) >= device.sets[-1].threads
        team = Team(
            threads=rates.threads,
            head=stage(work.head),
            attention=stage(work.projections, work.narrow, compute=sweep, memory=sweep),
            ffn=stage(
                work.dense,
                work.widen,
                compute=stage(work.picked_gates, work.fired).compute,
                memory=rows + 2 * work.output_bytes / rates.stream,
            ),
            prefill_attention=work.projections.weights / rates.gemm
            + work.attention * turn.prompt / 2 / rates.attention,
            prefill_ffn=(work.dense.weights + work.all_gates.weights) / rates.gemm
            + work.fired.bytes / rates.rows,
            streaming=1 / rates.stream,
            checking=1 / rates.checksum,
            issuing=self._issuer(None).gemv / rates.gemv if io_core is None else 0,
            crowding=device.contention if crowded else 0,
        )
        return self._beside(device.gpu, team) if device.gpu and self.survey.gpu_bytes else team

    def _beside(self, gpu: Gpu, team: Team) -> Team:
        """The threads wait for the GPU's matrices, and for its share of an FFN if it lags."""
        ours, theirs = self.survey.work, self.survey.gpu_work

        def serial(syncs: int, *masses: Mass) -> float:
            return syncs * gpu.sync_seconds + sum(mass.bytes for mass in masses) / gpu.stream

        def lag(cpu_seconds: float, gpu_seconds: float, sync: float) -> float:
            own, other = _spread(cpu_seconds, ours), _spread(gpu_seconds, theirs)
            return sum(max(g + sync - c, 0) for c, g in zip(own, other, strict=True) if g)

        syncs = 2 * theirs.attention_layers + theirs.predictor_layers
        attention = serial(syncs, theirs.projections, theirs.narrow, theirs.widen)
        ffn = serial(0, theirs.dense) + (theirs.picked_gates.bytes + theirs.fired.bytes) / gpu.rows
        batch = (
            theirs.dense.weights / gpu.gemm
            + (theirs.all_gates.bytes + theirs.fired.bytes) / gpu.rows
        )
        return replace(
            team,
            head=team.head._replace(gpu=serial(theirs.head.bytes > 0, theirs.head)),
            attention=team.attention._replace(gpu=attention),
            ffn=team.ffn._replace(gpu=lag(team.ffn.seconds, ffn, gpu.sync_seconds)),
            prefill_attention=team.prefill_attention + theirs.projections.weights / gpu.gemm,
            prefill_ffn=team.prefill_ffn + lag(team.prefill_ffn, batch, 0),
        )

    def _cluster_read(self, io_core: int | None, request: int | None) -> ClusterRead:
        pieces = -(-self.cluster_bytes // (request or self.cluster_bytes))
        each = self._issuer(io_core).read(self.cluster_bytes / pieces)
        times = (each.seconds, each.cpu_seconds, max(each.latency_seconds - each.seconds, 0))
        return ClusterRead(pieces, *(pieces * seconds for seconds in times))

    def _bundle_curves(
        self, io_core: int | None, cold: int, request: int, policy: str
    ) -> BundleCurves:
        return self.traffic.bundles(self._issuer(io_core), cold, request, policy == "two-phase")

    def _bundle_latency(self, io_core: int | None, policy: str) -> float:
        read = self._issuer(io_core).read(self.survey.work.bundle_bytes)
        return read.latency_seconds * (2 if policy == "two-phase" else 1)


def _spread(seconds: float, work: Workload) -> list[float]:
    """Over the layers' FFNs."""
    total = sum(work.layer_bytes) or 1
    return [seconds * size / total for size in work.layer_bytes]
