"""The forward pass against transformers' recorded logits."""

from pathlib import Path

import checkpoints
import numpy as np
import pytest

import powerinfer2

RECORDED = np.load(Path(__file__).parent / "reference" / "logits.npz")
TOLERANCE = {"q8": 0.04, "q4": 0.33}


def errors(folder, name, weights, stepwise=False):
    """The relative error at each recorded position. Sharp attention magnifies rounding."""
    with powerinfer2.load(folder, weights=weights) as model:
        logits = model.logits(checkpoints.IDS, stepwise=stepwise)
    assert (logits.dtype, logits.shape) == (np.float32, (len(checkpoints.IDS), 350))
    expected = RECORDED[name].astype(np.float32)
    distances = np.linalg.norm(logits[checkpoints.ROWS] - expected, axis=1)
    return distances / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.parametrize("weights", TOLERANCE)
@pytest.mark.parametrize("name", checkpoints.RECORDED)
def test_logits_match(tmp_path, name, weights, stepwise):
    folder = checkpoints.write(tmp_path, checkpoints.RECORDED[name])
    relative = errors(folder, name, weights, stepwise)
    assert np.median(relative) < TOLERANCE[weights]
    assert relative.max() < 2 * TOLERANCE[weights]


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("llama", {"rope_theta": 600.0}),
        ("llama-llama3-rope", {"rope_scaling": checkpoints.LLAMA3_ROPE | {"factor": 4.0}}),
        ("granitemoe", {"num_experts_per_tok": 2}),
        ("granitemoe", {"attention_multiplier": 12**-0.5}),
    ],
)
def test_the_tolerance_would_catch_a_mistake(tmp_path, name, mistake):
    folder = checkpoints.write(tmp_path, checkpoints.RECORDED[name] | mistake)
    assert np.median(errors(folder, name, "q8")) > 1.5 * TOLERANCE["q8"]


def test_perplexity_agrees_with_the_logits(model):
    ids = checkpoints.IDS
    logits = model.logits(ids)[:-1].astype(np.float64)
    surprisal = np.logaddexp.reduce(logits, axis=1) - logits[range(len(logits)), ids[1:]]
    assert model.perplexity(ids) == pytest.approx(np.exp(surprisal.mean()), rel=1e-5)
