"""`weights="auto"` keeps the values of a quantized GGUF file.

The references are the `gguf` package's dequantization, and the numpy forward pass.
"""

import functools
import re
import time
import warnings

import checkpoints
import gguf
import gguf_files
import numpy as np
import numpy_forward
import pytest
from gguf_files import KEPT_TYPES
from stored_weights import ModelFile
from test_damaged_files import join, split
from test_q4 import LOGIT_TOLERANCE, error, logit_error

import powerinfer2
from powerinfer2._origins import GgufFile
from powerinfer2.cli import main

Kind = gguf.GGMLQuantizationType
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_attention_heads": 4}
DENSE, MIXTURE = checkpoints.LLAMA | SHAPE, checkpoints.MIXTRAL | SHAPE
ONE_LAYER = DENSE | {"num_hidden_layers": 1}


@functools.cache
def modest_blocks(name):
    """Random bytes, because the package cannot quantize to most types. Their weights are of the
    size of a trained model's."""
    size = gguf.GGML_QUANT_SIZES[Kind[name]][1]
    blocks = np.random.default_rng(0).integers(0, 256, (8000, size), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.square(gguf.dequantize(blocks, Kind[name])).mean(1))
    return blocks[(sizes > 0.03) & (sizes < 0.09)]


class Quantized:
    """A model whose matrices are random blocks. `type_of` gives the name of each one's type, or
    `None` for F16. All the experts of a layer are asked about under one name."""

    def __init__(self, config, type_of):
        self.config, self.floats, self.blocks, self.types = config, {}, {}, {}
        draw, type_of = np.random.default_rng(1), functools.cache(type_of)
        for key, own in checkpoints.weights(config).items():
            is_matrix = own.ndim == 2 and not key.endswith("moe.gate.weight")
            name = type_of(re.sub(r"experts\.\d+", "experts", key)) if is_matrix else None
            self.types[key] = Kind[name or "F16"]
            if name:
                pool, weights = modest_blocks(name), gguf.GGML_QUANT_SIZES[Kind[name]][0]
                own = pool[draw.integers(0, len(pool), own.size // weights)].reshape(len(own), -1)
            self.blocks[key] = own
            self.floats[key] = gguf.dequantize(own, self.types[key])

    def tensors(self):
        """Under their names in GGUF."""
        marks = {key: np.full((len(own), 1), self.types[key]) for key, own in self.blocks.items()}
        marks = gguf_files.arranged(self.config, marks)
        arranged = gguf_files.arranged(self.config, self.blocks)
        return {key: (own, Kind(marks[key].flat[0])) for key, own in arranged.items()}

    def write(self, path, **options):
        return gguf_files.write(path, self.config, self.tensors(), **options)


def in_turn(names):
    turns = iter(list(names) * 100)
    return lambda _: next(turns)


def imported(source, **options):
    return powerinfer2.convert(source, source.with_suffix(".pi2"), weights="auto", **options)


def assert_same_values(path, config, expected):
    stored = ModelFile(path).tensors(config)
    for key, values in expected.items():
        assert np.array_equal(stored[key].astype(np.float32), values), key


def stored_order(stored_gate, gate):
    """A sparse FFN's neurons are stored in order of firing. The nearest gate row tells which."""
    return (np.square(gate).sum(1) - 2 * stored_gate @ gate.T).argmin(1)


@pytest.mark.parametrize("name", KEPT_TYPES)
def test_each_type_keeps_its_values_in_the_narrowest_layout(tmp_path, name):
    model = Quantized(ONE_LAYER, lambda _: name)
    path = imported(model.write(tmp_path / "model.gguf"))
    assert_same_values(path, ONE_LAYER, model.floats)
    header = ModelFile(path).header
    layer = header["layers"][0]
    assert 8 * layer["output"]["matrices"][0]["data"]["bytes"] / 256**2 == KEPT_TYPES[name]
    assert not any(layer[part]["column_scales"] for part in ("qkv", "output", "ffn"))
    assert (header["source"]["weights"], header["miss_rates"]) == ("auto", [])
    expected = numpy_forward.logits(ONE_LAYER, model.floats, checkpoints.IDS)
    assert logit_error(path, expected) < LOGIT_TOLERANCE


@pytest.mark.parametrize("config", [DENSE, MIXTURE], ids=["dense", "mixture"])
def test_types_mix_freely(tmp_path, config):
    names, config = sorted(KEPT_TYPES, reverse=config is MIXTURE), config | {"num_hidden_layers": 3}
    model = Quantized(config, in_turn(names))
    assert len(set(model.types.values())) == len(KEPT_TYPES) + 1
    path = imported(model.write(tmp_path / "model.gguf"))
    assert_same_values(path, config, model.floats)
    expected = numpy_forward.logits(config, model.floats, checkpoints.IDS)
    for stepwise in (False, True):
        assert logit_error(path, expected, stepwise=stepwise) < 1.5 * LOGIT_TOLERANCE
    for layer in ModelFile(path).header["layers"]:
        usages = {expert["usage"] for expert in layer["ffn"]["experts"]}
        assert usages == {0.4 if "num_local_experts" in config else 1}


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        # Clusters of whole superblocks, in several runs, with a short one at the end.
        ({"intermediate_size": 66 * 256}, ["Q4_K", "Q6_K", "Q2_K"]),
        # Rows of several superblocks, and a head that is the embedding table.
        ({"hidden_size": 768, "tie_word_embeddings": True}, ["Q6_K", "Q3_K", "IQ4_XS", "Q5_K"]),
        # Nothing is a multiple of 256, and no height of attention one of 32.
        (
            {"hidden_size": 96, "intermediate_size": 160, "head_dim": 8},
            ["Q5_0", "Q8_0", "IQ4_NL", "Q4_1"],
        ),
    ],
)
def test_shapes(tmp_path, changes, names):
    model = Quantized(ONE_LAYER | changes, in_turn(names))
    path = imported(model.write(tmp_path / "model.gguf"))
    assert_same_values(path, model.config, model.floats)
    tensors = {"lm_head.weight": model.floats["model.embed_tokens.weight"]} | model.floats
    expected = numpy_forward.logits(model.config, tensors, checkpoints.IDS[:20])
    with powerinfer2.load(path) as loaded:
        found = loaded.logits(checkpoints.IDS[:20])
    assert np.median(error(found, expected, axis=1)) < 1.5 * LOGIT_TOLERANCE


