"""The GPU's share of a model against the CPU alone."""

import dataclasses
import json
from pathlib import Path

import checkpoints
import hybrid
import numpy as np
import pytest
from hybrid import AMPLE, SPLITS, divergence
from synthetic import Synthetic
from test_cli import cli
from test_damaged_files import split

import powerinfer2

pytestmark = hybrid.needs_adapter

IDS = checkpoints.IDS[:40]
FRESH = (Path(__file__).parent.parent / "benches/race/prompt.txt").read_text()[:400]
SPARSE = {
    "shipped": Synthetic(hidden=512, layers=2, vocabulary=350),
    "trained": Synthetic(hidden=512, layers=2, vocabulary=350, predictors=False),
    "mixture": Synthetic(hidden=384, layers=2, experts=4, vocabulary=350),
}


@pytest.fixture(scope="module", params=SPARSE)
def sparse_file(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return powerinfer2.convert(checkpoints.write_synthetic(folder, SPARSE[request.param]))


@pytest.mark.parametrize("how", [*SPLITS.values(), {"ffn": 0.5, "attention": (0,)}], ids=str)
def test_a_sparse_model(sparse_file, how):
    with powerinfer2.load(sparse_file) as cpu, hybrid.load(sparse_file, **how) as gpu:
        exact, predicted = cpu.logits(IDS), cpu.logits(IDS, stepwise=True)
        assert divergence(exact, gpu.logits(IDS)) < 0.005
        # It follows the predictors' picks, so it is much nearer to decoding than prefill is.
        apart = divergence(predicted, gpu.logits(IDS, stepwise=True))
        assert apart < min(0.005, divergence(predicted, exact) / 2)
        share = gpu.generate("the sky", max_tokens=8).stats.gpu_share
    assert share == how["ffn"] if how["ffn"] in (0, 1) else how["ffn"] < share < 1


FAMILIES = ["granitemoe", "llama-biases", "qwen3_moe-mixed", "opt", "falcon", "falcon-grouped-relu"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in FAMILIES),
        ("llama", {"weights": "q8"}),
        ("llama", {"sparsity": 0.5}),
    ],
    ids=str,
)
def test_other_architectures(tmp_path, name, options):
    path = powerinfer2.convert(checkpoints.write(tmp_path, checkpoints.RECORDED[name]), **options)
    expected = powerinfer2.load(path).logits(IDS)
    for how in ({"ffn": 0.5}, SPLITS["all"]):
        with hybrid.load(path, mode="exact", **how) as model:
            logits = model.logits(IDS)
            assert model.logits(IDS, stepwise=True).tobytes() == logits.tobytes()
        errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert np.median(errors) < 0.025


