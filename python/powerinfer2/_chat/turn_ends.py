"""Finds the token with which a template closes a reply, whether or not it is marked special."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import count

from .. import _core
from .._results import Token

# How vocabularies spell markers, such as `<|im_end|>`, `<end_of_turn>`, `</s>` and `[EOT]`.
_MARKER = re.compile(r"<[^\s<>]{1,64}>|\[[A-Z_/|]{3,64}\]")
_HAS_LETTER = re.compile(r"[^\W\d_]")
_HAS_MARKUP = re.compile(r"[<>\[\]|_\uff5c\u2581\u25c1\u25b7]")
_HTML_LAYOUT = re.compile(r"</?(?:br|hr|p|div|span|li|td|tr|pre|code)/?>", re.IGNORECASE)
_ID_BLOCK = 4096


def closing_tokens(tokenizer: _core.Tokenizer, added: Sequence[Token], closing: str) -> list[Token]:
    """The tokens that end a reply, given the text that the template writes after one."""
    tokens = _markers_at(tokenizer, added, closing)
    # A tag such as `</answer>`, with a marker after it, is the last part of the model's own text.
    if tokens and not tokens[0].is_control and tokens[0].text.startswith("</"):
        rest = closing.removeprefix(tokens[0].text).lstrip()
        return _markers_at(tokenizer, added, rest) or tokens
    return tokens


def _markers_at(tokenizer: _core.Tokenizer, added: Sequence[Token], text: str) -> list[Token]:
    matching = [token for token in added if text.startswith(token.text)]
    if controls := [token for token in matching if token.is_control]:
        return controls
    if markers := [token for token in matching if _is_marker(token.text)]:
        return [max(markers, key=lambda token: len(token.text))]
    if (match := _MARKER.match(text)) and _is_marker(match[0]):
        ids = _ordinary_ids(tokenizer, [match[0].encode(errors="replace")])
        return [Token(id_, match[0], is_control=False) for id_ in ids.values()]
    return []


def _is_marker(spelling: str) -> bool:
    """False for what an answer may well contain: white space, `###`, a word, or `<br>`."""
    is_markup = _HAS_LETTER.search(spelling) and _HAS_MARKUP.search(spelling)
    return bool(is_markup) and not _HTML_LAYOUT.fullmatch(spelling)


def _ordinary_ids(tokenizer: _core.Tokenizer, spellings: Collection[bytes]) -> dict[bytes, int]:
    """Reads the whole vocabulary. Of two ids it keeps the later, which is not a byte fallback."""
    ids: dict[bytes, int] = {}
    for first in count(0, _ID_BLOCK):
        block = list(map(tokenizer.token_bytes, range(first, first + _ID_BLOCK)))
        if not any(block):
            break
        ids |= {spelled: id_ for id_, spelled in enumerate(block, first) if spelled in spellings}
    return ids


class Respelling:
    """Spells out an end token where it came from a message.

    A disguise hides a spelling from the list of added tokens. The vocabulary's merges can still
    make the token from its letters, unless it is a control token.
    """

    def __init__(self, tokenizer: _core.Tokenizer, token: Token) -> None:
        self._tokenizer, self._token = tokenizer, token
        spelled = token.text.encode()
        letters = [spelled[index : index + 1] for index in range(len(spelled))]
        ids = _ordinary_ids(tokenizer, set(letters))
        can_be_spelled = all(letter in ids for letter in letters)
        self._letters = [ids[letter] for letter in letters] if can_be_spelled else [token.id]

    def apply(self, ids: list[int], rendered: str, stand_ins: Mapping[str, str]) -> list[int]:
        """`ids` are the tokens of `rendered`, so both have the spelling equally often."""
        spelling = self._token.text
        either = "".join(f"[{re.escape(letter)}{stand_ins.get(letter, '')}]" for letter in spelling)
        from_messages = [match[0] != spelling for match in re.finditer(either, rendered)]
        result: list[int] = []
        passed = start = 0
        for end in (index for index, id_ in enumerate(ids) if id_ == self._token.id):
            passed += self._tokenizer.decode(ids[start:end]).count(spelling)
            is_text = passed < len(from_messages) and from_messages[passed]
            result += ids[start:end] + (self._letters if is_text else [self._token.id])
            passed, start = passed + 1, end + 1
        return result + ids[start:]
