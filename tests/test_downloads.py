"""Downloads that are cut off, damaged or raced, and the child process that makes them."""

import filecmp
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from functools import partial

import checkpoints
import fake_hub
import gguf
import gguf_files
import huggingface_hub
import numpy as np
import pytest
import test_streaming as streaming
from fake_hub import Cut

import powerinfer2
from powerinfer2 import _delegation
from powerinfer2._hub import origin, running_hash
from powerinfer2.cli import main

SHARD = "model.safetensors"
PART = 100_000
OUTAGE = [Cut(PART), 503, 503]


@pytest.fixture
def hub(folder, tmp_path, monkeypatch, cache):
    yield from fake_hub.standing_in(folder, tmp_path, monkeypatch, cache)


@pytest.fixture
def is_right(tiny_file):
    """Whether a source gives the logits of the checkpoint that the hub serves."""

    def logits(source):
        with powerinfer2.load(source) as model:
            return model.logits([5, 6]).tobytes()

    return lambda source: logits(source) == logits(tiny_file)


def partials(tmp_path):
    return list(tmp_path.rglob("*.incomplete"))


def leftovers(tmp_path):
    return partials(tmp_path) + list((tmp_path / "cache").glob("*.pi2.*"))


def cut_off(hub, source="owner/name", name=SHARD, **options):
    hub.faults[name] = list(OUTAGE)
    with pytest.raises(powerinfer2.DownloadError, match="is kept"):
        powerinfer2.convert(source, **options)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_bad_connection_costs_no_byte_twice(hub, folder, tmp_path, is_right, capsys):
    hub.faults[SHARD] = [Cut(PART), 403, Cut(7), 500, Cut(PART), 429, Cut(1)]
    hub.faults["tokenizer.json"] = [Cut(50)]
    assert is_right("owner/name")
    assert hub.starts(SHARD) == [0, PART, PART + 7, 2 * PART + 7, 2 * PART + 8]
    assert hub.served(SHARD) == (folder / SHARD).stat().st_size
    assert hub.tokens == {"hub": {"Bearer hf_test"}, "storage": {None}}
    assert "Downloading weights" in capsys.readouterr().err
    assert not leftovers(tmp_path)
    found = huggingface_hub.hf_hub_download("owner/name", SHARD, local_files_only=True)
    assert filecmp.cmp(found, folder / SHARD, shallow=False)
    assert not huggingface_hub.scan_cache_dir(tmp_path / "hub").warnings


