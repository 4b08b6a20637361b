"""Reading requests, without a server: the translations, and fields of the wrong shape."""

import copy
import json

import pytest
from test_server_agents import (
    ANTHROPIC_TOOLS,
    ASK,
    CHAT_TOOLS,
    CITIES,
    HELLO,
    RESPONSES_TOOLS,
    SCHEMA,
)

from powerinfer2._server import anthropic_requests, requests, responses_requests
from powerinfer2._server.errors import ApiError

SERVED = requests.Served(can_call_tools=True)


def text(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


CALL = {"id": "c", "function": {"name": "weather", "arguments": json.dumps(CITIES[0])}}
MESSAGES = [
    {"role": "system", "content": "Be brief.\n\nBe kind."},
    {"role": "user", "content": "Hi\n\nWeather?"},
    {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "Error: fog"},
    {"role": "user", "content": "Hurry."},
]
AS_CODEX = {
    "instructions": "Be brief.",
    "input": [
        {"type": "message", "role": "developer", "content": text("input_text", "Be kind.")},
        *HELLO,
        *ASK,
        {"type": "reasoning", "summary": text("summary_text", "Hm."), "encrypted_content": "x"},
        {"type": "message", "role": "assistant", "content": text("output_text", "Wait.")},
        {"type": "function_call", "call_id": "c", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "Error: fog"},
        {"role": "developer", "content": "Hurry."},
    ],
    "tools": [*RESPONSES_TOOLS, {"type": "web_search", "external_web_access": False}],
    "reasoning": {"effort": "low", "summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    **{"store": False, "prompt_cache_key": "a", "text": {"verbosity": "low"}},
}
SAID = [
    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
    {"type": "redacted_thinking", "data": "x"},
    {"type": "text", "text": "Wait.", "cache_control": {"type": "ephemeral"}},
    {"type": "tool_use", "id": "c", "name": "weather", "input": CITIES[0]},
]
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": text("text", "fog")}
STAMP = "x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch=a5145;"
AS_CLAUDE_CODE = {
    "system": text("text", STAMP, "Be brief.\n\nBe kind."),
    "messages": [
        {"role": "user", "content": text("text", "Hi", "Weather?")},
        {"role": "assistant", "content": SAID},
        {"role": "user", "content": [RESULT | {"is_error": True}, *text("text", "Hurry.")]},
    ],
    **{"tools": ANTHROPIC_TOOLS, "metadata": {"user_id": "a"}, "max_tokens": 32_000},
    **{"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
}
AS_CHAT = {"messages": MESSAGES, "tools": CHAT_TOOLS, "think": "low"}
FORMAT = {"type": "json_schema", "schema": SCHEMA, "description": "A town"}
FOREIGN = {
    "logit_bias": [[1, 2]],
    "options": {"stop": ["a"]},
    "structured_outputs": {"choice": ["a"]},
}
ALLOWED = {"type": "allowed_tools", "mode": "auto", "tools": RESPONSES_TOOLS}


def test_the_three_apis_give_the_model_the_same_conversation():
    expected = requests.chat(AS_CHAT, SERVED)
    for request in (
        responses_requests.read(AS_CODEX, SERVED),
        anthropic_requests.read(AS_CLAUDE_CODE, SERVED),
    ):
        assert (request.prompts, request.encoding) == (expected.prompts, expected.encoding)


def damaged(value):
    """Yields copies of `value`, each with one part replaced by a value of another type."""
    yield from (None, True, -1, "a", [], [[]], {}, {"type": []})
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for part in damaged(value[key]):
                changed = copy.copy(value)
                changed[key] = part
                yield changed


@pytest.mark.parametrize(
    ("read", "body"),
    [
        (requests.chat, AS_CHAT | {"response_format": FORMAT, "tool_choice": CHAT_TOOLS[0]}),
        (requests.completion, FOREIGN | {"prompt": ["a", [1]], "echo": True, "n": 2}),
        (responses_requests.read, AS_CODEX | {"text": {"format": FORMAT}, "tool_choice": ALLOWED}),
        (
            anthropic_requests.read,
            AS_CLAUDE_CODE | {"tool_choice": {"type": "tool", "name": "weather"}},
        ),
    ],
    ids=["chat", "completion", "responses", "anthropic"],
)
def test_a_part_of_the_wrong_type_raises_only_the_apis_error(read, body):
    read(body, SERVED)
    statuses = set()
    for changed in damaged(body):
        try:
            read(changed, SERVED)
        except ApiError as error:
            statuses.add(error.status)
    assert statuses == {400}
