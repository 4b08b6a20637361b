"""The operations in which the cost model is written, so that it can be solved in two ways.

Every value is a cost: the time of a token never falls when one of them rises. So `search` can take
the least value of an open choice as a bound, and `smt` can treat a maximum as any upper bound.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol


class Variable(NamedTuple):
    """An unknown, and the range that it lies in."""

    name: str
    least: float
    most: float


class Term:
    """A constant plus multiples of unknowns."""

    __slots__ = ("constant", "factors")

    def __init__(self, factors: Mapping[Variable, float], constant: float = 0) -> None:
        self.factors, self.constant = factors, constant

    def __add__(self, other: "Cost") -> "Term":
        if not isinstance(other, Term):
            return Term(self.factors, self.constant + other)
        summed = {v: self.factors.get(v, 0) + factor for v, factor in other.factors.items()}
        return Term({**self.factors, **summed}, self.constant + other.constant)

    def __mul__(self, factor: float) -> "Cost":
        scaled = {variable: own * factor for variable, own in self.factors.items()}
        return Term(scaled, self.constant * factor) if factor else 0

    def __sub__(self, other: "Cost") -> "Cost":
        return self + other * -1

    def __rsub__(self, other: float) -> "Cost":
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__


Cost = float | Term


def extremes(cost: Cost) -> tuple[float, float]:
    """The least and the most that it can be."""
    if not isinstance(cost, Term):
        return cost, cost
    ends = [sorted((factor * v.least, factor * v.most)) for v, factor in cost.factors.items()]
    return cost.constant + sum(end[0] for end in ends), cost.constant + sum(end[1] for end in ends)


class Algebra(Protocol):
    def pick(self, choice: str, cost: Callable[[Any], Cost]) -> Cost:
        """The cost of whichever option is taken for `choice`."""

    def peak(self, *costs: Cost) -> Cost:
        """The largest."""
