"""`make_plan`, and the steps that it shares with the command line."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from .. import _arguments, _core, _sources
from .._cache_names import Weights
from .._model_file import ModelFile, open_repairing
from .._results import KvPrecision
from . import runs, usage
from .host import Host, load_device
from .limits import Limits, Mode, checked_limits
from .plan import Plan
from .planner import Planner
from .smt import Z3


def make_plan(
    source: _sources.Source,
    *,
    memory: int | str | None = None,
    cores: int | Iterable[int] | None = None,
    min_speed: float | None = None,
    context: int | None = None,
    kv: KvPrecision | None = None,
    mode: Mode = "auto",
    weights: Weights | None = "auto",
    draft: _sources.Source | None = None,
    gpu_memory: int | str | None = None,
    revision: str | None = None,
    device: _arguments.PathLike | None = None,
) -> Plan:
    """Finds the fastest way to run a model within the limits, and predicts its speed.

    A hub model that has not been converted is estimated from its config, and is not downloaded.
    So is a folder that has a config but no weights.

    Args:
        cores: How many cores it may use, or their ids.
        min_speed: The least decode speed, in tokens a second. Without `memory`, the plan gets the
            least memory that reaches it.
        device: Another device's saved profile, or the name of one that comes with the package.
        memory, context, kv, mode, weights, draft, gpu_memory, revision: As for `load`.
    """
    limits = checked_limits(
        memory=memory,
        cores=cores,
        min_speed=min_speed,
        context=context,
        kv=kv,
        mode=mode,
        gpu_memory=gpu_memory,
    )
    return prepare(source, weights, revision, limits, device, draft=draft).planner.plan()


def converted_draft(
    draft: _sources.Source | None, weights: str | None, memory: int | None
) -> ModelFile | None:
    """Converts the draft if need be. One that is no model is refused before the main one comes."""
    if draft is None:
        return None
    _arguments.path("draft", draft)
    file = _sources.converted(draft, weights, None, memory)
    open_repairing([file], lambda: _core.read_header(file.path))
    return file


@dataclass(frozen=True)
class Prepared:
    planner: Planner
    facts: _core.ModelFacts
    download_bytes: int | None
    """`None` if the model has been converted."""
    profile: _core.Device
    """The device as it was measured. The planner's has been corrected by `run_count` runs."""
    run_count: int


def prepare(
    source: _sources.Source,
    weights: str | None,
    revision: str | None,
    limits: Limits,
    device_file: _arguments.PathLike | None,
    *,
    draft: _sources.Source | None = None,
    afresh: bool = False,
) -> Prepared:
    """Reads the model's header, and measures this device unless `device_file` describes another."""
    draft_file = converted_draft(draft, weights, limits.memory)
    drafts = [draft_file] if draft_file else []
    other = None if device_file is None else load_device(device_file)
    cores = Host(None, limits).usable_cores if other is None else other.most_threads

    def draft_path() -> Path | None:
        return draft_file.path if draft_file else None

    path: Path | None = None
    if (remote := _sources.without_weights(source, weights, revision)) is None:
        file = _sources.converted(source, weights, revision, None)
        facts = open_repairing([file, *drafts], lambda: usage.read_facts(file.path, draft_path()))
        path, download = file.path, None
    else:
        wanted = weights or "auto"
        facts = open_repairing(
            drafts, lambda: _core.ModelFacts.project(remote, remote.name, wanted, draft_path())
        )
        download = facts.download_bytes

    @cache  # A model that does not fit is refused before anything is measured.
    def device() -> _core.Device:
        return other or Host(path, limits).profile(afresh=afresh)

    if limits.gpu_memory:
        placement = facts.place(device(), limits.gpu_memory, limits.mode == "exact", Z3())
        limits = replace(limits, gpu=placement)
    memory = other.memory if other and limits.memory is None else limits.memory
    costs = _core.ModelCosts(facts, replace(limits, memory=memory), cores)
    corrected = runs.corrected(facts, device(), uses_gpu=bool(limits.gpu_memory))
    planner = Planner(costs, corrected.device, limits)
    return Prepared(planner, facts, download, device(), corrected.run_count)
