"""A request's fields for sampling and for thinking, as options of the library."""

from dataclasses import dataclass

from .fields import Fields, Json

_NUMBERS = (
    *("temperature", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# How other servers spell "no limit", or for the seed "random", and what that is here.
_MINUS_ONE = {"top_k": 0, "max_tokens": None, "seed": None}
_BAN = -100
_LONGEST_TOKEN_ID = 10
# Each level of effort, and what a template is told. `None` turns thinking off.
EFFORTS = {
    **dict.fromkeys(("none", "minimal")),
    **{"low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"},
}
_THINKING_TYPES = {"enabled": True, "adaptive": True, "between_tools": True, "disabled": False}


def options(fields: Fields) -> Json:
    """Only the options that the request gives. The model checks their ranges."""
    for name, meaning in _MINUS_ONE.items():
        if fields.left.get(name) == -1:
            fields.left[name] = meaning
    given: Json = {name: fields.take_number(name) for name in _NUMBERS}
    given |= {name: fields.take_integer(name, 0) for name in ("max_tokens", "top_k")}
    given |= {"seed": fields.take("seed", int), "stop": _stop(fields)}
    given["logit_bias"] = _logit_bias(fields)
    return {name: value for name, value in given.items() if value is not None}


def _stop(fields: Fields) -> list[str] | None:
    if (stop := fields.left.pop("stop", None)) is None:
        return None
    texts = stop if isinstance(stop, list) else [stop]
    if not all(isinstance(text, str) for text in texts):
        raise fields.complaint("stop", "must be a string, or a list of strings")
    return texts


def _logit_bias(fields: Fields) -> dict[int, float] | None:
    """OpenAI maps ids, as strings, to biases. llama.cpp also takes pairs, and `false` for a ban."""
    if (given := fields.left.pop("logit_bias", None)) is None:
        return None
    wrong = fields.complaint("logit_bias", 'must map token ids to numbers, as in {"42": -100}')
    if not isinstance(given, dict | list):
        raise wrong
    biases = {}
    for pair in given.items() if isinstance(given, dict) else given:
        match pair:
            case [int(token) | str(token), int(bias) | float(bias)] if bias is not True:
                if not str(token).isdecimal() or len(str(token)) > _LONGEST_TOKEN_ID:
                    raise wrong
                biases[int(token)] = _BAN if bias is False else bias
            case _:
                raise wrong
    return biases


@dataclass(frozen=True)
class Thinking:
    is_on: bool | None
    """`None` if the request does not say."""
    effort: str | None
    """Low, medium or high, for templates that read `reasoning_effort`."""
    is_shown: bool
    """Whether the reply holds the reasoning."""


def thinking(fields: Fields) -> Thinking:
    """A switch, such as `think`, wins over what a level of effort implies."""
    reasoning = fields.take_object("reasoning")  # OpenRouter's, and that of the Responses API.
    reasoning.refuse(["max_tokens"])
    level = fields.take_word("reasoning_effort", EFFORTS) or reasoning.take_word("effort", EFFORTS)
    if isinstance(fields.left.get("think"), str):  # ollama's.
        level = fields.take_word("think", EFFORTS)
    switches = (
        fields.take("think", bool),
        reasoning.take("enabled", bool),
        take_thinking_type(fields),
        EFFORTS[level] is not None if level else None,
    )
    is_included = fields.take("include_reasoning", bool) is not False
    return Thinking(
        is_on=next((switch for switch in switches if switch is not None), None),
        effort=EFFORTS[level] if level else None,
        is_shown=is_included and not reasoning.take("exclude", bool),
    )


def take_thinking_type(fields: Fields) -> bool | None:
    """Reads `"thinking": {"type": "enabled"}`, as Anthropic and DeepSeek spell the switch."""
    kind = fields.take_object("thinking").take_word("type", _THINKING_TYPES)
    return _THINKING_TYPES[kind] if kind else None
