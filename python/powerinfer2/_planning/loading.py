"""The plan that `load` follows: the caller's, one from the cache, or a new one."""

import contextlib
import os
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path

from .. import _arguments, _cache, _core
from ..errors import PlanError
from . import host, records
from .device import Device
from .limits import Limits
from .plan import VERSION, GpuPlacement, Plan
from .survey import Survey

# Free memory is never the same twice. A plan is kept while its memory is within these shares of
# what can be spared; the upper one stays inside the margin that the automatic ceiling leaves.
_TOLERANCE = (0.95, 1.015)
_REDO = "make a new one with `make_plan` or `powerinfer2 plan`"


def plan_for(path: Path, limits: Limits) -> tuple[Plan, int]:
    """The plan, and the context that it would have with memory enough."""
    here = host.Host(path, limits)
    profile = cache(here.profile)  # A damaged file is refused before anything is measured.
    if limits.gpu_memory:
        stock = _core.stock(path, limits.mode == "exact")
        limits = replace(limits, gpu=_placement(stock, profile(), limits.gpu_memory))
    survey = Survey.parse(_core.survey(path, limits.for_survey(here.usable_cores)))
    device = profile()
    fits = limits.memory is None and survey.ceiling >= survey.memory.ample
    key = [survey.name, survey.checksum, survey.draft, astuple(device), astuple(limits), fits]
    # The sizes depend on the disk too. Under a ceiling that varies, its margin covers that.
    saved = _cache.entry("plans", [*key, survey.memory if fits or limits.memory else None])
    try:
        plan = Plan.from_json(_cache.recall(saved))
        low, high = (share * survey.ceiling for share in _TOLERANCE)
        if fits or plan.memory == limits.memory or low <= plan.memory <= high:
            return plan, survey.wanted_context
    except PlanError:
        pass
    from .planner import Planner

    plan = Planner(survey, device, limits).plan()
    _cache.store(saved, plan.to_json())
    return plan, survey.wanted_context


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


def check(plan: Plan, path: Path, limits: Limits) -> None:
    """Refuses a plan that was made for another model or mode."""
    threads = max(plan.prefill_threads, plan.decode_threads)
    unlimited = replace(limits, memory=1 << 60, threads=threads)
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
