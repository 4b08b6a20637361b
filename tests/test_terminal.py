"""The chat, in a pseudo-terminal of 40 columns."""

import json
import re
import signal

import checkpoints
import pytest
from terminals import SUMMARY, chat, saved, say

import powerinfer2
from powerinfer2.cli import main
from powerinfer2.cli.history import History

pytestmark = pytest.mark.usefixtures("data")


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
    with chat(parrot, "--context", 128, "--conversation", "c") as terminal:
        assert "but the context holds 128" in say(terminal, "0" * 130)
        screens = [say(terminal, "0123456789") for _ in range(8)]
        assert "but the context holds 128" in say(terminal, "0" * 130)
    assert saved("c", "user") == ["0123456789"] * 8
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


def test_commands_never_reach_the_model(parrot):
    with chat(parrot, "--conversation", "c") as terminal:
        listed = say(terminal, "/help")
        assert all(command in listed for command in ("/bye", "/clear", "/continue", '"""'))
        assert max(map(len, re.sub(r"\x1b\[\S*", "", terminal.before).splitlines())) <= 40
        assert "/hlep is not a command" in say(terminal, "/hlep")
        assert "does not end with an answer" in say(terminal, "/continue")
        for text in ("/etc/hosts is what?", '"""/bye"""'):
            assert "OK" in say(terminal, text)
        terminal.sendline("/bye")
        terminal.wait()
    assert saved("c", "user") == ["/etc/hosts is what?", "/bye"]


def test_triple_quotes_hold_several_lines(parrot):
    paste = '"""A docstring."""\rimport os'
    with chat(parrot, "--conversation", "c") as terminal:
        for lines in (['"""', "a\\", "", "  /bye", '"""'], ['"""b', 'c"""']):
            for line in lines[:-1]:
                terminal.sendline(line)
            assert "OK" in say(terminal, lines[-1])
        terminal.sendline('"""discarded')
        terminal.expect(r"\n(\x1b\[\?2004.\r?)*  ")
        terminal.sendintr()
        terminal.expect_exact("> ")
        assert "OK" in say(terminal, f"\x1b[200~{paste}\x1b[201~")
    assert saved("c", "user") == ["a\\\n\n  /bye", "b\nc", paste.replace("\r", "\n")]


def test_the_up_arrow_recalls_an_earlier_run(parrot, data):
    with chat(parrot) as terminal:
        terminal.sendline('"""two')
        say(terminal, 'línes"""')
        say(terminal, " a secret")
    assert (data / "history").stat().st_mode & 0o777 == 0o600
    assert data.stat().st_mode & 0o777 == 0o700
    assert [path.name for path in data.iterdir()] == ["history"]
    with (data / "history").open("ab") as history:
        history.write(b'\xff"cut\n[1]\n"\\u0000"\n')
    with chat(parrot, "--conversation", "c") as terminal:
        say(terminal, "\x1b[A")
    assert saved("c", "user") == ["two\nlínes"]


def test_the_history_is_bounded_and_can_be_turned_off(data, monkeypatch, capsys):
    entries = [str(number) for number in range(2500)]
    for entry in [*entries, "0" * 9000]:
        History().append(entry)
    assert History().load() == entries[-1000:]
    assert [*map(json.loads, (data / "history").read_text().splitlines())] == entries[-1000:]
    assert (data / "history").stat().st_mode & 0o777 == 0o600

    monkeypatch.setenv("POWERINFER2_HISTORY", "0")
    History().append("unsaved")
    assert History().load() == []
    assert "unsaved" not in (data / "history").read_text()

    monkeypatch.delenv("POWERINFER2_HISTORY")
    monkeypatch.setenv("POWERINFER2_DATA", str(data / "history" / "below a file"))
    unwritable = History()
    for entry in "ab":
        unwritable.append(entry)
    assert capsys.readouterr().err.count("cannot write") == 1


def test_a_named_conversation_outlasts_a_kill(tiny_file, model, capsys):
    messages = [{"role": "system", "content": "blue"}]
    for text in ("the sky", "is"):
        messages.append({"role": "user", "content": text})
        messages.append(model.chat(messages, regex="[a-z]{12}").message)
    flags = ("--conversation", "trip", "--regex", "[a-z]{12}")
    with chat(tiny_file, *flags, "--system", "blue", status=None) as terminal:
        assert "Starting trip." in terminal.greeting
        say(terminal, "the sky")
        assert main(["run", str(tiny_file), "is", *flags]) == 1
        assert "trip is open in another process" in capsys.readouterr().err
        terminal.kill(signal.SIGKILL)
        terminal.wait()
    with chat(tiny_file, *flags) as terminal:
        recalled = f"1 turn. It ended: user: the sky assistant: {messages[2]['content']}"
        assert recalled in terminal.greeting
        assert messages[4]["content"] in say(terminal, "is")
        assert len(saved("trip", "assistant")) == 2
        say(terminal, "/clear")
    assert saved("trip", "user") == []
