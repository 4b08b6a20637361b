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
from ._reply import lookalikes, loosening
from ._reply.dialects import HARMONY_BODY, Dialect
from ._reply.layout import AllowedCalls, Layout, Opening
from ._reply.plan import ReplyPlan
from ._reply.tools import toolbox
from .errors import ArgumentError, PowerInferWarning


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

    def start_with(calls: AllowedCalls | None) -> Started:
        @cache
        def plan_for(opening: Opening | None) -> ReplyPlan:
            thinking = chat.thinking if opening else None
            layout = Layout(
                opening or Opening.CONTINUED, thinking, calls, options.has_value, options.stop
            )
            return ReplyPlan.of(layout, chat.added_tokens)

        openings = (own.opening or (Opening.ANSWER if own.is_reply else None) for own in prompts)
        planned = list(zip(prompts, map(plan_for, openings), strict=True))
        requests = [options.request(prompt, plan, n, chat.turn_ends) for prompt, plan in planned]
        answers = engine.start(requests, flag_of(options.cancellation))
        expected = [Expected(len(prompt.ids), plan, options.stop) for prompt, plan in planned]
        return Started(answers, [own for own in expected for _ in range(n)])

    if options.has_value and any(_continues_content(chat, prompt) for prompt in prompts):
        raise ArgumentError(
            "`continue_final_message` cannot go with `json_schema` or `regex`, which hold for a "
            "whole content; leave one out"
        )
    calls = _calls(chat, options)
    try:
        return start_with(calls)
    except ArgumentError as error:
        refusal = error
    # An error that is not about the tools' schemas outlasts every fallback.
    for fallback in loosening.fallbacks(calls) if calls else ():
        try:
            started = start_with(fallback.calls)
        except ArgumentError as error:
            refusal = error
        else:
            warnings.warn(fallback.warning, PowerInferWarning, stacklevel=4)
            return started
    raise refusal


def _continues_content(chat: ChatFormat, prompt: Prompt) -> bool:
    """Harmony's header counts as a beginning too, though the content after it is empty."""
    if prompt.is_reply or prompt.opening is not Opening.CONTINUED:
        return False
    return all(own.id != prompt.ids[-1] for own in chat.added_tokens if own.text == HARMONY_BODY)


def _calls(chat: ChatFormat, options: CheckedOptions) -> AllowedCalls | None:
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
    if not tools:
        return None
    dialect = chat.tool_format.dialect
    if dialect.may_omit_opener and not is_forced and _value_may_look_like_call(options, dialect):
        dialect = replace(dialect, may_omit_opener=False)
    return AllowedCalls(dialect, tools)


def _value_may_look_like_call(options: CheckedOptions, dialect: Dialect) -> bool:
    if options.json_schema is not None:
        return lookalikes.json_may_look_like_call(options.json_schema, dialect)
    return options.regex is not None and lookalikes.regex_may_look_like_call(options.regex)
