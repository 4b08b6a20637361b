"""A device's profile: what its cores, memory and disk can do. All rates are per second."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal

from .. import _arguments
from .._text_files import read_text
from ..errors import PlanError
from . import records

VERSION = 1
_BUNDLED = Path(__file__).parent / "devices"
_MOST_CORES = 1024


@dataclass(frozen=True, slots=True)
class Reads:
    """Random reads of one size."""

    bytes: int
    bandwidth: float
    cpu_seconds: float
    latency_seconds: float

    @property
    def seconds(self) -> float:
        """The disk's time for each, with a full queue."""
        return self.bytes / self.bandwidth


@dataclass(frozen=True, slots=True)
class CoreClass:
    """One core of a kind, working alone. `hardware.rs` describes the rates."""

    name: Literal["big", "middle", "little", "sibling"]
    cores: tuple[int, ...]
    gemv: float
    gemm: float
    attention: float
    stream: float
    rows: float
    checksum: float
    reads: tuple[Reads, ...]

    def __post_init__(self) -> None:
        rates = [*astuple(self)[2:-1], *(reads.bandwidth for reads in self.reads)]
        sizes = [0, *(reads.bytes for reads in self.reads)]
        records.require(bool(self.cores), f"the {self.name} class has no cores")
        records.require(min(rates) >= 1, f"the {self.name} class has a rate under 1 a second")
        records.require(
            len(sizes) > 1 and sizes == sorted(set(sizes)),
            f"the {self.name} class needs `reads` of increasing sizes",
        )

    def read(self, size: float) -> Reads:
        """Reads of any size. Between the measured sizes, and beyond them, times are linear."""
        above = next((reads for reads in self.reads if reads.bytes >= size), None)
        below = next((reads for reads in reversed(self.reads) if reads.bytes < size), above)
        assert below is not None
        if above is None:
            scale = size / below.bytes
            latency = below.latency_seconds + (scale - 1) * below.seconds
            return Reads(round(size), below.bandwidth, scale * below.cpu_seconds, latency)
        along = (size - below.bytes) / max(above.bytes - below.bytes, 1)

        def between(name: str) -> float:
            return float((1 - along) * getattr(below, name) + along * getattr(above, name))

        bandwidth = round(size) / between("seconds")
        return Reads(round(size), bandwidth, between("cpu_seconds"), between("latency_seconds"))


@dataclass(frozen=True, slots=True)
class CoreSet:
    """The best few cores, working together."""

    threads: int
    gemm: float
    stream: float
    phase_seconds: float


@dataclass(frozen=True, slots=True)
class Rates:
    """What some cores do together."""

    threads: int
    gemv: float
    gemm: float
    attention: float
    stream: float
    rows: float
    checksum: float
    phase_seconds: float


GpuKind = Literal["discrete", "integrated", "software"]


@dataclass(frozen=True, slots=True)
class Gpu:
    """`probe.rs` describes the rates."""

    name: str
    kind: GpuKind
    stream: float
    rows: float
    gemm: float
    sync_seconds: float

    def __post_init__(self) -> None:
        slowest = min(self.stream, self.rows, self.gemm)
        records.require(slowest >= 1, "the GPU has a rate under 1 a second")


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    """A plan is loaded only on a device of this name."""
    origin: str
    """`measured`, or where else the figures are from."""
    memory: int
    """What a model could have had when it was measured."""
    kernels: str
    reader: str
    classes: tuple[CoreClass, ...]
    """The fastest first."""
    sets: tuple[CoreSet, ...]
    contention: float
    """The share of its speed that the disk loses while every core computes."""
    gpu: Gpu | None = None
    """It is measured only for a plan that may use it."""

    def __post_init__(self) -> None:
        counts, cores = [group.threads for group in self.sets], self.cores
        records.require(1 <= len(self.classes) <= 4, "it needs from 1 to 4 `classes`")
        records.require(
            len(set(cores)) == len(cores) <= _MOST_CORES,
            f"`classes` name a core twice, or over {_MOST_CORES} cores",
        )
        records.require(
            counts[:1] == [1] and counts == sorted(set(counts)) and counts[-1] <= len(cores),
            "`sets` must start at 1 thread, and grow to at most one for each core",
        )
        records.require(len(counts) <= 32, "it has over 32 `sets`")
        records.require(self.contention <= 1, "`contention` is a share, and cannot exceed 1")
        slowest = min(min(group.gemm, group.stream) for group in self.sets)
        records.require(slowest >= 1, "a set has a rate under 1 a second")

    @property
    def cores(self) -> list[int]:
        """The fastest first."""
        return [core for kind in self.classes for core in kind.cores]

    def class_of(self, core: int) -> CoreClass:
        return next(kind for kind in self.classes if core in kind.cores)

    def rates(self, cores: Sequence[int]) -> Rates:
        """Any set keeps the share of its cores' sum that the best set of its size does."""
        measured = [group for group in self.sets if group.threads <= len(cores)][-1]
        best = self.cores[: measured.threads]
        efficiency = measured.gemm / sum(self.class_of(core).gemm for core in best)
        kinds = [self.class_of(core) for core in cores[: self.sets[-1].threads]]

        def total(name: str) -> float:
            return efficiency * float(sum(getattr(kind, name) for kind in kinds))

        stream = measured.stream * min(1, sum(kind.stream for kind in kinds) / measured.stream)
        return Rates(
            threads=len(kinds),
            gemv=total("gemv"),
            gemm=total("gemm"),
            attention=total("attention"),
            stream=stream,
            rows=min(total("rows"), stream),
            checksum=total("checksum"),
            phase_seconds=measured.phase_seconds,
        )

    def to_json(self) -> str:
        return records.to_json(self, VERSION)

    @classmethod
    def load(cls, source: _arguments.PathLike) -> "Device":
        """From a file, or by the name of a profile that comes with the package."""
        path = _arguments.path("device", source)
        bundled = {file.stem: file for file in _BUNDLED.glob("*.json")}
        name = str(bundled.get(source, path) if isinstance(source, str) else path)
        try:
            return records.from_json(cls, read_text(name), VERSION)
        except records.RecordError as error:
            raise PlanError(
                f"{name} is not a usable device profile: {error}; "
                "save one with `powerinfer2 plan --save-device`"
            ) from None
