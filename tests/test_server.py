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

USER = [{"role": "user", "content": "the sky"}]
WARM = {"max_tokens": 12, "temperature": 1.0, "seed": 3}
TOOLS = [
    {"type": "function", "function": {"name": "adopt", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]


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


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"presence_penalty": -2, "frequency_penalty": -2}, None),
        ({"logit_bias": {"70": 100}}, {"logit_bias": {70: 100}}),
        ({"logit_bias": [[70, 99.5], [71, False]]}, {"logit_bias": {70: 99.5, 71: -100}}),
        ({"regex": "[a-f]{3}"}, None),
        ({"guided_regex": "[a-f]{3}"}, {"regex": "[a-f]{3}"}),
        ({"structured_outputs": {"choice": ["a.b", "(c)"]}}, {"regex": r"a\.b|\(c\)"}),
        ({"json_schema": SCHEMA, "stop": '"'}, {"json_schema": SCHEMA}),
        ({"guided_json": json.dumps(SCHEMA), "format": "json"}, {"json_schema": SCHEMA}),
        ({"n_predict": 3, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5}, {"max_tokens": 3}),
        ({"options": {"repeat_penalty": 9, "num_ctx": 9}}, {"repetition_penalty": 9}),
    ],
)
def test_a_field_does_what_its_option_does(server, model, fields, options):
    options = WARM | (options or fields)
    expected = model.chat(USER, **options).text
    assert expected != model.chat(USER, **WARM).text
    assert server.ask(extra_body=fields, **WARM).choices[0].message.content == expected
    reply = server.post("/v1/completions", prompt="the", **WARM | fields)[1]
    assert reply["choices"][0]["text"] == model.generate("the", **options).text


def test_the_last_message_can_be_continued(server, model):
    begun = {"role": "assistant", "content": "the sky"}
    expected = model.chat([*USER, begun], continue_final_message=True, **WARM)
    as_vllm = {"continue_final_message": True, "add_generation_prompt": False}
    for reply in (
        server.ask(messages=[*USER, begun], extra_body=as_vllm, **WARM),
        server.ask(messages=[*USER, begun | {"prefix": True}], **WARM),
    ):
        assert reply.choices[0].message.content == expected.content
        assert reply.usage.prompt_tokens == expected.stats.prompt_tokens


def test_each_prompt_of_a_list_gets_its_choices(server, model):
    prompts, create = ["the sky", model.tokenize("0 1 2"), "é"], server.client.completions.create
    answers = [answer for prompt in prompts for answer in model.sample(prompt, 2, **WARM)]
    expected = [(answer.text, answer.finish_reason) for answer in answers]
    reply = create(model="", prompt=prompts, n=2, **WARM)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == expected
    assert reply.usage.prompt_tokens == sum(answer.stats.prompt_tokens for answer in answers[::2])
    assert streamed(create(model="", prompt=prompts, n=2, stream=True, **WARM), 6) == expected
    for wrong in (["a"] * 257, ["a", []], ["a", 1], None):
        assert server.post("/v1/completions", prompt=wrong)[1]["error"]["param"] == "prompt"


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(server, model, max_tokens):
    prompts = [model.tokenize("the sky is é"), model.tokenize("0")[:1]]
    fields = {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": max_tokens}
    choices = server.post("/v1/completions", prompt=prompts, **fields)[1]["choices"]
    for ids, choice in zip(prompts, choices, strict=True):
        scores = choice["logprobs"]
        assert {len(column) for column in scores.values()} == {len(ids) + max_tokens}
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        for position, expected in enumerate(model.prompt_logprobs(ids), 1):
            assert scores["token_logprobs"][position] == expected.logprob
            [best] = model.generate(ids[:position], max_tokens=1, logprobs=1).logprobs[0].top
            assert [*scores["top_logprobs"][position].values()] == pytest.approx(
                [best[1]], abs=1e-4
            )


def test_echo_repeats_the_text_as_it_was_sent(server, model):
    prompt = "the é sky"
    fields = {"model": "", "prompt": prompt, "echo": True, **WARM}
    expected = prompt + model.generate(prompt, **WARM).text
    assert streamed(server.client.completions.create(stream=True, **fields))[0][0] == expected
    [choice] = server.client.completions.create(logprobs=0, **fields).choices
    assert choice.text == expected
    assert choice.logprobs.text_offset[len(model.tokenize(prompt))] == len(prompt)


def test_timings(server, model):
    fields = {"messages": USER, "stream": True, **WARM}
    events = server.post("/v1/chat/completions", timings_per_token=True, **fields)[1]
    assert all("timings" in event for event in events)
    *earlier, last = server.post("/v1/chat/completions", **fields)[1]
    assert not any("timings" in event for event in earlier)
    for timings in (last["timings"], server.ask(**WARM).timings):
        counts = (timings["prompt_n"], timings["cache_n"], timings["predicted_n"])
        assert counts == (1, len(model.tokenize(USER)) - 1, 12)
        assert min(timings["memory_bytes"], timings["memory_ceiling_bytes"]) > 1 << 20
        assert timings["predicted_per_second"] > 0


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
        ({"messages": [{"role": "assistant", "prefix": True}, *USER]}, "messages[0].prefix"),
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
        ({"presence_penalty": 2.5}, "presence_penalty"),
        ({"logit_bias": {"five": 100}}, "logit_bias"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"regex": "("}, "regex"),
        ({"guided_regex": "a", "guided_json": SCHEMA}, "response_format"),
        ({"reasoning_effort": "lots"}, "reasoning_effort"),
        ({"reasoning": {"max_tokens": 9}}, "reasoning.max_tokens"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"options": {"typical_p": 0.5}}, "typical_p"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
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
    assert server.fetch(method="GET", route="/").text.startswith("<!")  # The page needs no key.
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
def test_a_storm_changes_no_answer_and_leaks_nothing(tmp_path, least_with_trunk):
    path = powerinfer2.convert(checkpoints.write(tmp_path, checkpoints.STREAMED["moe"]))
    prompts = [f"{index} the sky " * (1 + index) for index in range(6)]
    with serving.serve(
        path, "--memory", least_with_trunk(path, context=256), "--context", 256
    ) as server:
        serving.storm(server, 48, prompts, 16)
        memory, threads, files = server.usage()
        assert serving.storm(server, 300, prompts, 16) == 200
        after = server.usage()
    assert after[0] < memory + 2048
    # The client keeps up to eight connections open.
    assert (after[1], after[2] <= files + 8) == (threads, True)
