"""The installed `powerinfer2` command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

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
