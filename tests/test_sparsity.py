"""Profiles, predictors and the cold path, on small synthetic sparse models."""

import json
import random
import shutil
import sys
from itertools import pairwise

import checkpoints
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from synthetic import Synthetic
from test_cli import cli
from test_damaged_files import join, leaves, split

import powerinfer2

CONTEXT = 256
IDS = checkpoints.IDS[:66]
KINDS = {
    "shipped": Synthetic(hidden=512, layers=4, vocabulary=350),
    "trained": Synthetic(hidden=512, layers=4, vocabulary=350, predictors=False),
    "mixture": Synthetic(hidden=512, layers=2, experts=3, vocabulary=350),
}


def header(path):
    return split(path.read_bytes())[1]


def distance(a, b):
    return np.median(np.linalg.norm(a - b, axis=1) / np.linalg.norm(b, axis=1))


@pytest.fixture(scope="module", params=KINDS)
def sparse_file(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return powerinfer2.convert(checkpoints.write_synthetic(folder, KINDS[request.param]))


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
            assert all(a > b - 0.01 for a, b in pairwise(densities))
            assert densities[0] > 10 * densities[-1]
        assert any(expert["clusters"] for expert in experts)
    rates = fields["miss_rates"]
    assert rates == sorted(rates, reverse=True)
    assert (rates[0], rates[-1]) == (1, 0)
    assert rates[5] < 0.35


def test_an_audit_on_other_tokens_agrees_with_the_profile(sparse_file, scarce):
    profiles = [layer["ffn"]["profile"] for layer in header(sparse_file)["layers"]]
    audit = powerinfer2.load(sparse_file).audit_predictors(IDS)
    assert audit == scarce().audit_predictors(IDS)
    assert 0.93 < audit.recall < 1
    assert audit.density == pytest.approx(np.mean([p["density"] for p in profiles]), abs=0.03)
    with pytest.raises(powerinfer2.ArgumentError, match="no predictors"):
        powerinfer2.load(sparse_file, mode="exact").audit_predictors(IDS)


@pytest.mark.parametrize("spoil", [np.zeros_like, np.flipud])
def test_a_useless_shipped_predictor_is_replaced(tmp_path, spoil):
    checkpoints.write_synthetic(tmp_path, Synthetic(hidden=512, layers=1, vocabulary=350))
    shard = tmp_path / "model-predictor-0.safetensors"
    save_file({k: spoil(v).copy() if "fc2" in k else v for k, v in load_file(shard).items()}, shard)
    path = powerinfer2.convert(tmp_path)
    assert not header(path)["layers"][0]["ffn"]["experts"][0]["cold"]["predictor"]["shipped"]
    assert powerinfer2.load(path).audit_predictors(IDS).recall > 0.93


def test_persistence_is_that_of_the_text(tmp_path):
    checkpoints.write_synthetic(tmp_path, Synthetic(hidden=512, layers=1, vocabulary=350))
    letters = np.random.RandomState(0).choice(list(map(chr, range(33, 127))), 1024)

    def persistence(text):
        path = powerinfer2.convert(tmp_path, calibration="".join(text) + "\n")
        return header(path)["layers"][0]["ffn"]["profile"]["persistence"]

    assert persistence(letters) < 0.05
    assert persistence(np.repeat(letters[:512], 2)) == pytest.approx(0.5, abs=0.08)


def test_absurd_values_in_a_sparse_header(sparse_file, least_memory, tmp_path):
    good, draw, path = sparse_file.read_bytes(), random.Random(0), tmp_path / "model.pi2"
    memory, refused = least_memory(sparse_file, context=64), 0
    for _ in range(60):
        body, fields = split(good)
        ffn = draw.choice(fields["layers"])["ffn"]
        cold = draw.choice(ffn["experts"])["cold"]
        node, key = draw.choice(
            list(leaves(draw.choice([ffn["profile"], cold, cold["predictor"]])))
        )
        node[key] = draw.choice([0, 1, 32, 96, 4096, -1, 2**40, 2**64 - 1, 1e38, None, True])
        path.write_bytes(join(body, fields))
        try:
            powerinfer2.load(path, memory=memory, context=64).generate("the", max_tokens=3)
        except powerinfer2.ModelFileError:
            refused += 1
    assert refused > 30


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_ceiling_holds(sparse_file, least_memory, python):
    code = """
        def status(key):
            return int(open("/proc/self/status").read().partition(key)[2].split()[0]) << 10

        before = status("VmRSS:")
        model = powerinfer2.load(sys.argv[1], memory=int(sys.argv[2]), context=256)
        for seed in range(3):
            answer = model.generate("0123456789" * 9, temperature=1, seed=seed)
        assert answer.stats.flash_bytes > 0
        print(status("VmHWM:") - before)
    """
    memory = least_memory(sparse_file, context=256)
    assert int(python(code, sparse_file, memory)) <= memory


def test_predictors_skip_something_and_change_little(held_whole):
    assert 0 < distance(held_whole["auto"], held_whole["exact"]) < 0.03


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("spare", [0, 1 << 20])
def test_exact_mode_is_invariant(scarce, held_whole, spare, threads):
    with scarce(spare, mode="exact", threads=threads) as model:
        for stepwise in (False, True):
            assert model.logits(IDS, stepwise=stepwise).tobytes() == held_whole["exact"].tobytes()


# Every value meets every value of each other argument.
@pytest.mark.parametrize(
    ("bundle_reads", "reader", "threads", "spare"),
    [
        (reads, *team, (i + j) % 2 << 20)
        for i, reads in enumerate(["whole", "two-phase", "blocking"])
        for j, team in enumerate([("auto", 1), ("auto", 2), ("pread", 3)])
    ],
)
def test_predicted_logits_do_not_depend_on_the_cache(
    scarce, held_whole, spare, bundle_reads, reader, threads
):
    with scarce(spare, bundle_reads=bundle_reads, reader=reader, threads=threads) as model:
        assert model.logits(IDS, stepwise=True).tobytes() == held_whole["auto"].tobytes()
        assert model.logits(IDS).tobytes() == held_whole["exact"].tobytes()


def test_predictors_save_reads(scarce):
    def per_token(mode):
        model = scarce(mode=mode, speculate=False)
        chunks = list(model.stream("the", max_tokens=30, temperature=1, seed=0))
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
    config = {"hidden_act": "relu", "hidden_size": 512, "intermediate_size": 1024}
    path = powerinfer2.convert(checkpoints.write(tmp_path, checkpoints.LLAMA | config))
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
