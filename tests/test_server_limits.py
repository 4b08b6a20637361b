"""The server's memory, its slow clients, and its end."""

import contextlib
import json
import re
import select
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import checkpoints
import pytest
import serving
from serving import completion, raw_request

import powerinfer2
from powerinfer2._server import anthropic_requests, bodies, requests, responses_requests

MIB = 1 << 20
EVERY_SCORE = {"n": 16, "logprobs": 20, "temperature": 1, "seed": 0}
# A request for 4,242 tokens keeps its thread in a call that cannot be cancelled.
STUCK = """
import sys, threading
from powerinfer2 import Model, cli

def stream(self, prompt, stream=Model.stream, **options):
    if options["max_tokens"] == 4242:
        print("stuck", file=sys.stderr, flush=True)
        threading.Event().wait()
    yield from stream(self, prompt, **options)

Model.stream = stream
sys.exit(cli.main())
"""


@pytest.fixture(scope="module")
def frugal(tiny_file, least_memory):
    """A server to which the model spares nothing."""
    least = least_memory(tiny_file, context=512)
    with serving.serve(tiny_file, "--memory", least, "--context", 512) as own:
        yield own


def everything(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while part := connection.recv(1 << 16):
            received += part
    return received


def chat_body(content="a", **fields):
    return json.dumps({"messages": [{"role": "user", "content": content}]} | fields).encode()


def repeated(item):
    return chat_body()[:-1] + b', "metadata": [%s]}' % b",".join([item] * 9000)


def call_with(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return chat_body(messages=[{"role": "assistant", "tool_calls": [call]}])


COSTLY_BODIES = {
    "lists": repeated(b"[]"),
    "nested lists": repeated(b"[[[[[[[[0]]]]]]]]"),
    "objects": repeated(b'{"":{"":{}}}'),
    "numbers": repeated(b"1e9"),
    "strings": repeated(b'"ab"'),
    "keys": chat_body(metadata={f"{index:x}": 0 for index in range(11_000)}),
    "text": chat_body("a\n" + "x" * 99_999),
    "an escaped emoji": chat_body("x" * 99_999 + "\N{SNOWMAN}\N{GRINNING FACE}"),
    "an emoji": chat_body("\n" + "x" * 99_999 + "?").replace(b"?", "\N{GRINNING FACE}".encode()),
    "UTF-16": repeated(b"{}").decode().encode("utf-16"),
    "parts": chat_body([{"type": "text", "text": "x" * 50_000 + "\N{GRINNING FACE}"}] * 2),
    "messages": chat_body(messages=[{"role": "user", "content": ""}] * 3000),
    "arguments": call_with(json.dumps([[[]]] * 9000)),
    "escaped arguments": call_with(f"[{'(())+' * 9000}0]")
    .replace(b"(", rb"\u005b")
    .replace(b")", rb"\u005d")
    .replace(b"+", rb"\u002c"),
    "a schema": chat_body(response_format={"type": "json_object", "schema": {"enum": [0] * 9000}}),
    "tools": chat_body(
        tools=[{"function": {"name": f"{index}"}} for index in range(3000)], tool_choice="required"
    ),
}
NAMED = [{"name": f"{index}"} for index in range(2000)]
TURNS = [{"role": role, "content": ""} for role in ("user", "assistant")] * 1000
NAMESPACE = {"type": "namespace", "name": "\N{GRINNING FACE}" * 128}
NAMESPACE["tools"] = [tool | {"type": "custom"} for tool in NAMED]
COSTLY_REQUESTS = {name: (requests.chat, body) for name, body in COSTLY_BODIES.items()} | {
    "prompts": (requests.completion, completion(prompt=[[300]] * 256)),
    "biases": (requests.chat, chat_body(logit_bias=dict.fromkeys(range(9000), 0))),
    "choices": (requests.chat, chat_body(guided_choice=["." * 9] * 1800)),
    "items": (responses_requests.read, json.dumps({"input": TURNS}).encode()),
    "instructions": (
        responses_requests.read,
        json.dumps({"input": "a", "instructions": "x\n" * 50_000}).encode(),
    ),
    "a namespace": (
        responses_requests.read,
        json.dumps({"input": "a", "tools": [NAMESPACE]}).encode(),
    ),
    "blocks": (anthropic_requests.read, chat_body(messages=TURNS)),
    "system blocks": (
        anthropic_requests.read,
        chat_body(system=[{"type": "text", "text": "x" * 50_000}] * 2),
    ),
    "Anthropic's tools": (anthropic_requests.read, chat_body(tools=NAMED)),
}


@pytest.mark.parametrize("name", COSTLY_REQUESTS)
def test_a_parse_takes_no_more_than_was_foreseen(name):
    read, body = COSTLY_REQUESTS[name]
    tracemalloc.start()
    try:
        read(bodies.parse(body), requests.Served(can_call_tools=True))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= bodies.parsed_bytes(body) <= bodies.MOST_PARSED_BYTES_PER_BYTE * len(body)


def test_the_least_memory_answers_ordinary_requests_and_refuses_the_rest(frugal, model):
    whole = json.loads(frugal.fetch(completion(max_tokens=200, **EVERY_SCORE)).text)
    expected = model.generate("the sky", max_tokens=200, logprobs=20, temperature=1, seed=15)
    last = whole["choices"][15]
    assert last["text"] == expected.text
    assert last["logprobs"]["token_logprobs"] == [own.logprob for own in expected.logprobs]

    def refusal(body):
        response = frugal.fetch(body, {"Connection": "close"})
        assert "--request-memory" in response.text
        return response.status, json.loads(response.text)["error"]["param"]

    assert refusal(completion(max_tokens=500, **EVERY_SCORE)) == (400, "max_tokens")
    assert refusal(completion(prompt=["0" * 400] * 16, echo=True, logprobs=20)) == (400, "prompt")
    # The choices share one copy of the stop strings.
    assert frugal.fetch(completion(n=16, max_tokens=1, stop=["x" * 4000] * 14)).status == 200
    assert refusal(completion(user="x" * (MIB - 99))) == (413, None)
    assert refusal(completion(metadata=[[]] * 9000)) == (413, None)


def test_ample_memory_accepts_all_that_the_limits_allow(tiny_file):
    with serving.serve(tiny_file, "--memory", "1GiB") as server:
        requests = [raw_request(completion(user="x" * (MIB - 99)))] * 16
        requests.append(raw_request(completion(metadata=[{}] * 250_000)))
        # The server holds all of the bodies at once, as each lacks its last byte.
        connections = [server.send(request[:-1]) for request in requests]
        for connection in connections:
            connection.sendall(b"}")
        for connection in connections:
            with connection:
                assert connection.recv(12) == b"HTTP/1.1 200"
        with server.send(raw_request(completion(max_tokens=-1, stream=True, **EVERY_SCORE))) as own:
            assert own.recv(12) == b"HTTP/1.1 200"


def test_stated_limits_of_a_request(frugal):
    def nested(depth):
        return completion()[:-1] + b', "metadata": %s%s}' % (b"[" * depth, b"]" * depth)

    assert frugal.fetch(nested(511)).status == 200
    assert "nested more than 512" in frugal.fetch(nested(512)).text
    assert len(frugal.fetch(completion(**{"k" * 50_000: 1})).text) < 5000
    assert frugal.fetch(completion(), {"Cookie": "x" * 30_000}).status == 200
    for headers in (b"cookie: %s\r\n" % (b"x" * 40_000), b"a: b\r\n" * 101):
        with frugal.send(b"GET /health HTTP/1.1\r\nhost: localhost\r\n%s\r\n" % headers) as own:
            assert everything(own).startswith(b"HTTP/1.1 431")


def test_pipelined_requests_are_all_answered(frugal):
    last = b"GET /health HTTP/1.0\r\n\r\n"
    with frugal.send() as own, ThreadPoolExecutor(1) as thread:
        thread.submit(own.sendall, raw_request(completion(user="x" * 3000)) * 40 + last)
        assert everything(own).count(b"HTTP/1.1 200") == 41


@pytest.mark.parametrize("sent", [0, 30, -1], ids=["nothing", "some headers", "most of a body"])
def test_stalled_connections_lock_nobody_out(frugal, sent):
    with contextlib.ExitStack() as stalled:
        for _ in range(280):
            stalled.enter_context(frugal.send(raw_request(completion())[:sent]))
        assert frugal.ask(max_tokens=1).usage.completion_tokens == 1


def test_unread_replies_give_way_to_other_requests(frugal):
    unread = raw_request(completion(max_tokens=200, stream=True, **EVERY_SCORE))
    with frugal.send(unread) as own:
        own.recv(1)
        patient = frugal.client.with_options(max_retries=60)
        assert patient.completions.create(model="", prompt="the", max_tokens=1).choices
        assert b"[DONE]" not in everything(own)


def test_every_wait_for_a_client_ends(tiny_file):
    request = raw_request(completion(max_tokens=200, **EVERY_SCORE))
    with serving.serve(tiny_file, "--client-timeout", 2) as server:
        silent, head, body, unread = (server.send(request[:end]) for end in (0, 30, -1, None))
        with silent, head, body, unread:
            assert everything(silent) == b""
            assert everything(head).startswith(b"HTTP/1.1 408")
            assert everything(body).startswith(b"HTTP/1.1 408")
            hangups = select.poll()
            hangups.register(unread, select.POLLHUP)
            assert hangups.poll(120_000)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_a_signal_ends_a_server_whose_model_is_stuck(tiny_file, sent, status):
    with serving.serve(tiny_file, "--client-timeout", 999, program=("-c", STUCK)) as server:
        stuck = raw_request(completion(max_tokens=4242))
        with server.send(stuck[:-1]), server.send(stuck) as waiting:
            assert server.process.stderr.readline() == "stuck\n"
            server.process.send_signal(sent)
            assert server.process.wait(60) == status
            assert everything(waiting).startswith(b"HTTP/1.1 503")


def test_the_models_name_is_printed_as_text(tiny_file):
    with serving.serve(tiny_file, "--name", "a\x1b]0;title\x07") as server:
        assert server.greeting.rstrip("\n").isprintable()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_extreme_requests_stay_inside_the_ceiling(tmp_path, least_memory, python):
    path = powerinfer2.convert(checkpoints.write(tmp_path, checkpoints.STREAMED["moe"]))
    ceiling = least_memory(path, context=256) + 24 * MIB
    script = Path(__file__).parents[1] / "benches/stress/server.py"
    command = [sys.executable, script, path, "--requests", 40, "--without", "largest_reply"]
    command += ["--memory", ceiling, "--context", 256, "--request-memory", "8MiB"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    status = python("import powerinfer2.cli; print(open('/proc/self/status').read())")
    before = int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10
    assert float(re.search(r"Peak resident: ([\d.]+)", done.stdout)[1]) * MIB - before <= ceiling
