"""SmolLM2-135M-Instruct, which is downloaded from the hub (270 MB) on the first run."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import hybrid
import pytest
import serving
from huggingface_hub import hf_hub_download
from test_cli import cli
from test_text import AWKWARD
from tokenizers import Tokenizer

import powerinfer2

HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
README = (Path(__file__).parent.parent / "README.md").read_text()


@pytest.fixture(scope="module")
def small():
    try:
        model = powerinfer2.load(HUB_ID, weights="q8")
    except powerinfer2.DownloadError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    with model:
        yield model


def test_it_answers(small):
    answer = small.chat([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"


@hybrid.needs_adapter[0]
@hybrid.needs_adapter[1]
@pytest.mark.parametrize("how", hybrid.SPLITS)
def test_the_gpu_agrees_with_the_cpu(small, how):
    ids, path = small.tokenize(README)[:36], powerinfer2.convert(HUB_ID)
    with powerinfer2.load(path) as cpu, hybrid.load(path, **hybrid.SPLITS[how]) as gpu:
        logits = gpu.logits(ids)
        assert hybrid.divergence(cpu.logits(ids), logits) < 0.005
        assert gpu.logits(ids[:4], stepwise=True).tobytes() == logits[:4].tobytes()


@hybrid.needs_adapter[0]
@hybrid.needs_adapter[1]
def test_the_profile_counts_hot_neurons_that_no_threshold_silences(small):
    path = powerinfer2.convert(HUB_ID, sparsity=0.5)
    with powerinfer2.load(path, gpu_memory="16MiB") as model:
        share = model.generate(README[:300], max_tokens=1).stats.gpu_share
        assert share == pytest.approx(model.plan.gpu.firing_share, abs=0.015)


def test_its_ids_are_the_reference_tokenizers(small):
    reference = Tokenizer.from_file(hf_hub_download(HUB_ID, "tokenizer.json"))
    for text in [*AWKWARD, README]:
        assert small.tokenize(text) == reference.encode(text).ids
    assert small.detokenize(small.tokenize(README)) == README


def test_the_readmes_python_runs_offline(small, python):
    examples = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    *text, city = python("\n".join(examples), HF_HUB_OFFLINE="1").splitlines()
    assert len(" ".join(text).split()) > 20
    assert json.loads(city).keys() == {"city", "country"}


def test_the_readmes_commands_run(small):
    """On the small model, whichever they name."""
    commands = re.findall(
        r"powerinfer2 ((?:run|plan|serve) .*)",
        "".join(re.findall(r"```sh\n(.*?)```", README, re.DOTALL)),
    )
    assert len(commands) >= 4
    for name, _, *rest in (shlex.split(command, comments=True) for command in commands):
        if name == "serve":
            with serving.serve(small.path, *rest) as server:
                assert (
                    "Paris"
                    in server.ask("What is the capital of France?").choices[0].message.content
                )
        else:
            limit = ("--max-tokens", 24) if name == "run" else ()
            assert (
                len(cli(name, small.path, *rest, *limit, stdin=b"Why is the sky blue?")[0].split())
                > 10
            )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("spare", [0, 30 << 20])
def test_the_ceiling_holds_through_a_full_context(small, python, least_memory, spare):
    code = """
        def status(key):
            return int(open("/proc/self/status").read().partition(key)[2].split()[0]) << 10

        before = status("VmRSS:")
        model = powerinfer2.load(sys.argv[1], memory=int(sys.argv[2]), context=1024)
        messages = []
        try:
            while True:
                messages.append({"role": "user", "content": "Tell me about harbours. " * 20})
                reply = model.chat(messages, max_tokens=20, temperature=1, seed=1)
                messages.append({"role": "assistant", "content": reply.text})
        except powerinfer2.ContextError:
            assert reply.stats.flash_bytes > 0
        for index in range(3000):  # The tokenizer must not remember words.
            model.generate(f"{index:0240b}".translate({48: "q", 49: "z"}), max_tokens=0)
        try:
            model.generate("Far too long. " * 100_000)
        except powerinfer2.ContextError:
            print(status("VmHWM:") - before)
    """
    memory = least_memory(small.path, context=1024) + spare
    assert 0.7 * memory < int(python(code, small.path, memory)) <= memory
