from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Final, Literal, Self, final

from ._origins import Origin
from ._planning.limits import Limits
from ._planning.plan import GpuPlacement, Plan
from ._planning.smt import Z3

__all__ = [
    "AddedToken",
    "Answers",
    "Automatic",
    "Budget",
    "Cancellation",
    "ConversionJob",
    "Device",
    "Engine",
    "Floor",
    "Gpu",
    "Guide",
    "Header",
    "Ladder",
    "LayerSparsity",
    "LinearExpression",
    "LoadOptions",
    "Logprob",
    "Measurement",
    "MemoryLayout",
    "MemoryLimit",
    "ModelCosts",
    "ModelFacts",
    "ModelInfo",
    "PaceMeter",
    "Planner",
    "Program",
    "Recall",
    "Request",
    "RunHistory",
    "Sha256",
    "Speeds",
    "Stats",
    "Step",
    "Tokenizer",
    "Topology",
    "__version__",
    "automatic_ceiling",
    "available_memory",
    "check_placement",
    "check_plan",
    "decode_text",
    "dequantize",
    "find_gpu",
    "is_busy",
    "measure_device",
    "measure_gpu",
    "memory_limit",
    "placement_from_json",
    "placement_to_json",
    "plan_from_json",
    "plan_to_json",
    "read_header",
    "read_header_json",
    "resolve_weights",
    "text_files",
    "topology",
    "verify",
    "weight_files",
]

__version__: str

@final
class AddedToken:
    id: Final[int]
    text: Final[str]
    is_control: Final[bool]

@final
class Tokenizer:
    def encode(
        self, text: str, stand_ins: Sequence[tuple[str, str]] | None, context: int | None
    ) -> list[int]: ...
    def decode(self, ids: Sequence[int]) -> str: ...
    def token_bytes(self, id: int) -> bytes: ...
    def added_tokens(self) -> list[AddedToken]: ...

@final
class Cancellation:
    def __new__(cls) -> Self: ...
    def cancel(self) -> None: ...
    @property
    def is_cancelled(self) -> bool: ...

@final
class Request:
    def __new__(
        cls,
        *,
        prompt: Sequence[int],
        starts_text: bool,
        stop_tokens: Sequence[int],
        n: int,
        seed: int,
        stop: Sequence[str],
        max_tokens: int | None,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        min_p: float | None,
        repetition_penalty: float | None,
        presence_penalty: float,
        frequency_penalty: float,
        logit_bias: dict[int, float],
        json_schema: str | None,
        regex: str | None,
        guide: Guide | None,
        dividers: Sequence[int],
        logprobs: int | None,
    ) -> Self: ...

@final
class Guide:
    def __new__(cls, *, lark: str, schemas: list[str], control_tokens: list[int]) -> Self: ...

@final
class Logprob:
    logprob: Final[float]
    top: Final[list[tuple[int, float]]]

@final
class Stats:
    prompt_tokens: Final[int]
    reused_tokens: Final[int]
    generated_tokens: Final[int]
    prefill_tokens_per_second: Final[float]
    decode_tokens_per_second: Final[float]
    flash_bytes: Final[int]
    cache_hit_rate: Final[float]
    io_wait_seconds: Final[float]
    guessed_tokens: Final[int]
    accepted_tokens: Final[int]
    gpu_share: Final[float]

@final
class Step:
    index: Final[int]
    text: Final[str]
    token: Final[int | None]
    likelihood: Final[Logprob | None]
    stop_string: Final[int | None]
    finish_reason: Final[Literal["stop", "length"] | None]
    stats: Final[Stats]

@final
class Answers:
    def next(self) -> Step | None: ...
    def close(self) -> None: ...

@final
class ModelInfo:
    vocabulary: Final[int]
    chat_template: Final[str | None]
    named_tokens: Final[dict[str, str]]
    kernels: Final[str]
    reader: Final[str]
    direct_io: Final[bool]
    claimed_bytes: Final[int]

@final
class Recall:
    recall: Final[float]
    density: Final[float]

@final
class Automatic:
    def __new__(cls, *, reserved: int, most: int | None) -> Self: ...

@final
class Budget:
    ceiling: Final[int]
    claimed_bytes: Final[int]

@final
class LoadOptions:
    def __new__(
        cls,
        *,
        plan: Plan,
        lacks_request_room: bool,
        headroom: int,
        automatic: Automatic | None,
        mode: str,
        speculate: bool,
        draft: Path | None,
        prompt_cache: Path | None,
        prompt_cache_bytes: int,
        usage_file: Path | None,
        reader: str,
        kernels: str,
        trace: bool,
    ) -> Self: ...

