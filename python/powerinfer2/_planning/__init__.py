"""PowerInfer-2's execution planner.

`survey` and `device` hold the facts, `cost` turns them and a set of choices into a time, and `smt`
(Z3) or `search` finds the best choices. `planner` joins those into a `Plan`.
"""
