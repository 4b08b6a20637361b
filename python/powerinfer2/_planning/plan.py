"""A plan. The core checks its fields, and reads and writes its JSON form."""

from dataclasses import dataclass, field
from typing import Literal

from .. import _arguments, _core
from .._results import KvPrecision
from .._text_files import read_text, write_text
from ..errors import PlanError

BundleReads = Literal["whole", "two-phase", "blocking"]


@dataclass(frozen=True, slots=True)
class GpuPlacement:
    """What lives on the GPU."""

    adapter: str
    kind: Literal["discrete", "integrated", "software"]
    memory: int
    """The `gpu_memory` that it has to stay within."""
    clusters: tuple[int, ...]
    """For each layer: how many of its clusters, of which those that fire most go first."""
    attention: tuple[int, ...]
    """The layers whose attention matrices are on the GPU."""
    predictors: tuple[int, ...]
    """The layers whose predictors are on the GPU."""
    head: bool

    neuron_share: float
    """The share of the FFN's neurons that are on the GPU."""
    firing_share: float
    """The GPU's share of the expected firings. It predicts `Stats.gpu_share`."""
    expert_usage: tuple[tuple[int, ...], ...] = field(default=(), repr=False)
    """For each layer: how many of 10,000 tokens choose each expert, as learned from use. It ranks
    the clusters. Empty if the model's file ranks them."""

    def __post_init__(self) -> None:
        _core.check_placement(self)
        _freeze_lists(self, "clusters", "attention", "predictors")
        object.__setattr__(self, "expert_usage", tuple(map(tuple, self.expert_usage)))

    @property
    def is_empty(self) -> bool:
        return not (any(self.clusters) or self.attention or self.predictors or self.head)


@dataclass(frozen=True, slots=True)
class Plan:
    """How to run one model on one device. Only its `kv` and a GPU's rounding affect the answer.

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
    includes_request_room: bool = False
    """Whether `memory` covers the room for a request. In a plan of version 0.1.0 it does not."""
    kv: KvPrecision = "f16"
    """The KV cache's precision."""

    def __post_init__(self) -> None:
        _core.check_plan(self)
        _freeze_lists(self, "prefill_cores", "decode_cores")
        placement: object = self.gpu
        if isinstance(placement, dict):  # As `dataclasses.asdict` leaves it.
            object.__setattr__(self, "gpu", GpuPlacement(**placement))

    @property
    def cores(self) -> set[int]:
        """All that it uses."""
        io = () if self.io_core is None else (self.io_core,)
        return {*self.prefill_cores, *self.decode_cores, *io}

    def to_json(self) -> str:
        return _core.plan_to_json(self)

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        return _parse(_arguments.text("text", text), "the text")

    def save(self, path: _arguments.PathLike) -> None:
        write_text(_arguments.path("path", path), self.to_json())

    @classmethod
    def load(cls, path: _arguments.PathLike) -> "Plan":
        name = str(_arguments.path("path", path))
        return _parse(read_text(name), name)


def _freeze_lists(record: Plan | GpuPlacement, *names: str) -> None:
    for name in names:
        object.__setattr__(record, name, tuple(getattr(record, name)))


def _parse(text: str, label: str) -> Plan:
    try:
        return _core.plan_from_json(text)
    except PlanError as why:
        raise PlanError(
            f"{label} is not a usable plan: {why}; make one with `powerinfer2 plan --output`"
        ) from None
