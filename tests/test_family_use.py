"""The commands, the memory ceiling, the GPU and bad files, with each kind of block."""

import dataclasses
import json
import random
import re
import sys
from pathlib import Path

import checkpoints
import devices
import families
import hybrid
import numpy as np
import pytest
import schemas
from families.family import ABSENT, text_config
from families.gpt_oss import FP4_MAGNITUDES
from families.weights import save
from stateful import CONTEXT, NAMES, converted
from test_damaged_files import PREAMBLE, join, leaves, split

import powerinfer2
from powerinfer2 import _arguments
from powerinfer2.cli import main

IDS = checkpoints.IDS[:60]
BLOCKS = {
    "lfm2_moe": "convolution",
    "qwen3_5_moe": "delta net",
    "nemotron_h": "Mamba-2",
    "gemma4_moe": "windowed attention",
    "gemma4_e": "windowed attention",
    "gpt_oss": "windowed attention",
    "glm4_moe_lite": "latent attention",
}
every_kind = pytest.mark.parametrize("name", NAMES)


@pytest.fixture
def path(cache, name):
    return converted(cache, name)


def logits(source, **options):
    with powerinfer2.load(source, threads=1, **options) as model:
        return model.logits(IDS)


@every_kind
def test_show_plan_and_verify(path, name, tmp_path, capsys):
    assert main(["show", str(path)]) == 0
    assert BLOCKS[name] in capsys.readouterr().out
    assert main(["plan", str(path), "--context", "1024", "-o", str(tmp_path / "plan.json")]) == 0
    with powerinfer2.load(path, plan=tmp_path / "plan.json") as model:
        assert model.logits(IDS).tobytes() == logits(path).tobytes()
    assert main(["verify", str(path)]) == 0


@every_kind
def test_verify_covers_every_kind_of_section(path, tmp_path, capsys):
    good = path.read_bytes()

    def extents(node, keys=()):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if key == "crc" and node["bytes"]:
                yield keys, node
            elif isinstance(value, dict | list):
                yield from extents(value, (*keys, key) if isinstance(key, str) else keys)

    for keys, extent in dict(extents(split(good)[1])).items():
        damaged = bytearray(good)
        damaged[extent["offset"] + extent["bytes"] - 1] ^= 0x10
        (tmp_path / "model.pi2").write_bytes(damaged)
        assert main(["verify", str(tmp_path / "model.pi2")]) != 0, keys
        assert "checksum" in capsys.readouterr().err


def test_the_kv_cache_of_gemma_4_26b(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(families.PUBLISHED["gemma4_moe"]))
    assert main(["plan", str(tmp_path), "--memory", "4GiB", "--context", "8192"]) == 0
    size = re.search(r"KV cache .*; (.*) when full", capsys.readouterr().out)[1]
    # In f16, 25 windows of 1,024 tokens take 200 MiB, and the 5 global layers 160 MiB.
    assert 360 << 20 <= _arguments.size("", size) <= 500 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_e"])
def test_checkpoints_and_samples_stay_within_the_minimum(
    cache, name, least_memory, python, tmp_path
):
    code = """
        sys.path.append(sys.argv[3])
        from schemas import resident_bytes

        open("/proc/self/clear_refs", "w").write("5")
        before = resident_bytes("VmRSS:")
        options = {"context": 1024, "threads": 1, "prompt_cache": sys.argv[4]}
        model = powerinfer2.load(sys.argv[1], memory=int(sys.argv[2]), **options)
        model.generate([7] * 1020, max_tokens=4)
        model.batch([[token] * 3 for token in range(10, 80)], max_tokens=2)
        model.sample([8] * 70, 16, temperature=1, seed=0, max_tokens=3)
        print(resident_bytes("VmHWM:") - before)
    """
    path = converted(cache, name, "blocks")
    memory = least_memory(path, context=CONTEXT, threads=1)
    assert int(python(code, path, memory, Path(schemas.__file__).parent, tmp_path)) <= memory


