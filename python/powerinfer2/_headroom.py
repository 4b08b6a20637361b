"""Refuses a step of a conversion that the system would kill for its memory."""

from . import _core
from ._arguments import spell_size
from .errors import BudgetError

# For the interpreter's own growth, and for the kernel's count of memory, which lags.
_MARGIN = 8 << 20


def require_tokenizer_memory(model: str, size: int) -> None:
    """Checks that the process can take `size` more bytes."""
    need = size + _MARGIN
    if (limit := _core.memory_limit()) is not None and limit.left < need:
        raise BudgetError(
            f"converting the tokenizer of {model} needs at least {spell_size(need, up=True)} more "
            f"memory, but the system can spare only {spell_size(limit.left)}; free some memory, "
            "or convert the model on another device and copy its .pi2 file",
            need,
        )
