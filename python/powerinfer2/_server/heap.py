"""The process's memory: measuring it, and returning what is freed, which a limit would count."""

import ctypes
import gc
import resource
from pathlib import Path

_LIBC = ctypes.CDLL(None)
# The allocators of Android and macOS return freed pages by themselves.
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_M_MMAP_THRESHOLD = -3


def prepare() -> None:
    """Call it once the model is loaded."""
    if _IS_GLIBC:
        # By default glibc raises this threshold whenever a large block is freed. Later bodies
        # then come from the heap of the thread that reads them, and each heap keeps its peak.
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 128 << 10)
    gc.collect()
    gc.freeze()  # The collector skips what exists by now, which keeps `release` quick.


def release() -> None:
    gc.collect()
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)


def resident_bytes() -> int:
    """The process's resident size. macOS has no /proc, so there it is the peak so far."""
    try:
        pages = int(Path("/proc/self/statm").read_bytes().split()[1])
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return pages * resource.getpagesize()
