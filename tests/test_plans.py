"""Making, saving and following plans, and their predictions against sums done by hand."""

import json
import os
import random
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import checkpoints
import pytest
import steady_device
from readers import READERS
from synthetic import Synthetic
from test_cli import cli
from test_damaged_files import leaves

import powerinfer2
from powerinfer2 import Plan, PlanError, make_plan
from powerinfer2._planning import host, planner, request
from powerinfer2._planning.limits import Limits

CONTEXT = 128
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def plan(streamed_file, least_memory):
    memory = least_memory(streamed_file, context=CONTEXT) + (4 << 20)
    return make_plan(streamed_file, memory=memory, context=CONTEXT)


def read_sizes(model):
    model.take_trace()
    model.logits(checkpoints.IDS[:12], stepwise=True)
    events = json.loads(model.take_trace())["traceEvents"]
    return [event["args"]["bytes"] for event in events if event["name"] == "read"]


def threads():
    return set(Path("/proc/self/task").iterdir())


def affinities(tasks, name):
    named = (task for task in tasks if (task / "comm").read_text().startswith(name))
    return [os.sched_getaffinity(int(task.name)) for task in named]


def test_load_follows_the_plan_that_make_plan_gives(streamed_file, plan, tmp_path):
    assert powerinfer2.load(streamed_file, memory=plan.memory, context=CONTEXT).plan == plan
    assert plan.staging_bytes > 0
    plan.save(tmp_path / "plan.json")
    for given in (plan, tmp_path / "plan.json", str(tmp_path / "plan.json")):
        model = powerinfer2.load(streamed_file, plan=given)
        assert (model.plan, model.runtime.context) == (plan, CONTEXT)
    assert Plan.from_json(plan.to_json()) == plan


def test_a_second_load_neither_measures_nor_solves(streamed_file, plan, monkeypatch):
    budgets = [{}, {"memory": plan.memory, "context": CONTEXT}]
    first = [powerinfer2.load(streamed_file, **budget).plan for budget in budgets]
    monkeypatch.delattr(host.Host, "_measure")
    monkeypatch.delattr(planner.Planner, "plan")
    host._measured.clear()
    assert [powerinfer2.load(streamed_file, **budget).plan for budget in budgets] == first


def test_z3_plans_the_same_from_outside_the_process(streamed_file, plan, python):
    code = """
        from powerinfer2._planning import limits, request, smt
        smt._SECONDS = 60
        wanted = limits.Limits(memory=int(sys.argv[2]), context=128)
        planner = request.prepare(sys.argv[1], "q4", None, wanted, None).planner
        plan = planner.plan()
        assert planner.solver == "Z3"
        assert "z3" not in sys.modules and "numpy" not in sys.modules
        print(plan.to_json())
    """
    assert Plan.from_json(python(code, streamed_file, plan.memory, POWERINFER2_SOLVER="z3")) == plan


def test_a_damaged_or_unwritable_cache_costs_only_time(tiny_file, tmp_path, monkeypatch):
    cache = Path(os.environ["POWERINFER2_CACHE"])
    expected = powerinfer2.load(tiny_file).plan
    for file in (cache / "plans").iterdir():
        file.write_bytes(b"\xff{")
    assert powerinfer2.load(tiny_file).plan == expected
    shutil.copytree(cache / "devices", tmp_path / "devices")
    (tmp_path / "plans").touch()
    monkeypatch.setenv("POWERINFER2_CACHE", str(tmp_path))
    assert powerinfer2.load(tiny_file).plan == expected


