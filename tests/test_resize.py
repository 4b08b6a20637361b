"""`Model.resize` moves the ceiling, and changes no answer."""

import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from stateful import SAMPLING, converted, load, outcome, words

import powerinfer2
from powerinfer2._server import log, shrinkage

MIB = 1 << 20
AMPLE = 200 * MIB
CONTEXT = 256
STEPS = 60


def floor_of(model):
    with pytest.raises(powerinfer2.BudgetError) as refusal:
        model.resize(1)
    return refusal.value.minimum


def streamed(chunks):
    """What `outcome` would give for the answer that these chunks make."""
    tokens = [token for chunk in chunks for token in chunk.tokens]
    return tokens, [own for chunk in chunks for own in chunk.logprobs], chunks[-1].finish_reason


def resize_at_random(path, seed, **options):
    """Three conversations take their steps in a random order, with a resize before each."""
    draw, options = random.Random(seed), options | {"context": CONTEXT}
    with (
        load(path, memory=AMPLE, speculate=False, **options) as steady,
        load(path, memory=AMPLE, threads=draw.choice([1, 2, 3]), **options) as model,
    ):
        floor, size, finished = floor_of(model), path.stat().st_size, 0
        prompts = [words("shared", 66) + words(topic, 5) for topic in range(3)]
        streams = [model.stream(prompt, **SAMPLING) for prompt in prompts]
        chunks = [[] for _ in prompts]
        for _ in range(STEPS):
            memory = draw.choice([floor, AMPLE, floor + int(1.5 * draw.random() ** 2 * size)])
            model.resize(memory)
            runtime = model.runtime
            assert runtime.most_memory <= runtime.memory == memory
            assert runtime.context == CONTEXT
            if draw.random() < 0.1:
                ids, stepwise = words(draw.random(), 6), draw.random() < 0.5
                assert (
                    model.logits(ids, stepwise=stepwise).tobytes() == steady.logits(ids).tobytes()
                )
                continue
            own = draw.randrange(len(prompts))
            chunks[own].append(next(streams[own]))
            if chunks[own][-1].finish_reason:
                expected = steady.generate(prompts[own], **SAMPLING)
                assert streamed(chunks[own]) == outcome(expected)
                prompts[own] += expected.tokens + words(draw.random(), draw.randrange(1, 12))
                streams[own], chunks[own] = model.stream(prompts[own], **SAMPLING), []
                finished += 1
        assert finished >= 3


@pytest.mark.parametrize(("seed", "kv"), [(0, "f16"), (1, "q8")])
def test_random_resizes_between_steps(streamed_file, seed, kv):
    resize_at_random(streamed_file, seed, kv=kv)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "nemotron_h", "gemma4_e", "glm4_moe_lite"])
def test_random_resizes_with_each_kind_of_state(cache, name):
    resize_at_random(converted(cache, name), name)


def test_the_reads_follow_the_ceiling(streamed_file):
    def read():
        return model.generate(words(0, 4), **SAMPLING).stats.flash_bytes

    with load(streamed_file, memory=AMPLE, context=CONTEXT) as model:
        plan = model.plan
        assert read() == 0
        model.resize(floor_of(model))
        assert read() > streamed_file.stat().st_size
        model.resize("200MiB")
        model.logits(words(1, 200))  # It uses every expert.
        assert read() == 0
        assert (model.runtime.memory, model.plan) == (AMPLE, plan)


def test_a_model_that_was_loaded_at_its_floor_grows(streamed_file, least_memory):
    memory = least_memory(streamed_file, context=CONTEXT, threads=1)
    with load(streamed_file, memory=memory, context=CONTEXT) as model:
        expected = model.logits(words(1, 200)).tobytes()
        model.resize(AMPLE)
        assert model.logits(words(1, 200)).tobytes() == expected
        assert model.generate(words(0, 4), **SAMPLING).stats.flash_bytes == 0
        model.resize(memory)


