"""A GGUF file on the hub is converted as it downloads. A server on loopback stands in for it."""

import contextlib
import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import checkpoints
import fake_hub
import gguf
import gguf_files
import huggingface_hub
import pytest
from fake_hub import Cut, Outage
from test_sparse_families import FAMILIES

import powerinfer2
from powerinfer2._hub import range_file, running_hash
from powerinfer2.cli import main

NAME = "m-Q8_0.gguf"
SOURCE = f"owner/name/{NAME}"
LAYERS = 8
SHAPE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_attention_heads": 4}
DENSE = checkpoints.LLAMA | SHAPE | {"num_hidden_layers": LAYERS}
MIXTURE = checkpoints.MIXTRAL | SHAPE | {"num_hidden_layers": LAYERS}
# A header is read by a request for 64 KiB, which also brings the first weights.
HEADER_BYTES = 64 << 10


def write(folder, config=DENSE, *, order=None, **options):
    """A file in Q8_0, by default in the order of llama.cpp's quantizer: the layers come last."""
    tensors = gguf_files.arranged(config, checkpoints.weights(config))
    kind = gguf.GGMLQuantizationType.Q8_0
    for key, own in tensors.items():
        if own.ndim > 1 and own.shape[-1] % 32 == 0 and "gate_inp" not in key:
            tensors[key] = gguf.quantize(own.astype("f"), kind), kind
    keys = sorted(tensors, key=lambda key: int(key.split(".")[1]) if "blk" in key else -1)
    if order:
        order(keys)
    return gguf_files.write(folder / NAME, config, {key: tensors[key] for key in keys}, **options)


@pytest.fixture
def served(tmp_path):
    (tmp_path / "served").mkdir()
    return tmp_path / "served"


@pytest.fixture
def hub(served, tmp_path, monkeypatch, cache):
    yield from fake_hub.standing_in(served, tmp_path, monkeypatch, cache)


@pytest.fixture
def file(served):
    return write(served)


@pytest.fixture
def equals_local(tmp_path):
    """Whether a conversion has every byte that a local file's has, but for the source's name."""

    def contents(path):
        header = json.loads(powerinfer2._core.read_header_json(path))
        del header["source"]["name"], header["source"]["fingerprint"]
        data = path.read_bytes()
        return header, data[4096 : data.rindex(b'{"source"')]

    def compare(path, local, **options):
        expected = powerinfer2.convert(local, tmp_path / "local.pi2", **options)
        return contents(path) == contents(expected)

    return compare


def disk_use(tmp_path, *, with_journal=True):
    """The bytes of downloads and conversions. A file may go while they are counted."""
    total = 0
    for place in (*tmp_path.glob("cache/*.pi2*"), tmp_path / "hub"):
        if ".journal" in place.name and not with_journal:
            continue
        below = (os.path.join(top, name) for top, _, names in os.walk(place) for name in names)  # noqa: PTH118
        for path in (place, *below):
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(path).st_size * os.path.isfile(path)  # noqa: PTH113
    return total


def leftovers(tmp_path):
    return [*tmp_path.glob("cache/*.pi2.*"), *tmp_path.glob("hub/*/blobs/*")]


def spooled(tmp_path):
    return [path for path in tmp_path.glob("cache/*.download/*/*") if path.suffix != ".hashes"]


def cut_off(hub, offset, name=NAME, **options):
    hub.outages[name] = Outage(offset)
    with pytest.raises(powerinfer2.DownloadError, match="is kept"):
        powerinfer2.convert(f"owner/name/{name}", **options)
    hub.outages.clear()


