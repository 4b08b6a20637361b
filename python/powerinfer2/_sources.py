"""From what the user names to a `.pi2` file, converting it once if need be."""

import contextlib
import os
import warnings
from dataclasses import replace
from pathlib import Path

from . import _arguments, _core, _library
from ._cache_names import (
    WEIGHTS,
    Weights,
    begun_weights,
    cached_path,
    cached_paths,
    cached_weights,
    existing_weights,
)
from ._conversion import Conversion, Recipe
from ._hub.repository import Repository, folder_name
from ._model_file import ModelFile, open_repairing
from ._origins import Origin, open_file
from ._progress import announce
from ._tag_lookup import AskHub, with_file
from ._text_files import read_text
from .errors import (
    ArgumentError,
    CheckpointError,
    DownloadError,
    PowerInferError,
    PowerInferWarning,
    StorageError,
)

Source = _arguments.PathLike


def convert(
    source: Source,
    output: Source | None = None,
    *,
    weights: Weights = "auto",
    sparsity: float | None = None,
    calibration: Source | None = None,
    revision: str | None = None,
    drop_shards: bool = False,
    skip_zeros: bool = False,
) -> Path:
    """Converts a hub id, a checkpoint folder or a GGUF file to one self-contained `.pi2` file.

    A conversion that was stopped goes on from where it was. A GGUF file on the hub is not
    downloaded again if its conversion is current and intact, and no `calibration` is given.

    Args:
        output: By default the cache folder, where `load` will find it unless it is lossy.
        weights: `"auto"` keeps the values of a source that is already quantized, and gives any
            other `"q4"`.
        sparsity: For a SwiGLU model, the share of gates to treat as closed. This is lossy.
        calibration: A text file, or the text itself, to profile the model with.
        drop_shards: Download each shard only when it is needed, and delete it once it is converted.
            A GGUF file is converted as it downloads, and so needs none of this.
        skip_zeros: For a model with a squared ReLU, whether every expert skips the down columns of
            its silent neurons. The skipping changes no result, but such experts cannot keep a GGUF
            file's blocks, and are rounded again. `load` takes a file that was made with this by
            its path.
    """
    recipe = Recipe(
        weights=_arguments.choice("weights", weights, WEIGHTS),
        sparsity=None if sparsity is None else _arguments.real("sparsity", sparsity) or None,
        calibration=None if calibration is None else _calibration(calibration),
        drop_shards=bool(drop_shards),
        skip_zeros=bool(skip_zeros),
    )
    origin = _locate(source, revision, AskHub.ALWAYS)
    if _is_converted(origin):
        raise ArgumentError(
            f"{origin} is a file; `convert` takes a folder, a GGUF file or a hub id"
        )
    chosen = None if output is None else _arguments.path("output", output)
    if chosen and chosen.suffix.lower() != ".pi2":
        raise ArgumentError(f"`output` is {output}, but must name a file that ends in .pi2")
    target = Conversion(origin, recipe, chosen).run().output
    ModelFile(target, is_cached=output is None).unmark()
    return target


def pull(
    source: Source, weights: str | None, revision: str | None, *, drop_shards: bool
) -> ModelFile:
    """Converts `source` into the cache folder, unless that has an intact, current conversion."""
    file = find(source, weights, revision, ask=AskHub.ALWAYS)
    if file.conversion is None:
        raise ArgumentError(
            f"{source} is already converted; to update it, name the hub id, folder or GGUF file "
            "that it comes from"
        )
    if isinstance(file.conversion.source, Repository):
        recipe = replace(file.conversion.recipe, drop_shards=drop_shards)
        file = _updated(file, replace(file.conversion, recipe=recipe))
    else:
        file = converted(source, weights, revision, None)
    open_repairing([file], file.verify)
    return file


def name_of(source: str) -> str:
    """What to call the model that the user names as `source`. A path gives only its last part."""
    path = _arguments.path("model", source)
    if os.path.isdir(path):  # noqa: PTH112 - `Path`'s raises on a name that is too long.
        return folder_name(path)
    # A link is not followed: in the hub's cache, it leads to a file that is named by its hash.
    return path.name if os.path.lexists(path) else source


def find(
    source: Source,
    weights: str | None,
    revision: str | None,
    memory: int | None = None,
    ask: AskHub = AskHub.NEVER,
) -> ModelFile:
    """The file that `load` would use for `source`. Nothing is converted, so it may not exist."""
    if weights is not None:
        _arguments.choice("weights", weights, WEIGHTS)
    origin = _locate(source, revision, ask)
    if isinstance(origin, Path) and _is_converted(origin):
        if origin == _arguments.path("source", source):
            return ModelFile(origin)
        return ModelFile(origin, True, _conversion_of_listed(origin, memory))
    weights = weights or existing_weights(origin)
    path = cached_path(origin, cached_weights(origin, weights))
    return ModelFile(path, True, Conversion(origin, Recipe(weights, memory=memory)))


def find_begun(source: Source, weights: str | None, revision: str | None) -> list[Path]:
    """The files that `source` has or is getting, for `weights` or else for all its values."""
    origin = _locate(source, revision, AskHub.NEVER)
    if isinstance(origin, Path) and _is_converted(origin):
        return [origin]
    if weights is None:
        return cached_paths(origin)
    return [cached_path(origin, begun_weights(origin, weights))]


