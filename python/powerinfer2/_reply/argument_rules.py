"""The grammar of one tool's arguments, in any notation.

The arguments may come in any order, each at most once. Values in JSON are left to the engine's
schema compiler. Other notations get rules from here, which know fewer keywords.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from .dialects import GEMMA_QUOTE, Notation, Tags
from .lark import VERBATIM, Grammar
from .patterns import either, literal
from .shapes import Shape, Shapes, refusal
from .tools import Schema, Tool

# The keys that a model can write: with nothing around them, in quotes, and in a tag.
_BARE_KEY = r"""[^\x00-\x20"'\\:=<>,{}()]{1,64}"""
_QUOTED_KEY = r"""[^\x00-\x1f"'\\<>]{1,64}"""
_TAGGED_KEY = r"[^\x00-\x1f<>]{1,256}"
_ANY = f"{VERBATIM}*"
_WORDS = {True: "true|True", False: "false|False", None: "null|None"}
_ESCAPE = r"""\\(?:[^u\x02\x03]|u[0-9a-ce-fA-CE-F][0-9a-fA-F]{3})"""
_DATE = r"[0-9]{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9]|3[01])"
_TIME = r"(?:[01][0-9]|2[0-3])(?::[0-5][0-9]){2}(?:\.[0-9]{1,9})?(?:Z|[+-][01][0-9]:[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
# The formats that only a string in JSON keeps to. Any other is a note.
_JSON_FORMATS = re.compile("duration|email|hostname|ipv[46]|uri|uuid[0-8]")
# The keywords that constrain a container, and that the rules here cannot follow.
_BEYOND_RULES = frozenset(
    {"not", "if", "uniqueItems", "contains", "additionalItems", "unevaluatedItems"}
    | {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
)
# llguidance has this many bits to remember which members an object has had.
_REMEMBERED_MEMBERS = 64


@dataclass(frozen=True)
class _MemberSyntax:
    """How an object's members are written."""

    heads: tuple[str, ...]
    """Patterns for a key and what surrounds it."""
    value: Callable[[Schema], str]
    """Gives the rule for a value."""
    has_commas: bool = True


class ArgumentRules:
    def __init__(self, grammar: Grammar, tool: Tool, notation: Notation | Tags) -> None:
        self._grammar, self._tool, self._notation = grammar, tool, notation
        self._shapes, self._mark = Shapes(tool), grammar.markup
        self._names: dict[str, str] = {}
        """The rule for each schema of a value, by its text."""
        self._undefined: dict[str, Schema] = {}

    def all_arguments(self) -> str:
        notation, shapes = self._notation, self._shapes.of(self._tool.parameters)
        objects = [shape for shape in shapes if shape["type"] == "object"]
        if not objects:
            raise refusal(self._tool, "has parameters that are not an object")
        if isinstance(notation, Tags):
            syntax = _MemberSyntax(
                (notation.head,), partial(self._tagged, notation), has_commas=False
            )
            options = [self._members(own, syntax) for own in objects]
        elif notation is Notation.JSON:
            options = [self._json_arguments(objects)]
        elif notation is Notation.PYTHON:
            syntax = _MemberSyntax(("NAME = ",), self._deferred_value)
            options = [self._object(own, "()", syntax) for own in objects]
        else:
            options = [self._value(own) for own in objects]
        # A loop and not recursion follows references, so that a long chain takes no stack.
        while self._undefined:
            name, schema = self._undefined.popitem()
            self._grammar.define(name, map(self._value, self._possible(schema)))
        return self._grammar.rule(*options)

    def _possible(self, schema: Schema) -> list[Shape]:
        if not (shapes := self._shapes.of(schema)):
            raise refusal(self._tool, "requires a value that cannot exist")
        return shapes

    def _json_arguments(self, objects: Sequence[Shape]) -> str:
        """The schema compiler fixes the order of the keys, so it gets only what is not plain."""
        shape, *others = objects
        is_closed = shape.get("additionalProperties") is False
        if others or not is_closed or shape.keys() & _BEYOND_RULES:
            return self._json(self._tool.parameters)

        return self._object(shape, "{}", _MemberSyntax(('"NAME" : ',), self._json))

    def _json(self, schema: Schema) -> str:
        part = dict(schema) if isinstance(schema, Mapping) else {}
        part.pop("$id", None)
        whole: dict[str, Any] = {"allOf": [part]}
        if '"$ref"' in json.dumps(part):
            # References point into the tool's schema, which gets an id of its own for them.
            root = {**self._tool.parameters, "$id": "urn:tool", "else": part}
            whole = {"$ref": "urn:tool#/else", "$defs": {"tool": root}}
        return self._grammar.json(whole | {"x-guidance": {"lenient": not self._tool.is_strict}})

    def _object(self, shape: Shape, brackets: str, syntax: _MemberSyntax) -> str:
        opening, closing = self._mark(f"{brackets[0]} "), self._mark(f" {brackets[1]}")
        return f"{opening} {self._members(shape, syntax)} {closing}"

    def _members(self, shape: Shape, syntax: _MemberSyntax) -> str:
        self._check_keywords(shape)
        named = shape.get("properties", {})
        others = shape.get("additionalProperties")
        others = not named if others is None else others
        required = list(dict.fromkeys(map(str, shape.get("required", ()))))
        if len(required) > _REMEMBERED_MEMBERS:
            raise refusal(self._tool, f"requires over {_REMEMBERED_MEMBERS} members of one object")
        optional = [key for key in named if key not in required and self._shapes.of(named[key])]
        members = [
            f"{self._named_key(key, syntax)} {syntax.value(named.get(key, others or True))}"
            for key in required + optional
        ]
        unique = min(len(members), _REMEMBERED_MEMBERS)
        if others is not False:
            members.append(f"{self._other_key([*named, *required], syntax)} {syntax.value(others)}")
        comma = self._mark(" , ") if syntax.has_commas else ""
        if unique:
            return self._in_any_order(members, len(required), unique, comma)
        return f"({members[0]} ({comma} {members[0]})*)?" if members else '""'

    def _in_any_order(self, members: list[str], required: int, unique: int, comma: str) -> str:
        """A rule for `members`, of which the first `required` must come, and the first `unique`
        cannot come twice. The rules pass on a parameter, with a bit set for each that has come."""
        member, rest = self._grammar.new_name(), self._grammar.new_name()
        options = [
            f"{own} {rest}::" + (f"set_bit({bit}) %if bit_clear({bit})" if bit < unique else "_")
            for bit, own in enumerate(members)
        ]
        end = f'"" %if is_ones([0:{required}])' if required else '""'
        is_any_left = f" %if not(is_ones([0:{unique}]))" if unique == len(members) else ""
        self._grammar.define(f"{member}::_", options)
        self._grammar.define(f"{rest}::_", [end, f"{comma} {member}::_{is_any_left}"])
        return f"{member}::0x0" if required else self._grammar.rule(f"{member}::0x0", '""')

    def _named_key(self, key: str, syntax: _MemberSyntax) -> str:
        if self._notation is Notation.JSON:
            text, heads = json.dumps(key, ensure_ascii=False)[1:-1], [*syntax.heads]
        else:
            text, heads = key, [own for own in syntax.heads if re.fullmatch(_keys_in(own), key)]
        if not heads:
            raise refusal(self._tool, f"has the key {key[:80]!r}, which this model cannot write")
        return self._in_heads({head: f"/{literal(text)}/" if text else "" for head in heads})

    def _other_key(self, taken: list[str], syntax: _MemberSyntax) -> str:
        """A key that the model makes up."""
        but = f" & ~/{either(taken)}/" if taken else ""
        lexeme = self._grammar.lexeme
        return self._in_heads({head: lexeme(f"/{_keys_in(head)}/{but}") for head in syntax.heads})

    def _in_heads(self, keys: Mapping[str, str]) -> str:
        """Any of some heads, each with the terminal for its key."""
        options = [f" {key} ".join(map(self._mark, own.split("NAME"))) for own, key in keys.items()]
        return self._grammar.rule(*options) if options[1:] else options[0]

    def _tagged(self, tags: Tags, schema: Schema) -> str:
        """A value and its closing tag. Nothing marks a string, so it may not start as JSON does."""
        shapes, closer = self._possible(schema), literal(tags.closer)
        padded = literal(tags.padding) + closer
        kinds = {shape["type"] for shape in shapes}
        brackets = [first for kind, first in (("array", "["), ("object", "{")) if kind in kinds]
        barred = f"{_ANY}{closer}{_ANY}"
        barred += rf"|[ \t\r\n]*{either(brackets)}{_ANY}" if brackets else ""
        texts, options = [], []
        for shape in shapes:
            if shape["type"] in ("boolean", "null"):
                texts.append(f"/{_word(shape)}/ /{padded}/")
            elif shape["type"] != "string":
                options.append(f"{self._json(shape)} {self._mark(f' {tags.closer}')}")
            elif "const" in shape:
                texts.append(f"/{literal(shape['const'])}{padded}/")
            elif limits := self._string_limits(shape):
                texts.append(f"({' & '.join(limits)} & ~/{barred}/) /{padded}/")
            else:
                texts.append(
                    f"(/{_ANY}/ & ~/{barred}/) /{closer}/" if brackets else f"/{_ANY}{closer}/"
                )
        if texts:
            options.append(self._grammar.lexeme(" | ".join(texts), is_lazy=True))
        return self._grammar.rule(*options)

    def _deferred_value(self, schema: Schema) -> str:
        """Names the rule for a value in Gemma's or Python's notation, which is defined later."""
        text = json.dumps(schema)
        if text not in self._names:
            self._names[text] = self._grammar.new_name()
            self._undefined[self._names[text]] = schema
        return self._names[text]

    def _value(self, shape: Shape) -> str:
        is_gemma = self._notation is Notation.GEMMA
        match shape["type"]:
            case "object":
                quoted = ('"NAME" : ', "'NAME' : ")
                heads = ("NAME : ", f"{GEMMA_QUOTE}NAME{GEMMA_QUOTE} : ") if is_gemma else quoted
                return self._object(shape, "{}", _MemberSyntax(heads, self._deferred_value))
            case "array":
                return f"{self._mark('[ ')} {self._items(shape)} {self._mark(' ]')}"
            case "string":
                return self._gemma_string(shape) if is_gemma else self._python_string(shape)
            case "boolean" | "null":
                return self._grammar.terminal(f"/{_word(shape)}/")
        return self._json(shape)

    def _items(self, shape: Shape) -> str:
        self._check_keywords(shape)
        items, leading = shape.get("items", True), shape.get("prefixItems", [])
        if isinstance(items, list):
            items, leading = False, items
        least, most = shape.get("minItems", 0), shape.get("maxItems")
        rules = [self._deferred_value(schema) for schema in leading[:most]]
        comma = self._mark(" , ")
        if not rules and items is not False and most != 0:
            item = self._deferred_value(items)
            rest = f"({comma} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
            return f"({item} {rest if most != 1 else ''}){'' if least else '?'}"
        if least > len(rules):
            self._shapes.give_up_on("`minItems` beyond `prefixItems`")
        return f" {comma} ".join(rules) or '""'

    def _gemma_string(self, shape: Shape) -> str:
        quote = literal(GEMMA_QUOTE)
        limits = " & ".join([*self._string_limits(shape), f"~/{_ANY}{quote}{_ANY}/"])
        text = f"({limits})" if self._string_limits(shape) else f"/{_ANY}/"
        rest = self._grammar.lexeme(f"{text} /{quote}/", is_lazy=True)
        return f"{self._mark(GEMMA_QUOTE)} {rest}"

    def _python_string(self, shape: Shape) -> str:
        """A string that has limits is written without escapes, so that they apply to its text."""
        least = shape.get("minLength", 0)
        # An escape is at least one character, so a `minLength` of 1 can do with them.
        has_limits = self._string_limits(shape | {"minLength": 0} if least == 1 else shape)
        options = []
        if "const" in shape:
            options.append(f"/{literal(json.dumps(shape['const'], ensure_ascii=False))}/")
        for quote in "'\"":
            plain = rf"[^\x02\x03\\{quote}]"
            if has_limits:
                text = " & ".join([*self._string_limits(shape), f"/{plain}*/"])
            else:
                text = f"/(?:{plain}|{_ESCAPE}){'+' if least else '*'}/"
            options.append(f"/{quote}/ ({text}) /{quote}/")
        return self._grammar.lexeme(" | ".join(options))

    def _string_limits(self, shape: Shape) -> list[str]:
        """Regexes that a string's text must all match. Empty if any text will do."""
        if "const" in shape:
            return [f"/(?:{literal(shape['const'])})/"]
        if _JSON_FORMATS.fullmatch(shape.get("format", "")):
            self._shapes.give_up_on(f"format {shape['format']!r}")
        limits = [_FORMATS[shape["format"]]] if shape.get("format") in _FORMATS else []
        if pattern := shape.get("pattern"):
            self._json({"type": "string", "pattern": pattern})  # The engine checks what it costs.
            limits.append(_texts_containing(pattern))
        least, most = shape.get("minLength", 0), shape.get("maxLength", "")
        if limits or least or most != "":
            limits.append(f"{VERBATIM}{{{least},{most}}}")
        return [f"/{limit}/" for limit in limits]

    def _check_keywords(self, shape: Shape) -> None:
        if beyond := [key for key in _BEYOND_RULES & shape.keys() if shape[key] is not False]:
            self._shapes.give_up_on(f"`{min(beyond)}`")


def _keys_in(head: str) -> str:
    if head.startswith("NAME"):
        return _BARE_KEY
    return _TAGGED_KEY if head.startswith(" <") else _QUOTED_KEY


def _word(shape: Shape) -> str:
    if "const" in shape or shape["type"] == "null":
        return _WORDS[shape.get("const")]
    return f"{_WORDS[True]}|{_WORDS[False]}"


def _texts_containing(pattern: str) -> str:
    """A regex for whole texts in which a schema's `pattern` is found."""
    is_ended = pattern.endswith("$") and not pattern.endswith("\\$")
    inner = pattern.removeprefix("^").removesuffix("$" * is_ended)
    # A slash or a line's end would close the regex in the grammar's text.
    inner = re.sub(r"\\.|[/\r\n]", lambda m: m[0] if m[0][0] == "\\" else literal(m[0]), inner)
    before = "" if pattern.startswith("^") else _ANY
    return f"{before}(?:{inner}){'' if is_ended else _ANY}"
