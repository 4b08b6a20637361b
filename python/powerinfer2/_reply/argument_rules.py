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
from .patterns import GAP, either, literal, regex
from .shapes import Shape, Shapes, refusal
from .tools import Schema, Tool

# The keys that a model may make up, where a schema allows that.
_OPEN_KEY = r"""[^\x00-\x20"'\\:=<>,{}()]{1,64}"""
_ANY = f"{VERBATIM}*"
_COMMA = f"/{regex(' , ')}/"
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
    separator: str = _COMMA


class ArgumentRules:
    def __init__(self, grammar: Grammar, tool: Tool, notation: Notation | Tags) -> None:
        self._grammar, self._tool, self._notation = grammar, tool, notation
        self._shapes = Shapes(tool)
        self._names: dict[str, str] = {}
        """The rule for each schema of a value, by its text."""
        self._undefined: dict[str, Schema] = {}

    def all_arguments(self) -> str:
        notation, shapes = self._notation, self._shapes.of(self._tool.parameters)
        objects = [shape for shape in shapes if shape["type"] == "object"]
        if not objects:
            raise refusal(self._tool, "has parameters that are not an object")
        if isinstance(notation, Tags):
            syntax = _MemberSyntax((notation.head,), partial(self._tagged, notation), separator="")
            options = [self._members(own, syntax) for own in objects]
        elif notation is Notation.JSON:
            options = [self._json_arguments(objects)]
        elif notation is Notation.PYTHON:
            syntax = _MemberSyntax(("NAME = ",), self._later)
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
        part = {key: item for key, item in part.items() if key not in ("$id", "description")}
        whole: dict[str, Any] = {"allOf": [part]}
        if '"$ref"' in json.dumps(part):
            # References point into the tool's schema, which gets an id of its own for them.
            root = {**self._tool.parameters, "$id": "urn:tool", "else": part}
            whole = {"$ref": "urn:tool#/else", "$defs": {"tool": root}}
        return self._grammar.json(whole | {"x-guidance": {"lenient": not self._tool.is_strict}})

    def _object(self, shape: Shape, brackets: str, syntax: _MemberSyntax) -> str:
        opening, closing = regex(f"{brackets[0]} "), regex(f" {brackets[1]}")
        return f"/{opening}/ {self._members(shape, syntax)} /{closing}/"

    def _members(self, shape: Shape, syntax: _MemberSyntax) -> str:
        self._check_keywords(shape)
        named, others = shape.get("properties", {}), shape.get("additionalProperties")
        others = "properties" not in shape if others is None else others
        required = list(dict.fromkeys(map(str, shape.get("required", ()))))
        if len(required) > _REMEMBERED_MEMBERS:
            raise refusal(self._tool, f"requires over {_REMEMBERED_MEMBERS} members of one object")
        optional = [key for key in named if key not in required and self._shapes.of(named[key])]
        members = [
            self._member(f"/{self._key(key)}/", named.get(key, others or True), syntax)
            for key in required + optional
        ]
        counted = min(len(members), _REMEMBERED_MEMBERS)
        if others is not False:
            taken = f" & ~/{either([*named, *required])}/" if named or required else ""
            members.append(
                self._member(self._grammar.lexeme(f"/{_OPEN_KEY}/{taken}"), others, syntax)
            )
        if counted:
            return self._in_any_order(members, len(required), counted, syntax.separator)
        return f"({members[0]} ({syntax.separator} {members[0]})*)?" if members else '""'

    def _in_any_order(self, members: list[str], required: int, counted: int, separator: str) -> str:
        """So many of the first `members` are `required`, and so many may come only once.

        The rules' parameter has a bit for each of the latter.
        """
        first, later = self._grammar.new_name(), self._grammar.new_name()
        end = f'"" %if is_ones([0:{required}])' if required else '""'
        steps = [
            f"{member} {later}::"
            + (f"set_bit({bit}) %if bit_clear({bit})" if bit < counted else "_")
            for bit, member in enumerate(members)
        ]
        self._grammar.define(f"{first}::_", [end, *steps])
        self._grammar.define(f"{later}::_", [end, *(f"{separator} {step}" for step in steps)])
        return f"{first}::0x0"

    def _key(self, key: str) -> str:
        if self._notation is Notation.JSON:
            return literal(json.dumps(key, ensure_ascii=False)[1:-1])
        is_tagged = isinstance(self._notation, Tags)
        if not re.fullmatch(r"[^\x00-\x1f<>]+" if is_tagged else _OPEN_KEY, key):
            raise refusal(self._tool, f"has the key {key[:80]!r}, which this model cannot write")
        return literal(key)

    def _member(self, key: str, schema: Schema, syntax: _MemberSyntax) -> str:
        def head(pattern: str) -> str:
            before, after = (f"/{regex(part)}/" if part else "" for part in pattern.split("NAME"))
            return f"{before} {key} {after}"

        return self._grammar.rule(f"({' | '.join(map(head, syntax.heads))}) {syntax.value(schema)}")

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
                options.append(f"{self._json(shape)} /{GAP}{closer}/")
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

    def _later(self, schema: Schema) -> str:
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
                return self._object(shape, "{}", _MemberSyntax(heads, self._later))
            case "array":
                return f"/{regex('[ ')}/ {self._items(shape)} /{regex(' ]')}/"
            case "string":
                return self._gemma_string(shape) if is_gemma else self._python_string(shape)
            case "boolean" | "null":
                return f"/{_word(shape)}/"
        return self._json(shape)

    def _items(self, shape: Shape) -> str:
        self._check_keywords(shape)
        items, leading = shape.get("items", True), shape.get("prefixItems", [])
        if isinstance(items, list):
            items, leading = False, items
        least, most = shape.get("minItems", 0), shape.get("maxItems")
        rules = [self._later(schema) for schema in leading[:most]]
        if not rules and items is not False and most != 0:
            item = self._later(items)
            rest = f"({_COMMA} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
            return f"({item} {rest if most != 1 else ''}){'' if least else '?'}"
        if least > len(rules):
            self._shapes.give_up_on("`minItems` beyond `prefixItems`")
        return f" {_COMMA} ".join(rules) or '""'

    def _gemma_string(self, shape: Shape) -> str:
        quote = literal(GEMMA_QUOTE)
        limits = " & ".join([*self._string_limits(shape), f"~/{_ANY}{quote}{_ANY}/"])
        text = f"({limits})" if self._string_limits(shape) else f"/{_ANY}/"
        return f"/{quote}/ " + self._grammar.lexeme(f"{text} /{quote}/", is_lazy=True)

    def _python_string(self, shape: Shape) -> str:
        """A string that has limits is written without escapes, so that they apply to its text."""
        options = []
        if "const" in shape:
            options.append(f"/{literal(json.dumps(shape['const'], ensure_ascii=False))}/")
        for quote in "'\"":
            plain = rf"[^\x02\x03\\{quote}]"
            limits = self._string_limits(shape)
            text = " & ".join([*limits, f"/{plain}*/"]) if limits else f"/(?:{plain}|{_ESCAPE})*/"
            options.append(f"/{quote}/ ({text}) /{quote}/")
        return self._grammar.lexeme(" | ".join(options))

    def _string_limits(self, shape: Shape) -> list[str]:
        """Regexes that a string's text must all match. Empty if any text will do."""
        if "const" in shape:
            return [f"/(?:{literal(shape['const'])})/"]
        limits = [_FORMATS[shape["format"]]] if shape.get("format") in _FORMATS else []
        if pattern := shape.get("pattern"):
            self._json({"type": "string", "pattern": pattern})  # The engine checks what it costs.
            limits.append(_whole(pattern))
        least, most = shape.get("minLength", 0), shape.get("maxLength", "")
        if limits or least or most != "":
            limits.append(f"{VERBATIM}{{{least},{most}}}")
        return [f"/{limit}/" for limit in limits]

    def _check_keywords(self, shape: Shape) -> None:
        if beyond := [key for key in _BEYOND_RULES & shape.keys() if shape[key] is not False]:
            self._shapes.give_up_on(f"`{min(beyond)}`")


def _word(shape: Shape) -> str:
    if "const" in shape or shape["type"] == "null":
        return _WORDS[shape.get("const")]
    return f"{_WORDS[True]}|{_WORDS[False]}"


def _whole(pattern: str) -> str:
    """A regex for whole texts in which a schema's `pattern` is found."""
    is_ended = pattern.endswith("$") and not pattern.endswith("\\$")
    inner = pattern.removeprefix("^").removesuffix("$" * is_ended)
    # A slash or a line's end would close the regex in the grammar's text.
    inner = re.sub(r"\\.|[/\r\n]", lambda m: m[0] if m[0][0] == "\\" else literal(m[0]), inner)
    before = "" if pattern.startswith("^") else _ANY
    return f"{before}(?:{inner}){'' if is_ended else _ANY}"
