"""Tells whether a reply's value could start as a call without its opener does.

The engine follows a value and the calls side by side, so such a call would escape its grammar.
A doubtful value counts as one that could.
"""

import json
import re

from ..errors import ArgumentError
from .dialects import Dialect
from .shapes import Shape, Shapes
from .tools import Tool

# A dot, a class or an escape that may stand for an opening brace.
_MAY_MATCH_BRACE = re.compile(r"(?<!\\)\.|\\\\|\\[{DSWPpxuU]|\[[\^:]|\[[^\]]*\{|-[^\x00-z]")


def regex_may_look_like_call(regex: str) -> bool:
    return bool(_MAY_MATCH_BRACE.search(regex))


def json_may_look_like_call(schema_text: str, dialect: Dialect) -> bool:
    try:
        schema = json.loads(schema_text)
        shapes = Shapes(Tool("", schema, is_strict=False)).of(schema)
    except (ArgumentError, ValueError):
        return True
    if "[" in dialect.lead:
        return any(shape["type"] == "array" for shape in shapes)
    keys = re.findall(r'"(\w+)" :', "".join(dialect.heads))
    may_name_arguments = f'"{keys[-1]}"' in schema_text or '"patternProperties"' in schema_text

    def may_start_with_head(shape: Shape) -> bool:
        """The keys in `properties` are written before any others."""
        certain = (key for key in shape.get("properties", ()) if key in shape.get("required", ()))
        is_open = shape.get("additionalProperties") is not False
        return may_name_arguments or (is_open and all(key in keys for key in certain))

    return any(may_start_with_head(shape) for shape in shapes if shape["type"] == "object")
