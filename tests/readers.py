"""The values of `reader` that between them reach every reader of this system."""

import sys

HAS_AIO = sys.platform in ("linux", "android")
READERS = ["auto", "aio", "pread"] if HAS_AIO else ["auto", "pread"]