def test_another_thread_resizes_while_answers_stream(streamed_file):
    prompt, options = words(0, 20), SAMPLING | {"max_tokens": 12}
    with load(streamed_file, memory=AMPLE, context=CONTEXT, threads=2) as model:
        expected, floor = outcome(model.generate(prompt, **options)), floor_of(model)
        finished = threading.Event()

        def keep_answering():
            while True:
                assert streamed(list(model.stream(prompt, **options))) == expected
                if finished.is_set():
                    return

        with ThreadPoolExecutor(2) as pool:
            answering = [pool.submit(keep_answering) for _ in range(2)]
            try:
                for memory in [floor, floor + 2 * MIB, AMPLE] * 5:
                    model.resize(memory)
                    assert model.runtime.memory == memory
                    model.generate(prompt, max_tokens=1)  # Lets the others have a pass.
            finally:
                finished.set()
            for own in answering:
                own.result()


def test_a_refusal_changes_nothing(streamed_file):
    with load(streamed_file, memory=AMPLE, context=CONTEXT) as model:
        before, floor = model.runtime, floor_of(model)
        for memory in (0, floor - 1):
            with pytest.raises(powerinfer2.BudgetError, match="at least"):
                model.resize(memory)
        for memory in ("lots", -1, 2**80):
            with pytest.raises(powerinfer2.ArgumentError, match="`memory`"):
                model.resize(memory)
        with pytest.raises(TypeError, match="`memory`"):
            model.resize([1])
        assert model.runtime == before
        assert model.generate("the", max_tokens=2).stats.flash_bytes == 0
    with pytest.raises(powerinfer2.StateError, match="closed"):
        model.resize(AMPLE)
    assert model.runtime == before


def test_the_ceiling_covers_the_reserve_as_far_as_the_model_can_spare_it(tiny_file):
    with load(tiny_file, memory=AMPLE, reserve=8 * MIB, context=CONTEXT) as model:
        floor = floor_of(model)
        for spare, reserved in [(20 * MIB, 8 * MIB), (MIB, MIB), (0, 0), (9 * MIB, 8 * MIB)]:
            model.resize(floor + spare)
            assert model.runtime.reserved == reserved
            assert model.runtime.memory == floor + spare - reserved


def test_none_follows_the_system_again(streamed_file):
    with load(streamed_file, memory=AMPLE, context=CONTEXT) as model:
        expected = outcome(model.generate("the", **SAMPLING))
        model.resize(floor := floor_of(model))
        model.resize(None)
        assert model.runtime.memory > floor
        assert outcome(model.generate("the", **SAMPLING)) == expected


def test_more_than_the_system_has_gets_a_notice(streamed_file, monkeypatch):
    with load(streamed_file, memory=AMPLE, context=CONTEXT) as model:
        floor = floor_of(model)
        limit = types.SimpleNamespace(total=256 * MIB, left=0, is_cgroup=True)
        monkeypatch.setattr(powerinfer2._core, "memory_limit", lambda: limit)
        model.resize(floor)  # Shrinking gets no warning, however little is left.
        with pytest.warns(powerinfer2.PowerInferWarning, match="1 GiB.*limited to 256 MiB"):
            model.resize("1GiB")
        assert floor <= model.runtime.memory <= 1 << 30


def test_a_server_logs_once_that_its_model_has_shrunk(streamed_file, monkeypatch):
    lines = []
    monkeypatch.setattr(log, "write_line", lines.append)
    with load(streamed_file, memory=AMPLE, context=CONTEXT) as model:
        notice, floor = shrinkage.ShrinkageNotice(model), floor_of(model)
        for memory, count in [(AMPLE // 2, 0), (floor, 1), (AMPLE, 1), (floor, 1)]:
            model.resize(memory)
            notice.check()
            assert len(lines) == count
    assert "the model has shrunk" in lines[0]