@pytest.mark.parametrize("config", [DENSE, MIXTURE])
def test_each_byte_comes_once_and_only_the_result_takes_disk(
    hub, served, tmp_path, monkeypatch, equals_local, config
):
    file, most, complete = write(served, config), 0, range_file.RangeFile.complete

    def measuring(self):
        nonlocal most
        most = max(most, disk_use(tmp_path, with_journal=False))
        complete(self)

    monkeypatch.setattr(range_file.RangeFile, "complete", measuring)
    path = powerinfer2.convert(SOURCE)
    assert hub.served(NAME) == pytest.approx(file.stat().st_size, abs=HEADER_BYTES)
    assert len(hub.starts(NAME)) <= LAYERS + 3
    assert hub.tokens == {"hub": {"Bearer hf_test"}, "storage": {None}}
    assert 0.8 < most / path.stat().st_size <= 1
    assert not leftovers(tmp_path)
    assert equals_local(path, file)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (MIXTURE, {"weights": "q4"}),
        (DENSE | {"tie_word_embeddings": True}, {"weights": "q3"}),
        (DENSE, {"sparsity": 0.3}),
        (FAMILIES["relu-llama"] | SHAPE, {}),
    ],
)
@pytest.mark.filterwarnings("ignore::powerinfer2.PowerInferWarning")
def test_calibration_reads_tensors_again_but_not_from_the_hub(
    hub, served, equals_local, config, options
):
    config = config | {"num_hidden_layers": 3}
    file = write(served, config, magic=b"PWRI" if config.get("hidden_act") == "relu" else None)
    options = options | {"calibration": "the sky is blue\n" * 40}
    path = powerinfer2.convert(SOURCE, **options)
    assert hub.served(NAME) == pytest.approx(file.stat().st_size, abs=HEADER_BYTES)
    assert equals_local(path, file, **options)


@pytest.mark.parametrize("seed", range(3))
def test_tensors_in_any_order_and_a_bad_connection(hub, served, tmp_path, equals_local, seed):
    draw = random.Random(seed)
    file = write(served, order=draw.shuffle)
    for _ in range(20):
        hub.faults.setdefault(NAME, []).append(draw.choice([403, 429, 500]))
        hub.faults[NAME].append(Cut(draw.randrange(1, 30_000)))
    path = powerinfer2.convert(SOURCE)
    assert hub.served(NAME) < 1.05 * file.stat().st_size + HEADER_BYTES
    assert not leftovers(tmp_path)
    assert equals_local(path, file)


