"""Checks a chat or completion request. The other APIs translate their requests to a chat's."""

from dataclasses import dataclass, field
from typing import Any, cast

from .. import Options, Prompt
from . import constraints, foreign, messages, sampling
from .errors import ApiError
from .fields import Fields, Json

MAX_CHOICES = 16
"""For each prompt."""
MAX_CHOICES_IN_ALL = 256
MAX_TOP_LOGPROBS = 20
_COMPLETION_TOKENS = 16


@dataclass(frozen=True)
class Served:
    """What reading a request needs to know about the model and the server's flags."""

    can_call_tools: bool
    default_options: Options = field(default_factory=Options)
    default_think: bool | None = None


@dataclass(frozen=True)
class CalledAs:
    """What the Responses API calls a tool that the model knows as a plain function."""

    name: str
    namespace: str | None
    takes_text: bool
    """Whether it is a custom tool, whose input is one string."""


@dataclass(frozen=True)
class ReplyForm:
    """The part of a request that its reply depends on. It outlives the parsed body."""

    stream: bool = False
    samples: int = 1
    """The choices for each prompt."""
    top_logprobs: int | None = None
    """`None` if no logprobs are wanted."""
    echo: bool = False
    include_usage: bool = False
    timings_per_token: bool = False
    shows_reasoning: bool = True
    counts_only: bool = False
    """Whether the reply is the prompt's length, with no answer."""
    repeated_fields: dict[str, str] = field(default_factory=dict)
    """Fields of the request that the reply repeats, as JSON text."""
    called_as: dict[str, CalledAs] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    prompts: list[str | Prompt | list[Json]]
    """One conversation, or any number of texts and lists of token ids."""
    encoding: Json
    """The keyword arguments of `Model.encode_prompt`."""
    options: Options
    """Of the right types. The model checks their ranges."""
    form: ReplyForm


def chat(body: object, served: Served) -> Request:
    fields = Fields(body)
    foreign.adopt(fields)
    conversation = messages.from_chat(fields)
    top = fields.take_integer("top_logprobs", 0, MAX_TOP_LOGPROBS)
    wants_logprobs = fields.take("logprobs", bool)
    if top and not wants_logprobs:
        raise fields.complaint("top_logprobs", "needs `logprobs` to be true")
    samples = fields.take_integer("n", 1, MAX_CHOICES) or 1
    top = (top or 0) if wants_logprobs else None
    return from_conversation(conversation, fields, served, samples=samples, top_logprobs=top)


def from_conversation(
    conversation: list[Json],
    fields: Fields,
    served: Served,
    *,
    samples: int = 1,
    top_logprobs: int | None = None,
) -> Request:
    """The one path of every chat API. `fields` is the rest of the body, as a chat names it."""
    tools, wanted = constraints.tool_options(fields), constraints.answer_format(fields)
    has_calls = any(turn["role"] == "tool" or "tool_calls" in turn for turn in conversation)
    if (tools or has_calls) and not served.can_call_tools:
        complaint = "this model's chat template has no tool calls that can be parsed"
        raise ApiError(f"{complaint}; leave out tools", "tools" if tools else "messages")
    if tools.get("tool_choice", "auto") != "auto":  # A forced call leaves no room for content.
        wanted = constraints.Format({}, None)
    if wanted.description:
        conversation = messages.with_description(conversation, wanted.description)

    thinking, variables = sampling.thinking(fields), fields.take("chat_template_kwargs", dict) or {}
    if thinking.effort:
        variables = {"reasoning_effort": thinking.effort} | variables
    # A request that sets the template's own switch has said whether to think.
    default_think = None if "enable_thinking" in variables else served.default_think
    continues = bool(fields.take("continue_final_message", bool))
    if continues:
        fields.discard(["add_generation_prompt"])  # vLLM needs it to be false then.
    encoding = {
        "tools": tools.get("tools"),
        "chat_template_kwargs": variables or None,
        "think": default_think if thinking.is_on is None else thinking.is_on,
        "continue_final_message": continues,
    }
    options = {**served.default_options, **sampling.options(fields), **tools, **wanted.options}
    options["logprobs"] = top_logprobs
    form = _form(
        fields, samples=samples, top_logprobs=top_logprobs, shows_reasoning=thinking.is_shown
    )
    return Request([conversation], encoding, cast(Options, options), form)


def completion(body: object, served: Served) -> Request:
    fields = Fields(body)
    foreign.adopt(fields)
    prompts, samples = _prompts(fields), fields.take_integer("n", 1, MAX_CHOICES) or 1
    if len(prompts) * samples > MAX_CHOICES_IN_ALL:
        fault = f"has {len(prompts)} prompts, but they times `n` must be at most"
        raise fields.complaint("prompt", f"{fault} {MAX_CHOICES_IN_ALL}; send fewer at once")
    wanted = constraints.answer_format(fields)
    if wanted.description:
        complaint = "a completion cannot show a schema's `description`; put it in the prompt"
        raise ApiError(complaint, "response_format.json_schema.description")
    fields.left.setdefault(
        "max_tokens", served.default_options.get("max_tokens", _COMPLETION_TOKENS)
    )
    top = fields.take_integer("logprobs", 0, MAX_TOP_LOGPROBS)
    options = {**served.default_options, **sampling.options(fields), **wanted.options}
    form = _form(fields, samples=samples, top_logprobs=top, echo=bool(fields.take("echo", bool)))
    return Request(prompts, {}, cast(Options, options | {"logprobs": top}), form)


def _prompts(fields: Fields) -> list[str | Prompt | list[Json]]:
    given = fields.left.pop("prompt", None)
    several = given if isinstance(given, list) and not _is_ids(given) else [given]
    if not all(isinstance(prompt, str) or _is_ids(prompt) for prompt in several):
        raise fields.complaint("prompt", "must be a text, a list of token ids, or a list of either")
    return [Prompt(prompt) if isinstance(prompt, list) else str(prompt) for prompt in several]


def _is_ids(prompt: object) -> bool:
    return isinstance(prompt, list) and all(type(token) is int for token in prompt)


def _form(fields: Fields, **known: Any) -> ReplyForm:
    """Takes the last fields that the server obeys, and judges those that are left."""
    form = ReplyForm(
        stream=bool(fields.take("stream", bool)),
        include_usage=bool(fields.take_object("stream_options").take("include_usage", bool)),
        timings_per_token=bool(fields.take("timings_per_token", bool)),
        **known,
    )
    foreign.refuse_the_rest(fields)
    return form
