"""From a model, a device and the user's limits to the best plan, or to why there is none."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from .. import _arguments
from ..errors import PlanError
from . import search, smt
from .cost import Choices, CostModel, Forecast
from .device import Device
from .limits import Limits
from .machine import Machine, Turn
from .plan import Plan
from .search import Assignment, number
from .survey import Survey

_Result = TypeVar("_Result")
_CLUSTER_REQUESTS = (512 << 10, 256 << 10, 128 << 10)
_COLD_SHARES = (1 / 32, 1 / 8, 1 / 3)


def _choices(survey: Survey, device: Device, cores: Sequence[int], limits: Limits) -> Choices:
    """In the order in which the search decides them: those that matter most come first."""
    sizes, most = survey.memory, min(len(cores), device.sets[-1].threads)
    counts = sorted({most} | {group.threads for group in device.sets if group.threads < most})
    threads = (limits.threads,) if limits.threads else tuple(counts)
    # The last core of each class, the slowest class first.
    last = {device.class_of(core).name: core for core in cores}
    io_cores = tuple(reversed(last.values())) if threads[0] < most else ()
    least, deepest = sizes.staging_pages
    staging = [least << doubling for doubling in range((deepest // least).bit_length())]
    least_cold = sizes.working_pages - least
    cold = {min(int(share * sizes.clusters), sizes.most_cold_pages) for share in _COLD_SHARES}
    cold = {least_cold} | {pages for pages in cold if survey.predicts and pages > least_cold}
    policies = ("whole", "two-phase") if survey.predicts else ("whole",)
    return {
        "staging_bytes": (0, *(pages * sizes.page for pages in staging)),
        "io_core": (None, *io_cores),
        "decode_threads": threads,
        "cold_bytes": tuple(pages * sizes.page for pages in sorted(cold)),
        "bundle_request_bytes": tuple(size for size, _ in sizes.cold_overhead) or (None,),
        "bundle_reads": (limits.bundle_reads,) if limits.bundle_reads else policies,
        "prefill_chunk": tuple(chunk for chunk, _ in sizes.scratch),
        "prefill_threads": threads,
        "cluster_request_bytes": (None, *(s for s in _CLUSTER_REQUESTS if s < sizes.page)),
    }


def _allowed(device: Device, cores: int | tuple[int, ...] | None) -> list[int]:
    if not isinstance(cores, tuple):
        return device.cores[:cores]
    if strangers := sorted(set(cores) - set(device.cores)):
        raise PlanError(
            f"`cores` names core {strangers[0]}, but those that can be used are "
            f"{_arguments.spell_cores(device.cores)}"
        )
    return [core for core in device.cores if core in cores]


class Planner:
    def __init__(self, survey: Survey, device: Device, limits: Limits) -> None:
        self.survey, self.device, self.limits = survey, device, limits
        self.solver = "Z3" if smt.is_wanted() else "direct search"
        cores = _allowed(device, limits.cores)
        self.machine = Machine(survey, device, cores, Turn())
        self.model = CostModel(self.machine, _choices(survey, device, cores, limits))

    def plan(self) -> Plan:
        """The fastest within the limits or, given a speed and no memory, the smallest."""
        limits, memory = self.limits, self.survey.ceiling
        seconds = 1 / limits.min_speed if limits.min_speed else math.inf
        if limits.memory is None and limits.min_speed:
            least = self._solve(smt.least_memory, search.least_memory, seconds)
            memory = min(memory, least or memory)
        elif limits.memory is None:
            memory = min(memory, self.survey.memory.ample)
        made = self._solve(smt.fastest, search.fastest, memory, seconds)
        if made is None:
            raise PlanError(self._conflict())
        return self._plan(made, memory)

    def speed_at(self, memory: int) -> float:
        """The decode speed of the plan that `memory`, at least the minimum, would get."""
        return self._decode_speed(search.fastest(self.model, memory), memory)

    def _solve(
        self, z3: Callable[..., _Result], direct: Callable[..., _Result], *arguments: float
    ) -> _Result:
        if self.solver == "Z3":
            try:
                return z3(self.model, *arguments)
            except smt.SolverError:
                # It was too slow, or killed for its memory. The search needs next to none.
                self.solver = "direct search"
        return direct(self.model, *arguments)

    def _decode_speed(self, made: Assignment | None, memory: int) -> float:
        assert made is not None, "the survey checked that the model fits"
        return 1 / number(search.evaluate(self.model, made, memory).decode())

    def _top_speed(self, memory: int) -> float:
        return self._decode_speed(search.Goal(self.model, memory, score="decode").best(), memory)

    def _plan(self, made: Assignment, memory: int) -> Plan:
        survey, forecast = self.survey, search.evaluate(self.model, made, memory)
        fields: dict[str, Any] = dict(made)
        if not made["staging_bytes"]:
            fields |= {"cold_bytes": 0, "bundle_request_bytes": None}
        # Threads may use any core that is as good as their last, so that two models can coexist.
        free = self.machine.compute_cores(made["io_core"])
        for phase in ("prefill", "decode"):
            kinds = [self.device.class_of(core) for core in free[: made[f"{phase}_threads"]]]
            fields[f"{phase}_cores"] = sorted(c for c in free if self.device.class_of(c) in kinds)
        resources = forecast.resources(made["io_core"], made["decode_threads"])
        fields["bottleneck"] = max(resources, key=lambda name: number(resources[name]))
        return Plan(
            model=survey.name,
            weights=survey.weights,
            model_checksum=survey.checksum,
            predictors=survey.predicts,
            draft=survey.draft,
            device=self.device.name,
            memory=memory,
            context=survey.context,
            gpu=self.limits.gpu,
            tokens_per_second=1 / number(forecast.decode()),
            prefill_tokens_per_second=1 / number(forecast.prefill()),
            **fields,
        )

    def _conflict(self) -> str:
        """Lifts one limit after another, until `min_speed` can be reached."""
        limits, survey, size = self.limits, self.survey, _arguments.spell_size
        wanted, ceiling = limits.min_speed or 0, survey.ceiling
        asked, got = f"{wanted:g} tok/s", _spell_speed(self._top_speed(ceiling))
        memory = "`memory`" if limits.memory is not None else "the memory that can be spared"
        # With more memory, a default context that has shrunk would grow again.
        context = f" with `context={survey.context}`" * (survey.context < survey.wanted_context)
        if least := search.least_memory(self.model, 1 / wanted):
            return (
                f"`min_speed` conflicts with {memory}: {asked} needs {size(least, up=True)}"
                f"{context}; {size(ceiling)} gives {got}"
            )
        unbound = Planner(survey, self.device, replace(limits, cores=None, threads=None))
        if least := search.least_memory(unbound.model, 1 / wanted):
            names = [f"`{name}`" for name in ("cores", "threads") if getattr(limits, name)]
            return (
                f"`min_speed` conflicts with {' and '.join(names + [memory] * (least > ceiling))}: "
                f"{asked} needs a free choice of cores, and {size(least, up=True)}{context}; "
                f"the limits as they are give {got}"
            )
        top = _spell_speed(unbound._top_speed(survey.memory.ample))
        nearer = "" if got == top else f"; the limits as they are give {got}"
        return (
            f"`min_speed` is beyond this device: {asked} was asked for, but all its cores, with "
            f"the whole model in memory, give {top}{nearer}"
        )


def _spell_speed(speed: float) -> str:
    """Three digits, rounded down, so that asking for it works."""
    unit = 10.0 ** (math.floor(math.log10(speed)) - 2)
    return f"{math.floor(speed / unit) * unit:g}"


def predict(plan: Plan, survey: Survey, device: Device, turn: Turn) -> tuple[float, float]:
    """The prefill and decode speeds of any plan, even an edited one, on other work."""
    options = _choices(survey, device, device.cores, Limits())
    made = {name: getattr(plan, name) for name in options}
    sizes = survey.memory
    # The engine keeps each segment within what it can use, and what it cannot do without.
    least, most = options["staging_bytes"][1], options["staging_bytes"][-1]
    streams = plan.memory < sizes.whole(plan.prefill_chunk)
    made["staging_bytes"] = min(max(plan.staging_bytes, least), most) * streams
    least, most = options["cold_bytes"][0], sizes.most_cold_pages * sizes.page
    made["cold_bytes"] = min(max(plan.cold_bytes, least), most) * survey.predicts
    made["bundle_request_bytes"] = plan.bundle_request_bytes or options["bundle_request_bytes"][0]

    def forecast(cores: tuple[int, ...]) -> Forecast:
        io_core = () if plan.io_core is None else (plan.io_core,)
        machine = Machine(survey, device, cores + io_core, turn)
        return search.evaluate(CostModel(machine, search.only(made)), made, plan.memory)

    prefill, decode = forecast(plan.prefill_cores).prefill(), forecast(plan.decode_cores).decode()
    return 1 / number(prefill), 1 / number(decode)
