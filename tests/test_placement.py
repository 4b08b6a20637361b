"""What goes to the GPU: the integer program, and the policy on made-up devices."""

import dataclasses
import itertools
import json
import random

import devices
import pytest

from powerinfer2 import PlanError, _core, make_plan
from powerinfer2._origins import Origin
from powerinfer2._planning import knapsack, placement, smt
from powerinfer2._planning.device import Gpu
from powerinfer2._planning.knapsack import Ladder
from powerinfer2._planning.limits import Limits
from powerinfer2._planning.placement import Layer, Matrices, Savings, Stock, place
from powerinfer2._planning.planner import Planner
from powerinfer2._planning.survey import Survey

GIB = 1 << 30
CARD = Gpu("made up", "discrete", stream=4e11, rows=2e11, gemm=5e12, sync_seconds=60e-6)


def machine(**gpu):
    device = devices.random_device(random.Random(0))
    return dataclasses.replace(device, gpu=dataclasses.replace(CARD, **gpu))


def total(ladders, capacity, counts):
    """`None` if they break a constraint."""
    pairs = list(zip(ladders, counts, strict=True))
    allowed = all(n == 0 or ladder.least <= n <= len(ladder.gains) for ladder, n in pairs)
    fits = sum(ladder.size * n for ladder, n in pairs) <= capacity
    return sum(sum(ladder.gains[:n]) for ladder, n in pairs) if allowed and fits else None


def brute_force(ladders, capacity):
    everything = itertools.product(*(range(len(ladder.gains) + 1) for ladder in ladders))
    return max(total(ladders, capacity, counts) or 0 for counts in everything)


def instance(seed):
    draw = random.Random(seed)

    def ladder():
        top = draw.choice([3, 1000])
        gains = sorted((draw.randint(1, top) for _ in range(draw.randint(0, 6))), reverse=True)
        return Ladder(draw.choice([1, 1, 1, 2, 5]), tuple(gains), draw.randint(1, 5))

    ladders = [ladder() for _ in range(draw.randint(1, 4))]
    ladders += ladders[: draw.randint(0, 1)]
    return ladders, draw.randint(0, sum(own.size * len(own.gains) for own in ladders))


@pytest.mark.parametrize(("solver", "count"), [(knapsack.by_table, 600), (knapsack.by_z3, 25)])
def test_the_solvers_match_brute_force(solver, count, monkeypatch):
    monkeypatch.setattr(smt, "_SECONDS", 60)
    constrained = 0
    for ladders, capacity in map(instance, range(count)):
        best = brute_force(ladders, capacity)
        assert total(ladders, capacity, solver(ladders, capacity)) == best
        assert total(ladders, capacity, knapsack.solve(ladders, capacity, solver)) == best
        constrained += best < brute_force([own._replace(least=1) for own in ladders], capacity)
    assert constrained > count / 5, "the synchronization should often change the answer"


@pytest.mark.parametrize("solver", ["z3", "search"])
def test_a_layer_gets_none_or_enough_to_repay_a_synchronization(solver, monkeypatch):
    monkeypatch.setenv("POWERINFER2_SOLVER", solver)
    monkeypatch.setattr(smt, "_SECONDS", 60)
    nothing = Matrices(0, 0)
    firings = ([90, 30, 20, 10], [80, 70, 5, 5], [60, 10, 10, 10])
    # The GPU saves as much on each firing as on one byte.
    layers = [Layer(nothing, nothing, 10_000, [100] * 4, own, own, [0] * 4) for own in firings]

    def clusters(toll):
        seconds = toll * Savings.of(CARD, machine()).dense
        return place(Stock(0, nothing, layers), machine(sync_seconds=seconds), 40_000).clusters

    assert clusters(0) == (1, 2, 1)
    assert clusters(100) == (2, 2, 0)
    assert clusters(130) == (0, 4, 0)
    assert clusters(170) == (0, 0, 0)


@pytest.fixture(params=devices.CONFIGS)
def origin(request, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(devices.CONFIGS[request.param]))
    return Origin(tmp_path, tmp_path)


def planned(origin, device, gpu_memory, memory=64 * GIB):
    stock = Stock.parse(_core.stock_config(origin, "a/b", "q4", False))
    limits = Limits(memory=memory, context=256, gpu=place(stock, device, gpu_memory))
    survey = Survey.parse(_core.survey_config(origin, "a/b", "q4", limits.for_survey(8))[0])
    return Planner(survey, device, limits).plan(), survey


def test_more_gpu_memory_is_filled_and_leaves_less_to_the_cpu(origin):
    sizes = [0, GIB // 8, GIB // 4, GIB // 2, 8 * GIB]
    plans, surveys = zip(*(planned(origin, machine(), size) for size in sizes), strict=True)
    assert plans[0].gpu.is_empty
    for size, survey in zip(sizes[1:-1], surveys[1:], strict=False):
        assert 0.85 * size < survey.gpu_bytes <= size
    for before, after in itertools.pairwise(surveys):
        assert after.memory.whole(16) < before.memory.whole(16)
    # Not at every step: once the CPU has no share left, nothing hides the synchronizations.
    assert all(plan.tokens_per_second > plans[0].tokens_per_second for plan in plans[1:])
    everything = plans[-1].gpu
    assert (everything.firing_share, everything.head) == (1, True)
    assert everything.attention == tuple(range(16))
    assert len(everything.predictors) == 16 * plans[-1].predictors


def test_matrices_go_only_where_they_repay_their_synchronizations(origin):
    slow = planned(origin, machine(sync_seconds=300e-6), 8 * GIB)[0].gpu
    assert (slow.attention, slow.head) == ((), True)
    assert planned(origin, machine(stream=1e9, rows=1e9), 8 * GIB)[0].gpu.is_empty


def test_a_software_adapter_gets_neurons_first_by_frequency_alone(origin):
    software = machine(kind="software", stream=1e8, sync_seconds=1)
    stock = Stock.parse(_core.stock_config(origin, "a/b", "q4", False))
    some = place(stock, software, GIB // 4)
    assert (some.attention, some.predictors, some.head) == ((), (), False)
    assert max(some.clusters) - min(some.clusters) <= 1 < min(some.clusters)
    assert planned(origin, software, 8 * GIB)[0].bottleneck == "gpu"


def test_z3_and_the_table_agree_on_whole_models(origin, monkeypatch):
    monkeypatch.setattr(smt, "_SECONDS", 60)
    solved = []

    def compare(ladders, capacity):
        solvers = (knapsack.by_table, knapsack.by_z3)
        ours, theirs = (knapsack.solve(ladders, capacity, solver) for solver in solvers)
        solved.append(total(ladders, capacity, ours))
        assert total(ladders, capacity, theirs) == solved[-1]
        return ours

    monkeypatch.setattr(placement, "_solve", compare)
    stock = Stock.parse(_core.stock_config(origin, "a/b", "q4", False))
    for memory in (GIB // 4, GIB // 2):
        place(stock, machine(), memory)
    assert 0 < solved[0] < solved[1]


def test_a_profile_with_no_gpu(tiny_file):
    with pytest.raises(PlanError, match="has no GPU; leave `gpu_memory` out"):
        make_plan(tiny_file, gpu_memory="1GiB", device="snapdragon-8-gen-3")
