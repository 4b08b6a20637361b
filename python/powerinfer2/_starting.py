"""Hands the engine the requests for some prompts, each with the plan of its reply."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from . import _core
from ._answers import Expected
from ._cancellation import flag_of
from ._chat import ChatFormat
from ._options import CheckedOptions
from ._prompts import Prompt
from ._reply.layout import Calls, Layout, Opening
from ._reply.plan import ReplyPlan
from ._reply.tools import toolbox
from .errors import ArgumentError, PowerInferWarning

_UNENFORCEABLE = "`tools` cannot be enforced: "


@dataclass(frozen=True)
class Started:
    answers: _core.Answers
    expected: list[Expected]
    """One for each answer."""


def start(
    engine: _core.Engine,
    chat: ChatFormat,
    prompts: Sequence[Prompt],
    n: int,
    options: CheckedOptions,
) -> Started:
    """Has the engine check `n` answers to each prompt. It computes nothing yet."""

    def start_with(calls: Calls | None) -> Started:
        @cache
        def plan_for(opening: Opening | None) -> ReplyPlan:
            thinking = chat.thinking if opening else None
            layout = Layout(opening or Opening.CONTINUED, thinking, calls, options.has_value)
            return ReplyPlan.of(layout, chat.added_tokens)

        openings = (own.opening or (Opening.ANSWER if own.is_reply else None) for own in prompts)
        planned = list(zip(prompts, map(plan_for, openings), strict=True))
        requests = [options.request(prompt, plan, n, chat.turn_ends) for prompt, plan in planned]
        answers = engine.start(requests, flag_of(options.cancellation))
        expected = [Expected(len(prompt.ids), plan, options.stop) for prompt, plan in planned]
        return Started(answers, [own for own in expected for _ in range(n)])

    calls = _calls(chat, options)
    try:
        return start_with(calls)
    except ArgumentError as error:
        if not (calls and str(error).startswith(_UNENFORCEABLE)):
            raise
        why = str(error).removeprefix(_UNENFORCEABLE)
    started = start_with(replace(calls, toolbox=calls.toolbox.loosened()))
    notice = f"calls keep only to the names and types of their tools' arguments, because: {why}"
    warnings.warn(notice, PowerInferWarning, stacklevel=4)
    return started


def _calls(chat: ChatFormat, options: CheckedOptions) -> Calls | None:
    is_forced = options.tool_choice not in ("auto", "none")
    if not (options.tools or is_forced):
        return None
    if chat.tool_format is None:
        if is_forced:
            raise ArgumentError(
                "`tool_choice` cannot force a call, because this model's chat template has no tool "
                "calls that are known; leave it out, or use `json_schema`"
            )
        return None
    tools = toolbox(options.tools, options.tool_choice, is_parallel=options.parallel_tool_calls)
    return Calls(chat.tool_format.dialect, tools) if tools else None
