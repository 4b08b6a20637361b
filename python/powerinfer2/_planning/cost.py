"""The cost model: the time of a token, as the engine overlaps its compute and its reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import mul
from typing import Any, NamedTuple, cast

from .algebra import Algebra, Cost
from .machine import Machine, Team

Choices = Mapping[str, Sequence[Any]]
"""The options for each field of a plan. Of two that are as fast, the first is taken."""

# Far less than any real difference, and far more than the rounding of one.
_TIE_SECONDS = 1e-7
# The share of a layer's experts that its router does not choose from the residual a layer earlier.
_UNGUESSED = 0.12


@dataclass
class CostModel:
    machine: Machine
    choices: Choices


class _Reading(NamedTuple):
    """The reads of a step."""

    bytes: Cost
    """Those that are wanted."""
    disk: Cost
    """Seconds with a full queue."""
    cpu: Cost
    """Seconds of the core that issues them."""
    latency: Cost
    """What a layer's reads take besides, if they start on an idle disk."""
    idle: Cost = 0
    """For clusters: the sum of that over all of them, and their requests."""
    requests: Cost = 0


class Forecast:
    """The costs with `memory`, in one algebra. Times are seconds for each token."""

    def __init__(self, model: CostModel, algebra: Algebra, memory: Cost) -> None:
        self._choices, self._machine = model.choices, model.machine
        self._pick, self._peak = algebra.pick, algebra.peak
        self._work, self._sizes = model.machine.survey.work, model.machine.survey.memory
        self._decode = cache(self._decode_given)
        sizes, pick = self._sizes, self._pick

        overhead = pick("bundle_request_bytes", sizes.cold_overhead_for)
        over = sizes.weights + sizes.runtime + pick("prefill_chunk", sizes.scratch_for) - memory
        stored, context = sizes.clusters * sizes.page, sizes.context_pages * sizes.page
        # A full context takes the hot segment's pages, and all but a few of the others'.
        full = over + context + self._streaming(overhead + sizes.working_pages * sizes.page, stored)
        reserved = pick("staging_bytes", int) + pick("cold_bytes", int)
        lack_of_hot = over + overhead + reserved + sizes.kv(self._machine.turn.position)
        self._missing = self._peak(
            0, self._streaming((stored + lack_of_hot) * (1 / max(stored, 1)))
        )
        bands = len(self._work.miss_rates) - 1
        self._beyond = [self._peak(0, self._missing - band / bands) for band in range(bands)]

        self.excesses = [sizes.minimum - memory, full, self._streaming(lack_of_hot)]
        """The choices are possible if none of these is above 0."""
        self.excesses += map(self._lack_of_cores, ("decode_threads", "prefill_threads"))

    def decode(self) -> Cost:
        return self._pick("io_core", self._decode)

    def prefill(self) -> Cost:
        return self._pick("io_core", self._prefill)

    def objective(self) -> Cost:
        """A turn is taken to have as many prompt tokens as answer tokens."""
        total = self._pick("io_core", lambda core: self._decode(core) + self._prefill(core))
        for name, options in self._choices.items():
            total += self._pick(name, options.index) * _TIE_SECONDS
        return total

    def resources(self, io_core: int | None, threads: int) -> dict[str, Cost]:
        """What decode would take if each of these were all that counted."""
        team = self._machine.team(io_core, threads)
        compute, memory, gpu = map(sum, zip(team.head, team.attention, team.ffn, strict=True))
        flash = self._overlap(io_core, team, self._decode_reading(io_core))[1]
        return {"compute": compute, "memory": memory, "flash": flash, "gpu": gpu}

    def _streaming(self, cost: Cost, otherwise: Cost = 0) -> Cost:
        """A model has staging unless it is held whole."""
        return self._pick("staging_bytes", lambda staging: cost if staging else otherwise)

    def _per_page(self, cost: Cost) -> Cost:
        """`cost` divided by the pages of staging."""
        return self._pick("staging_bytes", lambda s: cost * (self._sizes.page / s) if s else 0)

    def _pick_all(self, names: Sequence[str], cost: Callable[..., Cost]) -> Cost:
        if len(names) == 1:
            return self._pick(names[0], cost)
        return self._pick(names[0], lambda first: self._pick_all(names[1:], partial(cost, first)))

    def _lack_of_cores(self, choice: str) -> Cost:
        """An I/O core is one that no compute thread needs."""
        most = min(len(self._machine.cores), self._machine.device.sets[-1].threads) - 1
        over = self._pick(choice, lambda threads: max(threads - most, 0))
        return self._pick("io_core", lambda core: 0 if core is None else over)

    def _cluster_reading(self, io_core: int | None, size: Cost) -> _Reading:
        count, read = size * (1 / self._machine.cluster_bytes), self._machine.cluster_read

        def total(field: str, count: Cost = count) -> Cost:
            choice = "cluster_request_bytes"
            return self._pick(choice, lambda size: count * getattr(read(io_core, size), field))

        fields = (total("disk"), total("cpu"), total("idle", 1), total("idle"), total("pieces"))
        return _Reading(size, *fields)

    def _decode_reading(self, io_core: int | None) -> _Reading:
        machine, beyond = self._machine, self._beyond
        if not machine.survey.predicts:
            return self._cluster_reading(io_core, _blend(machine.traffic.clusters, beyond))

        def total(field: str) -> Cost:
            def curve(*made: Any) -> Cost:
                return _blend(getattr(machine.bundle_curves(io_core, *made), field), beyond)

            return self._pick_all(("cold_bytes", "bundle_request_bytes", "bundle_reads"), curve)

        latency = self._pick("bundle_reads", partial(machine.bundle_latency, io_core))
        return _Reading(total("kept_bytes"), total("disk_seconds"), total("cpu_seconds"), latency)

    def _stalls(self, team: Team, reading: _Reading) -> Cost:
        """The time in which a shallow queue leaves both the disk and the threads with nothing.

        A page of staging has one request in flight, and none until a thread gets round to it.
        """
        one_cluster = self._machine.cluster_bytes * team.threads * (team.streaming + team.checking)
        return self._per_page(reading.idle + reading.requests * one_cluster)

    def _lead(self, io_core: int | None) -> Cost:
        """Minus the time for which the disk keeps busy while no compute thread tends it."""

        def seconds(request: int | None, staging: int) -> float:
            read = self._machine.cluster_read(io_core, request)
            return -read.disk / read.pieces * staging / self._sizes.page

        return self._pick_all(("cluster_request_bytes", "staging_bytes"), seconds)

    def _decode_given(self, io_core: int | None) -> Cost:
        reading = self._decode_reading(io_core)

        def seconds(threads: int) -> Cost:
            team = self._machine.team(io_core, threads)
            return self._overlap(io_core, team, reading)[0] + self._stalls(team, reading)

        return self._pick("decode_threads", seconds)

    def _overlap(self, io_core: int | None, team: Team, reading: _Reading) -> tuple[Cost, Cost]:
        """The time of a decode step, and the part of it that flash determines."""
        work, peak = self._work, self._peak
        head, attention = team.head.seconds, team.attention.seconds
        # Bundles are copied into their slots as they are checked.
        landing = reading.bytes * (team.checking + team.streaming * self._machine.survey.predicts)
        ffn = team.ffn.seconds + reading.cpu * team.issuing + landing
        if work.foresight == "always":
            # The disk runs ahead, and stops only if a pause between FFNs outlasts staging.
            lead, busy = self._lead(io_core), head + attention + ffn
            pauses = peak(0, head + lead) + peak(0, attention + lead * work.layers)
            flash = reading.disk + self._streaming(pauses + busy * team.crowding)
            return peak(busy, flash), flash

        if work.foresight == "guessed":
            # Guesses bridge attention as far as they last. Compute waits for what they missed.
            lead = self._machine.cluster_read(io_core, None).disk * -work.guesses * work.layers
            busy = head + attention + ffn
            pauses = head + peak(0, attention + lead) + busy * team.crowding
            flash = reading.disk + self._streaming(pauses)
            surprises = (reading.disk + reading.idle) * _UNGUESSED
            return peak(busy + surprises, flash), flash

        # Reads start once a layer has chosen. They share the disk, and so land at about the same
        # time: what they bring is computed after them, and only the rest meanwhile.
        waiting = reading.disk + self._streaming(
            reading.latency * work.layers + ffn * team.crowding
        )
        flash = waiting + landing + reading.bytes * (team.ffn.seconds / max(work.needed_bytes, 1))
        if self._machine.survey.predicts and self._choices["bundle_reads"] == ("blocking",):
            return head + attention + waiting + ffn, flash
        if work.foresight == "attention":
            return head + peak(attention + ffn, flash), flash
        return head + attention + peak(ffn, flash), flash

    def _prefill(self, io_core: int | None) -> Cost:
        work, prompt = self._work, self._machine.turn.prompt
        reading = self._cluster_reading(io_core, self._missing * work.stored_bytes)
        lead = self._lead(io_core) * work.layers

        def by_threads(threads: int) -> Cost:
            team = self._machine.team(io_core, threads)
            attention, ffn = team.prefill_attention, team.prefill_ffn
            # The leader alone claims a wave's clusters, and so issues their reads and checks them.
            handling = (reading.cpu * team.issuing + reading.bytes * team.checking) * team.threads
            # It does so between waves, and a wave keeps up to half of staging meanwhile.
            lost = self._per_page(2 * ffn) + self._streaming((attention + ffn) * team.crowding)
            stalls = self._stalls(team, reading)

            def by_chunk(chunk: int) -> Cost:
                """A chunk sweeps the weights once, but for experts that no token of it chose."""
                tokens = prompt / -(-prompt // chunk)
                used = float(1 - (1 - min(work.expert_share, 1)) ** tokens)
                swept = work.projections.bytes + work.head.bytes + used * work.stored_bytes
                busy = (attention + ffn) * tokens + team.streaming * swept
                flash = (
                    reading.disk * used + lost * tokens + self._peak(0, attention * tokens + lead)
                )
                return (self._peak(busy, flash) + (handling + stalls) * used) * (1 / tokens)

            return self._pick("prefill_chunk", by_chunk)

        return self._pick("prefill_threads", by_threads)


def _blend(weights: Sequence[float], costs: Sequence[Cost]) -> Cost:
    return cast(Cost, sum(map(mul, weights, costs)))
