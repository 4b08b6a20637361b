"""Schemas at their edges: hostile ones, large numbers, spacing, and what pydantic writes."""

import collections
import datetime
import enum
import itertools
import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

import checkpoints
import pydantic
import pytest
import schemas

import powerinfer2

INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}


def answers(model, schema, count=12):
    found = model.sample("the", count, json_schema=schema, seed=0, temperature=3, max_tokens=400)
    texts = [answer.text for answer in found if answer.finish_reason == "stop"]
    assert texts
    return texts


def test_random_schemas_are_answered_validly_or_refused(model):
    outcomes = [schemas.attempt(model, schemas.Generator(n).schema(), n, 80) for n in range(200)]
    endings = [outcome.ending for outcome in outcomes]
    assert "invalid" not in endings, outcomes[endings.index("invalid")]
    assert endings.count("stop") > 70


def test_no_extreme_crashes_a_thread_with_a_small_stack(tiny_file, python):
    code = """
        import contextlib, threading
        sys.path.append(sys.argv[2])
        import schemas

        def attack():
            for make in schemas.EXTREMES.values():
                for size in (30, 900, 1200, 20_000):
                    options = {"json_schema": make(size), "seed": 0, "temperature": 1.5}
                    with contextlib.suppress(powerinfer2.ArgumentError):
                        answer = model.generate("JSON:", max_tokens=4, **options)
                        answers.append((answer, options["json_schema"]))
            print("survived")

        model, answers = powerinfer2.load(sys.argv[1]), []
        threading.stack_size(512 << 10)
        thread = threading.Thread(target=attack)
        thread.start()
        thread.join()
        # The validator itself needs a large stack.
        for answer, schema in answers:
            assert answer.finish_reason != "stop" or schemas.is_valid(answer.text, schema)
    """
    assert python(code, tiny_file, Path(schemas.__file__).parent) == "survived"


def test_a_long_chain_of_references_has_a_stated_limit(model):
    assert answers(model, schemas.EXTREMES["chain"](300))
    with pytest.raises(powerinfer2.ArgumentError, match="over 1000 schemas"):
        model.stream("the", json_schema=schemas.EXTREMES["chain"](1200))


def test_the_model_spaces_json_as_it_likes_and_the_text_is_one_line(tmp_path):
    pieces = ["{\n  ", '"name"', ":", '"a,\\"b: "', ",\n\t", '"age":[', "1 ,2", "]\n}"]
    tokenizer = checkpoints.tokenizer("bytes")
    tokenizer.add_tokens(pieces)
    script = list(map(tokenizer.token_to_id, pieces))
    folder = checkpoints.write_scripted(tmp_path, ["x", *script])
    tokenizer.save(str(folder / "tokenizer.json"))
    answer = powerinfer2.load(folder).generate("x", json_schema={"type": "object"})
    assert (answer.tokens, answer.finish_reason) == (script, "stop")
    assert answer.text == '{"name": "a,\\"b: ", "age": [1, 2]}'


def test_a_model_that_loves_whitespace_still_ends(tmp_path):
    model = powerinfer2.load(checkpoints.write_scripted(tmp_path, ["[", "Ċ", "Ġ", "Ġ"]))
    schema = {"const": [True]}
    assert model.generate("x", json_schema=schema, max_tokens=16).text == "[true]"


@pytest.mark.parametrize(
    "schema",
    [
        INT64,
        INT64 | {"minimum": 1234567890123456789},
        {"type": "integer", "exclusiveMinimum": 2**53, "maximum": 2**53 + 99},
        {"type": "integer", "maximum": -(2**62) - 1},
        {"type": "integer", "minimum": 0, "maximum": 2**64 - 1},
        {"type": "number", "minimum": -1.7e308, "maximum": 1.7e308},
        {"enum": [10**18, 1e16, 2**53 - 1, 0.12345678901234568]},
    ],
    ids=str,
)
def test_large_numbers_are_in_range(model, schema):
    assert all(schemas.is_valid(text, schema) for text in answers(model, schema))


@pytest.mark.parametrize(("low", "high"), [(0, 0.5), (1, 1.5), (-0.5, 0), (-7.5, -7), (0, 1)])
def test_an_exclusive_bound_is_never_the_answer(model, low, high):
    schema = {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}
    assert all(schemas.is_valid(text, schema) for text in answers(model, schema, 30))


