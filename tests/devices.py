"""Made-up devices and models, for testing the planner without measuring anything."""

import dataclasses
import json
from dataclasses import dataclass

SIZES = (4 << 10, 64 << 10, 512 << 10)


@dataclass(frozen=True)
class Reads:
    bytes: int
    bandwidth: float
    cpu_seconds: float
    latency_seconds: float


@dataclass(frozen=True)
class CoreClass:
    name: str
    cores: tuple[int, ...]
    gemv: float
    gemm: float
    attention: float
    stream: float
    rows: float
    checksum: float
    reads: tuple[Reads, ...]


@dataclass(frozen=True)
class CoreSet:
    threads: int
    gemm: float
    stream: float
    phase_seconds: float


@dataclass(frozen=True)
class Gpu:
    name: str = "made up"
    kind: str = "discrete"
    stream: float = 4e11
    rows: float = 2e11
    gemm: float = 5e12
    sync_seconds: float = 60e-6


@dataclass(frozen=True)
class Device:
    """Version 1 of a device profile."""

    name: str
    origin: str
    memory: int
    kernels: str
    reader: str
    classes: tuple[CoreClass, ...]
    sets: tuple[CoreSet, ...]
    contention: float
    gpu: Gpu | None = None

    def to_json(self):
        return json.dumps({"version": 1} | dataclasses.asdict(self))


def random_device(draw, counts=None):
    """`counts` gives the number of big, middle and little cores."""
    counts = counts or (draw.randint(1, 2), draw.randint(0, 3), draw.randint(0, 3))
    bandwidth, per_read = draw.uniform(0.3e9, 4e9), draw.uniform(3e-6, 80e-6)
    classes, speed, first = [], draw.uniform(0.5, 2), 0
    for name, count in zip(("big", "middle", "little"), counts, strict=True):
        reads = tuple(
            Reads(
                bytes=size,
                bandwidth=size / (per_read / min(speed, 1) + size / bandwidth),
                cpu_seconds=draw.uniform(3e-6, 30e-6) / speed,
                latency_seconds=draw.uniform(50e-6, 300e-6) + size / bandwidth,
            )
            for size in SIZES
        )
        rates = [
            speed * rate * draw.uniform(0.7, 1.3) for rate in (3e10, 6e10, 2e10, 12e9, 6e9, 1e10)
        ]
        if count:
            classes.append(CoreClass(name, tuple(range(first, first + count)), *rates, reads))
        speed, first = speed * draw.uniform(0.2, 0.8), first + count
    cores = [kind for kind in classes for _ in kind.cores]
    bus = draw.uniform(15e9, 50e9)
    sets = tuple(
        CoreSet(
            threads=n,
            gemm=sum(core.gemm for core in cores[:n]) * draw.uniform(0.6, 1),
            stream=min(bus, sum(core.stream for core in cores[:n])) * draw.uniform(0.7, 1),
            phase_seconds=n * draw.uniform(0, 2e-6),
        )
        for n in range(1, len(cores) + 1)
    )
    contention = draw.choice([0, draw.uniform(0, 0.5)])
    return Device(
        "made up", "made up", 8 << 30, "scalar", "pread", tuple(classes), sets, contention
    )


def with_disk(device, factor):
    """A copy of the device with a disk that is `factor` times as fast."""

    def scaled(kind):
        reads = [dataclasses.replace(r, bandwidth=factor * r.bandwidth) for r in kind.reads]
        return dataclasses.replace(kind, reads=tuple(reads))

    return dataclasses.replace(device, classes=tuple(map(scaled, device.classes)))


_SHAPE = {
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "max_position_embeddings": 1024,
    "intermediate_size": 7168,
}
CONFIGS = {
    "dense": _SHAPE | {"model_type": "llama"},
    "moe": _SHAPE | {"model_type": "granitemoe", "intermediate_size": 768, "num_local_experts": 16},
    "sparse": _SHAPE | {"model_type": "bamboo"},
    "sparse-moe": _SHAPE | {"model_type": "turbosparsemixtral", "num_local_experts": 4},
}


def write_configs(parent):
    """For each of `CONFIGS`, a folder with no weights, which `make_plan` estimates."""
    for name, config in CONFIGS.items():
        (parent / name).mkdir()
        (parent / name / "config.json").write_text(json.dumps(config))
    return {name: parent / name for name in CONFIGS}


def saved(device, folder):
    """The path of a profile of `device`, beside a model's `folder`."""
    path = folder.parent / "device.json"
    path.write_text(device.to_json())
    return path
