"""A script written for release 0.1.0, which uses every command and flag but those of `serve`."""

import contextlib
import io
import json
import shlex
import subprocess
import sys

import pytest

import powerinfer2
from powerinfer2.cli import main

from .use_library import MESSAGES, PROMPT, SCHEMA

SOURCE = "example/dense --weights q8 --revision refs/pr/1"


def command(line, status=0):
    """What it prints on stdout."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            returned = main(shlex.split(line))
        except SystemExit as leaving:
            returned = leaving.code
    assert returned == status, line
    return out.getvalue()


def limits(draft):
    """The flags that `plan` shares with every command that loads a model."""
    return (
        f"{SOURCE} --memory 64MiB --gpu-memory 0 --context 512 --threads 1 --mode exact "
        f"--draft '{draft}' --reader auto --kernels auto --bundle-reads whole"
    )


def plan(draft):
    printed = command(f"plan {limits(draft)} --cores 1 --min-speed 0.001 --json --output plan.json")
    assert powerinfer2.Plan.from_json(printed) == powerinfer2.Plan.load("plan.json")
    assert "tok/s" in command(f"plan {SOURCE} --remeasure --save-device device.json")
    command(f"plan {SOURCE} --device device.json -o other.json")
    assert powerinfer2.Plan.load("other.json").device == json.loads(printed)["device"]


def answer(loading, model, scratch):
    options = {"max_tokens": 9, "temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01}
    options |= {"repetition_penalty": 1.1, "seed": 4}
    sampling = (
        "--max-tokens 9 --temperature 0.8 --top-k 40 --top-p 0.9 --min-p 0.01 "
        "--repetition-penalty 1.1 --seed 4 --stop 'never said' --stop 'nor this'"
    )
    plainest = "--reader pread --kernels scalar"
    reply = model.chat([{"role": "system", "content": "END"}, *MESSAGES], **options).text
    assert command(f"run {loading} {sampling} {plainest} --system END '{PROMPT}'") == f"{reply}\n"

    program = [sys.executable, "-m", "powerinfer2", "run"]
    program += shlex.split(f"{SOURCE} {sampling} --raw --no-speculate")
    piped = subprocess.run(program, input=PROMPT.encode(), capture_output=True, check=True)
    assert piped.stdout.decode() == model.generate(PROMPT, **options).text + "\n"

    (scratch / "schema.json").write_text(json.dumps(SCHEMA))
    for schema in ("schema.json", shlex.quote(json.dumps(SCHEMA))):
        assert set(json.loads(command(f"run {SOURCE} sky --json-schema {schema}"))) == {"sky"}


def measure(loading, model, scratch):
    (scratch / "text").write_text(text := "the sky is blue, 0123456789\n" * 30)
    printed = command(f"perplexity {loading} text --max-tokens 20 --stepwise")
    assert float(printed) == pytest.approx(model.perplexity(model.tokenize(text)[:21]))

    bench = f"bench {loading} --prompt-tokens 16 --max-tokens 4 --rounds 1"
    report = json.loads(command(f"{bench} --json"))
    assert {"prompt_tokens", "generated_tokens", "flash_bytes_per_token", "plan"} <= set(report)
    assert {"measured", "predicted"} <= set(report["prefill"]) & set(report["decode"])

    assert "example/dense" in command(f"show {loading}")
    header = json.loads(command(f"show {SOURCE} --json --trace trace.json"))
    assert (header["source"]["weights"], header["architecture"]["hidden"]) == ("q8", 40)
    assert json.loads((scratch / "trace.json").read_text())["traceEvents"]


def convert_and_remove(checkpoint):
    flags = "--weights q8 --sparsity 0.3 --calibration text --drop-shards"
    assert command(f"convert '{checkpoint}' {flags} --output own.pi2").endswith("own.pi2\n")
    command(f"convert '{checkpoint}' -o other.pi2 --revision main", status=1)  # It is no hub id.
    command("verify own.pi2")
    command(f"verify {SOURCE}")
    before = json.loads(command("list --json"))
    command(f"rm {SOURCE}")
    assert len(command("list").splitlines()) == len(before) - 1


def run(dense, checkpoint, scratch):
    assert command("--version") == f"powerinfer2 {powerinfer2.__version__}\n"
    assert "perplexity" in command("--help")
    command("run", status=2)
    with (
        contextlib.chdir(scratch),
        powerinfer2.load("example/dense", weights="q8", revision="refs/pr/1") as model,
    ):
        plan(dense)
        loading = f"{limits(dense)} --plan plan.json --speculate"
        answer(loading, model, scratch)
        measure(loading, model, scratch)
        convert_and_remove(checkpoint)
