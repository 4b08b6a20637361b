"""A client written for release 0.1.0, which uses every flag, route and field of the server."""

import json
import re
import shlex
import subprocess
import sys
from http.client import HTTPConnection

import powerinfer2

from .use_command_line import limits
from .use_library import MESSAGES, PROMPT, SCHEMA, TOOL

KEY = "a-key"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SAMPLING = {"max_tokens": 6, "temperature": 0.9, "top_p": 0.95, "top_k": 50, "min_p": 0.01}
SAMPLING |= {"repetition_penalty": 1.1, "seed": 3, "stop": ["never said"]}
IGNORED = {
    **dict.fromkeys(("model", "user", "safety_identifier", "prompt_cache_key"), "any"),
    **{"metadata": {"a": "b"}, "store": False, "service_tier": "auto"},
    **{"prompt_cache_retention": "24h", "prompt_cache_options": {}},
    "prediction": {"type": "content", "content": "blue"},
}
NEUTRAL = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "modalities": ["text"]}
NEUTRAL |= {"echo": False, "suffix": "", "best_of": 1}


class Client:
    def __init__(self, port):
        self._port = port

    def request(self, route, body=None, *, status=200, key=KEY):
        """The reply's JSON, or for a stream the list of its events."""
        connection = HTTPConnection("127.0.0.1", self._port, timeout=120)
        headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
        connection.request("POST" if body else "GET", route, body and json.dumps(body), headers)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        assert response.status == status, text
        if not response.getheader("content-type").startswith("text/event-stream"):
            return json.loads(text)
        *events, done = re.findall(r"^data: (.*)$", text, re.MULTILINE)
        assert done == "[DONE]"
        return list(map(json.loads, events))

    def choice(self, messages=MESSAGES, **fields):
        return self.request(CHAT, {"messages": messages, **fields})["choices"][0]


def describe(client):
    health = client.request("/health", key="none is needed")
    assert (health["status"], health["requests"]) == ("ok", 0)
    listing = client.request("/v1/models")
    assert (listing["object"], listing["data"]) == ("list", [client.request("/v1/models/a/name")])
    (own,) = listing["data"]
    assert (own["id"], own["object"], own["max_model_len"]) == ("a/name", "model", 512)
    assert (own["owned_by"], type(own["created"])) == ("powerinfer2", int)


def chat(client, model):
    expected = model.sample(MESSAGES, 2, logprobs=2, **SAMPLING)
    body = {"messages": MESSAGES, "n": 2, "logprobs": True, "top_logprobs": 2}
    reply = client.request(CHAT, body | SAMPLING | IGNORED | NEUTRAL)
    assert (reply["object"], reply["model"]) == ("chat.completion", "a/name")
    assert (type(reply["id"]), type(reply["created"])) == (str, int)
    for index, (choice, answer) in enumerate(zip(reply["choices"], expected, strict=True)):
        assert (choice["index"], choice["finish_reason"]) == (index, answer.finish_reason)
        message = {"role": "assistant", "content": answer.text, "refusal": None}
        assert message.items() <= choice["message"].items()
        scores = choice["logprobs"]["content"]
        assert [own["logprob"] for own in scores] == [own.logprob for own in answer.logprobs]
        assert {"token", "logprob", "bytes"} <= set(scores[0]) & set(scores[0]["top_logprobs"][1])
    usage, prompt = reply["usage"], len(model.tokenize(MESSAGES))
    assert usage["completion_tokens"] == sum(len(answer.tokens) for answer in expected)
    assert usage["total_tokens"] - usage["completion_tokens"] == usage["prompt_tokens"] == prompt

    streaming = {"messages": MESSAGES, "stream": True, "stream_options": {"include_usage": True}}
    *events, last = client.request(CHAT, streaming | SAMPLING)
    deltas = [event["choices"][0]["delta"] for event in events]
    assert (events[0]["object"], deltas[0]["role"]) == ("chat.completion.chunk", "assistant")
    assert "".join(delta.get("content", "") for delta in deltas) == expected[0].text
    assert events[-1]["choices"][0]["finish_reason"] == expected[0].finish_reason
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == prompt - 1

    parts = [{"role": "developer", "name": "a", "content": [{"type": "text", "text": PROMPT}]}]
    variables = {"chat_template_kwargs": {"greeting": "hello"}}
    choice = client.choice(parts, max_completion_tokens=3, top_k=-1, temperature=0, **variables)
    system = [{"role": "system", "content": PROMPT}]
    assert choice["message"]["content"] == model.chat(system, max_tokens=3, **variables).text


