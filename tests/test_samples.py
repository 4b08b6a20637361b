"""Several answers at once, log-probabilities, and answers that keep to a schema."""

import json

import checkpoints
import jsonschema
import numpy as np
import pytest
from synthetic import Synthetic
from test_cli import cli

import powerinfer2

WARM = {"temperature": 1.5, "max_tokens": 90, "stop": ["a", "7"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": -5, "maximum": 120},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"anyOf": [{"enum": ["cat", "dög"]}, {"type": ["null", "boolean"]}]}},
}


def alone(model, prompt, count, **options):
    answers = (model.generate(prompt, seed=7 + index, **options) for index in range(count))
    return [(answer.tokens, answer.text, answer.finish_reason) for answer in answers]


def together(model, prompt, count, **options):
    answers = model.sample(prompt, count, seed=7, **options)
    return [(answer.tokens, answer.text, answer.finish_reason) for answer in answers]


@pytest.mark.parametrize(("length", "count"), [(3, 4), (64, 2), (63, 11), (200, 5)])
def test_each_sample_is_the_answer_for_its_seed(streamed_file, least_with_trunk, length, count):
    expected = alone(powerinfer2.load(streamed_file, context=300), "0" * length, count, **WARM)
    assert len({len(tokens) for tokens, _, _ in expected}) > 1
    for spare in (0, 3 << 20, 1 << 30):
        options = {"context": 300, "threads": 3 if spare else 1}
        memory = least_with_trunk(streamed_file, **options) + spare
        with powerinfer2.load(streamed_file, memory=memory, **options) as model:
            assert together(model, "0" * length, count, **WARM) == expected, spare


@pytest.mark.parametrize("name", ["opt", "falcon", "qwen2"])
def test_samples_of_other_families(tmp_path, name):
    model = powerinfer2.load(checkpoints.write(tmp_path, checkpoints.RECORDED[name]), threads=3)
    assert together(model, "0" * 50, 3, **WARM) == alone(model, "0" * 50, 3, **WARM)


def test_samples_with_predictors_survive_other_calls(tmp_path, least_memory):
    path = powerinfer2.convert(
        checkpoints.write_synthetic(tmp_path, Synthetic(512, 2, vocabulary=350))
    )
    model = powerinfer2.load(path, memory=least_memory(path, context=512), context=512)
    options = {"temperature": 1.0, "max_tokens": 30}
    expected, tokens = alone(model, "the sky", 3, **options), [[], [], []]
    assert together(model, "the sky", 3, **options) == expected
    for step, chunk in enumerate(model.stream("the sky", n=3, seed=7, **options)):
        tokens[chunk.index] += chunk.tokens
        if step in (20, 50):
            model.sample("is blue", 2, max_tokens=3)
    assert tokens == [own for own, _, _ in expected]


def test_samples_share_the_prompt_and_the_reads(tmp_path, least_memory):
    path = powerinfer2.convert(checkpoints.write(tmp_path, checkpoints.STREAMED["dense"]))
    model = powerinfer2.load(
        path, memory=least_memory(path, context=512), context=512, speculate=False
    )
    options = {"temperature": 1.0, "max_tokens": 20, "seed": 0}
    one, four = (
        max(own.stats.flash_bytes for own in model.sample("the", n, **options)) for n in (1, 4)
    )
    assert four < 1.2 * one


def test_limits(model):
    assert model.generate("the", json_schema=SCHEMA, stop="}").text.endswith("}")
    assert [answer.tokens for answer in model.sample("the", 3, max_tokens=0)] == [[], [], []]
    for n in (0, 129):
        with pytest.raises(powerinfer2.ArgumentError, match="`n`"):
            model.sample("the", n)
    with pytest.raises(powerinfer2.ArgumentError, match="`logprobs`"):
        model.generate("the", logprobs=21)


def test_logprobs_are_the_models_own(model):
    prompt, real = model.tokenize("the sky"), checkpoints.tokenizer("bytes").get_vocab_size()
    options = {"max_tokens": 12, "temperature": 2.0, "top_k": 9, "seed": 1, "logprobs": 3}
    for answer in model.sample("the sky", 2, **options):
        logits = model.logits(prompt + answer.tokens)[len(prompt) - 1 : -1, :real].astype(float)
        rows = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        assert [own.token for own in answer.logprobs] == answer.tokens
        for own, row in zip(answer.logprobs, rows, strict=True):
            assert own.logprob == pytest.approx(row[own.token], abs=1e-4)
            assert own.top == [(t, pytest.approx(row[t], abs=1e-4)) for t in np.argsort(-row)[:3]]
    assert model.generate("the", max_tokens=2).logprobs == []


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_a_hundred_answers_of_a_random_model_keep_to_a_schema(tmp_path, kind):
    model = powerinfer2.load(checkpoints.write(tmp_path, kind=kind))
    options = {"json_schema": SCHEMA, "temperature": 3.0, "max_tokens": 200}
    answers = model.sample([{"role": "user", "content": "?"}], 50, seed=0, **options)
    answers += [model.generate("the", seed=seed, **options) for seed in range(50)]
    for answer in answers:
        assert answer.finish_reason == "stop"
        jsonschema.validate(json.loads(answer.text), SCHEMA)
    assert len({answer.text for answer in answers}) > 90


def test_a_value_that_could_go_on_ends_only_when_it_is_whole(tmp_path):
    model = powerinfer2.load(checkpoints.write_scripted(tmp_path, ["x", "1", "2", "</s>"]))
    assert model.generate("x", json_schema={"type": "integer"}).text == "12"
    assert (
        json.loads(
            model.generate(
                "x", json_schema='{"type": "integer", "minimum": 500, "maximum": 9999}'
            ).text
        )
        >= 500
    )
    assert model.generate("x", json_schema=SCHEMA, max_tokens=3).finish_reason == "length"


@pytest.mark.parametrize(
    "schema",
    [
        "{",
        "[]",
        {"type": "colour"},
        {"type": "array", "uniqueItems": True},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"$ref": "https://example.invalid/schema"},
        {"type": "string", "pattern": "("},
        {"enum": ["a" * 300_000]},
        {"const": float("nan")},
    ],
    ids=lambda schema: str(schema)[:30],
)
def test_a_schema_that_cannot_be_enforced_is_refused(model, schema):
    with pytest.raises(powerinfer2.ArgumentError, match="json_schema"):
        model.stream("the", json_schema=schema)
    assert model.generate("the", json_schema={"const": "é"}).text == '"é"'


def test_a_schema_on_the_command_line(tiny_file, tmp_path):
    (tmp_path / "schema").write_text(json.dumps(SCHEMA, indent=1), "utf-16", newline="\r\n")
    outputs = {
        cli("run", tiny_file, "the", "--json-schema", own)[0]
        for own in (tmp_path / "schema", json.dumps(SCHEMA))
    }
    [output] = outputs
    jsonschema.validate(json.loads(output), SCHEMA)
