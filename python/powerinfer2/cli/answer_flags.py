"""The flags that give an answer its form: a schema, a regex, or tools to call."""

import argparse
import json
import re
from typing import Any, cast

from .. import ArgumentError, Options
from .._text_files import read_text

_TOOL_MODES = ("auto", "none", "required")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the answer's form", "By default, an answer is free text.")
    form = group.add_mutually_exclusive_group()
    form.add_argument("--json-schema", metavar="JSON|FILE", help="a schema that it must match")
    form.add_argument("--regex", metavar="PATTERN", help="a pattern that all of it must match")
    group.add_argument(
        "--tools",
        metavar="JSON|FILE",
        help="a list of tools in OpenAI's form; each call is printed as a line of JSON",
    )
    group.add_argument(
        "--tool-choice",
        metavar="CHOICE",
        help="auto, none, required, or the name of the tool to call (default: auto)",
    )


def options(flags: argparse.Namespace) -> Options:
    """Only the options whose flags were given."""
    given: dict[str, Any] = {}
    if flags.json_schema is not None:
        given["json_schema"] = _json_text(flags.json_schema)
    if flags.regex is not None:
        given["regex"] = flags.regex
    if flags.tools is not None:
        given["tools"] = _tools(_json_text(flags.tools))
    if (choice := flags.tool_choice) is not None:
        if flags.tools is None:
            raise ArgumentError("`--tool-choice` needs `--tools` to choose from")
        named = {"type": "function", "function": {"name": choice}}
        given["tool_choice"] = choice if choice in _TOOL_MODES else named
    return cast(Options, given)


def _json_text(json_or_file: str) -> str:
    is_json = re.match(r"\s*(?:\{|\[\s*[]{])", json_or_file)
    return json_or_file if is_json else read_text(json_or_file)


def _tools(text: str) -> list[Any]:
    try:
        tools = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"`--tools` is not JSON: {error}") from None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        example = '[{"type": "function", "function": {"name": "now", "parameters": {}}}]'
        raise ArgumentError(f"`--tools` must be a list of objects, such as {example}")
    return tools
