"""The installed `powerinfer2` command."""

import io
import json
import os
import random
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import checkpoints
import pytest

import powerinfer2
from powerinfer2._text_files import read_pieces
from powerinfer2.cli import main

TEXT = "the sky is blue, naïve 0123456789\n" * 3


def cli(*arguments, stdin=b"", status=0):
    command = [Path(sys.executable).with_name("powerinfer2"), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stdout.decode(), done.stderr.decode()


def test_run_prints_only_the_answer_on_stdout(tiny_file, model):
    options = {"max_tokens": 9, "temperature": 0.8, "seed": 4}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    reply = model.chat([{"role": "user", "content": "the sky"}], **options).text
    out, err = cli("run", tiny_file, *flags, "the sky")
    assert out == reply + "\n"
    assert "9 tokens at" in err
    out, _ = cli("run", tiny_file, "--raw", *flags, stdin=b"the sky")
    assert out == model.generate("the sky", **options).text + "\n"


def test_convert_and_show(folder, tmp_path):
    output = tmp_path / "model.pi2"
    assert cli("convert", folder, "--output", output, "--weights", "q8")[0] == f"{output}\n"
    assert "6 heads of 20, 2 for KV" in cli("show", output)[0]
    assert json.loads(cli("show", output, "--json")[0])["source"]["weights"] == "q8"


def test_show_gives_a_small_size_in_bytes(tiny_file, capsys):
    assert main(["show", str(tiny_file)]) == 0
    assert re.search(r"tokens, at [1-9]\d\d B each", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("command", "defaults"),
    [
        ("run", {"--context": "4096", "--prompt-cache-size": "2GiB", "--presence-penalty": "0"}),
        ("bench", {"--rounds": "3", "--prompt-tokens": "128", "--mode": "auto"}),
        ("convert", {"--weights": "auto"}),
        ("pull", {"--weights": "the conversion that exists", "--revision": "main"}),
        ("serve", {"--max-queue": "16"}),
    ],
)
def test_help_gives_defaults(command, defaults, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    entries = [entry.split() for entry in re.split(r"\n  (?=-)", capsys.readouterr().out)]
    meanings = {words[0]: " ".join(words) for words in entries}
    for flag, default in defaults.items():
        assert f"(default: {default}" in meanings[flag]
        assert meanings[flag].count("(default") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_perplexity(tiny_file, model, tmp_path, encoding):
    (tmp_path / "text").write_text(TEXT, encoding, newline="\r\n")
    out, _ = cli("perplexity", tiny_file, tmp_path / "text")
    assert float(out) == pytest.approx(model.perplexity(model.tokenize(TEXT)))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["run", "hello", "--memory", "1MiB"], "at least"),
        (["run", "hello", "--temperature", "nan"], "temperature"),
        (["run"], "give a prompt"),
        (["perplexity", "/absent/text"], "/absent/text"),
        (["perplexity", "-"], "nothing to score"),
    ],
)
def test_a_mistake_gets_one_line(tiny_file, arguments, complaint):
    out, err = cli(arguments[0], tiny_file, *arguments[1:], status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert complaint in err


def test_list_verify_and_rm(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("POWERINFER2_CACHE", str(tmp_path / "cache"))
    assert cli("list")[0] == ""
    q4, q8 = (Path(cli("convert", folder, "--weights", own)[0].strip()) for own in ("q4", "q8"))
    outside = Path(cli("convert", folder, "--output", tmp_path / "own.pi2")[0].strip())
    (q4.parent / "big-q4.pi2.partial").write_bytes(b"0" * 5000)
    listed = {row["weights"]: row["bytes"] for row in json.loads(cli("list", "--json")[0])}
    assert listed == {"q4": q4.stat().st_size, "q8": q8.stat().st_size, "unfinished": 5000}

    assert all("intact" in cli("verify", name)[0] for name in (folder, q8, q8.stem))
    with q8.open("r+b") as file:
        file.seek(
            json.loads(cli("show", q8, "--json")[0])["embedding"]["table"]["data"]["offset"] + 999
        )
        file.write(b"spoiled")
    assert "checksum" in cli("verify", q8, status=1)[1]

    assert "has no model" in cli("rm", q4.stem, outside, status=1)[1]
    cli("rm", folder, "--weights", "q8")
    assert [line.split()[-1] for line in cli("list")[0].splitlines()] == ["big-q4", q4.stem]
    cli("rm", "big-q4", q4.stem)
    assert not list(q4.parent.iterdir())
    assert outside.exists()
    assert (folder / "model.safetensors").exists()


def test_a_listed_name_works_wherever_a_model_is_named(tiny_file, capsys):
    name, short = tiny_file.stem, ["--max-tokens", "2"]
    assert powerinfer2.load(name, draft=name).path == tiny_file
    assert powerinfer2.make_plan(name).model_checksum is not None
    assert main(["run", name, "the", "--draft", name, *short]) == 0
    assert main(["bench", name, "--prompt-tokens", "4", "--rounds", "1", *short]) == 0
    assert main(["show", name]) == 0
    assert str(tiny_file) in capsys.readouterr().out


@pytest.fixture
def pipe(monkeypatch):
    """The end to write to of a pipe that is stdin. It stays open, so a read could block."""
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "wb", buffering=0) as writer:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


def test_files_join_the_prompt(tiny_file, model, tmp_path, pipe, capsys):
    (tmp_path / "a").write_text("the sky\n", "utf-16")
    pipe.write(b"is")
    pipe.close()
    flags = ["--file", str(tmp_path / "a"), "--file", "-", "--raw", "--max-tokens", "6"]
    assert main(["run", str(tiny_file), "blue", *flags]) == 0
    out, err = capsys.readouterr()
    expected = model.generate("the sky\n\nis\n\nblue", max_tokens=6)
    assert out == expected.text + "\n"
    assert f"prompt {expected.stats.prompt_tokens} tokens" in err
    assert "--file" not in err


def test_an_empty_file_gets_a_notice(tiny_file, pipe, capsys):
    pipe.close()
    assert main(["run", str(tiny_file), "Summarize", "--file", "-", "--max-tokens", "2"]) == 0
    assert "the piped input is empty" in capsys.readouterr().err


@pytest.mark.parametrize("piped", [b"", b"a document"])
def test_piped_text_beside_a_prompt_stays_unread(tiny_file, pipe, capsys, piped):
    pipe.write(piped)
    assert main(["run", str(tiny_file), "Summarize", "--max-tokens", "2"]) == 0
    assert capsys.readouterr().err.count("--file -") == bool(piped)
    pipe.close()
    assert sys.stdin.buffer.read() == piped


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["run"], 1),
        (["run", "Sum up", "--file", "-"], 1),
        (["perplexity", "-", "--max-tokens=9"], 0),
    ],
)
@pytest.mark.parametrize("text", [" ", "sky 🌍\n"])
def test_a_huge_input_is_not_held(tiny_file, monkeypatch, capsys, arguments, status, text):
    data = text.encode() * ((20 << 20) // len(text.encode()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    tracemalloc.start()
    try:
        assert main([arguments[0], str(tiny_file), *arguments[1:]]) == status
        assert tracemalloc.get_traced_memory()[1] < 6 << 20
    finally:
        tracemalloc.stop()
    assert ("the context holds 512" in capsys.readouterr().err) == bool(status)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
def test_a_text_in_pieces_is_the_whole_text(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(powerinfer2._text_files, "_BLOCK_BYTES", 16)
    draw, path = random.Random(0), tmp_path / "text"
    for length in range(200):
        text = "a"[:length] + "".join(draw.choices("a\r\né語🌍\ufeff", k=length))
        data = ("\ufeff" * ("16" in encoding) + text).encode(encoding)
        path.write_bytes(data)
        assert "".join(read_pieces(str(path))) == text.replace("\r\n", "\n")
        path.write_bytes(data + b"\xf0")
        with pytest.raises(powerinfer2.ArgumentError, match="not text"):
            list(read_pieces(str(path)))


def test_escape_sequences_from_files_stay_text(tmp_path, capsys):
    name = "\x1b]0;title\x07\x9b2J\r\u202e"
    template = "{{ raise_exception('\x1b[2J\x9b') }}"
    path = str(powerinfer2.convert(checkpoints.write(tmp_path / name, template=template)))
    capsys.readouterr()
    for command in (["show"], ["plan"], ["run", "hello"], ["perplexity", name]):
        main([command[0], path, *command[1:]])
        printed = "".join(capsys.readouterr())
        assert "\\u001b" in printed
        assert printed.replace("\n", "").isprintable()
    assert main(["show", path, "--json"]) == 0
    header = capsys.readouterr().out
    assert json.loads(header)["source"]["name"] == name
    assert "\x9b" not in header


def test_a_pipe_gets_an_answer_as_the_model_wrote_it(tmp_path, capsys):
    escape = checkpoints.tokenizer("bytes").encode("\x1b").ids[0]
    source = checkpoints.write_scripted(tmp_path, [":", escape, "c", "</s>"])
    assert main(["run", str(source), ":", "--raw"]) == 0
    assert capsys.readouterr().out == "\x1bc\n"


def test_the_prompt_cache_flags(tiny_file, tmp_path, capsys):
    def stored_bytes(folder, *flags):
        run = ["run", tiny_file, "0" * 400, "--max-tokens", 1, "--prompt-cache", folder, *flags]
        assert main(list(map(str, run))) == 0
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())

    assert stored_bytes(tmp_path / "small", "--prompt-cache-size", "1KiB") <= 1024
    assert stored_bytes(tmp_path / "default") > 1024
    assert main(["run", str(tiny_file), "a", "--prompt-cache-size", "much"]) == 1
    assert "`prompt_cache_size`" in capsys.readouterr().err
