"""Tool loops, structured answers and reasoning, through the SDKs of all three chat APIs."""

import dataclasses
import json
import re

import anthropic
import dialects
import openai
import pydantic
import pytest
import scripted
import serving
from anthropic.types import RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

import powerinfer2

HERMES = dialects.ALL["hermes"].markup
EFFORT = "{% if reasoning_effort %}Effort: {{ reasoning_effort }}{% endif %}"
MARKUP = dataclasses.replace(HERMES, template=EFFORT + HERMES.template)


def spelled_call(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


CITIES = [{"city": "Zürich"}, {"city": "Oslo"}]
CALLS = "\n".join(spelled_call("weather", **city) for city in CITIES)
SCRIPTS = {
    "": "<think>Say hello.</think>Hello there.",
    "<think>\n\n</think>": "Hello at once.",
    "Weather?": f"<think>Look it up.</think>One moment.{CALLS}",
    "21 degrees": "<think>Sum up.</think>It is mild.",
    "Which city?": '<think>Pick one.</think>{"city": "Oslo"}',
    "of this kind: A town": '<think>Small.</think>{"city": "Hamar"}',
    "Patch it.": spelled_call("files__patch", input="+a"),
    "Say nothing.": "",
}
ASK = [{"role": "user", "content": "Weather?"}]
HELLO = [{"role": "user", "content": "Hi"}]
WHICH = [{"role": "user", "content": "Which city?"}]
THINKING = {"type": "enabled", "budget_tokens": 1024}

# Each answer is silent for a while, and then fails.
STALLING = """
import sys, time
from powerinfer2 import Model, StorageError, cli
from powerinfer2._server import delivery

def stream(self, prompt, **options):
    time.sleep(0.3)
    raise StorageError("the flash is gone")
    yield

Model.stream, delivery.KEEP_ALIVE_SECONDS = stream, 0.01
sys.exit(cli.main())
"""


class Place(pydantic.BaseModel):
    city: str


SCHEMA = Place.model_json_schema()
FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION | {"strict": True}}]
RESPONSES_TOOLS = [{"type": "function", "strict": True, **FUNCTION}]
ANTHROPIC_TOOLS = [
    {"name": "weather", "description": "Looks outside.", "input_schema": SCHEMA, "strict": True}
]
whole_and_streamed = pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "stream"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return scripted.convert(tmp_path_factory.mktemp("agent"), SCRIPTS, MARKUP, context=1024)


@pytest.fixture(scope="module")
def server(path):
    with serving.serve(path, "--api-key", "sesame", key="sesame") as started:
        yield started


@pytest.fixture(scope="module")
def claude(server):
    with server.anthropic() as client:
        yield client


def chat(server, is_streamed, **fields):
    completions = server.client.chat.completions
    if not is_streamed:
        return completions.parse(model="any", **fields).choices[0]
    with completions.stream(model="any", **fields) as stream:
        return stream.get_final_completion().choices[0]


def respond(server, is_streamed, **fields):
    if not is_streamed:
        return server.client.responses.parse(model="any", **fields)
    with server.client.responses.stream(model="any", **fields) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text
        return stream.get_final_response()


def message(claude, is_streamed, **fields):
    fields = {"model": "any", "max_tokens": 200} | fields
    if not is_streamed:
        return claude.messages.parse(**fields)
    with claude.messages.stream(**fields) as stream:
        return stream.get_final_message()


@whole_and_streamed
def test_a_tool_loop_through_chat(server, is_streamed):
    first = chat(server, is_streamed, messages=ASK, tools=CHAT_TOOLS)
    said = first.message
    assert (said.reasoning_content, said.content) == ("Look it up.", "One moment.")
    assert [json.loads(call.function.arguments) for call in said.tool_calls] == CITIES
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "21 degrees"}
        for call in said.tool_calls
    ]
    second = chat(server, is_streamed, messages=[*ASK, said, *results], tools=CHAT_TOOLS)
    assert (first.finish_reason, second.finish_reason) == ("tool_calls", "stop")
    assert (second.message.content, second.message.tool_calls) == ("It is mild.", None)


