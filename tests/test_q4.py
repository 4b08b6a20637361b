"""The 4-bit path in two halves, so that neither check has to allow for the other's rounding.

The converter must store weights that are close to the checkpoint's, and the engine must compute
what a plain forward pass does with exactly those stored weights.
"""

import checkpoints
import numpy as np
import numpy_forward
import pytest
from stored_weights import ModelFile, layout
from test_damaged_files import join, split

import powerinfer2

CONFIGS = {
    "dense": checkpoints.LLAMA | {"intermediate_size": 300},
    "mixture": checkpoints.MIXTRAL,
}
# The best 16 fixed levels leave 9.7% of a normal variable. A scale for each block does better,
# although the converter accepts larger errors in the weights where they cancel in the outputs.
WEIGHT_TOLERANCE = 0.093
# What is left is the rounding of activations to 8 bits, and of the KV cache to 16.
LOGIT_TOLERANCE = 0.03


@pytest.fixture(scope="module", params=CONFIGS)
def config(request):
    return CONFIGS[request.param]


@pytest.fixture(scope="module")
def path(config, tmp_path_factory):
    folder = checkpoints.write(tmp_path_factory.mktemp("q4"), config)
    return powerinfer2.convert(folder, weights="q4")


@pytest.fixture(scope="module")
def q3_path(config, tmp_path_factory):
    folder = checkpoints.write(tmp_path_factory.mktemp("q3"), config)
    return powerinfer2.convert(folder, weights="q3")


def error(found, expected, axis=None):
    expected = expected.astype(np.float64)
    return np.linalg.norm(found - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


def logit_error(path, expected, **options):
    """The median over the positions. At a few, rounding flips the choice of an expert."""
    with powerinfer2.load(path) as model:
        return np.median(error(model.logits(checkpoints.IDS, **options), expected, axis=1))


def test_the_stored_weights_are_close_to_the_checkpoints(config, path):
    original, stored = checkpoints.weights(config), ModelFile(path).tensors(config)
    assert stored.keys() == original.keys()
    roles = (
        ("gate_proj", "up_proj", "down_proj") if config is CONFIGS["dense"] else ("w1", "w3", "w2")
    )
    inputs = np.random.RandomState(0).standard_normal((config["hidden_size"], 500))

    def swiglu(tensors, gate_name):
        gate, up, down = (tensors[gate_name.replace(roles[0], role)] for role in roles)
        return down @ (gate @ inputs / (1 + np.exp(-gate @ inputs)) * (up @ inputs))

    for name in original:
        if not any(role in name for role in roles):
            assert error(stored[name], original[name]) < WEIGHT_TOLERANCE, name
        elif roles[0] in name:
            # Neurons are reordered and rescaled, so an FFN is compared by its outputs. Each of its
            # three matrices adds its own error, and SiLU steepens the gate's.
            assert error(swiglu(stored, name), swiglu(original, name)) < 1.74 * WEIGHT_TOLERANCE


@pytest.mark.parametrize("stepwise", [False, True])
def test_the_engine_computes_with_the_stored_weights(config, path, q3_path, stepwise):
    for file in path, q3_path:
        expected = numpy_forward.logits(config, ModelFile(file).tensors(config), checkpoints.IDS)
        assert logit_error(file, expected, stepwise=stepwise) < LOGIT_TOLERANCE


@pytest.mark.parametrize("role", range(3), ids=["gate", "up", "down"])
def test_the_tolerance_would_catch_two_codes_swapped_in_one_matrix(config, q3_path, role, tmp_path):
    """In `q3`, every FFN matrix of these models is narrow enough to have a table."""
    expected = numpy_forward.logits(config, ModelFile(q3_path).tensors(config), checkpoints.IDS)
    body, header = split(q3_path.read_bytes())
    stored = layout(header["layers"][0]["ffn"]["formats"][role])
    table, code = stored["table"], 3 * 2 ** stored["bits"] // 4
    table[code - 1], table[code] = table[code], table[code - 1]
    (tmp_path / "wrong.pi2").write_bytes(join(body, header))
    assert logit_error(tmp_path / "wrong.pi2", expected) > LOGIT_TOLERANCE
