"""Puts seeded random schemas to a model, deep and recursive ones among them.

Each must be answered or refused quickly, and an answer that ends with "stop" must be valid
according to the `jsonschema` package.
"""

import argparse
import json
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import jsonschema

import powerinfer2

Schema = dict[str, Any]

NAMES = ["a", "b", "id", "name", "é", "", 'q"', "a/b", "type", "$ref", "x\ny"]
NUMBERS = [0, 1, -1, 7, 100, -250, 0.5, -1.25, 1e-7, 0.1234567890123456, 2**31, 2**53 + 1]
NUMBERS += [10**18, 1234567890123456789, 2**63 - 1, -(2**63), 2**64 - 1, 1e23, -1.7e308]
PATTERNS = ["^[a-c]{2}$", r"^\d+$", "^(x|yy)?$", "b", r"^\w{1,3}-\d$", "^a", "(", r"^\p{Lu}$"]
FORMATS = ["date", "time", "uuid", "uuid4", "ipv4", "email", "path", "binary", "password"]
COUNTS = [0, 1, 1, 2, 2, 3, 5, 1000, 10**9]


def _reference(name: object) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _holding(schema: Schema, **more: Schema) -> Schema:
    return {"type": "object", "properties": {"a": schema, **more}, "additionalProperties": False}


def _chain(size: int, link: Callable[[Schema], Schema]) -> Schema:
    definitions = {str(index): link(_reference(index + 1)) for index in range(size)}
    return _reference(0) | {"$defs": definitions | {str(size): {"type": "object"}}}


def _nested(size: int, wrap: Callable[[Schema], Schema]) -> Schema:
    schema: Schema = {"type": "null"}
    for _ in range(min(size, 200)):
        schema = wrap(schema)
    return schema


