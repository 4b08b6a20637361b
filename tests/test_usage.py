"""A mixture learns which of its experts are chosen, and later loads and plans start from that."""

import dataclasses
import json
import os
import random
import shutil
import signal
import stat
import struct
import subprocess
import sys

import checkpoints
import devices
import hybrid
import numpy as np
import pytest
import steady_device
from test_damaged_files import PREAMBLE, join, split

import powerinfer2
from powerinfer2 import PlanError, _core, make_plan
from powerinfer2._planning import loading, planner, usage
from powerinfer2._planning.limits import Limits
from powerinfer2.cli import main

LAYERS, EXPERTS, TOP_K, CONTEXT = 5, 16, 2, 256
CONFIG = checkpoints.STREAMED["moe"] | {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K}
# For each layer, the only experts that its router ever chooses.
FAVOURITES = [random.Random(layer).sample(range(EXPERTS), 4) for layer in range(LAYERS)]
IDS, OTHER_IDS = checkpoints.IDS[:100], checkpoints.IDS[100:]


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """The favourites' router rows are a, -a, b and -b, and the others are 0. So every token
    chooses one of the first two favourites, and one of the last two."""
    tensors = checkpoints.weights(CONFIG)
    for layer, favourites in enumerate(FAVOURITES):
        router = tensors[f"model.layers.{layer}.block_sparse_moe.router.layer.weight"]
        a, b = router[:2].copy()
        router[:] = 0
        router[favourites] = [a, -a, b, -b]
    folder = checkpoints.write(tmp_path_factory.mktemp("skewed"), CONFIG, tensors=tensors)
    return powerinfer2.convert(folder)