# A model whose sizes need no padding, so that its work can be counted by hand.
HIDDEN, LAYERS, KV_WIDTH, VOCABULARY = 256, 4, 128, 352
COUNTED = {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
COUNTED |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
Q8_BYTES = 34 / 32
# A plan predicts decode at this position, and prefill of this many tokens.
POSITION, PROMPT_TOKENS = 192, 512
INSTANT = dict.fromkeys(("gemv", "gemm", "attention", "stream", "flash"), 1e18) | {
    "read_seconds": 0
}


class Counted(NamedTuple):
    """A converted model, and the weights that one token goes through."""

    path: Path
    attention_weights: int
    ffn_weights: int
    head_weights: int

    @property
    def weights(self):
        return self.attention_weights + self.ffn_weights + self.head_weights


@pytest.fixture(scope="module", params=["dense", "mixture"])
def counted(request, tmp_path_factory):
    if request.param == "dense":
        config, neurons = checkpoints.LLAMA | {"intermediate_size": 3072}, 3072
    else:
        experts = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 512}
        config, neurons = checkpoints.MIXTRAL | experts, 2 * 512
    folder = checkpoints.write(tmp_path_factory.mktemp("counted"), config | COUNTED)
    return Counted(
        powerinfer2.convert(folder, weights="q8"),
        attention_weights=LAYERS * HIDDEN * (2 * HIDDEN + 2 * KV_WIDTH),
        ffn_weights=LAYERS * 3 * HIDDEN * neurons,
        head_weights=VOCABULARY * HIDDEN,
    )


@pytest.fixture
def plan_with(counted, tmp_path):
    """Plans for one core of a device on which only the given rates cost any time."""

    def make(memory=None, context=PROMPT_TOKENS, **rates):
        (tmp_path / "device").write_text(steady_device.profile(**INSTANT | rates).to_json())
        device = {"device": tmp_path / "device", "cores": 1}
        return make_plan(counted.path, memory=memory, context=context, **device)

    return make


def test_slow_arithmetic_is_predicted_from_the_multiply_adds(counted, plan_with):
    plan = plan_with(gemv=1e8, gemm=4e8, attention=5e7)
    per_position = LAYERS * 2 * HIDDEN  # A score, and a share of the values' sum, in every head.
    decode = counted.weights / 1e8 + per_position * POSITION / 5e7
    # Only the last token of a prompt needs the head.
    prefill = (counted.weights - counted.head_weights) / 4e8
    prefill += per_position * (PROMPT_TOKENS / 2) / 5e7
    assert plan.bottleneck == "compute"
    assert 1 / plan.tokens_per_second == pytest.approx(decode, rel=0.005)
    assert 1 / plan.prefill_tokens_per_second == pytest.approx(prefill, rel=0.005)


def test_slow_memory_is_predicted_from_the_bytes(counted, plan_with):
    plan = plan_with(stream=1e8)
    kv_bytes = POSITION * LAYERS * 2 * KV_WIDTH * 2
    assert plan.bottleneck == "memory"
    # The 2% are for the clusters' partial sums, which the model counts too.
    expected = (counted.weights * Q8_BYTES + kv_bytes) / 1e8
    assert 1 / plan.tokens_per_second == pytest.approx(expected, rel=0.02)


def test_slow_flash_is_predicted_from_the_bytes_that_do_not_fit(counted, plan_with):
    """At the least memory, with a context that the KV cache fills, no weight stays resident."""
    with pytest.raises(powerinfer2.BudgetError) as refusal:
        plan_with(memory=1, context=POSITION)
    plan = plan_with(memory=refusal.value.minimum, context=POSITION, flash=1e6)
    assert plan.bottleneck == "flash"
    assert 1e6 / plan.tokens_per_second == pytest.approx(counted.weights * Q8_BYTES, rel=0.02)


@pytest.mark.parametrize("counted", ["dense"], indirect=True)
def test_the_predicted_reads_are_those_that_the_engine_makes(counted, plan_with):
    ffn_bytes, cluster_bytes = counted.ffn_weights * Q8_BYTES, 128 * 3 * HIDDEN * Q8_BYTES
    plan = plan_with(memory=plan_with().memory - int(0.8 * ffn_bytes), flash=1e6)
    with powerinfer2.load(counted.path, plan=plan, speculate=False) as model:
        chunks = list(model.stream("0" * (POSITION - 12), max_tokens=13, temperature=2.0, seed=0))
    read = (chunks[12].stats.flash_bytes - chunks[2].stats.flash_bytes) / 10
    assert read > 20 * cluster_bytes
    # The engine holds whole pages, and the cost model fractions of them.
    assert 1e6 / plan.tokens_per_second == pytest.approx(read, abs=3 * cluster_bytes)


