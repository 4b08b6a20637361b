"""Android's restrictions, simulated on Linux. None of this has run on a phone."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import seccomp

import powerinfer2

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not seccomp.NUMBERS, reason="needs seccomp"
)
ANDROID = {"ANDROID_ROOT": "/system", "ANDROID_DATA": "/data"}
FORBIDDEN = "io_uring_setup=TRAP, mlock=TRAP, mlock2=TRAP, mlockall=TRAP"
CONTAINER = "io_uring_setup=fail_with(errno.EPERM)"
PROMPT, OPTIONS = "the sky is blue", {"max_tokens": 20, "temperature": 1, "seed": 1}


@pytest.fixture(scope="module")
def restricted(streamed_file, least_memory, python):
    """Generates from flash in a child whose system calls are filtered, and checks the answer."""
    expected = powerinfer2.load(streamed_file).generate(PROMPT, **OPTIONS).tokens
    # Buffered reads need a few MiB more than direct ones.
    memory = least_memory(streamed_file, context=64) + (5 << 20)

    def run(actions, before="", between="", status=0, **environment):
        code = f"""
            import errno, json, signal, warnings
            from seccomp import KILL, TRAP, fail_with, install
            install({actions})
            {before}
            with warnings.catch_warnings(record=True) as notices:
                model = powerinfer2.load(sys.argv[1], memory={memory}, context=64, threads=2)
                {between}
                answer = model.generate({PROMPT!r}, **{OPTIONS})
            assert answer.tokens == {expected} and answer.stats.flash_bytes > 0
            print(json.dumps([model.runtime.reader, [str(notice.message) for notice in notices]]))
        """
        environment["PYTHONPATH"] = str(Path(__file__).parent)
        return json.loads(python(code, streamed_file, status=status, **environment) or "null")

    return run


def test_measuring_planning_and_generating_never_probe_io_uring(restricted, tmp_path):
    fresh = {"POWERINFER2_CACHE": str(tmp_path), "POWERINFER2_SOLVER": "auto"}
    assert restricted(FORBIDDEN, **ANDROID, **fresh) == ["aio", []]
    assert [*tmp_path.glob("devices/*.json"), *tmp_path.glob("busy/*.json")]


def test_the_filter_does_kill_a_process_that_probes(restricted, streamed_file):
    if powerinfer2.load(streamed_file).runtime.reader != "io_uring":
        pytest.skip("io_uring is not used here anyway")
    restricted(FORBIDDEN, status=-signal.SIGSYS)


def test_a_container_that_refuses_io_uring(restricted):
    assert restricted(CONTAINER) == ["aio", []]


@pytest.mark.parametrize("answer", ["fail_with(errno.EPERM)", "fail_with(errno.ENOSYS)", "KILL"])
def test_a_container_that_refuses_aio_too(restricted, answer):
    assert restricted(f"{CONTAINER}, io_setup={answer}") == ["pread", []]


@pytest.mark.parametrize("call", ["io_setup", "io_submit", "io_getevents", "io_destroy"])
def test_an_android_that_kills_for_aio(restricted, call):
    assert restricted(f"{FORBIDDEN}, {call}=TRAP", **ANDROID) == ["pread", []]


@pytest.mark.parametrize(("aio", "reader"), [("", "aio"), ("io_setup=TRAP", "pread")])
@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "lambda *_: os._exit(9)"])
def test_trying_aio_needs_and_sends_no_signal(restricted, handler, aio, reader):
    before = f"[signal.signal(number, {handler}) for number in (signal.SIGCHLD, signal.SIGSYS)]"
    assert restricted(f"{FORBIDDEN}, {aio}", before=before, **ANDROID) == [reader, []]


@pytest.mark.parametrize(
    ("actions", "reason"),
    [
        ("io_setup=TRAP", "was killed"),
        ("io_submit=fail_with(errno.EPERM)", "not permitted"),
        ("fcntl=fail_with(errno.EINVAL)", "needs direct I/O"),
    ],
)
def test_asking_for_aio_says_why_it_cannot_be_used(tiny_file, python, actions, reason):
    code = f"""
        import errno
        from seccomp import TRAP, fail_with, install
        install({actions})
        try:
            powerinfer2.load(sys.argv[1], reader="aio")
        except powerinfer2.ArgumentError as error:
            print(error)
    """
    message = python(code, tiny_file, PYTHONPATH=str(Path(__file__).parent))
    assert "aio cannot be used" in message
    assert reason in message


def test_without_direct_io_it_says_so_once(restricted):
    reader, [notice] = restricted(f"{FORBIDDEN}, fcntl=fail_with(errno.EINVAL)", **ANDROID)
    assert reader == "pread"
    assert "no working direct I/O" in notice


def test_pinning_and_locking_may_be_refused(restricted, tmp_path):
    refused = "sched_setaffinity=fail_with(errno.EPERM), flock=fail_with(errno.ENOSYS)"
    assert restricted(refused, **ANDROID, POWERINFER2_CACHE=str(tmp_path)) == ["aio", []]


def test_cores_that_vanish_after_loading(restricted):
    herd = "[os.sched_setaffinity(int(t), {min(model.plan.cores)}) for t in os.listdir('/proc/self/task')]"  # noqa: E501
    forever = "install(sched_setaffinity=fail_with(errno.EINVAL))"
    assert restricted(FORBIDDEN, between=f"{herd}; {forever}", **ANDROID) == ["aio", []]


def test_the_default_is_at_most_half_of_the_ram(python):
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < int(python("print(powerinfer2._core.automatic_ceiling())", **ANDROID)) < ram / 2
