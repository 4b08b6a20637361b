"""What release 0.1.0 wrote or offered goes on working. Fix the code, and never the recordings."""

import json
import os
import shutil
import zlib
from dataclasses import replace

import checkpoints
import numpy as np
import pytest

import powerinfer2

pytest.register_assert_rewrite("release")

from release import pinned, use_command_line, use_library, use_server  # noqa: E402
from release.use_command_line import command  # noqa: E402

RECORDED = json.loads((pinned.FOLDER / "recorded.json").read_text())
FILES = {label: pinned.CACHE / model["file"] for label, model in RECORDED["models"].items()}
ROUNDS_AS_RECORDED = pinned.arithmetic() == RECORDED["arithmetic"]


def assert_logits_as_recorded(model, label):
    with np.load(pinned.FOLDER / "logits.npz") as recorded:
        for way, rows in pinned.logits(model).items():
            expected = recorded[f"{label} {way}"]
            # Elsewhere, a last bit of a sine can move an 8-bit activation by a whole step.
            errors = np.linalg.norm(rows - expected, axis=1) / np.linalg.norm(expected, axis=1)
            assert np.median(errors) < 0.03
            if ROUNDS_AS_RECORDED:
                assert rows.tobytes() == expected.tobytes()


@pytest.fixture
def old_cache(cache, tmp_path, monkeypatch):
    """A copy of the release's cache folder, with this device's profile added, and no network."""
    folder = shutil.copytree(pinned.CACHE, tmp_path / "cache")
    shutil.copytree(cache / "devices", folder / "devices", dirs_exist_ok=True)
    monkeypatch.setenv("POWERINFER2_CACHE", str(folder))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return folder


@pytest.mark.parametrize("label", FILES)
def test_a_file_gives_the_same_ids_and_logits(label):
    with powerinfer2.load(FILES[label], context=pinned.CONTEXT) as model:
        assert pinned.token_ids(model) == RECORDED["models"][label]["ids"]
        assert_logits_as_recorded(model, label)


@pytest.mark.skipif(not ROUNDS_AS_RECORDED, reason="other rounding may draw another token")
@pytest.mark.parametrize("label", FILES)
def test_a_seed_gives_the_same_answer(label):
    with powerinfer2.load(FILES[label], context=pinned.CONTEXT) as model:
        assert pinned.answers(model) == RECORDED["models"][label]["answers"]


@pytest.mark.parametrize("memory", ["least", "whole"])
@pytest.mark.parametrize("label", ["dense-q4", "mixture-q8", "sparse-q4"])
def test_a_saved_plan_is_followed(label, memory, tmp_path):
    """Only the device's name and the core's number are changed, to those of this device."""
    here = powerinfer2.make_plan(FILES[label], cores=1)
    saved = json.loads((pinned.FOLDER / "plans" / f"{label}.{memory}.json").read_text())
    saved |= {name: getattr(here, name) for name in ("device", "prefill_cores", "decode_cores")}
    (tmp_path / "plan.json").write_text(json.dumps(saved))
    with powerinfer2.load(FILES[label], plan=tmp_path / "plan.json") as model:
        assert (model.runtime.memory, model.runtime.context) == (saved["memory"], saved["context"])
        assert_logits_as_recorded(model, label)
        stats = model.generate(pinned.TEXT, max_tokens=4).stats
    if memory == "whole":
        assert stats.flash_bytes == 0


def test_a_plan_that_held_a_large_model_whole_still_does(tmp_path):
    """The release's plans lack the room for a request, which is less than this model's FFN."""
    config = checkpoints.LLAMA | {"hidden_size": 512, "intermediate_size": 8000}
    config |= {"tie_word_embeddings": True}
    path = powerinfer2.convert(checkpoints.write(tmp_path, config), weights="q8")
    plan = powerinfer2.make_plan(path, context=256)
    assert plan.staging_bytes == 0
    plan = replace(plan, memory=plan.memory - (9 << 20))
    with powerinfer2.load(path, plan=replace(plan, includes_request_room=False)) as model:
        assert model.generate("the", max_tokens=4).stats.flash_bytes == 0
    with powerinfer2.load(path, plan=plan) as model:
        assert model.runtime.most_memory <= plan.memory


