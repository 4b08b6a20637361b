"""A plan, and its JSON form."""

from dataclasses import dataclass
from typing import Literal

from .. import _arguments
from .._text_files import read_text, write_text
from ..errors import PlanError
from . import records
from .device import GpuKind

VERSION = 1
MAX_THREADS = 256

BundleReads = Literal["whole", "two-phase", "blocking"]


@dataclass(frozen=True, slots=True)
class GpuPlacement:
    """What lives on the GPU."""

    adapter: str
    kind: GpuKind
    memory: int
    """The `gpu_memory` that it has to stay within."""
    clusters: tuple[int, ...]
    """For each layer: how many of its clusters, of which those that fire most go first."""
    attention: tuple[int, ...]
    """The layers whose attention matrices are there."""
    predictors: tuple[int, ...]
    """The layers whose predictors are."""
    head: bool

    neuron_share: float
    """The share of the FFN's neurons that those clusters have."""
    firing_share: float
    """Their share of the firings on the calibration text. It predicts `Stats.gpu_share`."""

    def __post_init__(self) -> None:
        try:
            records.check_fields(self, "gpu.")
        except records.RecordError as error:
            raise PlanError(f"in the plan, {error}") from None

    @property
    def is_empty(self) -> bool:
        return not (any(self.clusters) or self.attention or self.predictors or self.head)


@dataclass(frozen=True, slots=True)
class Plan:
    """How to run one model on one device. But for a GPU's rounding, it never changes the answer.

    Get one from `make_plan` or `Model.plan`, and pass it to `load`. `dataclasses.replace` makes
    a variant; its predictions are then the original's.
    """

    model: str
    weights: str
    model_checksum: int | None
    """`None` if the plan is an estimate, made from the model's config alone."""
    predictors: bool
    """Whether decoding uses predictors."""
    draft: str | None
    """The draft that it leaves room for."""
    device: str

    memory: int
    context: int
    prefill_threads: int
    prefill_cores: tuple[int, ...]
    """The cores that those threads may use."""
    decode_threads: int
    decode_cores: tuple[int, ...]
    io_core: int | None
    """The core that issues reads, or `None` if the compute threads do."""
    prefill_chunk: int
    staging_bytes: int
    """The pages that reads pass through. A model that is held whole has none."""
    cold_bytes: int
    """The cache of single neurons. The hot segment has the memory that is left."""
    cluster_request_bytes: int | None
    """The largest request when reading clusters, or `None` for one request each."""
    bundle_request_bytes: int | None
    """The largest merged read of predicted neurons, or `None` if there are no such reads."""
    bundle_reads: BundleReads

    tokens_per_second: float
    """The predicted decode speed."""
    prefill_tokens_per_second: float
    bottleneck: Literal["compute", "memory", "flash", "gpu"]

    gpu: GpuPlacement | None = None
    """`None` unless `gpu_memory` was given."""

    def __post_init__(self) -> None:
        limits = {
            "context": (1, 1 << 24),
            "prefill_threads": (1, MAX_THREADS),
            "decode_threads": (1, MAX_THREADS),
            "prefill_chunk": (1, 4096),
            "cluster_request_bytes": (4096, 1 << 30),
            "bundle_request_bytes": (4096, 1 << 20),
        }
        try:
            records.check_fields(self)
            for name, (least, most) in limits.items():
                if (value := getattr(self, name)) is not None:
                    complaint = f"`{name}` is {value}, but must be from {least} to {most}"
                    records.require(least <= value <= most, complaint)
            for name in ("prefill_cores", "decode_cores"):
                records.require(bool(getattr(self, name)), f"`{name}` names no core")
        except records.RecordError as error:
            raise PlanError(f"in the plan, {error}") from None

    @property
    def cores(self) -> set[int]:
        """All that it uses."""
        io = () if self.io_core is None else (self.io_core,)
        return {*self.prefill_cores, *self.decode_cores, *io}

    def to_json(self) -> str:
        return records.to_json(self, VERSION)

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        return _parse(_arguments.text("text", text), "the text")

    def save(self, path: _arguments.PathLike) -> None:
        write_text(_arguments.path("path", path), self.to_json())

    @classmethod
    def load(cls, path: _arguments.PathLike) -> "Plan":
        name = str(_arguments.path("path", path))
        return _parse(read_text(name), name)


def _parse(text: str, label: str) -> Plan:
    try:
        return records.from_json(Plan, text, VERSION)
    except (records.RecordError, PlanError) as error:
        why = str(error).removeprefix("in the plan, ")
        raise PlanError(
            f"{label} is not a usable plan: {why}; make one with `powerinfer2 plan --output`"
        ) from None
