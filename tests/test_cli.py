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
