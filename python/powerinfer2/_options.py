"""The options of `generate`, `chat`, `sample`, `batch` and the streams."""

import io
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypedDict

from . import _arguments, _core
from ._cancellation import Cancellation
from ._chat import Rendering
from ._prompts import Prompt
from ._reply.plan import ReplyPlan
from .errors import ArgumentError

_MOST_SCHEMA_CHARACTERS = 256 << 10
_MOST_REGEX_CHARACTERS = 16 << 10


class HasJsonSchema(Protocol):
    """A class that describes itself, as pydantic's models do."""

    def model_json_schema(self) -> Mapping[str, Any]: ...


class Options(TypedDict, total=False):
    """An option that is left out, or `None`, comes from the checkpoint's generation config."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    json_schema: Mapping[str, Any] | str | HasJsonSchema | None
    regex: str | None
    logprobs: int | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    think: bool | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    cancellation: Cancellation | None


def _seed(name: str, value: object) -> int:
    return _arguments.integer(name, value, -(2**63), 2**64 - 1) % 2**64


def _stop(name: str, value: object) -> list[str]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        value = [value]
    return [_arguments.text(name, stop) for stop in value]


def _json_schema(name: str, value: object) -> str:
    if callable(describe := getattr(value, "model_json_schema", None)):
        value = describe()
    if not isinstance(value, str | Mapping):
        raise _arguments.wrong_type(name, "a dict, JSON text or a pydantic class", value)
    text = io.StringIO()
    try:
        schema = json.loads(value.encode()) if isinstance(value, str) else dict(value)
        # A dict whose parts are shared can spell out to any size. The engine refuses this much.
        for part in json.JSONEncoder(allow_nan=False, separators=(",", ":")).iterencode(schema):
            text.write(part)
            if text.tell() > _MOST_SCHEMA_CHARACTERS:
                break
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"`{name}` is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ArgumentError(f'`{name}` must be an object, such as {{"type": "string"}}')
    return text.getvalue()


def _regex(name: str, value: object) -> str:
    """The whole answer has to match anyway, so anchors at the ends are dropped."""
    regex = _arguments.text(name, value).removeprefix("^")
    if len(regex) > _MOST_REGEX_CHARACTERS:
        raise ArgumentError(f"`{name}` is over {_MOST_REGEX_CHARACTERS:,} characters; shorten it")
    start = regex.removesuffix("$")
    return regex if (len(start) - len(start.rstrip("\\"))) % 2 else start


def _biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise _arguments.wrong_type(name, "a dict from token ids to numbers", value)
    return {
        _arguments.integer(name, token, 0, 2**32 - 1): _arguments.real(name, bias)
        for token, bias in value.items()
    }


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _arguments.wrong_type(name, "True or False", value)
    return value


def _tool_choice(name: str, value: object) -> str | Mapping[str, Any]:
    if isinstance(value, Mapping):
        return value
    return _arguments.choice(name, value, ("auto", "none", "required"))


def _tools(name: str, value: object) -> list[Mapping[str, Any]]:
    if not isinstance(value, list | tuple) or not all(isinstance(tool, Mapping) for tool in value):
        raise _arguments.wrong_type(name, "a list of dicts", value)
    return list(value)


def _variables(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise _arguments.wrong_type(name, "a dict", value)
    if taken := {"messages", "add_generation_prompt", "tools"} & value.keys():
        raise ArgumentError(f"`{name}` cannot set {min(taken)!r}; leave that out")
    return {_arguments.text(name, key): item for key, item in value.items()}


def _cancellation(name: str, value: object) -> Cancellation:
    if not isinstance(value, Cancellation):
        raise _arguments.wrong_type(name, "a Cancellation", value)
    return value


_CHECKS: dict[str, Callable[[str, object], Any]] = {
    "max_tokens": _arguments.integer,
    "temperature": _arguments.real,
    "top_k": _arguments.integer,
    "top_p": _arguments.real,
    "min_p": _arguments.real,
    "repetition_penalty": _arguments.real,
    "presence_penalty": _arguments.real,
    "frequency_penalty": _arguments.real,
    "logit_bias": _biases,
    "seed": _seed,
    "stop": _stop,
    "json_schema": _json_schema,
    "regex": _regex,
    "logprobs": _arguments.integer,
    "tools": _tools,
    "tool_choice": _tool_choice,
    "parallel_tool_calls": _switch,
    "think": _switch,
    "continue_final_message": _switch,
    "chat_template_kwargs": _variables,
    "cancellation": _cancellation,
}


@dataclass(frozen=True)
class CheckedOptions:
    """`Options` whose types have been checked. The engine checks the ranges."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    json_schema: str | None = None
    regex: str | None = None
    logprobs: int | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    think: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    cancellation: Cancellation | None = None

    def __post_init__(self) -> None:
        if self.json_schema is not None and self.regex is not None:
            raise ArgumentError("`json_schema` and `regex` cannot both hold; leave one out")

    @property
    def has_value(self) -> bool:
        """Whether the content keeps to a schema or a regex."""
        return self.json_schema is not None or self.regex is not None

    def rendering(self, begun: str = "") -> Rendering:
        return Rendering(
            variables=self.chat_template_kwargs or {},
            tools=() if self.tool_choice == "none" else self.tools,
            think=self.think,
            continues=self.continue_final_message,
            begun=begun,
        )

    def request(
        self, prompt: Prompt, plan: ReplyPlan, n: int, stop_tokens: Sequence[int]
    ) -> _core.Request:
        """Without a `seed`, each request draws a new one."""
        return _core.Request(
            prompt=prompt.ids,
            starts_text=prompt.is_reply,
            stop_tokens=stop_tokens,
            n=n,
            seed=int.from_bytes(os.urandom(8)) if self.seed is None else self.seed,
            stop=self.stop,
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            json_schema=self.json_schema,
            regex=self.regex,
            guide=plan.guide,
            dividers=list(plan.dividers),
            logprobs=self.logprobs,
        )


def checked(options: Options) -> CheckedOptions:
    given = {}
    for name, value in options.items():
        if name not in _CHECKS:
            raise TypeError(f"there is no option {name!r}; the options are {', '.join(_CHECKS)}")
        if value is not None:
            given[name] = _CHECKS[name](name, value)
    return CheckedOptions(**given)
