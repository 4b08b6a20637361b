"""Device profiles: this device's, which is measured once for each disk, and saved ones."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from .. import _arguments, _cache, _core
from .._core import Device, Gpu
from .._text_files import read_text
from ..errors import PlanError, StorageError
from . import child
from .limits import Limits

_BUNDLED = Path(__file__).parent / "devices"
# Reads from a smaller file would all come from the disk's own cache.
_LEAST_FILE_BYTES = 32 << 20
_MEASURE = """
from powerinfer2 import _core
measured = _core.measure_device(*sys.argv[1:5], *map(int, sys.argv[5:]))
print(measured.was_busy, measured.device.to_json())
"""
_MEASURE_GPU = """
from powerinfer2 import _core
print(_core.measure_gpu(int(sys.argv[1])).to_json())
"""
# Memory is swept well beyond the last-level cache of a phone or a laptop, if there is room.
_SWEEP_BYTES = 160 << 20
# A GPU's caches are larger. If it has less than this free, less is swept.
_GPU_SWEEP_BYTES = (256 << 20, 16 << 20)

# What this process has settled on, also if that could not be kept in the cache folder.
_measured: dict[Path, Device] = {}
_measured_gpus: dict[Path, Gpu] = {}


def name() -> str:
    """The processor. x86 spells out its model, and Arm gives the part number of each core."""
    try:
        info = Path("/proc/cpuinfo").read_text(errors="replace")
    except OSError:
        info = ""
    models = re.findall(r"^model name\s*: (.+)", info, re.MULTILINE)
    parts = re.findall(r"^CPU part\s*: (.+)", info, re.MULTILINE)
    kinds = " ".join(" ".join(sorted(set(parts or models))).split())
    processor = f"{'Arm parts ' if parts else ''}{kinds}" or os.uname().sysname
    return f"{processor} ({os.uname().machine}, {os.sysconf('SC_NPROCESSORS_CONF')} CPUs)"


def load_device(source: _arguments.PathLike) -> Device:
    """From a file, or by the name of a profile that comes with the package."""
    path = _arguments.path("device", source)
    bundled = {file.stem: file for file in _BUNDLED.glob("*.json")}
    file = str(bundled.get(source, path) if isinstance(source, str) else path)
    try:
        return Device.from_json(read_text(file))
    except PlanError as why:
        raise PlanError(
            f"{file} is not a usable device profile: {why}; "
            "save one with `powerinfer2 plan --save-device`"
        ) from None


class Host:
    """The allowed cores, with one choice of kernels and reader, and the disk that `model` is on."""

    def __init__(self, model: Path | None, limits: Limits) -> None:
        topology = _core.topology(limits.kernels)
        classes, self._kernels = topology.classes, topology.kernels
        self.usable_cores = topology.usable_cores
        self.cores = [core for _, cores in classes for core in cores]
        self._reader, spare = limits.reader, _core.automatic_ceiling()
        self._wants_gpu = bool(limits.gpu_memory)
        self._room = min(spare, limits.memory or spare)
        self._file = model if model and _size(model) >= _LEAST_FILE_BYTES else None
        identity = [name(), classes, self.usable_cores, self._kernels, self._reader]
        key = [*identity, _disk(self._file or _cache.folder())]
        self._saved = _cache.entry("devices", key)
        # A profile from while other programs were busy serves only for as long as they still are.
        self._stopgap = _cache.entry("busy", key)

    def profile(self, *, afresh: bool = False) -> Device:
        gpu = _gpu(_core.find_gpu(), afresh) if self._wants_gpu else None
        device = self._without_gpu(afresh)
        return device.with_gpu(gpu) if gpu else device

    def _without_gpu(self, afresh: bool) -> Device:
        if not afresh and (device := self._recall(self._saved)):
            return device
        # Two processes that measured at once would each find half of the device.
        with _cache.turn("devices"):
            if not afresh and (device := self._recall(self._saved) or self._recall_stopgap()):
                _measured[self._saved] = device
                return device
            device, was_busy = self._measure()
            if was_busy:
                _say("The device is busy, so it will be measured again when it is not")
                with contextlib.suppress(OSError):
                    self._saved.unlink()
            _measured[self._saved] = device
            _cache.store(self._stopgap if was_busy else self._saved, device.to_json())
        return device

    def _recall_stopgap(self) -> Device | None:
        device = self._recall(self._stopgap)
        return device if device and _core.is_busy() else None

    def _recall(self, path: Path) -> Device | None:
        try:
            device = Device.from_json(_cache.recall(path))
        except PlanError:
            return _measured.get(path)
        # A short sweep may have measured the cache. It is redone once there is room for a longer.
        cramped = 2 * _sweep_bytes(device.memory) < _sweep_bytes(self._room)
        return device if device.cores == self.cores and not cramped else None

    def _measure(self) -> tuple[Device, bool]:
        """The profile, and whether other programs were busy meanwhile."""
        _say("Measuring this device, once")
        memory = _core.automatic_ceiling()
        with contextlib.nullcontext(self._file) if self._file else _scratch_file() as file:
            names, sizes = (self._kernels, self._reader), (memory, _sweep_bytes(memory))
            if text := child.run(
                _MEASURE, name(), str(file), *names, *map(str, sizes), seconds=120
            ):
                was_busy, profile = text.split(maxsplit=1)
                return Device.from_json(profile), was_busy == "True"
            # What failed in the child process raises its own error here.
            sizes = (self._room, _sweep_bytes(self._room))
            measured = _core.measure_device(name(), file, *names, *sizes)
        return measured.device, measured.was_busy


def _gpu(adapter: str, afresh: bool) -> Gpu:
    saved = _cache.entry("devices", [name(), adapter])
    with _cache.turn("devices"):
        try:
            gpu: Gpu | None = Gpu.from_json(_cache.recall(saved))
        except PlanError:
            gpu = _measured_gpus.get(saved)
        if afresh or gpu is None:
            _say("Measuring the GPU, once")
            long, short = _GPU_SWEEP_BYTES
            text = child.run(_MEASURE_GPU, str(long), seconds=120)
            gpu = _measured_gpus[saved] = Gpu.from_json(text) if text else _core.measure_gpu(short)
            _cache.store(saved, gpu.to_json())
    return gpu


def _say(news: str) -> None:
    if sys.stderr is not None:
        print(news, file=sys.stderr, flush=True)


def _sweep_bytes(memory: int) -> int:
    return min(memory // 2, _SWEEP_BYTES)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _disk(path: Path) -> int:
    """The device number of `path`, or of the nearest folder above it that exists."""
    for place in (path.absolute(), *path.absolute().parents):
        with contextlib.suppress(OSError):
            return place.stat().st_dev
    return 0


@contextlib.contextmanager
def _scratch_file() -> Iterator[Path]:
    import tempfile

    folder = _cache.folder() if os.access(_cache.folder(), os.W_OK) else None
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, suffix=".probe"))
            for _ in range(_LEAST_FILE_BYTES >> 18):
                file.write(os.urandom(1 << 18))  # A disk may compress, or skip zeros.
            file.flush()
            os.fsync(file.fileno())
        except OSError as error:
            raise StorageError(
                f"cannot write a file of {_LEAST_FILE_BYTES >> 20} MiB to measure the disk with: "
                f"{error.strerror}; free some space, or set POWERINFER2_CACHE"
            ) from error
        yield Path(file.name)