def converted(
    source: Source, weights: str | None, revision: str | None, memory: int | None
) -> ModelFile:
    """A source's `.pi2` file, converted if need be. A converted hub model needs no network."""
    file = find(source, weights, revision, memory, AskHub.UNLESS_CONVERTED)
    if (conversion := file.conversion) is None:
        return file
    is_reused = weights is None and conversion.recipe.weights != "auto"
    if is_reused and conversion.chosen_output is None:
        name = name_of(os.fspath(source))
        announce(f"Using the {conversion.recipe.weights} conversion of {name}")
    if replace(conversion, chosen_output=file.path).is_done():
        return file
    try:
        return _updated(file, conversion)
    except DownloadError as error:
        if (q4 := q4_in_place_of(file)) is None:
            raise
        notice = f"{q4.path.stem} is used in place of the source's own values: {error}"
        warnings.warn(notice, PowerInferWarning, stacklevel=2)
        return q4


def _updated(file: ModelFile, conversion: Conversion) -> ModelFile:
    is_outdated = isinstance(conversion.source, Path) and os.path.lexists(file.path)
    path = conversion.update().output
    # A local source has changed, and its new conversion has another name than the one it replaces.
    if is_outdated and path != file.path:
        with contextlib.suppress(StorageError):
            _library.describe(file.path).remove()
    return replace(file, path=path)


def without_weights(source: Source, weights: str | None, revision: str | None) -> Origin | None:
    """The model to estimate a plan from, if its weights are not on this device."""
    file = find(source, weights, revision, ask=AskHub.UNLESS_CONVERTED)
    if file.conversion is None:
        return None
    if isinstance(origin := file.conversion.source, Path):
        return Origin(origin, file.path) if _has_only_a_config(origin) else None
    if os.path.lexists(file.path):
        return None
    from ._hub.origin import estimated

    try:
        return estimated(origin, file.path)
    except DownloadError:
        if q4_in_place_of(file) is None:
            raise
        return None


def q4_in_place_of(missing: ModelFile) -> ModelFile | None:
    """A cached q4 of a source that has no import yet. The default of version 0.1.0 found it."""
    if missing.conversion is None or missing.conversion.recipe.weights != "auto":
        return None
    q4 = replace(missing.conversion, recipe=replace(missing.conversion.recipe, weights="q4"))
    return ModelFile(q4.output, True, q4) if q4.output.exists() else None


def _has_only_a_config(folder: Path) -> bool:
    """A folder with any weights is left to the converter, which knows why it cannot use them."""
    weights = ("*.safetensors", "pytorch_model*.bin*", "*.pth", "adapter_*")
    has_weights = any(any(folder.glob(pattern)) for pattern in weights)
    return (folder / "config.json").is_file() and not has_weights


def _conversion_of_listed(path: Path, memory: int | None) -> Conversion | None:
    """A file's header names its source in full only if that is the hub's main branch."""
    with contextlib.suppress(PowerInferError):
        header = _core.read_header(path)
        repository = Repository.parse(header.name, None)
        if repository and cached_path(repository, header.weights) == path:
            return Conversion(repository, Recipe(header.weights, memory=memory), path)
    return None


def _is_converted(origin: Path | Repository) -> bool:
    """A GGUF file is known by its start too, as some tools store them without a suffix."""
    if not isinstance(origin, Path) or origin.is_dir() or origin.suffix.lower() == ".gguf":
        return False
    with contextlib.suppress(CheckpointError), open_file(origin) as (file, _):
        return file.read(4) not in (b"GGUF", b"PWRI")
    return True


def _calibration(value: Source) -> str:
    """No path has a line break or so many characters, and no useful text has so few."""
    if isinstance(value, str) and ("\n" in value or len(value) > 255) and not os.path.isfile(value):  # noqa: PTH113
        return _arguments.text("calibration", value)
    return read_text(str(_arguments.path("calibration", value)))


def _locate(source: Source, revision: str | None, ask: AskHub) -> Path | Repository:
    path = _arguments.path("source", source)
    if revision is not None:
        _arguments.text("revision", revision)
    suffix = path.suffix.lower()
    exists = os.path.exists(path)  # noqa: PTH110 - `Path`'s raises on a name that is too long.
    if suffix in (".safetensors", ".json") and exists and path.is_file():
        raise CheckpointError(f"{source} is only part of a checkpoint; name its folder")
    listed = _library.path_of(source) if isinstance(source, str) and not exists else None
    if exists or listed:
        if revision is not None:
            raise ArgumentError(f"`revision` is for hub ids, but {source} is a path; leave it out")
        return listed or path
    if (
        isinstance(source, str)
        and suffix != ".pi2"
        and (found := Repository.parse(source, revision))
    ):
        return with_file(found, ask) if found.tag else found
    raise CheckpointError(
        f"{source} does not exist; give a path, a hub id such as owner/name or "
        "owner/name:Q4_K_M, or a name from `powerinfer2 list`"
    )
