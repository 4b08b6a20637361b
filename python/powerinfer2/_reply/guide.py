"""The grammar of a whole reply: its reasoning, and then prose, calls or the start of a value."""

import json
from collections import defaultdict

from .argument_rules import ArgumentRules
from .dialects import HARMONY_BODY, HARMONY_END, HARMONY_FINAL, HARMONY_THINKING, HARMONY_TURN
from .lark import HANDOVER, PROSE, PROSE_AFTER_MARKER, STOP, VERBATIM, Grammar
from .layout import AllowedCalls, Layout, Opening
from .patterns import GAP, either, literal, regex

_BLANK = r"/[ \t\r\n]{1,20}/?"
_MOST_HARMONY_ASIDES = 3


def is_needed(layout: Layout) -> bool:
    """Without calls, a guide only keeps a value's rules and stop strings out of the reasoning."""
    has_stops = bool(layout.stop) and not layout.stops_at_marker
    has_header = layout.is_harmony and layout.opening is not Opening.CONTINUED
    has_preamble = layout.may_reason or has_header
    return layout.calls is not None or (has_preamble and (layout.has_value or has_stops))


def start_rule(grammar: Grammar, layout: Layout) -> str:
    calls = _CallRules(grammar, layout.calls) if layout.calls else None
    if layout.is_harmony:
        return _harmony(grammar, layout, calls)
    if not (layout.thinking and layout.may_reason):
        return _body(grammar, layout, calls, f"/{PROSE}/")
    prose = PROSE if layout.stops_at_marker else PROSE_AFTER_MARKER
    body = _body(grammar, layout, calls, f"/{prose}/", before_value=_BLANK)
    reasoning = _reasoning(grammar, layout, layout.thinking.closer, then=body)
    if layout.opening is Opening.REASONING:
        return reasoning
    opener = grammar.lexeme(f"/{GAP}{literal(layout.thinking.opener)}/", is_lazy=True)
    # Gemma's opener is a token and then a word, and no stop string may come between them.
    token = layout.thinking.opener.rstrip("abcdefghijklmnopqrstuvwxyz")
    first_prose = f"(/{PROSE}/ & ~/{GAP}{literal(token)}{STOP}{PROSE}/)"
    return f"{opener} {reasoning} | {_body(grammar, layout, calls, first_prose)}"


def _reasoning(grammar: Grammar, layout: Layout, closer: str, then: str) -> str:
    """Unless a call or a value is due, the reply may also end with its reasoning still open."""
    closed = grammar.lexeme(f"/{VERBATIM}*{literal(closer)}/", is_lazy=True)
    return grammar.rule(f"{closed} {then}", *[f"/{VERBATIM}*/"] * layout.has_prose)


def _content(grammar: Grammar, layout: Layout, prose: str, before_value: str = "") -> list[str]:
    """The rule for the content, unless a call is forced."""
    if layout.has_prose:
        return [grammar.lexeme(prose)]
    is_forced = layout.calls and layout.calls.toolbox.is_forced
    return [] if is_forced else [f"{before_value} {HANDOVER}"]


def _body(
    grammar: Grammar, layout: Layout, calls: "_CallRules | None", prose: str, before_value: str = ""
) -> str:
    """The content and the calls."""
    options = _content(grammar, layout, prose, before_value)
    if calls:
        before = prose if layout.has_prose else f"/{GAP}/"
        opener = grammar.lexeme(f"{before} /{either(calls.dialect.openers)}/", is_lazy=True)
        lead = grammar.markup(calls.dialect.lead)
        options.append(f"{opener} {lead} {calls.call} {calls.after_first_call}")
        if calls.dialect.may_omit_opener and layout.opening is not Opening.CONTINUED:
            options.append(f"{calls.call_without_opener()} {calls.after_first_call}")
    return grammar.rule(*options)


def _harmony(grammar: Grammar, layout: Layout, calls: "_CallRules | None") -> str:
    """A reply is several messages, each with a header that names its channel."""
    contents = _content(grammar, layout, f"/{PROSE_AFTER_MARKER}/")
    if layout.opening is Opening.CONTINUED:
        return " | ".join(contents)
    if layout.has_prose:
        # The reply ends with its final message, since nothing would check a further one.
        ended = f"/{PROSE_AFTER_MARKER}{literal(HARMONY_END)}/"
        contents.append(grammar.lexeme(ended, is_lazy=True))
    final = regex(HARMONY_FINAL, f"<|channel|>final <|constrain|>json{HARMONY_BODY}")
    if layout.has_prose and not calls:
        until_final = grammar.lexeme(f"/{VERBATIM}*{final}/", is_lazy=True)
        return f"/{VERBATIM}*/ | {until_final} {grammar.rule(*contents)}"
    last = [f"/{final}/ {grammar.rule(*contents)}"] if contents else []
    if calls:
        last.append(f"{calls.call} {calls.after_first_call}")
    if layout.opening is Opening.ANSWER and not layout.has_prose:
        return grammar.rule(*last)
    asides = [HARMONY_THINKING.opener] + [f"<|channel|>commentary{HARMONY_BODY}"] * layout.has_prose

    def rest_of_aside(then: str) -> str:
        return _reasoning(grammar, layout, HARMONY_END, f"/{literal(HARMONY_TURN)}/ {then}")

    start = grammar.rule(*last)
    for _ in range(_MOST_HARMONY_ASIDES):
        start = grammar.rule(*last, f"/{either(asides)}/ {rest_of_aside(start)}")
    return rest_of_aside(start) if layout.opening is Opening.REASONING else start


class _CallRules:
    def __init__(self, grammar: Grammar, calls: AllowedCalls) -> None:
        self._grammar, self.dialect = grammar, calls.dialect
        alike = defaultdict(list)
        for tool in calls.toolbox.tools:
            alike[json.dumps([tool.parameters, tool.is_strict])].append(tool)
        self._arguments: dict[str, str] = {}
        """The rule for the arguments, by the terminal for the names of the tools that take them."""
        for tools in alike.values():
            names = grammar.terminal(f"/{either(tool.name for tool in tools)}/")
            rules = ArgumentRules(grammar, tools[0], self.dialect.arguments)
            self._arguments[names] = rules.all_arguments()
        self.call = self._any_call()
        """A head and its arguments."""
        has_more = calls.toolbox.is_parallel and self.dialect.betweens
        more = f"({grammar.markup(*self.dialect.betweens)} {self.call})*" if has_more else ""
        closing = grammar.markup(*self.dialect.closings)
        self.after_first_call = f"{more} {closing}"

    def _any_call(self) -> str:
        """A name is a lexeme of its own, so that the lexer follows the text around it only once."""
        grammar, after_names = self._grammar, defaultdict(list)
        for head in self.dialect.heads:
            before, after = head.split("NAME")
            after_names[before].append(after)
        options = []
        for before, afters in after_names.items():
            after = grammar.markup(*afters)
            named = (f"{names} {after} {arguments}" for names, arguments in self._arguments.items())
            options.append(f"{grammar.markup(before)} {grammar.rule(*named)}")
        return grammar.rule(*options)

    def call_without_opener(self) -> str:
        """A first call that only its whole head tells from prose."""
        grammar = self._grammar
        heads = [self.dialect.lead + head.rstrip() for head in self.dialect.heads]

        def call(names: str, arguments: str) -> str:
            head = grammar.lexeme(grammar.markup(*heads, name=names), is_lazy=True)
            return f"{head} {grammar.rule(_BLANK)} {arguments}"

        return grammar.rule(*(call(*group) for group in self._arguments.items()))
