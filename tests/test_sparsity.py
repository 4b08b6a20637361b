"""Profiles, predictors and the cold path, on small synthetic sparse models."""

import json
import shutil

import checkpoints
import numpy as np
import pytest
from synthetic import Synthetic
from test_cli import cli
from test_damaged_files import split

import powerinfer2

CONTEXT = 256
IDS = checkpoints.IDS[:66]
KINDS = {
    "shipped": Synthetic(hidden=512, layers=3, vocabulary=350),
    "trained": Synthetic(hidden=512, layers=2, vocabulary=350, predictors=False),
    "mixture": Synthetic(hidden=512, layers=2, experts=3, vocabulary=350),
}


def header(path):
    return split(path.read_bytes())[1]


def distance(a, b):
    return np.median(np.linalg.norm(a - b, axis=1) / np.linalg.norm(b, axis=1))


@pytest.fixture(scope="module", params=KINDS)
def sparse_file(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    KINDS[request.param].write(folder)
    checkpoints.tokenizer("bytes").save(str(folder / "tokenizer.json"))
    return powerinfer2.convert(folder)


@pytest.fixture(scope="module")
def held_whole(sparse_file):
    with (
        powerinfer2.load(sparse_file, mode="exact") as exact,
        powerinfer2.load(sparse_file) as auto,
    ):
        assert auto.logits(IDS).tobytes() == exact.logits(IDS).tobytes()
        return {"exact": exact.logits(IDS), "auto": auto.logits(IDS, stepwise=True)}


@pytest.fixture
def scarce(sparse_file, least_memory):
    def load(spare=0, path=sparse_file, **options):
        options["context"] = CONTEXT
        return powerinfer2.load(path, memory=least_memory(path, **options) + spare, **options)

    return load


def test_the_profile_finds_the_generators_statistics(sparse_file):
    fields = header(sparse_file)
    for layer in fields["layers"]:
        profile, experts = layer["ffn"]["profile"], layer["ffn"]["experts"]
        assert profile["firing_rate"] == pytest.approx(0.10, abs=0.025)
        assert 0.14 < profile["skew"] < 0.28
        assert profile["recall"] > 0.95
        assert profile["density"] < 0.3
        active = fields["architecture"]["active_experts"]
        assert sum(expert["usage"] for expert in experts) == pytest.approx(active)
        for expert in experts:
            densities = [cluster["density"] for cluster in expert["cold"]["clusters"]]
            assert expert["clusters"]
            assert densities == sorted(densities, reverse=True)
    rates = fields["miss_rates"]
    assert rates == sorted(rates, reverse=True)
    assert (rates[0], rates[-1]) == (1, 0)
    assert rates[5] < 0.3


def test_predictors_skip_something_and_change_little(held_whole):
    assert 0 < distance(held_whole["auto"], held_whole["exact"]) < 0.03


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("spare", [0, 1 << 20])
def test_exact_mode_is_invariant(scarce, held_whole, spare, threads):
    with scarce(spare, mode="exact", threads=threads) as model:
        for stepwise in (False, True):
            assert model.logits(IDS, stepwise=stepwise).tobytes() == held_whole["exact"].tobytes()


@pytest.mark.parametrize(("reader", "threads"), [("auto", 1), ("auto", 2), ("pread", 3)])
@pytest.mark.parametrize("bundle_reads", ["whole", "two-phase", "blocking"])
@pytest.mark.parametrize("spare", [0, 1 << 20])
def test_predicted_logits_do_not_depend_on_the_cache(
    scarce, held_whole, spare, bundle_reads, reader, threads
):
    with scarce(spare, bundle_reads=bundle_reads, reader=reader, threads=threads) as model:
        assert model.logits(IDS, stepwise=True).tobytes() == held_whole["auto"].tobytes()
        assert model.logits(IDS).tobytes() == held_whole["exact"].tobytes()


def test_predictors_save_reads(scarce):
    def per_token(mode):
        chunks = list(scarce(mode=mode).stream("the", max_tokens=30, temperature=1, seed=0))
        return chunks[-1].stats.flash_bytes - chunks[0].stats.flash_bytes

    assert 0 < per_token("auto") < 0.8 * per_token("exact")  # Small bundles merge into long reads.


def test_a_damaged_bundle_is_refused_and_the_model_recovers(
    scarce, sparse_file, held_whole, tmp_path
):
    path, good = shutil.copy(sparse_file, tmp_path / "model.pi2"), sparse_file.read_bytes()
    model = scarce(path=path)
    extent = header(path)["layers"][1]["ffn"]["experts"][0]["cold"]["clusters"][5]["data"]
    with path.open("r+b") as file:
        file.seek(extent["offset"])
        file.write(bytes(extent["bytes"]))
    with pytest.raises(powerinfer2.ModelFileError, match="checksum"):
        model.logits(IDS, stepwise=True)
    path.write_bytes(good)
    assert model.logits(IDS, stepwise=True).tobytes() == held_whole["auto"].tobytes()


def test_show_and_its_trace(sparse_file, least_memory, tmp_path):
    memory = least_memory(sparse_file, context=64, trace=True)
    out, _ = cli(
        "show", sparse_file, "--trace", tmp_path / "t", "--memory", memory, "--context", 64
    )
    recall = header(sparse_file)["layers"][0]["ffn"]["profile"]["recall"]
    assert f"{recall:.1%}" in out.partition("density")[2]
    events = [e for e in json.loads((tmp_path / "t").read_text())["traceEvents"] if e["ph"] == "X"]
    reads = [event for event in events if event["name"] == "read"]
    work = [event for event in events if event["name"] == "predict"]
    assert any(r["ts"] < w["ts"] < r["ts"] + r["dur"] for r in reads for w in work)


def test_a_layer_that_is_too_dense_gets_no_predictor(tmp_path):
    path = powerinfer2.convert(
        checkpoints.write(tmp_path, checkpoints.LLAMA | {"hidden_act": "relu"})
    )
    for layer in header(path)["layers"]:
        assert layer["ffn"]["experts"][0]["cold"]["predictor"] is None
        assert layer["ffn"]["profile"]["recall"] == 1


def test_a_lossy_threshold_silences_the_share_asked_for(folder):
    plain, errors = powerinfer2.load(folder, weights="q8").logits(IDS), []
    for sparsity in (0.1, 0.5, 0.8):
        path = powerinfer2.convert(folder, weights="q8", sparsity=sparsity)
        for layer in header(path)["layers"]:
            assert layer["ffn"]["profile"]["firing_rate"] == pytest.approx(1 - sparsity, abs=0.02)
        model = powerinfer2.load(path)
        assert model.logits(IDS).tobytes() == model.logits(IDS, stepwise=True).tobytes()
        errors.append(distance(model.logits(IDS), plain))
    assert errors == sorted(errors)
    assert errors[0] < 0.05
    assert powerinfer2.load(folder, weights="q8").logits(IDS).tobytes() == plain.tobytes()


def test_calibration_is_a_file_or_a_text(folder, tmp_path):
    def converted(calibration):
        return powerinfer2.convert(folder, sparsity=0.5, calibration=calibration).read_bytes()

    text = "the sky is blue, 0123456789\n" * 30
    (tmp_path / "text").write_text(text, "utf-16", newline="\r\n")
    assert converted(tmp_path / "text") == converted(text) != converted(None)
    with pytest.raises(powerinfer2.ArgumentError, match="at least 128"):
        converted("too\nshort")


def test_wrong_sparsities(folder, tmp_path):
    for sparsity in (-0.1, 1, float("nan")):
        with pytest.raises(powerinfer2.ArgumentError, match="between 0 and 1"):
            powerinfer2.convert(folder, sparsity=sparsity)
    relu = checkpoints.write(tmp_path / "relu", checkpoints.LLAMA | {"hidden_act": "relu"})
    with pytest.raises(powerinfer2.ArgumentError, match="sparse already"):
        powerinfer2.convert(relu, sparsity=0.5)
