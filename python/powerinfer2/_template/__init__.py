"""Runs chat templates, which are programs from a model's publisher, within limits.

`template` parses with Jinja, and `interpreter` walks the tree. Each operation on values goes
through `sandbox`, which allows those that `costs` can price, and charges them to a `meter`.

Only `meter` can be imported without Jinja, which takes longer than a small model takes to load.
"""
