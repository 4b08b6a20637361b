"""The options of `generate`, `chat`, `sample`, `batch` and the streams."""

import io
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from . import _arguments, _core
from ._cancellation import Cancellation
from ._prompts import Prompt
from .errors import ArgumentError

_MOST_SCHEMA_CHARACTERS = 256 << 10


class Options(TypedDict, total=False):
    """An option that is left out, or `None`, comes from the checkpoint's generation config."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    json_schema: Mapping[str, Any] | str | None
    logprobs: int | None
    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    cancellation: Cancellation | None


def _seed(name: str, value: object) -> int:
    return _arguments.integer(name, value, -(2**63), 2**64 - 1) % 2**64


def _stop(name: str, value: object) -> list[str]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        value = [value]
    return [_arguments.text(name, stop) for stop in value]


def _json_schema(name: str, value: object) -> str:
    if not isinstance(value, str | Mapping):
        raise _arguments.wrong_type(name, "a dict, or JSON text", value)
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
    "seed": _seed,
    "stop": _stop,
    "json_schema": _json_schema,
    "logprobs": _arguments.integer,
    "tools": _tools,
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
    seed: int | None = None
    stop: Sequence[str] = ()
    json_schema: str | None = None
    logprobs: int | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    chat_template_kwargs: Mapping[str, Any] | None = None
    cancellation: Cancellation | None = None

    @property
    def template_variables(self) -> dict[str, Any]:
        return {
            **(self.chat_template_kwargs or {}),
            **({"tools": self.tools} if self.tools else {}),
        }

    def request(self, prompt: Prompt, n: int, stop_tokens: Sequence[int]) -> _core.Request:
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
            json_schema=self.json_schema,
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
