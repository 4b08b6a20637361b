"""How much memory each stage of a request needs."""

import hashlib
import json
from collections.abc import Sequence

from .. import Prompt
from .errors import MORE_MEMORY, ApiError
from .requests import ReplyForm, Request
from .transcript import expected_bytes
from .turn import TOKEN_ID_BYTES

# What the engine keeps for each choice, beside its token ids.
_CHOICE_BYTES = 16 << 10
# The Python objects of a choice in a transcript, and of an encoded prompt.
_RECORD_BYTES = 2 << 10
# The library copies a prompt to a list of Python integers on its way to the engine.
_PASSED_TOKEN_BYTES = 48
# A `Logprob`, and each of its alternatives, as the library hands them over.
_LOGPROB_BYTES, _ALTERNATIVE_BYTES = 384, 160
# A `CalledAs` in its dict, beside the two copies of its names.
_CALLED_AS_BYTES = 512
_NAME_BYTES_PER_CHARACTER = 8
# Rendering and encoding take at most this, and the next for each token of context (docs/chat.md).
_MOST_ENCODING_BYTES = 8 << 20
_ENCODING_BYTES_PER_TOKEN = 512
# A short body has few tokens, to which the template adds some.
_TEMPLATE_TOKENS = 512
_GRAMMAR_OPTIONS = ("json_schema", "regex", "tools", "tool_choice", "parallel_tool_calls")


def encoding_bytes(body_bytes: int, context: int) -> int:
    """A body has at most a token for each byte."""
    most = _MOST_ENCODING_BYTES + _ENCODING_BYTES_PER_TOKEN * context
    return min(_ENCODING_BYTES_PER_TOKEN * (body_bytes + _TEMPLATE_TOKENS), most)


def grammar_digest(request: Request, prompt: Prompt) -> bytes | None:
    """Equal for requests that share a compiled grammar, and `None` for one that needs none."""
    options = dict(request.options)
    if all(options.get(name) is None for name in _GRAMMAR_OPTIONS):
        return None
    # Where a grammar takes hold depends on whether the reply starts with reasoning.
    parts = [[options.get(name) for name in _GRAMMAR_OPTIONS], str(prompt.opening)]
    digest = hashlib.sha256()
    for piece in json.JSONEncoder().iterencode(parts):  # In pieces, so a schema is not copied.
        digest.update(piece.encode())
    return digest.digest()


def answering_bytes(form: ReplyForm, prompt_lengths: Sequence[int], context: int) -> int:
    """The memory beside the body and the transcript. Prompts are answered one after another."""
    # The model's budget covers the first choice of the first prompt.
    size = (form.samples - 1) * (_CHOICE_BYTES + TOKEN_ID_BYTES * context)
    size += TOKEN_ID_BYTES * sum(prompt_lengths)
    size += (len(prompt_lengths) - 1) * form.samples * _RECORD_BYTES
    if len(prompt_lengths) > 1 or form.echo:
        size += _PASSED_TOKEN_BYTES * max(prompt_lengths)
    if form.echo and form.top_logprobs is not None:
        size += (_LOGPROB_BYTES + _ALTERNATIVE_BYTES * form.top_logprobs) * max(prompt_lengths)
    return size


def form_bytes(form: ReplyForm) -> int:
    """What a reply keeps of its request."""
    names = (_CALLED_AS_BYTES + _NAME_BYTES_PER_CHARACTER * len(name) for name in form.called_as)
    return sum(map(len, form.repeated_fields.values())) + sum(names)


def reply_bytes(request: Request, prompt_lengths: Sequence[int], context: int, room: int) -> int:
    """The expected size of the longest reply, which is refused if it is over `room` bytes."""
    form, wanted = request.form, request.options.get("max_tokens")
    context_left = context - min(prompt_lengths)
    longest = context_left if wanted is None else min(wanted, context_left)
    choices = form.samples * len(prompt_lengths)
    echoed_tokens = form.samples * sum(prompt_lengths) if form.echo else 0
    fixed_bytes = form_bytes(form) + expected_bytes(echoed_tokens, form.top_logprobs)
    if room <= fixed_bytes:
        if form.echo or len(prompt_lengths) > 1:
            raise too_many_prompts()
        complaint = f"{choices} choices of this request do not fit the server's memory"
        raise ApiError(f"{complaint}; lower `n`, or {MORE_MEMORY}", "n", code="too_large")
    bytes_per_token = expected_bytes(choices, form.top_logprobs)
    if longest > (fitting := (room - fixed_bytes) // bytes_per_token):
        raise ApiError(
            f"the reply could have {longest} tokens in each choice, but the server has memory for "
            f"{fitting}; lower `max_tokens`, `n` or the number of logprobs, or {MORE_MEMORY}",
            "max_tokens",
            code="too_large",
        )
    return fixed_bytes + longest * bytes_per_token


def too_many_prompts() -> ApiError:
    advice = f"send fewer or shorter ones, lower `n` or `logprobs`, or {MORE_MEMORY}"
    complaint = "these prompts do not fit the server's memory"
    return ApiError(f"{complaint}; {advice}", "prompt", code="too_large")
