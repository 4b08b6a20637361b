"""Requests that run together: their answers, their conversations, and their memory."""

import ast
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import checkpoints
import pytest
import serving
from serving import completion, raw_request

import powerinfer2
from powerinfer2._server import claims, requests
from powerinfer2._server.turn import Claim, Turn

MIB = 1 << 20
PACKAGE = Path(powerinfer2.__file__).parent
ENDLESS = {"prompt": "0" * 20_000, "stream": True}
"""A request whose prompt takes `slow_server` many minutes."""
NO_FIRST_THREAD = """
import sys, threading
from powerinfer2 import cli

def start(self, start=threading.Thread.start):
    if self.name.startswith("pi2-answer"):
        threading.Thread.start = start
        raise RuntimeError("can't start new thread")
    start(self)

threading.Thread.start = start
sys.exit(cli.main())
"""


@pytest.fixture(scope="module")
def server(tiny_file):
    with serving.serve(tiny_file) as started:
        yield started


@pytest.fixture(scope="module")
def slow_server(slow_files):
    """A server whose `turn` share is 4 MiB."""
    path, plan = slow_files
    flags = ["--plan", plan, "--kernels", "scalar", "--request-memory", "8MiB"]
    with serving.serve(path, *flags, "--parallel", 3, "--max-queue", 1) as started:
        yield started


@contextlib.contextmanager
def running(server, **fields):
    """An endless request that the model has accepted. Leaving the block cancels it."""
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/v1/completions", completion(**ENDLESS | fields))
        with connection.getresponse() as response:
            assert response.status == 200
            yield


def with_schema(text):
    return {"response_format": {"type": "json_object", "schema": {"const": text}}, "max_tokens": 9}


def test_the_server_uses_only_the_public_api():
    private = []
    for path in [*(PACKAGE / "_server").glob("*.py"), PACKAGE / "cli/serve.py"]:
        is_command = path.parent.name == "cli"
        # The command checks its flags as the other commands do, and starts the server.
        allowed = {*powerinfer2.__all__, *(("_arguments", "_server") if is_command else ())}
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level > 1:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                found = [name for name in names if name.partition(".")[0] not in allowed]
            elif isinstance(node, ast.Import | ast.ImportFrom):
                found = [ast.unparse(node)] * ("powerinfer2" in ast.unparse(node))
            elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                is_fine = ast.unparse(node.value) in ("self", "super()", "os")
                found = [] if is_fine else [ast.unparse(node)]
            else:
                found = []
            private += [f"{path.name}: {name}" for name in found]
    assert private == []


def test_concurrent_requests_get_the_answers_that_they_would_alone(server, model):
    def options(index):
        return {"max_tokens": 30 + index, "temperature": 1.0, "seed": index, "n": 1 + index % 2}

    def ask(index):
        reply = server.ask(f"{index % 5} the sky", logprobs=True, **options(index))
        return [
            (choice.message.content, [score.logprob for score in choice.logprobs.content])
            for choice in reply.choices
        ]

    def alone(index):
        messages = [{"role": "user", "content": f"{index % 5} the sky"}]
        return [
            (answer.text, [score.logprob for score in answer.logprobs])
            for answer in model.sample(messages, logprobs=0, **options(index))
        ]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == list(map(alone, range(12)))


def test_interleaved_conversations_each_reuse_their_previous_turn(server):
    conversations = [[{"role": "user", "content": digit * 60}] for digit in "123"]
    previous = [None] * 3
    for _ in range(3):
        for index, messages in enumerate(conversations):
            reply = server.ask(messages=messages, max_tokens=2, temperature=0)
            if previous[index]:
                assert reply.usage.prompt_tokens_details.cached_tokens >= 0.95 * previous[index]
            previous[index] = reply.usage.total_tokens
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            messages.append({"role": "user", "content": "?"})


def test_a_long_prompt_does_not_stop_other_requests(slow_server):
    alone = slow_server.ask(max_tokens=4).choices[0].message.content
    with running(slow_server):
        for _ in range(2):
            assert slow_server.ask(max_tokens=4).choices[0].message.content == alone
        slow_server.wait_for(1)
    slow_server.wait_for(0)


