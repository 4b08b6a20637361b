"""A loaded model's memory ceiling: moving it, and reporting where it is."""

from dataclasses import replace

from . import _core
from ._memory import beyond_the_limit, warn_of_excess
from ._planning.loading import Planned
from ._results import Runtime


class Ceiling:
    """The engine may also move the ceiling by itself, so its figures are read afresh each time."""

    def __init__(self, engine: _core.Engine, planned: Planned) -> None:
        info, plan = engine.info, planned.plan
        self._engine, self._planned = engine, planned
        # The engine may add a request's room to a plan of version 0.1.0. That is not a resize.
        self._shows_plans_memory = not plan.includes_request_room
        self._reserved = planned.reserved
        self._last_seen = Runtime(
            memory=plan.memory,
            context=plan.context,
            threads=plan.decode_threads,
            kernels=info.kernels,
            reader=info.reader,
            direct_io=info.direct_io,
            most_memory=info.claimed_bytes,
            reserved=planned.reserved,
            kv=plan.kv,
            wanted_context=planned.wanted_context,
        )

    def runtime(self) -> Runtime:
        """It waits for no pass. A closed model, or one in a forked child, gives the last seen."""
        if (budget := self._engine.budget()) is not None:
            self._last_seen = replace(
                self._last_seen,
                memory=self._planned.plan.memory if self._shows_plans_memory else budget.ceiling,
                most_memory=budget.claimed_bytes,
                reserved=self._reserved,
            )
        return self._last_seen

    def move(self, memory: int | None) -> None:
        """`memory` covers the model and the caller's reserve. `None` follows the system."""
        reserve = self._planned.wanted_reserve
        if memory is None:
            self._engine.resize(None, reserve)
        elif excess := self._excess_of(memory):
            warn_of_excess(excess, stacklevel=3)
            self._engine.resize_automatically(_core.Automatic(reserved=reserve, most=memory))
        else:
            self._engine.resize(memory, reserve)
        self._shows_plans_memory = False
        # Near its minimum, the model keeps a part of the reserve.
        left = reserve if memory is None else max(memory - self.runtime().memory, 0)
        self._reserved = min(reserve, left)
        self.runtime()

    def _excess_of(self, memory: int) -> str | None:
        """Says which limit `memory` is beyond, if any. Shrinking is never a new danger."""
        if memory <= self.runtime().most_memory:
            return None
        useful = self._planned.ample + self._planned.wanted_reserve
        return beyond_the_limit(memory, useful, self._engine.resident_bytes() or 0)
