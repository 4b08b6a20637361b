"""Checkpoints as they come, and conversions that go wrong."""

import json
import os
import shutil
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

import checkpoints
import numpy as np
import pytest
from safetensors.numpy import save_file

import powerinfer2


def logits(source):
    with powerinfer2.load(source) as model:
        return model.logits(checkpoints.IDS[:9]).tobytes()


def shard(folder):
    tensors, names = checkpoints.weights(checkpoints.LLAMA), ["a.safetensors", "b.safetensors"]
    places = {tensor: names[index % 2] for index, tensor in enumerate(tensors)}
    for name in names:
        mine = {
            key: value.astype(np.float32) for key, value in tensors.items() if places[key] == name
        }
        save_file(mine, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def test_the_file_stands_alone(folder, tmp_path, tiny_file, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = powerinfer2.convert(folder, "~/new földer/My Model.PI2")
    assert list(path.parent.iterdir()) == [tmp_path / "new földer" / "My Model.PI2"]
    shutil.rmtree(folder)
    assert logits("~/new földer/My Model.PI2") == logits(tiny_file)


def test_only_the_shards_in_the_index_are_read(folder, tiny_file):
    shard(folder)
    (folder / "model.safetensors").write_text("a stray file")
    config = folder / "config.json"
    config.write_text(json.dumps(checkpoints.LLAMA, indent=1), "utf-8-sig", newline="\r\n")
    assert logits(folder) == logits(tiny_file)
    (folder / "b.safetensors").unlink()
    with pytest.raises(powerinfer2.CheckpointError, match=r"b\.safetensors is missing"):
        powerinfer2.load(folder)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"hidden_size": 2**40}, "hidden size"),
        ({"num_hidden_layers": 10**9}, "layers"),
        ({"num_attention_heads": 0}, "heads"),
        ({"rope_theta": -1}, "rope"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 201}, "config.json implies"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(folder, change, complaint):
    (folder / "config.json").write_text(json.dumps(checkpoints.LLAMA | change))
    with pytest.raises(powerinfer2.CheckpointError, match=complaint):
        powerinfer2.convert(folder)


@pytest.mark.parametrize(
    ("name", "damage", "complaint"),
    [
        ("model.safetensors", lambda data: data[:-1], "should have"),
        ("model.safetensors", lambda data: struct.pack("<Q", 2**60) + data[8:], "claims a header"),
        ("model.safetensors", lambda data: data[:8] + b"[" + data[9:], "damaged header"),
        ("model.safetensors", lambda data: data[:-2] + np.float16("nan").tobytes(), "NaN"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("tokenizer.json", lambda data: data[:-9], "cannot be used"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
    ],
)
def test_a_damaged_checkpoint_leaves_nothing_behind(folder, tmp_path, name, damage, complaint):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(powerinfer2.CheckpointError, match=f"{name}.*{complaint}"):
        powerinfer2.convert(folder, tmp_path / "out" / "model.pi2")
    assert not list((tmp_path / "out").iterdir())


def test_pickles_are_never_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(powerinfer2.CheckpointError, match="pickled"):
        powerinfer2.load(folder)


def test_an_output_never_replaces_another_kind_of_file(folder):
    with pytest.raises(powerinfer2.ArgumentError, match="output"):
        powerinfer2.convert(folder, folder / "model.safetensors")


def test_a_converted_file_is_reused_until_it_is_stale_or_damaged(folder, capsys):
    path, before = powerinfer2.load(folder).path, logits(folder)
    assert capsys.readouterr().err.count("100%") == 1
    good = path.read_bytes()
    for damaged in (good[:5000], good[:5000] + b"\xff" + good[5001:]):
        path.write_bytes(damaged)
        assert logits(folder) == before
    stamp = (folder / "model.safetensors").stat().st_mtime_ns
    tensors = checkpoints.weights(checkpoints.LLAMA)
    tensors["model.norm.weight"] *= 2
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    os.utime(folder / "model.safetensors", ns=(stamp, stamp))
    assert logits(folder) != before


def test_a_killed_conversion_keeps_the_old_file_and_can_be_run_again(folder, tmp_path, python):
    output = powerinfer2.convert(folder, tmp_path / "out" / "model.pi2")
    good = output.read_bytes()
    killed_halfway = """
        def report(self, done, total):
            if done > total / 2:
                os.kill(os.getpid(), 9)
        powerinfer2._progress.ProgressBar.__call__ = report
        powerinfer2.convert(*sys.argv[1:], weights="q8")
    """
    python(killed_halfway, folder, output, status=-signal.SIGKILL)
    assert output.read_bytes() == good
    with pytest.raises(powerinfer2.ModelFileError):
        powerinfer2.load(f"{output}.partial")
    assert powerinfer2.convert(folder, output).read_bytes() == good
    assert list(output.parent.iterdir()) == [output]


def test_a_disk_that_fills(folder, tmp_path, python):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            powerinfer2.convert(*sys.argv[1:])
        except powerinfer2.StorageError as error:
            print(error)
    """
    assert "has room" in python(code, folder, tmp_path / "out" / "model.pi2")
    assert not list((tmp_path / "out").iterdir())


def test_conversions_at_once_take_turns(tmp_path, capsys):
    folder = checkpoints.write(tmp_path / "checkpoint", checkpoints.STREAMED["dense"])
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(logits, [folder] * 3))) == 1
    assert capsys.readouterr().err.count("100%") == 1