@final
class Engine:
    def __new__(cls, path: Path, options: LoadOptions) -> Self: ...
    info: Final[ModelInfo]
    def pace_meter(self) -> PaceMeter: ...
    def tokenizer(self) -> Tokenizer: ...
    def start(self, requests: Sequence[Request], cancellation: Cancellation | None) -> Answers: ...
    def score(
        self,
        prompt: Sequence[int],
        continuations: Sequence[Sequence[int]],
        cancellation: Cancellation | None,
    ) -> list[float] | None: ...
    def logits(self, ids: Sequence[int], stepwise: bool) -> bytearray: ...
    def likelihoods(
        self, ids: Sequence[int], top: int, cancellation: Cancellation
    ) -> list[Logprob] | None: ...
    def surprisal(self, ids: Sequence[int], stepwise: bool) -> float: ...
    def audit(self, ids: Sequence[int]) -> Recall: ...
    def take_trace(self) -> str | None: ...
    def reset(self) -> None: ...
    def resident_bytes(self) -> int | None: ...
    def budget(self) -> Budget | None: ...
    def resize(self, memory: int | None, reserved: int) -> None: ...
    def resize_automatically(self, automatic: Automatic) -> None: ...
    def panic_in_a_pass(self) -> None: ...
    def wait_for_pass(self) -> None: ...
    def close(self) -> None: ...

@final
class ConversionJob:
    def __new__(
        cls,
        *,
        name: str,
        output: Path,
        weights: str,
        sparsity: float | None = None,
        skip_zeros: bool = False,
        calibration: str | None = None,
        reuse: bool = False,
        memory: int | None = None,
    ) -> Self: ...
    def is_done(self, origin: Origin) -> bool: ...
    def run(self, origin: Origin, progress: Callable[[int, int], object]) -> None: ...

@final
class Sha256:
    def __new__(cls, state: bytes | None = None) -> Self: ...
    def update(self, data: bytes) -> None: ...
    def state(self) -> bytes: ...
    def digest(self) -> bytes: ...

@final
class MemoryLimit:
    total: Final[int]
    left: Final[int]
    is_cgroup: Final[bool]

@final
class Header:
    name: Final[str]
    family: Final[str]
    weights: Final[str]
    source_types: Final[dict[str, int]]
    layout_bytes: Final[dict[str, int]]
    parameters: Final[int]
    layers: Final[int]
    hidden: Final[int]
    heads: Final[int]
    kv_heads: Final[int]
    head_dim: Final[int]
    vocabulary: Final[int]
    context_limit: Final[int]
    has_chat_template: Final[bool]
    activation: Final[str]
    experts: Final[int]
    active_experts: Final[int]
    expert_neurons: Final[int]
    shared_neurons: Final[int]
    mixers: Final[dict[str, int]]
    state_bytes: Final[int]
    kv_bytes: Final[int]
    fixed_bytes: Final[int]
    trunk_bytes: Final[int]
    clusters: Final[int]
    cluster_bytes: Final[int]
    largest_cluster_neurons: Final[int]
    largest_cluster_bytes: Final[int]
    embedding_bytes: Final[int | None]
    miss_rates: Final[list[float]]
    sparsity: Final[list[LayerSparsity]]

@final
class LayerSparsity:
    layer: Final[int]
    firing_rate: Final[float]
    skew: Final[float]
    recall: Final[float]
    density: Final[float]
    hot_share: Final[float]
    predictor_bytes: Final[int]

@final
class Topology:
    classes: Final[list[tuple[str, list[int]]]]
    usable_cores: Final[int]
    kernels: Final[str]

@final
class Gpu:
    @staticmethod
    def from_json(text: str) -> Gpu: ...
    def to_json(self) -> str: ...

@final
class Device:
    @staticmethod
    def from_json(text: str) -> Device: ...
    def to_json(self) -> str: ...
    def with_gpu(self, gpu: Gpu) -> Device: ...
    def class_of(self, core: int) -> str: ...
    name: Final[str]
    origin: Final[str]
    memory: Final[int]
    cores: Final[list[int]]
    most_threads: Final[int]

@final
class Measurement:
    device: Final[Device]
    was_busy: Final[bool]

