"""A program written for release 0.1.0, which uses every public name of the Python package."""

import dataclasses
import json
import math
import os
import pickle

import pytest

import powerinfer2

PROMPT = "the sky is"
MESSAGES: list[powerinfer2.Message] = [{"role": "user", "content": PROMPT}]
SCHEMA = {
    "type": "object",
    "properties": {"sky": {"enum": ["blue", "grey"]}},
    "required": ["sky"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "look", "parameters": SCHEMA}}


def convert(checkpoint, scratch):
    path = powerinfer2.convert(
        source=checkpoint,
        output=scratch / "own.pi2",
        weights="q8",
        sparsity=0.3,
        calibration="the sky is blue, 0123456789\n" * 30,
        revision=None,
        drop_shards=True,
    )
    assert path == scratch / "own.pi2"
    with powerinfer2.load(path) as model:
        assert (model.path, model.plan.weights) == (path, "q8")


def load(dense):
    model = powerinfer2.load(
        source="example/dense",
        memory="64MiB",
        context=100,
        threads=2,
        mode="exact",
        weights="q8",
        draft=dense,
        speculate=True,
        plan=None,
        gpu_memory=0,
        revision="refs/pr/1",
        reader="auto",
        kernels="auto",
        bundle_reads="whole",
        trace=True,
    )
    assert isinstance(model, powerinfer2.Model)
    assert isinstance(runtime := model.runtime, powerinfer2.Runtime)
    assert (runtime.memory, runtime.context, runtime.threads) == (64 << 20, 100, 2)
    assert isinstance(runtime.direct_io, bool)
    assert model.plan.draft == "example/dense in q4"
    assert "<|turn|>" in model.chat_template
    model.generate(PROMPT, max_tokens=2)
    assert json.loads(model.take_trace())["traceEvents"]
    model.close()
    model.close()
    with pytest.raises(powerinfer2.StateError):
        model.generate(PROMPT)


def generate(model):
    options = powerinfer2.Options(
        max_tokens=6,
        temperature=0.9,
        top_k=50,
        top_p=0.95,
        min_p=0.01,
        repetition_penalty=1.1,
        seed=3,
        stop=["never said"],
        logprobs=2,
    )
    answer = model.generate(prompt=PROMPT, **options)
    assert isinstance(answer, powerinfer2.Generation)
    assert (str(answer), len(answer.tokens), answer.finish_reason) == (answer.text, 6, "length")
    assert isinstance(score := answer.logprobs[0], powerinfer2.Logprob)
    assert (score.token, len(score.top)) == (answer.tokens[0], 2)
    assert score.logprob <= score.top[0][1] < 0
    assert pickle.loads(pickle.dumps(answer)) == answer

    chunks = list(model.stream(prompt_or_messages=PROMPT, n=1, **options))
    assert isinstance(last := chunks[-1], powerinfer2.Chunk)
    assert "".join(chunk.text for chunk in chunks) == answer.text
    assert [token for chunk in chunks for token in chunk.tokens] == answer.tokens
    assert (last.index, last.finish_reason, last.logprobs) == (0, "length", answer.logprobs[-1:])

    assert isinstance(stats := last.stats, powerinfer2.Stats)
    assert (stats.prompt_tokens, stats.generated_tokens) == (len(model.tokenize(PROMPT)), 6)
    assert 0 < stats.reused_tokens < stats.prompt_tokens
    assert min(stats.prefill_tokens_per_second, stats.decode_tokens_per_second) > 0
    assert (stats.flash_bytes, stats.cache_hit_rate, stats.gpu_share) == (0, 1, 0)
    assert stats.io_wait_seconds >= 0
    assert stats.accepted_tokens <= stats.guessed_tokens
    model.reset()
    assert model.generate(PROMPT, max_tokens=1).stats.reused_tokens == 0

    first, second = model.sample(prompt_or_messages=PROMPT, n=2, **options)
    assert first.tokens == answer.tokens
    assert second.tokens == model.generate(PROMPT, **options | {"seed": 4}).tokens
    stopped = model.generate(PROMPT, **options | {"stop": answer.text})
    assert (stopped.text, stopped.finish_reason) == ("", "stop")

    # The records can still be built from the fields that they had.
    assert powerinfer2.Generation("a", [1], "stop", stats, []).text == "a"
    assert powerinfer2.Chunk("a", [1], None, stats, 0, []).text == "a"
    assert powerinfer2.Stats(*range(11)).gpu_share == 10


def chat(model):
    plain = model.chat(messages=MESSAGES, max_tokens=1).stats.prompt_tokens
    assert plain == len(model.tokenize(text=MESSAGES))
    for extra in ({"tools": [TOOL]}, {"chat_template_kwargs": {"greeting": "hello"}}):
        assert model.chat(MESSAGES, max_tokens=1, **extra).stats.prompt_tokens > plain
    for schema in (SCHEMA, json.dumps(SCHEMA)):
        answer = model.chat(MESSAGES, json_schema=schema, temperature=0)
        assert json.loads(answer.text) in ({"sky": "blue"}, {"sky": "grey"})
        assert "\n" not in answer.text


