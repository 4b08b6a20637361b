"""Tools whose schemas are too large to enforce, or have parts that cannot be enforced."""

import sys
import warnings

import dialects
import pytest
import scripted
from replies import ASK, Parts, each_dialect, load, tool
from scripted import Preferring

import powerinfer2

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
OPTIONS = {"think": False, "temperature": 0, "max_tokens": 150}
TAGGED = dialects.ALL["qwen_xml"]


def calls_of(model, tools):
    return Parts.of(model.chat(ASK, tools=tools, **OPTIONS)).calls


def strict(own):
    return own | {"function": own["function"] | {"strict": True}}


def many(count, arguments):
    """Each tool's arguments have names of their own, so that no two tools share a rule."""
    return [
        tool(
            f"tool_{n}", **{f"option_{n}_{k}": STRING | {"title": f"{n}"} for k in range(arguments)}
        )
        for n in range(count)
    ]


@each_dialect("hermes", "qwen_xml", "llama3", "granite3", "harmony", "gemma4", "lfm")
def test_many_tools_work_in_the_least_memory(tmp_path, dialect):
    schemas = {"text": STRING, "count": INTEGER, "tags": {"type": "array"}, "draft": STRING}
    call = ("save", {"text": "12", "count": 12, "tags": ["a"], "draft": "[x] y"})
    path = scripted.convert(tmp_path, dialect.script(calls=[call]), dialect.markup, context=512)
    with pytest.raises(powerinfer2.PowerInferError) as refused:
        powerinfer2.load(path, threads=1, memory=1 << 20)
    with powerinfer2.load(path, threads=1, memory=refused.value.minimum + (1 << 19)) as model:
        prompt = model.encode_prompt(ASK, think=False)

        def calls(others):
            reply = model.generate(prompt, tools=[tool("save", schemas), *others], max_tokens=150)
            return Parts.of(reply).calls

        with warnings.catch_warnings(action="error"):
            assert calls(many(100, 4)) == [call]
        with pytest.warns(powerinfer2.PowerInferWarning, match="253 more may have any arguments"):
            assert calls(many(255, 6)) == [call]


@each_dialect("hermes", "qwen_xml", "gemma4", "lfm")
def test_one_bad_schema_leaves_types_and_enums_enforced(tmp_path, dialect):
    wrong, right = (("save", {"note": "12", "unit": unit}) for unit in "KC")
    script = Preferring(*(dialect.script(calls=[own]) for own in (wrong, right)))
    note = {"anyOf": [STRING | {"pattern": "^(?!x)"}, {"type": "null"}]}
    saving = tool("save", {"note": note, "unit": {"enum": ["C", "F"]}})
    with load(tmp_path, dialect, script, longest=2) as model:
        for other, effect in [
            ({"type": "STRING", "minLength": -1}, "'save', 'other' ignore patterns"),
            ({"$ref": "#/nowhere"}, "'save' ignore patterns.*'other' keep only to"),
        ]:
            with pytest.warns(powerinfer2.PowerInferWarning, match=effect):
                assert calls_of(model, [saving, tool("other", {"x": other})]) == [right]


def test_a_bare_number_is_read_as_the_option_that_holds(tmp_path):
    date = STRING | {"format": "date"}
    with load(tmp_path, TAGGED, TAGGED.script(calls=[("save", {"x": 12})])) as model:
        for options, expected in [
            ([date, INTEGER | {"minimum": 0}], 12),
            ([date, {"type": "number", "multipleOf": 0.1, "exclusiveMaximum": 13}], 12),
            ([STRING, INTEGER | {"minimum": 20}], "12"),
            ([STRING, INTEGER | {"multipleOf": 5}], "12"),
        ]:
            tools = [tool("save", {"x": {"anyOf": options}})]
            assert calls_of(model, tools) == [("save", {"x": expected})]


@each_dialect("qwen_xml", "gemma4", "lfm")
def test_strict_refuses_what_a_bare_value_cannot_keep_to(tmp_path, dialect):
    with load(tmp_path, dialect, "Hi") as model:
        for schema, named in [
            (STRING | {"not": {"const": "a"}}, "`not`"),
            ({"enum": [True, False], "not": {"const": True}}, "`not`"),
            (STRING | {"format": "email"}, "email"),
        ]:
            assert calls_of(model, [tool("save", x=schema)]) == []
            with pytest.raises(powerinfer2.ArgumentError, match=named):
                calls_of(model, [strict(tool("save", x=schema))])
        with pytest.raises(powerinfer2.ArgumentError, match=r"`tools`.*surrogate"):
            model.generate(model.encode_prompt(ASK), tools=[tool("save", x={"enum": ["\ud800"]})])


@pytest.mark.parametrize(
    ("name", "script"),
    [
        (
            "gemma4",
            '<|tool_call>call:save{x:{<|"|>a b<|"|>:1e999},y:<|"|>\n<|"|>}<tool_call|>',
        ),
        ("lfm", r"""<|tool_call_start|>[save(x={"a b": 1e999}, y='\n')]<|tool_call_end|>"""),
        (
            "hermes",
            r'<tool_call>{"name":"save","arguments":{"x":{"a b":1e999},"y":"\n"}}</tool_call>',
        ),
    ],
    ids=lambda value: value[:6],
)
def test_open_objects_escapes_and_huge_numbers(tmp_path, name, script):
    bounded = STRING | {"minLength": 1, "maxLength": 65536}
    tools = [tool("save", x={"type": "object", "properties": {}}, y=bounded)]
    with load(tmp_path, dialects.ALL[name], script) as model:
        assert calls_of(model, tools) == [("save", {"x": {"a b": sys.float_info.max}, "y": "\n"})]


def test_a_large_bound_is_dropped(tmp_path):
    words = [f"{n:0100}" for n in range(21)]
    script = ["<tool_call>", "<function=save><parameter=x>\n", *words, "\n</parameter>"]
    with load(tmp_path, TAGGED, [*script, "</function>", "</tool_call>"]) as model:
        saving = tool("save", {"x": STRING | {"maxLength": 2001}})
        assert calls_of(model, [saving]) == [("save", {"x": "".join(words)})]
