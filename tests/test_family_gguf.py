"""The families from GGUF files that are the same as those of llama.cpp's converter.

`benches/race/family_parity.py` compares with llama.cpp's logits, which takes llama.cpp itself.
"""

import functools
import re

import checkpoints
import families
import gguf
import numpy as np
import pytest
from families import gguf_layout
from families.gguf_variants import VARIANTS
from family_parity import STRETCH_ROWS, Errors
from test_import import modest_blocks

import powerinfer2

Kind = gguf.GGMLQuantizationType
# Longer than every window of the `blocks` shapes.
IDS = checkpoints.IDS[:80]
# GGUF has these families' heads or channels in another order, or constants that are computed in
# advance. Every other family gives the same bits from either source.
ROUNDED_DIFFERENTLY = ("qwen3_5", "nemotron_h", "phi4_mini")


def logits(source, name, weights="q8"):
    # A short text makes calibration quick. Gemma 4's E models cannot be calibrated at all.
    text = "a\n" * 70 if weights == "q8" and name != "gemma4_e" else None
    path = powerinfer2.convert(
        source, source.with_suffix(".pi2"), weights=weights, calibration=text
    )
    with powerinfer2.load(path) as model:
        return model.logits(IDS)


def distance(found, expected):
    return np.median(families.relative_errors(found, expected))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return functools.cache(lambda name: gguf_layout.write(folder / f"{name}.gguf", name))


@pytest.fixture(scope="module")
def gguf_logits(files):
    return functools.cache(lambda name: logits(files(name), name))


@pytest.mark.parametrize("name", VARIANTS)
def test_the_files_have_the_converters_tensors(files, name):
    assert gguf_layout.digests(files(name)) == gguf_layout.recorded()[name]["tensors"]


@pytest.mark.parametrize("name", families.NAMES)
def test_a_file_gives_what_its_checkpoint_does(tmp_path, gguf_logits, name):
    expected = logits(families.write(tmp_path / "checkpoint", name, "blocks"), name)
    if name.startswith(ROUNDED_DIFFERENTLY):
        assert distance(gguf_logits(name), expected) < families.Q8_TOLERANCE / 2
    else:
        assert np.array_equal(gguf_logits(name), expected)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in families.NAMES])
def test_fusing_tensors_or_leaving_out_the_mtp_block_changes_nothing(gguf_logits, name):
    assert np.array_equal(gguf_logits(name), gguf_logits(VARIANTS[name].family))


@pytest.mark.parametrize(
    ("name", "absent_keys"),
    [
        ("qwen3_5", ["attention.recurrent_layers"]),
        ("qwen3_5_moe", ["attention.recurrent_layers"]),
        ("gpt_oss", ["rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"]),
        ("smollm3", ["attention.rope_pattern"]),
        # The published config has no `scoring_func`, so even the newest converter omits this key.
        ("glm4_moe_lite", ["expert_gating_func"]),
    ],
)
def test_files_with_only_what_llama_cpp_needs(tmp_path, gguf_logits, name, absent_keys):
    arrays = gguf_layout.arranged(name, fuses=False)
    arrays |= {key: row[0] for key, row in arrays.items() if "ffn_gate_inp_shexp" in key}
    changes = dict.fromkeys(absent_keys)
    path = gguf_layout.write(tmp_path / "model.gguf", name, arrays, changes=changes)
    assert np.array_equal(logits(path, name), gguf_logits(name))


def test_gpt_oss_rounds_yarns_ramp_only_if_its_file_says_so(tmp_path, gguf_logits):
    def with_key(value):
        changes = {"rope.scaling.yarn_truncate": value}
        path = gguf_layout.write(tmp_path / f"{value}.gguf", "gpt_oss", changes=changes)
        return logits(path, "gpt_oss")

    unsaid = with_key(None)
    assert np.array_equal(unsaid, with_key(False))
    assert not np.array_equal(unsaid, gguf_logits("gpt_oss"))


# The first pattern that a matrix's name matches gives its type.
MIXED_TYPES = {
    "down_exps": "Q6_K",
    "_exps": "Q4_K",
    "down_shexp": "Q5_K",
    "_shexp": "Q8_0",
    "attn_k_b": "Q5_0",
    r"ffn_(gate|up|down)\.": "Q3_K",
    "attn_v|ssm_out": "Q6_K",
    "": "Q4_K",
}


def quantized(name):
    """A variant's tensors with random blocks as matrices, and the same values as floats."""
    blocks, floats, draw = gguf_layout.arranged(name), {}, np.random.default_rng(0)
    for key, values in blocks.items():
        if not isinstance(values, tuple) and values.dtype == np.float16:
            kind = Kind[next(own for part, own in MIXED_TYPES.items() if re.search(part, key))]
            pool, count = modest_blocks(kind.name), values.size // gguf.GGML_QUANT_SIZES[kind][0]
            drawn = pool[draw.integers(0, len(pool), count)].reshape(*values.shape[:-1], -1)
            blocks[key], floats[key] = (drawn, kind), gguf.dequantize(drawn, kind)
    return blocks, blocks | floats


@pytest.mark.parametrize(
    "name",
    [
        "gemma4_e",
        "gemma4_moe",
        "glm4_moe_lite-no-mtp",
        "gpt_oss",
        "nemotron_h",
        "qwen2_moe",
        "qwen3_5_moe_text",
    ],
)
def test_matrices_of_mixed_types_keep_their_blocks(tmp_path, name):
    """Rounding again would warn, which is an error here. At 4 bits it would also move the logits
    further, and at 8 it would make the file larger."""
    blocks, floats = quantized(name)
    source = gguf_layout.write(tmp_path / "blocks.gguf", name, blocks)
    expected = logits(gguf_layout.write(tmp_path / "floats.gguf", name, floats), name)
    assert distance(logits(source, name, "auto"), expected) < families.Q8_TOLERANCE
    assert source.with_suffix(".pi2").stat().st_size < 1.25 * source.stat().st_size


def test_the_comparison_with_llama_cpp_can_fail():
    draw = np.random.default_rng(0)
    exact = draw.standard_normal((4 * STRETCH_ROWS, 350))

    def rounded(error):
        return exact + error * draw.standard_normal(exact.shape)

    def match(ours, peer):
        return Errors.of(ours, peer, exact[:STRETCH_ROWS]).match

    late = np.vstack([rounded(0.02)[:-STRETCH_ROWS], rounded(0.04)[-STRETCH_ROWS:]])
    assert match(rounded(0.02), rounded(0.02))
    assert not match(rounded(0.026), rounded(0.02))
    assert not match(late, rounded(0.02))
    assert not match(rounded(0.1), rounded(0.1))
    assert not match(exact * np.nan, rounded(0.02))
