"""The plan that `load` follows: the caller's, one from the cache, or a new one."""

import contextlib
import os
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path

from .. import _arguments, _cache, _core
from .._memory import beyond_the_limit, warn_of_excess
from ..errors import PlanError
from . import host, runs, usage
from .limits import Limits
from .plan import GpuPlacement, Plan
from .planner import Planner
from .smt import Z3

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
    wanted_reserve: int
    """The bytes that the caller asked for with `Limits.reserve`."""
    reserved: int
    """The bytes that the caller got of those."""
    ample: int
    """The memory beyond which one sequence runs no faster."""
    automatic: _core.Automatic | None
    """How the ceiling follows the system's free memory. `None` if the ceiling stays put."""
    headroom: int
    """Bytes of the ceiling that the plan has no use for. Schemas and the KV cache may take them."""
    usage_file: Path | None
    """Where the engine remembers which experts get chosen."""
    run_file: runs.RunFile | None = None
    """Where the speed that the plan reaches is remembered."""


def plan_for(path: Path, limits: Limits, given: Plan | None = None) -> Planned:
    """Checks the `given` plan, or else recalls or makes the fastest one."""
    facts = usage.read_facts(path, limits.draft)
    if given is not None:
        return _follow(given, path, facts, limits)
    limits = replace(limits, kv=limits.kv or "f16")  # Both spellings share a remembered plan.
    here = host.Host(path, limits)
    profile = cache(here.profile)  # A model that does not fit is refused before any measuring.
    if limits.gpu_memory:
        placement = _placement(facts, profile(), limits.gpu_memory, limits.mode == "exact")
        limits = replace(limits, gpu=placement)
    costs = _core.ModelCosts(facts, limits, here.usable_cores)
    given_memory = limits.memory
    if given_memory and (excess := beyond_the_limit(given_memory, costs.ample + costs.reserved)):
        warn_of_excess(excess, stacklevel=2)
        limits = replace(limits, memory=None)
        costs = _core.ModelCosts(facts, limits, here.usable_cores)
    corrected = runs.corrected(facts, profile(), uses_gpu=bool(limits.gpu_memory))
    plan = _fastest(facts, costs, profile(), corrected, limits)
    automatic = _core.Automatic(reserved=costs.reserved, most=given_memory)
    return Planned(
        plan=plan,
        wanted_context=costs.wanted_context,
        wanted_reserve=limits.reserve,
        reserved=costs.reserved,
        ample=costs.ample,
        automatic=automatic if limits.memory is None else None,
        headroom=max(costs.ceiling - plan.memory, 0),
        usage_file=usage.file_of(facts),
        run_file=corrected.file,
    )


def _fastest(
    facts: _core.ModelFacts,
    costs: _core.ModelCosts,
    device: _core.Device,
    corrected: runs.Corrected,
    limits: Limits,
) -> Plan:
    fits = limits.memory is None and costs.ceiling >= costs.ample
    key = [facts.name, facts.checksum, facts.draft, device.to_json(), astuple(limits), fits]
    # The sizes depend on the disk too. Under a ceiling that varies, its margin covers that.
    sizes = [costs.context, costs.minimum, costs.ample] if fits or limits.memory else None
    # A plan that rests on earlier runs is kept apart, so that it goes when they are forgotten.
    is_learned = facts.learned_tokens > 0 or corrected.run_count > 0
    saved = _cache.entry("plans", [*key, sizes, *["learned"] * is_learned])
    planner = cache(lambda: Planner(costs, corrected.device, limits))
    with contextlib.suppress(PlanError):
        plan = Plan.from_json(_cache.recall(saved))
        low, high = (share * costs.ceiling for share in _TOLERANCE)
        is_near = not limits.memory and low <= plan.memory <= high
        is_sized = fits or plan.memory == costs.ceiling or is_near
        if is_sized and not (is_learned and planner().core.has_outgrown(plan)):
            return plan
    plan = planner().plan()
    _cache.store(saved, plan.to_json())
    return plan


def _placement(
    facts: _core.ModelFacts, device: _core.Device, memory: int, exact: bool
) -> GpuPlacement:
    saved = _cache.entry("placements", [facts.checksum, exact, device.to_json(), memory])
    with contextlib.suppress(PlanError):
        placement = _core.placement_from_json(_cache.recall(saved))
        if not facts.has_outgrown(placement):
            return placement
    placement = facts.place(device, memory, exact, Z3())
    _cache.store(saved, _core.placement_to_json(placement))
    return placement


def given_plan(source: Plan | _arguments.PathLike, limits: Limits) -> Plan:
    """Refuses a plan that the other arguments contradict, or that is for another device."""
    if not isinstance(source, Plan | str | os.PathLike):
        raise _arguments.wrong_type("plan", "a Plan or a path", source)
    plan = source if isinstance(source, Plan) else Plan.load(_arguments.path("plan", source))
    planned: dict[str, set[object]] = {
        "memory": {plan.memory},
        "context": {plan.context},
        "kv": {plan.kv},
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


def _follow(plan: Plan, path: Path, facts: _core.ModelFacts, limits: Limits) -> Planned:
    """Refuses a plan that was made for another model or mode, or for more memory than there is."""
    threads = max(plan.prefill_threads, plan.decode_threads)
    unlimited = replace(
        limits, memory=1 << 60, context=plan.context, kv=plan.kv, threads=threads, reserve=0
    )
    costs = _core.ModelCosts(facts, unlimited, threads)
    ours, theirs = f"{facts.name} in {facts.weights}", f"{plan.model} in {plan.weights}"
    estimated = plan.model_checksum is None
    if not (ours == theirs if estimated else plan.model_checksum == facts.checksum):
        other = ours if ours != theirs else "another conversion of it"
        raise PlanError(f"the plan is for the model {theirs}, but {path} is {other}; {_REDO}")
    if plan.draft != facts.draft:
        wanted = f"the draft {plan.draft}" if plan.draft else "no draft"
        raise PlanError(f"the plan is for {wanted}; load the model so, or {_REDO}")
    # An estimate cannot know whether conversion will find predictors worthwhile.
    if plan.predictors != costs.predicts and not estimated:
        mode = "auto" if plan.predictors else "exact"
        raise PlanError(f'the plan is for `mode="{mode}"`; load the model so, or {_REDO}')
    if excess := beyond_the_limit(plan.memory, costs.ample):
        raise PlanError(f"the plan's `memory` is {excess}; {_REDO}")
    # A plan's memory is the model's alone, so the caller's reserve comes on top of it.
    most_memory = min(plan.memory, costs.ample)
    reserved = min(limits.reserve, max(_core.automatic_ceiling() - most_memory, 0))
    return Planned(
        plan=plan,
        wanted_context=plan.context,
        wanted_reserve=limits.reserve,
        reserved=reserved,
        ample=costs.ample,
        automatic=None,
        headroom=0,
        usage_file=usage.file_of(facts),
    )