class TestOnTheGpu:
    pytestmark = hybrid.needs_adapter

    @every_kind
    def test_all_that_has_a_shader(self, path):
        layers = tuple(range(len(split(path.read_bytes())[1]["layers"])))
        with hybrid.load(path, context=CONTEXT, attention=layers, head=True) as model:
            rows = model.logits(IDS[:20])
            assert model.logits(IDS[:4], stepwise=True).tobytes() == rows[:4].tobytes()
        assert 0 < np.median(families.relative_errors(rows, logits(path)[:20])) < 0.025

    @every_kind
    def test_the_planner_uses_it_even_if_the_ffn_has_no_shader(self, path):
        assert powerinfer2.make_plan(path, gpu_memory=hybrid.AMPLE).gpu.attention


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("name", ["gemma4_moe", "gpt_oss", "nemotron_h"])
def test_a_full_size_plan_for_a_gpu_that_takes_no_clusters(tmp_path, python, name):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        plan = powerinfer2.make_plan(sys.argv[1], gpu_memory="8GiB", device=sys.argv[2])
        print(any(plan.gpu.clusters), bool(plan.gpu.attention), plan.gpu.head)
    """
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(families.PUBLISHED[name]))
    device = dataclasses.replace(devices.random_device(random.Random(0)), gpu=devices.Gpu())
    profile = devices.saved(device, tmp_path / "model")
    assert python(code, tmp_path / "model", profile) == "False True True"


@pytest.mark.filterwarnings("ignore:.*beyond 65504")
@every_kind
def test_absurd_headers_under_a_valid_checksum(path, name, tmp_path):
    good, draw, refused = path.read_bytes(), random.Random(name), 0
    version = PREAMBLE.unpack_from(good)[1]
    (tmp_path / "model.pi2").write_bytes(join(*split(good), version))
    powerinfer2.load(tmp_path / "model.pi2").close()
    for _ in range(40):
        body, header = split(good)
        layer = draw.choice(header["layers"])
        shallow = {key: value for key, value in layer.items() if isinstance(value, dict)}
        parts = [header["architecture"], layer, *shallow.values(), *[layer.get("mixer")] * 6]
        node, key = draw.choice(
            list(leaves(draw.choice([p for p in parts if isinstance(p, dict)])))
        )
        node[key] = draw.choice([0, 1, 3, 32, 4096, -1, 2**31, 2**40, 2**64 - 1, 1e38, None])
        (tmp_path / "model.pi2").write_bytes(join(body, header, version))
        try:
            with powerinfer2.load(tmp_path / "model.pi2", threads=1) as model:
                model.generate("the", max_tokens=2)
        except (powerinfer2.ModelFileError, powerinfer2.ContextError):
            refused += 1
    assert refused > 20  # Some values are valid, such as another window.


@every_kind
def test_absurd_configs(tmp_path, name):
    folder, draw, refused = families.write(tmp_path / "source", name), random.Random(name), 0
    good = (folder / "config.json").read_text()
    for _ in range(6):
        config = json.loads(good)
        sizes = [leaf for leaf in leaves(text_config(config)) if type(leaf[0][leaf[1]]) is int]
        node, key = draw.choice(sizes)
        node[key] = draw.choice([0, -1, node[key] + 1, 2**31, 2**63])
        (folder / "config.json").write_text(json.dumps(config))
        try:
            with powerinfer2.load(folder, weights="q8", threads=1) as model:
                model.generate("the", max_tokens=2)
        except (powerinfer2.CheckpointError, powerinfer2.UnsupportedModelError):
            refused += 1
    assert refused > 1


def test_mxfp4_scales_in_another_shard(tmp_path):
    whole, sharded = (families.write(tmp_path / own, "gpt_oss") for own in ("whole", "sharded"))
    tensors = families.tensors("gpt_oss")
    places = {
        key: f"model-0000{1 + key.endswith('_scales')}-of-00002.safetensors" for key in tensors
    }
    (sharded / "model.safetensors").unlink()
    for shard in set(places.values()):
        save({key: tensors[key] for key in tensors if places[key] == shard}, sharded / shard)
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert logits(sharded).tobytes() == logits(whole).tobytes()


def test_mxfp4_values_are_kept(tmp_path):
    """Doubling a block's codes and halving its scale keeps its values, and only those."""

    def small_codes(tensors):
        for key in (key for key in tensors if key.endswith("_blocks")):
            tensors[key] &= 0xBB

    def doubled_codes(tensors):
        small_codes(tensors)
        twice = np.searchsorted(FP4_MAGNITUDES, 2 * FP4_MAGNITUDES[:4]).astype(np.uint8)
        for key in (key for key in tensors if key.endswith("_blocks")):
            codes = tensors[key]
            tensors[key] = codes & 0x88 | twice[codes & 3] | twice[codes >> 4 & 3] << 4
            tensors[key.removesuffix("blocks") + "scales"] -= 1

    small, doubled = (
        powerinfer2.convert(families.write(tmp_path / edit.__name__, "gpt_oss", edit=edit))
        for edit in (small_codes, doubled_codes)
    )
    assert logits(small).tobytes() == logits(doubled).tobytes()
    for layer in split(small.read_bytes())[1]["layers"]:
        for matrix in layer["ffn"]["formats"]:
            assert matrix["q4"] == [*(2 * FP4_MAGNITUDES), *(-2 * FP4_MAGNITUDES)]


def test_gemma4_unified_has_the_dense_text_model(tmp_path):
    def other_embedders(tensors):
        del tensors["model.vision_tower.patch_embedder.input_proj.weight"]
        for module in ("vision_embedder.patch_dense", "embed_audio.embedding_projection"):
            tensors[f"model.{module}.weight"] = np.ones((8, 8), np.float16)

    absent = dict.fromkeys(["hidden_size_per_layer_input", "enable_moe_block"], ABSENT)
    changes = absent | {"model_type": "gemma4_unified_text"}
    folder = families.write(tmp_path / "12b", "gemma4_dense", changes=changes, edit=other_embedders)
    config = json.loads((folder / "config.json").read_text())
    config["model_type"] = "gemma4_unified"
    config["architectures"] = ["Gemma4UnifiedForConditionalGeneration"]
    (folder / "config.json").write_text(json.dumps(config))
    dense = families.write(tmp_path / "dense", "gemma4_dense")
    assert logits(folder, weights="q8").tobytes() == logits(dense, weights="q8").tobytes()
