"""Keeps a message's text from being read as a token of the template's.

Where a message spells such a token, its first character is swapped for a private-use character, a
stand-in. The tokenizer swaps it back once it has found the tokens that the template wrote.
"""

import json
import operator
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._template.meter import Meter, TextBuffer, character_bytes
from ..errors import ArgumentError
from .messages import MarkedText

_PRIVATE_USE = range(0xF0000, 0xFFFFE)
# A private-use character, or the escape that `tojson(ensure_ascii=true)` writes for one.
_STAND_IN = re.compile(r"[\U000f0000-\U000ffffd]|\\udb[89ab][0-9a-f]\\ud[c-f][0-9a-f]{2}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_UP_TO_LAST_WORD = re.compile(r".*\S", re.DOTALL)


class Spellings:
    """Finds tokens' spellings in text, at a cost that barely grows with their number."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._sorted: list[str] = []
        """No spelling here starts with another, so at most one can match at a position."""
        for spelling in sorted(filter(str.strip, spellings)):
            if not (self._sorted and spelling.startswith(self._sorted[-1])):
                self._sorted.append(spelling)
        self._longest = max(map(len, self._sorted), default=0)
        firsts = "".join(map(re.escape, {spelling[0] for spelling in self._sorted}))
        self._first_character = re.compile(f"[{firsts}]" if firsts else "(?!)")

    def starts_in(self, text: str) -> Iterator[int]:
        """Where a spelling starts, or the first part of one with only white space after it.

        The second kind matters because a template may trim two messages and join them.
        """
        words = _UP_TO_LAST_WORD.match(text)
        end = words.end() if words else 0
        for candidate in self._first_character.finditer(text):
            start = candidate.start()
            ahead = text[start : start + self._longest]
            before = bisect_right(self._sorted, ahead) - 1
            is_whole = before >= 0 and ahead.startswith(self._sorted[before])
            if is_whole or (
                end - start < self._longest and self._continues(text[start : max(end, start + 1)])
            ):
                yield start

    def _continues(self, part: str) -> bool:
        after = bisect_left(self._sorted, part)
        return after < len(self._sorted) and self._sorted[after].startswith(part)


def private_characters(value: object) -> set[str]:
    """The characters in `value` that cannot serve as stand-ins. It also refuses broken text."""
    found: set[str] = set()
    for text in _strings(value):
        if not text.isascii() and (surrogate := _SURROGATE.search(text)):
            raise ArgumentError(
                f"`messages` has a lone surrogate at index {surrogate.start()} of a string; "
                "decode it from UTF-8"
            )
        found.update(_unescaped(match[0]) for match in _STAND_IN.finditer(text))
    return found


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, MarkedText):
        yield from (value.before, value.markup, value.after)
    elif isinstance(value, Mapping):
        for pair in value.items():
            yield from _strings(pair)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)


def _unescaped(spelled: str) -> str:
    return spelled if len(spelled) == 1 else str(json.loads(f'"{spelled}"'))


def _same(old: Iterable[object], new: Iterable[object]) -> bool:
    return all(map(operator.is_, old, new))


class Disguise:
    """The stand-ins of one prompt. None of them is among the `taken` characters."""

    def __init__(self, taken: set[str], meter: Meter) -> None:
        self._unused = (chr(code) for code in _PRIVATE_USE if chr(code) not in taken)
        self._meter = meter
        self.stand_ins: dict[str, str] = {}
        """For each character that was swapped, its stand-in."""

    def apply(self, value: object, spellings: Spellings) -> Any:
        """`value` as plain dicts and lists with disguised strings. Only what changes is copied."""
        if isinstance(value, str):
            return self._text(value, spellings)
        if isinstance(value, Mapping):
            entries = {self.apply(k, spellings): self.apply(v, spellings) for k, v in value.items()}
            is_same = type(value) is dict and _same(value, entries)
            is_same = is_same and _same(value.values(), entries.values())
            return value if is_same else self._meter.track(entries)
        if isinstance(value, list | tuple):
            items = [self.apply(item, spellings) for item in value]
            is_same = type(value) is list and _same(value, items)
            return value if is_same else self._meter.track(items)
        return value

    def without_escapes(self, rendered: str) -> str:
        """`tojson(ensure_ascii=true)` writes a stand-in as an escape, which must not stay."""
        for stand_in in self.stand_ins.values():
            if (escape := json.dumps(stand_in)[1:-1]) in rendered:
                self._meter.reserve(4 * len(rendered))
                rendered = self._meter.track(rendered.replace(escape, stand_in))
        return rendered

    def unused_character(self) -> str:
        """A character that is nowhere in the prompt."""
        if (character := next(self._unused, None)) is None:
            raise ArgumentError("`messages` uses every private-use character; remove some")
        return character

    def remove(self, text: str) -> str:
        originals = {ord(stand_in): original for original, stand_in in self.stand_ins.items()}
        return text.translate(originals)

    def _text(self, text: str, spellings: Spellings) -> str:
        disguised, copied = TextBuffer(self._meter), 0
        for start in spellings.starts_in(text):
            disguised.write(self._part(text, copied, start))
            disguised.write(self._stand_in(text[start]))
            copied = start + 1
        if not copied and type(text) is str:
            return text
        disguised.write(self._part(text, copied, len(text)))
        return disguised.text()

    def _part(self, text: str, start: int, end: int) -> str:
        self._meter.reserve((end - start) * character_bytes(text))
        return self._meter.track(text[start:end])

    def _stand_in(self, character: str) -> str:
        if character not in self.stand_ins:
            self.stand_ins[character] = self.unused_character()
        return self.stand_ins[character]
