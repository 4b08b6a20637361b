"""The aarch64 wheel in an emulated arm64 Python, on files that x86 converted. `run` starts this."""

import json
import os
import subprocess
from pathlib import Path

import checkpoints
import numpy as np
import pytest
from synthetic import Synthetic

import powerinfer2

ROOT = Path(os.environ["ARM_ROOT"])
TEXT = "The lighthouse keeper wrote down the wind, the tide and each ship that passed in the night."
PROGRAM = """
import json, os, sys, powerinfer2
job = json.load(sys.stdin)
model = powerinfer2.load(job["path"], **job["loading"])
model.logits(job["ids"], stepwise=job["stepwise"]).tofile(job["logits"])
answer = model.chat([{"role": "user", "content": job["question"]}], max_tokens=8, temperature=0)
print(json.dumps({
    "machine": os.uname().machine,
    "kernels": model.runtime.kernels,
    "reader": model.runtime.reader,
    "page": os.sysconf("SC_PAGE_SIZE"),
    "text": answer.text,
    "tokens": answer.tokens,
    "flash_bytes": answer.stats.flash_bytes,
}))
"""
QUESTION = "What is the capital of France?"


@pytest.fixture
def emulate(tmp_path, least_memory):
    """Runs a model from flash as on Android. It gives the results, and x86's logits and answer."""

    def run(path, ids, cpu, *flags, stepwise=False, spare=0):
        loading = {"context": 128, "threads": 2}
        loading["memory"] = least_memory(path, **loading) + spare
        job = {"path": str(path), "loading": loading, "ids": ids, "stepwise": stepwise}
        job |= {"logits": str(tmp_path / "logits"), "question": QUESTION}
        command = ["qemu-aarch64", "-L", ROOT, "-cpu", cpu, *flags, ROOT / "usr/bin/python3"]
        environment = {"PYTHONPATH": os.environ["ARM_PACKAGES"], "ANDROID_ROOT": "/system"}
        done = subprocess.run(
            [*command, "-c", PROGRAM],
            input=json.dumps(job),
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, done.stderr
        result = json.loads(done.stdout)
        assert (result["machine"], result["reader"]) == ("aarch64", "pread")
        assert result["flash_bytes"] > 0
        with powerinfer2.load(path) as model:
            messages = [{"role": "user", "content": QUESTION}]
            answer = model.chat(messages, max_tokens=8, temperature=0)
            native = model.logits(ids, stepwise=stepwise)
        logits = np.fromfile(job["logits"], np.float32).reshape(native.shape)
        return result, divergence(native, logits), answer

    return run


def divergence(exact, rough):
    """The mean KL divergence, in nats."""
    p, q = (
        rows - np.logaddexp.reduce(rows, 1, keepdims=True) for rows in np.float64([exact, rough])
    )
    return (np.exp(p) * (p - q)).sum(1).mean()


def test_a_real_model_answers_from_flash(emulate, record_property):
    with powerinfer2.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        path, ids = model.path, model.tokenize(TEXT)
    result, kl, _ = emulate(path, ids, "max", spare=10 << 20)
    record_property("kl", float(kl))
    assert result["kernels"] == "neon-i8mm"
    assert kl < 0.005
    assert "Paris" in result["text"]


@pytest.mark.parametrize(
    ("cpu", "kernels"), [("cortex-a53", "neon"), ("cortex-a76", "neon-dotprod")]
)
def test_a_sparse_mixture_on_older_cores(emulate, tmp_path, cpu, kernels):
    model = Synthetic(hidden=512, layers=2, experts=3, vocabulary=350)
    folder = checkpoints.write_synthetic(tmp_path / "checkpoint", model)
    (folder / "chat_template.jinja").write_text(checkpoints.TEMPLATE)
    result, kl, answer = emulate(
        powerinfer2.convert(folder), checkpoints.IDS[:24], cpu, stepwise=True
    )
    assert result["kernels"] == kernels
    assert kl < 0.005
    assert result["tokens"] == answer.tokens


def test_pages_of_16_kib(emulate, tmp_path):
    usage = subprocess.run(["qemu-aarch64", "-h"], capture_output=True, text=True).stdout
    if "set the host page size" not in usage:
        pytest.skip("this QEMU cannot change the page size")
    path = powerinfer2.convert(checkpoints.write(tmp_path, checkpoints.STREAMED["moe"]))
    result, kl, _ = emulate(path, checkpoints.IDS[:24], "max", "-p", "16384", spare=1 << 20)
    assert result["page"] == 16384
    assert kl < 0.005
