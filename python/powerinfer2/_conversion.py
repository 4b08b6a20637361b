"""Runs one conversion, in this process or in a child."""

import os
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from . import _core
from ._cache_names import cached_path, likely_weights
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
    chosen_output: Path | None = None
    """`None` for the cache folder, where the name depends on what `weights="auto"` comes to."""

    @property
    def output(self) -> Path:
        return self.chosen_output or self._listed_as

    @property
    def _listed_as(self) -> Path:
        """The cached file under whose name `list` shows an unfinished download."""
        return cached_path(self.source, self.recipe.weights, self.recipe.sparsity)

    def is_done(self) -> bool:
        """Whether the output can be used. The hub is not asked whether its model has changed."""
        if isinstance(self.source, Repository):
            return os.path.lexists(self.output)
        origin = self._origin()
        return self._job(origin, reuse=True).is_done(origin)

    def run(self, *, reuse: bool) -> "Conversion":
        """Gives this conversion with the `weights` that the source came to.

        With `reuse`, an output that was made from the source as it is now is kept.
        """
        try:
            self.output.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(
                f"cannot create {self.output.parent}: {error.strerror}; choose another `output`, "
                "or set POWERINFER2_CACHE"
            ) from error
        if isinstance(self.source, Repository):
            name, library = self.source.name, "huggingface_hub"
        elif self.source.is_dir():
            return self._run_here(reuse)
        else:
            name, library = self._origin().name, "gguf"
        from . import _delegation

        work = partial(self._run_here, reuse)
        return _delegation.run_unless_imported(library, work, f"converting {name}")

    def _run_here(self, reuse: bool) -> "Conversion":
        likely = self._with_weights(likely_weights(self.source, self.recipe.weights))
        origin = likely._origin()
        settled = self._with_weights(_core.resolve_weights(origin, self.recipe.weights))
        if settled != likely:
            origin = settled._origin()
        with closing(origin):
            job = settled._job(origin, reuse=reuse)
            if not (reuse and job.is_done(origin)):
                weights = settled.recipe.weights
                label = "Importing" if weights == "auto" else f"Converting to {weights}"
                with ProgressBar(label) as progress:
                    job.run(origin, progress)
        if origin.streamed:
            remove_shard_folders(settled.output)
        return settled

    def _with_weights(self, weights: str) -> "Conversion":
        return replace(self, recipe=replace(self.recipe, weights=weights))

    def _origin(self) -> Origin:
        if isinstance(self.source, Repository):
            from ._hub.origin import Download

            # A conversion that was dropping its shards goes on doing so, even if `load` resumes it.
            drop = self.recipe.drop_shards or bool(shard_folders(self.output))
            partials = Partials(self._listed_as)
            return Download(self.source, self.output, partials, drop=drop)
        if self.source.is_dir():
            return Origin(self.source, self.output)
        return GgufFile(self.source, self.output)

    def _job(self, origin: Origin, *, reuse: bool) -> _core.ConversionJob:
        return _core.ConversionJob(
            name=origin.name,
            output=self.output,
            weights=self.recipe.weights,
            sparsity=self.recipe.sparsity,
            calibration=self.recipe.calibration,
            reuse=reuse,
            memory=self.recipe.memory,
        )
