"""Solves the cost model with Z3, as an optimization in linear real arithmetic.

A choice is one Boolean for each option. Z3's simplex computes with exact fractions, and would take
minutes on a sparse model's whole problem. So, as in any integer programming, `presolve` first
rules out the options that cannot beat a guess.

Z3 takes about 50 MiB and does not give them back, so it runs in a child process, which gets the
problem as SMT-LIB text.
"""

import math
import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

from .. import _arguments
from ..errors import ArgumentError
from . import child, presolve, search
from .algebra import Cost, Term, Variable, extremes
from .cost import Choices, CostModel, Forecast
from .search import MIB, Assignment, Goal

# After this the direct search takes over.
_SECONDS = 1.2
_BITS = 32
_SOLVE = """
import z3
def run(commands): return z3.Z3_eval_smtlib2_string(z3.main_ctx().ref(), commands)
print(run(sys.stdin.read()), run(sys.argv[1]))
"""


class SolverError(Exception):
    """Z3 could not be started, was killed, or gave up."""


def is_installed() -> bool:
    return find_spec("z3") is not None


def is_wanted() -> bool:
    """Whether to use Z3."""
    name = os.environ.get("POWERINFER2_SOLVER") or "auto"
    if _arguments.choice("POWERINFER2_SOLVER", name, ("auto", "z3", "search")) == "search":
        return False
    if name == "z3" and not is_installed():
        raise ArgumentError("`POWERINFER2_SOLVER` is 'z3', but z3-solver is not installed")
    return is_installed()


def run(problem: Sequence[str], names: Sequence[str]) -> list[str]:
    """The values of `names` at the optimum of a problem, which is in lines of SMT-LIB."""
    settings = "(set-option :pp.decimal true) (set-option :pp.decimal_precision 12)"
    script = "\n".join([settings, *problem, "(check-sat)"])
    values = "".join(f"(eval {name} :completion true)" for name in names)
    words = (child.run(_SOLVE, values, text=script, seconds=_SECONDS) or "").split()
    if words[:1] != ["sat"] or len(words) != 1 + len(names):
        raise SolverError(words)
    return words[1:]


def _spell(cost: Cost) -> str:
    """Sizes are exact. Other numbers are rounded to short binary fractions."""
    if isinstance(cost, Term):
        products = (f"(* {_spell(factor)} {v.name})" for v, factor in cost.factors.items())
        return f"(+ {' '.join(products)} {_spell(cost.constant)})"
    shift = 0 if isinstance(cost, int) else max(_BITS - math.frexp(cost)[1], 0)
    fraction = (
        f"(/ {round(math.ldexp(abs(cost), shift))} {1 << shift})" if shift else f"{abs(cost):.0f}"
    )
    return f"(- {fraction})" if cost < 0 else fraction


class _Problem:
    """The algebra of terms. Each pick and peak is a variable that is bounded from below."""

    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._lines: list[str] = []
        self._variables: dict[tuple[str, ...], Term] = {}
        for name in choices:
            flags = self._flags(name)
            self._lines += [f"(declare-const {flag} Bool)" for flag in flags]
            self._lines.append(f"(assert (or {' '.join(flags)}))")
            self._lines.append(f"(assert ((_ at-most 1) {' '.join(flags)}))")

    def pick(self, choice: str, cost: Callable[[Any], Cost]) -> Cost:
        costs = [cost(option) for option in self._choices[choice]]
        if len(costs) == 1 or len(set(spelled := list(map(_spell, costs)))) == 1:
            return costs[0]
        lows, highs = zip(*map(extremes, costs), strict=True)
        cases = zip(self._flags(choice), spelled, strict=True)
        return self.unknown(min(lows), max(highs), *(f"(=> {f} (>= @ {c}))" for f, c in cases))

    def peak(self, *costs: Cost) -> Cost:
        surest = max(costs, key=extremes)
        least = extremes(surest)[0]
        rivals = [cost for cost in costs if cost is not surest and extremes(cost)[1] > least]
        if not rivals:
            return surest
        most = max(extremes(cost)[1] for cost in costs)
        return self.unknown(least, most, *(f"(>= @ {_spell(c)})" for c in (surest, *rivals)))

    def unknown(self, least: float, most: float, *formulas: str) -> Term:
        """The variable for which `formulas` hold, with `@` standing for it."""
        if formulas not in self._variables:
            name = f"v{len(self._variables)}"
            self._variables[formulas] = Term({Variable(name, least, most): 1})
            self._lines.append(f"(declare-const {name} Real)")
            for formula in (f"(>= @ {_spell(least)})", *formulas):
                self._lines.append(f"(assert {formula.replace('@', name)})")
        return self._variables[formulas]

    def minimize(self, cost: Cost, excesses: list[Cost]) -> tuple[float, Assignment]:
        """The least cost with no excess above 0, and the choices that reach it."""
        goal = _spell(self.unknown(-1, math.inf, f"(= @ {_spell(cost)})"))
        limits = [f"(assert (<= {_spell(excess)} 0))" for excess in excesses]
        flags = [flag for name in self._choices for flag in self._flags(name)]
        least, *words = run([*self._lines, *limits, f"(minimize {goal})"], [goal, *flags])
        taken = {flag for flag, word in zip(flags, words, strict=True) if word == "true"}
        return float(least.rstrip("?")), {
            name: option
            for name, options in self._choices.items()
            for option, flag in zip(options, self._flags(name), strict=True)
            if flag in taken
        }

    def _flags(self, choice: str) -> list[str]:
        return [f"{choice}.{index}" for index in range(len(self._choices[choice]))]


def _excesses(forecast: Forecast, seconds: float) -> list[Cost]:
    return forecast.excesses + ([] if math.isinf(seconds) else [forecast.decode() - seconds])


def fastest(model: CostModel, memory: int, seconds: float = math.inf) -> Assignment | None:
    """As `search.fastest`."""
    goal = Goal(model, memory, seconds)
    if (guess := presolve.guess(goal)) is None:
        return None
    problem = _Problem(presolve.survivors(goal, goal.bound(search.only(guess))))
    forecast = Forecast(model, problem, memory)
    made = problem.minimize(forecast.objective(), _excesses(forecast, seconds))[1]
    if math.isinf(goal.bound(search.only(made))):
        raise SolverError("rounding let it break a limit")
    return made


def least_memory(model: CostModel, seconds: float) -> int | None:
    """As `search.least_memory`."""
    if (
        enough := min(search.shrinking_memory(model, seconds, presolve.guess), default=None)
    ) is None:
        return None
    goal = Goal(model, enough, seconds, "decode")
    problem = _Problem(choices := presolve.survivors(goal, math.inf))
    too_little = search.memory_needed(model, choices, seconds, enough) - MIB
    memory = problem.unknown(too_little, enough, f"(<= @ {enough})")
    least = problem.minimize(memory, _excesses(Forecast(model, problem, memory), seconds))[0]
    return math.ceil(least / MIB) * MIB
