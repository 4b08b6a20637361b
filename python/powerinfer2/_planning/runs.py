"""The files in the cache folder that remember how fast a model's last runs were.

There is one for each model, draft and device profile, so measuring the device again starts afresh.
"""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from .. import _cache, _core
from .plan import Plan


@dataclass(frozen=True)
class RunFile:
    path: Path
    process: int
    """The process that may add to it. A forked child has a copy of its parent's timings."""

    def recall(self) -> _core.RunHistory:
        return _core.RunHistory(_cache.recall(self.path))

    def add(self, plan: Plan, meter: _core.PaceMeter) -> None:
        if os.getpid() == self.process and (text := self.recall().with_run(plan, meter)):
            _cache.store(self.path, text)


@dataclass(frozen=True)
class Corrected:
    """A device's profile, as a model's runs have corrected it."""

    device: _core.Device
    run_count: int = 0
    file: RunFile | None = None
    """`None` if nothing is learned from runs."""


def corrected(facts: _core.ModelFacts, device: _core.Device, *, uses_gpu: bool) -> Corrected:
    """A run with a GPU is left out, because its timings do not tell the GPU from the cores."""
    if facts.checksum is None or uses_gpu or os.environ.get("POWERINFER2_LEARN_SPEED") == "0":
        return Corrected(device)
    name = _cache.entry("runs", [facts.draft, device.to_json()]).name
    # The file is written later, when the working folder may be another.
    file = RunFile(_folder(facts).absolute() / name, os.getpid())
    history = file.recall()
    return Corrected(
        history.correct(facts, device) if history.count else device, history.count, file
    )


def forget(facts: _core.ModelFacts) -> None:
    with contextlib.suppress(OSError):
        for file in _folder(facts).iterdir():
            file.unlink()
        _folder(facts).rmdir()


def _folder(facts: _core.ModelFacts) -> Path:
    return _cache.folder() / "runs" / f"{facts.checksum:08x}"
