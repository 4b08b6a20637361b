import dataclasses
import os
import signal
import subprocess
import sys
import textwrap

import checkpoints
import pytest
import steady_device

import powerinfer2
from powerinfer2 import _core
from powerinfer2._planning import smt

# A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Keeps converted models and chats out of the user's own folders."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POWERINFER2_CACHE", str(folder))
        patch.setenv("POWERINFER2_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setenv("POWERINFER2_SOLVER", "search")  # Z3 takes a process for each new plan.
        # A test's hit rates and plans must not depend on the tests that ran before it.
        patch.setenv("POWERINFER2_LEARN_USAGE", "0")
        patch.setenv("POWERINFER2_LEARN_SPEED", "0")
        patch.setenv("POWERINFER2_GPU", "llvmpipe")
        # That layer of Mesa's complains if there is no screen.
        patch.setenv("NODEVICE_SELECT", "1")
        steady_device.store()
        yield folder


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A data folder of this test's own, which does not exist yet."""
    monkeypatch.setenv("POWERINFER2_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def z3(monkeypatch):
    """Makes Z3 the solver, with time enough on a busy machine."""
    monkeypatch.setenv("POWERINFER2_SOLVER", "z3")
    monkeypatch.setattr(smt, "_SECONDS", 60)
    return smt.Z3()


@pytest.fixture
def folder(tmp_path):
    return checkpoints.write(tmp_path / "checkpoint")


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    return powerinfer2.convert(checkpoints.write(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def model(tiny_file):
    with powerinfer2.load(tiny_file) as loaded:
        yield loaded


@pytest.fixture(scope="session", params=checkpoints.STREAMED)
def streamed_file(request, tmp_path_factory):
    config = checkpoints.STREAMED[request.param]
    return powerinfer2.convert(checkpoints.write(tmp_path_factory.mktemp("streamed"), config))


@pytest.fixture(scope="session")
def slow_files(tmp_path_factory):
    """A model and a plan whose passes are short, but whose context takes many minutes to fill."""
    folder, shape = tmp_path_factory.mktemp("slow"), {"max_position_embeddings": 30_000}
    path = powerinfer2.convert(checkpoints.write(folder, checkpoints.STREAMED["dense"] | shape))
    plan = powerinfer2.make_plan(path, context=30_000)
    dataclasses.replace(plan, prefill_chunk=8, prefill_threads=1).save(folder / "plan.json")
    return path, folder / "plan.json"


@pytest.fixture(scope="session")
def least_memory():
    def least(path, **options):
        with pytest.raises(powerinfer2.BudgetError) as refusal:
            powerinfer2.load(path, memory=1, **options)
        return refusal.value.minimum

    return least


@pytest.fixture(scope="session")
def least_with_trunk(least_memory):
    """About the least memory in which only clusters stream."""
    return lambda path, **options: (
        least_memory(path, **options) + _core.read_header(path).trunk_bytes
    )


@pytest.fixture(scope="session")
def python():
    """Runs code in a new process, which has imported `os`, `sys` and `powerinfer2`."""

    def run(code, *arguments, status=0, **environment):
        program = "import os, sys, powerinfer2\n" + textwrap.dedent(code)
        command = [sys.executable, "-c", program, *map(str, arguments)]
        done = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == status, done.stderr
        return done.stdout.strip()

    return run
