"""Threads, signals, forks and closing."""

import contextlib
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import checkpoints
import pytest

import powerinfer2


@pytest.fixture
def slow_model(streamed_file, least_memory):
    options = {"context": 512, "kernels": "scalar", "threads": 2}
    memory = least_memory(streamed_file, **options)
    with powerinfer2.load(streamed_file, memory=memory, **options) as model:
        yield model


def test_other_threads_run_while_a_model_computes(slow_model):
    started, stages = threading.Event(), []
    other = threading.Thread(target=lambda: started.wait() and stages.append("other"))
    other.start()
    slow_model.logits([5])
    period = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The other thread now runs only if the GIL is given up.
    try:
        started.set()
        # A busy system may take more than one call to schedule it.
        for _ in range(200):
            if not stages:
                slow_model.logits(checkpoints.IDS[:40])
        stages.append("computed")
    finally:
        sys.setswitchinterval(period)
    other.join()
    assert stages == ["other", "computed"]


@contextlib.contextmanager
def ctrl_c_in_native_code():
    """Interrupts a native call in its middle, however fast the machine is.

    A timer ticks all the time. Python runs the handler twice at one instruction only if native
    code keeps running there, and lets signals through.
    """
    instructions = []

    def tick(_, frame):
        instructions.append((frame, frame.f_lasti))
        if instructions.count(instructions[-1]) == 2:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_ctrl_c_in_mid_prefill_leaves_the_model_usable(tmp_path, least_memory):
    config = checkpoints.STREAMED["moe"] | {"max_position_embeddings": 30_000}
    path = powerinfer2.convert(checkpoints.write(tmp_path, config))
    options = {"context": 30_000, "kernels": "scalar", "threads": 2}
    prompt = "0" * 29_000  # It would take many minutes.
    with powerinfer2.load(path, memory=least_memory(path, **options), **options) as model:
        expected = [model.generate(text, max_tokens=3).tokens for text in (prompt[:40], "the")]
        stream = model.stream(prompt)
        with pytest.raises(KeyboardInterrupt), ctrl_c_in_native_code():
            next(stream)
        assert [
            model.generate(text, max_tokens=3).tokens for text in (prompt[:40], "the")
        ] == expected


def test_threads_and_interleaved_streams_get_their_own_answers(model):
    prompts = [f"{index} the sky" for index in range(6)]

    def answer(prompt):
        return model.generate(prompt, max_tokens=12).tokens

    expected = list(map(answer, prompts))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, prompts)) == expected
    steps = zip(*(model.stream(prompt, max_tokens=12) for prompt in prompts), strict=True)
    tokens = [[chunk.tokens[0] for chunk in step] for step in steps]
    assert [list(column) for column in zip(*tokens, strict=True)] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs affinities")
def test_the_callers_affinity_is_put_back(model):
    before = os.sched_getaffinity(0)
    model.generate("the", max_tokens=2)
    assert os.sched_getaffinity(0) == before


def test_use_after_close(model):
    stream = model.stream("the")
    model.close()
    for use in (
        model.reset,
        stream.__next__,
        lambda: model.tokenize("a"),
        lambda: model.logits([1]),
    ):
        with pytest.raises(powerinfer2.StateError, match="closed"):
            use()


def test_a_forked_child_is_refused_and_the_parent_goes_on(tiny_file, python):
    code = """
        model = powerinfer2.load(sys.argv[1], threads=2)
        before = model.generate("the", max_tokens=5).tokens
        if os.fork() == 0:
            try:
                model.generate("the")
            except powerinfer2.StateError:
                model = powerinfer2.load(sys.argv[1], threads=2)
                sys.exit(7 * (model.generate("the", max_tokens=5).tokens == before))
        status = os.waitstatus_to_exitcode(os.wait()[1])
        print(status, model.generate("the", max_tokens=5).tokens == before)
    """
    assert python(code, tiny_file) == "7 True"
