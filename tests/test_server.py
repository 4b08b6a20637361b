"""The official client against a real server."""

import json
import signal
import sys

import checkpoints
import jsonschema
import openai
import pytest
import serving
from test_cli import cli
from test_samples import SCHEMA

import powerinfer2
from powerinfer2._server.tools import CallFinder, Convention, Toolbox

USER = [{"role": "user", "content": "the sky"}]
WARM = {"max_tokens": 12, "temperature": 1.0, "seed": 3}
TOOLS = [
    {"type": "function", "function": {"name": "adopt", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
CALL = '{"name": "time", "arguments": {"zone": "é"}}'
DRAFT = f"<tool_call>{CALL}</tool_call>"
HERMES = """{% for t in tools or [] %}{{ t.function.name }} {% endfor %}{{ note }}
{%- for m in messages %}<|turn|>{{ m.role }} {{ m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function.arguments | tojson }}</tool_call>
{%- endfor %}<|end|>
{%- endfor %}<|turn|>assistant:"""
GRANITE = (
    "{# <|tool_call|> #}{% for m in messages %}{{ m.role }} {{ m.content }}<|end|>{% endfor %}:"
)


@pytest.fixture(scope="module")
def server(tiny_file):
    with serving.serve(
        tiny_file, "--name", "tiny", "--api-key", "sesame", "--max-body", "64K", key="sesame"
    ) as own:
        yield own


def streamed(events, count=1):
    texts, reasons = [""] * count, [None] * count
    for choice in (choice for event in events for choice in event.choices):
        assert reasons[choice.index] is None
        texts[choice.index] += (
            choice.delta.content or "" if hasattr(choice, "delta") else choice.text
        )
        reasons[choice.index] = choice.finish_reason
    return list(zip(texts, reasons, strict=True))


def test_chat(server, model):
    expected = [(own.text, own.finish_reason) for own in model.sample(USER, 3, **WARM)]
    reply = server.ask(n=3, **WARM)
    assert [(own.message.content, own.finish_reason) for own in reply.choices] == expected
    usage = (len(model.tokenize(USER)), 36)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.model) == (
        *usage,
        "tiny",
    )

    events = list(server.ask(n=3, stream=True, stream_options={"include_usage": True}, **WARM))
    assert streamed(events, 3) == expected
    assert events[0].choices[0].delta.role == "assistant"
    assert (events[-1].choices, events[-1].usage.total_tokens) == ([], sum(usage))
    assert events[-1].usage.prompt_tokens_details.cached_tokens == usage[0] - 1


def test_other_spellings_of_a_request(server, model):
    messages = [{"role": "system", "content": "the\nsky"}, *USER]
    expected = model.chat(messages, max_tokens=5, top_k=3, temperature=1, seed=1).text
    parts = [{"type": "text", "text": text} for text in ("the", "sky")]
    fields = {
        "max_completion_tokens": 5,
        "frequency_penalty": 0,
        "user": "u",
        "stop": None,
        "temperature": 1,
        "seed": 1,
    }
    reply = server.ask(
        messages=[{"role": "developer", "content": parts}, *USER], extra_body={"top_k": 3}, **fields
    )
    assert reply.choices[0].message.content == expected


def test_completions_and_logprobs(server, model):
    expected, create = (
        model.generate("the sky", logprobs=2, **WARM),
        server.client.completions.create,
    )
    for prompt in ("the sky", ["the sky"], model.tokenize("the sky")):
        choice = create(model="", prompt=prompt, logprobs=2, **WARM).choices[0]
        assert choice.text == expected.text
        assert choice.logprobs.token_logprobs == [own.logprob for own in expected.logprobs]
    assert streamed(create(model="", prompt="the sky", stream=True, **WARM)) == [
        (expected.text, "length")
    ]
    assert create(model="", prompt="the").usage.completion_tokens == 16

    expected = model.chat(USER, logprobs=2, **WARM).logprobs
    whole = server.ask(logprobs=True, top_logprobs=2, **WARM).choices[0].logprobs.content
    assert [[top.logprob for top in own.top_logprobs] for own in whole] == [
        [p for _, p in own.top] for own in expected
    ]
    events = server.ask(logprobs=True, top_logprobs=2, stream=True, **WARM)
    assert [
        own for e in events if e.choices[0].logprobs for own in e.choices[0].logprobs.content
    ] == whole


def test_response_formats(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "owner", "schema": SCHEMA}}
    for choice in server.ask(response_format=wanted, n=4, temperature=2, seed=0).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert (
        server.ask(response_format={"type": "json_object"}, max_tokens=3)
        .choices[0]
        .message.content[0]
        == "{"
    )


@pytest.mark.parametrize(
    "wanted",
    [
        {"type": "json_object", "schema": SCHEMA},
        {"type": "json_schema", "schema": SCHEMA},
        {"type": "json_object", "json_schema": {"schema": SCHEMA, "strict": True}},
    ],
)
def test_a_schema_is_enforced_wherever_it_is_given(server, wanted):
    reply = server.ask(response_format=wanted, temperature=2, seed=0)
    jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)