def test_a_speed_alone_gets_the_least_memory(streamed_file, least_memory):
    top = make_plan(streamed_file, context=CONTEXT)
    speed = 0.7 * top.tokens_per_second
    plan = make_plan(streamed_file, min_speed=speed, context=CONTEXT)
    assert plan.tokens_per_second >= speed
    with pytest.raises(ValueError, match="`min_speed` conflicts with `memory`"):
        make_plan(streamed_file, min_speed=speed, memory=plan.memory - 2**20, context=CONTEXT)
    slowest = make_plan(streamed_file, min_speed=0.001, context=CONTEXT)
    assert 0 <= slowest.memory - least_memory(streamed_file, context=CONTEXT) < 2**20
    assert powerinfer2.load(streamed_file, plan=slowest).generate("the", max_tokens=2).tokens


@pytest.mark.parametrize(
    ("name", "values"),
    [("cores", [0, [], [-1], [5000]]), ("min_speed", [0, -1, float("nan"), float("inf"), 1e12])],
)
def test_wrong_limits_are_refused_by_name(tiny_file, name, values):
    for value in values:
        with pytest.raises(powerinfer2.ArgumentError, match=name):
            make_plan(tiny_file, **{name: value})
    with pytest.raises(TypeError, match=name):
        make_plan(tiny_file, **{name: "2"})


@on_linux
@pytest.mark.parametrize("reader", READERS)
def test_the_engine_obeys_the_cores(streamed_file, plan, reader):
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    placed = {"prefill_threads": 3, "prefill_cores": [last], "io_core": last}
    placed |= {"decode_threads": 2, "decode_cores": [first], "memory": plan.memory + (1 << 20)}
    before = threads()
    model = powerinfer2.load(streamed_file, plan=replace(plan, **placed), reader=reader)
    answer = model.generate("the sky is blue", max_tokens=8)
    assert sorted(map(sorted, affinities(threads() - before, "pi2-compute"))) == [
        [first],
        [last],
        [last],
    ]
    assert {last} in affinities(threads() - before, "pi2-read")
    assert (
        answer.tokens
        == powerinfer2.load(streamed_file).generate("the sky is blue", max_tokens=8).tokens
    )


@on_linux
def test_a_pread_pool_keeps_to_the_allowed_cores(streamed_file, plan):
    last, before = max(os.sched_getaffinity(0)), threads()
    alone = make_plan(streamed_file, memory=plan.memory, context=CONTEXT, cores=[last])
    model = powerinfer2.load(streamed_file, plan=alone, reader="pread")
    model.generate("the sky is blue", max_tokens=20)
    assert {frozenset(cores) for cores in affinities(threads() - before, "pi2")} == {
        frozenset([last])
    }


def test_the_engine_obeys_the_sizes(streamed_file, plan):
    def load(**changes):
        traced = replace(plan, memory=plan.memory + (9 << 20), prefill_chunk=16)
        edited = replace(traced, **changes)
        return powerinfer2.load(streamed_file, plan=edited, trace=True, speculate=False)

    assert max(read_sizes(load(cluster_request_bytes=None))) > 16384
    assert max(read_sizes(load(cluster_request_bytes=16384))) == 16384
    little, much = (
        load(staging_bytes=size).generate("the", max_tokens=20).stats for size in (0, 2 << 20)
    )
    assert much.cache_hit_rate < little.cache_hit_rate
    for chunk in (8, 32):
        model = load(prefill_chunk=chunk)
        model.logits(checkpoints.IDS[:64])
        events = json.loads(model.take_trace())["traceEvents"]
        assert sum(event["name"] == "head" for event in events) == 64 // chunk