@final
class ModelFacts:
    @staticmethod
    def read(path: Path, draft: Path | None) -> ModelFacts: ...
    @staticmethod
    def project(origin: Origin, name: str, weights: str, draft: Path | None) -> ModelFacts: ...
    def place(self, device: Device, memory: int, exact: bool, z3: Z3 | None) -> GpuPlacement: ...
    def has_outgrown(self, placement: GpuPlacement) -> bool: ...
    def with_learned_usage(self, path: Path) -> ModelFacts: ...
    is_mixture: Final[bool]
    is_calibrated: Final[bool]
    learned_tokens: Final[int]
    name: Final[str]
    weights: Final[str]
    checksum: Final[int | None]
    draft: Final[str | None]
    file_bytes: Final[int]
    download_bytes: Final[int | None]

@final
class ModelCosts:
    def __new__(cls, facts: ModelFacts, limits: Limits, usable_cores: int) -> Self: ...
    def layout(self, plan: Plan) -> MemoryLayout: ...
    def step_bytes(self, position: int) -> float: ...
    prefill_products: Final[float]
    def whole(self, chunk: int) -> int: ...
    ceiling: Final[int]
    reserved: Final[int]
    context: Final[int]
    wanted_context: Final[int]
    minimum: Final[int]
    ample: Final[int]
    gpu_bytes: Final[int]
    predicts: Final[bool]

@final
class MemoryLayout:
    positions: Final[int]
    fixed_weights: Final[int]
    trunk: Final[int]
    runtime: Final[int]
    draft: Final[int]
    scratch: Final[int]
    kv_cache: Final[int]
    kv_room: Final[int]
    staging: Final[int]
    cold_segment: Final[int]
    embeddings: Final[int]
    hot_segment: Final[int]
    unused: Final[int]
    full_trunk: Final[int]
    full_kv_cache: Final[int]
    full_hot_segment: Final[int]

@final
class Planner:
    def __new__(cls, costs: ModelCosts, device: Device, limits: Limits) -> Self: ...
    def plan(self, z3: Z3 | None) -> Plan | None: ...
    def least_memory(self, speed: float, z3: Z3 | None) -> int | None: ...
    def speed_at(self, memory: int) -> float: ...
    def top_speed(self, memory: int) -> float: ...
    def has_outgrown(self, plan: Plan) -> bool: ...
    def predict(self, plan: Plan, prompt: int, position: int) -> Speeds: ...

@final
class PaceMeter: ...

@final
class RunHistory:
    def __new__(cls, text: str) -> Self: ...
    def with_run(self, plan: Plan, meter: PaceMeter) -> str | None: ...
    def correct(self, model: ModelFacts, device: Device) -> Device: ...
    count: Final[int]

@final
class Speeds:
    prefill: Final[float]
    decode: Final[float]

@final
class Program:
    option_counts: Final[list[int]]
    floors: Final[list[list[Floor]]]
    excesses: Final[list[LinearExpression]]
    goal: Final[LinearExpression]

@final
class Floor:
    value: Final[LinearExpression]
    condition: Final[tuple[int, int] | None]

@final
class LinearExpression:
    constant: Final[float]
    factors: Final[dict[int, float]]

@final
class Ladder:
    size: Final[int]
    gains: Final[list[int]]
    least: Final[int]

def memory_limit() -> MemoryLimit | None: ...
def decode_text(data: bytes) -> str | None: ...
def text_files() -> list[str]: ...
def available_memory() -> int | None: ...
def weight_files(folder: Path) -> list[str]: ...
def resolve_weights(origin: Origin, weights: str) -> str: ...
def dequantize(
    gguf_type: int, blocks: bytes, codebook: list[int] | None = None
) -> bytes | None: ...
def verify(path: Path, progress: Callable[[int, int], object]) -> None: ...
def read_header(path: Path) -> Header: ...
def read_header_json(path: Path) -> str: ...
def automatic_ceiling() -> int: ...
def topology(kernels: str) -> Topology: ...
def measure_device(
    name: str, file: Path, kernels: str, reader: str, memory: int, sweep_bytes: int
) -> Measurement: ...
def is_busy() -> bool: ...
def find_gpu() -> str: ...
def measure_gpu(sweep_bytes: int) -> Gpu: ...
def check_plan(plan: Plan) -> None: ...
def plan_to_json(plan: Plan) -> str: ...
def plan_from_json(text: str) -> Plan: ...
def check_placement(placement: GpuPlacement) -> None: ...
def placement_to_json(placement: GpuPlacement) -> str: ...
def placement_from_json(text: str) -> GpuPlacement: ...
