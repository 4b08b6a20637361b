"""The integer program behind a placement on the GPU, in whole numbers and nothing else.

Each ladder `i` is climbed to some rung `n[i]`:

    maximize    sum(gains[i][:n[i]])
    subject to  sum(size[i] * n[i]) <= capacity
                n[i] == 0  or  least[i] <= n[i] <= len(gains[i])
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from . import smt


class Ladder(NamedTuple):
    size: int
    """That of each rung."""
    gains: tuple[int, ...]
    """They are above 0, and none is above the one before it."""
    least: int = 1

    @property
    def counts(self) -> list[int]:
        """The rungs that it can be left at."""
        return [0, *range(self.least, len(self.gains) + 1)]

    @property
    def totals(self) -> list[int]:
        return [0, *accumulate(self.gains)]


Solver = Callable[[Sequence[Ladder], int], list[int]]


def by_z3(ladders: Sequence[Ladder], capacity: int) -> list[int]:
    """A ladder's total is concave, so it is the least of the lines through its rungs."""
    lines = []
    twins: dict[Ladder, int] = {}
    for i, ladder in enumerate(ladders):
        lines += [f"(declare-const n{i} Int)", f"(declare-const gain{i} Int)"]
        lines.append(f"(assert (<= 0 n{i} {len(ladder.gains)}))")
        lines.append(f"(assert (or (= n{i} 0) (>= n{i} {ladder.least})))")
        totals = ladder.totals
        for n, end in pairwise(ladder.counts if ladder.counts[1:] else [0, 0]):
            run, rise = max(end - n, 1), totals[end] - totals[n]
            lines.append(f"(assert (<= (* {run} (- gain{i} {totals[n]})) (* {rise} (- n{i} {n}))))")
        # Otherwise every order of equal ladders would be searched.
        if ladder in twins:
            lines.append(f"(assert (<= n{i} n{twins[ladder]}))")
        twins[ladder] = i
    taken = " ".join(f"(* {ladder.size} n{i})" for i, ladder in enumerate(ladders))
    gained = " ".join(f"gain{i}" for i in range(len(ladders)))
    lines += [f"(assert (<= (+ 0 {taken}) {capacity}))", f"(maximize (+ 0 {gained}))"]
    return list(map(int, smt.run(lines, [f"n{i}" for i in range(len(ladders))])))


def by_table(ladders: Sequence[Ladder], capacity: int) -> list[int]:
    """Dynamic programming. Each row has the best total of the ladders so far, for each room."""
    capacity = min(capacity, sum(ladder.size * len(ladder.gains) for ladder in ladders))
    rows = [[0] * (capacity + 1)]
    for ladder in ladders[:-1]:
        rows.append(_next_row(rows[-1], ladder))
    counts = []
    for ladder, before in zip(reversed(ladders), reversed(rows), strict=True):
        fitting, totals = [n for n in ladder.counts if n * ladder.size <= capacity], ladder.totals
        counts.append(max(fitting, key=lambda n: totals[n] + before[capacity - n * ladder.size]))
        capacity -= counts[-1] * ladder.size
    return counts[::-1]


