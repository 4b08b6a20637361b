"""What the engine and the reader need for the replies to one prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .. import _core
from .._results import Token
from ..errors import ArgumentError
from . import guide
from .lark import Grammar
from .layout import Layout, Opening


@dataclass(frozen=True)
class ReplyPlan:
    layout: Layout
    dividers: Mapping[int, str]
    """The control tokens that are part of the markup. An answer's text leaves them out."""
    strays: Mapping[int, str]
    """The tokens of the markup that mean nothing in prose, and are left out of the content."""
    guide: _core.Guide | None

    @classmethod
    def of(cls, layout: Layout, added_tokens: Sequence[Token]) -> "ReplyPlan":
        if layout.is_harmony and layout.opening is Opening.CONTINUED and layout.calls:
            if layout.calls.toolbox.is_forced:
                raise ArgumentError("`tool_choice` cannot force a call in a message that has begun")
            layout = replace(layout, calls=None)
        markup = "\0".join(layout.markup)
        controls = (token for token in added_tokens if markup and token.is_control and token.text)
        dividers = {token.id: token.text for token in controls if token.text in markup}
        strays = _strays(layout, added_tokens)
        if not guide.is_needed(layout):
            return cls(layout, dividers, strays, None)
        grammar = Grammar()
        lark = grammar.text(guide.start_rule(grammar, layout))
        compiled = _core.Guide(lark=lark, schemas=grammar.schemas, control_tokens=list(dividers))
        return cls(layout, dividers, strays, compiled)


def _strays(layout: Layout, added_tokens: Sequence[Token]) -> dict[int, str]:
    """Gemma's markup is not made of control tokens. Its bars tell it from a tag like `</think>`."""
    if layout.is_harmony or not layout.has_prose:
        return {}
    markup, openers = layout.markup, [*layout.calls.dialect.openers] if layout.calls else []
    if layout.thinking:
        markup, openers = [*markup, layout.thinking.closer], [*openers, layout.thinking.opener]
    in_markup, in_openers = "\0".join(markup), "\0".join(openers)
    return {
        token.id: token.text
        for token in added_tokens
        if (token.is_control or "|" in token.text)
        and token.text in in_markup
        and token.text not in in_openers
    }
