"""The options of `generate`, `chat` and `stream`."""

import io
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from . import _arguments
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
    return {_arguments.text(name, key): own for key, own in value.items()}


_CHECKS: dict[str, Callable[[str, object], object]] = {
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
}


def checked(options: Options) -> dict[str, Any]:
    """Every option, in the form that the engine takes. The engine checks the ranges."""
    result: dict[str, Any] = dict.fromkeys(_CHECKS)
    result |= {"seed": int.from_bytes(os.urandom(8)), "stop": []}
    for name, value in options.items():
        if name not in _CHECKS:
            raise TypeError(f"there is no option {name!r}; the options are {', '.join(_CHECKS)}")
        if value is not None:
            result[name] = _CHECKS[name](name, value)
    return result
