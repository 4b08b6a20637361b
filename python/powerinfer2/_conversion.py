"""Runs one conversion, in this process or in a child."""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import _core
from ._hub.leftovers import Partials, remove_shard_folders, shard_folders
from ._hub.repository import Repository
from ._origins import GgufFile, Origin
from ._progress import ProgressBar
from .errors import StorageError


@dataclass(frozen=True)
class Recipe:
    weights: str
    sparsity: float | None = None
    calibration: str | None = None
    memory: int | None = None
    drop_shards: bool = False


@dataclass(frozen=True)
class Conversion:
    source: Path | Repository
    recipe: Recipe
    output: Path
    listed_as: Path
    """The cached file under whose name `list` shows an unfinished download."""

    def run(self, *, reuse: bool) -> None:
        """With `reuse`, an output that was made from the source as it is now is kept."""
        try:
            self.output.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(
                f"cannot create {self.output.parent}: {error.strerror}; choose another `output`, "
                "or set POWERINFER2_CACHE"
            ) from error
        if isinstance(self.source, Path):
            origin = self._origin()
            if reuse and self._job(origin, reuse).is_done(origin):
                return
            name, library = origin.name, None if self.source.is_dir() else "gguf"
        else:
            name, library = self.source.name, "huggingface_hub"
        # A library's tens of megabytes would stay in this process, and be lacking to the model.
        # One that is here already costs nothing more, and the caller may have configured it.
        if library is None or library in sys.modules:
            self._run_here(reuse)
        else:
            from . import _delegation

            _delegation.run(partial(self._run_here, reuse), f"converting {name}")

    def _run_here(self, reuse: bool) -> None:
        origin = self._origin()
        job = self._job(origin, reuse)
        if not (reuse and job.is_done(origin)):
            with ProgressBar(f"Converting to {self.recipe.weights}") as progress:
                job.run(origin, progress)
        if origin.streamed:
            remove_shard_folders(self.output)

    def _origin(self) -> Origin:
        if isinstance(self.source, Repository):
            from ._hub.origin import Download

            # A conversion that was dropping its shards goes on doing so, even if `load` resumes it.
            drop = self.recipe.drop_shards or bool(shard_folders(self.output))
            partials = Partials(self.listed_as)
            return Download(self.source, self.output, partials, drop=drop)
        if self.source.is_dir():
            return Origin(self.source, self.output)
        return GgufFile(self.source, self.output)

    def _job(self, origin: Origin, reuse: bool) -> _core.ConversionJob:
        return _core.ConversionJob(
            name=origin.name,
            output=self.output,
            weights=self.recipe.weights,
            sparsity=self.recipe.sparsity,
            calibration=self.recipe.calibration,
            reuse=reuse,
            memory=self.recipe.memory,
        )
