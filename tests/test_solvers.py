"""The cost model and its two solvers, on made-up devices."""

import itertools
import random
import re
from dataclasses import asdict, replace
from types import SimpleNamespace

import devices
import pytest

from powerinfer2 import PlanError, _arguments, make_plan
from powerinfer2._planning import child, request, smt
from powerinfer2._planning.limits import Limits

MIB = 1 << 20


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return devices.write_configs(tmp_path_factory.mktemp("configs"))


def planner_for(folder, device, **limits):
    profile = devices.saved(device, folder)
    return request.prepare(folder, "q4", None, Limits(**limits), profile).planner


def seconds(plan):
    """What the planner minimizes, but for the breaking of ties."""
    return 1 / plan.tokens_per_second + 1 / plan.prefill_tokens_per_second


@pytest.mark.parametrize("seed", range(24))
def test_z3_and_the_search_reach_the_same_optimum(models, seed, z3):
    draw, folder = random.Random(seed), list(models.values())[seed % len(models)]
    device = devices.random_device(draw)
    costs = planner_for(folder, device).costs
    memory = round(costs.minimum + draw.uniform(0, 1.1) ** 2 * (costs.ample - costs.minimum))
    core = planner_for(folder, device, memory=memory).core
    searched = core.plan(None)
    assert seconds(core.plan(z3)) == pytest.approx(seconds(searched), rel=1e-7)
    speed = searched.tokens_per_second * draw.uniform(0.7, 1.3)
    assert core.least_memory(speed, z3) == core.least_memory(speed, None)
    assert z3.is_available, "the search took over"


@pytest.mark.parametrize("seed", range(5))
def test_z3_solves_a_program_as_trying_everything_does(seed, z3):
    """No presolve comes first here, so this tests the encoding itself."""
    draw, counts = random.Random(seed), [3, 1, 4, 2]

    def linear(unknowns, low=0):
        factors = {index: draw.uniform(0, 2) for index in range(unknowns)}
        return SimpleNamespace(constant=draw.uniform(low, 5), factors=factors)

    floors = [
        [SimpleNamespace(value=linear(0), condition=None)]
        + [SimpleNamespace(value=linear(i, -9), condition=(i, own)) for own in range(count)]
        for i, count in enumerate(counts)
    ]

    def value(linear, options):
        def unknown(index):
            held = [f for f in floors[index] if f.condition in (None, (index, options[index]))]
            return max(value(floor.value, options) for floor in held)

        return linear.constant + sum(k * unknown(index) for index, k in linear.factors.items())

    everything = list(itertools.product(*map(range, counts)))
    goal, excess = linear(len(counts)), linear(len(counts))
    excess.constant -= sorted(value(excess, own) for own in everything)[8] + 1e-3
    program = SimpleNamespace(option_counts=counts, floors=floors, excesses=[excess], goal=goal)
    best = min(value(goal, own) for own in everything if value(excess, own) <= 0)
    optimum = z3.minimize(program)
    assert (optimum.value, value(goal, optimum.options)) == pytest.approx((best, best), rel=1e-7)


