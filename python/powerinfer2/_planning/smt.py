"""Puts the planner's problems to Z3. The core gives each as tables, and they become SMT-LIB here.

Z3 takes about 50 MiB and does not give them back, so it runs in a child process.
"""

import math
import os
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import accumulate, pairwise
from typing import NamedTuple

from .. import _arguments, _core
from ..errors import ArgumentError
from . import child

# After this the core's direct search takes over.
_SECONDS = 1.2
# Z3 computes with exact fractions, so a number's mantissa is cut to this many bits.
_BITS = 32
_SOLVE = """
import z3
def run(commands): return z3.Z3_eval_smtlib2_string(z3.main_ctx().ref(), commands)
print(run(sys.stdin.read()), run(sys.argv[1]))
"""


class Optimum(NamedTuple):
    value: float
    """The least value of the goal."""
    options: list[int]
    """For each choice, the position of the option that is taken."""


class Z3:
    """The core calls the methods. Each gives `None` if Z3 was too slow, killed, or gave up."""

    def __init__(self) -> None:
        name = os.environ.get("POWERINFER2_SOLVER") or "auto"
        name = _arguments.choice("POWERINFER2_SOLVER", name, ("auto", "z3", "search"))
        self.is_available = name != "search" and find_spec("z3") is not None
        """Whether Z3 solves the problems. The core clears it when it has to take over."""
        if name == "z3" and not self.is_available:
            raise ArgumentError("`POWERINFER2_SOLVER` is 'z3', but z3-solver is not installed")

    def minimize(self, program: _core.Program) -> Optimum | None:
        """A plan's choices, in linear real arithmetic with one Boolean for each option."""
        counts, lines = program.option_counts, []
        choices = [[f"c{i}.{option}" for option in range(count)] for i, count in enumerate(counts)]
        for flags in choices:
            lines += [f"(declare-const {flag} Bool)" for flag in flags]
            lines.append(f"(assert (or {' '.join(flags)}))")
            lines.append(f"(assert ((_ at-most 1) {' '.join(flags)}))")
        for index, floors in enumerate(program.floors):
            lines.append(f"(declare-const v{index} Real)")
            for floor in floors:
                claim = f"(>= v{index} {_linear(floor.value)})"
                if floor.condition is not None:
                    choice, option = floor.condition
                    claim = f"(=> {choices[choice][option]} {claim})"
                lines.append(f"(assert {claim})")
        lines += [f"(assert (<= {_linear(excess)} 0))" for excess in program.excesses]
        lines += ["(declare-const goal Real)", f"(assert (= goal {_linear(program.goal)}))"]
        names = ["goal", *(flag for flags in choices for flag in flags)]
        if (values := _run([*lines, "(minimize goal)"], names)) is None:
            return None
        options = [[values[flag] for flag in flags].index("true") for flags in choices]
        return Optimum(float(values["goal"].rstrip("?")), options)

    def pack(self, ladders: Sequence[_core.Ladder], capacity: int) -> list[int] | None:
        """The best rung of each ladder of a GPU's knapsack, in linear integer arithmetic."""
        lines = []
        twins: dict[tuple[int, ...], list[int]] = {}
        for i, ladder in enumerate(ladders):
            gains, least = ladder.gains, ladder.least
            lines += [f"(declare-const n{i} Int)", f"(declare-const gain{i} Int)"]
            lines.append(f"(assert (<= 0 n{i} {len(gains)}))")
            lines.append(f"(assert (or (= n{i} 0) (>= n{i} {least})))")
            # A ladder's total is concave, so it is the least of the lines through its rungs.
            totals = [0, *accumulate(gains)]
            for n, end in pairwise([0, *(range(least, len(gains) + 1) or [0])]):
                run, rise = max(end - n, 1), totals[end] - totals[n]
                line = f"(<= (* {run} (- gain{i} {totals[n]})) (* {rise} (- n{i} {n})))"
                lines.append(f"(assert {line})")
            # Without an order among equal ladders, every order of them would be searched.
            earlier = twins.setdefault((ladder.size, least, *gains), [])
            if earlier:
                lines.append(f"(assert (<= n{i} n{earlier[-1]}))")
            earlier.append(i)
            # Z3 is slow to find by itself that the room holds only so many of them.
            if len(earlier) * least * ladder.size > capacity:
                lines.append(f"(assert (= n{i} 0))")
        taken = " ".join(f"(* {ladder.size} n{i})" for i, ladder in enumerate(ladders))
        gained = " ".join(f"gain{i}" for i in range(len(ladders)))
        lines += [f"(assert (<= (+ 0 {taken}) {capacity}))", f"(maximize (+ 0 {gained}))"]
        values = _run(lines, [f"n{i}" for i in range(len(ladders))])
        return None if values is None else list(map(int, values.values()))


def _run(problem: Sequence[str], names: Sequence[str]) -> dict[str, str] | None:
    """The values of `names` at the optimum of a problem, which is in lines of SMT-LIB."""
    settings = "(set-option :pp.decimal true) (set-option :pp.decimal_precision 12)"
    script = "\n".join([settings, *problem, "(check-sat)"])
    queries = "".join(f"(eval {name} :completion true)" for name in names)
    words = (child.run(_SOLVE, queries, text=script, seconds=_SECONDS) or "").split()
    if words[:1] != ["sat"] or len(words) != 1 + len(names):
        return None
    return dict(zip(names, words[1:], strict=True))


def _linear(linear: _core.LinearExpression) -> str:
    products = [f"(* {_number(factor)} v{index})" for index, factor in linear.factors.items()]
    return f"(+ 0 {' '.join(products)} {_number(linear.constant)})"


def _number(value: float) -> str:
    """Whole numbers, such as sizes, are exact. Others are rounded to short binary fractions."""
    size = abs(value)
    shift = 0 if size.is_integer() else max(_BITS - math.frexp(size)[1], 0)
    spelled = f"(/ {math.ldexp(size, shift):.0f} {1 << shift})" if shift else f"{size:.0f}"
    return f"(- {spelled})" if value < 0 else spelled
