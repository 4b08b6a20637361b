"""Describes a GGUF file as the transformers checkpoint that it was made from.

The converter then reads the weights where they lie, piece by piece.
"""

import re

_MAX_PARTS = 1024


def parts(name: str) -> list[str]:
    """The names of all the parts, from that of any."""
    match = re.fullmatch(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", name, re.IGNORECASE | re.ASCII)
    if match is None or not 1 <= int(match[2]) <= int(match[3]) <= _MAX_PARTS:
        return [name]
    return [f"{match[1]}-{n:05}-of-{match[3]}{match[4]}" for n in range(1, int(match[3]) + 1)]