def test_a_stalled_connection_is_replaced(hub, is_right, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    monkeypatch.setattr(powerinfer2._hub.remote, "_PAUSES", (0,) * 100)  # For a busy machine.
    hub.faults[SHARD] = [Cut(PART, stalls=True)]
    assert is_right("owner/name")
    assert hub.starts(SHARD)[-1] > 0


def test_a_server_that_ignores_ranges(hub, is_right):
    hub.ignores_ranges = True
    cut_off(hub)
    hub.faults[SHARD] = [Cut(PART // 2), Cut(2 * PART)]
    assert is_right("owner/name")


@pytest.mark.parametrize("change", ["drop_shards", "weights", "output", "another commit"])
def test_what_has_come_serves_another_conversion(hub, tmp_path, change):
    cut_off(hub)
    hub.commit = "b" * 40 if change == "another commit" else hub.commit
    options = {"drop_shards": True, "weights": "q8", "output": tmp_path / "own.pi2"}
    powerinfer2.convert("owner/name", **{key: options[key] for key in options if key == change})
    assert hub.starts(SHARD) == [0, PART]
    assert hub.starts("tokenizer.json") == [0]
    assert not leftovers(tmp_path)


def test_what_the_hubs_client_left_is_taken_over(hub, tmp_path, is_right):
    cut_off(hub)
    (own,) = partials(tmp_path)
    own.with_suffix(".0123abcd.incomplete").write_bytes(own.read_bytes()[:10])
    own.rename(own.with_suffix(".4567abcd.incomplete"))
    assert is_right("owner/name")
    assert hub.starts(SHARD) == [0, PART]
    assert not leftovers(tmp_path)


@pytest.mark.parametrize("drop_shards", [False, True])
def test_a_file_that_changed_on_the_hub_starts_afresh(hub, folder, tmp_path, is_right, drop_shards):
    good = (folder / SHARD).read_bytes()
    (folder / SHARD).write_bytes(good[:50_000] + bytes(4096) + good[54_096:])
    cut_off(hub, drop_shards=drop_shards)
    (folder / SHARD).write_bytes(good)
    hub.commit = "b" * 40
    assert is_right("owner/name")
    assert hub.starts(SHARD) == [0, 0]
    assert not leftovers(tmp_path)


@pytest.mark.parametrize("offset", [50_000, 5_000_000])
def test_a_damaged_partial_file_is_downloaded_again(hub, tmp_path, is_right, offset):
    cut_off(hub)
    with partials(tmp_path)[0].open("r+b") as file:
        file.seek(offset)
        file.write(bytes(4096))
    assert is_right("owner/name")
    assert hub.starts(SHARD)[-1] == 0


def test_a_file_cut_short_in_the_hubs_cache_is_downloaded_again(hub, folder, tmp_path):
    expected = powerinfer2.convert("owner/name").read_bytes()
    (cached,) = tmp_path.glob(f"hub/*/snapshots/*/{SHARD}")
    os.truncate(cached, 5000)
    assert powerinfer2.convert("owner/name").read_bytes() == expected
    assert filecmp.cmp(cached, folder / SHARD, shallow=False)
    assert not leftovers(tmp_path)


def test_wrong_bytes_never_become_a_model(hub, tmp_path):
    hub.corrupts = True
    with pytest.raises(powerinfer2.DownloadError, match="SHA-256"):
        powerinfer2.load("owner/name")
    assert not leftovers(tmp_path)
    assert not list(tmp_path.glob(f"hub/**/{SHARD}"))


@pytest.mark.parametrize("drop_shards", [False, True])
def test_the_disk_check_counts_what_has_come(hub, folder, tiny_file, monkeypatch, drop_shards):
    size = (folder / SHARD).stat().st_size
    hub.faults[SHARD] = [Cut(size - 10), 503, 503]
    with pytest.raises(powerinfer2.DownloadError):
        powerinfer2.convert("owner/name", drop_shards=drop_shards)
    usage = shutil.disk_usage(folder)._replace(free=tiny_file.stat().st_size + size // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(powerinfer2.StorageError):
        powerinfer2.convert("owner/other")
    powerinfer2.convert("owner/name")


def test_offline_the_cache_is_used_and_a_partial_file_kept(hub, tmp_path, monkeypatch, is_right):
    cut_off(hub)
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(powerinfer2.DownloadError, match=f"HF_HUB_OFFLINE.*{SHARD}"):
            powerinfer2.load("owner/name")
    powerinfer2.convert("owner/name", weights="q8")
    assert hub.starts(SHARD) == [0, PART]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert is_right("owner/name")
    assert not leftovers(tmp_path)


@pytest.mark.parametrize("drop_shards", [False, True])
def test_list_shows_and_rm_removes_an_unfinished_download(hub, tmp_path, capsys, drop_shards):
    cut_off(hub, drop_shards=drop_shards)
    assert main(["list", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["weights"], row["bytes"]) == ("unfinished", PART)
    with pytest.raises(powerinfer2.CheckpointError, match="unfinished"):
        powerinfer2.load("owner--name-q4")
    assert main(["rm", "owner--name-q4" if drop_shards else "owner/name"]) == 0
    assert not leftovers(tmp_path)


def test_rm_keeps_a_part_that_the_other_precision_needs(hub, tmp_path):
    cut_off(hub)
    cut_off(hub, weights="q8")
    assert main(["rm", "owner/name", "--weights", "q8"]) == 0
    assert [part.stat().st_size for part in partials(tmp_path)] == [2 * PART]
    assert not list(tmp_path.glob("cache/*q8*"))
    cut_off(hub, weights="q8")
    assert main(["rm", "owner/name"]) == 0
    assert not leftovers(tmp_path)


def test_a_listed_hub_model_is_converted_again_if_damaged(hub, is_right):
    path = powerinfer2.convert("owner/name")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"spoiled" * 1000)
    assert is_right(path.stem)


def serve_gguf(hub, tmp_path, moved=(), before=None):
    """Puts the `moved` tensors last, or `before` another. Gives the file and a byte of each."""
    hub.folder = tmp_path / "served"
    hub.folder.mkdir()
    config = streaming.DENSE | {"num_hidden_layers": 4}
    tensors = gguf_files.arranged(config, checkpoints.weights(config))
    tensors["rope_freqs.weight"] = np.ones(config["head_dim"] // 2, np.float32)
    kind = gguf.GGMLQuantizationType.Q8_0
    for key in [key for key, own in tensors.items() if own.ndim > 1]:
        tensors[key] = gguf.quantize(tensors[key].astype("f"), kind), kind
    keys = [key for key in tensors if key not in moved]
    keys.sort(key=lambda key: int(key.split(".")[1]) if "blk" in key else -1)
    place = keys.index(before) if before else len(keys)
    keys[place:place] = moved
    file = gguf_files.write(hub.folder / streaming.NAME, config, {k: tensors[k] for k in keys})
    return file, {own.name: int(own.data_offset) + 4 for own in gguf.GGUFReader(file).tensors}


def assert_refused(tmp_path):
    with pytest.raises(powerinfer2.DownloadError, match="SHA-256"):
        powerinfer2.convert(streaming.SOURCE)
    assert not list(tmp_path.glob("cache/*.pi2*"))


def is_sound(tmp_path):
    """Whether the conversion in the cache folder ends as one that nothing disturbs."""
    resumed = powerinfer2.convert(streaming.SOURCE).read_bytes()
    return resumed == powerinfer2.convert(streaming.SOURCE, tmp_path / "sound.pi2").read_bytes()


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize(
    ("tensor", "before", "flips"),
    [
        ("output_norm.weight", None, [True]),
        ("rope_freqs.weight", None, [True]),  # It is read with the header.
        # The hash passes this tensor two layers before the converter needs it.
        ("blk.3.ffn_norm.weight", "blk.1.ffn_up.weight", [False, True]),
    ],
)
def test_a_tensor_out_of_turn_is_checked(hub, tmp_path, tensor, before, flips, resumes):
    _, byte_of = serve_gguf(hub, tmp_path, [tensor], before)
    powerinfer2.convert(streaming.SOURCE, tmp_path / "sound.pi2")
    hub.corrupt_offset, hub.flips = byte_of[tensor], list(flips)
    if resumes:
        streaming.cut_off(hub, byte_of["blk.2.ffn_up.weight"])
    assert_refused(tmp_path)


@pytest.mark.parametrize("is_wrong_at_first", [False, True])
def test_a_new_start_is_judged_by_its_own_bytes(hub, tmp_path, monkeypatch, is_wrong_at_first):
    outer = ["token_embd.weight", "output_norm.weight", "output.weight"]
    _, byte_of = serve_gguf(hub, tmp_path, outer)
    monkeypatch.setattr(running_hash, "_REFETCH_SHARE", 0.2)  # A tiny model's table is that large.
    hub.corrupts, hub.corrupt_offset = is_wrong_at_first, byte_of["blk.1.ffn_up.weight"]
    streaming.cut_off(hub, byte_of["blk.3.ffn_up.weight"])
    os.truncate(*tmp_path.glob("cache/*.pi2.partial"), 0)
    hub.corrupts = not is_wrong_at_first
    if is_wrong_at_first:
        assert is_sound(tmp_path)
    else:
        assert_refused(tmp_path)


def test_a_stop_just_after_a_wrong_hash_leaves_nothing_to_publish(hub, tmp_path, monkeypatch):
    def stop_afterwards(self, finish=origin.Download.finish_staging):
        raise powerinfer2.DownloadError(f"stopped at {finish(self)}")

    hub.corrupt_offset, hub.flips = serve_gguf(hub, tmp_path)[1]["blk.1.ffn_up.weight"], [True]
    with monkeypatch.context() as first_run:
        first_run.setattr(origin.Download, "finish_staging", stop_afterwards)
        with pytest.raises(powerinfer2.DownloadError, match="stopped at False"):
            powerinfer2.convert(streaming.SOURCE)
    assert is_sound(tmp_path)


@pytest.mark.parametrize("wrong", [None, "blk.0.ffn_up.weight", "output_norm.weight"])
def test_resuming_from_the_whole_file_checks_what_had_come(hub, tmp_path, wrong):
    _, byte_of = serve_gguf(hub, tmp_path, ["output_norm.weight"])
    hub.corrupts, hub.corrupt_offset = bool(wrong), byte_of.get(wrong, 0)
    streaming.cut_off(hub, byte_of["blk.2.ffn_up.weight"])
    hub.corrupts, hub.ignores_ranges = False, True
    if wrong:
        assert_refused(tmp_path)
    assert is_sound(tmp_path)


def start_converting(*arguments):
    command = [sys.executable, "-m", "powerinfer2", "convert", "owner/name", *arguments]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0)


def stall(hub, tmp_path, *arguments):
    """A conversion whose download has got as far as `PART`, and waits for more."""
    hub.faults[SHARD] = [Cut(PART, stalls=True)]
    process = start_converting(*arguments)
    assert hub.stalled.wait(120)
    wait_until(lambda: [path.stat().st_size for path in partials(tmp_path)] == [PART])
    return process


@pytest.mark.parametrize(
    ("victim", "sent", "status", "flags"),
    [
        ("group", signal.SIGINT, 130, ["--drop-shards"]),
        ("parent", signal.SIGKILL, -signal.SIGKILL, []),
        ("child", signal.SIGKILL, 1, []),
    ],
)
def test_a_stopped_download_resumes(hub, tmp_path, is_right, victim, sent, status, flags):
    if victim == "child" and not shutil.which("pgrep"):
        pytest.skip("needs pgrep")
    with stall(hub, tmp_path, *flags) as process:
        assert main(["rm", "owner/name"]) == 1
        if victim == "child":
            os.kill(int(subprocess.check_output(["pgrep", "-P", str(process.pid)])), sent)
        else:
            os.kill(-process.pid if victim == "group" else process.pid, sent)
        # The child has the pipe too, so it ends only when both processes have.
        printed = process.communicate(timeout=120)[1]
    assert process.returncode == status
    assert "Downloading weights" in printed
    assert "Traceback" not in printed
    assert "\x1b" not in printed
    assert ("lack of memory" in printed) == (victim == "child")
    assert is_right("owner/name")
    assert hub.starts(SHARD) == [0, PART]
    assert not leftovers(tmp_path)


def test_two_processes_share_one_download(hub, folder, tmp_path):
    with stall(hub, tmp_path) as first, start_converting("--weights", "q8") as second:
        assert any("Waiting for another process" in line for line in second.stderr)
        hub.resume.set()
        for process in (first, second):
            process.communicate(timeout=120)
            assert process.returncode == 0
    assert hub.served(SHARD) == (folder / SHARD).stat().st_size
    assert not leftovers(tmp_path)


def test_what_converting_needs_stays_out_of_the_process(hub, folder, python):
    code = """
        powerinfer2.load("owner/name")
        powerinfer2.load("owner/name:latest")
        powerinfer2.load(sys.argv[1])
        try:
            powerinfer2.load("owner/name/absent.gguf")
        except powerinfer2.DownloadError:
            loaded = set(sys.modules)
            print([own for own in ("huggingface_hub", "numpy", "ssl", "tqdm") if own in loaded])
    """
    assert python(code, gguf_files.write(folder / "m.gguf")) == "[]"


def test_a_childs_warning_is_the_callers():
    with pytest.warns(powerinfer2.PowerInferWarning, match="rounded twice"):
        _delegation.run(partial(warnings.warn, "rounded twice", powerinfer2.PowerInferWarning), "")


@pytest.mark.parametrize("interpreter", ["", "/absent/python", shutil.which("true")])
def test_without_an_interpreter_the_work_is_done_in_the_process(interpreter, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", interpreter)
    _delegation.run((tmp_path / "done").touch, "touching")
    assert (tmp_path / "done").exists()
