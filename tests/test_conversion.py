"""Checkpoints as they come, and conversions that go wrong."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

import checkpoints
import numpy as np
import pytest
from safetensors.numpy import save_file
from test_damaged_files import leaves

import powerinfer2
from powerinfer2._origins import Origin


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
        ({"rope_scaling": {"type": "longrope"}}, "original_max_position_embeddings"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"model_type": None, "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"model_type": None}, "lacks both `model_type` and `architectures`"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, "rope differs"),
        ({"is_causal": False}, "is_causal"),
        ({"mlp_bias": True}, "mlp_bias"),
        (checkpoints.OPT | {"do_layer_norm_before": False}, "OPT-350m"),
        (checkpoints.FALCON | {"alibi": True}, "alibi"),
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_small_files_as_editors_save_them(folder, tiny_file, encoding):
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent=1, ensure_ascii=False)
        file.write_text(text, encoding, newline="\r\n")
    assert logits(folder) == logits(tiny_file)
    (folder / "config.json").write_text(
        json.dumps(checkpoints.LLAMA)[:-1] + ', "by": "é"}', "cp1252"
    )
    with pytest.raises(powerinfer2.CheckpointError, match=r"config\.json is not UTF-8"):
        powerinfer2.load(folder)


@pytest.mark.parametrize(
    "name", ["llama-yarn-tuned", "qwen2", "qwen3_moe-mixed", "opt", "falcon-grouped-relu"]
)
@pytest.mark.filterwarnings("ignore:.*tensors are not understood")  # As with fewer layers.
def test_any_value_in_a_config_converts_or_is_refused(tmp_path, name):
    config, draw = checkpoints.RECORDED[name], random.Random(0)
    folder = checkpoints.write(tmp_path / "checkpoint", config)
    values = [0, 1, 3, -1, 2**31, 2**63, 1e30, 0.5, None, True, "", [], [9], {}]
    for _ in range(60):
        changed = json.loads(json.dumps(config))
        node, key = draw.choice(list(leaves(changed)))
        node[key] = draw.choice(values)
        (folder / "config.json").write_text(json.dumps(changed))
        with contextlib.suppress(powerinfer2.CheckpointError, powerinfer2.ArgumentError):
            powerinfer2.convert(
                folder, tmp_path / "model.pi2", weights="q8", calibration="a\n" * 70
            )


def test_opts_older_tokenizer_files(tmp_path):
    folder, text = checkpoints.write(tmp_path, checkpoints.OPT), "the sky</s> is blue, é"
    expected = powerinfer2.load(folder).tokenize(text)
    checkpoints.tokenizer("bytes").model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    model = powerinfer2.load(folder)
    assert (model.tokenize(text), model.detokenize(expected)) == (expected, text)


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


SLOW_THEN_KILLED = """
    import time
    def report(self, done, total):
        if done > total / 4 and not hasattr(self, "slept"):
            self.slept = time.sleep(2.1)  # Its work is saved only every so often.
        if done > 0.8 * total:
            os.kill(os.getpid(), 9)
    powerinfer2._progress.ProgressBar.__call__ = report
    powerinfer2.convert(*sys.argv[1:])
"""


@pytest.mark.parametrize("spoiled", [None, "journal", "partial", "source"])
def test_a_killed_conversion_resumes(tmp_path, python, monkeypatch, spoiled):
    config = checkpoints.RECORDED["qwen3_moe"] | {"num_hidden_layers": 8}
    folder, output = (
        checkpoints.write(tmp_path / "checkpoint", config),
        tmp_path / "out" / "model.pi2",
    )
    python(SLOW_THEN_KILLED, folder, output, status=-signal.SIGKILL)
    if spoiled == "source":
        (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 900.0}))
    elif spoiled:
        os.truncate(f"{output}.{spoiled}", 9000)
    reports = []
    monkeypatch.setattr(
        powerinfer2._progress.ProgressBar, "__call__", lambda _, *own: reports.append(own)
    )
    resumed = powerinfer2.convert(folder, output).read_bytes()
    assert (reports[0][0] > reports[0][1] / 4) == (spoiled is None)
    assert list(output.parent.iterdir()) == [output]
    assert resumed == powerinfer2.convert(folder, output).read_bytes()


class DroppedShards(Origin):
    """Stands for a download with `drop_shards`. It fails the first time that `flaky` is fetched."""

    drops_shards, version = True, "a commit"

    def __init__(self, path, output, flaky=None):
        super().__init__(path, output)
        self.flaky, self.fetched, self.here = flaky, [], set()

    def fetch(self, shard):
        if shard == self.flaky:
            self.flaky = None
            raise ConnectionError
        self.fetched += [] if shard in self.here else [shard]
        self.here.add(shard)
        return super().fetch(shard)

    def release(self, shard):
        self.here.discard(shard)

    def convert(self):
        job = powerinfer2._core.ConversionJob(name="model", output=self.output, weights="q4")
        job.run(self, lambda *_: None)
        return self.output


def write_in_shards(folder, config, tensors):
    """One for each layer, one for the head, and one for the rest."""
    checkpoints.write(folder, config, tensors=tensors)
    places = {name: re.match(r"lm_head|(model\.layers\.\d)?", name)[0] + ".st" for name in tensors}
    for place in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == place}, folder / place)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.mark.parametrize("share", [0.02, 0.3, 0.6, 0.9])
def test_a_damaged_partial_file_is_started_again(tmp_path, share):
    config, output = checkpoints.MIXTRAL, tmp_path / "model.pi2"
    folder = write_in_shards(tmp_path / "checkpoint", config, checkpoints.weights(config))
    expected = DroppedShards(folder, tmp_path / "whole.pi2").convert().read_bytes()
    origin = DroppedShards(folder, output, flaky="model.layers.1.st")
    with pytest.raises(ConnectionError):
        origin.convert()
    with open(f"{output}.partial", "r+b") as partial:  # noqa: PTH123
        partial.seek(int(share * partial.seek(0, os.SEEK_END)) // 4096 * 4096)
        partial.write(bytes(4096))
    with pytest.warns(powerinfer2.PowerInferWarning, match="damaged, so it is started again"):
        assert origin.convert().read_bytes() == expected
    assert origin.fetched.count("model.layers.0.st") == 2


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_tied_head_in_a_dropped_shard_is_compared_once(tmp_path, is_copy):
    tensors = checkpoints.weights(checkpoints.LLAMA)
    if is_copy:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    expected = logits(checkpoints.write(tmp_path / "untied", tensors=tensors))
    config = checkpoints.LLAMA | {"tie_word_embeddings": True}
    folder = write_in_shards(tmp_path / "tied", config, tensors)
    origin = DroppedShards(folder, tmp_path / "model.pi2", flaky="model.layers.1.st")
    with pytest.raises(ConnectionError):
        origin.convert()
    assert logits(origin.convert()) == expected
    assert len(origin.fetched) == len(set(origin.fetched)) == 4
    assert (powerinfer2._core.read_header(origin.output).embedding_bytes is None) == is_copy


def test_a_disk_that_is_too_full_is_found_beforehand(folder, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(powerinfer2.StorageError, match=r"needs about .* has 98 KiB free"):
        powerinfer2.convert(folder, tmp_path / "out" / "model.pi2")
    assert not list((tmp_path / "out").iterdir())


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