@pytest.mark.parametrize("drop_shards", [False, True])
def test_parts_resume_and_one_in_the_hubs_cache_is_read_there(
    hub, served, tmp_path, equals_local, drop_shards
):
    write(served, split=26)
    first, second, third = sorted(served.iterdir())
    snapshot = tmp_path / "hub" / "models--owner--name" / "snapshots" / hub.commit
    snapshot.mkdir(parents=True)
    shutil.copy(second, snapshot)
    cut_off(hub, third.stat().st_size // 2, third.name, drop_shards=drop_shards)
    path = powerinfer2.load(f"owner/name/{first.name}").path
    assert second.name not in hub.names()
    for part in (first, third):
        assert hub.served(part.name) <= 1.02 * part.stat().st_size + 2 * HEADER_BYTES
    assert [own.name for own in snapshot.iterdir()] == [second.name]
    assert not leftovers(tmp_path)
    assert equals_local(path, first)


@pytest.mark.parametrize("share", [0.06, 0.5, 0.99])
def test_a_lost_connection_costs_no_byte_twice(hub, file, tmp_path, equals_local, share):
    size = file.stat().st_size
    cut_off(hub, offset := int(share * size))
    hub.transfers.clear()
    hub.commit = "b" * 40  # A commit to other files changes nothing.
    path = powerinfer2.convert(SOURCE)
    assert offset in hub.starts(NAME)
    assert hub.served(NAME) <= size - offset + HEADER_BYTES + size // 64
    assert not leftovers(tmp_path)
    assert equals_local(path, file)


@pytest.mark.parametrize("damage", ["overwritten", "cut short", "longer"])
def test_a_damaged_range_is_downloaded_again(hub, file, tmp_path, equals_local, damage):
    cut_off(hub, file.stat().st_size // 2)
    assert spooled(tmp_path)
    for path in spooled(tmp_path):
        data = path.read_bytes()
        damaged = {"overwritten": data[::-1], "cut short": data[:9], "longer": data + bytes(99)}
        path.write_bytes(damaged[damage])
    assert equals_local(powerinfer2.convert(SOURCE), file)


def test_a_file_that_changed_on_the_hub_starts_afresh(hub, served, tmp_path, equals_local):
    file = write(served, order=list.reverse)
    cut_off(hub, file.stat().st_size // 2)
    write(served)
    hub.commit = "b" * 40
    assert equals_local(powerinfer2.convert(SOURCE), file)
    assert not leftovers(tmp_path)


def test_a_file_that_changes_under_its_commit_is_noticed(hub, served, file, equals_local):
    def replace():
        if len(hub.transfers) == 3:
            write(served, order=list.reverse)

    hub.on_transfer = replace
    with pytest.raises(powerinfer2.DownloadError, match="changed on the hub"):
        powerinfer2.convert(SOURCE)
    assert equals_local(powerinfer2.convert(SOURCE), file)


@pytest.mark.parametrize("norm_is_last", [False, True])
def test_wrong_bytes_never_become_a_model(hub, served, tmp_path, norm_is_last):
    def order(keys):
        keys.sort(key=lambda key: norm_is_last and key == "output_norm.weight")

    write(served, order=order)
    hub.corrupts = True
    with pytest.raises(powerinfer2.DownloadError, match="SHA-256"):
        powerinfer2.load(SOURCE)
    assert not list(tmp_path.glob("cache/*.pi2*"))


@pytest.mark.parametrize("is_wrong_at_first", [False, True])
@pytest.mark.parametrize("share", [0.3, 0.7])
def test_wrong_bytes_are_noticed_in_either_run(hub, file, tmp_path, share, is_wrong_at_first):
    size = file.stat().st_size
    hub.corrupts, hub.corrupt_offset = is_wrong_at_first, size // 5 if is_wrong_at_first else -9
    cut_off(hub, int(share * size))
    hub.corrupts = not is_wrong_at_first
    with pytest.raises(powerinfer2.DownloadError, match="SHA-256"):
        powerinfer2.convert(SOURCE)
    assert not list(tmp_path.glob("cache/*.pi2*"))


def test_a_range_that_comes_again_is_hashed_again(hub, file, tmp_path, monkeypatch):
    """The layers that were in memory had been hashed, but it is their second copy that is used."""
    complete = range_file.RangeFile.complete

    def stop_at_the_end(self):
        if f"-{file.stat().st_size}." in self.path.name:
            raise powerinfer2.DownloadError("stopped")
        complete(self)

    with monkeypatch.context() as first_run:
        first_run.setattr(range_file.RangeFile, "complete", stop_at_the_end)
        with pytest.raises(powerinfer2.DownloadError, match="stopped"):
            powerinfer2.convert(SOURCE)
    for path in spooled(tmp_path):
        path.unlink()
    hub.corrupts = True
    with pytest.raises(powerinfer2.DownloadError, match="SHA-256"):
        powerinfer2.convert(SOURCE)


def test_a_header_that_comes_wrong_the_second_time_is_noticed(hub, file):
    cut_off(hub, file.stat().st_size // 2)
    hub.corrupts, hub.corrupt_offset = True, file.read_bytes().index(b"rms_epsilon") + 15
    with pytest.raises(powerinfer2.DownloadError, match="SHA-256"):
        powerinfer2.convert(SOURCE)


def test_a_run_that_has_only_the_hash_left_checks_it(hub, file, monkeypatch):
    def stop(_):
        raise powerinfer2.DownloadError("stopped")

    hub.corrupts = True
    with monkeypatch.context() as first_run:
        first_run.setattr(running_hash.RunningHash, "is_wrong", stop)
        with pytest.raises(powerinfer2.DownloadError, match="stopped"):
            powerinfer2.convert(SOURCE)
    with pytest.raises(powerinfer2.DownloadError, match="SHA-256"):
        powerinfer2.convert(SOURCE)


def test_a_damaged_record_of_the_hash_loses_no_work(hub, file, tmp_path, equals_local):
    cut_off(hub, file.stat().st_size // 2)
    (record,) = tmp_path.glob("cache/*.download/*/*.hashes")
    record.write_bytes(record.read_bytes()[:-20] + b"\xff\n1 00 0")
    assert equals_local(powerinfer2.convert(SOURCE), file)


def test_a_hash_goes_on_from_its_state():
    draw, running, expected = random.Random(0), powerinfer2._core.Sha256(), hashlib.sha256()
    for _ in range(200):
        piece = draw.randbytes(draw.randrange(200))
        running = powerinfer2._core.Sha256(running.state())
        running.update(piece)
        expected.update(piece)
        assert running.digest() == expected.digest()
    with pytest.raises(ValueError, match="not the state"):
        powerinfer2._core.Sha256(running.state()[1:])


@pytest.mark.parametrize("drop_shards", [False, True])
def test_a_server_that_ignores_ranges_sends_the_file_whole(
    hub, file, tmp_path, equals_local, drop_shards
):
    hub.ignores_ranges = True
    assert equals_local(powerinfer2.convert(SOURCE, drop_shards=drop_shards), file)
    assert hub.starts(NAME) == [0, 0]  # The first is closed after the header.
    assert len(leftovers(tmp_path)) == (0 if drop_shards else 1)


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_a_download_that_is_mostly_here_is_finished(hub, file, tmp_path, equals_local, share):
    etag = huggingface_hub.get_hf_file_metadata(f"{hub.url}/owner/name/resolve/main/{NAME}").etag
    partial = tmp_path / "hub" / "models--owner--name" / "blobs" / f"{etag}.incomplete"
    partial.parent.mkdir(parents=True)
    partial.write_bytes(file.read_bytes()[: (kept := int(share * file.stat().st_size))])
    assert equals_local(powerinfer2.convert(SOURCE), file)
    assert (hub.starts(NAME) == [0, kept]) == partial.with_suffix("").exists() == (share > 0.5)


def test_the_hubs_cache_is_used_online_and_offline(hub, file, tmp_path, monkeypatch, equals_local):
    hub.ignores_ranges = True
    powerinfer2.convert(SOURCE, tmp_path / "first.pi2")
    hub.ignores_ranges = False
    hub.transfers.clear()
    assert equals_local(powerinfer2.convert(SOURCE, tmp_path / "online.pi2"), file)
    assert not hub.transfers
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert equals_local(powerinfer2.load("owner/name:q8_0").path, file)
    (cached,) = tmp_path.glob(f"hub/*/snapshots/*/{NAME}")
    os.truncate(cached, 5000)
    assert main(["rm", SOURCE]) == 0
    assert equals_local(powerinfer2.convert(SOURCE), file)


def test_going_offline_or_online_loses_no_work(hub, file, tmp_path, monkeypatch):
    def fingerprint(name, offline):
        with monkeypatch.context() as patch:
            patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
            path = powerinfer2.convert(SOURCE, tmp_path / name)
        return json.loads(powerinfer2._core.read_header_json(path))["source"]["fingerprint"]

    hub.ignores_ranges = True
    # The fingerprint is also the key by which a conversion knows its journal.
    assert fingerprint("a.pi2", False) == fingerprint("b.pi2", True)


def test_a_current_import_is_not_downloaded_again(hub, served, file, tmp_path, equals_local):
    command = [sys.executable, "-m", "powerinfer2", "convert", SOURCE]
    both = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait(120) for process in both] == [0, 0]
    good = (path := powerinfer2.convert(SOURCE)).read_bytes()
    assert hub.served(NAME) <= file.stat().st_size + 3 * HEADER_BYTES
    path.write_bytes(good[: len(good) // 2] + bytes(4096) + good[len(good) // 2 + 4096 :])
    assert powerinfer2.convert(SOURCE).read_bytes() == good
    assert powerinfer2.convert(SOURCE, calibration="the sky is blue\n" * 40).read_bytes() != good
    write(served, order=list.reverse)
    assert equals_local(powerinfer2.convert(SOURCE), file)
    assert not leftovers(tmp_path)


@pytest.mark.parametrize("repair", [powerinfer2.load, powerinfer2.convert])
def test_a_repair_needs_no_room_for_a_second_copy(hub, file, tmp_path, monkeypatch, repair):
    good = (path := powerinfer2.convert(SOURCE)).read_bytes()
    path.write_bytes(damaged := good[:4096] + bytes(4096) + good[8192:])
    (own := tmp_path / "own.pi2").write_bytes(damaged)
    usage, room = shutil.disk_usage(tmp_path), 3 * len(good) // 2
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=room - disk_use(tmp_path))
    )
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(powerinfer2.DownloadError):
            repair(SOURCE)
    with pytest.raises(powerinfer2.StorageError):
        powerinfer2.convert(SOURCE, own)
    assert path.read_bytes() == own.read_bytes() == damaged
    repair(SOURCE)
    assert path.read_bytes() == good


def test_the_disk_must_have_room_for_the_result_only(hub, file, tmp_path, monkeypatch):
    result = powerinfer2.convert(file, tmp_path / "local.pi2").stat().st_size
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(0.9 * result)))
    with pytest.raises(powerinfer2.StorageError, match="free some space"):
        powerinfer2.convert(SOURCE)
    assert hub.served(NAME) == HEADER_BYTES
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(1.05 * result)))
    powerinfer2.convert(SOURCE)


