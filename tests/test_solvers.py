"""The cost model and its two solvers, on made-up devices."""

import itertools
import json
import math
import random
import re
from dataclasses import replace

import devices
import pytest

from powerinfer2 import PlanError, _arguments, _core
from powerinfer2._origins import Origin
from powerinfer2._planning import child, presolve, search, smt, traffic
from powerinfer2._planning.limits import Limits
from powerinfer2._planning.planner import Planner
from powerinfer2._planning.survey import Survey

MIB = 1 << 20


@pytest.fixture(scope="module")
def surveys(tmp_path_factory):
    def survey(config):
        folder = tmp_path_factory.mktemp("config")
        (folder / "config.json").write_text(json.dumps(config))
        options = Limits(memory=64 << 30).for_survey(8)
        return Survey.parse(_core.survey_config(Origin(folder, folder), "a/b", "q4", options)[0])

    return {name: survey(config) for name, config in devices.CONFIGS.items()}


def problem(surveys, seed):
    draw = random.Random(seed)
    survey = surveys[list(surveys)[seed % len(surveys)]]
    survey = replace(survey, work=replace(survey.work, persistence=draw.choice([0, 0.3, 0.8])))
    sizes, device = survey.memory, devices.random_device(draw)
    memory = round(sizes.minimum + draw.uniform(0, 1.1) ** 2 * (sizes.ample - sizes.minimum))
    return Planner(survey, device, Limits()).model, memory, draw


def objective(model, made, memory):
    return search.Goal(model, memory).bound(search.only(made))


@pytest.mark.parametrize("seed", range(24))
def test_z3_and_the_search_reach_the_same_optimum(surveys, seed, monkeypatch):
    monkeypatch.setattr(smt, "_SECONDS", 60)
    model, memory, draw = problem(surveys, seed)
    made = search.fastest(model, memory)
    best = objective(model, made, memory)
    assert objective(model, smt.fastest(model, memory), memory) == pytest.approx(best, rel=1e-7)
    seconds = search.evaluate(model, made, memory).decode() * draw.uniform(0.7, 1.3)
    assert smt.least_memory(model, seconds) == search.least_memory(model, seconds)


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5])
def test_both_agree_with_trying_everything(surveys, seed, monkeypatch):
    """Z3 gets no presolve here, so this tests the encoding itself."""
    monkeypatch.setattr(smt, "_SECONDS", 60)
    monkeypatch.setattr(presolve, "survivors", lambda goal, _: goal.model.choices)
    model, memory, draw = problem(surveys, seed)
    model.choices = {
        name: (options[0], *draw.sample(options[1:], min(1, len(options) - 1)))
        for name, options in model.choices.items()
    }
    memory += 40 * MIB
    every = [
        dict(zip(model.choices, options, strict=True))
        for options in itertools.product(*model.choices.values())
    ]
    best = min(objective(model, made, memory) for made in every)
    assert best < math.inf
    for solver in (search, smt):
        made = solver.fastest(model, memory)
        assert objective(model, made, memory) == pytest.approx(best, rel=1e-7)

    seconds = search.evaluate(model, made, memory).decode() * 1.02
    least = search.least_memory(model, seconds)
    assert smt.least_memory(model, seconds) == least
    for budget, possible in ((least, True), (least - MIB, False)):
        goal = search.Goal(model, budget, seconds)
        assert any(goal.bound(search.only(made)) < math.inf for made in every) == possible


