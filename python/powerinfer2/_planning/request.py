"""`make_plan`, and the steps that it shares with the command line."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from .. import _arguments, _core, _sources
from .._model_file import ModelFile, open_repairing
from ..errors import ArgumentError
from .device import Device
from .host import Host
from .limits import Limits
from .plan import MAX_THREADS, BundleReads, Plan
from .survey import Survey

if TYPE_CHECKING:
    from .planner import Planner

Mode = Literal["auto", "exact", "fast"]
MODES = ("auto", "exact", "fast")
BUNDLE_READS: tuple[BundleReads, ...] = ("whole", "two-phase", "blocking")
READERS = ("auto", "io_uring", "pread")

# From a survey's options to its text, and the size of any download.
_Surveyor = Callable[[dict[str, object]], tuple[str, int | None]]


def make_plan(
    source: _sources.Source,
    *,
    memory: int | str | None = None,
    cores: int | Iterable[int] | None = None,
    min_speed: float | None = None,
    context: int | None = None,
    mode: Mode = "auto",
    weights: _sources.Weights = "q4",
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
        memory, context, mode, weights, draft, gpu_memory, revision: As for `load`.
    """
    limits = checked_limits(
        memory=memory,
        cores=cores,
        min_speed=min_speed,
        context=context,
        mode=mode,
        gpu_memory=gpu_memory,
    )
    return prepare(source, weights, revision, limits, device, draft=draft).planner.plan()


def checked_limits(
    *,
    memory: object,
    context: object,
    mode: object,
    cores: object = None,
    min_speed: object = None,
    threads: object = None,
    bundle_reads: object = "auto",
    kernels: object = "auto",
    reader: object = "auto",
    trace: object = False,
    gpu_memory: object = None,
) -> Limits:
    speed = None if min_speed is None else _arguments.real("min_speed", min_speed)
    if speed is not None and not 1e-6 <= speed < math.inf:
        raise ArgumentError(f"`min_speed` is {speed}, but must be above 0, in tokens a second")
    policy = _arguments.choice("bundle_reads", bundle_reads, ("auto", *BUNDLE_READS))
    return Limits(
        memory=None if memory is None else _arguments.size("memory", memory),
        context=None if context is None else _arguments.integer("context", context, 1),
        cores=None if cores is None else _arguments.cores(cores),
        min_speed=speed,
        threads=None if threads is None else _arguments.integer("threads", threads, 1, MAX_THREADS),
        bundle_reads=next((known for known in BUNDLE_READS if known == policy), None),
        mode=_arguments.choice("mode", mode, MODES),
        trace=bool(trace),
        kernels=_arguments.text("kernels", kernels),
        reader=_arguments.choice("reader", reader, READERS),
        gpu_memory=None if gpu_memory is None else _arguments.size("gpu_memory", gpu_memory),
    )


def converted_draft(
    draft: _sources.Source | None, weights: str, memory: int | None
) -> ModelFile | None:
    """Converts the draft if need be. One that is no model is refused before the main one comes."""
    if draft is None:
        return None
    _arguments.path("draft", draft)
    file = _sources.converted(draft, weights, None, memory)
    open_repairing([file], partial(_core.read_header, file.path))
    return file


@dataclass(frozen=True)
class Prepared:
    planner: "Planner"
    download_bytes: int | None
    """`None` if the model has been converted."""


def prepare(
    source: _sources.Source,
    weights: str,
    revision: str | None,
    limits: Limits,
    device_file: _arguments.PathLike | None,
    *,
    draft: _sources.Source | None = None,
    afresh: bool = False,
) -> Prepared:
    """Surveys the model, and measures this device unless `device_file` describes another."""
    from .placement import Stock, place
    from .planner import Planner

    draft_file = converted_draft(draft, weights, limits.memory)
    drafts = [draft_file] if draft_file else []
    limits = replace(limits, draft=draft_file.path if draft_file else None)
    other = None if device_file is None else Device.load(device_file)
    cores = Host(None, limits).usable_cores if other is None else other.sets[-1].threads
    memory = other.memory if other and limits.memory is None else limits.memory
    exact = limits.mode == "exact"

    @cache
    def device(path: Path | None) -> Device:
        return other or Host(path, limits).profile(afresh=afresh)

    def planner(path: Path | None, stock: Callable[[], str], survey: _Surveyor) -> Prepared:
        own = limits
        if limits.gpu_memory:
            own = replace(limits, gpu=place(Stock.parse(stock()), device(path), limits.gpu_memory))
        text, download = survey(replace(own, memory=memory).for_survey(cores))
        return Prepared(Planner(Survey.parse(text), device(path), own), download)

    def converted(path: Path) -> Prepared:
        return planner(
            path, partial(_core.stock, path, exact), lambda o: (_core.survey(path, o), None)
        )

    if (remote := _sources.without_weights(source, weights, revision)) is None:
        file = _sources.converted(source, weights, revision, None)
        return open_repairing([file, *drafts], partial(converted, file.path))
    config = (remote, remote.name, weights)
    stock = partial(_core.stock_config, *config, exact)
    survey = partial(_core.survey_config, *config)
    estimate = open_repairing(drafts, partial(planner, None, stock, survey))
    return replace(estimate, download_bytes=remote.download_bytes(estimate.download_bytes or 0))
