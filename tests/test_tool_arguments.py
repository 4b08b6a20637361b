"""A call's arguments keep their types and their text, and always fit the tool's schema."""

import json

import dialects
import jsonschema
import scripted
from replies import ASK, Parts, ask, choice, each_dialect, load, say, tool, tool_with

import powerinfer2

LFM = dialects.ALL["lfm"]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
PLACE = {
    "type": "object",
    "properties": {"name": STRING, "height": {"type": ["number", "null"]}},
    "required": ["name"],
}
EVERY_TYPE = {
    "type": "object",
    "$defs": {"place": PLACE, "unit": {"type": "string", "enum": ["C", "F"]}},
    "properties": {
        "text": STRING,
        "count": INTEGER,
        "ratio": {"type": "number"},
        "flag": {"type": "boolean"},
        "nothing": {"type": "null"},
        "unit": {"$ref": "#/$defs/unit"},
        "level": {"enum": [1, 2, "top"]},
        "note": {"anyOf": [STRING, {"type": "null"}], "default": None},
        "tags": {"type": "array", "items": STRING},
        "grid": {"type": "array", "items": {"type": "array", "items": {"type": "boolean"}}},
        "home": {"$ref": "#/$defs/place"},
        "trip": {"type": "array", "items": {"$ref": "#/$defs/place"}},
        "extra": {"type": "object"},
        "anything": {},
    },
}


def assert_arguments_arrive(folder, dialect, parameters, cases, name="save"):
    scripts = {f"case {n:02}": dialect.script(calls=[(name, own)]) for n, own in enumerate(cases)}
    with load(folder, dialect, scripts, longest=9) as model:
        options = {"tools": [tool_with(name, parameters)], "think": False, "max_tokens": 200}
        replies = [Parts.of(model.chat(say(cue), temperature=0, **options)) for cue in scripts]
    assert replies == [Parts(calls=[(name, arguments)]) for arguments in cases]
    # In Python `True == 1`, and in JSON it is not.
    found = [reply.calls[0][1] for reply in replies]
    assert json.dumps(found, sort_keys=True) == json.dumps(cases, sort_keys=True)


@each_dialect()
def test_arguments_of_every_type(tmp_path, dialect):
    cases = [
        {"text": "a", "count": -12, "ratio": 2.5e-07, "flag": False, "nothing": None},
        {"unit": "F", "level": 2, "note": None},
        {"level": "top", "note": "b", "tags": ["x", "y z"], "grid": [[True, False], []]},
        {"home": {"name": "Oslo", "height": None}, "trip": [{"name": "Rome", "height": 0.5}]},
        {"extra": {"a": {"b": [1, "2"]}, "c": {}}, "anything": [1]},
        {},
    ]
    assert_arguments_arrive(tmp_path, dialect, EVERY_TYPE, cases)


@each_dialect()
def test_awkward_strings_stay_as_they_are(tmp_path, dialect):
    texts = ["123", "true", "null", "", '{"a": [1]}', 'say "hi", (b=2)]}', "  a\n\n\tb\n"]
    texts += ["é 日本 👩‍👧", "<b>x</b> </para <tool", r"\d+\.x"]
    # LFM's template does not escape a quote, so its own rendering of one cannot be read.
    texts += ["it's"] * (dialect is not LFM)
    assert_arguments_arrive(tmp_path, dialect, closed(s=STRING), [{"s": text} for text in texts])


def test_python_strings_have_escapes(tmp_path):
    listed = r"""[save(a="it's \"x\"\n", b='it\'s \u00e9\\')]"""
    with load(tmp_path, LFM, f"<|tool_call_start|>{listed}<|tool_call_end|>") as model:
        reply = ask(model, tools=[tool("save", a=STRING, b=STRING)])
    assert reply == Parts(calls=[("save", {"a": 'it\'s "x"\n', "b": "it's é\\"})])


