"""Runs the Python recipes of docs/clients.md. `run.py` starts it in the clients' environment.

It takes the server's port, and prints a line of JSON for each client. The last two paragraphs of a
recipe are its tool loop, which sets `answer`, and its structured answer, which sets `place`.
"""

import asyncio
import functools
import json
import re
import signal
import sys
import traceback
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import streaming

PAGE = Path(__file__).resolve().parents[2] / "docs/clients.md"
# A small model may call a tool for ever, and some clients would let it.
TRIAL_SECONDS = 40


@dataclass(frozen=True)
class Client:
    heading: str
    package: str
    streamed: dict[str, str]
    """Replacements in the recipe's text that make it stream."""
    variant: dict[str, str] = field(default_factory=dict)
    """Replacements that make it use another of the server's APIs."""


def _redirected(function: str, *methods: str) -> dict[str, str]:
    return {f"client.{method}(": f"streaming.{function}(client, " for method in methods}


_CHAT = _redirected("chat", "chat.completions.create", "chat.completions.parse")
_RESPONSES = _redirected("response", "responses.create", "responses.parse")
_MESSAGES = _redirected("message", "messages.parse") | {"_runner(": "_runner(stream=True, "}
_HANDLED = {
    f"run_sync({question})": f"run_sync({question}, event_stream_handler=streaming.drain)"
    for question in ("WEATHER", "CAPITAL")
}
_AGENTS = Client(
    "OpenAI Agents SDK", "openai-agents", {"agents.Runner.run_sync(": "streaming.run_agent("}
)
_PYDANTIC_AI = Client("pydantic-ai", "pydantic-ai-slim", _HANDLED)
_LANGCHAIN = Client("LangChain", "langchain", {"ChatOpenAI(": "ChatOpenAI(streaming=True, "})
CLIENTS = {
    "OpenAI SDK, chat": Client("OpenAI SDK, chat", "openai", _CHAT),
    "OpenAI SDK, Responses": Client("OpenAI SDK, Responses", "openai", _RESPONSES),
    "Anthropic SDK": Client("Anthropic SDK", "anthropic", _MESSAGES),
    "OpenAI Agents SDK, Responses": _AGENTS,
    "OpenAI Agents SDK, chat": replace(
        _AGENTS, variant={"(True)": '(True); agents.set_default_openai_api("chat_completions")'}
    ),
    "pydantic-ai, chat": _PYDANTIC_AI,
    "pydantic-ai, Responses": replace(
        _PYDANTIC_AI, variant={"OpenAIChatModel": "OpenAIResponsesModel"}
    ),
    "pydantic-ai, Anthropic": replace(
        _PYDANTIC_AI,
        variant={
            "OpenAIChat": "Anthropic",
            "OpenAI": "Anthropic",
            "openai": "anthropic",
            "/v1": "",
        },
    ),
    "LangChain, chat": _LANGCHAIN,
    "LangChain, Responses": replace(
        _LANGCHAIN, variant={"ChatOpenAI(": "ChatOpenAI(use_responses_api=True, "}
    ),
}


def recipe_under(heading: str) -> str:
    pattern = rf"^#+ {re.escape(heading)}\n.*?^```python\n(.*?)^```"
    return re.findall(pattern, PAGE.read_text(encoding="utf-8"), re.S | re.M)[0]


def edited(source: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        if old not in source:
            sys.exit(f"A recipe no longer has `{old}`; update CLIENTS in {__file__}.")
        source = source.replace(old, new)
    return source


def attempt(shared: str, source: str, result_name: str) -> dict[str, Any]:
    """The recipe's result or its error, and the cities for which it called the tool."""
    names: dict[str, Any] = {"streaming": streaming, "__name__": __name__}
    exec(shared, names)
    weather, cities = names["weather"], []

    @functools.wraps(weather)
    def recorded(city: str) -> str:
        cities.append(city)
        return weather(city)

    names["weather"] = recorded
    signal.alarm(TRIAL_SECONDS)
    try:
        exec(source, names)
    except (Exception, KeyboardInterrupt) as error:
        traceback.print_exc()
        return {"error": type(error).__name__, "cities": cities}
    finally:
        signal.alarm(0)
    result = names[result_name]
    is_place = isinstance(result, names["Place"])
    return {"result": result.model_dump() if is_place else result, "cities": cities}


def main() -> None:
    asyncio.set_event_loop(asyncio.new_event_loop())
    # Clients retry after most exceptions, but not after a KeyboardInterrupt.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    shared = edited(recipe_under("Connecting clients"), {":8000": f":{int(sys.argv[1])}"})
    for name, client in CLIENTS.items():
        recipe, loops, places = edited(recipe_under(client.heading), client.variant), [], []
        for source in (recipe, edited(recipe, client.streamed)):
            setup, loop, structured = source.rsplit("\n\n", 2)
            loops.append(attempt(shared, f"{setup}\n{loop}", "answer"))
            places.append(attempt(shared, f"{setup}\n{structured}", "place"))
        report = {"client": name, "version": version(client.package)}
        print(json.dumps(report | {"loops": loops, "places": places}), flush=True)


if __name__ == "__main__":
    main()
