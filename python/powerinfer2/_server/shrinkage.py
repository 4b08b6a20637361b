"""Says once, in the log, that the model has given memory back to the system."""

from .. import Model
from . import log

# A smaller loss is the ordinary drift of the system's free memory.
_NOTABLE_SHARE = 0.9


class ShrinkageNotice:
    """The library's own warning comes only with a call, and the server shows no warnings."""

    def __init__(self, model: Model) -> None:
        self._model, self._is_said = model, False
        # A model that is held whole loses nothing until its ceiling is under what it takes.
        self._at_start = min(model.plan.memory, model.runtime.most_memory)

    def check(self) -> None:
        """Call it about once a second."""
        if self._is_said:
            return
        if (memory := self._model.runtime.memory) < _NOTABLE_SHARE * self._at_start:
            self._is_said = True
            log.write_line(
                f"memory is short, so the model has shrunk from {self._at_start >> 20} MiB to "
                f"{memory >> 20} MiB; it is slower until it can grow again"
            )
