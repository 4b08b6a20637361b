"""Seeded requests at the extremes of the server's limits, most of which cost the model little."""

import enum
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

MAX_BODY = 1 << 20
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
EVERY_SCORE = {"n": 16, "logprobs": True, "top_logprobs": 20, "temperature": 1}


class Manner(enum.Enum):
    """What the client does once it has connected."""

    READS = "reads the reply"
    LEAVES = "sends the request, and leaves"
    NEVER_READS = "sends the request, and stays without reading"
    STALLS = "sends a part of the request, and stays"


class Outcome(enum.Enum):
    ANSWER = "an answer"
    REFUSAL = "a 4xx"
    EITHER = "an answer or a 4xx"


@dataclass(frozen=True)
class Visit:
    body: bytes
    expected: Outcome = Outcome.EITHER
    manner: Manner = Manner.READS
    route: str = CHAT
    extra_headers: str = ""


def chat(content: str = "Name a colour.", **fields: object) -> bytes:
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 2} | fields
    return json.dumps(body, ensure_ascii=False).encode()


def _with_metadata(raw_json: str) -> bytes:
    return chat()[:-1] + f', "metadata": {raw_json}}}'.encode()


def _with_schema(schema: Json, **fields: object) -> bytes:
    return chat(response_format={"type": "json_object", "schema": schema}, **fields)


def ordinary(draw: random.Random, context: int) -> Visit:
    content = draw.choice(["Name a colour.", "Say hello.", "Count to three."])
    return Visit(chat(content, stream=draw.random() < 0.5, seed=-1), Outcome.ANSWER)


def every_score(draw: random.Random, context: int) -> Visit:
    return Visit(chat(stream=draw.random() < 0.5, **EVERY_SCORE), Outcome.ANSWER)


def largest_reply(draw: random.Random, context: int) -> Visit:
    return Visit(chat(max_tokens=200, seed=0, **EVERY_SCORE), Outcome.ANSWER)


def fullest_context(draw: random.Random, context: int) -> Visit:
    body = {"prompt": [draw.randrange(10, 300) for _ in range(context - 2)], "logprobs": 20}
    return Visit(json.dumps(body).encode(), Outcome.ANSWER, route=COMPLETIONS)