def test_the_queue_holds_what_parallel_does_not(slow_server):
    with running(slow_server), running(slow_server), running(slow_server):
        queued = slow_server.send(raw_request(completion()))
        slow_server.wait_for(4)
        assert "queue_full" in slow_server.fetch(completion()).text
    with queued:
        assert queued.recv(12) == b"HTTP/1.1 200"
    slow_server.wait_for(0)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"user": "x" * 800_000}, {"user": "x" * 800_000}),
        ({"logprobs": 20, "max_tokens": 9000}, {"logprobs": 20, "max_tokens": 9000, "stop": "a"}),
        (with_schema("a"), with_schema("b")),
        ({"regex": "a"}, {"regex": "b"}),
    ],
    ids=["bodies", "replies", "schemas", "patterns"],
)
def test_a_request_that_does_not_fit_beside_another_waits_for_it(slow_server, first, second):
    with running(slow_server, **first):
        # The reply to a stream begins as soon as the model has accepted its request.
        waiting = slow_server.send(raw_request(completion(stream=True, **second)))
        slow_server.wait_for(2)
        waiting.settimeout(0.3)
        with pytest.raises(TimeoutError):
            waiting.recv(1)
    with waiting:
        waiting.settimeout(60)
        assert waiting.recv(12) == b"HTTP/1.1 200"
    slow_server.wait_for(0)


def test_requests_with_one_schema_run_together(slow_server):
    with running(slow_server, **with_schema("a")):
        reply = json.loads(slow_server.fetch(completion(**with_schema("a"))).text)
        assert reply["choices"][0]["text"] == '"a"'
    slow_server.wait_for(0)


def test_a_request_that_gets_no_thread_is_refused(tiny_file):
    with serving.serve(tiny_file, program=("-c", NO_FIRST_THREAD)) as server:
        assert [server.fetch(completion()).status for _ in range(2)] == [503, 200]


def test_what_the_models_workspace_does_not_cover_comes_out_of_the_turn():
    turn = Turn(40 * MIB, context=512)
    assert turn.grant("encoding", Claim(0, encoding_bytes=50 * MIB))
    turn.release("encoding")
    assert turn.grant("first", Claim(MIB, b"a"))
    assert not turn.grant("encoding", Claim(0, encoding_bytes=50 * MIB))
    assert turn.grant("second", Claim(MIB, b"b"))
    assert not turn.grant("third", Claim(0, b"c"))
    assert turn.grant("third", Claim(0, b"a"))


def test_tools_need_the_room_of_a_grammar():
    def digest(*names, **fields):
        body = {"messages": [], "tools": [{"function": {"name": name}} for name in names]} | fields
        request = requests.chat(body, requests.Served(can_call_tools=True))
        return claims.grammar_digest(request, powerinfer2.Prompt([0]))

    assert digest() is digest("a", tool_choice="none") is None
    assert digest("a") == digest("a", temperature=1)
    others = [digest("b"), digest("a", tool_choice="required"), digest("a", json_schema={})]
    assert len({None, digest("a"), *others}) == 5


def test_a_reply_of_long_tokens_grows_until_it_fills_the_turn(tmp_path):
    tokenizer, word = checkpoints.tokenizer("bytes"), "w" * 2000
    tokenizer.add_tokens([word])
    folder = checkpoints.write_scripted(tmp_path, ["x", *[tokenizer.token_to_id(word)] * 2])
    tokenizer.save(str(folder / "tokenizer.json"))
    with serving.serve(powerinfer2.convert(folder), "--request-memory", "2MiB") as server:
        reply = json.loads(server.fetch(completion(prompt="x", max_tokens=60)).text)
        assert reply["choices"][0]["text"] == word * 60
        # Each would fill the turn, so none may wait for another for ever.
        with ThreadPoolExecutor(3) as pool:
            for response in pool.map(server.fetch, [completion(prompt="x", max_tokens=200)] * 3):
                assert (response.status, "outgrown" in response.text) == (400, True)
