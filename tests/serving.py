"""Starts `powerinfer2 serve` on loopback, and storms it."""

import contextlib
import json
import random
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import anthropic
import openai


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    client: openai.OpenAI
    greeting: str

    def anthropic(self, **keys):
        return anthropic.Anthropic(
            base_url=f"http://127.0.0.1:{self.port}",
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
            **keys or {"api_key": self.client.api_key},
        )

    def connect(self):
        return HTTPConnection("127.0.0.1", self.port, timeout=60)

    def send(self, data=b""):
        """A bare socket, on which `data` has been sent."""
        own = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        own.sendall(data)
        return own

    def fetch(self, body=None, headers=(), method="POST", route="/v1/completions"):
        """The response, with its body read into `text`."""
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, route, body, dict(headers))
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def post(self, route, **fields):
        """The status, and the reply's JSON or the list of its events."""
        key = {"Authorization": f"Bearer {self.client.api_key}"}
        response = self.fetch(json.dumps(fields), key, route=route)
        if response.getheader("content-type") != "text/event-stream":
            return response.status, json.loads(response.text)
        events = re.findall(r"^data: (\{.*)$", response.text, re.MULTILINE)
        return response.status, list(map(json.loads, events))

    def ask(self, text="the sky", **fields):
        fields = {"messages": [{"role": "user", "content": text}], "model": "any"} | fields
        return self.client.chat.completions.create(**fields)

    def wait_for(self, requests):
        deadline = time.monotonic() + 60
        while (
            self.client.get(f"http://127.0.0.1:{self.port}/health", cast_to=object)["requests"]
            != requests
        ):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def usage(self):
        """The server's resident KiB, threads and open files, once all clients have left."""
        self.wait_for(0)
        time.sleep(0.3)
        own = Path(f"/proc/{self.process.pid}")
        status = dict(re.findall(r"(VmRSS|Threads):\s*(\d+)", (own / "status").read_text()))
        return int(status["VmRSS"]), int(status["Threads"]), len(list((own / "fd").iterdir()))


def completion(**fields):
    return json.dumps({"prompt": "the sky", "max_tokens": 1} | fields).encode()


def raw_request(body):
    head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
    return head % len(body) + body


@contextlib.contextmanager
def serve(model, *flags, key="none", program=("-m", "powerinfer2"), logs=False):
    """Without `logs`, it logs no requests, so that its stderr holds only what has gone wrong."""
    flags = flags if logs else (*flags, "--quiet")
    command = [sys.executable, *program, "serve", model, "--port", 0, *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "Serving" in line)
            url, port = re.search(r"http://127\.0\.0\.1:(\d+)/v1", line).group(0, 1)
            http = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(
                base_url=url, api_key=key, max_retries=0, http_client=http
            ) as client:
                yield Server(process, int(port), client, line)
        finally:
            process.terminate()
            errors = process.communicate(timeout=30)[1]
    assert "Traceback" not in errors, errors


def storm(server, requests, prompts, tokens):
    """From 8 clients, and every third leaves in mid-answer. Returns how many were completed."""
    options = {"temperature": 0, "max_tokens": tokens}
    expected = {text: server.ask(text, **options).choices[0].message.content for text in prompts}

    def visit(index):
        draw = random.Random(index)
        text, pieces = draw.choice(prompts), []
        if index % 3 == 1:
            assert server.ask(text, **options).choices[0].message.content == expected[text]
            return True
        with server.ask(text, stream=True, **options) as stream:
            for event in stream:
                pieces.append(event.choices[0].delta.content or "")
                if index % 3 == 0 and len(pieces) > draw.randrange(1, 4):
                    return False
        assert "".join(pieces) == expected[text]
        return True

    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(visit, range(requests)))