def test_a_down_matrix_that_is_too_large_to_read_at_once(tmp_path):
    neurons, draw = 1 << 17, np.random.default_rng(0)
    config = ONE_LAYER | {"intermediate_size": neurons}
    tensors = Quantized(ONE_LAYER, lambda _: "Q8_0").tensors()
    pool = modest_blocks("Q8_0")
    down = pool[draw.integers(0, len(pool), 8 * neurons)].reshape(256, -1)
    assert down.nbytes > 32 << 20
    tensors["blk.0.ffn_down.weight"] = down, Kind.Q8_0
    for part in ("gate", "up"):
        tensors[f"blk.0.ffn_{part}.weight"] = np.zeros((neurons, 66), np.uint8), Kind.TQ2_0
    path = imported(gguf_files.write(tmp_path / "model.gguf", config, tensors))
    file, first = ModelFile(path), 0
    ffn = file.header["layers"][0]["ffn"]
    for cluster in ffn["experts"][0]["clusters"]:
        columns = down.reshape(256, -1, 34)[:, first // 32 :][:, : cluster["neurons"] // 32]
        expected = gguf.dequantize(columns.reshape(256, -1), Kind.Q8_0)
        assert np.array_equal(file.cluster_down(ffn, cluster, 256), expected)
        first += cluster["neurons"]
    assert first == neurons


@pytest.mark.parametrize("config", [DENSE, MIXTURE], ids=["dense", "mixture"])
def test_fused_tensors(tmp_path, config):
    model = Quantized(config, lambda key: "Q5_K" if "self_attn" in key else "Q3_K")
    tensors = model.tensors()
    for first, others, name in (
        ("attn_q.", "kv", "attn_qkv."),
        ("ffn_gate", ["up"], "ffn_gate_up"),
    ):
        for key in [key for key in tensors if first in key and "_inp" not in key]:
            keys = [key, *(re.sub(r"(?<=attn_)q|gate", other, key) for other in others)]
            kind, parts = tensors[key][1], [tensors.pop(own)[0] for own in keys]
            tensors[key.replace(first, name)] = np.concatenate(parts, int("_exps" in key)), kind
    path = imported(gguf_files.write(tmp_path / "model.gguf", config, tensors))
    assert_same_values(path, config, model.floats)


@pytest.mark.parametrize("floats", ["embed|k_proj|up_proj", "lm_head|o_proj|down_proj|gate_proj"])
def test_float_matrices_among_quantized_ones_get_8_bits(tmp_path, floats):
    model = Quantized(DENSE, lambda key: None if re.search(floats, key) else "Q4_K")
    stored = ModelFile(imported(model.write(tmp_path / "model.gguf"))).tensors(DENSE)
    for key, values in model.floats.items():
        found = error(stored[key].astype(np.float32), values)
        assert 0 < found < 0.007 if re.search(floats, key) else found == 0, key


def test_a_float_source_gets_q4(tmp_path, folder):
    for source in (folder, gguf_files.write(tmp_path / "model.gguf")):
        auto, q4 = (
            powerinfer2.convert(source, tmp_path / f"{weights}.pi2", weights=weights).read_bytes()
            for weights in ("auto", "q4")
        )
        assert auto == q4


def test_what_auto_comes_to(tmp_path):
    quantized = Quantized(ONE_LAYER, lambda _: "Q6_K").write(tmp_path / "quantized.gguf")
    for source, expected in (
        (gguf_files.write(tmp_path / "floats.gguf"), "q4"),
        (quantized, "auto"),
    ):
        origin, output = GgufFile(source, tmp_path), source.with_suffix(".pi2")
        assert powerinfer2._core.resolve_weights(origin, "auto") == expected
        assert powerinfer2._core.resolve_weights(origin, "q8") == "q8"
        job = powerinfer2._core.ConversionJob(name="model", output=output, weights="auto")
        for weights in ("auto", "q4", "q8"):
            powerinfer2.convert(source, output, weights=weights)
            assert job.is_done(origin) == (weights in ("auto", expected))


def test_the_projection_has_the_files_layouts_and_size(tmp_path, monkeypatch):
    reserved = []
    monkeypatch.setattr(GgufFile, "reserve", lambda _, size: reserved.append(size))
    source = Quantized(MIXTURE, in_turn(KEPT_TYPES)).write(tmp_path / "model.gguf")
    body, _ = split(imported(source).read_bytes())
    # Only the tokenizer's size is a guess.
    assert abs(reserved[0] - len(body)) < 30_000 < len(body) / 50


def test_experts_of_different_types_in_one_layer(tmp_path):
    config = MIXTURE | {"num_hidden_layers": 1}
    model, other = (Quantized(config, lambda _, name=name: name) for name in ("Q4_K", "Q5_0"))
    tensors = model.tensors()
    for key in [key for key in tensors if "_exps" in key]:
        stack, kind = tensors.pop(key)
        tensors |= {key.replace("_exps", f".{e}"): (own, kind) for e, own in enumerate(stack)}
    odd = "model.layers.0.block_sparse_moe.experts.3.w3.weight"
    tensors["blk.0.ffn_up.3.weight"] = other.blocks[odd], Kind.Q5_0
    with pytest.warns(powerinfer2.PowerInferWarning, match="Q4_K and Q5_0 .* cannot keep"):
        path = imported(gguf_files.write(tmp_path / "model.gguf", config, tensors))
    stored = ModelFile(path).tensors(config)
    for key, values in (model.floats | {odd: other.floats[odd]}).items():
        assert error(stored[key].astype(np.float32), values) <= 0.007 * ("w3" in key), key


def test_a_type_that_no_layout_holds(tmp_path):
    if Kind.__members__.get("NVFP4") not in gguf.quants._type_traits:
        pytest.skip("this gguf package has no such type")
    tensors = Quantized(ONE_LAYER, lambda _: "Q4_K").tensors()
    blocks = np.random.default_rng(0).integers(0, 60, (350, 4 * 36), np.uint8)
    tensors["output.weight"] = blocks, Kind.NVFP4
    with pytest.warns(powerinfer2.PowerInferWarning, match="NVFP4 .* no layout holds them"):
        path = imported(gguf_files.write(tmp_path / "model.gguf", ONE_LAYER, tensors))
    head = ModelFile(path).tensors(ONE_LAYER)["lm_head.weight"]
    assert error(head, gguf.dequantize(blocks, Kind.NVFP4)) < 0.007


@pytest.mark.parametrize(
    ("name", "formats", "gate_error", "output_error"),
    [
        ("MXFP4", "q4 q4 q4", 0, 0.12),
        ("Q8_0", "q8 q8 q8", 0, 0.01),
        ("Q6_K", "q8 q8 q8", 0.01, 0.025),
        ("Q4_K", "q4 q4 q4", 0.1, 0.16),
        ("Q3_K", "q4 q4 q4", 0.1, 0.16),
    ],
)
@pytest.mark.parametrize("sparsity", [None, 0.5], ids=["relu", "sparsity"])
def test_a_sparse_ffn_keeps_what_bundles_can_hold(
    tmp_path, name, formats, gate_error, output_error, sparsity
):
    config = ONE_LAYER | {"hidden_size": 768, "hidden_act": "silu" if sparsity else "relu"}
    model = Quantized(config, lambda _: name)
    source = model.write(tmp_path / "model.gguf", magic=None if sparsity else b"PWRI")
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        path = imported(source, sparsity=sparsity, calibration="the sky is blue\n" * 40)
    told = [own for own in notices if re.search(f"{name} .* stored one by one", str(own.message))]
    assert len(told) == (name != "Q8_0")

    file = ModelFile(path)
    ffn, stored = file.header["layers"][0]["ffn"], file.tensors(config)
    assert ffn["experts"][0]["cold"]
    assert " ".join(own if own == "q8" else next(iter(own)) for own in ffn["formats"]) == formats
    assert_same_values(path, config, {k: v for k, v in model.floats.items() if "mlp" not in k})
    gate, up, down = (f"model.layers.0.mlp.{role}_proj.weight" for role in ("gate", "up", "down"))
    order = stored_order(stored[gate], model.floats[gate])
    assert sorted(order) == list(range(512))
    assert error(stored[gate].astype(np.float32), model.floats[gate][order]) <= gate_error
    inputs = np.random.default_rng(0).standard_normal((512, 768))
    found = stored[down] @ (stored[up] * inputs[order])
    assert error(found, model.floats[down] @ (model.floats[up] * inputs)) < output_error


def test_a_transposed_down_matrix_keeps_its_blocks_in_bundles(tmp_path):
    config = ONE_LAYER | {"hidden_act": "relu"}
    model = Quantized(config, lambda _: "Q4_0")
    tensors, gate = model.tensors(), "model.layers.0.mlp.gate_proj.weight"
    columns = tensors.pop("blk.0.ffn_down.weight")[0].reshape(512, -1)
    tensors["blk.0.ffn_down_t.weight"] = columns, Kind.Q4_0
    source = gguf_files.write(tmp_path / "model.gguf", config, tensors, magic=b"PWRI")
    file = ModelFile(imported(source, calibration="the sky is blue\n" * 40))
    stored, expert = file.tensors(config), file.header["layers"][0]["ffn"]["experts"][0]
    hot = sum(cluster["neurons"] for cluster in expert["clusters"])
    cold = stored_order(stored[gate], model.floats[gate])[hot:]
    assert len(cold) > 0
    found = stored[gate.replace("gate", "down")].T[hot:]
    assert np.array_equal(found, gguf.dequantize(columns, Kind.Q4_0)[cold])


def test_calibration_on_request_adds_usage_and_changes_no_weight(tmp_path):
    model = Quantized(MIXTURE, in_turn(["Q4_K", "Q6_K"]))
    path = imported(model.write(tmp_path / "model.gguf"), calibration="the sky is blue\n" * 40)
    assert_same_values(path, MIXTURE, model.floats)
    assert ModelFile(path).header["miss_rates"]


NAN, INFINITY, HUGE = (np.float16(value).tobytes() for value in (np.nan, -np.inf, 8192))


@pytest.mark.parametrize(
    ("name", "offset", "damage", "tensor"),
    [
        ("Q4_0", 0, NAN, "output"),
        ("Q5_1", 2, INFINITY, "token_embd"),
        ("Q4_K", 0, HUGE, "blk.0.ffn_down"),
        ("Q4_K", 2, NAN, "blk.0.attn_q"),
        ("Q6_K", 208, INFINITY, "blk.0.ffn_up"),
        ("Q6_K", 208, np.float16(8000).tobytes(), "output"),
        ("IQ2_XS", 0, NAN, "blk.0.ffn_gate"),
        ("MXFP4", 0, bytes([144]), "blk.0.ffn_down"),
        ("MXFP4", 0, bytes([255]), "blk.0.attn_v"),
    ],
)
def test_a_damaged_block_is_refused_by_its_tensors_name(tmp_path, name, offset, damage, tensor):
    tensors = Quantized(ONE_LAYER, lambda _: name).tensors()
    tensors[f"{tensor}.weight"][0][-1, offset : offset + len(damage)] = list(damage)
    source = gguf_files.write(tmp_path / "model.gguf", ONE_LAYER, tensors)
    with pytest.raises(powerinfer2.CheckpointError, match=f"{tensor}.weight whose scale is NaN"):
        imported(source)
    assert list(tmp_path.iterdir()) == [source]


def test_the_ends_of_mxfp4s_range(tmp_path):
    model = Quantized(ONE_LAYER, lambda _: "MXFP4")
    head = model.blocks["lm_head.weight"]
    head[:4, 0] = [0, 103, 104, 140]
    expected = gguf.dequantize(head, Kind.MXFP4)
    assert 0 < np.abs(expected[:2, :32]).max() < 4e-7
    expected[:2, :32] = 0
    path = imported(model.write(tmp_path / "model.gguf"))
    assert_same_values(path, ONE_LAYER, {"lm_head.weight": expected})


def test_an_import_that_is_stopped_goes_on(tmp_path):
    config = MIXTURE | {"num_hidden_layers": 4}
    source = Quantized(config, in_turn(KEPT_TYPES)).write(tmp_path / "model.gguf")
    output, reports = tmp_path / "resumed.pi2", []
    job = powerinfer2._core.ConversionJob(name="model", output=output, weights="auto")

    def stop_once_saved(done, total):
        if (tmp_path / "resumed.pi2.journal").exists():
            raise KeyboardInterrupt
        # A place is saved between layers, at most every two seconds.
        if done > total / 3 and not reports:
            reports.append(done)
            time.sleep(2.1)

    with pytest.raises(KeyboardInterrupt):
        job.run(GgufFile(source, output), stop_once_saved)
    reports.clear()
    job.run(GgufFile(source, output), lambda done, total: reports.append(done / total))
    assert reports[0] > 0
    assert output.read_bytes() == imported(source).read_bytes()


def test_new_files_have_version_2_and_version_1_opens(tiny_file, tmp_path):
    data = tiny_file.read_bytes()
    assert data[8:12] == bytes([2, 0, 0, 0])
    (tmp_path / "old.pi2").write_bytes(join(*split(data), version=1))
    old, new = (powerinfer2.load(path).logits([5]) for path in (tmp_path / "old.pi2", tiny_file))
    assert old.tobytes() == new.tobytes()


def test_show_says_what_a_file_holds(tmp_path, capsys):
    model = Quantized(ONE_LAYER, lambda key: "Q6_K" if "down" in key else "Q4_K")
    main(["show", str(imported(model.write(tmp_path / "model.gguf")))])
    shown = capsys.readouterr().out
    assert "imported from Q4_K (82.9%), Q6_K (17.0%)" in shown
    assert "4-nested-minimum (361 KiB), 6-halves (106 KiB)" in shown
