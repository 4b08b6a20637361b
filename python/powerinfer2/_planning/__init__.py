"""PowerInfer-2's execution planner.

`survey` and `device` hold the facts, `machine` and `traffic` say what each part of the work takes,
`cost` adds those up for a set of choices, and `smt` (Z3) or `search` finds the best choices.
`planner` joins those into a `Plan`. With a GPU, `placement` first decides what goes there, by
solving a `knapsack`.
"""