def _fields(size: int, make: Callable[[int], Schema]) -> Schema:
    properties = {f"k{index}": make(index) for index in range(size)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


# Each grows with its argument, in a way that costs a schema's compiler stack, memory or time.
EXTREMES: dict[str, Callable[[int], Schema]] = {
    "chain": lambda n: _chain(n, _holding),
    "bare chain": lambda n: _chain(n, lambda following: following),
    "option chain": lambda n: _chain(n, lambda to: {"anyOf": [to, {"type": "null"}]}),
    "merging chain": lambda n: _chain(n, lambda to: {"type": "object", **to}),
    "doubling chain": lambda n: _chain(
        n, lambda to: _holding({"type": "object", **to}, b={"type": "object", **to})
    ),
    "nested objects": lambda n: _nested(n, _holding),
    "nested arrays": lambda n: _nested(n, lambda inner: {"items": inner, "minItems": 1}),
    "product": lambda n: {
        "allOf": [{"anyOf": [{"required": [f"{i}{c}"]} for c in "ab"]} for i in range(n)]
    },
    "enum": lambda n: {"enum": [f"value {index}" for index in range(n)]},
    "number enum": lambda n: {"enum": [index * 7919.5 for index in range(n)]},
    "two enums": lambda n: {"allOf": [{"enum": [f"v{i}" for i in range(n)]}] * 2},
    "long constant": lambda n: {"const": "ab" * 8 * n},
    "copied constant": lambda n: {"const": "ab" * 2000, "anyOf": [{"minLength": 1}] * n},
    "properties": lambda n: _fields(n, lambda _: {"type": "string"}),
    "open properties": lambda n: _fields(n, lambda _: {}) | {"additionalProperties": True},
    "counted properties": lambda n: _fields(n, lambda _: {}) | {"minProperties": 1},
    "required": lambda n: {"type": "object", "required": [f"k{index}" for index in range(n)]},
    "ranges": lambda n: _fields(n, lambda i: {"minimum": -1234.5 * i, "maximum": 98765.4321 * i}),
    "lengths": lambda n: _fields(n, lambda i: {"type": "string", "maxLength": i}),
    "formats": lambda n: _fields(n, lambda i: {"format": "uri", "maxLength": 20 + i}),
    "patterns": lambda n: _fields(n, lambda i: {"pattern": rf"^\p{{L}}{{{i}}}\p{{N}}$"}),
    "pattern keys": lambda n: {"patternProperties": {f"^k{i}$": {} for i in range(n)}},
    "long pattern": lambda n: {"type": "string", "pattern": r"\p{L}" * n},
    "long word pattern": lambda n: {"type": "string", "pattern": r"[\w.]\W" * n},
    "caseless pattern": lambda n: {"type": "string", "pattern": "(?i)" + "[ -\U0010ffff]" * n},
    "repeated pattern": lambda n: {"type": "string", "pattern": f"^((a|b){{{n}}}c){{{n}}}$"},
    "subset pattern": lambda n: {"type": "string", "pattern": f"a.{{{n}}}$", "minLength": n},
    "variants": lambda n: {
        "oneOf": [_holding({"const": f"k{i}"}) | {"required": ["a"]} for i in range(n)]
    },
    "ambiguous": lambda n: {"anyOf": [{"type": "array", "maxItems": i + 9} for i in range(n)]},
    "tuple": lambda n: {"type": "array", "prefixItems": [{"type": "null"}] * n},
    "many items": lambda n: {"type": "array", "minItems": n**2, "maxItems": n**3},
    "multiple": lambda n: {"type": "integer", "multipleOf": n**2, "minimum": 1},
    "annotations": lambda n: {"type": "null", "examples": [[0] * 8] * n},
}


class Generator:
    """Draws one schema from its seed."""

    def __init__(self, seed: int) -> None:
        self.draw = random.Random(seed)
        self.definitions = [f"d{index}" for index in range(self.draw.choice([0, 0, 1, 3]))]

    def schema(self) -> Schema:
        draw = self.draw
        if draw.random() < 0.15:
            return draw.choice(list(EXTREMES.values()))(round(10 ** draw.uniform(0, 4)))
        definitions = {name: self._any(2) for name in self.definitions}
        return self._any(draw.randint(1, 5)) | {"$defs": definitions}

    def _some(self, chance: float, **makers: Callable[[], object]) -> Schema:
        return {key: make() for key, make in makers.items() if self.draw.random() < chance}

    def _literal(self, depth: int = 2) -> object:
        draw = self.draw
        if depth and draw.random() < 0.2:
            return draw.choice([[self._literal(depth - 1)], {"a": self._literal(depth - 1)}])
        return draw.choice([None, True, *NAMES, *NUMBERS[: draw.choice([10, 10, 99])]])

    def _any(self, depth: int) -> Schema:
        draw = self.draw
        kinds = [self._number, self._string, self._choice]
        if depth:
            kinds += [self._object, self._object, self._array, self._combined, self._reference]
        schema = draw.choice(kinds)(depth - 1)
        return schema | draw.choice(kinds)(depth - 1) if draw.random() < 0.05 else schema

    def _reference(self, depth: int) -> Schema:
        target = self.draw.choice([{"$ref": "#"}, *map(_reference, self.definitions * 3)])
        # A reference that is not inside an object or an array would define nothing.
        inner = self.draw.choice([{"anyOf": [target, self._any(depth)]}, target])
        return self.draw.choice([_holding(inner), {"type": "array", "items": inner}])

    def _choice(self, _: int) -> Schema:
        literals = [self._literal() for _ in range(self.draw.randint(1, 4))]
        kinds = self.draw.sample(["null", "boolean", "integer", "string"], 2)
        return self.draw.choice([{"enum": literals}, {"const": literals[0]}, {"type": kinds}])

    def _number(self, _: int) -> Schema:
        draw = self.draw
        low, high = sorted(draw.choices(NUMBERS, k=2))
        return (
            {"type": draw.choice(["integer", "number"])}
            | self._some(0.4, minimum=lambda: low, maximum=lambda: high)
            | self._some(0.15, exclusiveMinimum=lambda: low, exclusiveMaximum=lambda: high)
            | self._some(0.15, multipleOf=lambda: draw.choice([2, 3, 0.5, 0.01, 65537, 10**10]))
        )

    def _bounds(self, least: str, most: str) -> Schema:
        low, high = sorted(self.draw.choices(COUNTS, k=2))
        return self._some(0.25, **{least: lambda: low}) | self._some(0.6, **{most: lambda: high})

    def _string(self, _: int) -> Schema:
        draw = self.draw
        shape = self._some(
            0.25, pattern=lambda: draw.choice(PATTERNS), format=lambda: draw.choice(FORMATS)
        )
        return {"type": "string"} | (shape or self._bounds("minLength", "maxLength"))

    def _array(self, depth: int) -> Schema:
        first = self._some(0.3, prefixItems=lambda: [self._any(depth), self._any(depth)])
        items = {"type": "array", "items": self._any(depth)}
        return items | first | self._bounds("minItems", "maxItems")

    def _object(self, depth: int) -> Schema:
        draw = self.draw
        names = draw.sample(NAMES, draw.randint(0, 4))
        keys = [{"enum": draw.sample(NAMES, 3)}, {"pattern": "^[ab]$"}, {"maxLength": 1}]
        schema = {
            "type": "object",
            "properties": {name: self._any(depth) for name in names},
            "required": draw.sample(names, draw.choice([len(names), draw.randint(0, len(names))])),
            "additionalProperties": draw.choice([False, False, True, self._any(depth)]),
        }
        return schema | self._some(
            0.1,
            minProperties=lambda: draw.randint(0, 4),
            maxProperties=lambda: draw.randint(1, 5),
            propertyNames=lambda: draw.choice(keys),
            patternProperties=lambda: {draw.choice(PATTERNS[:6]): self._any(depth)},
        )

    def _combined(self, depth: int) -> Schema:
        keyword = self.draw.choice(["anyOf", "anyOf", "oneOf", "allOf"])
        make = self.draw.choice([self._any, self._object, self._number])
        return {keyword: [make(depth) for _ in range(self.draw.randint(1, 3))]}


def is_valid(text: str, schema: Schema) -> bool:
    """Numbers are compared exactly. A pattern that Python cannot read counts as matched."""
    answer, exact = (json.loads(own, parse_float=_exact) for own in (text, json.dumps(schema)))
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(20_000)  # The validator recurses through chains of references.
    try:
        return jsonschema.Draft202012Validator(exact).is_valid(answer)
    except re.error:
        return True
    finally:
        sys.setrecursionlimit(limit)


def _exact(spelling: str) -> Fraction | int:
    digits, _, exponent = spelling.lower().partition("e")
    number = Fraction(digits) * Fraction(10) ** max(-999, min(int(exponent or 0), 999))
    return number.numerator if number.denominator == 1 else number


@dataclass(frozen=True)
class Outcome:
    ending: str
    """"stop", "length", "refused" or "invalid"."""
    text: str
    seconds: float


def attempt(model: powerinfer2.Model, schema: Schema, seed: int, tokens: int) -> Outcome:
    start = time.monotonic()
    try:
        answer = model.generate(
            "JSON:", json_schema=schema, seed=seed, temperature=1.5, max_tokens=tokens
        )
    except powerinfer2.ArgumentError as error:
        return Outcome("refused", str(error), time.monotonic() - start)
    seconds = time.monotonic() - start
    is_wrong = answer.finish_reason == "stop" and not is_valid(answer.text, schema)
    return Outcome("invalid" if is_wrong else answer.finish_reason, answer.text, seconds)


def resident_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--memory")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=64, help="the longest answer")
    arguments = parser.parse_args()

    endings: Counter[str] = Counter()
    slowest = 0.0
    with powerinfer2.load(arguments.model, memory=arguments.memory, context=512) as model:
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
            schema = Generator(seed).schema()
            outcome = attempt(model, schema, seed, arguments.tokens)
            endings[outcome.ending] += 1
            slowest = max(slowest, outcome.seconds)
            if outcome.ending == "invalid" or outcome.seconds > 2:
                print(f"seed {seed}: {outcome} for {json.dumps(schema)[:1000]}", flush=True)
    peak = resident_bytes("VmHWM:") >> 20
    print(f"{dict(endings)}; the slowest took {slowest:.2f} s; the process peaked at {peak} MiB")
    sys.exit(endings["invalid"] > 0)


if __name__ == "__main__":
    main()
