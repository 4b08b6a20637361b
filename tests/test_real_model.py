"""SmolLM2-135M-Instruct, which is downloaded from the hub (270 MB) on the first run."""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap

import cap
import hybrid
import numpy as np
import pytest
import serving
from huggingface_hub import hf_hub_download
from test_cli import cli
from test_examples import ROOT, python_examples
from test_text import AWKWARD
from tokenizers import Tokenizer

import powerinfer2

HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
README = (ROOT / "README.md").read_text(encoding="utf-8")
PROSE = (ROOT / "benches" / "race" / "prompt.txt").read_text()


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


@pytest.fixture(scope="module")
def small_q4(small):
    return powerinfer2.convert(HUB_ID, weights="q4")


def test_it_answers(small):
    answer = small.chat([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"


@hybrid.needs_adapter[0]
@hybrid.needs_adapter[1]
@pytest.mark.parametrize("how", hybrid.SPLITS)
def test_the_gpu_agrees_with_the_cpu(small, small_q4, how):
    ids, path = small.tokenize(PROSE)[:36], small_q4
    with powerinfer2.load(path) as cpu, hybrid.load(path, **hybrid.SPLITS[how]) as gpu:
        logits = gpu.logits(ids)
        assert hybrid.divergence(cpu.logits(ids), logits) < 0.005
        assert gpu.logits(ids[:4], stepwise=True).tobytes() == logits[:4].tobytes()


@hybrid.needs_adapter[0]
@hybrid.needs_adapter[1]
def test_the_profile_counts_hot_neurons_that_no_threshold_silences(small):
    path = powerinfer2.convert(HUB_ID, sparsity=0.5)
    with powerinfer2.load(path, gpu_memory="16MiB") as model:
        share = model.generate(PROSE[:300], max_tokens=1).stats.gpu_share
        assert share == pytest.approx(model.plan.gpu.firing_share, abs=0.015)


def test_its_ids_are_the_reference_tokenizers(small):
    reference = Tokenizer.from_file(hf_hub_download(HUB_ID, "tokenizer.json"))
    for text in [*AWKWARD, README]:
        assert small.tokenize(text) == reference.encode(text).ids
    assert small.detokenize(small.tokenize(README)) == README


@pytest.mark.parametrize(
    ("weights", "bounds"), [("q3", (0.045, 0.08)), ("q4", (0.028, 0.043)), ("q8", (0.0042, 0.005))]
)
def test_it_predicts_what_transformers_does(small, weights, bounds):
    """The mean KL divergence in nats, on prose and on a chat, with the unlikely tokens as one.

    It measures 0.037 and 0.066 for q3, 0.022 and 0.035 for q4, and 0.0033 and 0.0040 for q8.
    """
    with (
        np.load(ROOT / "tests" / "reference" / "real.npz") as recorded,
        powerinfer2.load(HUB_ID, weights=weights, context=256) as model,
    ):
        texts = zip(recorded["ids"], recorded["top_ids"], recorded["top_logprobs"], strict=True)
        for (ids, top_ids, top_logprobs), bound in zip(texts, bounds, strict=True):
            logits = model.logits(ids.tolist()).astype(np.float64)
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            ours = np.take_along_axis(odds, top_ids, axis=1) / odds.sum(axis=1, keepdims=True)
            p, q = with_the_rest(np.exp(top_logprobs.astype(np.float64))), with_the_rest(ours)
            assert (p * np.log(p / q)).sum(axis=1).mean() < bound


def with_the_rest(probabilities):
    """Adds a column for all other tokens. Rounding must not leave it at 0 or below."""
    return np.column_stack([probabilities, np.maximum(1 - probabilities.sum(axis=1), 1e-7)])


def check_free_text(printed, small):
    continuation = small.generate("The sky is blue because", max_tokens=64).text
    reply = small.chat([{"role": "user", "content": "Why is the sky blue?"}], max_tokens=64).text
    assert printed == f"{continuation}\n{reply}\n"
    assert len(continuation.split()) > 20
    assert "scatter" in reply


def check_city(printed, _):
    city = json.loads(printed)
    assert city.keys() == {"city", "country"}
    assert all(re.fullmatch(r"[A-Z][\w ,.]+", name) for name in city.values())


@pytest.mark.parametrize(
    ("example", "check"),
    list(zip(python_examples(ROOT / "README.md"), [check_free_text, check_city], strict=True)),
    ids=["text", "json"],
)
def test_each_example_in_the_readme_runs_alone_and_offline(small, example, check):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", example], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    check(done.stdout.decode(), small)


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
    # The room for a request, and the code that this run never uses, stay untouched.
    assert memory - (30 << 20) < int(python(code, small.path, memory)) <= memory


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_stays_under_each_new_ceiling(small, python):
    code = """
        import json, random

        def status(key):
            return int(open("/proc/self/status").read().partition(key)[2].split()[0]) << 10

        before, whole = status("VmRSS:"), 300 << 20
        model = powerinfer2.load(sys.argv[1], memory=whole, context=256)
        try:
            model.resize(1)
        except powerinfer2.BudgetError as refusal:
            floor = refusal.minimum
        draw, prompts = random.Random(0), json.loads(sys.argv[2])
        between = [draw.randrange(floor, floor + (140 << 20)) for _ in range(4)]
        streams = [model.stream(prompt, max_tokens=8, temperature=0) for prompt in prompts]
        tokens, peaks = [[] for _ in prompts], []
        for memory in [whole, floor, *between, floor, whole]:
            model.resize(memory)
            open("/proc/self/clear_refs", "w").write("5")
            for own, stream in zip(tokens, streams):
                own += next(stream).tokens
            peaks.append((status("VmHWM:") - before, memory))
        model.generate("Harbours", max_tokens=3)
        print(json.dumps([tokens, peaks, status("VmRSS:") - before]))
    """
    prompts = ["Once upon a time", "The history of the railways begins"]
    tokens, peaks, regrown = json.loads(python(code, small.path, json.dumps(prompts)))
    assert tokens == [own.tokens for own in small.batch(prompts, max_tokens=8, temperature=0)]
    assert all(peak <= memory for peak, memory in peaks), peaks
    floor = peaks[1][1]
    assert min(peaks[0][0], regrown) > floor + (100 << 20)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cgroup")
def test_a_model_without_memory_gives_way_to_another_process(small):
    """The neighbour and the whole model do not fit the cap together, so one would be killed."""
    code = """
        import subprocess, sys, time, warnings, powerinfer2

        def answer():
            return model.generate("Once upon a time", max_tokens=4, temperature=0).tokens

        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always")
            model = powerinfer2.load(sys.argv[1], context=256)
            expected, at_first = answer(), model.plan.memory
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with subprocess.Popen([sys.executable, sys.argv[2], "150", "50"], **pipes) as other:
                assert other.stdout.readline(), "the neighbour was killed"
                shrunk = model.runtime.memory
                assert shrunk < 0.8 * at_first, (shrunk, at_first)
                assert answer() == expected
            assert other.returncode == 0
            deadline = time.monotonic() + 120
            while model.runtime.memory < shrunk + (30 << 20):
                assert time.monotonic() < deadline, "it did not grow again"
                time.sleep(0.05)
            assert answer() == expected
        assert len(notices) == 1, [str(notice.message) for notice in notices]
    """
    try:
        cap.run(["true"], "", 64)
    except (SystemExit, OSError):
        pytest.skip("no memory cgroup can be made here")
    neighbour = ROOT / "benches" / "race" / "neighbour.py"
    cap.run([sys.executable, "-c", textwrap.dedent(code), small.path, neighbour], "", 300)
