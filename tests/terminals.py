"""Runs `powerinfer2 run` in a pseudo-terminal of 40 columns, and reads what it has saved."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path

import pexpect

SUMMARY = r"\[(\d+) tokens, [\d.]+ tok/s, \d+ MiB\]"


def spawn(*arguments, **variables):
    command = ["-m", "powerinfer2", "run", *map(str, arguments)]
    environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull, "NO_COLOR": ""} | variables
    return pexpect.spawn(
        sys.executable, command, dimensions=(24, 40), env=environment, encoding="utf-8", timeout=60
    )


@contextlib.contextmanager
def chat(*arguments, status=0):
    """A terminal at the chat's first prompt. Its `greeting` has the words that came before."""
    with spawn(*arguments) as terminal:
        terminal.expect_exact("> ")
        greeting = re.sub(r"\x1b\[\S*", "", terminal.before)
        # Only a single word, such as a model's name, may be wider than the screen.
        assert all(len(line) <= 40 or " " not in line for line in greeting.splitlines())
        terminal.greeting = " ".join(greeting.split())
        yield terminal
        if terminal.isalive():
            terminal.sendeof()
        assert "Traceback" not in terminal.read()
    assert terminal.exitstatus == status


def say(terminal, keys):
    """Types a line, and gives the words that come before the next prompt."""
    terminal.sendline(keys)
    terminal.expect(r"\n(\x1b\[\?2004h)?> ")
    return " ".join(re.sub(r"\x1b\[\?2004.", "", terminal.before).split())


def saved_file(name):
    return Path(os.environ["POWERINFER2_DATA"]) / "conversations" / f"{name}.json"


def saved_messages(name):
    return json.loads(saved_file(name).read_bytes())["messages"]


def saved(name, role):
    """The contents of a named conversation's messages from one role."""
    return [message["content"] for message in saved_messages(name) if message["role"] == role]