@pytest.fixture(scope="module")
def assumed(calibrated, tmp_path_factory):
    """The calibrated file's weights, under a header such as an import has."""
    data = calibrated.read_bytes()
    body, header = split(data)
    header["miss_rates"] = []
    for layer in header["layers"]:
        for expert in layer["ffn"]["experts"]:
            expert["usage"] = TOP_K / EXPERTS
    path = tmp_path_factory.mktemp("assumed") / "model.pi2"
    path.write_bytes(join(body, header, PREAMBLE.unpack_from(data)[1]))
    path.chmod(0o444)
    return path


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A cache folder in which nothing has been learned yet."""
    monkeypatch.setenv("POWERINFER2_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("POWERINFER2_LEARN_USAGE")
    steady_device.store()
    return tmp_path / "cache"


@pytest.fixture
def scarce(assumed):
    """Limits whose hot segment holds a little more than the favourites."""
    facts, memory = usage.read_facts(assumed, None), make_plan(assumed, context=CONTEXT).memory
    while True:
        limits = {"memory": memory, "context": CONTEXT}
        layout = _core.ModelCosts(facts, Limits(**limits), 2).layout(make_plan(assumed, **limits))
        if layout.hot_segment < 0.4 * layout.full_hot_segment:
            return limits
        memory -= facts.file_bytes // 20


def file_of(path):
    return usage.file_of(_core.ModelFacts.read(path, None))


def counts_of(path):
    data = file_of(path).read_bytes()
    return np.frombuffer(data[12:-4], "<f4").reshape(LAYERS, EXPERTS)


def teach(path, ids=IDS, **options):
    with powerinfer2.load(path, **options) as model:
        return model.logits(ids, stepwise=True)


def first_stats(path, **options):
    with powerinfer2.load(path, speculate=False, **options) as model:
        return model.generate(OTHER_IDS[:2], max_tokens=2).stats


@pytest.mark.parametrize(("stepwise", "tokens"), [(True, 152), (False, 38)])
@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_the_file_has_the_routers_choices_and_nothing_else(assumed, scarce, mode, stepwise, tokens):
    before = assumed.read_bytes()
    plan = dataclasses.replace(make_plan(assumed, **scarce), prefill_chunk=38)
    with powerinfer2.load(assumed, plan=plan, mode=mode) as model:
        model.logits(checkpoints.IDS, stepwise=stepwise)
    file, counts = file_of(assumed), counts_of(assumed)
    saved = counts[0].sum() / TOP_K
    assert tokens - 32 < saved <= tokens  # Fewer than 32 tokens are not worth a write.
    for own, favourites in zip(counts, FAVOURITES, strict=True):
        assert own[favourites].reshape(2, 2).sum(axis=1) == pytest.approx([saved] * 2, rel=1e-4)
        assert not np.delete(own, favourites).any()
    assert file.stat().st_size == 16 + 4 * LAYERS * EXPERTS
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert list(file.parent.iterdir()) == [file]
    assert assumed.read_bytes() == before


def test_the_next_load_starts_with_the_experts_in_use_and_gives_the_same_logits(assumed, scarce):
    plan = make_plan(assumed, **scarce)
    assert first_stats(assumed, plan=plan).cache_hit_rate < 0.7
    first = teach(assumed, plan=plan)
    assert first_stats(assumed, plan=plan).cache_hit_rate == 1
    assert np.array_equal(teach(assumed, plan=plan), first)


def test_one_prompt_moves_the_cache_off_an_equal_seed(assumed, scarce):
    with powerinfer2.load(assumed, speculate=False, **scarce) as model:
        model.perplexity(IDS[:16])
        assert model.generate(OTHER_IDS[:2], max_tokens=8).stats.cache_hit_rate > 0.95


def test_the_planner_learns_what_calibration_would_have_told_it(assumed, calibrated, scarce):
    def speed(path):
        return make_plan(path, **scarce).tokens_per_second

    unlearned = speed(assumed)
    for _ in range(12):
        teach(assumed, checkpoints.IDS)
    assert speed(assumed) > 2 * unlearned
    assert speed(assumed) == pytest.approx(speed(calibrated), rel=0.2)


def test_a_load_plans_again_only_when_the_usage_has_moved(assumed, scarce, monkeypatch):
    made, plan = [], planner.Planner.plan
    monkeypatch.setattr(planner.Planner, "plan", lambda self: made.append(self) or plan(self))

    def speed():
        with powerinfer2.load(assumed, **scarce) as model:
            return model.plan.tokens_per_second

    unlearned = speed()
    teach(assumed, IDS[:32], **scarce)
    barely = speed()
    for _ in range(8):
        teach(assumed, checkpoints.IDS, **scarce)
    learned, plans = speed(), len(made)
    assert unlearned < barely < learned
    teach(assumed, IDS[:32], **scarce)
    assert make_plan(assumed, **scarce).tokens_per_second != learned
    assert (speed(), len(made)) == (learned, plans + 1)
    file_of(assumed).unlink()
    assert speed() == unlearned


def test_plan_says_what_the_usage_rests_on(assumed, calibrated, tiny_file, capsys):
    def said(path):
        main(["plan", str(path)])
        lines = capsys.readouterr().out.splitlines()
        return "".join(line[16:] for line in lines if line.startswith("expert usage"))

    assert said(assumed).startswith("assumed equal")
    assert (said(calibrated), said(tiny_file)) == ("from calibration", "")
    for path in (assumed, calibrated, tiny_file):
        teach(path, IDS[:64])
    assert said(assumed) == "from 64 tokens of use"
    assert said(calibrated) == "from calibration and 64 tokens of use"
    assert len(list(file_of(assumed).parent.iterdir())) == 2


@pytest.mark.parametrize(
    ("ending", "status", "tokens"),
    [("pass", 0, 100), ("os.kill(os.getpid(), 9)", -signal.SIGKILL, 64)],
)
def test_a_script_that_never_closes_its_model(assumed, python, ending, status, tokens):
    code = f"model = powerinfer2.load(sys.argv[1])\nmodel.logits({IDS}, stepwise=True)\n{ending}"
    python(code, assumed, status=status)
    assert counts_of(assumed)[0].sum() / TOP_K == pytest.approx(tokens, rel=0.01)


def test_processes_that_write_at_once_lose_nothing(assumed):
    code = (
        "import powerinfer2, sys\nfor _ in range(5):\n"
        f"    powerinfer2.load(sys.argv[1], threads=1).logits({IDS[:32]}, stepwise=True)"
    )
    children = [subprocess.Popen([sys.executable, "-c", code, assumed]) for _ in range(3)]
    assert [child.wait(120) for child in children] == [0] * 3
    # Fading has taken 1.5% of the 480 tokens. One lost write would take 7%.
    assert counts_of(assumed)[0].sum() / TOP_K == pytest.approx(473, abs=1)
    assert list(file_of(assumed).parent.iterdir()) == [file_of(assumed)]


@pytest.mark.parametrize("fault", ["empty", "flipped", "long", "foreign", "pipe"])
def test_a_bad_file_is_ignored_and_replaced(assumed, calibrated, fault):
    expected, file = teach(assumed, IDS[:64]), file_of(assumed)
    teach(calibrated, IDS[:64])
    sound = file.read_bytes()
    file.unlink()
    if fault == "pipe":
        os.mkfifo(file)
    else:
        flipped = sound[:20] + struct.pack("<f", 5) + sound[24:]
        foreign = file_of(calibrated).read_bytes()
        faults = {"empty": b"", "flipped": flipped, "long": sound + b"\0", "foreign": foreign}
        file.write_bytes(faults[fault])
    assert usage.read_facts(assumed, None).learned_tokens == 0
    assert np.array_equal(teach(assumed, IDS[:64]), expected)
    assert file.read_bytes() == sound


@pytest.mark.parametrize("obstacle", ["a file for the folder", "a folder for the file"])
def test_a_place_that_cannot_be_written_is_left_alone(assumed, home, obstacle):
    file = file_of(assumed)
    if obstacle == "a file for the folder":
        file.parent.touch()
    else:
        file.mkdir(parents=True)
    powerinfer2.load(assumed).close()
    before = set(home.rglob("*"))
    assert np.isfinite(teach(assumed)).all()
    assert set(home.rglob("*")) == before


def test_learning_can_be_turned_off(assumed, monkeypatch):
    teach(assumed)
    file = file_of(assumed)
    before = file.read_bytes()
    monkeypatch.setenv("POWERINFER2_LEARN_USAGE", "0")
    teach(assumed)
    assert (usage.read_facts(assumed, None).learned_tokens, file.read_bytes()) == (0, before)


def test_rm_forgets_the_usage_of_its_model_alone(assumed, calibrated, home):
    shutil.copy(assumed, home / "mine-q4.pi2")
    teach(home / "mine-q4.pi2")
    teach(calibrated)
    assert file_of(assumed).exists()
    main(["rm", "mine-q4"])
    assert list(file_of(assumed).parent.iterdir()) == [file_of(calibrated)]


def placement_of(path):
    """What a load would put on a made-up GPU with room for about a third of the experts."""
    machine = devices.random_device(random.Random(0))
    machine = dataclasses.replace(machine, gpu=devices.Gpu(kind="software"))
    facts, device = usage.read_facts(path, None), _core.Device.from_json(machine.to_json())
    sizes = range(1 << 20, 1 << 26, 1 << 19)
    memory = next(n for n in sizes if facts.place(device, n, True, None).neuron_share > 0.3)
    return loading._placement(facts, device, memory, True)


def test_a_placement_follows_the_usage_only_for_a_clear_gain(assumed, calibrated):
    unlearned, from_calibration = placement_of(assumed), placement_of(calibrated)
    assert unlearned.expert_usage == ()
    for path in (assumed, calibrated):
        teach(path, checkpoints.IDS)
    learned = placement_of(assumed)
    assert learned.firing_share > 0.75 > 0.5 > unlearned.firing_share
    for counts, favourites in zip(learned.expert_usage, FAVOURITES, strict=True):
        assert set(np.argsort(counts)[-4:]) == set(favourites)
    teach(assumed, OTHER_IDS)
    assert (placement_of(assumed), placement_of(calibrated)) == (learned, from_calibration)


def test_a_plan_carries_the_order_of_its_placement(assumed):
    teach(assumed)
    plan = dataclasses.replace(make_plan(assumed), gpu=placement_of(assumed))
    assert powerinfer2.Plan.from_json(plan.to_json()) == plan
    stored = json.loads(plan.to_json())
    stored["gpu"]["expert_usage"][0][0] = -1
    with pytest.raises(PlanError, match=r"gpu.expert_usage\[0\]\[0\]"):
        powerinfer2.Plan.from_json(json.dumps(stored))
    short = dataclasses.replace(plan.gpu, expert_usage=plan.gpu.expert_usage[1:])
    with pytest.raises(powerinfer2.ArgumentError, match="does not suit the model's experts"):
        _core.ModelCosts(usage.read_facts(assumed, None), Limits(gpu=short), 1)


class TestOnAGpu:
    pytestmark = hybrid.needs_adapter

    def test_a_saved_plan_has_the_learned_experts_there_and_keeps_its_rounding(self, assumed):
        teach(assumed)
        with hybrid.load(assumed, ffn=0.25, **hybrid.ONLY_FFN) as model:
            plan, expected = model.plan, model.logits(OTHER_IDS)
            assert model.generate(OTHER_IDS[:4], max_tokens=4).stats.gpu_share == 1
        file_of(assumed).unlink()
        with powerinfer2.load(assumed, plan=plan) as model:
            assert np.array_equal(model.logits(OTHER_IDS), expected)
