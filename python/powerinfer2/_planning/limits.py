"""What the user asks of a plan."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .. import _arguments
from .._results import KvPrecision
from ..errors import ArgumentError
from .plan import BundleReads, GpuPlacement

Mode = Literal["auto", "exact", "fast"]
MODES = ("auto", "exact", "fast")
BUNDLE_READS: tuple[BundleReads, ...] = ("whole", "two-phase", "blocking")
KV_PRECISIONS: tuple[KvPrecision, ...] = ("f16", "q8")
READERS = ("auto", "io_uring", "aio", "pread")
MAX_THREADS = 256


@dataclass(frozen=True)
class Limits:
    """The values have been checked. `None` leaves one to the planner."""

    memory: int | None = None
    context: int | None = None
    cores: int | tuple[int, ...] | None = None
    """How many of the best, or their ids."""
    min_speed: float | None = None
    threads: int | None = None
    bundle_reads: BundleReads | None = None
    mode: str = "auto"
    draft: Path | None = None
    trace: bool = False
    kernels: str = "auto"
    reader: str = "auto"
    gpu_memory: int | None = None
    reserve: int = 0
    """Bytes of the ceiling that the caller wants for itself, as the server does for requests."""
    gpu: GpuPlacement | None = None
    """What `gpu_memory` is spent on, once that has been decided."""
    kv: KvPrecision | None = None
    """`None` is a given plan's, or else f16."""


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
    kv: object = None,
) -> Limits:
    speed = None if min_speed is None else _arguments.real("min_speed", min_speed)
    if speed is not None and not 1e-6 <= speed < math.inf:
        raise ArgumentError(f"`min_speed` is {speed}, but must be above 0, in tokens a second")
    policy = _arguments.choice("bundle_reads", bundle_reads, ("auto", *BUNDLE_READS))
    precision = None if kv is None else _arguments.choice("kv", kv, KV_PRECISIONS)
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
        kv=next((known for known in KV_PRECISIONS if known == precision), None),
    )