def test_a_full_disk_is_named_and_loses_nothing(hub, file, monkeypatch, equals_local):
    def fill_up():
        if len(hub.transfers) == LAYERS // 2 + 2:
            full.setattr(range_file.os, "fsync", fail)

    def fail(_):
        raise OSError(28, "No space left on device")

    hub.on_transfer = fill_up
    with monkeypatch.context() as full:
        full.setattr(range_file, "SYNC_BYTES", 50_000)
        with pytest.raises(powerinfer2.StorageError, match=r"No space left.*free some space"):
            powerinfer2.convert(SOURCE)
    size, kept = file.stat().st_size, max(hub.starts(NAME)) + 50_000
    assert kept > size // 2
    hub.on_transfer = lambda: None
    hub.transfers.clear()
    assert equals_local(powerinfer2.convert(SOURCE), file)
    assert hub.served(NAME) <= size - kept + HEADER_BYTES


def test_list_shows_and_rm_removes_an_unfinished_import(hub, file, tmp_path, capsys):
    cut_off(hub, file.stat().st_size // 2)
    capsys.readouterr()
    assert main(["list", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["weights"], row["bytes"]) == ("unfinished", disk_use(tmp_path))
    assert main(["rm", SOURCE]) == 0
    assert not leftovers(tmp_path)


@pytest.mark.filterwarnings("ignore::powerinfer2.PowerInferWarning")
@pytest.mark.parametrize("is_quantized", [False, True])
def test_rm_knows_which_unfinished_q4_is_the_defaults(hub, served, tmp_path, is_quantized):
    config = DENSE | {"num_hidden_layers": 2}
    file = write(served, config) if is_quantized else gguf_files.write(served / NAME, config)
    weights = "q4" if is_quantized else "auto"
    cut_off(hub, file.stat().st_size - 99, weights=weights, calibration="the sky is blue\n" * 40)
    assert main(["rm", SOURCE, "--weights", "auto"]) == is_quantized
    assert bool(leftovers(tmp_path)) == is_quantized


@pytest.mark.parametrize(
    ("sent", "status", "preamble"),
    [
        (signal.SIGKILL, -signal.SIGKILL, ""),
        (signal.SIGINT, 130, ""),
        (signal.SIGINT, 130, "import huggingface_hub"),  # The work then stays in the process.
    ],
)
def test_a_stopped_import_resumes(hub, file, tmp_path, equals_local, sent, status, preamble):
    size = file.stat().st_size
    hub.outages[NAME] = Outage(size * 2 // 3, stalls=True)
    program = f"{preamble}\nimport sys, powerinfer2.cli\nsys.exit(powerinfer2.cli.main())"
    command = [sys.executable, "-c", program, "convert", SOURCE]
    patient = os.environ | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, process_group=0, env=patient
    ) as process:
        assert hub.stalled.wait(120)
        deadline = time.monotonic() + 120
        # The layer before the stalled one is deleted once its work is saved.
        while len(spooled(tmp_path)) > 1:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert main(["rm", SOURCE]) == 1
        os.killpg(process.pid, sent)
        printed = process.communicate(timeout=120)[1]
    assert process.returncode == status
    assert "Downloading weights" in printed
    assert "Traceback" not in printed
    hub.outages.clear()
    hub.transfers.clear()
    assert equals_local(powerinfer2.convert(SOURCE), file)
    assert hub.served(NAME) <= size // 3 + size // LAYERS + HEADER_BYTES
    assert not leftovers(tmp_path)
