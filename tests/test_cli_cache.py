"""`pull` and `rm`, which conversion a command takes, and what a model is called."""

import argparse
import json
import shutil
import zlib
from pathlib import Path

import checkpoints
import fake_hub
import gguf_files
import huggingface_hub
import pytest

import powerinfer2
from powerinfer2._arguments import spell_size
from powerinfer2.cli import flags, main

pytestmark = pytest.mark.filterwarnings("ignore::powerinfer2.PowerInferWarning")

COMMIT = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def folder(tmp_path):
    """Smaller than the usual one, since these tests convert it many times."""
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
    return checkpoints.write(tmp_path / "checkpoint", checkpoints.LLAMA | shape)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch, cache):
    yield from fake_hub.standing_in(folder, tmp_path, monkeypatch, cache)


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main([*map(str, arguments)]) == status
        return capsys.readouterr()

    return run


def listed(command):
    return [line.split()[-1] for line in command("list").out.splitlines()]


def test_pull_converts_only_what_is_new(hub, command):
    printed = command("pull", "owner/name", "--weights", "q8")
    path = Path(printed.out.strip())
    assert printed.err.endswith("powerinfer2 run owner/name --weights q8\n")
    stamp = path.stat().st_mtime_ns
    for name in ("owner/name", path.stem):
        assert command("pull", name).out == printed.out
    assert path.stat().st_mtime_ns == stamp
    assert hub.names().count("model.safetensors") == 1

    config = json.loads((hub.folder / "config.json").read_text()) | {"max_position_embeddings": 300}
    (hub.folder / "config.json").write_text(json.dumps(config))
    hub.commit = "b" * 40
    assert "up to 512 tokens" in command("show", "owner/name").out
    command("pull", "owner/name")
    assert "up to 300 tokens" in command("show", "owner/name").out
    assert listed(command) == ["owner--name-q8"]
    assert "already converted" in command("pull", path, status=1).err


def test_pull_takes_a_tag_and_repairs_damage(hub, command):
    gguf_files.write(hub.folder / "m-F16.gguf")
    path = Path(command("pull", "owner/name:F16").out.strip())
    good = path.read_bytes()
    hub.transfers.clear()
    command("pull", "owner/name:F16")
    assert hub.served("m-F16.gguf") < (hub.folder / "m-F16.gguf").stat().st_size
    path.write_bytes(good[:4096] + bytes(4096) + good[8192:])
    command("pull", "owner/name:F16")
    assert path.read_bytes() == good


@pytest.mark.parametrize("is_local", [True, False])
def test_commands_take_the_conversion_that_exists(hub, folder, command, monkeypatch, is_local):
    source = folder if is_local else "owner/name"
    command("pull", source, "--weights", "q3")
    only = listed(command)
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert " in q3" in command("show", source).out
        assert " in q3" in command("plan", source).out
        assert "Using the q3 conversion" in command("run", source, "a", "--max-tokens", 1).err
        assert "-q3.pi2 is intact" in command("verify", source).out
    assert listed(command) == only

    command("convert", source, "--weights", "q8")
    assert " in q8" in command("show", source).out
    assert powerinfer2.load(source, weights=None).path.name.endswith("-q8.pi2")
    assert powerinfer2.load(source).path.name.endswith("-q4.pi2")
    shown = command("show", source)
    assert " in q4" in shown.out
    assert not shown.err


def test_a_draft_keeps_its_own_conversion(hub, folder, command):
    command("pull", folder, "--weights", "q8")
    command("pull", "owner/name", "--weights", "q3")
    before = listed(command)
    command("run", folder, "a", "--draft", "owner/name", "--max-tokens", 1)
    assert listed(command) == before


def test_rm_says_what_the_download_still_takes(hub, folder, tmp_path, command):
    download = tmp_path / "hub" / "models--owner--name"
    path = Path(command("pull", "owner/name").out.strip())
    size = sum(file.stat().st_size for file in [*download.glob("blobs/*"), download / "refs/main"])
    notice = f"the download of owner/name still takes {spell_size(size)} in {download};"
    assert notice in command("rm", "owner/name").err
    path.write_bytes(b"damaged")
    assert notice in command("rm", path.stem).err

    command("pull", folder)
    assert "download" not in command("rm", folder).err.replace(str(tmp_path), "")
    command("pull", "owner/name")
    shutil.rmtree(download)
    assert "download" not in command("rm", "owner/name").err


def test_a_folder_in_the_hubs_cache_is_called_by_its_repository(hub, folder, tmp_path, command):
    root = tmp_path / "hub" / "models--owner--name"
    snapshot = shutil.copytree(folder, root / "snapshots" / COMMIT)
    path = Path(command("pull", snapshot).out.strip())
    checksum = f"{zlib.crc32(bytes(snapshot)):08x}"
    assert listed(command) == [f"owner--name-{checksum}-q4"]
    for shown in (command("show", snapshot), command("plan", snapshot), command("list", "--json")):
        assert "owner/name" in shown.out
        assert COMMIT not in shown.out + shown.err

    released = path.rename(path.with_name(f"{COMMIT}-{checksum}-q4.pi2"))
    assert powerinfer2.load(snapshot).path == released

    (root / "blobs").mkdir()
    (snapshot / "m.gguf").symlink_to(gguf_files.write(root / "blobs" / COMMIT))
    names = {snapshot: "owner/name", snapshot / "m.gguf": "m.gguf", "a/b:Q8_0": "a/b:Q8_0"}
    for source, name in names.items():
        assert flags.model_name(argparse.Namespace(model=str(source))) == name
