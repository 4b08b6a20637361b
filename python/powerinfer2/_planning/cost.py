"""The cost model: the time of a token, from the hardware, the model and the engine's choices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import mul
from typing import Any, NamedTuple, cast

from .algebra import Algebra, Cost
from .device import CoreClass, Device, Rates
from .survey import Mass, Survey
from .traffic import BundleCurves, Traffic

Choices = Mapping[str, Sequence[Any]]
"""The options for each field of a plan. Of two that are as fast, the first is taken."""

# The parallel phases of a layer in decode: QKV, storing, attending, output, FFN and its sum.
_PHASES = 6
# Far less than any real difference, and far more than the rounding of one.
_TIE_SECONDS = 1e-7


@dataclass(frozen=True)
class Turn:
    """The work that is predicted: a prompt's length, and the mean position while decoding."""

    prompt: int = 512
    position: int = 192


@dataclass(frozen=True)
class Forecast:
    """Times are seconds for each token."""

    decode: Cost
    prefill: Cost
    objective: Cost
    """A turn is taken to have as many prompt tokens as answer tokens."""
    excesses: list[Cost]
    """The choices are possible if none of these is above 0."""
    resources: dict[str, Cost]
    """What decode would take if each of compute, memory and flash were all that counted."""


class _Stages(NamedTuple):
    """The compute time and the memory time of each part of a decode step."""

    head: tuple[float, float]
    attention: tuple[float, float]
    ffn: tuple[float, float]


class _ClusterRead(NamedTuple):
    """The requests that a cluster takes, and their seconds together."""

    pieces: float
    disk: float
    cpu: float
    idle: float
    """What they take on an idle disk, beyond their time in a full queue."""