def test_the_engine_obeys_the_bundle_fields(tmp_path, least_with_trunk):
    model = Synthetic(hidden=512, layers=6, vocabulary=350)
    path = powerinfer2.convert(checkpoints.write_synthetic(tmp_path, model))
    memory = least_with_trunk(path, context=CONTEXT, trace=True) + (1 << 20)
    plan = make_plan(path, context=CONTEXT)
    plan = replace(plan, memory=memory, prefill_chunk=16, bundle_request_bytes=8192)

    def sizes(**changes):
        return read_sizes(powerinfer2.load(path, plan=replace(plan, **changes), trace=True))

    assert (
        len(sizes(bundle_request_bytes=4096))
        > len(sizes())
        > len(sizes(bundle_request_bytes=16384))
    )
    assert len(sizes(bundle_reads="two-phase")) > len(sizes())
    assert sum(sizes(cold_bytes=1 << 20)) != sum(sizes())
    with pytest.raises(PlanError, match='mode="auto"'):
        powerinfer2.load(path, plan=plan, mode="exact")


def test_a_plan_for_something_else_is_refused(streamed_file, tiny_file, folder, plan):
    def refused(why, path=streamed_file, plan=plan, **options):
        with pytest.raises(PlanError, match=why):
            powerinfer2.load(path, plan=plan, **options)

    refused("for the model streamed", path=tiny_file)
    refused("for Snapdragon", plan=make_plan(streamed_file, device="snapdragon-8-gen-3"))
    refused("core 4000", plan=replace(plan, io_core=4000))
    refused("`context` is 64", context=64)
    refused("`memory` is", memory="1G")
    before = make_plan(folder)
    tensors = checkpoints.weights(checkpoints.LLAMA)
    tensors["model.norm.weight"] *= 2
    refused("another conversion", path=checkpoints.write(folder, tensors=tensors), plan=before)
    with pytest.raises(TypeError, match="plan"):
        powerinfer2.load(streamed_file, plan={})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_as_an_editor_saves_it(plan, tmp_path, encoding):
    (tmp_path / "plan").write_text(plan.to_json(), encoding, newline="\r\n")
    assert Plan.load(tmp_path / "plan") == plan


def test_damaged_plans(streamed_file, plan):
    fields = json.loads(plan.to_json())
    for text, why in [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "no `version`"),
        (json.dumps(fields | {"version": 2}), "version 2"),
        (json.dumps(fields | {"turbo": 1}), "turbo"),
        (json.dumps({k: v for k, v in fields.items() if k != "memory"}), "lacks `memory`"),
    ]:
        with pytest.raises(PlanError, match=why):
            Plan.from_json(text)
    expected, accepted = powerinfer2.load(streamed_file).logits([5, 6]).tobytes(), 0
    for name in fields:
        for value in (0, 1, -1, 1.5, 2**40, 2**70, True, None, "x", [], [0, 0], float("nan")):
            try:
                edited = Plan.from_json(json.dumps(fields | {name: value}))
                model = powerinfer2.load(streamed_file, plan=edited)
                assert model.logits([5, 6]).tobytes() == expected
                accepted += 1
            except powerinfer2.ArgumentError:
                pass
    assert 10 < accepted < 60


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"memory": "1G"}, '`memory` is "1G", but must be a whole number'),
        ({"memory": True}, "`memory` is true, but must be a whole number"),
        ({"memory": 2**70}, "`memory` is 1180591620717411303424"),
        ({"decode_cores": [0, -1]}, r"`decode_cores\[1\]` is -1, but must be a whole number"),
        ({"bundle_reads": {"whole": None}}, "`bundle_reads` is .* must be a name in quotes"),
        ({"gpu": ["a", "discrete", 1, [1], [], [], True, 0.1, 0.1]}, "`gpu` is .* be an object"),
        ({"decode_cores": []}, "`decode_cores` names no core"),
        ({"prefill_chunk": 0}, "`prefill_chunk` is 0, but must be from 1 to 4096"),
        ({"tokens_per_second": -1.5}, "`tokens_per_second` is -1.5, but must be 0 or more"),
        ({"tokens_per_second": float("nan")}, "`tokens_per_second` is nan"),
        ({"bundle_reads": "all"}, "`bundle_reads` .* must be one of `whole`, `two-phase`"),
        ({"bundle_reads": 1}, "`bundle_reads` is 1, but must be a name"),
        ({"model": "\ud800"}, "`model` is"),
        ({"draft": object()}, "`draft` is <object"),
        ({"gpu": 1}, "`gpu` is 1, but must be an object"),
        ({"gpu": {}}, "it lacks `gpu.adapter`"),
        ({"gpu": {"turbo": 1}}, 'it has an unknown field "gpu.turbo"'),
    ],
)
def test_a_wrong_field_of_an_edited_plan_is_named(tiny_file, change, why):
    with pytest.raises(PlanError, match=f"^in the plan, {why}"):
        replace(make_plan(tiny_file), **change)


