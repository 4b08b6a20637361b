"""The families of `families` against transformers' recorded logits, on synthetic checkpoints."""

import json
import re
from pathlib import Path

import checkpoints
import families
import numpy as np
import pytest
from families import PATCHED_ROWS, Q8_TOLERANCE, relative_errors
from families.drops import DROPS
from families.phi3 import SHORT_CONTEXT

import powerinfer2
from powerinfer2 import _arguments
from powerinfer2.cli import main

RECORDED = np.load(Path(__file__).parent / "reference" / "families.npz")
# Random weights magnify 4-bit rounding: simulated in torch, it gives errors of 0.18 to 0.29.
Q4_TOLERANCE = 0.4
# The published text models' parameters in billions, as transformers counts them from the configs.
BILLIONS = {
    "lfm2": 1.17,
    "lfm2_moe": 8.47,
    "qwen3_5": 26.9,
    "qwen3_5_moe": 34.66,
    "qwen3_5_moe_text": 34.66,
    "gemma4_moe": 25.23,
    "gemma4_dense": 30.7,
    "gemma4_e": 7.46,
    "gpt_oss": 20.91,
    "gpt_oss_bf16": 20.91,
    "nemotron_h": 31.58,
    "glm4_moe_lite": 29.94,
    "granite": 8.17,
    "smollm3": 3.08,
    "phi3": 3.82,
    "phi4_mini": 3.84,
    "olmoe": 6.92,
    "qwen2_moe": 14.32,
}


def logits(folder, weights="q8", *, stepwise=False, ids=checkpoints.IDS, context=256):
    """The rows that were recorded."""
    with powerinfer2.load(folder, weights=weights, mode="exact", context=context) as model:
        rows = model.logits(ids, stepwise=stepwise)
    assert (rows.dtype, rows.shape) == (np.float32, (len(ids), 350))
    return rows[checkpoints.ROWS]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives a family's folder, which is written, and so converted, only once."""
    root = tmp_path_factory.mktemp("families")
    return lambda name: root / name if (root / name).exists() else families.write(root / name, name)


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.parametrize("name", families.NAMES)
def test_logits_match(checkpoint, name, stepwise):
    errors = relative_errors(logits(checkpoint(name), stepwise=stepwise), RECORDED[name])
    assert np.median(errors) < Q8_TOLERANCE
    # Rounding can flip a token's choice of expert, which shows in that token's row and little else.
    flips = 3 if any("experts" in tensor for tensor in families.tensors(name)) else 0
    assert np.sum(errors < 2 * Q8_TOLERANCE) >= len(errors) - flips, errors


@pytest.mark.parametrize("name", families.NAMES)
def test_logits_are_near_in_q4(checkpoint, name):
    assert np.median(relative_errors(logits(checkpoint(name), "q4"), RECORDED[name])) < Q4_TOLERANCE


def test_longrope_takes_its_short_factors_in_a_short_context(checkpoint):
    ids = checkpoints.IDS[:SHORT_CONTEXT]
    rows = logits(checkpoint("phi4_mini"), ids=ids, context=SHORT_CONTEXT)
    assert np.median(relative_errors(rows, RECORDED["short factors"])) < Q8_TOLERANCE
    assert np.median(relative_errors(rows, RECORDED["phi4_mini"][: len(rows)])) > 1.5 * Q8_TOLERANCE


@pytest.mark.parametrize(
    ("name", "feature"), [(name, key) for name in DROPS for key in DROPS[name]]
)
def test_dropping_a_feature_from_the_checkpoint_breaks_the_match(tmp_path, name, feature):
    drop = DROPS[name][feature]
    folder = families.write(tmp_path, name, changes=drop.changes, edit=drop.edit)
    assert np.median(relative_errors(logits(folder), RECORDED[name])) > 1.5 * Q8_TOLERANCE


@pytest.mark.parametrize("recording", [key for key in RECORDED if ": " in key])
def test_dropping_a_feature_from_transformers_breaks_the_match(checkpoint, recording):
    name = recording.partition(": ")[0]
    rows = logits(checkpoint(name))[PATCHED_ROWS]
    assert np.median(relative_errors(rows, RECORDED[name][PATCHED_ROWS])) < Q8_TOLERANCE
    assert np.median(relative_errors(rows, RECORDED[recording])) > 1.5 * Q8_TOLERANCE


@pytest.mark.parametrize("name", families.NAMES)
def test_an_unknown_tensor_is_refused(tmp_path, name):
    def add(tensors):
        first_layer = next(key for key in tensors if ".layers.0." in key).partition(".0.")[0]
        tensors[f"{first_layer}.0.novel_scale.weight"] = np.ones(8, np.float32)

    with pytest.raises(powerinfer2.UnsupportedModelError, match="novel_scale"):
        powerinfer2.convert(families.write(tmp_path, name, edit=add))


@pytest.mark.parametrize("name", families.NAMES)
def test_a_plan_needs_only_the_published_config(tmp_path, capsys, name):
    (tmp_path / "config.json").write_text(json.dumps(families.PUBLISHED[name]))
    options = ["--weights", "q4", "--memory", "8GiB", "--context", "512"]
    assert main(["plan", str(tmp_path), *options]) == 0
    printed = capsys.readouterr().out
    assert "from the config alone" in printed
    file_bytes = _arguments.size("", re.search(r" in \S+, (.*)", printed)[1])
    # Most weights take 4.5 bits. Embeddings, heads and routers may take more.
    assert 4.2 < 8 * file_bytes / (BILLIONS[name] * 1e9) < 6.5
