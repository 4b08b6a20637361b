"""The operators, filters, tests and methods that a template may use, each with its price.

A price is a function of the meter and of the operation's own arguments. It runs before the
operation: it spends the steps, and returns an upper bound on the bytes to be allocated.
"""

import re
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence, Sized
from itertools import islice
from typing import Any

from .meter import SLOT_BYTES, VALUE_BYTES, Meter, character_bytes, check_bits
from .sizes import CHARACTERS_SCANNED_PER_STEP, charge_visit, printed_size, text_size

Price = Callable[..., int]

FLOAT_CHARACTERS = 512
"""Enough for the largest float or integer, written out with separators."""

_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
# What follows a `%` or a mapping key: flags, and then the width and the precision.
_PERCENT_WIDTHS = re.compile(r"[%)][-+ #0]*+(\*|\d*+)(?:\.(\*|\d*+))?")
_WORD = re.compile(r"\S+")


def _free(meter: Meter, /, *arguments: object, **options: object) -> int:
    """For an operation whose work does not grow with its arguments."""
    return 0


def _prints(meter: Meter, /, *arguments: object, **options: object) -> int:
    """For an operation that reads, prints or copies each argument once."""
    total = 0
    for argument in (*arguments, *options.values()):
        if isinstance(argument, str):
            meter.spend(len(argument) // CHARACTERS_SCANNED_PER_STEP)
            total += len(argument) * character_bytes(argument)
        else:
            total += printed_size(meter, argument).bytes
    return total


def _expands(factor: int, *, characters_per_step: int) -> Price:
    """For an operation on text that needs up to `factor` bytes for each byte of its input."""

    def price(meter: Meter, /, *arguments: object, **options: object) -> int:
        size = _prints(meter, *arguments, **options)
        meter.spend(size // characters_per_step)
        return factor * size

    return price


def _quadratic(meter: Meter, /, *arguments: object, **options: object) -> int:
    """For a filter that chat templates have no use for, and that is allowed on short input."""
    size = printed_size(meter, [arguments, options]).characters
    meter.spend(size * size // 16)
    return size * (VALUE_BYTES + 4 * size)


def _count(value: object) -> int:
    """A width or a count as a price. The operation itself complains of a wrong type."""
    return abs(value) if isinstance(value, int) else 0


def _sequence_bytes(*sequences: object) -> int:
    texts = [own for own in sequences if isinstance(own, str)]
    slots = sum(len(own) for own in sequences if isinstance(own, list | tuple))
    return sum(map(len, texts)) * character_bytes(*texts) + slots * SLOT_BYTES


# Operators


def _subtract(meter: Meter, /, *operands: object) -> int:
    for operand in operands:
        if not isinstance(operand, int) and isinstance(operand, MappingView):
            raise TypeError("a dict's keys and items cannot be subtracted")
    return 0


def _add(meter: Meter, left: object, right: object) -> int:
    if isinstance(left, str) and isinstance(right, str):
        return (len(left) + len(right)) * character_bytes(left, right)
    return _sequence_bytes(left, right) if isinstance(left, (list, tuple)) else 0


def _multiply(meter: Meter, left: object, right: object) -> int:
    return _sequence_bytes(left) * _count(right) + _sequence_bytes(right) * _count(left)


def _power(meter: Meter, base: object, exponent: object) -> int:
    if isinstance(base, int) and isinstance(exponent, int):
        check_bits(max(base.bit_length() - 1, 0) * exponent)
        meter.spend(exponent.bit_length())
    return 0


def _modulo(meter: Meter, left: object, right: object = 2) -> int:
    if not isinstance(left, str):
        return 0
    values = right if isinstance(right, tuple) else (right,)
    size, fields = printed_size(meter, right), left.count("%")
    meter.spend(4 * (fields + left.count(")")) + len(left) // CHARACTERS_SCANNED_PER_STEP)
    # `%(name)s` can print the same value in every field.
    characters = len(left) + size.characters * (fields if isinstance(right, Mapping) else 1)
    characters += fields * FLOAT_CHARACTERS
    widest_argument = max(map(_count, values), default=0)
    for field in _PERCENT_WIDTHS.finditer(left):
        characters += sum(widest_argument if n == "*" else int(n or 0) for n in field.groups())
    return size.bytes + 2 * characters * max(size.character_bytes, character_bytes(left))


def _compare(meter: Meter, left: object, right: object) -> int:
    """A comparison ends with the smaller side, so it is enough to visit either one."""
    if isinstance(left, str):
        if isinstance(right, str):
            meter.spend(min(len(left), len(right)) // CHARACTERS_SCANNED_PER_STEP)
    elif isinstance(left, MappingView):
        charge_visit(meter, [left, right])
    elif isinstance(left, list | tuple | dict) and isinstance(right, list | tuple | dict):
        charge_visit(meter, min(left, right, key=len))
    return 0


def _search(meter: Meter, text: str, part: object = "", /, *bounds: object) -> int:
    """Some of Python's searches compare all of `part` at each position."""
    length = len(part) if isinstance(part, str) else 0
    comparisons = max(len(text) - length + 1, 0) * length
    meter.spend(len(text) // CHARACTERS_SCANNED_PER_STEP + comparisons // 2048)
    return 0


def _contains(meter: Meter, value: object, seq: object) -> int:
    """`value in seq`. `Sandbox` searches a lazy sequence itself, item by item."""
    if isinstance(seq, str):
        return _search(meter, seq, value)
    if isinstance(seq, Mapping):
        return look_up(meter, seq, value)
    if isinstance(value, str) and isinstance(seq, list | tuple):
        meter.spend(len(seq) * (128 + len(value)) // 1024)
    elif isinstance(value, int) and isinstance(seq, list | tuple):
        meter.spend(len(seq) // 8)
    else:
        charge_visit(meter, [value, seq])
    return 0


def sliced(meter: Meter, value: object, bounds: slice) -> int:
    if not isinstance(value, str | list | tuple):
        return 0
    length = len(range(*bounds.indices(len(value))))
    if bounds.step is not None:
        meter.spend(length // CHARACTERS_SCANNED_PER_STEP)
    return length * (character_bytes(value) if isinstance(value, str) else SLOT_BYTES)


# Text


def _strip(meter: Meter, value: object, chars: object = None) -> int:
    if isinstance(chars, str):
        meter.spend(text_size(meter, value).characters * len(chars) // 2048)
    return _prints(meter, value)


def _change_case(meter: Meter, s: object) -> int:
    size = text_size(meter, s)
    if size.character_bytes == 1:
        return _prints(meter, s)
    meter.spend(size.characters // 16)
    # Beyond ASCII, Python works in a buffer of three 4-byte characters for each one.
    return size.bytes + 16 * size.characters


def _has_affix(meter: Meter, text: str, affix: object, /, *bounds: object) -> int:
    charge_visit(meter, affix)
    return 0


def _pad(meter: Meter, value: object, width: object = 80, fill: str = " ") -> int:
    size = text_size(meter, value)
    return size.bytes + _count(width) * max(size.character_bytes, character_bytes(fill))


def _expand_tabs(meter: Meter, text: str, tabsize: object = 8) -> int:
    return _prints(meter, text) + text.count("\t") * _count(tabsize) * character_bytes(text)


def _pieces(meter: Meter, text: str, count: int) -> int:
    meter.spend(count)
    return _prints(meter, text) + count * VALUE_BYTES


def _split(meter: Meter, text: str, sep: str | None = None, maxsplit: int = -1) -> int:
    _search(meter, text, sep)
    if sep is None:  # Counting stops once the words could not fit.
        cuts = sum(1 for _ in islice(_WORD.finditer(text), meter.limits.memory // VALUE_BYTES))
        meter.spend(cuts)
    else:
        cuts = text.count(sep)
    return _pieces(meter, text, 1 + (cuts if maxsplit < 0 else min(cuts, maxsplit)))


def _partition(meter: Meter, text: str, sep: str) -> int:
    return _split(meter, text, sep, 2)


def _strip_tags(meter: Meter, value: object) -> int:
    """It cuts the text at tags, words and entities. Older MarkupSafe copies it for each tag."""
    text = as_text(meter, value)
    tags, entities = text.count("<"), text.count("&")
    meter.spend(tags * len(text) * character_bytes(text) // 4096 + 16 * entities)
    return 4 * _prints(meter, text) + _split(meter, text) + _pieces(meter, text, tags + entities)


def _line_count(meter: Meter, text: str) -> int:
    meter.spend(len(text) * len(_LINE_BREAKS) // 512)
    return 1 + sum(map(text.count, _LINE_BREAKS))


def _split_lines(meter: Meter, text: str, keepends: object = False) -> int:
    return _pieces(meter, text, _line_count(meter, text))


def _replace(meter: Meter, s: object, old: object, new: object, count: object = None) -> int:
    text, old, new = (as_text(meter, own) for own in (s, old, new))
    _search(meter, text, old)
    times = text.count(old)
    times = min(times, count) if isinstance(count, int) and count >= 0 else times
    meter.spend(times // 16)
    return (len(text) + times * len(new)) * character_bytes(text, new)


def _indent(
    meter: Meter, s: object, width: object = 4, first: object = False, blank: object = False
) -> int:
    if not isinstance(s, str):
        return _sequence_bytes(s)
    lines = _line_count(meter, s)
    margin = len(width) if isinstance(width, str) else _count(width)
    wide = character_bytes(s, width if isinstance(width, str) else "")
    return _pieces(meter, s, lines) + 3 * (len(s) + lines * margin) * wide


def _wrap(
    meter: Meter,
    s: str,
    width: object = 79,
    break_long_words: object = True,
    wrapstring: str | None = None,
    break_on_hyphens: object = True,
) -> int:
    """`textwrap` copies the rest of a long word for each line that it cuts from it."""
    meter.spend(4 * len(s))
    meter.spend(sum((word.end() - word.start()) ** 2 for word in _WORD.finditer(s)) // 16)
    if not isinstance(width, int):  # With a fraction it may never advance.
        raise TypeError("the width of `wordwrap` must be an integer")
    return len(s) * (96 + 8 * len(wrapstring or "\n"))


def _to_json(
    meter: Meter,
    value: object,
    ensure_ascii: object = False,
    indent: object = None,
    separators: Any = None,
    sort_keys: object = False,
) -> int:
    size = printed_size(meter, value)
    if separators is not None:
        item_separator, key_separator = separators
        size.characters += size.values * (len(item_separator) + len(key_separator))
        size.character_bytes = max(
            size.character_bytes, character_bytes(item_separator, key_separator)
        )
    if indent is not None:
        margin = len(indent) if isinstance(indent, str) else _count(indent)
        size.characters += (2 * size.levels + 1) * margin
        if isinstance(indent, str):
            size.character_bytes = max(size.character_bytes, character_bytes(indent))
        meter.spend(size.levels + 4 * size.values)  # Only Python's slower encoder indents.
    return size.bytes


def _format(meter: Meter, value: object, /, *arguments: object, **options: object) -> int:
    return _modulo(meter, as_text(meter, value), options or arguments)


def _round(meter: Meter, value: object, precision: object = 0, method: object = "common") -> int:
    check_bits(3 * _count(precision))
    if not isinstance(value, int | float):  # `ceil` and `floor` would multiply a string.
        raise TypeError("only a number can be rounded")
    return 0


def _parse_number(meter: Meter, value: object, /, *arguments: object, **options: object) -> int:
    """The error that a failed parse discards quotes the text."""
    return printed_size(meter, value).bytes if isinstance(value, str) else 0


def _lorem_ipsum(meter: Meter, n: int = 5, html: bool = True, min: int = 20, max: int = 100) -> int:
    words = _count(n) * (_count(min) + _count(max) + 1)
    meter.spend(8 * words)
    return 96 * words


def as_text(meter: Meter, value: object) -> str:
    """`str(value)`, paid for."""
    if type(value) is str:
        return value
    if not isinstance(value, int):
        meter.reserve(text_size(meter, value).bytes)
    return meter.track(str(value))


# Sequences


def _each_item(meter: Meter, value: object, /, *arguments: object, **options: object) -> int:
    """For `map` and `select`. The filter or the test that they apply pays for itself."""
    meter.spend(len(value) if isinstance(value, Sized) and not isinstance(value, Iterator) else 0)
    # They cut an attribute's path into parts, and quote the name of an option that is unknown.
    paths = [own for own in (*arguments, *options, *options.values()) if isinstance(own, str)]
    return sum(map(_path_bytes, paths))


def _path_bytes(attribute: object) -> int:
    if not isinstance(attribute, str):
        return 0
    return 4 * len(attribute) + VALUE_BYTES * (attribute.count(".") + attribute.count(","))


def _copy(meter: Meter, value: object) -> int:
    return 3 * SLOT_BYTES * len(value) if isinstance(value, dict) else _sequence_bytes(value)


def _join(meter: Meter, value: Sequence[object], d: object = "", attribute: object = None) -> int:
    separator = as_text(meter, d)
    characters, wide = len(value) * len(separator), character_bytes(separator)
    printing = _path_bytes(attribute)
    meter.spend(2 * len(value))
    for item in value:
        size = text_size(meter, item)
        characters, wide = characters + size.characters, max(wide, size.character_bytes)
        printing += 0 if isinstance(item, str) else size.bytes
    return printing + characters * wide


def _sort(meter: Meter, value: Sized, /, *arguments: object, **options: object) -> int:
    """Each item gets a key for each attribute, which is a lower-case copy if it is text."""
    paths = [own for own in (*arguments, *options.values()) if isinstance(own, str)]
    keys = 1 + sum(path.count(",") for path in paths)
    size = printed_size(meter, value)
    visit = size.values + size.characters // CHARACTERS_SCANNED_PER_STEP
    meter.spend(keys * visit * len(value).bit_length())
    return keys * (2 * size.bytes + VALUE_BYTES * len(value)) + sum(map(_path_bytes, paths))


def _unique(meter: Meter, value: Sequence[object], /, *arguments: object, **options: object) -> int:
    """Only the hashes of strings cannot be made to collide."""
    others = sum(not isinstance(item, str) for item in value)
    meter.spend(others * others // 16)
    return _sort(meter, value, *arguments, **options)


def _sum(meter: Meter, iterable: Sized, attribute: object = None, start: object = 0) -> int:
    """A sum of lists copies what it has so far for each one."""
    size = printed_size(meter, [iterable, start])
    copied = size.values if isinstance(start, list | tuple) else 0
    meter.spend(len(iterable) * copied // 32)
    return 2 * SLOT_BYTES * copied + _path_bytes(attribute)


def _batch(meter: Meter, value: Sized, linecount: object, fill_with: object = None) -> int:
    return VALUE_BYTES * len(value) + (0 if fill_with is None else SLOT_BYTES * _count(linecount))


def _slice(meter: Meter, value: Sized, slices: object, fill_with: object = None) -> int:
    return SLOT_BYTES * len(value) + VALUE_BYTES * _count(slices)


def _dict(meter: Meter, pairs: Any = (), /, **entries: object) -> int:
    if not isinstance(pairs, Mapping):
        if not all(isinstance(pair, Sized) and len(pair) == 2 for pair in pairs):
            raise TypeError("a dict is made from another, or from pairs")
        meter.reserve(_unique(meter, pairs))
    return 3 * SLOT_BYTES * (len(pairs) + len(entries))


def look_up(meter: Meter, mapping: Sized, key: object, default: object = None, /) -> int:
    """Keys that are not strings can be chosen so that all their hashes collide."""
    before = meter.steps
    charge_visit(meter, key)
    if not isinstance(key, str):
        meter.spend((meter.steps - before) * len(mapping) // 32)
    return 0


def _find_item(meter: Meter, items: object, item: object, /, *bounds: object) -> int:
    """The error of `index` quotes the item."""
    return _contains(meter, item, items) + printed_size(meter, item).bytes


def _named(prices: Mapping[str, Price]) -> dict[str, Price]:
    return {name: price for names, price in prices.items() for name in names.split()}


_COMPARISONS = "== eq equalto != ne > gt greaterthan >= ge < lt lessthan <= le"
# Python holds each word as a string of its own.
_EACH_WORD = _expands(96, characters_per_step=1)

OPERATORS = _named(
    {"+": _add, "-": _subtract, "/ //": _free, "*": _multiply, "**": _power, "%": _modulo}
)

TESTS = _named(
    {
        "defined undefined none boolean false true integer float number string mapping": _free,
        "sequence iterable callable sameas escaped": _free,
        "lower upper filter test": _prints,
        "odd even": _modulo,
        "divisibleby": lambda meter, value, num: _modulo(meter, value, num),
        "in": _contains,
        _COMPARISONS: _compare,
    }
)

FILTERS = _named(
    {
        "length count default d first last random items abs": _free,
        "round": _round,
        "int float filesizeformat": _parse_number,
        "string safe": _prints,
        "attr": lambda meter, obj, name: printed_size(meter, name).bytes,
        "trim": _strip,
        "lower upper capitalize": _change_case,
        "title wordcount urlencode": _EACH_WORD,
        "truncate": _expands(4, characters_per_step=CHARACTERS_SCANNED_PER_STEP),
        "e escape forceescape": _expands(12, characters_per_step=32),
        "center": _pad,
        "replace": _replace,
        "indent": _indent,
        "wordwrap": _wrap,
        "format": _format,
        "tojson": _to_json,
        "striptags": _strip_tags,
        "pprint urlize xmlattr": _quadratic,
        "map select reject selectattr rejectattr": _each_item,
        "list reverse": _copy,
        "join": _join,
        "sort dictsort groupby min max": _sort,
        "unique": _unique,
        "sum": _sum,
        "batch": _batch,
        "slice": _slice,
    }
)

FUNCTIONS = _named(
    {
        "range cycler joiner": _free,
        "dict namespace": _dict,
        "lipsum": _lorem_ipsum,
        "raise_exception": _prints,
        # A field such as `%999Y` can fill the largest buffer that Python tries.
        "strftime_now": _expands(4096, characters_per_step=1),
    }
)

_SEQUENCE_METHODS = _named({"count index": _find_item, "copy": _copy})
METHODS: dict[type, dict[str, Price]] = {
    str: _named(
        {
            "isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric": _prints,
            "isprintable isspace istitle isupper removeprefix removesuffix": _prints,
            "startswith endswith": _has_affix,
            "count find rfind index rindex": _search,
            "strip lstrip rstrip": _strip,
            "lower upper capitalize casefold swapcase title": _change_case,
            "center ljust rjust zfill": _pad,
            "expandtabs": _expand_tabs,
            "split rsplit": _split,
            "partition rpartition": _partition,
            "splitlines": _split_lines,
            "replace": _replace,
            "join": lambda meter, separator, items: _join(meter, items, separator),
        }
    ),
    list: _SEQUENCE_METHODS,
    tuple: _SEQUENCE_METHODS,
    dict: _named({"keys values items": _free, "get": look_up, "copy": _copy}),
    int: _named({"bit_length bit_count": _free}),
    float: _named({"is_integer": _free}),
}