class CostModel:
    def __init__(
        self, survey: Survey, device: Device, cores: Sequence[int], choices: Choices, turn: Turn
    ) -> None:
        self.survey, self.device, self.choices = survey, device, choices
        self.cores = [core for core in device.cores if core in cores]
        self.turn = Turn(min(turn.prompt, survey.context), min(turn.position, survey.context))
        self.traffic = Traffic(survey.work)
        self.rates = cache(self._rates)
        self.stages = cache(self._stages)
        self.bundle_curves = cache(self._bundle_curves)
        self.cluster_read = cache(self._cluster_read)

    def forecast(self, algebra: Algebra, memory: Cost) -> Forecast:
        return _Evaluation(self, algebra, memory).forecast()

    def compute_cores(self, io_core: int | None) -> list[int]:
        """The fastest first."""
        return [core for core in self.cores if core != io_core] or self.cores

    def issuer(self, io_core: int | None) -> CoreClass:
        return self.device.class_of(self.cores[0] if io_core is None else io_core)

    def _rates(self, io_core: int | None, threads: int) -> Rates:
        return self.device.rates(self.compute_cores(io_core)[:threads])

    def _stages(self, rates: Rates) -> _Stages:
        work, position = self.survey.work, self.turn.position
        kv_bytes = self.survey.memory.kv(position)

        def matrices(*masses: Mass) -> tuple[float, float]:
            weights, size = sum(m.weights for m in masses), sum(m.bytes for m in masses)
            return weights / rates.gemv, size / rates.stream

        attention, ffn = matrices(work.projections, work.narrow), matrices(work.dense, work.widen)
        # A sweep of the KV cache is bound by whichever of the two is slower, on its own.
        sweep = max(work.attention * position / rates.attention, kv_bytes / rates.stream)
        fixed = sweep + _PHASES * work.layers * rates.phase_seconds
        rows = (work.picked_gates.bytes + work.fired.bytes) / rates.rows
        outputs = 2 * work.output_bytes / rates.stream
        return _Stages(
            matrices(work.head),
            (attention[0] + fixed, attention[1] + fixed),
            (ffn[0] + matrices(work.picked_gates, work.fired)[0], ffn[1] + rows + outputs),
        )

    def _bundle_curves(
        self, io_core: int | None, cold: int, request: int, policy: str
    ) -> BundleCurves:
        return self.traffic.bundles(self.issuer(io_core), cold, request, policy == "two-phase")

    def _cluster_read(self, io_core: int | None, request: int | None) -> _ClusterRead:
        size = self.survey.work.stored_bytes / self.survey.memory.clusters
        pieces = -(-size // (request or size))
        each = self.issuer(io_core).read(size / pieces)
        times = (each.seconds, each.cpu_seconds, max(each.latency_seconds - each.seconds, 0))
        return _ClusterRead(pieces, *(pieces * seconds for seconds in times))


@dataclass(frozen=True)
class _Reading:
    """Seconds of the disk, and then of the compute threads."""

    disk: Cost
    issuing: Cost
    landing: Cost
    """Checking what was read, and copying it if it is bundles."""
    computing: Cost
    """Its share of the FFN's own time."""
    stalls: Cost = 0
    """The time in which a shallow queue leaves both the disk and the threads with nothing."""


class _Evaluation:
    def __init__(self, model: CostModel, algebra: Algebra, memory: Cost) -> None:
        self.model, self.pick, self.peak, self.memory = model, algebra.pick, algebra.peak, memory
        self.work, self.sizes = model.survey.work, model.survey.memory
        self.cluster_bytes = self.work.stored_bytes / self.sizes.clusters

    def forecast(self) -> Forecast:
        missing, excesses = self.residency()
        decode, resources = self.decode(missing)
        prefill = self.prefill(missing)
        ties: Cost = 0
        for name, options in self.model.choices.items():
            ties += self.pick(name, options.index) * _TIE_SECONDS
        excesses += [self.spare_core(phase) for phase in ("decode", "prefill")]
        return Forecast(decode, prefill, decode + prefill + ties, excesses, resources)

    def streaming(self, cost: Cost, otherwise: Cost = 0) -> Cost:
        """A model has staging unless it is held whole."""
        return self.pick("staging_bytes", lambda staging: cost if staging else otherwise)

    def pick_all(self, names: Sequence[str], cost: Callable[..., Cost]) -> Cost:
        """The cost of the options that are taken for several choices."""
        if len(names) == 1:
            return self.pick(names[0], cost)
        return self.pick(names[0], lambda first: self.pick_all(names[1:], partial(cost, first)))

    def on_cores(self, phase: str, cost: Callable[[Rates], Cost]) -> Cost:
        rates = self.model.rates
        return self.pick_all(("io_core", f"{phase}_threads"), lambda *made: cost(rates(*made)))

    def spare_core(self, phase: str) -> Cost:
        """An I/O core is one that no compute thread needs."""
        most = min(len(self.model.cores), self.model.device.sets[-1].threads) - 1
        over = self.pick(f"{phase}_threads", lambda threads: threads - most)
        return self.peak(0, self.pick("io_core", lambda core: 0 if core is None else over))

    def residency(self) -> tuple[Cost, list[Cost]]:
        """The share of the clusters that stay on flash, and the limits on memory."""
        sizes, pick = self.sizes, self.pick
        scratch = pick("prefill_chunk", sizes.scratch_for)
        overhead = pick("bundle_request_bytes", sizes.cold_overhead_for)
        over = sizes.weights + sizes.runtime + scratch - self.memory
        stored, context = sizes.clusters * sizes.page, sizes.context_pages * sizes.page
        # A full context takes the hot segment's pages, and all but a few of the others'.
        full = over + context + self.streaming(overhead + sizes.working_pages * sizes.page, stored)
        reserved = pick("staging_bytes", int) + pick("cold_bytes", int)
        lack_of_hot = over + overhead + reserved + sizes.kv(self.model.turn.position)
        missing = self.peak(0, self.streaming((stored + lack_of_hot) * (1 / stored)))
        return missing, [sizes.minimum - self.memory, full, self.streaming(lack_of_hot)]

    def decode(self, missing: Cost) -> tuple[Cost, dict[str, Cost]]:
        work, bands = self.work, len(self.work.miss_rates) - 1
        beyond = [self.peak(0, missing - band / bands) for band in range(bands)]
        if self.model.survey.predicts:
            reading = self.read_bundles(beyond)
        else:
            missed = self.peak(0, _blend(self.model.traffic.clusters, beyond))
            reading = self.read_clusters("decode", missed)

        def timed(seconds: Callable[[_Stages], float]) -> Cost:
            return self.on_cores("decode", lambda rates: seconds(self.model.stages(rates)))

        head, attention = timed(lambda s: max(s.head)), timed(lambda s: max(s.attention))
        ffn = timed(lambda s: max(s.ffn))
        resources = {
            "compute": timed(lambda stages: sum(compute for compute, _ in stages)),
            "memory": timed(lambda stages: sum(memory for _, memory in stages)),
        }
        if work.foresight == "always":
            # The disk runs ahead, and stops only if a pause between FFNs outlasts staging.
            lead, busy = self.lead(), head + attention + ffn + reading.issuing + reading.landing
            pauses = self.peak(0, head + lead) + self.peak(0, attention + lead * work.layers)
            flash = reading.disk + self.streaming(pauses + self.crowding("decode", busy))
            return self.peak(busy, flash) + reading.stalls, resources | {"flash": flash}
        # Reads start once a layer has chosen. They share the disk, and so land at about the same
        # time: what they bring is computed after them, and only the rest meanwhile.
        ffn += reading.issuing + reading.landing
        waits = self.streaming(self.latency() * work.layers + self.crowding("decode", ffn))
        flash = reading.disk + waits + reading.landing + reading.computing
        if self.model.choices["bundle_reads"] == ("blocking",):
            body = attention + ffn + reading.disk + waits
        elif work.foresight == "attention":
            body = self.peak(attention + ffn, flash)
        else:
            body = attention + self.peak(ffn, flash)
        return head + body + reading.stalls, resources | {"flash": flash}

    def by_cluster_read(self, cost: Callable[[_ClusterRead], Cost]) -> Cost:
        read = self.model.cluster_read
        return self.pick_all(("io_core", "cluster_request_bytes"), lambda *made: cost(read(*made)))

    def read_clusters(self, phase: str, size: Cost) -> _Reading:
        count = size * (1 / self.cluster_bytes)
        busy = self.by_cluster_read(lambda read: count * read.disk)
        # A page has one request in flight, and none until a thread gets round to it. The
        # more pages there are, the likelier that the disk has another's to work on meanwhile.
        gaps = self.by_cluster_read(lambda read: count * read.idle)
        pieces = self.by_cluster_read(lambda read: count * read.pieces)
        gaps += self.on_cores(phase, lambda rates: pieces * self.cluster_seconds(rates))
        starved = self.pick("staging_bytes", lambda s: gaps * (self.sizes.page / s) if s else 0)
        issuing = self.by_cluster_read(lambda read: count * read.cpu)
        return replace(self.reading(phase, busy, issuing, size, copies=0), stalls=starved)

    def read_bundles(self, beyond: list[Cost]) -> _Reading:
        names = ("io_core", "cold_bytes", "bundle_request_bytes", "bundle_reads")

        def total(field: str) -> Cost:
            curves = self.model.bundle_curves
            return self.pick_all(names, lambda *made: _blend(getattr(curves(*made), field), beyond))

        disk, issuing, size = map(total, ("disk_seconds", "cpu_seconds", "kept_bytes"))
        return self.reading("decode", disk, issuing, size, copies=1)

    def reading(
        self, phase: str, disk: Cost, issuing: Cost, size: Cost, *, copies: int
    ) -> _Reading:
        """`issuing` is the time of one core. An I/O core spares the compute threads that."""
        alone, share = self.model.issuer(None).gemv, 1 / max(self.work.needed_bytes, 1)
        issuing = self.pick("io_core", lambda core: issuing if core is None else 0)
        return _Reading(
            disk,
            self.on_cores(phase, lambda rates: issuing * (alone / rates.gemv)),
            self.on_cores(phase, lambda rates: size * (1 / rates.checksum + copies / rates.stream)),
            self.on_cores(phase, lambda rates: size * (share * max(self.model.stages(rates).ffn))),
        )

    def crowding(self, phase: str, computing: Cost) -> Cost:
        """The disk's time that is lost while reads overlap with compute on every core."""
        device = self.model.device

        def lost(io_core: int | None, threads: int) -> Cost:
            crowded = threads + (io_core is not None) >= device.sets[-1].threads
            return computing * device.contention if crowded else 0

        return self.pick_all(("io_core", f"{phase}_threads"), lost)

    def lead(self) -> Cost:
        """Minus the time for which the disk keeps busy while no compute thread tends it."""
        per_page = self.by_cluster_read(lambda read: -read.disk / read.pieces)
        return self.pick("staging_bytes", lambda size: per_page * (size / self.sizes.page))

    def latency(self) -> Cost:
        """What a layer's reads take besides their time in a full queue."""
        if self.model.survey.predicts:
            bundle = self.work.bundle_bytes
            wait = self.pick(
                "io_core", lambda core: self.model.issuer(core).read(bundle).latency_seconds
            )
            return self.pick("bundle_reads", lambda policy: wait * (1 + (policy == "two-phase")))
        return self.by_cluster_read(lambda read: read.idle)

    def cluster_seconds(self, rates: Rates) -> float:
        """What one thread takes to check and compute a cluster."""
        return self.cluster_bytes * rates.threads * (1 / rates.stream + 1 / rates.checksum)

    def prefill(self, missing: Cost) -> Cost:
        work, prompt = self.work, self.model.turn.prompt
        attention = self.on_cores(
            "prefill",
            lambda r: work.projections.weights / r.gemm + work.attention * prompt / 2 / r.attention,
        )
        gemm = work.dense.weights + work.all_gates.weights
        ffn = self.on_cores("prefill", lambda r: gemm / r.gemm + work.fired.bytes / r.rows)
        per_byte = self.on_cores("prefill", lambda rates: 1 / rates.stream)
        reading = self.read_clusters("prefill", missing * work.stored_bytes)
        # Reads are tended between waves, and a wave keeps up to half of staging meanwhile.
        waves = self.pick("staging_bytes", lambda s: ffn * (2 * self.sizes.page / s) if s else 0)
        lead = self.lead() * work.layers
        # The leader alone claims a wave's clusters, and so issues their reads and checks them.
        shared = reading.issuing + reading.landing
        handling = self.on_cores("prefill", lambda rates: shared * rates.threads)
        crowding = self.streaming(self.crowding("prefill", attention + ffn))

        def given(chunk: int) -> Cost:
            """Each chunk sweeps the weights once, but for experts that none of its tokens chose."""
            tokens = prompt / -(-prompt // chunk)
            used = float(1 - (1 - min(work.expert_share, 1)) ** tokens)
            swept = work.projections.bytes + work.head.bytes + used * work.stored_bytes
            busy = (attention + ffn) * tokens + per_byte * swept + handling * used
            flash = (reading.disk + handling) * used + (waves + crowding) * tokens
            flash += self.peak(0, attention * tokens + lead)
            return (self.peak(busy, flash) + reading.stalls * used) * (1 / tokens)

        return self.pick("prefill_chunk", given)


def _blend(weights: Sequence[float], costs: Sequence[Cost]) -> Cost:
    return cast(Cost, sum(map(mul, weights, costs)))