@whole_and_streamed
def test_a_tool_loop_through_responses(server, is_streamed):
    first = respond(server, is_streamed, input=ASK, tools=RESPONSES_TOOLS)
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Look it up.", "One moment.")
    assert [json.loads(call.arguments) for call in calls] == CITIES
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "21 degrees"}
        for call in calls
    ]
    history = [*ASK, *first.output, *results]
    second = respond(server, is_streamed, input=history, tools=RESPONSES_TOOLS)
    assert (second.output_text, second.status) == ("It is mild.", "completed")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


@whole_and_streamed
def test_a_tool_loop_through_anthropics_api(claude, is_streamed):
    fields = {"tools": ANTHROPIC_TOOLS, "thinking": THINKING}
    first = message(claude, is_streamed, messages=ASK, **fields)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text) == ("Look it up.", "One moment.")
    assert [call.input for call in calls] == CITIES
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": "21 degrees"} for call in calls
    ]
    history = [*ASK, {"role": "assistant", "content": first.content}]
    history.append({"role": "user", "content": results})
    second = message(claude, is_streamed, messages=history, **fields)
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    assert second.content[-1].text == "It is mild."
    counted = claude.messages.count_tokens(model="any", messages=history, **fields)
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


@whole_and_streamed
def test_anthropics_tool_runner_falls_back_from_its_thread(claude, is_streamed):
    cities = []

    @anthropic.beta_tool
    def weather(city: str):
        cities.append({"city": city})
        return "21 degrees"

    fields = {"model": "any", "max_tokens": 200, "messages": ASK, "thinking": THINKING}
    runner = claude.beta.messages.tool_runner(tools=[weather], stream=is_streamed, **fields)
    assert runner.until_done().content[-1].text == "It is mild."
    assert sorted(cities, key=CITIES.index) == CITIES
    with pytest.raises(anthropic.BadRequestError, match="stores nothing"):
        claude.beta.messages.create(thread={"type": "create"}, stream=is_streamed, **fields)


@whole_and_streamed
def test_a_structured_answer_follows_the_reasoning(server, claude, is_streamed):
    said = chat(
        server, is_streamed, messages=WHICH, response_format=Place, tools=CHAT_TOOLS
    ).message
    response = respond(server, is_streamed, input=WHICH, text_format=Place)
    reply = message(claude, is_streamed, messages=WHICH, output_format=Place, thinking=THINKING)
    assert said.parsed == response.output_parsed == reply.parsed_output == Place(city="Oslo")
    reasonings = said.reasoning_content, response.output[0].content[0].text
    assert {*reasonings, reply.content[0].thinking} == {"Pick one."}


def test_each_api_enforces_its_schema(server, claude):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    wanted = {"type": "json_schema", "schema": schema | {"additionalProperties": False}}
    response = respond(server, False, input="Hi", text={"format": wanted | {"name": "a"}})
    reply = message(claude, False, messages=HELLO, output_config={"format": wanted})
    assert json.loads(response.output_text) == json.loads(reply.content[0].text) == {"a": 1}
    assert response.text.format.schema_ == wanted["schema"]


def test_a_schemas_description_is_shown_to_the_model(server):
    named = {"name": "place", "description": "A town", "schema": SCHEMA}
    reply = server.ask("Hi", response_format={"type": "json_schema", "json_schema": named})
    response = respond(server, False, input="Hi", text={"format": named | {"type": "json_schema"}})
    for text in (reply.choices[0].message.content, response.output_text):
        assert json.loads(text) == {"city": "Hamar"}


