"""Filters system calls as Android does. A child process imports it, because there is no undoing."""

import ctypes
import os
import struct

TRAP, KILL = 0x0003_0000, 0x8000_0000
_ALLOW, _ERRNO = 0x7FFF_0000, 0x0005_0000
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
NUMBERS = {
    "x86_64": {"io_uring_setup": 425, "mlock": 149, "mlockall": 151, "mlock2": 325}
    | {"sched_setaffinity": 203, "fcntl": 72, "flock": 73}
    | {"io_setup": 206, "io_destroy": 207, "io_getevents": 208, "io_submit": 209},
    "aarch64": {"io_uring_setup": 425, "mlock": 228, "mlockall": 230, "mlock2": 284}
    | {"sched_setaffinity": 122, "fcntl": 25, "flock": 32}
    | {"io_setup": 0, "io_destroy": 1, "io_getevents": 4, "io_submit": 2},
}.get(os.uname().machine)


def fail_with(errno):
    return _ERRNO | errno


def install(**actions):
    """Answers each named call with its action. For `fcntl`, only if it asks for `O_DIRECT`."""
    steps = []
    for name, action in actions.items():
        direct = [(_LOAD, 0, 0, 32), (_IF_ANY_BIT, 0, 1, os.O_DIRECT)] if name == "fcntl" else []
        steps += [(_LOAD, 0, 0, 0), (_IF_EQUAL, 0, 1 + len(direct), NUMBERS[name]), *direct]
        steps.append((_RETURN, 0, 0, action))
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None, use_errno=True).prctl, ctypes.c_ulong
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    assert prctl(no_new_privileges, word(1), word(0), word(0), word(0)) == 0
    assert prctl(set_seccomp, word(filter_mode), program) == 0, os.strerror(ctypes.get_errno())
