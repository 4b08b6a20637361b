"""From what the user names to a `.pi2` file, converting it once if need be."""

import contextlib
import os
import re
import zlib
from pathlib import Path
from typing import Literal

from . import _arguments, _cache, _core, _library
from ._conversion import Conversion, Recipe
from ._gguf import parts
from ._hub.repository import Repository
from ._model_file import ModelFile
from ._origins import Origin, open_file
from ._text_files import read_text
from .errors import ArgumentError, CheckpointError, PowerInferError

Source = _arguments.PathLike
Weights = Literal["auto", "q4", "q8"]
WEIGHTS = ("auto", "q4", "q8")


def convert(
    source: Source,
    output: Source | None = None,
    *,
    weights: Weights = "q4",
    sparsity: float | None = None,
    calibration: Source | None = None,
    revision: str | None = None,
    drop_shards: bool = False,
) -> Path:
    """Converts a hub id, a checkpoint folder or a GGUF file to one self-contained `.pi2` file.

    A conversion that was stopped goes on from where it was.

    Args:
        output: By default the cache folder, where `load` will find it unless it is lossy.
        sparsity: For a SwiGLU model, the share of gates to treat as closed. This is lossy.
        calibration: A text file, or the text itself, to profile the model with.
        drop_shards: Download each shard only when it is needed, and delete it once it is converted.
    """
    recipe = Recipe(
        weights=_arguments.choice("weights", weights, WEIGHTS),
        sparsity=None if sparsity is None else _arguments.real("sparsity", sparsity) or None,
        calibration=None if calibration is None else _calibration(calibration),
        drop_shards=bool(drop_shards),
    )
    origin = _locate(source, revision)
    if _is_converted(origin):
        raise ArgumentError(
            f"{origin} is a file; `convert` takes a folder, a GGUF file or a hub id"
        )
    cached = _cached_path(origin, recipe)
    target = cached if output is None else _arguments.path("output", output)
    if target.suffix.lower() != ".pi2":
        raise ArgumentError(f"`output` is {output}, but must name a file that ends in .pi2")
    Conversion(origin, recipe, target, cached).run(reuse=False)
    ModelFile(target, is_cached=output is None).unmark()
    return target


def find(
    source: Source, weights: str, revision: str | None, memory: int | None = None
) -> ModelFile:
    """The file that `load` would use for `source`. Nothing is converted, so it may not exist."""
    recipe = Recipe(_arguments.choice("weights", weights, WEIGHTS), memory=memory)
    origin = _locate(source, revision)
    if isinstance(origin, Path) and _is_converted(origin):
        if origin == _arguments.path("source", source):
            return ModelFile(origin)
        return ModelFile(origin, True, _conversion_of_listed(origin, memory))
    target = _cached_path(origin, recipe)
    return ModelFile(target, True, Conversion(origin, recipe, target, target))


def converted(source: Source, weights: str, revision: str | None, memory: int | None) -> ModelFile:
    """A source's `.pi2` file, converted if need be. A converted hub model needs no network."""
    file = find(source, weights, revision, memory)
    if file.conversion and (
        isinstance(file.conversion.source, Path) or not os.path.lexists(file.path)
    ):
        file.conversion.run(reuse=True)
    return file


def without_weights(source: Source, weights: str, revision: str | None) -> Origin | None:
    """The model to estimate a plan from, if its weights are not on this device."""
    file = find(source, weights, revision)
    if file.conversion is None:
        return None
    if isinstance(origin := file.conversion.source, Path):
        return Origin(origin, file.path) if _has_only_a_config(origin) else None
    if os.path.lexists(file.path):
        return None
    from ._hub.origin import estimated

    return estimated(origin, file.path)


def _has_only_a_config(folder: Path) -> bool:
    """A folder with any weights is left to the converter, which knows why it cannot use them."""
    weights = ("*.safetensors", "pytorch_model*.bin*", "*.pth", "adapter_*")
    has_weights = any(any(folder.glob(pattern)) for pattern in weights)
    return (folder / "config.json").is_file() and not has_weights


def _conversion_of_listed(path: Path, memory: int | None) -> Conversion | None:
    """A file's header names its source in full only if that is the hub's main branch."""
    with contextlib.suppress(PowerInferError):
        header = _core.read_header(path)
        recipe = Recipe(header.weights, memory=memory)
        repository = Repository.parse(header.name, None)
        if repository and _cached_path(repository, recipe) == path:
            return Conversion(repository, recipe, path, path)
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


def _locate(source: Source, revision: str | None) -> Path | Repository:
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
        return found
    raise CheckpointError(
        f"{source} does not exist; give a path, a hub id such as owner/name, "
        "or a name from `powerinfer2 list`"
    )


def _cached_path(origin: Path | Repository, recipe: Recipe) -> Path:
    if isinstance(origin, Path):
        first = parts(origin.name)[0] if origin.suffix.lower() == ".gguf" else ""
        place = (origin.with_name(first) if first and origin.is_file() else origin).resolve()
        name = f"{(first or place.name)[:48]}-{zlib.crc32(os.fsencode(place)):08x}"
    else:
        name = origin.id.replace("/", "--")
        if origin.file:
            first = parts(origin.file)[0]
            name = f"{name[:96]}--{Path(first).stem[-64:]}-{zlib.crc32(first.encode()):08x}"
        if origin.revision:
            name += f"@{origin.revision[:48]}-{zlib.crc32(origin.revision.encode()):08x}"
    safe = re.sub(r"[^\w.@-]", "_", name, flags=re.ASCII)
    lossy = f"-sparsity-{recipe.sparsity}" if recipe.sparsity else ""
    return _cache.folder() / f"{safe}-{recipe.weights}{lossy}.pi2"