@pytest.mark.parametrize("name", devices.CONFIGS)
def test_more_memory_or_a_faster_disk_is_never_slower(models, name):
    device = devices.random_device(random.Random(name))
    costs = planner_for(models[name], device).costs
    budgets = [costs.minimum + step * (costs.ample - costs.minimum) // 4 for step in range(5)]
    slow, fast = (
        [seconds(planner_for(models[name], which, memory=budget).plan()) for budget in budgets]
        for which in (device, devices.with_disk(device, 2))
    )
    assert slow == sorted(slow, reverse=True)
    assert fast[0] < slow[0]
    assert fast[-1] == slow[-1]


def test_a_dense_model_on_a_slow_disk_runs_at_the_disks_speed(models):
    device = devices.with_disk(devices.random_device(random.Random(0)), 0.01)
    least = planner_for(models["dense"], device).costs.minimum
    plan = planner_for(models["dense"], device, memory=least).plan()
    ffn_bytes = 16 * 3 * 2048 * 7168 * 18 / 32
    trunk_bytes = planner_for(models["dense"], device).costs.layout(plan).full_trunk
    assert plan.bottleneck == "flash"
    bandwidth = device.classes[0].reads[-1].bandwidth
    assert plan.tokens_per_second == pytest.approx(bandwidth / (ffn_bytes + trunk_bytes), rel=0.1)


def test_cores_that_only_get_in_the_way_issue_the_reads(models):
    device = devices.random_device(random.Random(1), (2, 0, 2))
    both = device.sets[1]
    clumsy = [replace(s, gemm=both.gemm / 2, stream=both.stream / 2) for s in device.sets[2:]]
    reads = tuple(replace(r, bandwidth=1e11, cpu_seconds=2e-5) for r in device.classes[0].reads)
    classes = tuple(replace(kind, reads=reads) for kind in device.classes)
    device = replace(device, classes=classes, sets=(*device.sets[:2], *clumsy), contention=0)
    memory = planner_for(models["dense"], device).costs.minimum + 50 * MIB
    plan = planner_for(models["dense"], device, memory=memory).plan()
    assert (plan.decode_threads, plan.decode_cores, plan.prefill_cores) == (2, (0, 1), (0, 1))
    assert plan.io_core == 3


def test_a_refusal_names_the_conflict_and_what_it_offers_works(models):
    device, folder = devices.random_device(random.Random(3), (1, 3, 0)), models["dense"]
    scarce = planner_for(folder, device).costs.minimum + 20 * MIB

    def plan(**limits):
        return planner_for(folder, device, **limits).plan()

    def refusal(**limits):
        with pytest.raises(PlanError) as error:
            plan(**limits)
        return str(error.value)

    top = plan().tokens_per_second
    message = refusal(memory=scarce, min_speed=top / 2)
    needs, gives = re.search(r"with `memory`: .* needs (.*); .* gives (.*)", message).groups()
    assert plan(memory=_arguments.size("", needs), min_speed=top / 2).tokens_per_second >= top / 2
    assert plan(memory=scarce, min_speed=float(gives)).tokens_per_second < 1.02 * float(gives)
    assert plan(min_speed=top / 2).memory == _arguments.size("", needs)
    assert "with `cores`: " in refusal(cores=(3,), min_speed=0.9 * top)
    assert "with `cores` and `memory`" in refusal(cores=(3,), memory=scarce, min_speed=0.9 * top)
    assert "with `threads`: " in refusal(threads=1, min_speed=0.9 * top)
    most = re.search(r"beyond this device.* give (.*)", refusal(min_speed=2 * top))[1]
    assert plan(min_speed=float(most)).tokens_per_second == pytest.approx(top, rel=0.02)


@pytest.mark.parametrize("trouble", ["absent", "killed"])
def test_without_z3_the_search_takes_over(models, monkeypatch, trouble):
    monkeypatch.setenv("POWERINFER2_SOLVER", "auto")
    monkeypatch.setattr(smt, "_SECONDS", 60)
    problem = (models["moe"], devices.random_device(random.Random(4)))
    planner = planner_for(*problem)
    expected = planner.plan()
    assert planner.solver == "Z3"
    if trouble == "absent":
        monkeypatch.setattr(smt, "find_spec", lambda _: None)
    else:
        monkeypatch.setattr(smt, "_SOLVE", "import os; os.kill(os.getpid(), 9)")
        assert child.run(smt._SOLVE, seconds=60) is None
    planner = planner_for(*problem)
    assert (planner.plan(), planner.solver) == (expected, "direct search")


def test_an_interrupt_while_z3_runs_reaches_the_caller(models, z3, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(child, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        make_plan(models["dense"], device="snapdragon-8-gen-3")


def test_a_plan_survives_its_own_fields_as_a_dict(models):
    device = replace(devices.random_device(random.Random(0)), gpu=devices.Gpu())
    plan = planner_for(models["moe"], device, gpu_memory=256 * MIB).plan()
    assert any(plan.gpu.clusters)
    assert type(plan)(**asdict(plan)) == type(plan).from_json(plan.to_json()) == plan
