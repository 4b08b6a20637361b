"""Streamed forms of the calls in the recipes. Each returns what the unstreamed call would."""

import asyncio
from collections.abc import AsyncIterable
from typing import Any

import agents


def chat(client: Any, **request: Any) -> Any:
    with client.chat.completions.stream(**request) as stream:
        return stream.get_final_completion()


def response(client: Any, **request: Any) -> Any:
    with client.responses.stream(**request) as stream:
        return stream.get_final_response()


def message(client: Any, **request: Any) -> Any:
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


def run_agent(agent: agents.Agent, question: str) -> agents.RunResultStreaming:
    async def run() -> agents.RunResultStreaming:
        result = agents.Runner.run_streamed(agent, question)
        await drain(None, result.stream_events())
        return result

    return asyncio.get_event_loop().run_until_complete(run())


async def drain(_context: object, events: AsyncIterable[object]) -> None:
    """As an `event_stream_handler`, it makes pydantic-ai stream."""
    async for _ in events:
        pass
