"""Solves the cost model by branch and bound. It needs nothing but Python."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast

from .algebra import Cost
from .cost import Choices, CostModel, Forecast

MIB = 1 << 20
Assignment = dict[str, Any]


class _Bound:
    """The algebra of numbers. An open choice costs its least, wherever it appears."""

    def __init__(self, choices: Choices) -> None:
        self._choices = choices

    def pick(self, choice: str, cost: Callable[[Any], Cost]) -> Cost:
        if len(options := self._choices[choice]) == 1:
            return cost(options[0])
        return min(cast(Iterator[float], map(cost, options)))

    def peak(self, *costs: Cost) -> Cost:
        return max(cast(tuple[float, ...], costs))


def only(made: Mapping[str, Any]) -> Choices:
    """Choices that leave just one option each."""
    return {name: (option,) for name, option in made.items()}


def evaluate(model: CostModel, made: Assignment, memory: int) -> Forecast:
    """All its costs are numbers."""
    return Forecast(model, _Bound(only(made)), memory)


def number(cost: Cost) -> float:
    return cast(float, cost)


@dataclass(frozen=True)
class Goal:
    """The least `score`, among choices that fit `memory` and decode a token within `seconds`."""

    model: CostModel
    memory: int
    seconds: float = math.inf
    score: Literal["objective", "decode"] = "objective"

    def bound(self, choices: Choices) -> float:
        """No choices among these score less. It is exact once each has a single option."""
        forecast = Forecast(self.model, _Bound(choices), self.memory)
        if max(map(number, forecast.excesses)) > 0 or number(forecast.decode()) > self.seconds:
            return math.inf
        return number(getattr(forecast, self.score)())

    def improvements(self) -> Iterator[Assignment]:
        """Ever better choices. The first is greedy, and the last is the best that there is."""
        least = math.inf

        def visit(choices: Choices, bound: float) -> Iterator[Assignment]:
            nonlocal least
            if bound >= least:
                return
            if not (undecided := [name for name in choices if len(choices[name]) > 1]):
                least = bound
                yield {name: options[0] for name, options in choices.items()}
                return
            branches = [{**choices, undecided[0]: (option,)} for option in choices[undecided[0]]]
            for bound, index in sorted((self.bound(b), i) for i, b in enumerate(branches)):
                yield from visit(branches[index], bound)

        return visit(self.model.choices, self.bound(self.model.choices))

    def first(self) -> Assignment | None:
        return next(self.improvements(), None)

    def best(self) -> Assignment | None:
        return next(iter(deque(self.improvements(), maxlen=1)), None)


def fastest(model: CostModel, memory: int, seconds: float = math.inf) -> Assignment | None:
    """The best choices within `memory`, of those that decode a token within `seconds`."""
    return Goal(model, memory, seconds).best()


def memory_needed(model: CostModel, choices: Choices, seconds: float, enough: int) -> int:
    """The whole MiB, up to `enough` bytes, below which none of `choices` is fast enough."""

    def suffices(mib: int) -> bool:
        return Goal(model, mib * MIB, seconds).bound(choices) < math.inf

    return MIB * bisect_left(range(enough // MIB), True, key=suffices)


def shrinking_memory(
    model: CostModel, seconds: float, find: Callable[[Goal], Assignment | None]
) -> Iterator[int]:
    """Ever fewer whole MiB, in bytes, with which `find` has choices that are fast enough."""
    memory = -(-model.machine.survey.memory.ample // MIB) * MIB
    while made := find(Goal(model, memory, seconds, "decode")):
        yield (memory := memory_needed(model, only(made), seconds, memory))
        memory -= MIB


def least_memory(model: CostModel, seconds: float) -> int | None:
    return min(shrinking_memory(model, seconds, Goal.first), default=None)
