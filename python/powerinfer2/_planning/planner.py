"""From a model, a device and the user's limits to the best plan, or to why there is none."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from .. import _arguments
from ..errors import ArgumentError, PlanError
from . import search, smt
from .cost import Choices, CostModel, Turn
from .device import Device
from .limits import Limits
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


def _uses_z3() -> bool:
    name = os.environ.get("POWERINFER2_SOLVER") or "auto"
    if _arguments.choice("POWERINFER2_SOLVER", name, ("auto", "z3", "search")) == "search":
        return False
    if name == "z3" and not smt.is_installed():
        raise ArgumentError("`POWERINFER2_SOLVER` is 'z3', but z3-solver is not installed")
    return smt.is_installed()


class Planner:
    solver = "direct search"
    """What found the last plan."""

    def __init__(self, survey: Survey, device: Device, limits: Limits) -> None:
        self.survey, self.device, self.limits = survey, device, limits
        cores = _allowed(device, limits.cores)
        self.model = CostModel(
            survey, device, cores, _choices(survey, device, cores, limits), Turn()
        )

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
        try:
            if _uses_z3():
                self.solver = "Z3"
                return z3(self.model, *arguments)
        except smt.SolverError:
            pass  # It may have been killed for its memory. The search needs next to none.
        self.solver = Planner.solver
        return direct(self.model, *arguments)

    def _decode_speed(self, made: Assignment | None, memory: int) -> float:
        assert made is not None, "the survey checked that the model fits"
        return 1 / number(search.evaluate(self.model, made, memory).decode)

    def _top_speed(self, memory: int) -> float:
        return self._decode_speed(search.Goal(self.model, memory, score="decode").best(), memory)

    def _plan(self, made: Assignment, memory: int) -> Plan:
        survey, forecast = self.survey, search.evaluate(self.model, made, memory)
        fields: dict[str, Any] = dict(made)
        if not made["staging_bytes"]:
            fields |= {"cold_bytes": 0, "bundle_request_bytes": None}
        # Threads may use any core that is as good as their last, so that two models can coexist.
        free = self.model.compute_cores(made["io_core"])
        for phase in ("prefill", "decode"):
            kinds = [self.device.class_of(core) for core in free[: made[f"{phase}_threads"]]]
            fields[f"{phase}_cores"] = sorted(c for c in free if self.device.class_of(c) in kinds)
        fields["bottleneck"] = max(forecast.resources, key=lambda k: number(forecast.resources[k]))
        return Plan(
            model=survey.name,
            weights=survey.weights,
            model_checksum=survey.checksum,
            predictors=survey.predicts,
            device=self.device.name,
            memory=memory,
            context=survey.context,
            tokens_per_second=1 / number(forecast.decode),
            prefill_tokens_per_second=1 / number(forecast.prefill),
            **fields,
        )

    def _conflict(self) -> str:
        """Lifts one limit after another, until `min_speed` can be reached."""
        limits, sizes, size = self.limits, self.survey.memory, _arguments.spell_size
        wanted, ceiling = limits.min_speed or 0, self.survey.ceiling
        asked, got = f"{wanted:g} tok/s", _spell_speed(self._top_speed(ceiling))
        memory = "`memory`" if limits.memory is not None else "the memory that can be spared"
        if least := search.least_memory(self.model, 1 / wanted):
            return (
                f"`min_speed` conflicts with {memory}: {asked} needs {size(least, up=True)}; "
                f"{size(ceiling)} gives {got}"
            )
        unbound = Planner(self.survey, self.device, replace(limits, cores=None))
        cores = _arguments.spell_cores(self.model.cores)
        if least := search.least_memory(unbound.model, 1 / wanted):
            both = f" and {memory}" if least > ceiling else ""
            return (
                f"`min_speed` conflicts with `cores`{both}: {asked} needs more cores, and "
                f"{size(least, up=True)}; cores {cores} with {size(ceiling)} give {got}"
            )
        top = _spell_speed(unbound._top_speed(sizes.ample))
        nearer = "" if got == top else f"; cores {cores} with {size(ceiling)} give {got}"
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
    whole = plan.memory >= survey.memory.whole(plan.prefill_chunk)
    # The engine gives each segment at least what it cannot do without.
    made["staging_bytes"] = 0 if whole else max(plan.staging_bytes, options["staging_bytes"][1])
    made["cold_bytes"] = max(plan.cold_bytes, options["cold_bytes"][0]) if survey.predicts else 0
    made["bundle_request_bytes"] = plan.bundle_request_bytes or options["bundle_request_bytes"][0]
    model = CostModel(survey, device, sorted(plan.cores), search.only(made), turn)
    forecast = search.evaluate(model, made, plan.memory)
    return 1 / number(forecast.prefill), 1 / number(forecast.decode)