def test_a_saved_profile_is_planned_for():
    saved = json.loads((pinned.FOLDER / "device.json").read_text())
    plan = powerinfer2.make_plan(FILES["sparse-q4"], device=pinned.FOLDER / "device.json")
    assert plan.device == saved["name"]
    assert plan.cores <= {core for kind in saved["classes"] for core in kind["cores"]}


@pytest.mark.parametrize("label", FILES)
def test_a_cached_hub_model_is_found_offline(old_cache, label):
    source, path = pinned.SOURCES[label], old_cache / FILES[label].name
    options = {"weights": source.weights} if source.weights != "q4" else {}
    with powerinfer2.load(source.name, revision=source.revision, **options) as model:
        assert model.path == path
    assert path.read_bytes() == FILES[label].read_bytes()


def test_a_local_checkpoint_keeps_its_name_in_the_cache(old_cache, folder):
    """The name has a checksum of the folder's path, so it cannot be recorded."""
    stem = f"{folder.name}-{zlib.crc32(os.fsencode(folder.resolve())):08x}"
    assert powerinfer2.convert(folder, weights="q8") == old_cache / f"{stem}-q8.pi2"
    assert powerinfer2.convert(folder, sparsity=0.5) == old_cache / f"{stem}-q4-sparsity-0.5.pi2"
    shutil.copy(FILES["dense-q4"], old_cache / f"{stem}-q4.pi2")
    command(f"verify '{folder}'")
    command(f"rm '{folder}' --weights q4")
    assert not (old_cache / f"{stem}-q4.pi2").exists()


def test_the_cache_is_listed_verified_and_emptied(old_cache):
    unfinished = old_cache / "example--large-q4.pi2"
    shard = old_cache / f"{unfinished.name}.download" / "commit-0123" / "1.safetensors"
    shard.parent.mkdir(parents=True)
    for leftover in (shard, *(unfinished.with_suffix(s) for s in (".pi2.partial", ".pi2.journal"))):
        leftover.write_bytes(bytes(100))
    listed = {row["path"]: row for row in json.loads(command("list --json"))}
    row = listed.pop(str(unfinished))
    assert (row["weights"], row["bytes"]) == ("unfinished", 300)
    assert len(listed) == len(FILES)
    for label, source in pinned.SOURCES.items():
        row = listed[str(old_cache / FILES[label].name)]
        assert (row["model"], row["weights"]) == (source.name, source.weights)
        assert row["bytes"] == FILES[label].stat().st_size
        assert FILES[label].stem in command("list")
        command(f"verify {FILES[label].stem}")

    command("rm example/sparse example/dense example/mixture-GGUF/f16/mixture.gguf")
    left = {path.name for path in old_cache.glob("*.pi2")}
    assert left == {FILES["dense-q8"].name, FILES["mixture-q8"].name}
    command(f"rm {FILES['dense-q8'].stem} {FILES['mixture-q8'].stem} {unfinished.stem}")
    assert not list(old_cache.glob("example*"))


def test_every_parameter_keeps_its_name_and_its_place():
    current = pinned.signatures()
    for name, old in RECORDED["signatures"].items():
        new = current[name]
        assert new["positional"][: len(old["positional"])] == old["positional"], name
        assert set(old["keyword"]) <= {*new["positional"], *new["keyword"]}, name


def test_a_program_for_the_library(old_cache, folder, tmp_path):
    use_library.run(FILES["dense-q4"], FILES["sparse-q4"], folder, tmp_path)


def test_a_script_for_the_command_line(old_cache, folder, tmp_path):
    use_command_line.run(FILES["dense-q4"], folder, tmp_path)


def test_a_client_of_the_server(old_cache):
    use_server.run(FILES["dense-q4"])
