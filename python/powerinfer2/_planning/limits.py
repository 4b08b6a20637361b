"""What the user asks of a plan."""

from dataclasses import dataclass
from pathlib import Path

from .plan import BundleReads, GpuPlacement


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

    def for_survey(self, usable_cores: int) -> dict[str, object]:
        """The memory is reckoned for as many threads as a plan could choose."""
        allowed = len(self.cores) if isinstance(self.cores, tuple) else self.cores or usable_cores
        return {
            "memory": self.memory,
            "reserve": self.reserve,
            "context": self.context,
            "threads": self.threads or min(usable_cores, allowed, 64),
            "exact": self.mode == "exact",
            "draft": self.draft,
            "trace": self.trace,
            "gpu": self.gpu,
        }