@pytest.mark.parametrize("literal", [1234567890123456789, [{"a": 2**53 + 1}], 10**25 + 1])
def test_a_number_that_would_change_is_refused(model, literal):
    with pytest.raises(powerinfer2.ArgumentError, match="too many digits"):
        model.stream("the", json_schema={"enum": [1, literal]})


def test_keys_are_not_repeated(model):
    schema = {"type": "object", "minProperties": 3, "maxProperties": 3}
    schema |= {"patternProperties": {"^[abc]$": {"type": "null"}}, "additionalProperties": False}
    for text in answers(model, schema):
        assert json.loads(text).keys() == set("abc")
    with pytest.raises(powerinfer2.ArgumentError, match="json_schema"):
        answers(model, schema | {"minProperties": 4, "maxProperties": 4})
    # A model that goes on after the last key has to repeat one.
    for text in answers(model, schema | {"maxProperties": 9}):
        assert json.loads(text).keys() == set("abc")


@pytest.mark.parametrize(
    ("field", "more"),
    [
        ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, {}),
        ({"type": "string", "pattern": "(?i)^[a-f0-9]{8}-[a-f0-9]{4}$"}, {"minProperties": 1}),
    ],
)
def test_a_large_form_fits_in_the_least_memory(tiny_file, least_memory, field, more):
    model = powerinfer2.load(tiny_file, memory=least_memory(tiny_file, context=512), context=512)
    properties = {f"field{index}": field for index in range(800)}
    schema = {"type": "object", "properties": properties, "required": [*properties]} | more
    assert model.generate("the", json_schema=schema, max_tokens=30).text.startswith('{"field0": ')


@pytest.mark.parametrize(
    "schema",
    [
        {
            "type": "object",
            "properties": {"child": {"$ref": "#"}},
            "patternProperties": {"^x-$": {"type": "null"}},
            "additionalProperties": False,
        },
        {"type": "array", "maxItems": 1, "items": {"oneOf": [{"$ref": "#"}, {"type": "null"}]}},
    ],
)
def test_recursive_schemas(model, schema):
    assert all(schemas.is_valid(text, schema) for text in answers(model, schema))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


class Box(pydantic.BaseModel, extra="forbid"):
    kind: Literal["box"]
    holds: "Annotated[Cat | Box, pydantic.Field(discriminator='kind')]"


@pytest.mark.parametrize(
    "kind",
    [
        Path,
        bytes,
        pydantic.UUID4,
        pydantic.SecretStr,
        dict[Colour, bool],
        dict[Literal["a", "b"], None],
        dict[uuid.UUID, None],
        dict[datetime.date, None],
        dict[datetime.datetime, None],
        Box,
        dict[Annotated[str, pydantic.Field(max_length=2)], bool],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
    ids=str,
)
def test_pydantic_accepts_the_answers_to_its_schemas(model, kind):
    adapter = pydantic.TypeAdapter(kind)
    for text in answers(model, adapter.json_schema()):
        adapter.validate_json(text)


def test_a_steady_flow_of_requests_does_not_fill_their_schemas_room(tiny_file, least_memory):
    """The pattern's lexer grows with every answer, and some answer is always unfinished."""
    model = powerinfer2.load(tiny_file, memory=least_memory(tiny_file, context=512), context=512)
    schema = {"type": "string", "pattern": "^[a-z]*[a-m][a-z]{40}0{400}$"}
    unfinished = collections.deque(maxlen=1)
    for seed in range(120):
        unfinished.append(model.stream("the", json_schema=schema, temperature=3, seed=seed))
        assert len(list(itertools.islice(unfinished[0], 60))) == 60


def test_references_by_id_anchor_and_pointer(model):
    inner = {"$id": "urn:inner", "$ref": "#/$defs/a", "$defs": {"a": {"const": "inner"}}}
    definitions = {"a": {"const": "outer"}, "b/c": {"$anchor": "here", "const": 1}}
    items = [inner, {"$ref": "#/$defs/a"}, {"$ref": "#here"}, {"$ref": "#/$defs/b~1c"}]
    schema = {"type": "array", "prefixItems": items, "minItems": 4, "items": False}
    assert set(answers(model, schema | {"$defs": definitions})) == {'["inner", "outer", 1, 1]'}
