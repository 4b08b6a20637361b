"""Markup as patterns, from which both the reader's and the grammar's regexes are made.

A pattern is literal text, but for three things. A space stands for optional white space, `NAME` for
a tool's or an argument's name, and `CALL_ID` for the id that a Mistral model makes up.
"""

import re
from collections.abc import Iterable

# Bounded, since a model that is unsure what comes next would write nothing else.
GAP = r"[ \t\r\n]{0,20}"
_CALL_ID = "[A-Za-z0-9]{1,40}"
_PARTS = re.compile(r"( |NAME|(?<!\[)CALL_ID)")
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$#&~/-]|[\x00-\x1f\x7f]")


def literal(text: str) -> str:
    """A regex for `text` that Python and llguidance read alike."""

    def escaped(match: re.Match[str]) -> str:
        return (
            "\\" + match[0] if match[0] > " " and match[0] < "\x7f" else f"\\x{ord(match[0]):02x}"
        )

    return _SPECIAL.sub(escaped, text)


def either(texts: Iterable[str]) -> str:
    """A regex for any of `texts`, which tries the longest first."""
    return f"(?:{'|'.join(map(literal, sorted(texts, key=len, reverse=True)))})"


def regex(*patterns: str, name: str = "") -> str:
    """A regex for any of the `patterns`. `name` is the regex that stands in for `NAME`."""
    meanings = {" ": GAP, "NAME": name, "CALL_ID": _CALL_ID}
    options = (
        "".join(meanings.get(part, literal(part)) for part in _PARTS.split(pattern))
        for pattern in patterns
    )
    return f"(?:{'|'.join(options)})"


def spelled(pattern: str, name: str = "") -> str:
    """The shortest text that a pattern matches."""
    return pattern.replace(" ", "").replace("NAME", name)