def test_tool_choices(server, claude):
    def called(text, **fields):
        choice = server.ask(text, **{"tools": CHAT_TOOLS, "max_tokens": 200} | fields).choices[0]
        return [call.function.name for call in choice.message.tool_calls or []]

    as_json = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    patch = [{"function": {"name": "files__patch", "parameters": {"properties": {"input": {}}}}}]
    assert called("Patch it.", tools=patch, response_format=as_json) == ["files__patch"]
    assert called("Weather?", parallel_tool_calls=False) == ["weather"]
    assert called("Weather?", tool_choice="none") == []
    misplaced = [{"function": {"name": "weather", "input_schema": SCHEMA}}]
    calls = server.ask("Weather?", tools=misplaced).choices[0].message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == CITIES

    clock = {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    one = {"tools": [*CHAT_TOOLS, clock], "parallel_tool_calls": False}
    for choice in (clock, allowed):
        assert called("Hi", tool_choice=choice, stop='"', **one) == ["clock"]
    flat = {"type": "function", "name": "clock"}
    tools = [*RESPONSES_TOOLS, flat]
    assert (
        respond(server, False, input="Hi", tools=tools, tool_choice=flat).output[1].name == "clock"
    )
    tools, choice = [*ANTHROPIC_TOOLS, {"name": "clock"}], {"type": "tool", "name": "clock"}
    reply = message(claude, False, messages=HELLO, tools=tools, tool_choice=choice)
    assert reply.content[0].name == "clock"


@pytest.mark.parametrize(
    ("fields", "reasoning", "content"),
    [
        ({}, "Say hello.", "Hello there."),
        ({"think": False}, None, "Hello at once."),
        ({"reasoning_effort": "minimal"}, None, "Hello at once."),
        ({"reasoning": {"enabled": False}}, None, "Hello at once."),
        ({"thinking": {"type": "disabled"}}, None, "Hello at once."),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None, "Hello at once."),
        ({"reasoning": {"exclude": True}}, None, "Hello there."),
    ],
)
def test_switches_for_thinking(server, fields, reasoning, content):
    said = server.post("/v1/chat/completions", messages=HELLO, **fields)[1]["choices"][0]["message"]
    assert (said.get("reasoning_content"), said["content"]) == (reasoning, content)


def test_the_effort_reaches_the_template(server):
    plain, high = (server.ask("Hi", reasoning_effort=level).usage for level in (None, "xhigh"))
    assert high.prompt_tokens - plain.prompt_tokens == len("Effort: high")
    assert 0 < high.completion_tokens_details.reasoning_tokens < high.completion_tokens


@whole_and_streamed
def test_how_an_answer_ends(server, claude, is_streamed):
    reply = message(claude, is_streamed, messages=HELLO, stop_sequences=["once", "never"])
    assert [block.text.strip() for block in reply.content] == ["Hello at"]
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "once")
    assert message(claude, is_streamed, messages=HELLO, max_tokens=1).stop_reason == "max_tokens"
    reply = server.post("/v1/responses", input="Hi", max_output_tokens=3, stream=is_streamed)[1]
    response = reply[-1]["response"] if is_streamed else reply
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize(
    ("route", "fields", "whole", "event"),
    [
        (
            "/v1/chat/completions",
            {"messages": ASK, "tools": CHAT_TOOLS},
            ChatCompletion,
            ChatCompletionChunk,
        ),
        ("/v1/responses", {"input": ASK, "tools": RESPONSES_TOOLS}, Response, ResponseStreamEvent),
        (
            "/v1/messages",
            {"messages": ASK, "tools": ANTHROPIC_TOOLS, "thinking": THINKING},
            anthropic.types.Message,
            RawMessageStreamEvent,
        ),
    ],
    ids=["chat", "responses", "anthropic"],
)
def test_replies_have_the_sdks_types(server, route, fields, whole, event):
    """The SDKs themselves build their objects without checking them."""
    whole.model_validate(server.post(route, **fields)[1])
    events = server.post(route, stream=True, **fields)[1]
    assert len(pydantic.TypeAdapter(list[event]).validate_python(events)) > 5


@whole_and_streamed
def test_a_custom_tool_in_a_namespace(server, is_streamed):
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]}]
    [call] = respond(server, is_streamed, input="Patch it.", tools=tools).output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "patch")
    assert call.input == "+a"
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"}
    history = [{"role": "user", "content": "Weather? 21 degrees"}, call, result]
    assert respond(server, is_streamed, input=history, tools=tools).output_text == "It is mild."


