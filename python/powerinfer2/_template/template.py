"""A model's chat template, and the errors that it can give."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2

from ..errors import TemplateError
from .interpreter import Interpreter
from .meter import Meter, OverLimitError
from .syntax import Syntax

_MAX_QUOTED_CHARACTERS = 500


def _quoted(error: Exception) -> str:
    """The template chooses the text of its errors, so only the start is shown."""
    text = str(error)
    start = text[:_MAX_QUOTED_CHARACTERS].encode(errors="replace").decode()
    return start + "..." * (len(text) > _MAX_QUOTED_CHARACTERS)


class Template:
    """A parsed template. It renders as it does in transformers."""

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self._variables = {"tools": None, "documents": None, **variables}
        try:
            self._syntax = Syntax(source)
        except OverLimitError as limit:
            complaint = str(limit)
        except RecursionError:
            complaint = "is nested too deeply"
        except (jinja2.TemplateError, ValueError, SyntaxError) as error:
            complaint = f"is broken ({_quoted(error)})"
        else:
            return
        # Raised out here, the error does not keep the parser's frames and half a tree alive.
        raise TemplateError(f"the model's chat template {complaint}; use `generate` instead")

    def literals(self) -> Iterator[str]:
        """The strings that the template can write without being given them."""
        yield from self._syntax.literals()
        yield from filter(None, self._variables.values())

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        meter: Meter,
        *,
        add_generation_prompt: bool,
    ) -> str:
        """Raises `OverLimitError` at a limit, since only the caller can tell whose fault it is."""
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        kind: type[Exception]
        try:
            meter.hold(self._syntax.bytes)
            text = Interpreter(self._syntax, meter).render(
                {**self._variables, **variables, **given}
            )
            if not text.isascii() and re.search("[\ud800-\udfff]", text):
                raise ValueError("it writes a lone surrogate")
            return text
        except OverLimitError as limit:
            kind, complaint = OverLimitError, str(limit)
        except RecursionError:
            kind, complaint = OverLimitError, "recurses too deeply"
        except Exception as error:  # A template is a program, and can fail in any way.
            kind = TemplateError
            complaint = f"the model's chat template refuses the messages: {_quoted(error)}"
        # A new error has no traceback through the frames that hold the template's values.
        raise kind(complaint)