def score(sparse):
    with powerinfer2.load(sparse) as model:
        ids = model.tokenize("the sky is blue, 0123456789")
        assert model.detokenize(ids=ids) == "the sky is blue, 0123456789"
        logits = model.logits(ids=ids, stepwise=True)
        assert (logits.shape, logits.dtype) == ((len(ids), 350), "float32")
        surprisals = [
            math.log(sum(map(math.exp, row))) - row[token]
            for row, token in zip(logits.tolist(), ids[1:], strict=False)
        ]
        expected = math.exp(sum(surprisals) / len(surprisals))
        assert model.perplexity(ids=ids, stepwise=True) == pytest.approx(expected, rel=1e-4)
        assert isinstance(audit := model.audit_predictors(ids=ids), powerinfer2.PredictorAudit)
        assert 0 < audit.density < 0.5 < audit.recall <= 1


def plan(dense, scratch):
    core = min(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    made = powerinfer2.make_plan(
        source="example/dense",
        memory=64 << 20,
        cores=[core],
        min_speed=0.001,
        context=64,
        mode="fast",
        weights="q8",
        draft=dense,
        gpu_memory=None,
        revision="refs/pr/1",
        device=None,
    )
    assert (made.model, made.weights, made.draft) == ("example/dense", "q8", "example/dense in q4")
    assert (made.memory, made.context, made.predictors, made.gpu) == (64 << 20, 64, False, None)
    assert (made.prefill_threads, made.decode_threads, made.io_core) == (1, 1, None)
    assert (made.prefill_cores, made.decode_cores, made.cores) == ((core,), (core,), {core})
    assert (made.staging_bytes, made.cold_bytes, made.bundle_reads) == (0, 0, "whole")
    assert (made.cluster_request_bytes, made.bundle_request_bytes) == (None, None)
    assert min(made.tokens_per_second, made.prefill_tokens_per_second, made.prefill_chunk) > 0
    assert made.bottleneck in ("compute", "memory")
    assert isinstance(made.model_checksum, int)
    made.save(path=scratch / "plan.json")
    assert powerinfer2.Plan.load(path=scratch / "plan.json") == made
    for given in (made, scratch / "plan.json"):
        options = {"weights": "q8", "revision": "refs/pr/1", "mode": "fast", "draft": dense}
        options |= {"reader": "pread", "kernels": "scalar"}
        with powerinfer2.load("example/dense", plan=given, **options) as model:
            assert model.plan == made
            assert (model.runtime.reader, model.runtime.kernels) == ("pread", "scalar")

    placement = powerinfer2.GpuPlacement(
        adapter="a GPU",
        kind="discrete",
        memory=1 << 30,
        clusters=(1, 0),
        attention=(0,),
        predictors=(),
        head=True,
        neuron_share=0.25,
        firing_share=0.5,
    )
    variant = dataclasses.replace(made, gpu=placement)
    assert not placement.is_empty
    assert powerinfer2.Plan.from_json(text=variant.to_json()) == variant
    assert powerinfer2.make_plan(dense, device="snapdragon-8-gen-3").device != made.device


def catch_errors(dense, sparse, scratch):
    with pytest.raises(powerinfer2.BudgetError) as refusal:
        powerinfer2.load(dense, memory=1, context=8)
    with powerinfer2.load(dense, memory=refusal.value.minimum, context=8) as model:
        with pytest.raises(powerinfer2.ContextError) as overflow:
            model.logits(range(9))
        assert (overflow.value.tokens, overflow.value.context) == (9, 8)
        with pytest.raises(powerinfer2.ArgumentError):
            model.generate(PROMPT, top_p=2)
        with pytest.raises(TypeError):
            model.generate(7)
    with powerinfer2.load(sparse) as model, pytest.raises(powerinfer2.TemplateError):
        model.chat(MESSAGES)
    with pytest.raises(powerinfer2.PlanError):
        powerinfer2.Plan.from_json("{}")
    with pytest.raises(powerinfer2.CheckpointError):
        powerinfer2.load(scratch / "absent")
    (scratch / "cut.pi2").write_bytes(dense.read_bytes()[:9999])
    with pytest.raises(powerinfer2.ModelFileError):
        powerinfer2.load(scratch / "cut.pi2")

    bases = {
        powerinfer2.ArgumentError: ["BudgetError", "PlanError", "ContextError", "TemplateError"],
        powerinfer2.CheckpointError: ["UnsupportedModelError"],
        ValueError: ["ArgumentError", "CheckpointError", "ModelFileError"],
        powerinfer2.PowerInferError: [
            *("ArgumentError", "CheckpointError", "ModelFileError", "DownloadError"),
            *("StorageError", "GpuError", "StateError", "InternalError"),
        ],
        UserWarning: ["PowerInferWarning"],
    }
    for base, names in bases.items():
        for name in names:
            assert issubclass(getattr(powerinfer2, name), base)
            assert getattr(powerinfer2.errors, name) is getattr(powerinfer2, name)


def run(dense, sparse, checkpoint, scratch):
    assert isinstance(powerinfer2.__version__, str)
    convert(checkpoint, scratch)
    load(dense)
    with powerinfer2.load(dense, speculate=False) as model:
        generate(model)
        chat(model)
    score(sparse)
    plan(dense, scratch)
    catch_errors(dense, sparse, scratch)