@each_dialect("hermes", "llama3", "mistral_args", "harmony")
def test_a_json_string_may_spell_markup(tmp_path, dialect):
    text = "</tool_call> <think> [ARGS] <|end|>"
    before, after = dialect.script(calls=[("save", {"text": "@"})]).split("@")
    pieces = [*scripted.pieces(before, dialect.markup), text[:5], text[5:]]
    with load(tmp_path, dialect, pieces + scripted.pieces(after, dialect.markup)) as model:
        reply = ask(model, tools=[tool("save", {"text": STRING})])
    assert reply == Parts(calls=[("save", {"text": text})])


@each_dialect()
def test_arguments_come_in_any_order_and_names_have_punctuation(tmp_path, dialect):
    properties = {"to": STRING, "top_k": INTEGER, "cc-list": STRING, "from": STRING}
    parameters = {"type": "object", "properties": properties, "required": ["to", "top_k"]}
    cases = [
        {"top_k": 1, "to": "a"},
        {"from": "b", "to": "a", "cc-list": "c", "top_k": 1},
        {"to": "a", "top_k": 1, "from": "b"},
    ]
    assert_arguments_arrive(tmp_path, dialect, parameters, cases, "mail.send-now_2")


@each_dialect("qwen_xml", "glm")
def test_the_schema_gives_a_type_to_what_stands_between_tags(tmp_path, dialect):
    digit = STRING | {"pattern": "^[0-9]$"}
    either = {"anyOf": [digit, INTEGER | {"minimum": 100}]}
    union = {"anyOf": [PLACE, closed(z=INTEGER)]}
    schema = closed(a=digit | {"type": ["string", "null"]}, b=either, c=either, d=union)
    written = {"a": "null", "b": "7", "c": "107 ", "d": '\n {"name": "x"}\n'}
    with load(tmp_path, dialect, dialect.script(calls=[("save", written)])) as model:
        reply = ask(model, tools=[tool_with("save", schema)])
    assert reply.calls == [("save", {"a": None, "b": "7", "c": 107, "d": {"name": "x"}})]


def closed(**properties):
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    return schema | {"additionalProperties": False}


# Bounded throughout, so that a random model comes to the end of a call.
SHORT = STRING | {"minLength": 1, "maxLength": 4}
BOUNDED = {
    "plain": closed(text=SHORT, flag={"type": "boolean"}, unit={"enum": ["C", "F", 3, None]}),
    "ranged": closed(
        count=INTEGER | {"minimum": -5, "maximum": 20},
        code=STRING | {"pattern": "^[A-C]{2}[0-9]$"},
        either={"anyOf": [{"const": "x"}, {"type": "null"}]},
    ),
    "nested": closed(
        items={"type": "array", "items": {"$ref": "#/$defs/item"}, "minItems": 1, "maxItems": 2}
    )
    | {"$defs": {"item": closed(name=SHORT, on={"type": "boolean"})}},
    "empty": closed(),
}
STRADDLING = (
    '>\n{"',
    '"}',
    '"}}',
    '": "',
    '", "',
    "</",
    ">\n<",
    "\n</",
    "')",
    "}]",
    ")]",
    "\\",
    "='",
)


@each_dialect()
def test_a_random_model_makes_valid_calls(tmp_path, dialect):
    tools = [tool_with(name, schema) for name, schema in BOUNDED.items()]
    for own in tools[::2]:
        own["function"]["strict"] = True
    path = scripted.convert_random(tmp_path, dialect.markup, words=STRADDLING)
    options = {"tools": tools, "think": False, "temperature": 1.5, "max_tokens": 500}
    with powerinfer2.load(path, threads=1) as model:
        for seed, name in enumerate([*BOUNDED, None]):
            forced = {"tool_choice": choice(name) if name else "required"}
            reply = model.chat(ASK, seed=seed, parallel_tool_calls=False, **forced, **options)
            assert (reply.finish_reason, reply.content) == ("stop", ""), reply.text
            [call] = reply.tool_calls
            assert call.name == (name or call.name)
            validator = jsonschema.Draft202012Validator(BOUNDED[call.name])
            assert validator.is_valid(call.arguments), reply.text
