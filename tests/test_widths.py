"""The width that `q4` and `q3` give each matrix, and what follows from it for a file's size."""

import json
import os
import sys

import checkpoints
import numpy as np
import pytest
from stored_weights import ModelFile, layout
from test_cli import cli

import powerinfer2
from powerinfer2 import _core
from powerinfer2._origins import Origin

# Wide enough for whole superblocks, so that the layouts' sizes are those of a real model.
DENSE = checkpoints.LLAMA | {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "head_dim": 32,
}
MIXTURE = DENSE | {"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2}
MIXTURE |= {"intermediate_size": 256}
SHORT_TEXT = "the sky is blue, and END is the end. " * 12


@pytest.fixture(scope="module", params=[DENSE, MIXTURE], ids=["dense", "mixture"])
def source(request, tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("widths"), request.param)


def converted(source, weights, name="model"):
    output = source.parent / f"{source.name}-{name}-{weights}.pi2"
    return powerinfer2.convert(source, output, weights=weights, calibration=SHORT_TEXT)


@pytest.fixture(scope="module")
def files(source):
    return {weights: converted(source, weights) for weights in ("q3", "q4", "q8")}


def projected_bytes(folder, weights):
    return _core.ModelFacts.project(Origin(folder, folder), "a/b", weights, None).file_bytes


def ffn_widths(header):
    return [[layout(own)["bits"] for own in layer["ffn"]["formats"]] for layer in header["layers"]]


def test_q3_narrows_only_the_ffns(files):
    for weights, least in ("q3", 3), ("q4", 4):
        header = ModelFile(files[weights]).header
        assert header["source"]["weights"] == weights
        assert np.min(ffn_widths(header)) == least
        assert sum(ffn_widths(header)[-2]) > sum(ffn_widths(header)[-3])
        assert layout(header["head"]["matrices"][0]["format"])["bits"] >= 6
        for layer in header["layers"]:
            attention = layer["qkv"]["matrices"] + layer["output"]["matrices"]
            query, key, value, output = (layout(own["format"])["bits"] for own in attention)
            assert value >= key >= query >= 4
            assert output >= query


def test_fewer_bits_give_a_smaller_file_and_a_larger_error(files):
    def logits(weights):
        with powerinfer2.load(files[weights]) as model:
            assert model.plan.weights == weights
            return model.logits(checkpoints.IDS)

    q3, q4, q8 = map(logits, files)
    q3_error, q4_error = (np.median(np.linalg.norm(own - q8, axis=1)) for own in (q3, q4))
    assert q4_error < q3_error < 2.5 * q4_error
    assert files["q3"].stat().st_size < 0.92 * files["q4"].stat().st_size


def test_the_projection_has_the_files_size(source, files):
    """It can only guess the sizes of the tokenizer and the header, and each section is exact."""
    for weights in "q3", "q4":
        assert abs(files[weights].stat().st_size - projected_bytes(source, weights)) < 16_384


LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN_30B = {"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144}
QWEN_30B |= {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
QWEN_30B |= {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}


@pytest.mark.parametrize("weights", ["q3", "q4"])
@pytest.mark.parametrize(
    ("config", "neurons", "attention_bits", "q4_bits"),
    # The bits for each column of the query, key, value and output matrices. A token reads all of a
    # dense model, so there the limit for a token is the tighter one.
    [
        (LLAMA_8B, 14336, 4096 * 4.5 + 1024 * 4.5 + 1024 * 8.5 + 4096 * 4.5, 4.5),
        (QWEN_30B, 128 * 768, 4096 * 4.5 + 512 * 4.5 + 512 * 8.5 + 4096 * 8.5, 4.7),
    ],
    ids=["dense", "mixture"],
)
def test_a_large_model_keeps_to_its_budget(
    config, neurons, attention_bits, q4_bits, weights, tmp_path
):
    """The budget is that of docs/quantization.md. The tokenizer and the routers come on top."""
    config = config | {"vocab_size": 128_000, "head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ffn_bits = q4_bits if weights == "q4" else 3.6
    layers = config["num_hidden_layers"] * (attention_bits + 3 * neurons * ffn_bits)
    budget = config["hidden_size"] * (layers + config["vocab_size"] * (8.5 + 6.3125)) / 8
    assert 0.95 * budget < projected_bytes(tmp_path, weights) < 1.01 * budget


@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity")
def test_the_file_does_not_depend_on_the_threads(source, files):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert converted(source, "q3", "alone").read_bytes() == files["q3"].read_bytes()
    finally:
        os.sched_setaffinity(0, cores)


def test_a_sparse_ffn_stays_at_4_bits_in_q3(folder):
    q3, q4 = (powerinfer2.convert(folder, weights=own, sparsity=0.5) for own in ("q3", "q4"))
    assert q3 != q4
    assert ModelFile(q3).header["layers"] == ModelFile(q4).header["layers"]
    assert np.all(np.equal(ffn_widths(ModelFile(q3).header), 4))


def test_the_command_line_takes_q3(folder):
    path = cli("convert", folder, "--weights", "q3")[0].strip()
    assert path.endswith("-q3.pi2")
    with powerinfer2.load(folder, weights="q3") as model:
        assert str(model.path) == path
        assert model.generate("the sky", max_tokens=3).stats.generated_tokens > 0
