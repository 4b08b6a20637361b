"""`kv="q8"` is near f16, takes less memory, and is as invariant."""

import json
from dataclasses import replace

import checkpoints
import numpy as np
import pytest
from families import relative_errors
from stateful import CONTEXT, SAMPLING, converted, load, outcome, words

import powerinfer2
from powerinfer2.cli import main

# More than a ring holds, so that its frames are used again.
IDS = words("kv", 700)
# Plain attention, windows with sinks, layers that share a cache, a latent cache, and a hybrid.
NAMES = ["granite", "gpt_oss", "gemma4_e", "glm4_moe_lite", "qwen3_5_moe"]


@pytest.fixture(scope="module", params=NAMES)
def path(request, cache):
    return converted(cache, request.param)


@pytest.fixture(scope="module")
def expected(path):
    with load(path, kv="q8") as model:
        return model.logits(IDS)


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    """A model whose KV cache is large enough for memory to decide the context."""
    config = checkpoints.LLAMA | {"max_position_embeddings": 9000, "num_hidden_layers": 4}
    config |= {"head_dim": 64, "num_key_value_heads": 6}
    folder = checkpoints.write(tmp_path_factory.mktemp("long"), config)
    return powerinfer2.convert(folder, weights="q8")


def test_it_differs_from_f16_but_is_near(path, expected):
    with load(path) as model:
        errors = relative_errors(expected[:200], model.logits(IDS[:200]))
    assert 0 < np.median(errors) < 0.05


def test_decoding_threads_and_kernels(path, expected):
    with load(path, kv="q8", threads=3) as model:
        assert model.logits(IDS[:70], stepwise=True).tobytes() == expected[:70].tobytes()
    with load(path, kv="q8", kernels="scalar") as model:
        assert model.logits(IDS[:70]).tobytes() == expected[:70].tobytes()


def test_a_ring_equals_a_whole_cache(path, expected):
    with load(path, kv="q8", context=600) as model:
        assert model.logits(IDS[:600]).tobytes() == expected[:600].tobytes()


def test_the_least_memory_and_batches(path, expected, least_memory):
    prompts = [IDS[:90], IDS[:70] + words(0, 9), [40]]
    memory = least_memory(path, context=CONTEXT, threads=1, kv="q8")
    with load(path, kv="q8", memory=memory) as model, load(path, kv="q8", speculate=False) as lone:
        assert model.logits(IDS).tobytes() == expected.tobytes()
        for prompt, answer in zip(prompts, model.batch(prompts, **SAMPLING), strict=True):
            lone.reset()
            assert outcome(answer) == outcome(lone.generate(prompt, **SAMPLING))


def test_the_prompt_cache_keeps_the_precisions_apart(path, tmp_path):
    def ask(kv):
        with load(path, kv=kv, prompt_cache=tmp_path) as model:
            return model.generate(IDS[:200], **SAMPLING)

    computed = {kv: ask(kv) for kv in ("f16", "q8")}
    for kv, answer in computed.items():
        restored = ask(kv)
        assert answer.stats.reused_tokens == 0 < restored.stats.reused_tokens
        assert outcome(restored) == outcome(answer)


def test_a_token_takes_little_over_half_the_bytes(long_file, least_memory):
    def growth(kv):
        short, long = (least_memory(long_file, context=n, kv=kv) for n in (1024, 8192))
        return long - short

    # The room for a request grows with the context too.
    assert 0.5 < growth("q8") / growth("f16") < 0.65


def test_a_plan_sets_it_and_is_not_contradicted(tiny_file):
    plan = powerinfer2.make_plan(tiny_file, kv="q8")
    assert powerinfer2.Plan.from_json(plan.to_json()).kv == "q8"
    for options in ({}, {"kv": "q8"}):
        assert powerinfer2.load(tiny_file, plan=plan, **options).runtime.kv == "q8"
    with pytest.raises(powerinfer2.PlanError, match="`kv` is f16, but the plan has q8"):
        powerinfer2.load(tiny_file, plan=plan, kv="f16")
    with pytest.raises(powerinfer2.PlanError, match="q4"):
        replace(plan, kv="q4")
    older = {key: value for key, value in json.loads(plan.to_json()).items() if key != "kv"}
    assert powerinfer2.Plan.from_json(json.dumps(older)).kv == "f16"


def test_a_remembered_plan_is_for_one_precision(tiny_file):
    for kv in (None, "q8", "f16", "q8"):
        with powerinfer2.load(tiny_file, memory="100MiB", kv=kv) as model:
            assert model.plan.kv == model.runtime.kv == (kv or "f16")


@pytest.mark.parametrize("call", [powerinfer2.load, powerinfer2.make_plan])
def test_wrong_values(tiny_file, call):
    with pytest.raises(powerinfer2.ArgumentError, match="`kv` is 'q4'; choose one of f16, q8"):
        call(tiny_file, kv="q4")
    with pytest.raises(TypeError, match="`kv`"):
        call(tiny_file, kv=8)


def test_it_is_offered_where_memory_limits_the_context(long_file, least_memory):
    memory, contexts = least_memory(long_file, context=1024), {}
    with pytest.raises(powerinfer2.BudgetError, match='kv="q8"'):
        powerinfer2.load(long_file, memory=memory, context=1300)
    for kv, offers in (("f16", 1), ("q8", 0)):
        with pytest.warns(powerinfer2.PowerInferWarning, match="4096 do not fit") as notices:
            model = powerinfer2.load(long_file, memory=memory, kv=kv)
        assert str(notices[0].message).count('kv="q8"') == offers
        contexts[kv] = model.runtime.context
        for call in (model.generate, model.logits):
            with pytest.raises(powerinfer2.ContextError) as overflow:
                call([7] * 4000)
            assert str(overflow.value).count('kv="q8"') == offers
            assert (overflow.value.tokens, overflow.value.context) == (4000, contexts[kv])
    assert contexts["q8"] > contexts["f16"]
    with pytest.raises(powerinfer2.ContextError) as overflow:
        powerinfer2.load(long_file, context=64).generate([7] * 65)
    assert "q8" not in str(overflow.value)


def test_the_command_line(tiny_file, tmp_path, capsys):
    model, plan = str(tiny_file), str(tmp_path / "plan.json")
    assert main(["plan", model, "--kv", "q8", "-o", plan]) == 0
    assert "tokens in q8" in capsys.readouterr().out
    work = ["--prompt-tokens", "8", "--max-tokens", "4", "--rounds", "1", "--json"]
    assert main(["bench", model, "--kv", "q8", *work]) == 0
    assert json.loads(capsys.readouterr().out)["plan"]["kv"] == "q8"
    assert main(["run", model, "the sky", "--plan", plan, "--kv", "f16"]) == 1
    assert "the plan has q8" in capsys.readouterr().err
