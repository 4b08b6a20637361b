"""Plans that are corrected by the speed of a model's earlier runs."""

import dataclasses
import json
import time

import checkpoints
import pytest
import steady_device
from test_cli import cli

import powerinfer2
from powerinfer2 import _core, make_plan
from powerinfer2._planning import request, runs, usage
from powerinfer2._planning.limits import Limits

CONTEXT = 256
POSITION = 192  # The one that a plan's speed is for.


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = checkpoints.write(tmp_path_factory.mktemp("model"), checkpoints.STREAMED["dense"])
    return powerinfer2.convert(folder)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("POWERINFER2_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("POWERINFER2_LEARN_SPEED")
    steady_device.store()
    return tmp_path / "cache"


def file_of(path):
    prepared = request.prepare(path, None, None, Limits(), None)
    return runs.corrected(prepared.facts, prepared.profile, uses_gpu=False).file.path


def pretend(path, plan, slowdowns, waiting_share=0.0):
    """Stores runs of `plan` that took so many times as long as it predicts."""
    fields = json.loads(plan.to_json())
    del fields["version"]
    made_up = [
        {"plan": fields, "position": POSITION, "seconds": seconds}
        | {"waiting_seconds": waiting_share * seconds}
        for seconds in (slowdown / plan.tokens_per_second for slowdown in slowdowns)
    ]
    file_of(path).parent.mkdir(parents=True, exist_ok=True)
    file_of(path).write_text(json.dumps({"version": 1, "runs": made_up}))


def predicted(path, plan):
    """The decode speed that is now expected of `plan`."""
    limits = Limits(memory=plan.memory, context=CONTEXT)
    planner = request.prepare(path, None, None, limits, None).planner
    return planner.core.predict(plan, 16, POSITION).decode


@pytest.mark.parametrize("slowdown", [0.6, 2.5])
def test_a_plan_in_memory_comes_to_predict_the_median_run(path, slowdown):
    first = make_plan(path, context=CONTEXT)
    with powerinfer2.load(path, context=CONTEXT):
        pass  # The plan that this leaves in the cache folder is outdated by the runs.
    pretend(path, first, [slowdown, 3.9, 0.99 * slowdown])
    expected = pytest.approx(first.tokens_per_second / slowdown, rel=0.02)
    assert make_plan(path, context=CONTEXT).tokens_per_second == expected
    with powerinfer2.load(path, context=CONTEXT) as model:
        assert model.plan.tokens_per_second == expected
    assert "this model's last 3 runs" in cli("plan", path)[0]


def test_waiting_is_blamed_on_the_disk_and_not_on_the_cores(path, least_memory):
    whole = make_plan(path, context=CONTEXT)
    scarce = make_plan(path, context=CONTEXT, memory=least_memory(path, context=CONTEXT))
    assert scarce.staging_bytes
    pretend(path, scarce, [2], waiting_share=0.8)
    assert predicted(path, scarce) == pytest.approx(scarce.tokens_per_second / 2, rel=0.02)

    def in_memory_after(slowdown, busy_seconds):
        pretend(path, scarce, [slowdown], 1 - busy_seconds * scarce.tokens_per_second / slowdown)
        return predicted(path, whole)

    busy = 1 / whole.tokens_per_second
    assert in_memory_after(3, 2 * busy) == pytest.approx(in_memory_after(1.5, 2 * busy), rel=0.02)
    assert in_memory_after(3, 2 * busy) == pytest.approx(2 * in_memory_after(3, 4 * busy), rel=0.03)


@pytest.mark.parametrize("damage", ["text", "cores", "context", "off"])
def test_runs_that_cannot_be_used_change_nothing(path, damage, monkeypatch):
    plan = make_plan(path, context=CONTEXT)
    changes = {"cores": {"decode_cores": (999,)}, "context": {"context": 1 << 24}}
    pretend(path, dataclasses.replace(plan, **changes.get(damage, {})), [2])
    if damage == "text":
        file_of(path).write_text('{"version": 1, "runs": [')
    if damage == "off":
        monkeypatch.setenv("POWERINFER2_LEARN_SPEED", "0")
    assert make_plan(path, context=CONTEXT) == plan


def test_a_saved_profile_is_the_measured_one(path, tmp_path):
    cli("plan", path, "--save-device", tmp_path / "before.json")
    pretend(path, make_plan(path, context=CONTEXT), [2])
    cli("plan", path, "--save-device", tmp_path / "after.json")
    assert (tmp_path / "after.json").read_text() == (tmp_path / "before.json").read_text()


def test_steps_in_other_memory_than_the_plans_are_not_remembered(path, home, least_memory):
    with powerinfer2.load(path, context=CONTEXT, speculate=False) as model:
        model.resize(least_memory(path, context=CONTEXT))
        start = time.monotonic()
        while time.monotonic() < start + 1.5:
            model.generate("the", max_tokens=100, temperature=1)
    assert not (home / "runs").exists()


def test_a_short_run_is_not_remembered(path, home):
    with powerinfer2.load(path, context=CONTEXT) as model:
        model.generate("the", max_tokens=5)
    assert not (home / "runs").exists()


@pytest.mark.parametrize("ending", ["model.close()", "del model", "pass"])
def test_a_run_is_remembered_once_however_the_script_ends(path, python, ending):
    plan = make_plan(path, context=CONTEXT)
    pretend(path, plan, [1, 1, 1, 1, 3])
    python(
        f"""
        import sys, powerinfer2
        model, seconds, steps = powerinfer2.load(sys.argv[1], context=256, speculate=False), 0, 0
        while seconds < 1 or steps < 50:
            stats = model.generate("the", max_tokens=100, temperature=1).stats
            steps += (own := max(stats.generated_tokens - 1, 0))
            seconds += own / stats.decode_tokens_per_second if own else 0
        {ending}
        """,
        path,
    )
    *_, older, newest = stored = json.loads(file_of(path).read_text())["runs"]
    assert len(stored) == 5
    assert older["seconds"] == pytest.approx(3 / plan.tokens_per_second)
    assert 0 < newest["position"] < 101
    assert newest["waiting_seconds"] < newest["seconds"]


def test_removing_a_model_forgets_its_runs(path, home):
    pretend(path, make_plan(path, context=CONTEXT), [2])
    assert _core.RunHistory(file_of(path).read_text()).count == 1
    usage.forget(path)
    assert not any((home / "runs").iterdir())
