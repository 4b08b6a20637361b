"""What the system has left for this process."""

import warnings

from . import _core
from ._arguments import spell_size
from .errors import PowerInferWarning


def spare_memory() -> int:
    """The ceiling that `load` would choose now, in bytes, or 0 where the system does not say."""
    return _core.automatic_ceiling()


def beyond_the_limit(memory: int, useful: int, held: int = 0) -> str | None:
    """If the process would be killed for what a model takes of `memory`, says by which limit.

    The model and its caller have no use for more than `useful` bytes, and already have `held`.
    """
    limit = _core.memory_limit()
    if limit is None or min(memory, useful) <= limit.left + held:
        return None
    free = min(limit.left + held, limit.total)
    asked, total, left = map(spell_size, (memory, limit.total, free))
    whose = "this process's cgroup is limited to" if limit.is_cgroup else "this device has"
    return f"{asked}, but {whose} {total}, of which {left} is free"


def warn_of_excess(excess: str, stacklevel: int) -> None:
    """`excess` is from `beyond_the_limit`. `stacklevel` counts from the caller."""
    message = f"`memory` is {excess}, so the model takes what can be spared"
    warnings.warn(message, PowerInferWarning, stacklevel=stacklevel + 1)