def _next_row(before: list[int], ladder: Ladder) -> list[int]:
    """Totals are concave, so more room never leaves less to the others. That halves each search."""
    row, totals, size = before.copy(), ladder.totals, ladder.size
    least, most = ladder.least * size, len(ladder.gains) * size

    def fill(rooms: range, low: int, high: int) -> None:
        if rooms:
            room = rooms[middle := len(rooms) // 2]
            lefts = range(max(low, room - most), min(high, room - least) + 1, size)
            best, left = max((before[left] + totals[(room - left) // size], left) for left in lefts)
            row[room] = max(row[room], best)
            fill(rooms[:middle], low, left)
            fill(rooms[middle + 1 :], left, high)

    for offset in range(size if least <= most else 0):
        fill(range(least + offset, len(row), size), offset, len(row))
    return row


def solve(ladders: Sequence[Ladder], capacity: int, solver: Solver) -> list[int]:
    """The best counts. A model has thousands of rungs, and the solver gets those in doubt."""
    if not ladders:
        return []
    counts = [0] * len(ladders)
    # Each ladder of the smaller problem, with the owner of each of its rungs.
    core: list[tuple[Ladder, list[int]]] = []
    free: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for i, hopeful in enumerate(_hopeful_counts(ladders, capacity)):
        (size, gains, _), low, high = ladders[i], hopeful[0], hopeful[-1]
        if len(hopeful) <= high - low:
            core.append((Ladder(size, gains[:high], hopeful[1]), [i] * high))
        else:
            counts[i], capacity = low, capacity - low * size
            free[size] += [(gain, i) for gain in gains[low:high]]
    # Rungs of one size that can be taken singly are taken best first, whoever owns them.
    for size, rungs in free.items():
        if rungs := sorted(rungs, key=lambda rung: -rung[0]):
            core.append((Ladder(size, tuple(gain for gain, _ in rungs)), [i for _, i in rungs]))
    smaller = [ladder for ladder, _ in core]
    has_shrunk = _weight(smaller) < _weight(ladders)
    chosen = solve(smaller, capacity, solver) if has_shrunk else solver(smaller, capacity)
    for (_, owners), count in zip(core, chosen, strict=True):
        for owner in owners[:count]:
            counts[owner] += 1
    return counts


def _weight(ladders: Sequence[Ladder]) -> int:
    return sum(1 + len(ladder.gains) for ladder in ladders)


class _Step(NamedTuple):
    """From one of a ladder's counts to the next."""

    ladder: int
    start: int
    end: int
    size: int
    gain: int


def _steps(ladders: Sequence[Ladder]) -> Iterator[_Step]:
    for i, ladder in enumerate(ladders):
        for start, end in pairwise(ladder.counts):
            yield _Step(i, start, end, (end - start) * ladder.size, sum(ladder.gains[start:end]))


def _greedy(steps: Iterable[_Step], capacity: int) -> int:
    """The gain of taking, in turn, each step that can be taken."""
    counts: dict[int, int] = {}
    total = 0
    for ladder, start, end, size, gain in steps:
        if counts.get(ladder, 0) == start and size <= capacity:
            counts[ladder], capacity, total = end, capacity - size, total + gain
    return total


def _hopeful_counts(ladders: Sequence[Ladder], capacity: int) -> Iterator[list[int]]:
    """For each ladder, the counts that the optimum can have, by Lagrangian relaxation.

    Put a price on room: that of the first step that does not fit, best first. Then no solution
    gains more than the price of the capacity plus each ladder's profit. A count that gives up more
    profit than a greedy solution falls short of that bound cannot be in a better one.
    """
    steps = sorted(_steps(ladders), key=lambda step: -step.gain / step.size)
    fitting = bisect_right(list(accumulate(step.size for step in steps)), capacity)
    margin = steps[fitting] if steps[fitting:] else _Step(-1, 0, 0, 1, 0)
    # Either that step is left out, or small ones make way for it.
    largest_first = sorted(steps[: fitting + 1], key=lambda step: -step.size)
    reached = max(_greedy(steps, capacity), _greedy(largest_first + steps, capacity))

    # These are all multiplied by the margin's size, to stay whole.
    profits = []
    for ladder in ladders:
        totals, rent = ladder.totals, margin.gain * ladder.size
        profits.append(
            {
                n: margin.size * totals[n] - rent * n
                for n in ladder.counts
                if n * ladder.size <= capacity
            }
        )
    bests = [max(own.values()) for own in profits]
    gap = margin.gain * capacity + sum(bests) - margin.size * reached
    for own, best in zip(profits, bests, strict=True):
        yield [count for count, profit in own.items() if best - profit <= gap]