def test_anthropics_api_continues_a_last_message_of_the_assistants(claude, path):
    begun = [*HELLO, {"role": "assistant", "content": "Well,"}]
    with powerinfer2.load(path) as model:
        expected = model.encode_prompt(begun, continue_final_message=True, think=False)
    assert claude.messages.count_tokens(model="", messages=begun).input_tokens == len(expected.ids)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
        ({"input": []}, "input"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
    ],
)
def test_what_the_responses_api_refuses(server, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.responses.create(model="any", input="Hi", extra_body=fields)
    assert refusal.value.param == param


def test_anthropics_keys_and_errors(server, claude):
    def error(client, kind, **fields):
        with pytest.raises(kind) as refusal:
            message(client, False, **{"messages": HELLO} | fields)
        return anthropic.types.ErrorResponse.model_validate(refusal.value.body).error

    with server.anthropic(api_key="guess") as stranger:
        assert error(stranger, anthropic.AuthenticationError).type == "authentication_error"
    with server.anthropic(auth_token="sesame") as bearer:
        [listed] = bearer.models.list()
    assert (listed.can_think, listed.context_length, bool(listed.tool_format)) == (True, 1024, True)
    hosted = [{"type": "web_search_20250305", "name": "web_search"}]
    assert "tools[0]" in error(claude, anthropic.BadRequestError, tools=hosted).message
    long = [{"role": "user", "content": "0" * 2000}]
    assert "prompt is too long" in error(claude, anthropic.BadRequestError, messages=long).message
    assert claude.messages.count_tokens(model="", messages=long).input_tokens > 1024


def test_echo_keeps_a_last_score_for_an_answer_that_ends_at_once(server):
    fields = {"prompt": "Say nothing.", "echo": True, "logprobs": 1}
    scored, ended = (
        server.post("/v1/completions", max_tokens=count, **fields)[1]["choices"][0]
        for count in (0, 1)
    )
    assert ended["logprobs"]["token_logprobs"] == [*scored["logprobs"]["token_logprobs"], None]


def test_flags_set_the_defaults_and_each_request_is_logged(path):
    with serving.serve(path, "--no-think", "--stop", "once", logs=True) as server:

        def logged():
            return server.process.stderr.readline()

        assert server.ask("secret").choices[0].message.content.strip() == "Hello at"
        request = r"[\d:]{8} 127\.0\.0\.1 POST /v1/chat/completions 200 [\d.]+ s"
        work = r"\d+ prompt tokens, 0 cached, \d+ generated at [\d.]+ tok/s"
        assert re.fullmatch(f"{request}, {work}, stop\n", logged())
        server.fetch(None, method="GET", route="/a%0Ab%1B%20c?key=secret")
        assert re.fullmatch(r"\S+ \S+ GET /a\\nb\\x1b\\x20c 404 [\d.]+ s, error\n", logged())
        loose = {"properties": {"city": {"type": "string", "pattern": "(?=secret)"}}}
        for strict, status in ((False, 200), (True, 400)):
            tools = [{"function": {"name": "weather", "parameters": loose, "strict": strict}}]
            assert server.post("/v1/chat/completions", messages=ASK, tools=tools)[0] == status
            assert f"POST /v1/chat/completions {status}" in logged()
        server.post("/v1/completions", prompt="a", mystery="secret")
        assert logged().endswith(" s, error: unsupported_parameter mystery\n")

        assert server.ask(stop=[]).choices[0].message.content == "Hello at once."
        assert server.ask(reasoning_effort="low").choices[0].message.content == "Hello there."
        # Nobody reads these lines, and they are more than a pipe holds.
        for _ in range(400):
            assert server.fetch(None, method="GET", route="/" + "%00" * 99).status == 404


def test_a_silent_stream_is_kept_alive_and_a_failed_one_raises(path):
    with serving.serve(path, program=("-c", STALLING)) as server, server.anthropic() as claude:
        events = server.post("/v1/responses", input="Hi", stream=True)[1]
        pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
        types = [event["type"].removeprefix("response.") for event in events]
        assert (types[1:3], types[-2:]) == (["in_progress"] * 2, ["error", "failed"])
        assert server.post("/v1/messages", messages=HELLO, stream=True)[1][1] == {"type": "ping"}
        with pytest.raises(openai.APIError, match="the flash is gone"):
            respond(server, True, input="Hi")
        with pytest.raises(anthropic.APIError, match="the flash is gone"):
            message(claude, True, messages=HELLO)
