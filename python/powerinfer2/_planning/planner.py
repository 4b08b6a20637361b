"""Gets the best plan from the core, or says which of the user's limits stand in its way."""

import math
from dataclasses import replace

from .. import _core
from .._arguments import spell_cores, spell_size
from ..errors import PlanError
from .limits import Limits
from .plan import Plan
from .smt import Z3


class Planner:
    def __init__(self, costs: _core.ModelCosts, device: _core.Device, limits: Limits) -> None:
        self.costs, self.device, self.limits, self._z3 = costs, device, limits, Z3()
        named = limits.cores if isinstance(limits.cores, tuple) else ()
        if strangers := sorted(set(named) - set(device.cores)):
            raise PlanError(
                f"`cores` names core {strangers[0]}, but those that can be used are "
                f"{spell_cores(device.cores)}"
            )
        self.core = _core.Planner(costs, device, limits)

    @property
    def solver(self) -> str:
        return "Z3" if self._z3.is_available else "direct search"

    def plan(self) -> Plan:
        """The fastest within the limits or, given a speed and no memory, the smallest."""
        if plan := self.core.plan(self._z3):
            return plan
        if self.limits.min_speed is None:
            raise PlanError(f"the profile of {self.device.name} predicts no speed; save it again")
        raise PlanError(self._conflict(self.limits.min_speed))

    def _conflict(self, wanted: float) -> str:
        """Lifts one limit after another, until the `wanted` speed can be reached."""
        limits, costs, ceiling = self.limits, self.costs, self.costs.ceiling
        asked, got = f"{wanted:g} tok/s", _spell_speed(self.core.top_speed(ceiling))
        memory = "`memory`" if limits.memory is not None else "the memory that can be spared"
        # With more memory, a default context that has shrunk would grow again.
        context = f" with `context={costs.context}`" * (costs.context < costs.wanted_context)
        if least := self.core.least_memory(wanted, None):
            return (
                f"`min_speed` conflicts with {memory}: {asked} needs {spell_size(least, up=True)}"
                f"{context}; {spell_size(ceiling)} gives {got}"
            )
        unbound = _core.Planner(costs, self.device, replace(limits, cores=None, threads=None))
        if least := unbound.least_memory(wanted, None):
            names = [f"`{name}`" for name in ("cores", "threads") if getattr(limits, name)]
            return (
                f"`min_speed` conflicts with {' and '.join(names + [memory] * (least > ceiling))}: "
                f"{asked} needs a free choice of cores, and {spell_size(least, up=True)}{context}; "
                f"the limits as they are give {got}"
            )
        top = _spell_speed(unbound.top_speed(costs.ample))
        nearer = "" if got == top else f"; the limits as they are give {got}"
        return (
            f"`min_speed` is beyond this device: {asked} was asked for, but all its cores, with "
            f"the whole model in memory, give {top}{nearer}"
        )


def _spell_speed(speed: float) -> str:
    """Three digits, rounded down, so that asking for it works."""
    unit = 10.0 ** (math.floor(math.log10(speed or 1)) - 2)
    return f"{math.floor(speed / unit) * unit:g}"
