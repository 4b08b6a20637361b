"""What goes to the GPU: the integer program in Z3, and the policy on made-up devices."""

import dataclasses
import itertools
import random
from typing import NamedTuple

import devices
import pytest
from test_solvers import planner_for

from powerinfer2 import PlanError, _core, make_plan
from powerinfer2._origins import Origin

GIB = 1 << 30


class Ladder(NamedTuple):
    size: int
    gains: tuple[int, ...]
    least: int


def machine(**gpu):
    return dataclasses.replace(devices.random_device(random.Random(0)), gpu=devices.Gpu(**gpu))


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


def test_z3_matches_brute_force(z3):
    constrained = 0
    for ladders, capacity in map(instance, range(25)):
        best = brute_force(ladders, capacity)
        assert total(ladders, capacity, z3.pack(ladders, capacity)) == best
        constrained += best < brute_force([own._replace(least=1) for own in ladders], capacity)
    assert constrained > 5, "the synchronization should often change the answer"


@pytest.fixture(params=devices.CONFIGS)
def config(request, tmp_path):
    return devices.write_configs(tmp_path)[request.param]


def planned(config, device, gpu_memory):
    planner = planner_for(config, device, memory=64 * GIB, context=256, gpu_memory=gpu_memory)
    return planner.plan(), planner.costs


def test_more_gpu_memory_is_filled_and_leaves_less_to_the_cpu(config):
    sizes = [1, GIB // 8, GIB // 4, GIB // 2, 8 * GIB]
    plans, costs = zip(*(planned(config, machine(), size) for size in sizes), strict=True)
    assert plans[0].gpu.is_empty
    for size, own in zip(sizes[1:-1], costs[1:], strict=False):
        assert 0.85 * size < own.gpu_bytes <= size
    for before, after in itertools.pairwise(costs):
        assert after.whole(16) < before.whole(16)
    # Not at every step: once the CPU has no share left, nothing hides the synchronizations.
    assert all(plan.tokens_per_second > plans[0].tokens_per_second for plan in plans[1:])
    everything = plans[-1].gpu
    assert (everything.firing_share, everything.head) == (1, True)
    assert everything.attention == tuple(range(16))
    assert len(everything.predictors) == 16 * plans[-1].predictors


def test_matrices_go_only_where_they_repay_their_synchronizations(config):
    slow = planned(config, machine(sync_seconds=300e-6), 8 * GIB)[0].gpu
    assert (slow.attention, slow.head) == ((), True)
    assert planned(config, machine(stream=1e9, rows=1e9), 8 * GIB)[0].gpu.is_empty


def test_a_software_adapter_gets_neurons_first_by_frequency_alone(config):
    software = machine(kind="software", stream=1e8, sync_seconds=1)
    some = planned(config, software, GIB // 4)[0].gpu
    assert (some.attention, some.predictors, some.head) == ((), (), False)
    assert max(some.clusters) - min(some.clusters) <= 1 < min(some.clusters)
    assert planned(config, software, 8 * GIB)[0].bottleneck == "gpu"


def test_z3_and_the_table_agree_on_whole_models(config, z3):
    facts = _core.ModelFacts.project(Origin(config, config), "a/b", "q4", None)
    device = _core.Device.from_json(machine().to_json())

    def worth(memory, solver):
        """All layers are alike, so it does not matter which of them gets what."""
        own = facts.place(device, memory, False, solver)
        return sorted(own.clusters), len(own.attention), len(own.predictors), own.head

    for memory in (GIB // 4, GIB // 2):
        assert worth(memory, z3) == worth(memory, None)
    assert z3.is_available, "the table took over"


def test_a_profile_with_no_gpu(tiny_file):
    with pytest.raises(PlanError, match="has no GPU; leave `gpu_memory` out"):
        make_plan(tiny_file, gpu_memory="1GiB", device="snapdragon-8-gen-3")
