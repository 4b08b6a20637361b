"""The grammar of a whole reply: its reasoning, and then prose, calls or the start of a value."""

from .argument_rules import ArgumentRules
from .dialects import HARMONY_BODY, HARMONY_END, HARMONY_FINAL, HARMONY_THINKING, HARMONY_TURN
from .lark import HANDOVER, PROSE, VERBATIM, Grammar
from .layout import Calls, Layout, Opening
from .patterns import GAP, either, literal, regex

_BLANK = r"/[ \t\r\n]{1,20}/?"


def is_needed(layout: Layout) -> bool:
    """Prose needs no grammar, and a value needs one only if something may come before it."""
    may_reason = layout.may_open_reasoning or layout.opening is Opening.REASONING
    has_header = layout.is_harmony and layout.opening is not Opening.CONTINUED
    return layout.calls is not None or (layout.has_value and (may_reason or has_header))


def start_rule(grammar: Grammar, layout: Layout) -> str:
    calls = _CallRules(grammar, layout.calls) if layout.calls else None
    if layout.is_harmony:
        return _harmony(grammar, layout, calls)
    options = []
    if layout.thinking:
        reasoning = _until(grammar, layout.thinking.closer)
        body = _body(grammar, layout, calls, before_value=_BLANK)
        if layout.opening is Opening.REASONING:
            return f"{reasoning} {body}"
        if layout.may_open_reasoning:
            opener = grammar.lexeme(f"/{GAP}{literal(layout.thinking.opener)}/", is_lazy=True)
            options.append(f"{opener} {reasoning} {body}")
    return " | ".join([*options, _body(grammar, layout, calls, before_value="")])


def _until(grammar: Grammar, marker: str) -> str:
    return grammar.lexeme(f"/{VERBATIM}*{literal(marker)}/", is_lazy=True)


def _content(layout: Layout, before_value: str = "") -> list[str]:
    """The rule for the content, unless a call is forced."""
    if layout.has_prose:
        return [f"/{PROSE}/"]
    is_forced = layout.calls and layout.calls.toolbox.is_forced
    return [] if is_forced else [f"{before_value} {HANDOVER}"]


def _body(grammar: Grammar, layout: Layout, calls: "_CallRules | None", before_value: str) -> str:
    """All that follows the reasoning."""
    options = _content(layout, before_value)
    if calls:
        before = PROSE if layout.has_prose else GAP
        opener = grammar.lexeme(f"/{before}{either(calls.dialect.openers)}/", is_lazy=True)
        lead = f"/{regex(calls.dialect.lead)}/" if calls.dialect.lead else ""
        options.append(f"{opener} {lead} {calls.one} {calls.rest}")
        if calls.dialect.may_omit_opener and layout.opening is not Opening.CONTINUED:
            options.append(f"{calls.without_opener()} {calls.rest}")
    return grammar.rule(*options)


def _harmony(grammar: Grammar, layout: Layout, calls: "_CallRules | None") -> str:
    """A reply is several messages, each with a header that names its channel."""
    if layout.opening is Opening.CONTINUED:
        return " | ".join(_content(layout))
    rest_of_message = f"{_until(grammar, HARMONY_END)} /{literal(HARMONY_TURN)}/"
    final = regex(HARMONY_FINAL, f"<|channel|>final <|constrain|>json{HARMONY_BODY}")
    options = [f"/{final}/ {content}" for content in _content(layout)]
    if calls:
        options.append(f"{calls.one} {calls.rest}")
    if layout.opening is Opening.ANSWER and not layout.has_prose:
        return grammar.rule(*options)
    asides = [HARMONY_THINKING.opener] + [f"<|channel|>commentary{HARMONY_BODY}"] * layout.has_prose
    start = f"(/{either(asides)}/ {rest_of_message})~0..3 {grammar.rule(*options)}"
    return f"{rest_of_message} {start}" if layout.opening is Opening.REASONING else start


class _CallRules:
    def __init__(self, grammar: Grammar, calls: Calls) -> None:
        self._grammar, self.dialect = grammar, calls.dialect
        self._arguments = {
            tool.name: ArgumentRules(grammar, tool, self.dialect.arguments).all_arguments()
            for tool in calls.toolbox.tools
        }
        self.one = grammar.rule(
            *(f"/{self._head(name)}/ {arguments}" for name, arguments in self._arguments.items())
        )
        """A head and its arguments."""
        has_more = calls.toolbox.is_parallel and self.dialect.betweens
        more = f"(/{regex(*self.dialect.betweens)}/ {self.one})*" if has_more else ""
        closing = f"/{regex(*self.dialect.closings)}/" if any(self.dialect.closings) else ""
        self.rest = f"{more} {closing}"
        """All that follows the first call's arguments."""

    def without_opener(self) -> str:
        """A first call that only its whole head tells from prose."""

        def call(name: str, arguments: str) -> str:
            heads = (self.dialect.lead + head.rstrip() for head in self.dialect.heads)
            head = self._grammar.lexeme(f"/{regex(*heads, name=literal(name))}/", is_lazy=True)
            return f"{head} {_BLANK} {arguments}"

        return self._grammar.rule(*(call(*named) for named in self._arguments.items()))

    def _head(self, name: str) -> str:
        return regex(*self.dialect.heads, name=literal(name))
