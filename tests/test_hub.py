"""What is fetched from the hub, and when. A local folder stands in for it."""

import fnmatch
import json
import re
import shutil
from pathlib import Path

import checkpoints
import huggingface_hub
import pytest
from safetensors.numpy import save_file

import powerinfer2
from powerinfer2 import _arguments
from powerinfer2.cli import main


@pytest.fixture
def fetched(folder, tmp_path, monkeypatch, cache):
    """Serves `folder` under any name, and lists the files that were downloaded."""
    names, snapshot = [], tmp_path / "0123abc"
    snapshot.mkdir()

    def download(repository, *, revision, allow_patterns):
        for file in folder.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                names.append(file.name)
                shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setenv("POWERINFER2_CACHE", str(tmp_path / "cache"))
    shutil.copytree(cache / "devices", tmp_path / "cache" / "devices")
    return names


def test_a_model_is_downloaded_once_under_any_spelling(folder, fetched):
    (folder / "consolidated.safetensors").touch()
    path = powerinfer2.load("owner/name").path
    assert fetched[-1] == "model.safetensors"
    assert "consolidated.safetensors" not in fetched
    fetched.clear()
    for spelling in (
        "owner/name",
        "https://huggingface.co/owner/name/tree/main",
        "hf.co/owner/name/",
    ):
        assert powerinfer2.load(spelling).path == path
    assert not fetched
    assert powerinfer2.load("owner/name", revision="refs/pr/1").path != path


def test_an_unknown_family_is_refused_before_its_weights_come(folder, fetched):
    (folder / "config.json").write_text(json.dumps(checkpoints.LLAMA | {"model_type": "mamba"}))
    with pytest.raises(powerinfer2.UnsupportedModelError, match="mamba"):
        powerinfer2.load("owner/name")
    assert "model.safetensors" not in fetched


def test_pickles_are_not_downloaded(folder, fetched):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(powerinfer2.CheckpointError, match="pickles"):
        powerinfer2.load("owner/name")
    assert "pytorch_model.bin" not in fetched


def test_the_disk_is_checked_before_the_weights_come(fetched, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=400_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(powerinfer2.StorageError, match="free some space"):
        powerinfer2.load("owner/name")
    assert "model.safetensors" not in fetched


def test_dropping_shards(folder, fetched, tmp_path, monkeypatch):
    config = checkpoints.LLAMA | {"num_hidden_layers": 6, "tie_word_embeddings": True}
    tensors = checkpoints.weights(config)
    # Layers lie across shards, as they do in published checkpoints.
    places = {name: f"{index // 7}.safetensors" for index, name in enumerate(tensors)}
    checkpoints.write(folder, config)
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    users_own = shutil.copy(folder / "3.safetensors", tmp_path / "0123abc")
    downloads, most = [], 0

    def download(repository, name, *, revision, local_dir):
        nonlocal most
        downloads.append(name)
        if downloads.count("5.safetensors") == 1 == (name == "5.safetensors"):
            raise ConnectionError("the line dropped")
        local_dir.mkdir(parents=True, exist_ok=True)
        most = max(most, 1 + len(list(local_dir.iterdir())))
        return shutil.copy(folder / name, local_dir)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(powerinfer2.DownloadError, match="the line dropped"):
        powerinfer2.convert("owner/name", drop_shards=True)
    model = powerinfer2.load("owner/name")
    assert sorted(downloads) == [f"{index}.safetensors" for index in (0, 1, 2, 4, 5, 5, 6, 7)]
    assert most <= 3
    assert list(model.path.parent.glob("owner*")) == [model.path]
    assert Path(users_own).exists()
    expected = powerinfer2.load(powerinfer2.convert(folder, drop_shards=True))
    assert model.logits([5, 6]).tobytes() == expected.logits([5, 6]).tobytes()
    assert all((folder / shard).exists() for shard in places.values())


def test_offline_with_nothing_cached(python, tmp_path):
    code = """
        try:
            powerinfer2.load("owner/absent")
        except powerinfer2.DownloadError as error:
            print(error)
    """
    assert "owner/absent" in python(code, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))


@pytest.mark.parametrize("config", [*checkpoints.STREAMED.values(), checkpoints.LLAMA])
def test_a_plan_needs_only_the_config(folder, fetched, config, capsys):
    checkpoints.write(folder, config)
    estimate = powerinfer2.make_plan("owner/name", context=256)
    assert main(["plan", "owner/name"]) == 0
    assert set(fetched) == {"config.json"}
    assert estimate.model_checksum is None
    download = re.search(r"download +(.*)", capsys.readouterr().out)[1]
    weights = (folder / "model.safetensors").stat().st_size
    assert _arguments.size("", download) == pytest.approx(weights, rel=0.05)

    assert powerinfer2.load("owner/name", plan=estimate).plan == estimate
    exact = powerinfer2.make_plan("owner/name", context=256)
    assert exact.model_checksum is not None
    assert estimate.memory == pytest.approx(exact.memory, rel=0.01)
    assert estimate.tokens_per_second == pytest.approx(exact.tokens_per_second, rel=0.01)
    with pytest.raises(powerinfer2.PlanError, match="owner/name"):
        powerinfer2.load("owner/other", plan=estimate)