def complete(client, model):
    expected = model.generate(PROMPT, logprobs=1, **SAMPLING)
    for prompt in (PROMPT, [PROMPT], model.tokenize(PROMPT), [model.tokenize(PROMPT)]):
        reply = client.request(COMPLETIONS, {"prompt": prompt, "logprobs": 1} | SAMPLING)
        (choice,) = reply["choices"]
        assert (reply["object"], choice["text"]) == ("text_completion", expected.text)
    scores = choice["logprobs"]
    assert scores["token_logprobs"] == [own.logprob for own in expected.logprobs]
    assert len(scores["tokens"]) == len(scores["top_logprobs"]) == len(scores["text_offset"]) == 6
    events = client.request(COMPLETIONS, {"prompt": PROMPT, "stream": True})
    text = "".join(event["choices"][0]["text"] for event in events)
    assert text == model.generate(PROMPT, max_tokens=16).text


def constrain(client):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": SCHEMA}}
    content = client.choice(response_format=schema, max_tokens=-1)["message"]["content"]
    assert set(json.loads(content)) == {"sky"}
    choice = client.choice(response_format={"type": "json_object"}, max_tokens=40)
    assert choice["message"]["content"].lstrip().startswith("{")
    plain = client.choice(max_tokens=3)
    assert client.choice(max_tokens=3, response_format={"type": "text"}) == plain
    assert client.choice(max_tokens=3, tools=[TOOL], tool_choice="none") == plain


def call_tools(client):
    for forced in ("required", {"type": "function", "function": {"name": "look"}}):
        choice = client.choice(tools=[TOOL], tool_choice=forced, parallel_tool_calls=False)
        (call,) = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], call["type"]) == ("tool_calls", "function")
        assert call["function"]["name"] == "look"
        assert set(json.loads(call["function"]["arguments"])) == {"sky"}
    history = [
        choice["message"] | {"reasoning_content": "hm"},
        {"role": "tool", "tool_call_id": call["id"], "content": "blue"},
    ]
    choice = client.choice(history, tools=[TOOL], tool_choice="auto", max_tokens=1)
    assert choice["finish_reason"] == "length"


def be_refused(client):
    def error(status, route, body=None, key=KEY):
        found = client.request(route, body, status=status, key=key)["error"]
        assert found["message"]
        return found["type"], found["param"], found["code"]

    invalid = "invalid_request_error"
    assert error(401, "/v1/models", key="x") == ("authentication_error", None, "invalid_api_key")
    assert error(404, "/v1/models/other") == (invalid, "model", "model_not_found")
    unknown = {"prompt": PROMPT, "mystery": 1}
    assert error(400, COMPLETIONS, unknown) == (invalid, "mystery", "unsupported_parameter")
    assert error(400, COMPLETIONS, {"prompt": "0" * 600})[2] == "context_length_exceeded"
    assert error(413, COMPLETIONS, {"prompt": "0" * 9000})[0] == invalid


def run(dense):
    serving = (
        f"--host 127.0.0.1 --port 0 --api-key {KEY} --name a/name --max-body 8KiB --max-queue 2"
    )
    program = [sys.executable, "-m", "powerinfer2", "serve"]
    program += shlex.split(f"{limits(dense)} --speculate {serving}")
    with (
        powerinfer2.load("example/dense", weights="q8", revision="refs/pr/1") as model,
        subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as server,
    ):
        try:
            addresses = (re.search(r"http://127\.0\.0\.1:(\d+)/v1", line) for line in server.stderr)
            client = Client(int(next(filter(None, addresses))[1]))
            describe(client)
            chat(client, model)
            complete(client, model)
            constrain(client)
            call_tools(client)
            be_refused(client)
        finally:
            server.terminate()
