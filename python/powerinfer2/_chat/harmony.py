"""Harmony, gpt-oss's format, in which one reply is several messages on named channels.

A reply's text shows them all, as in
`<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.`
"""

from collections.abc import Sequence

from .._results import Token
from .._template.meter import Meter, character_bytes
from .messages import Message

_CHANNEL, _MESSAGE, _END = "<|channel|>", "<|message|>", "<|end|>"
_SIGNATURE = {"<|return|>", "<|call|>", _END}
_MARKUP = {"<|start|>", _CHANNEL, "<|constrain|>", _MESSAGE, _END}


def markup_tokens(added: Sequence[Token]) -> list[Token]:
    """The tokens between a reply's messages. Empty unless the vocabulary is Harmony's.

    They are not control tokens, since an answer's text has them, but they can open and close turns.
    """
    is_harmony = _SIGNATURE.issubset(token.text for token in added)
    return [token for token in added if is_harmony and token.text in _MARKUP]


def without_channels(message: Message, meter: Meter) -> Message:
    """Cuts a reply, as the model wrote it, down to its last message, or to nothing if that is
    reasoning. The template refuses a content with channels, and drops earlier reasoning anyway."""
    content = message.get("content")
    if not isinstance(content, str) or not content.startswith(_CHANNEL):
        return message
    header_end = content.rfind(_MESSAGE)
    channel = content.rfind(_CHANNEL, 0, header_end) + len(_CHANNEL)
    if header_end < 0 or content.startswith("analysis", channel):
        return {**message, "content": ""}
    start, end = header_end + len(_MESSAGE), content.find(_END, header_end)
    meter.reserve((len(content) - start) * character_bytes(content))
    return {**message, "content": meter.track(content[start : end if end >= 0 else None])}
