"""The ReLU families against an independent numpy forward pass."""

import json

import checkpoints
import numpy as np
import numpy_forward
import pytest
from test_reference import RECORDED

import powerinfer2

RELU = checkpoints.LLAMA | {"hidden_act": "relu"}
THINKER = RELU | {
    "model_type": "smallthinker",
    "moe_num_primary_experts": 4,
    "moe_num_active_primary_experts": 2,
    "moe_ffn_hidden_size": 200,
    "moe_primary_router_apply_softmax": False,
    "rope_layout": [0, 1],
    "sliding_window_layout": [0, 1],
    "sliding_window_size": 20,
}
FAMILIES = {
    "relu-llama": RELU,
    "sparsellama": RELU
    | {"model_type": "sparsellama", "hidden_act": "fatrelu", "hidden_act_param": 0.3},
    "bamboo": RELU | {"model_type": "bamboo", "sliding_window": 70},
    "turbosparsemixtral": RELU
    | {"model_type": "turbosparsemixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "smallthinker": THINKER,
    "smallthinker-softmax": THINKER | {"moe_primary_router_apply_softmax": True},
}
TOLERANCE = 0.05


def error(folder, config, tensors, stepwise=False):
    """The median relative error, since rounding can flip a token's choice of expert or gate."""
    expected = numpy_forward.logits(config, tensors, checkpoints.IDS)
    with powerinfer2.load(folder, weights="q8", mode="exact") as model:
        logits = model.logits(checkpoints.IDS, stepwise=stepwise)
    return np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))


def test_the_numpy_pass_agrees_with_transformers_on_a_llama():
    config = checkpoints.LLAMA
    logits = numpy_forward.logits(config, checkpoints.weights(config), checkpoints.IDS)
    np.testing.assert_allclose(logits[checkpoints.ROWS], RECORDED["llama"], atol=0.01)


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match(tmp_path, name, stepwise):
    config, tensors = FAMILIES[name], checkpoints.weights(FAMILIES[name])
    assert error(checkpoints.write(tmp_path, config), config, tensors, stepwise) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("relu-llama", {"model_type": "bamboo"}),
        ("sparsellama", {"hidden_act_param": 0.6}),
        ("bamboo", {"sliding_window": 40}),
        ("smallthinker", {"rope_layout": [1, 1]}),
        ("smallthinker", {"sliding_window_layout": [0, 0]}),
        ("smallthinker", {"moe_primary_router_apply_softmax": True}),
    ],
)
def test_the_tolerance_would_catch_a_mistake(tmp_path, name, mistake):
    config, tensors = FAMILIES[name], checkpoints.weights(FAMILIES[name])
    assert error(checkpoints.write(tmp_path, config | mistake), config, tensors) > 1.3 * TOLERANCE


def test_smallthinker_as_published(tmp_path):
    config = THINKER | {"tie_word_embeddings": True}
    tensors = checkpoints.weights(config)
    published = {k: v for k, v in config.items() if k not in ("model_type", "tie_word_embeddings")}
    published["architectures"] = ["SmallThinkerForCausalLM"]
    folder = checkpoints.write(tmp_path, published, tensors=tensors)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    assert error(folder, THINKER, tensors) < TOLERANCE
    (folder / "config.json").write_text(json.dumps(published | {"moe_enable_early_router": False}))
    with pytest.raises(powerinfer2.UnsupportedModelError, match="moe_enable_early_router"):
        powerinfer2.load(folder)


@pytest.mark.parametrize(("old", "new"), [(".w3.", ".up."), ("predictor.fc1", "predictor.first")])
def test_tensors_that_are_not_understood_are_named(tmp_path, old, new):
    config = FAMILIES["turbosparsemixtral"]
    prefix = "model.layers.0.block_sparse_moe.experts.0.predictor"
    shapes = {f"{prefix}.fc1.weight": (8, 72), f"{prefix}.fc2.weight": (200, 8)}
    tensors = checkpoints.weights(config) | {k: np.ones(v, np.float16) for k, v in shapes.items()}
    renamed = {name.replace(old, new): value for name, value in tensors.items()}
    with pytest.raises(powerinfer2.UnsupportedModelError, match=f"not understood.*{new}"):
        powerinfer2.convert(checkpoints.write(tmp_path, config, tensors=renamed))


@pytest.mark.parametrize(("name", "early"), [("smallthinker", True), ("turbosparsemixtral", False)])
def test_an_early_router_starts_its_reads_before_attention(tmp_path, least_memory, name, early):
    config = FAMILIES[name] | checkpoints.WIDE | {"num_hidden_layers": 2}
    config |= {"intermediate_size": 1000, "moe_ffn_hidden_size": 1000}
    path, options = powerinfer2.convert(checkpoints.write(tmp_path, config)), {"context": 64}
    options |= {"mode": "exact", "trace": True}
    model = powerinfer2.load(path, memory=least_memory(path, **options), **options)
    model.take_trace()
    model.logits([7], stepwise=True)
    events = json.loads(model.take_trace())["traceEvents"]
    read, attention = (
        min(e["ts"] for e in events if e["name"] == n) for n in ("read", "attention")
    )
    assert (read < attention) == early
