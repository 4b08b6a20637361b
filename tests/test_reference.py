"""The forward pass against transformers' recorded logits."""

from pathlib import Path

import checkpoints
import numpy as np
import pytest

import powerinfer2

RECORDED = np.load(Path(__file__).parent / "reference" / "logits.npz")
Q8_TOLERANCE = 0.04
# Random weights magnify 4-bit rounding, each family's by its own factor. These bounds are a tenth
# above the errors that were measured. `test_q4.py` takes the rounding out, and so is far stricter.
Q4_TOLERANCES = {
    **{"llama": 0.32, "llama-tied-mha": 0.27, "llama-llama3-rope": 0.27, "llama-linear-rope": 0.3},
    **{"llama-biases": 0.09, "llama-yarn": 0.3, "llama-yarn-tuned": 0.27, "mistral": 0.31},
    **{"granitemoe": 0.09, "mixtral": 0.25, "qwen3_moe": 0.26, "qwen3_moe-mixed": 0.21},
    **{"qwen2": 0.14, "qwen3": 0.24, "opt": 0.13},
    **{"falcon": 0.14, "falcon-grouped-relu": 0.13, "falcon-serial": 0.17},
}


def errors(folder, name, weights, stepwise=False):
    """The relative error at each recorded position. Sharp attention magnifies rounding."""
    with powerinfer2.load(folder, weights=weights, mode="exact") as model:
        logits = model.logits(checkpoints.IDS, stepwise=stepwise)
    assert (logits.dtype, logits.shape) == (np.float32, (len(checkpoints.IDS), 350))
    expected = RECORDED[name].astype(np.float32)
    distances = np.linalg.norm(logits[checkpoints.ROWS] - expected, axis=1)
    return distances / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("weights", ["q8", "q4"])
@pytest.mark.parametrize("name", checkpoints.RECORDED)
def test_logits_match(tmp_path, name, weights):
    folder = checkpoints.write(tmp_path, checkpoints.RECORDED[name])
    tolerance = Q8_TOLERANCE if weights == "q8" else Q4_TOLERANCES[name]
    for stepwise in (False, True):
        relative = errors(folder, name, weights, stepwise)
        assert np.median(relative) < tolerance
        # Rounding can flip a token's choice of expert.
        assert np.sort(relative)[-2 if "moe" in name or "mixtral" in name else -1] < 2 * tolerance


def test_other_names_for_the_same_tensors(tmp_path):
    def logits(name, tensors):
        folder = checkpoints.write(
            tmp_path / str(len(list(tmp_path.iterdir()))),
            checkpoints.RECORDED[name],
            tensors=tensors,
        )
        return powerinfer2.load(folder).logits(checkpoints.IDS[:9]).tobytes()

    tensors = checkpoints.weights(checkpoints.OPT)
    bare = {name.removeprefix("model."): value for name, value in tensors.items()}
    assert logits("opt", bare) == logits("opt", tensors)

    tensors = checkpoints.weights(checkpoints.MIXTRAL)
    fused = {
        n.replace("block_sparse_moe", "mlp"): w for n, w in tensors.items() if "experts" not in n
    }
    for layer in ("model.layers.0", "model.layers.1"):
        gate, down, up = (
            np.stack(
                [tensors[f"{layer}.block_sparse_moe.experts.{e}.w{i}.weight"] for e in range(5)]
            )
            for i in (1, 2, 3)
        )
        fused[f"{layer}.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
        fused[f"{layer}.mlp.experts.down_proj"] = down
    assert logits("mixtral", fused) == logits("mixtral", tensors)


@pytest.mark.parametrize("name", ["opt", "falcon-grouped-relu"])
def test_relu_models_with_no_up_take_the_sparse_path(tmp_path, least_memory, name):
    config = checkpoints.RECORDED[name] | {
        "hidden_size": 384,
        "ffn_dim": 2000,
        "ffn_hidden_size": 2000,
    }
    tensors, random = checkpoints.weights(config), np.random.RandomState(0)
    for first in [key for key in tensors if key.endswith(("fc1.weight", "h_to_4h.weight"))]:
        low_rank = random.standard_normal((2000, 20)) @ random.standard_normal((20, 384))
        tensors[first] = (low_rank / (20 * 384) ** 0.5).astype(np.float16)
        tensors[first.replace("weight", "bias")] = random.normal(-1.8, 0.8, 2000).astype(np.float16)
    path, ids = (
        powerinfer2.convert(checkpoints.write(tmp_path, config, tensors=tensors)),
        checkpoints.IDS,
    )
    whole = powerinfer2.load(path)
    audit, exact, predicted = (
        whole.audit_predictors(ids),
        whole.logits(ids),
        whole.logits(ids, stepwise=True),
    )
    assert audit.recall > 0.9
    assert audit.density < 0.4
    assert (
        np.median(np.linalg.norm(predicted - exact, axis=1) / np.linalg.norm(exact, axis=1)) < 0.1
    )
    for reads in ("whole", "two-phase"):
        options = {"context": 256, "bundle_reads": reads}
        scarce = powerinfer2.load(path, memory=least_memory(path, **options), **options)
        assert scarce.logits(ids, stepwise=True).tobytes() == predicted.tobytes()


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("llama", {"rope_theta": 600.0}),
        ("llama-llama3-rope", {"rope_scaling": checkpoints.LLAMA3_ROPE | {"factor": 4.0}}),
        ("granitemoe", {"num_experts_per_tok": 2}),
        ("granitemoe", {"attention_multiplier": 12**-0.5}),
        ("llama-yarn", {"rope_scaling": checkpoints.YARN | {"attention_factor": 1.0}}),
        ("llama-yarn", {"rope_scaling": checkpoints.YARN | {"beta_slow": 0.3}}),
        ("mistral", {"sliding_window": 40}),
        ("mixtral", {"num_experts_per_tok": 3}),
        ("qwen2", {"max_window_layers": 2}),
        ("qwen2", {"model_type": "llama"}),
        ("qwen3", {"model_type": "llama"}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("opt", {"enable_bias": False}),
        ("falcon", {"rope_theta": 700.0}),
        ("falcon-grouped-relu", {"bias": False}),
        ("falcon-grouped-relu", {"activation": "gelu"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tensors are not understood")
def test_the_tolerance_would_catch_a_mistake(tmp_path, name, mistake):
    config = checkpoints.RECORDED[name]
    folder = checkpoints.write(tmp_path, config | mistake, tensors=checkpoints.weights(config))
    assert np.median(errors(folder, name, "q8")) > 1.5 * Q8_TOLERANCE


def test_perplexity_agrees_with_the_logits(model):
    ids = checkpoints.IDS
    logits = model.logits(ids)[:-1].astype(np.float64)
    surprisal = np.logaddexp.reduce(logits, axis=1) - logits[range(len(logits)), ids[1:]]
    assert model.perplexity(ids) == pytest.approx(np.exp(surprisal.mean()), rel=1e-5)