def test_three_tiers_give_the_logits_of_two(streamed_file, least_memory):
    options = {"context": 128, "gpu_memory": streamed_file.stat().st_size // 2}
    with powerinfer2.load(streamed_file, **options) as whole:
        expected = whole.logits(IDS).tobytes()
    for threads in (1, 3):
        memory = least_memory(streamed_file, threads=threads, **options)
        with powerinfer2.load(streamed_file, memory=memory, threads=threads, **options) as model:
            assert model.logits(IDS).tobytes() == expected
            assert model.logits(IDS, stepwise=True).tobytes() == expected
            stats = model.generate("the sky", max_tokens=8).stats
        assert stats.flash_bytes > 0
        # One counts the neurons that fired, and the other those that were needed.
        assert 0.1 < stats.gpu_share <= stats.cache_hit_rate + 0.04 < 1


# The others are so small that they are held whole at any budget.
@pytest.mark.parametrize("sparse_file", ["mixture"], indirect=True)
def test_predicted_bundles_come_from_flash_beside_the_gpu(sparse_file, least_memory):
    options = {"context": 128, "gpu_memory": sparse_file.stat().st_size // 3}
    expected = powerinfer2.load(sparse_file, **options).logits(IDS, stepwise=True)
    with powerinfer2.load(sparse_file, memory=least_memory(sparse_file, **options), **options) as m:
        assert m.logits(IDS, stepwise=True).tobytes() == expected.tobytes()
        assert m.generate("the sky", max_tokens=8).stats.cache_hit_rate < 0.95


def test_samples_and_guesses_change_nothing(sparse_file):
    options = {"max_tokens": 12, "temperature": 1.0}
    with hybrid.load(sparse_file, ffn=0.5) as model:
        together = model.sample("the sky is blue, " * 3, 3, seed=5, **options)
        for seed, answer in enumerate(together, 5):
            assert model.generate("the sky is blue, " * 3, seed=seed, **options).text == answer.text


def test_what_is_on_the_gpu_takes_no_memory(streamed_file):
    def held_whole(**options):
        return powerinfer2.make_plan(streamed_file, context=16, **options).memory

    size = streamed_file.stat().st_size
    some, more = held_whole(gpu_memory=size // 2), held_whole(gpu_memory=AMPLE)
    assert some - more > 0.4 * size
    with powerinfer2.load(streamed_file, memory=more, context=16, gpu_memory=AMPLE) as model:
        stats = model.generate("the", max_tokens=4).stats
    assert (stats.flash_bytes, stats.cache_hit_rate, stats.gpu_share) == (0, 1, 1)


def test_a_quarter_of_the_neurons_has_the_profiles_share_of_the_firings(sparse_file):
    low, high = 0, sparse_file.stat().st_size * 2
    while high - low > 4096:
        middle = (low + high) // 2
        enough = powerinfer2.make_plan(sparse_file, gpu_memory=middle).gpu.neuron_share >= 0.25
        low, high = (low, middle) if enough else (middle, high)
    with powerinfer2.load(sparse_file, gpu_memory=high) as model:
        share = model.generate(FRESH, max_tokens=32, temperature=1, seed=0).stats.gpu_share
        assert model.plan.gpu.neuron_share == pytest.approx(0.25, abs=0.02)
        assert share == pytest.approx(model.plan.gpu.firing_share, abs=0.03)
    assert share > 0.7


def test_it_says_what_it_does_with_the_adapter(tiny_file):
    with pytest.warns(powerinfer2.PowerInferWarning, match="llvmpipe.* is a software adapter"):
        powerinfer2.load(tiny_file, gpu_memory="64MiB").close()
    with pytest.warns(powerinfer2.PowerInferWarning, match="not used: nothing that fits in 1 KiB"):
        model = powerinfer2.load(tiny_file, gpu_memory=1024)
    assert model.generate("the", max_tokens=2).stats.gpu_share == 0
    assert powerinfer2.load(tiny_file, gpu_memory=0).plan.gpu is None


def test_wrong_requests(tiny_file, sparse_file):
    with pytest.raises(powerinfer2.ArgumentError, match="`gpu_memory` is 'lots'"):
        powerinfer2.load(tiny_file, gpu_memory="lots")
    with pytest.raises(TypeError, match="`gpu_memory`"):
        powerinfer2.load(tiny_file, gpu_memory=True)
    with pytest.raises(powerinfer2.ArgumentError, match="without `gpu_memory`"):
        hybrid.load(sparse_file).audit_predictors(IDS)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"adapter": "Other"}, "the plan is for the GPU Other"),
        ({"memory": 1000}, "but allows 1000"),
        ({"attention": (2,)}, "not among the model's 2"),
        ({"clusters": (1, 1, 1)}, "not among the model's 2"),
        ({"clusters": (-1,)}, r"`gpu.clusters\[0\]` is -1"),
    ],
)
def test_an_edited_placement_is_checked(tiny_file, fields, complaint):
    plan = powerinfer2.make_plan(tiny_file, gpu_memory=AMPLE)
    with pytest.raises(powerinfer2.ArgumentError, match=complaint):
        powerinfer2.load(
            tiny_file, plan=dataclasses.replace(plan, gpu=dataclasses.replace(plan.gpu, **fields))
        )


def test_damage_is_found_on_the_way_up(tiny_file, tmp_path):
    contents = tiny_file.read_bytes()
    header = split(contents)[1]
    layer = header["layers"][1]
    for stored in (layer["ffn"]["experts"][0]["clusters"][1], layer["qkv"]["matrices"][2]):
        damaged = bytearray(contents)
        damaged[stored["data"]["offset"] + 100] ^= 1
        (tmp_path / "damaged.pi2").write_bytes(damaged)
        with pytest.raises(powerinfer2.ModelFileError, match="checksum"):
            powerinfer2.load(tmp_path / "damaged.pi2", gpu_memory=AMPLE)


def test_the_two_sides_work_at_once(streamed_file):
    with powerinfer2.load(streamed_file, gpu_memory="4MiB", trace=True) as model:
        model.logits([5])
        events = [e for e in json.loads(model.take_trace())["traceEvents"] if e["ph"] == "X"]
    names = [event["name"] for event in sorted(events, key=lambda event: event["ts"])]
    assert "dense cluster" in names[names.index("submit to GPU") : names.index("wait for GPU")]


def test_the_commands(streamed_file, tmp_path):
    saved, device = tmp_path / "plan.json", tmp_path / "device.json"
    flags = ("--gpu-memory", "4MiB")
    shown = cli("plan", streamed_file, *flags, "-o", saved, "--save-device", device)[0]
    plan = powerinfer2.Plan.load(saved)
    assert f"{plan.gpu.firing_share:.0%} of the firings" in shown
    assert f"{' '.join(map(str, plan.gpu.clusters))} (by layer)" in shown
    assert powerinfer2.make_plan(streamed_file, gpu_memory="4MiB", device=device).gpu == plan.gpu
    with pytest.raises(powerinfer2.PlanError, match="`gpu_memory` is 0, but the plan has 4194304"):
        powerinfer2.load(streamed_file, plan=saved, gpu_memory=0)
    for way in (flags, ("--plan", saved)):
        said = cli("run", streamed_file, "the", "--max-tokens", 3, *way)[1]
        assert "software adapter" in said
        assert "of the firings on the GPU" in said
    short = ("--prompt-tokens", 16, "--max-tokens", 4, "--rounds", 1, "--json")
    report = json.loads(cli("bench", streamed_file, *flags, *short)[0])
    assert report["plan"]["gpu"]["clusters"] == list(plan.gpu.clusters)
