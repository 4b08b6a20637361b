"""Makes freed memory leave the process, where it would go on counting against a limit."""

import ctypes
import gc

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
