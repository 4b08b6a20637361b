"""The options of `generate`, `chat` and `stream`."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TypedDict

from . import _arguments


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


def _seed(name: str, value: object) -> int:
    return _arguments.integer(name, value, -(2**63), 2**64 - 1) % 2**64


def _stop(name: str, value: object) -> list[str]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        value = [value]
    return [_arguments.text(name, stop) for stop in value]


_CHECKS: dict[str, Callable[[str, object], object]] = {
    "max_tokens": _arguments.integer,
    "temperature": _arguments.real,
    "top_k": _arguments.integer,
    "top_p": _arguments.real,
    "min_p": _arguments.real,
    "repetition_penalty": _arguments.real,
    "seed": _seed,
    "stop": _stop,
}


def checked(options: Options) -> dict[str, object]:
    """Every option, in the form that the engine takes. The engine checks the ranges."""
    result: dict[str, object] = dict.fromkeys(_CHECKS)
    result |= {"seed": int.from_bytes(os.urandom(8)), "stop": []}
    for name, value in options.items():
        if name not in _CHECKS:
            raise TypeError(f"there is no option {name!r}; the options are {', '.join(_CHECKS)}")
        if value is not None:
            result[name] = _CHECKS[name](name, value)
    return result