def abandoned(draw: random.Random, context: int) -> Visit:
    content = draw.choice(["Tell a story.", "0 " * (context // 3)])
    longest = draw.choice([200, -1])
    body = chat(content, max_tokens=longest, stream=draw.random() < 0.5, **EVERY_SCORE)
    return Visit(body, manner=Manner.LEAVES)


def never_read(draw: random.Random, context: int) -> Visit:
    body = chat(max_tokens=8, stream=draw.random() < 0.7, **EVERY_SCORE)
    return Visit(body, manner=Manner.NEVER_READS)


def stalled(draw: random.Random, context: int) -> Visit:
    return Visit(chat(user="x" * draw.choice([0, 50_000, MAX_BODY - 200])), manner=Manner.STALLS)


def large_body(draw: random.Random, context: int) -> Visit:
    size = draw.choice([MAX_BODY - 200, MAX_BODY // 2, MAX_BODY // 16])
    return Visit(chat(user=draw.choice(["", "\N{GRINNING FACE}"]) + "x" * size))


def costly_json(draw: random.Random, context: int) -> Visit:
    item = draw.choice(["[]", "{}", '{"":{}}', "[[[[]]]]", "1e9", '"ab"'])
    count = (MAX_BODY - 200) // (len(item) + 1) >> draw.randrange(7)
    return Visit(_with_metadata(f"[{','.join([item] * count)}]"))


def deep_json(draw: random.Random, context: int) -> Visit:
    depth = draw.choice([511, 512, 5000, 400_000])
    body = _with_metadata("[" * depth + "]" * depth)
    return Visit(body, Outcome.ANSWER if depth < 512 else Outcome.REFUSAL)


def overlong_prompt(draw: random.Random, context: int) -> Visit:
    unit = draw.choice([" ", "a", "0 ", "\N{GRINNING FACE}", "<|", "\N{SNOWMAN} the "])
    size = draw.choice([100_000, 500_000, MAX_BODY - 200])
    # A long run of one character can be few tokens, so the digits make sure that it overflows.
    text = unit * ((size - 4 * context) // len(unit.encode())) + " 0" * 2 * context
    if draw.random() < 0.5:
        return Visit(chat(text), Outcome.REFUSAL)
    body = json.dumps({"prompt": text}, ensure_ascii=False).encode()
    return Visit(body, Outcome.REFUSAL, route=COMPLETIONS)


def many_messages(draw: random.Random, context: int) -> Visit:
    turns = [{"role": role, "content": "0"} for role in ("user", "assistant")]
    return Visit(
        chat(messages=turns * draw.choice([context // 4, context, 14_000])), Outcome.REFUSAL
    )


def many_stops(draw: random.Random, context: int) -> Visit:
    count, length = draw.choice([(256, 4000), (256, 100), (1, 4096), (257, 1), (1, 4097)])
    stops = [f"{index:x}".ljust(length, "~") for index in range(count)]
    return Visit(chat(stop=stops, n=draw.choice([1, 16]), max_tokens=1))


def _extreme_schema(draw: random.Random) -> Json:
    size = draw.choice([3, 60, 1200])
    nested: Json = {"type": "integer"}
    for _ in range(min(size, 200)):
        nested = {"type": "object", "properties": {"a": nested}, "required": ["a"]}
    links = {f"d{i}": {"properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(size)}
    fields = {f"field{i}": {"type": "string", "maxLength": 1 + i} for i in range(size)}
    return draw.choice(
        [
            nested,
            {"$ref": "#/$defs/d0", "$defs": links | {f"d{size}": {"type": "null"}}},
            {"type": "object", "properties": fields, "required": list(fields)},
            {"enum": [f"{draw.getrandbits(400):x}" for _ in range(2 * size)]},
            {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"type": "number"}]}},
            {"type": "string", "pattern": f"^(a|b)*a(a|b){{{size}}}$"},
            {"type": "array", "minItems": size**3},
            {"type": "object", "description": "x" * 250 * size},
        ]
    )


def schema(draw: random.Random, context: int) -> Visit:
    return Visit(_with_schema(_extreme_schema(draw), n=draw.choice([1, 1, 16])))


def tools(draw: random.Random, context: int) -> Visit:
    # A tool that fits the context is all prompt, so the large ones are made not to fit.
    functions: list[Json] = [{"name": f"f{i}"} for i in range(draw.choice([1, context // 4, 9000]))]
    if len(functions) > 1:
        functions[0]["parameters"] = _extreme_schema(draw)
    listed = [{"type": "function", "function": function} for function in functions]
    return Visit(chat(tools=listed, tool_choice=draw.choice(["auto", "required"])))


def past_a_limit(draw: random.Random, context: int) -> Visit:
    if draw.random() < 0.3:
        headers = draw.choice(["a: b\r\n" * 4000, f"cookie: {'x' * 40_000}\r\n"])
        return Visit(chat(), Outcome.REFUSAL, extra_headers=headers)
    bodies = [
        chat(n=17),
        chat(logprobs=True, top_logprobs=21),
        chat(user="x" * MAX_BODY),
        chat(**{"k" * 900_000: 1}),
        chat()[:-1],
        draw.randbytes(100_000),
        _with_metadata("9" * 100_000),
    ]
    return Visit(draw.choice(bodies), Outcome.REFUSAL)


Kind = Callable[[random.Random, int], Visit]

# How many of every hundred requests are of each kind.
SHARES: dict[Kind, int] = {
    ordinary: 8,
    every_score: 2,
    abandoned: 8,
    never_read: 2,
    stalled: 8,
    large_body: 8,
    costly_json: 10,
    deep_json: 4,
    overlong_prompt: 12,
    many_messages: 4,
    many_stops: 6,
    schema: 10,
    tools: 6,
    past_a_limit: 12,
}
# Each of these takes a real model about a minute, so a run has them once.
ONCE: list[Kind] = [largest_reply, fullest_context]


def kinds(count: int, seed: int, without: list[str]) -> list[Kind]:
    """It starts with one of each, so that what is allocated only once is there early."""
    first = [kind for kind in (*SHARES, *ONCE) if kind.__name__ not in without]
    shares = [SHARES.get(kind, 0) for kind in first]
    return (first + random.Random(seed).choices(first, shares, k=count))[:count]
