"""Runs one conversion, in this process or in a child."""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from . import _core
from ._cache_names import cached_path, damage_mark, likely_weights
from ._hub.leftovers import Partials, remove_shard_folders, shard_folders
from ._hub.repository import Repository
from ._origins import GgufFile, Origin
from ._progress import ProgressBar
from .errors import ModelFileError, StorageError

# Is called once the source is open, and says whether an output with its fingerprint may be kept.
_Preparation = Callable[["Conversion", Origin], bool]


@dataclass(frozen=True)
class Recipe:
    weights: str
    sparsity: float | None = None
    calibration: str | None = None
    memory: int | None = None
    drop_shards: bool = False
    skip_zeros: bool = False

    @property
    def variant(self) -> str:
        """What sets the file's name apart from that of the conversion which `load` would make."""
        skipping = "-skip-zeros" if self.skip_zeros else ""
        return f"-sparsity-{self.sparsity}" if self.sparsity else skipping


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
        return cached_path(self.source, self.recipe.weights, self.recipe.variant)

    def is_done(self) -> bool:
        """Whether the output can be used. The hub is not asked whether its model has changed."""
        if isinstance(self.source, Repository):
            return os.path.lexists(self.output)
        origin = self._origin()
        return self._job(origin, reuse=True).is_done(origin)

    def run(self) -> "Conversion":
        """Converts, and gives this conversion with the `weights` that the source came to.

        A GGUF file on the hub would be downloaded again, so its output is kept if that is current.
        """
        is_hub_file = isinstance(self.source, Repository) and bool(self.source.file)
        may_keep = is_hub_file and self.recipe.calibration is None
        return self._run(Conversion._keep_if_intact if may_keep else _keep_nothing)

    def update(self) -> "Conversion":
        """As `run`, but any output that was made from the source as it is now is kept unread."""
        return self._run(_keep_unread)

    def repair(self, damaged: Path) -> "Conversion":
        """As `run`, in place of a `damaged` file in the cache folder."""
        return self._run(partial(_discard, damaged))

    def _run(self, prepare: _Preparation) -> "Conversion":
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
            return self._run_here(prepare)
        else:
            name, library = self._origin().name, "gguf"
        from . import _delegation

        work = partial(self._run_here, prepare)
        return _delegation.run_unless_imported(library, work, f"converting {name}")

    def _run_here(self, prepare: _Preparation) -> "Conversion":
        likely = self._with_weights(likely_weights(self.source, self.recipe.weights))
        origin = likely._origin()
        settled = self._with_weights(_core.resolve_weights(origin, self.recipe.weights))
        if settled != likely:
            origin = settled._origin()
        with closing(origin):
            reuse = prepare(settled, origin)
            job = settled._job(origin, reuse=reuse)
            if not (reuse and job.is_done(origin)):
                weights = settled.recipe.weights
                label = "Importing" if weights == "auto" else f"Converting to {weights}"
                with ProgressBar(label) as progress:
                    job.run(origin, progress)
        if origin.drops_shards:
            remove_shard_folders(settled.output)
        return settled

    def _keep_if_intact(self, origin: Origin) -> bool:
        """An output that is missing or outdated counts too: another process may be making it."""
        if not self.output.is_file():
            return True
        try:
            header = _core.read_header(self.output)
            if (header.name, header.weights) != (origin.name, self.recipe.weights):
                return False
            if self._job(origin, reuse=True).is_done(origin):
                with ProgressBar("Verifying") as progress:
                    _core.verify(self.output, progress)
        except ModelFileError:
            return self.chosen_output is None and _discard(self.output, self, origin)
        return True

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
            skip_zeros=self.recipe.skip_zeros,
            calibration=self.recipe.calibration,
            reuse=reuse,
            memory=self.recipe.memory,
        )


def _keep_nothing(_: Conversion, __: Origin) -> bool:
    return False


def _keep_unread(_: Conversion, __: Origin) -> bool:
    return True


def _discard(damaged: Path, _: Conversion, origin: Origin) -> bool:
    """Frees a cached file's disk space, if it can be made again. Tells whether the file is gone."""
    if origin.has_weights():
        with suppress(OSError):
            damaged.unlink(missing_ok=True)
            damage_mark(damaged).unlink(missing_ok=True)
    return not os.path.lexists(damaged)
