"""Shrinks a problem for Z3, without losing its optimum."""

import math
from itertools import product

from .cost import Choices
from .search import Assignment, Goal, only

# Bounds are loose while these are open, because each appears in terms that pull in opposite ways.
_ENTANGLED = ("staging_bytes", "io_core")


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

    everything, kept = goal.model.choices, set[tuple[str, object]]()
    for case in product(*(everything[name] for name in _ENTANGLED)):
        choices, before = {**everything, **only(dict(zip(_ENTANGLED, case, strict=True)))}, None
        while (alive := hopeful(choices)) and choices != before:
            before = dict(choices)
            for name, options in before.items():
                if len(options) > 1:
                    choices[name] = [o for o in options if hopeful(choices | {name: (o,)})]
        if alive:
            kept |= {(name, option) for name, options in choices.items() for option in options}
    return {name: [o for o in options if (name, o) in kept] for name, options in everything.items()}
