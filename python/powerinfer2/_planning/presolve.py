"""Shrinks a problem for Z3, without losing its optimum."""

import math
from collections.abc import Iterator

from .cost import Choices
from .search import Assignment, Goal, only

# Bounds are loose while these are open, because each appears in terms that pull in opposite ways.
_ENTANGLED = ("cold_bytes", "staging_bytes", "io_core")
# A case that is larger after shaving is split further.
_MOST_COMBINATIONS = 64


def guess(goal: Goal) -> Assignment | None:
    """Greedy choices, changed one at a time while that helps. `None` if none are possible."""
    made, before = goal.first(), None
    while made != before and (before := made):
        for name, options in goal.model.choices.items():
            rivals = [made | {name: option} for option in options]
            made = min([made, *rivals], key=lambda rival: goal.bound(only(rival)))
    return made


def survivors(goal: Goal, cutoff: float) -> Choices:
    """The options that are not shown to be impossible, or unable to score `cutoff` or less."""

    def hopeful(choices: Choices) -> bool:
        return (
            all(choices.values()) and (bound := goal.bound(choices)) <= cutoff and bound < math.inf
        )

    def shave(choices: Choices) -> Choices | None:
        shaved, before = dict(choices), None
        while (alive := hopeful(shaved)) and shaved != before:
            before = dict(shaved)
            for name, options in before.items():
                if len(options) > 1:
                    shaved[name] = [o for o in options if hopeful(shaved | {name: (o,)})]
        return shaved if alive else None

    def split(choices: Choices, name: str) -> Iterator[Choices]:
        for option in choices[name]:
            yield from cases({**choices, name: (option,)})

    def cases(choices: Choices) -> Iterator[Choices]:
        if not hopeful(choices):
            return
        if entangled := [name for name in _ENTANGLED if len(choices[name]) > 1]:
            yield from split(choices, entangled[0])
        elif shaved := shave(choices):
            # With no cutoff, most of what survives has no bearing on the goal, and costs nothing.
            if cutoff < math.inf and math.prod(map(len, shaved.values())) > _MOST_COMBINATIONS:
                yield from split(shaved, next(name for name in shaved if len(shaved[name]) > 1))
            else:
                yield shaved

    everything = goal.model.choices
    kept = {(name, o) for case in cases(everything) for name in case for o in case[name]}
    return {name: [o for o in options if (name, o) in kept] for name, options in everything.items()}