def test_the_parts_of_the_memory_add_up_to_the_plans(streamed_file, plan):
    names = ("fixed_weights", "runtime", "draft", "scratch", "kv_cache", "kv_room", "staging")
    names += ("cold_segment", "embeddings", "trunk", "hot_segment", "unused")
    for memory in (plan.memory, 1 << 30):
        limits = Limits(memory=memory, context=CONTEXT)
        own = request.prepare(streamed_file, "q4", None, limits, None).planner
        layout = own.costs.layout(own.plan())
        assert sum(getattr(layout, name) for name in names) == memory
        assert (layout.hot_segment == layout.full_hot_segment) == (memory == 1 << 30)
    assert layout.kv_room == 3 * layout.full_kv_cache


def test_damaged_device_profiles(tiny_file, tmp_path):
    good, draw, refused = host.load_device("snapdragon-8-gen-3").to_json(), random.Random(0), 0
    for _ in range(60):
        fields = json.loads(good)
        node, key = draw.choice(list(leaves(fields)))
        node[key] = draw.choice([0, 1, -1, 1e-300, 1e29, 1e308, 2**61, None, "x", []])
        (tmp_path / "device.json").write_text(json.dumps(fields))
        try:
            assert make_plan(tiny_file, device=tmp_path / "device.json").tokens_per_second > 0
        except powerinfer2.ArgumentError:
            refused += 1
    assert 20 < refused < 55


def test_the_command_line(streamed_file, plan, tmp_path):
    limits = ("--memory", plan.memory, "--context", CONTEXT)
    files = ("--output", tmp_path / "plan", "--save-device", tmp_path / "device")
    out, _ = cli("plan", streamed_file, *limits, *files)
    assert Plan.load(tmp_path / "plan") == plan
    for words in ("hot segment", "bottleneck", f"{plan.tokens_per_second:.3g}  <- this plan"):
        assert words in out
    out, _ = cli("plan", streamed_file, *limits, "--device", tmp_path / "device", "--json")
    assert Plan.from_json(out) == plan
    out, _ = cli("plan", streamed_file, "--device", "snapdragon-8-gen-3", "--cores", "0-1")
    assert "not measured" in out
    assert "on cores 0-1" in out

    work = ("--prompt-tokens", 20, "--max-tokens", 8, "--plan", tmp_path / "plan")
    result = json.loads(cli("bench", streamed_file, *work, "--json")[0])
    # `bench` predicts for a shorter prompt than the plan does, but from the same plan.
    assert result["decode"]["predicted"] == pytest.approx(plan.tokens_per_second, rel=0.3)
    assert min(result["decode"]["measured"], result["flash_bytes_per_token"]) > 0
    assert "predicted" in cli("bench", streamed_file, *work)[0]