@pytest.mark.parametrize("seed", range(4))
def test_more_memory_or_a_faster_disk_is_never_slower(surveys, seed):
    model, _, _ = problem(surveys, seed)
    sizes = model.machine.survey.memory
    faster = Planner(
        model.machine.survey, devices.with_disk(model.machine.device, 2), Limits()
    ).model
    budgets = [sizes.minimum + step * (sizes.ample - sizes.minimum) // 4 for step in range(5)]
    slow, fast = (
        [objective(which, search.fastest(which, budget), budget) for budget in budgets]
        for which in (model, faster)
    )
    assert slow == sorted(slow, reverse=True)
    assert fast[0] < slow[0]
    assert fast[-1] == slow[-1]


def test_a_dense_model_on_a_slow_disk_runs_at_the_disks_speed(surveys):
    device = devices.with_disk(devices.random_device(random.Random(0)), 0.01)
    sizes = surveys["dense"].memory
    survey = replace(surveys["dense"], ceiling=sizes.minimum)
    plan = Planner(survey, device, Limits(memory=sizes.minimum)).plan()
    bandwidth = device.classes[0].read(sizes.page).bandwidth
    assert plan.bottleneck == "flash"
    assert plan.tokens_per_second == pytest.approx(bandwidth / survey.work.stored_bytes, rel=0.1)


def test_cores_that_only_get_in_the_way_issue_the_reads(surveys):
    device = devices.random_device(random.Random(1), (2, 0, 2))
    both = device.sets[1]
    clumsy = [replace(s, gemm=both.gemm / 2, stream=both.stream / 2) for s in device.sets[2:]]
    reads = tuple(replace(r, bandwidth=1e11, cpu_seconds=2e-5) for r in device.classes[0].reads)
    classes = tuple(replace(kind, reads=reads) for kind in device.classes)
    device = replace(device, classes=classes, sets=(*device.sets[:2], *clumsy), contention=0)
    survey = replace(surveys["dense"], ceiling=surveys["dense"].memory.minimum + 50 * MIB)
    plan = Planner(survey, device, Limits(memory=survey.ceiling)).plan()
    assert (plan.decode_threads, plan.decode_cores, plan.prefill_cores) == (2, (0, 1), (0, 1))
    assert plan.io_core == 3


def test_the_cold_segment_grows_only_if_neurons_keep_firing(surveys):
    device, survey = devices.random_device(random.Random(2)), surveys["sparse"]
    memory = (7 * survey.memory.minimum + survey.memory.ample) // 8

    def cold(persistence):
        work = replace(survey.work, persistence=persistence)
        slow = devices.with_disk(device, 0.1)
        return (
            Planner(replace(survey, work=work, ceiling=memory), slow, Limits(memory))
            .plan()
            .cold_bytes
        )

    assert cold(0) == 4 * survey.memory.page < cold(0.7)


@pytest.mark.parametrize("density", [0.02, 0.2, 0.7])
@pytest.mark.parametrize("request_bytes", [16 << 10, 128 << 10])
def test_the_merging_formula_agrees_with_a_simulation(surveys, density, request_bytes):
    work, draw = surveys["sparse"].work, random.Random(0)
    size, runs = work.bundle_bytes, []
    wanted = [index for index in range(200_000) if draw.random() < density]
    for index in wanted:
        run = runs[-1] if runs else []
        near = run and (index - run[-1] - 1) * size <= request_bytes // 4
        if near and len(run) < 8 and (index - run[0] + 1) * size <= request_bytes:
            run.append(index)
        else:
            runs.append([index])
    starts, passed = traffic.Traffic(work)._merge(density, size, request_bytes)
    assert starts == pytest.approx(len(runs) / len(wanted), rel=0.15)
    read = sum(run[-1] - run[0] + 1 for run in runs) * size
    assert size + passed == pytest.approx(read / len(wanted), rel=0.1)


def test_a_refusal_names_the_conflict_and_what_it_offers_works(surveys):
    device, survey = devices.random_device(random.Random(3), (1, 3, 0)), surveys["dense"]
    scarce = survey.memory.minimum + 20 * MIB

    def plan(memory=None, **limits):
        ceiling = replace(survey, ceiling=memory or survey.ceiling)
        return Planner(ceiling, device, Limits(memory=memory, **limits)).plan()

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
def test_without_z3_the_search_takes_over(surveys, monkeypatch, trouble):
    monkeypatch.setenv("POWERINFER2_SOLVER", "auto")
    monkeypatch.setattr(smt, "_SECONDS", 60)
    problem = (surveys["moe"], devices.random_device(random.Random(4)), Limits())
    planner = Planner(*problem)
    expected = planner.plan()
    assert planner.solver == "Z3"
    if trouble == "absent":
        monkeypatch.setattr(smt, "find_spec", lambda _: None)
    else:
        monkeypatch.setattr(smt, "_SOLVE", "import os; os.kill(os.getpid(), 9)")
        assert child.run(smt._SOLVE, seconds=60) is None
    planner = Planner(*problem)
    assert (planner.plan(), planner.solver) == (expected, "direct search")
