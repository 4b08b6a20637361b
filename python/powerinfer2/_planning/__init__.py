"""Python's side of the planner. The cost model and the search are in the Rust crate `plan`.

`limits` checks what the user asks for, and `host` keeps this device's profile. `planner` gets a
`plan` from the core, with `smt` running Z3 for it, or says why there is none. `request` does so for
`make_plan`, and `loading` for `load`, which remembers its plans. `usage` names the files in which a
mixture's choices of experts are remembered.
"""
