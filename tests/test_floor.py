"""At the least memory the mixers and the head stream from flash too, and no answer changes.

`test_sparsity.py` checks the same for models with predictors.
"""

import shutil

import checkpoints
import families
import pytest
from stateful import SAMPLING, converted, load, outcome, words
from test_damaged_files import flipped, leaves, split
from test_sparse_families import FAMILIES as SPARSE_FAMILIES

import powerinfer2
from powerinfer2 import _core
from powerinfer2.cli import main

# The tokens fill the context, so the KV cache takes every page that weights could have kept.
CONTEXT = 64
IDS = words("floor", CONTEXT)


def results(model):
    prefill, decode = model.logits(IDS), model.logits(IDS[:4], stepwise=True)
    return prefill.tobytes(), decode.tobytes(), outcome(model.generate(IDS[:-6], **SAMPLING))


@pytest.fixture
def compare(least_memory):
    def assert_same_at_the_floor(path, **options):
        options |= {"context": CONTEXT, "threads": 2, "speculate": False}
        floor = least_memory(path, **options)
        with load(path, memory="1GiB", **options) as ample:
            expected = results(ample)
        with load(path, memory=floor, **options) as scarce:
            assert results(scarce) == expected

    return assert_same_at_the_floor


@pytest.mark.parametrize("name", families.NAMES)
def test_every_family(cache, compare, name):
    compare(converted(cache, name))


@pytest.mark.parametrize("name", [*SPARSE_FAMILIES, "opt", "falcon-grouped-relu"])
def test_every_sparse_family(tmp_path, compare, name):
    folder = checkpoints.write(tmp_path, (SPARSE_FAMILIES | checkpoints.RECORDED)[name])
    compare(powerinfer2.convert(folder, tmp_path / "model.pi2", weights="q8"), mode="exact")


def test_a_dense_model_reads_its_trunk_as_well_as_its_clusters(tmp_path, least_memory):
    config = checkpoints.LLAMA | {"hidden_size": 512, "head_dim": 128, "num_hidden_layers": 4}
    path = powerinfer2.convert(checkpoints.write(tmp_path, config), weights="q8")
    header, options = _core.read_header(path), {"context": CONTEXT, "speculate": False}
    with load(path, memory=least_memory(path, threads=1, **options), **options) as model:
        first, *_, last = chunks = list(model.stream(IDS[:-6], **SAMPLING))
    read = (last.stats.flash_bytes - first.stats.flash_bytes) / (len(chunks) - 1)
    assert read > header.cluster_bytes + 0.5 * header.trunk_bytes
    assert header.fixed_bytes < 0.05 * header.trunk_bytes


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("part", ["mixer", "head"])
def test_a_damaged_byte_of_the_trunk(streamed_file, least_memory, tmp_path, part, is_loaded):
    path, good = shutil.copy(streamed_file, tmp_path / "model.pi2"), streamed_file.read_bytes()
    header = split(good)[1]
    owner = header["head"] if part == "head" else header["layers"][2] | {"ffn": None}
    extents = (node for node, key in leaves(owner) if key == "crc")
    matrix = max(extents, key=lambda extent: extent["bytes"])
    damaged = flipped(good, matrix["offset"] + matrix["bytes"] // 2)
    options = {"context": CONTEXT, "memory": least_memory(path, context=CONTEXT, threads=1)}
    if not is_loaded:
        path.write_bytes(damaged)
        with pytest.raises(powerinfer2.ModelFileError, match="checksum"):
            load(path, **options).logits(IDS)
        return
    with load(path, **options) as model:
        expected = model.logits(IDS).tobytes()
        path.write_bytes(damaged)
        with pytest.raises(powerinfer2.ModelFileError, match="checksum"):
            model.logits(IDS)
        path.write_bytes(good)
        assert model.logits(IDS).tobytes() == expected


def test_plan_and_show_name_the_trunk(streamed_file, least_memory, capsys):
    floor = least_memory(streamed_file, context=CONTEXT)
    flags = ["--context", str(CONTEXT), "--memory", str(floor)]
    assert main(["plan", str(streamed_file), *flags]) == 0
    report, chart = capsys.readouterr().out.split("Decode speed against memory\n")
    assert "% of the mixers and the head" in report
    assert "100% of the mixers" not in report
    assert chart.splitlines()[0].endswith("<- this plan")
    assert main(["show", str(streamed_file)]) == 0
    assert "the last to leave RAM" in capsys.readouterr().out
