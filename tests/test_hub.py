"""What is fetched from the hub, and when. A server on loopback stands in for it."""

import json
import re
import shutil
from pathlib import Path

import checkpoints
import fake_hub
import gguf_files
import numpy as np
import pytest
from fake_hub import Cut
from safetensors.numpy import save_file

import powerinfer2
from powerinfer2 import _arguments
from powerinfer2._hub import download
from powerinfer2.cli import main


@pytest.fixture
def hub(folder, tmp_path, monkeypatch, cache):
    yield from fake_hub.standing_in(folder, tmp_path, monkeypatch, cache)


def test_a_model_is_downloaded_once_under_any_spelling(folder, hub):
    (folder / "consolidated.safetensors").touch()
    path = powerinfer2.load("owner/name").path
    assert hub.names()[-1] == "model.safetensors"
    assert "consolidated.safetensors" not in hub.names()
    hub.transfers.clear()
    for spelling in (
        "owner/name",
        "https://huggingface.co/owner/name/tree/main",
        "hf.co/owner/name/",
    ):
        assert powerinfer2.load(spelling).path == path
    assert not hub.names()
    assert powerinfer2.load("owner/name", revision="refs/pr/1").path != path


def test_an_unknown_family_is_refused_before_its_weights_come(folder, hub):
    (folder / "config.json").write_text(json.dumps(checkpoints.LLAMA | {"model_type": "mamba"}))
    with pytest.raises(powerinfer2.UnsupportedModelError, match="mamba"):
        powerinfer2.load("owner/name")
    assert "model.safetensors" not in hub.names()


def test_pickles_are_not_downloaded(folder, hub):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    for use in (powerinfer2.load, powerinfer2.make_plan):
        with pytest.raises(powerinfer2.CheckpointError, match=r"pickles.*safetensors"):
            use("owner/name")
    assert "pytorch_model.bin" not in hub.names()


def test_the_disk_is_checked_before_the_weights_come(hub, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=400_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(powerinfer2.StorageError, match="free some space"):
        powerinfer2.load("owner/name")
    assert "model.safetensors" not in hub.names()


def test_dropping_shards(folder, hub, tmp_path, monkeypatch):
    config = checkpoints.LLAMA | {"num_hidden_layers": 6, "tie_word_embeddings": True}
    tensors = checkpoints.weights(config)
    # Layers lie across shards, as they do in published checkpoints.
    places = {name: f"{index // 7}.safetensors" for index, name in enumerate(tensors)}
    checkpoints.write(folder, config)
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    snapshot = tmp_path / "hub" / "models--owner--name" / "snapshots" / hub.commit
    snapshot.mkdir(parents=True)
    users_own = shutil.copy(folder / "3.safetensors", snapshot)
    most, complete = 0, download.complete

    def counting(remote, partial, title):
        nonlocal most
        complete(remote, partial, title)
        held = [path for path in (tmp_path / "cache").glob("*.download/**/*") if path.is_file()]
        most = max(most, len(held))

    monkeypatch.setattr(download, "complete", counting)
    hub.faults["5.safetensors"] = [Cut(1000), 503, 503]
    with pytest.raises(powerinfer2.DownloadError, match="503"):
        powerinfer2.convert("owner/name", drop_shards=True)
    model = powerinfer2.load("owner/name")
    downloads = [name for name in hub.names() if name.endswith(".safetensors")]
    assert sorted(downloads) == [f"{index}.safetensors" for index in (0, 1, 2, 4, 5, 5, 6, 7)]
    assert hub.starts("5.safetensors") == [0, 1000]
    assert 0 < most <= 3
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
def test_a_plan_needs_only_the_config(folder, hub, config, capsys):
    checkpoints.write(folder, config)
    estimate = powerinfer2.make_plan("owner/name", context=256)
    assert main(["plan", "owner/name"]) == 0
    assert set(hub.names()) == {"config.json"}
    assert estimate.model_checksum is None
    quoted = re.search(r"download +(.*)", capsys.readouterr().out)[1]
    weights = (folder / "model.safetensors").stat().st_size
    assert _arguments.size("", quoted) == pytest.approx(weights, rel=0.05)

    assert powerinfer2.load("owner/name", plan=estimate).plan == estimate
    exact = powerinfer2.make_plan("owner/name", context=256)
    assert exact.model_checksum is not None
    assert estimate.memory == pytest.approx(exact.memory, rel=0.01)
    assert estimate.tokens_per_second == pytest.approx(exact.tokens_per_second, rel=0.01)
    with pytest.raises(powerinfer2.PlanError, match="owner/name"):
        powerinfer2.load("owner/other", plan=estimate)


def test_a_folder_with_only_a_config_gets_the_same_estimate(folder, hub, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(folder / "config.json", tmp_path / "bare")
    local, remote = (powerinfer2.make_plan(own, context=256) for own in (tmp_path / "bare", "a/b"))
    assert (local.model, local.model_checksum) == ("bare", None)
    assert (local.memory, local.tokens_per_second) == (remote.memory, remote.tokens_per_second)
    assert main(["plan", str(tmp_path / "bare")]) == 0


@pytest.mark.parametrize("has_config", [True, False])
def test_an_adapter_is_refused_by_name(folder, hub, has_config):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    if not has_config:
        (folder / "config.json").unlink()
    for use in (powerinfer2.load, powerinfer2.make_plan):
        with pytest.raises(powerinfer2.UnsupportedModelError, match=r"LoRA adapter.*merge"):
            use("owner/name")
    assert not hub.names()


def test_a_repository_without_a_config(folder, hub):
    (folder / "config.json").unlink()
    with pytest.raises(powerinfer2.CheckpointError, match=r"owner/name/FILE\.gguf"):
        powerinfer2.load("owner/name")


def test_a_gated_model_names_both_ways_to_log_in(hub):
    hub.is_gated = True
    with pytest.raises(powerinfer2.DownloadError, match=r"hf auth login.*huggingface-cli login"):
        powerinfer2.load("owner/name")


def test_a_plan_reads_only_a_gguf_files_header(folder, hub, tmp_path):
    config = checkpoints.STREAMED["dense"]
    tensors = gguf_files.arranged(config, checkpoints.weights(config))
    # It comes last, so that reading up to it would take the whole file.
    tensors["rope_freqs.weight"] = np.ones(config["head_dim"] // 2, np.float32)
    size = gguf_files.write(folder / "m.gguf", config, tensors=tensors).stat().st_size
    assert powerinfer2.make_plan("owner/name/m.gguf").model_checksum is None
    assert max(hub.starts("m.gguf")) > size - 4096
    assert hub.served("m.gguf") < 100_000 < size / 20
    assert not list(tmp_path.glob("hub/models--*"))
