"""Counts how often a real model calls a tool when it needs one, and how often it does so badly.

The prompts and the tools were written by a language model.
"""

import argparse
import re
import sys
from collections import Counter
from typing import Any

import jsonschema
import publish
from models import REAL, SUBJECTS

import powerinfer2

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
UNIT = {"type": "string", "enum": ["celsius", "fahrenheit"]}
ADDRESSES = {"type": "array", "items": TEXT}
# What is left in a reply's content by a call that was not recognized.
LEAK = re.compile(r'tool_call|"arguments"|\{\s*"name"')


def function(description: str, required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": required | optional, "required": [*required]}
    return {"description": description, "parameters": parameters}


FUNCTIONS = {
    "get_weather": function("Get the current weather in a city.", {"city": TEXT}, unit=UNIT),
    "get_stock_price": function("Get a stock's latest price.", {"ticker": TEXT}),
    "convert_currency": function(
        "Convert money at today's rate.", {"amount": NUMBER, "source": TEXT, "target": TEXT}
    ),
    "set_timer": function("Start a timer.", {"minutes": {"type": "integer"}}, label=TEXT),
    "send_email": function("Send an email.", {"to": ADDRESSES, "subject": TEXT, "body": TEXT}),
}
TOOLS = [{"type": "function", "function": {"name": name} | own} for name, own in FUNCTIONS.items()]
PROMPTS = {
    "get_weather": (
        "What's the weather in Paris right now?",
        "Is it raining in São Paulo?",
        "How hot is it in Phoenix, in Fahrenheit?",
        "Do I need a coat in Oslo today?",
        "Compare the weather in Tokyo and in Seoul.",
        "Wie ist das Wetter in München?",
    ),
    "get_stock_price": (
        "What is IBM's stock price?",
        "How much is one share of Apple?",
        "Look up NVDA for me.",
        "Is Tesla trading above 300 dollars?",
        "Give me the latest prices of MSFT and GOOG.",
        "I own some Coca-Cola shares. What are they at today?",
    ),
    "convert_currency": (
        "Convert 100 US dollars to euros.",
        "How many yen is 49.99 GBP?",
        "What's 2,500 Swiss francs in Canadian dollars today?",
        "My hotel costs 180 euros. How much is that in USD?",
        "1 AUD in INR, please.",
        "Change 75 Mexican pesos into Brazilian reais.",
    ),
    "set_timer": (
        "Set a timer for 10 minutes.",
        "Start a 25-minute timer called 'focus'.",
        "The pasta needs nine minutes. Time it for me.",
        "Remind me in half an hour to take out the laundry.",
        "Timer, two hours.",
        "Set one timer for 3 minutes and another for 12.",
    ),
    "send_email": (
        "Email ana@example.com to say that I will be late.",
        'Send bo@example.com a mail with the subject "Lunch?" and ask if noon works.',
        "Tell kim@example.com and lee@example.com by email that the meeting has moved to Friday.",
        "Write to help@example.com that order 4417 never arrived.",
        "Send a thank-you note to sam@example.com.",
        "Mail jo@example.com this list, one on each line: eggs, milk, bread.",
    ),
}


def is_valid(call: powerinfer2.ToolCall) -> bool:
    if call.name not in FUNCTIONS:
        return False
    schema = FUNCTIONS[call.name]["parameters"] | {"additionalProperties": False}
    return jsonschema.Draft202012Validator(schema).is_valid(call.arguments)


def judge(reply: powerinfer2.Generation, needed: str) -> dict[str, bool]:
    is_malformed = bool(LEAK.search(reply.content)) or not all(map(is_valid, reply.tool_calls))
    return {
        "gave a call": bool(reply.tool_calls),
        "called the right tool": {call.name for call in reply.tool_calls} == {needed},
        "malformed": is_malformed,
        "cut off at the token limit": reply.finish_reason == "length",
    }


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=REAL, default="moe")
    parser.add_argument("--weights", default="q4")
    parser.add_argument("--max-tokens", type=int, default=160)
    arguments = parser.parse_args(command_line)
    path = SUBJECTS[arguments.model].converted(reuse=True, weights=arguments.weights)
    counts = Counter[str]()
    with powerinfer2.load(path, context=2048) as model:
        for needed, prompts in PROMPTS.items():
            for prompt in prompts:
                messages = [{"role": "user", "content": prompt}]
                reply = model.chat(
                    messages, tools=TOOLS, temperature=0, max_tokens=arguments.max_tokens
                )
                counts.update({"prompts": 1} | judge(reply, needed))
                calls = [(call.name, call.arguments) for call in reply.tool_calls]
                print(f"{prompt}\n  {reply.content!r} {calls}", file=sys.stderr)
    row = {"model": arguments.model, "weights": arguments.weights}
    print(*publish.table([row | {title: str(int(n)) for title, n in counts.items()}]), sep="\n")


if __name__ == "__main__":
    main()
