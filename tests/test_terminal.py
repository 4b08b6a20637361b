"""The chat, in a pseudo-terminal of 40 columns."""

import contextlib
import os
import re
import sys

import checkpoints
import pexpect
import pytest

import powerinfer2

SUMMARY = r"\[(\d+) tokens, [\d.]+ tok/s, \d+ MiB\]"


@contextlib.contextmanager
def chat(*arguments):
    command = ["-m", "powerinfer2", "run", *map(str, arguments)]
    environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
    with pexpect.spawn(
        sys.executable, command, dimensions=(24, 40), env=environment, encoding="utf-8", timeout=60
    ) as own:
        own.expect_exact("> ")
        assert max(map(len, re.sub(r"\x1b\[\S*", "", own.before).splitlines())) <= 40
        yield own
        own.sendeof()
        assert "Traceback" not in own.read()
    assert own.exitstatus == 0


def say(terminal, keys):
    terminal.sendline(keys)
    terminal.expect(r"\n(\x1b\[\?2004h)?> ")
    return " ".join(re.sub(r"\x1b\[\?2004.", "", terminal.before).split())


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    script = [":", "O", "K", "<|end|>"]
    return powerinfer2.convert(
        checkpoints.write_scripted(tmp_path_factory.mktemp("parrot"), script)
    )


def test_it_remembers_edits_and_forgets(tiny_file, model):
    options = {"json_schema": {"type": "string", "pattern": "^[a-z]{12}$"}}
    flags = ("--system", "blue", "--json-schema", str(options["json_schema"]).replace("'", '"'))
    messages = [{"role": "system", "content": "blue"}, {"role": "user", "content": "the sky"}]
    first = model.chat(messages, **options).text
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "is\nblue"}]
    second = model.chat(messages, **options).text
    assert first != second
    with chat(tiny_file, *flags) as terminal:
        # The left arrow, and then a letter that was missing.
        assert re.search(f"{first} {SUMMARY}", say(terminal, "the sy\x1b[Dk"))
        terminal.sendline("is\\")
        assert second in say(terminal, "blue")
        assert "forgotten" in say(terminal, "/clear")
        assert first in say(terminal, "the sky")


def test_a_full_context_drops_the_oldest_turns(parrot):
    with chat(parrot, "--context", 128) as terminal:
        assert "but the context holds 128" in say(terminal, "0" * 130)
        screens = [say(terminal, "0123456789") for _ in range(8)]
    assert all("OK" in screen for screen in screens)
    assert "dropped" not in screens[0] + screens[1]
    assert "The context is full: dropped the oldest" in "".join(screens)


def test_ctrl_c_stops_only_the_answer(tmp_path):
    config = {"max_position_embeddings": 50_000}
    path = powerinfer2.convert(checkpoints.write_scripted(tmp_path, [":", "z", "z"], config=config))
    with chat(path, "--context", 50_000, "--kernels", "scalar") as terminal:
        for _ in range(2):
            terminal.sendline("go")
            terminal.expect("zzz")
            terminal.sendintr()
            terminal.expect(SUMMARY)
            assert int(terminal.match[1]) < 40_000
            terminal.expect_exact("> ")


def test_lines_break_between_words(tiny_file):
    text = "Every word of this rather long sentence stays whole on a narrow screen"
    with chat(tiny_file, "--json-schema", f'{{"const": "{text}"}}') as terminal:
        assert text in say(terminal, "go")
        assert '"Every word of this rather long sentence\r\nstays whole' in terminal.before


def test_a_long_paste_is_refused_before_all_of_it_is_tokenized(parrot):
    with chat(parrot, "--context", 128) as terminal:
        terminal.delaybeforesend = None
        for _ in range(30):
            terminal.sendline("0" * 1000 + "\\")
            terminal.expect(r"\n(\x1b\[\?2004.\r?)*  ")
        counted = re.search(r"at least (\d+) tokens, but the context holds 128", say(terminal, ""))
        assert int(counted[1]) < 10_000
        assert "OK" in say(terminal, "go")
