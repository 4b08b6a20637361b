"""A scripted model that answers the questions of docs/clients.md, and reasons first.

It calls the tool twice, the second time after it has read the first result.
"""

import json

import dialects
import scripted

ANSWER = "It is 21 degrees in both."
CITIES = ["Oslo", "Bergen"]
PLACE = {"city": "Oslo", "country": "Norway"}
_MARKUP = dialects.ALL["hermes"].markup


def _call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def convert(folder):
    replies = {
        "weather in Oslo": _call("weather", {"city": "Oslo"}),
        "degrees in Oslo": "One more.\n" + _call("weather", {"city": "Bergen"}),
        "degrees in Bergen": ANSWER,
        "capital of Norway": json.dumps(PLACE),
        # pydantic-ai asks for a structured answer as a call of this tool.
        "final_result": _call("final_result", PLACE),
    }
    scripts = {
        cue: scripted.Preferring(f"<think>Let me see.</think>{reply}", reply)
        for cue, reply in replies.items()
    }
    return scripted.convert(folder, scripts, _MARKUP, context=2048)