def test_a_seed_of_minus_one_is_random(server):
    def answers(seed):
        replies = [server.ask(max_tokens=16, temperature=99, seed=seed) for _ in range(4)]
        return {reply.choices[0].message.content for reply in replies}

    assert (len(answers(-1)) > 1, len(answers(-2))) == (True, 1)


def test_an_earlier_refusal_is_part_of_the_conversation(server, model):
    def history(**said):
        return [*USER, {"role": "assistant", **said}, *USER]

    usage = server.ask(messages=history(refusal="the END"), max_tokens=1).usage
    assert usage.prompt_tokens == len(model.tokenize(history(content="the END")))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stop": {"a": 1}}, "stop"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"messages": [USER[0] | {"images": ["AAAA"]}]}, "messages[0].images"),
        ({"messages": [{"role": "assistant", "prefix": True}]}, "messages[0].prefix"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "response_format.schema"),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, "response_format.value"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {}, "required": ["a"]},
                }
            },
            "response_format.json_schema.required",
        ),
        (
            {
                "tools": [{"function": {"name": "a", "input_schema": SCHEMA}}],
                "tool_choice": "required",
            },
            "tools[0].function.input_schema",
        ),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"logit_bias": {"5": 100}}, "logit_bias"),
        ({"mirostat": 2}, "mirostat"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "9"}, "max_tokens"),
        ({"n": 17}, "n"),
        ({"stream": "yes"}, "stream"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0]",
        ),
        ({"messages": [{"role": "user", "content": "0" * 600}]}, "messages"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}},
            "json_schema",
        ),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"tools": TOOLS}, "tools"),
    ],
)
def test_a_request_that_cannot_be_obeyed_is_refused_by_name(server, fields, param):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as refusal:
            server.ask(stream=stream, extra_body=fields)
        assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


def test_keys_routes_and_bodies(server):
    assert [own.id for own in server.client.models.list()] == [
        server.client.models.retrieve("tiny").id
    ]
    stranger = server.client.with_options(api_key="guess")
    for call in (stranger.models.list, lambda: stranger.completions.create(model="", prompt="a")):
        with pytest.raises(openai.AuthenticationError):
            call()
    with pytest.raises(openai.NotFoundError):
        server.client.embeddings.create(model="", input="a")
    lone = b'{"prompt": "\\ud800"}'
    bodies = {
        b"{": 400,
        b"[]": 400,
        b"\xff": 400,
        b"[" * 60_000: 400,
        lone: 400,
        b" " * 70_000: 413,
    }
    for body, status in bodies.items():
        connection = server.connect()
        connection.request("POST", "/v1/completions", body, {"Authorization": "Bearer sesame"})
        response = connection.getresponse()
        assert (response.status, "message" in json.load(response)["error"]) == (status, True)
        connection.close()


