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
PROMPT, OPTIONS = "the sky is blue", {"max_tokens": 20, "temperature": 1, "seed": 1}


@pytest.fixture(scope="module")
def restricted(streamed_file, least_memory, python):
    """Generates from flash in a child whose system calls are filtered, and checks the answer."""
    expected = powerinfer2.load(streamed_file).generate(PROMPT, **OPTIONS).tokens
    # Buffered reads need a few MiB more than direct ones.
    memory = least_memory(streamed_file, context=64) + (5 << 20)

    def run(actions, between="", status=0, **environment):
        code = f"""
            import errno, json, warnings
            from seccomp import TRAP, fail_with, install
            install({actions})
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
    assert restricted(FORBIDDEN, **ANDROID, **fresh) == ["pread", []]
    assert [*tmp_path.glob("devices/*.json"), *tmp_path.glob("busy/*.json")]


def test_the_filter_does_kill_a_process_that_probes(restricted, streamed_file):
    if powerinfer2.load(streamed_file).runtime.reader != "io_uring":
        pytest.skip("io_uring is not used here anyway")
    restricted(FORBIDDEN, status=-signal.SIGSYS)


def test_a_container_that_refuses_io_uring(restricted):
    assert restricted("io_uring_setup=fail_with(errno.EPERM)") == ["pread", []]


def test_without_direct_io_it_says_so_once(restricted):
    reader, [notice] = restricted(f"{FORBIDDEN}, fcntl=fail_with(errno.EINVAL)", **ANDROID)
    assert reader == "pread"
    assert "no working direct I/O" in notice


def test_pinning_and_locking_may_be_refused(restricted, tmp_path):
    refused = "sched_setaffinity=fail_with(errno.EPERM), flock=fail_with(errno.ENOSYS)"
    assert restricted(refused, **ANDROID, POWERINFER2_CACHE=str(tmp_path)) == ["pread", []]


def test_cores_that_vanish_after_loading(restricted):
    herd = "[os.sched_setaffinity(int(t), {min(model.plan.cores)}) for t in os.listdir('/proc/self/task')]"  # noqa: E501
    forever = "install(sched_setaffinity=fail_with(errno.EINVAL))"
    assert restricted(FORBIDDEN, between=f"{herd}; {forever}", **ANDROID) == ["pread", []]


def test_the_default_is_at_most_half_of_the_ram(python):
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < int(python("print(powerinfer2._core.automatic_ceiling())", **ANDROID)) < ram / 2
