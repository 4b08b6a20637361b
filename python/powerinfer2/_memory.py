"""What the system has left for this process."""

from . import _core


def spare_memory() -> int:
    """The ceiling that `load` would choose now, in bytes, or 0 where the system does not say."""
    return _core.automatic_ceiling()