@pytest.mark.parametrize("template", [HERMES, GRANITE], ids=["hermes", "granite"])
def test_tools(tmp_path, template):
    opener = "<tool_call>" if template is HERMES else "<|tool_call|>"
    said = [f"\n{CALL}\n</tool_call>"] if template is HERMES else [f"[{CALL}]"]
    tokenizer = checkpoints.tokenizer("bytes")
    (tokenizer.add_special_tokens if template is GRANITE else tokenizer.add_tokens)([opener])
    tokenizer.add_tokens(said)
    script = [":", "H", "m", *map(tokenizer.token_to_id, [opener, *said]), "<|end|>"]
    folder = checkpoints.write_scripted(tmp_path, script, template=template)
    tokenizer.save(str(folder / "tokenizer.json"))
    model = powerinfer2.load(folder)
    with serving.serve(model.path) as server:
        choice = server.ask(tools=TOOLS).choices[0]
        [call] = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == ("Hm", "tool_calls")
        assert (call.function.name, json.loads(call.function.arguments)) == ("time", {"zone": "é"})
        with server.client.chat.completions.stream(model="", messages=USER, tools=TOOLS) as stream:
            message = stream.get_final_completion().choices[0].message
        assert (message.content, message.tool_calls[0].function.arguments) == (
            "Hm",
            call.function.arguments,
        )
        assert server.ask(tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None

        named = {"type": "function", "function": {"name": "adopt"}}
        for choice in server.ask(
            tools=TOOLS, tool_choice=named, n=3, temperature=99, seed=0
        ).choices:
            jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), SCHEMA)

        result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
        history = [*USER, {"role": "assistant", "tool_calls": [call.model_dump()]}, result]
        extra = {"chat_template_kwargs": {"note": "<|end|>"}}
        usage = server.ask(messages=history, tools=TOOLS, max_tokens=1, extra_body=extra).usage
    rendered = (
        f"user the sky<|end|>assistant <|tool_call|>[{CALL}]<|end|>tool_response noon<|end|>:"
    )
    if template is HERMES:  # The note stays text, and so has as many tokens as its misspelling.
        rendered = "adopt time <|end!><|turn|>user the sky<|end|><|turn|>assistant <tool_call>"
        rendered += '{"zone": "é"}</tool_call><|end|><|turn|>tool noon<|end|><|turn|>assistant:'
    assert usage.prompt_tokens == len(model.tokenize(rendered))


@pytest.mark.parametrize(
    ("granite", "text", "content", "calls"),
    [
        (False, f"So <tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "So", 2),
        (False, f"<tool_call>{CALL}</tool_call> and <tool_call>{CALL}</tool_call>", "and", 2),
        (False, f"<think>{DRAFT}</think>{DRAFT}", f"<think>{DRAFT}</think>", 1),
        (False, "a <tool b <tool_call>{broken", None, 0),
        (False, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>', None, 0),
        (False, "ends with <tool_ca", None, 0),
        (True, f"<|tool_call|>[{CALL}, {CALL}]", "", 2),
        (True, f" [{CALL}]", "", 1),
        (True, "[1] says so ", None, 0),
    ],
)
def test_calls_are_found_however_the_text_is_cut(granite, text, content, calls):
    for size in (1, 4, 7):
        finder = CallFinder(
            Toolbox(Convention(granite), TOOLS, {"time": {}}, forced=False, several=True)
        )
        spoken = "".join(finder.feed(text[i : i + size]) for i in range(0, len(text), size))
        rest, found = finder.finish()
        assert (spoken + rest, len(found)) == (text if content is None else content, calls)


def test_the_queue_is_limited_and_leaving_stops_the_work(slow_files):
    path, _ = slow_files
    # Its prompt would take many minutes.
    endless = json.dumps({"prompt": "0" * 29_000, "max_tokens": 900})
    with serving.serve(
        path, "--kernels", "scalar", "--context", 30_000, "--parallel", 1, "--max-queue", 1
    ) as server:
        connections = [server.connect(), server.connect()]
        for count, connection in enumerate(connections, 1):
            connection.request("POST", "/v1/completions", endless)
            server.wait_for(count)
        with pytest.raises(openai.RateLimitError):
            server.ask()
        for connection in reversed(connections):
            connection.close()
        server.wait_for(0)
        assert server.ask(max_tokens=2, timeout=60).usage.completion_tokens == 2

        assert "cannot listen" in cli("serve", path, "--port", server.port, status=1)[1]
        connections[0].request("POST", "/v1/completions", endless)
        server.wait_for(1)
        server.process.send_signal(signal.SIGINT)
        assert connections[0].getresponse().status == 503
        assert server.process.wait(30) == 130


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_storm_changes_no_answer_and_leaks_nothing(tmp_path, least_memory):
    path = powerinfer2.convert(checkpoints.write(tmp_path, checkpoints.STREAMED["moe"]))
    prompts = [f"{index} the sky " * (1 + index) for index in range(6)]
    with serving.serve(
        path, "--memory", least_memory(path, context=256), "--context", 256
    ) as server:
        serving.storm(server, 48, prompts, 16)
        memory, threads, files = server.usage()
        assert serving.storm(server, 300, prompts, 16) == 200
        after = server.usage()
    assert after[0] < memory + 2048
    # The client keeps up to eight connections open.
    assert (after[1], after[2] <= files + 8) == (threads, True)
