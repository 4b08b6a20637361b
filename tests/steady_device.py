"""A made-up profile in place of the measured one, so that plans are the same on every machine.

The hit rate, the bytes read and the threads all follow from the plan. Only the tests that have a
cache folder of their own measure the real device.
"""

from devices import CoreClass, CoreSet, Device, Reads

from powerinfer2 import _cache
from powerinfer2._planning import host
from powerinfer2._planning.limits import Limits

READ_SIZES = (4 << 10, 64 << 10, 1 << 20)


def profile(*, gemv=2e10, gemm=6e10, attention=1e10, stream=1e10, flash=1e9, read_seconds=1e-5):
    """Of this machine's cores, of which two add up perfectly. Rates are one core's, per second."""
    here = host.Host(None, Limits())
    reads = tuple(
        Reads(
            bytes=size,
            bandwidth=size / (read_seconds + size / flash),
            cpu_seconds=read_seconds,
            latency_seconds=8 * read_seconds + size / flash,
        )
        for size in READ_SIZES
    )
    rates = {"gemv": gemv, "gemm": gemm, "attention": attention, "stream": stream}
    kind = CoreClass("big", tuple(here.cores), **rates, rows=stream / 2, checksum=2e10, reads=reads)
    sets = tuple(
        CoreSet(threads, gemm=threads * gemm, stream=threads * stream, phase_seconds=0.0)
        for threads in range(1, min(here.usable_cores, 2) + 1)
    )
    return Device(host.name(), "measured", 8 << 30, "scalar", "pread", (kind,), sets, 0.0)


def store():
    """In the cache folder, where this process and its children find it and so measure nothing."""
    for limits in (
        Limits(),
        Limits(reader="aio"),
        Limits(reader="pread"),
        Limits(kernels="scalar"),
    ):
        _cache.store(host.Host(None, limits)._saved, profile().to_json())
