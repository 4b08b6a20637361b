"""The plan that `load` follows: the caller's, one from the cache, or a new one."""

import contextlib
import os
import warnings
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path

from .. import _arguments, _cache, _core
from ..errors import PlanError, PowerInferWarning
from . import host, records
from .device import Device
from .limits import Limits
from .plan import VERSION, GpuPlacement, Plan
from .survey import Survey

# Free memory is never the same twice. A plan is kept while its memory is within these shares of
# what can be spared; the upper one stays inside the margin that the automatic ceiling leaves.
_TOLERANCE = (0.95, 1.015)
_REDO = "make a new one with `make_plan` or `powerinfer2 plan`"


@dataclass(frozen=True)
class Planned:
    """The plan for one load, and what else the ceiling came to."""

    plan: Plan
    wanted_context: int
    """The context that the plan would have with enough memory."""
    reserved: int
    """The bytes that the caller got of those that it asked for with `Limits.reserve`."""
    headroom: int
    """Bytes under the ceiling that the plan has no use for. Large schemas may take them."""
    is_given: bool = False
    """Whether the caller gave the plan, which an earlier version may then have made."""


def plan_for(path: Path, limits: Limits, given: Plan | None = None) -> Planned:
    """Checks the `given` plan, or else recalls or makes the fastest one."""
    if given is not None:
        return _follow(given, path, limits)
    here = host.Host(path, limits)
    profile = cache(here.profile)  # A damaged file is refused before anything is measured.
    if limits.gpu_memory:
        stock = _core.stock(path, limits.mode == "exact")
        limits = replace(limits, gpu=_placement(stock, profile(), limits.gpu_memory))
    survey = Survey.parse(_core.survey(path, limits.for_survey(here.usable_cores)))
    if limits.memory and (excess := _beyond_the_limit(limits.memory, survey)):
        message = f"`memory` is {excess}, so the model takes what can be spared"
        warnings.warn(message, PowerInferWarning, stacklevel=2)
        limits = replace(limits, memory=None)
        survey = Survey.parse(_core.survey(path, limits.for_survey(here.usable_cores)))
    plan = _fastest(survey, profile(), limits)
    headroom = max(survey.ceiling - plan.memory, 0)
    return Planned(plan, survey.wanted_context, survey.reserved, headroom)


def _beyond_the_limit(memory: int, survey: Survey) -> str | None:
    """If the process would be killed for what the model takes of `memory`, says by which limit."""
    limit = _core.memory_limit()
    if limit is None or min(memory, survey.memory.ample + survey.reserved) <= limit.left:
        return None
    asked, total, left = map(_arguments.spell_size, (memory, limit.total, limit.left))
    whose = "this process's cgroup is limited to" if limit.is_cgroup else "this device has"
    return f"{asked}, but {whose} {total}, of which {left} is free"


def _fastest(survey: Survey, device: Device, limits: Limits) -> Plan:
    fits = limits.memory is None and survey.ceiling >= survey.memory.ample
    key = [survey.name, survey.checksum, survey.draft, astuple(device), astuple(limits), fits]
    # The sizes depend on the disk too. Under a ceiling that varies, its margin covers that.
    saved = _cache.entry("plans", [*key, survey.memory if fits or limits.memory else None])
    try:
        plan = Plan.from_json(_cache.recall(saved))
        low, high = (share * survey.ceiling for share in _TOLERANCE)
        if (
            fits
            or plan.memory == survey.ceiling
            or (not limits.memory and low <= plan.memory <= high)
        ):
            return plan
    except PlanError:
        pass
    from .planner import Planner

    plan = Planner(survey, device, limits).plan()
    _cache.store(saved, plan.to_json())
    return plan


def _placement(stock: str, device: Device, memory: int) -> GpuPlacement:
    saved = _cache.entry("placements", [stock, astuple(device), memory])
    with contextlib.suppress(records.RecordError, PlanError):
        return records.from_json(GpuPlacement, _cache.recall(saved), VERSION)
    from .placement import Stock, place

    placement = place(Stock.parse(stock), device, memory)
    _cache.store(saved, records.to_json(placement, VERSION))
    return placement


def given_plan(source: Plan | _arguments.PathLike, limits: Limits) -> Plan:
    """Refuses a plan that the other arguments contradict, or that is for another device."""
    if not isinstance(source, Plan | str | os.PathLike):
        raise _arguments.wrong_type("plan", "a Plan or a path", source)
    plan = source if isinstance(source, Plan) else Plan.load(_arguments.path("plan", source))
    planned: dict[str, set[object]] = {
        "memory": {plan.memory},
        "context": {plan.context},
        "threads": {plan.prefill_threads, plan.decode_threads},
        "bundle_reads": {plan.bundle_reads},
        "gpu_memory": {plan.gpu.memory if plan.gpu else 0},
    }
    for name, values in planned.items():
        if (value := getattr(limits, name)) is not None and values != {value}:
            raise PlanError(
                f"`{name}` is {value}, but the plan has {' and '.join(map(str, values))}; "
                "leave out one of the two"
            )
    if plan.device != host.name():
        raise PlanError(f"the plan is for {plan.device}, but this is {host.name()}; {_REDO}")
    if plan.gpu and plan.gpu.adapter != (adapter := _core.find_gpu()):
        raise PlanError(
            f"the plan is for the GPU {plan.gpu.adapter}, but this is {adapter}; {_REDO}"
        )
    allowed = host.Host(None, limits).cores
    if strangers := sorted(plan.cores - set(allowed)):
        raise PlanError(
            f"the plan uses core {strangers[0]}, but this process may use only "
            f"{_arguments.spell_cores(allowed)}; {_REDO}"
        )
    return plan


def _follow(plan: Plan, path: Path, limits: Limits) -> Planned:
    """Refuses a plan that was made for another model or mode, or for more memory than there is."""
    threads = max(plan.prefill_threads, plan.decode_threads)
    unlimited = replace(limits, memory=1 << 60, context=plan.context, threads=threads, reserve=0)
    survey = Survey.parse(_core.survey(path, unlimited.for_survey(threads)))
    ours, theirs = f"{survey.name} in {survey.weights}", f"{plan.model} in {plan.weights}"
    estimated = plan.model_checksum is None
    if not (ours == theirs if estimated else plan.model_checksum == survey.checksum):
        other = ours if ours != theirs else "another conversion of it"
        raise PlanError(f"the plan is for the model {theirs}, but {path} is {other}; {_REDO}")
    if plan.draft != survey.draft:
        wanted = f"the draft {plan.draft}" if plan.draft else "no draft"
        raise PlanError(f"the plan is for {wanted}; load the model so, or {_REDO}")
    # An estimate cannot know whether conversion will find predictors worthwhile.
    if plan.predictors != survey.predicts and not estimated:
        mode = "auto" if plan.predictors else "exact"
        raise PlanError(f'the plan is for `mode="{mode}"`; load the model so, or {_REDO}')
    if excess := _beyond_the_limit(plan.memory, survey):
        raise PlanError(f"the plan's `memory` is {excess}; {_REDO}")
    # A plan's memory is the model's alone, so the caller's reserve comes on top of it.
    most_memory = min(plan.memory, survey.memory.ample)
    reserved = min(limits.reserve, max(_core.automatic_ceiling() - most_memory, 0))
    return Planned(plan, plan.context, reserved, headroom=0, is_given=True)
