"""A checkpoint or a GGUF file on the hub, as the converter takes it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from .. import _core
from .._gguf import parts
from .._origins import Origin, RangedFile, ShardRange, open_file, require_room
from ..errors import CheckpointError, DownloadError, UnsupportedModelError
from . import tags
from .hash_record import HashRecord
from .leftovers import (
    Partials,
    journal_path,
    remove_journal,
    remove_shard_folders,
    remove_spool,
    shard_folder,
    spool_folder,
)
from .remote import NotOnHubError, RemoteShard
from .repository import Repository
from .snapshot import Snapshot, listed_files
from .spool import Spool

# A layer can lie across two shards, and a third may have the head.
_SHARDS_AT_ONCE = 3
_CONFIG, _ADAPTER = "config.json", "adapter_config.json"
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_PICKLES = ("pytorch_model.bin.index.json", "pytorch_model.bin")


def estimated(repository: Repository, output: Path) -> Origin:
    """As much of a model as a plan needs: a checkpoint's config, or a GGUF file's header."""
    if repository.file:
        return Download(repository, output, Partials(output), drop=False)
    config = Origin(_checkpoint(repository, Partials(output)).folder, output)
    config.name = repository.name
    return config


def _checkpoint(repository: Repository, partials: Partials) -> Snapshot:
    """Downloads the config, and refuses a repository that could not be loaded after all."""
    try:
        snapshot = Snapshot(repository, _CONFIG, partials)
    except NotOnHubError as absence:
        with suppress(DownloadError):
            _refuse_adapter(Snapshot(repository, _ADAPTER, partials), repository)
        if not absence.is_certain:
            raise
        raise CheckpointError(
            f"{repository.id} has no {_CONFIG}; name a transformers checkpoint, or "
            + _gguf_advice(repository)
        ) from None
    _refuse_adapter(snapshot, repository)
    if not (snapshot.has(_INDEX) or snapshot.has(_SINGLE)):
        if any(map(snapshot.has, _PICKLES)):
            raise CheckpointError(
                f"{repository.id} has its weights only as pickles, which can run code and are "
                "never loaded; name a copy with safetensors or a GGUF file, or give the "
                "`revision` of a pull request that adds safetensors, as in refs/pr/1"
            )
        if snapshot.is_reachable:
            raise CheckpointError(
                f"{repository.id} has no {_SINGLE}; name a checkpoint with safetensors, or "
                + _gguf_advice(repository)
            )
    if not snapshot.cached(_CONFIG):
        snapshot.download(_CONFIG, _CONFIG)
    return snapshot


def _gguf_advice(repository: Repository) -> str:
    advice = f"a GGUF file as {repository.id}/FILE.gguf"
    with suppress(DownloadError):
        if choices := tags.choices(listed_files(repository)):
            return f"{advice}, or as {repository.id}:TAG with one of {tags.spell(choices)}"
    return advice


def _refuse_adapter(snapshot: Snapshot, repository: Repository) -> None:
    if snapshot.has(_ADAPTER):
        raise UnsupportedModelError(
            f"{repository.id} is a LoRA adapter (it has {_ADAPTER}); merge it into its base model, "
            "as with peft's `merge_and_unload`, and name the result"
        )


class Download(Origin):
    """A checkpoint or a GGUF file on the hub. Only its small files have come so far.

    The parts of a GGUF file are staged: they pass through a spool, and are never here whole.
    With `drop`, other shards go to a folder of this conversion's own. Nothing else is ever
    deleted, so a shard that the hub's cache already has is read there and stays.
    """

    def __init__(
        self, repository: Repository, output: Path, partials: Partials, *, drop: bool
    ) -> None:
        self._partials = partials
        self.output, self.drops_shards, self.name = output, drop, repository.name
        if repository.file:
            self._snapshot = snapshot = Snapshot(repository, repository.file, partials)
            # A conversion resumes under one name, whichever of its parts the user names.
            self.gguf_parts = parts(repository.file)
            self.name = repository.with_file(self.gguf_parts[0]).name
            self.path = Path(self.name)
        else:
            self._snapshot = snapshot = _checkpoint(repository, partials)
            self.path = snapshot.folder
            for name in (_INDEX, *_core.text_files()):
                if not snapshot.cached(name) and snapshot.has(name):
                    snapshot.download(name, name)
        self.version = self._gguf_hashes() or snapshot.commit
        self._open_spool: Spool | None = None
        self._own = shard_folder(output, snapshot.commit) if drop else None

    def _gguf_hashes(self) -> str:
        """As the version, they let a conversion resume after a commit to other files."""
        etags = [self._snapshot.etag(part) for part in self.gguf_parts]
        return " ".join(etags) if all(etags) else ""

    def has_weights(self) -> bool:
        return self._snapshot.is_reachable or all(map(self._find, self._shards()))

    @cached_property
    def _staged(self) -> dict[str, RemoteShard]:
        """The parts to convert as they download. Their headers must have been read.

        A part is downloaded whole if most of it has come already. So is one whose server ignores
        ranges, which would send the file again for each layer.
        """
        missing = {part: self._snapshot.stream(part) for part in self._missing(self.gguf_parts)}
        return {
            part: shard
            for part, shard in missing.items()
            if not shard.ignores_ranges and 2 * self._snapshot.bytes_to_come(part) > shard.size
        }

    def staged_size(self, shard: str) -> int | None:
        return self._staged[shard].size if shard in self._staged else None

    def stage(
        self, now: Sequence[ShardRange], upcoming: Sequence[ShardRange], later_bytes: int
    ) -> list[Path]:
        return self._spool().stage(now, upcoming, later_bytes)

    def finish_staging(self) -> bool:
        # An earlier run may have converted every layer, and have stopped before this check.
        is_sound = self._spool().is_sound()
        self.close()
        if not is_sound:
            # The spool has the only evidence against the output, so it must outlast the journal.
            remove_journal(self.output)
        remove_spool(self.output)
        return is_sound

    def _spool(self) -> Spool:
        self._open_spool = self._open_spool or Spool(spool_folder(self.output), self._staged)
        return self._open_spool

    def close(self) -> None:
        if self._open_spool:
            self._open_spool.close()

    def stream(self, shard: str) -> RangedFile | None:
        return None if self._find(shard) else self._snapshot.stream(shard)

    def _find(self, shard: str) -> Path | None:
        if self._own and (self._own / shard).is_file():
            return self._own / shard
        return self._snapshot.cached_whole(shard)

    def _shards(self) -> list[str]:
        return list(self.gguf_parts) or _core.weight_files(self.path)

    def _missing(self, shards: Sequence[str]) -> list[str]:
        """Without the hub, a conversion goes as far as the shards that are here take it."""
        return [shard for shard in shards if self._snapshot.is_reachable and not self._find(shard)]

    def reserve(self, file_bytes: int) -> None:
        missing = [shard for shard in self._missing(self._shards()) if shard not in self._staged]
        if self._snapshot.is_reachable:
            # What came of files that are staged, or have changed on the hub, is of no more use.
            self._partials.remove(but_etags={self._snapshot.remote(s).etag for s in missing})
        spooled = sum(path.stat().st_size for path in spool_folder(self.output).glob("*"))
        file_bytes = max(file_bytes - spooled, 0)
        if self._own:
            remove_shard_folders(self.output, but=self._own)
        advice = "free some space"
        if not self._own and len(missing) > _SHARDS_AT_ONCE:
            advice += ", or convert it with `drop_shards=True` (--drop-shards)"
        needs = {self.output: file_bytes, self._own or self._snapshot.folder: self._room(missing)}
        require_room(needs, advice)
        self._check_formerly_staged()
        if not self._staged:
            remove_spool(self.output)

    def _check_formerly_staged(self) -> None:
        """A part that is now read whole may have been staged by the run that this one resumes."""
        if not journal_path(self.output).exists():
            return
        for part in (part for part in self.gguf_parts if part not in self._staged):
            record = HashRecord(spool_folder(self.output), self._snapshot.etag(part))
            if not record.marks:
                continue
            with open_file(self.fetch(part)) as (whole, _):
                is_sound = record.agrees_with(whole)
            if not is_sound:
                remove_journal(self.output)
                remove_spool(self.output)
                raise DownloadError(
                    f"what an earlier run converted of {part} does not have the SHA-256 of the "
                    "whole file, so it has been deleted; try again"
                )
            record.path.unlink()

    def _room(self, missing: list[str]) -> int:
        """The most disk space that the `missing` shards will take, beyond what they have now."""
        to_come = sum(map(self._snapshot.bytes_to_come, missing))
        if not self._own:
            return to_come
        sizes = [self._snapshot.remote(shard).size for shard in missing]
        held = sum(path.stat().st_size for path in self._own.rglob("*") if path.is_file())
        held += sum(sizes) - to_come
        return min(to_come, max(_SHARDS_AT_ONCE * max(sizes, default=0) - held, 0))

    def fetch(self, shard: str) -> Path:
        if found := self._find(shard):
            return found
        shards = self._shards()
        title = f"{shards.index(shard) + 1}/{len(shards)}" if len(shards) > 1 else "weights"
        return self._snapshot.download(shard, title, self._own)

    def release(self, shard: str) -> None:
        if self._own:
            (self._own / shard).unlink(missing_ok=True)
