"""Replies at the borders between their parts: stop strings, stray markup and unclosed parts."""

import random
from dataclasses import replace

import dialects
import pytest
from replies import ASK, CLOCK, OSLO, ROME, TOOLS, Parts, ask, each_dialect, load
from scripted import Preferring, pieces

import powerinfer2
from powerinfer2._reply import arguments
from powerinfer2._reply.calls import CallReader
from powerinfer2._reply.dialects import DIALECTS
from powerinfer2._reply.layout import AllowedCalls, Layout
from powerinfer2._reply.reader import ReplyReader
from powerinfer2._reply.tools import toolbox

HERMES, LLAMA = dialects.ALL["hermes"], dialects.ALL["llama3"]
TOOLBOX = toolbox(TOOLS, "auto", is_parallel=True)


@each_dialect("hermes", "qwen_xml", "harmony", "gemma4")
def test_a_stop_string_spares_the_reasoning_and_what_follows_it(tmp_path, dialect):
    reasoning = "Hm.\n\nSo a > b."

    def script(**reply):
        """As in real vocabularies, the content does not share a token with the blank before it."""
        text = dialect.script(reasoning=reasoning, **reply)
        return [
            own for part in text.partition("Yes") for own in pieces(part, dialect.markup) if own
        ]

    scripts = {"": script(content="Yes.\n\nOr > no."), "Ring up": script(calls=[OSLO])}
    with load(tmp_path, dialect, scripts) as model:
        for stop, content in [("\n", "Yes."), ("\n\n", "Yes."), (">", "Yes.\n\nOr ")]:
            for tools in (None, TOOLS):
                assert ask(model, think=True, stop=stop, tools=tools) == Parts(content, reasoning)
            calling = [{"role": "user", "content": "Ring up"}]
            reply = ask(model, calling, think=True, stop=stop, tools=TOOLS)
            assert reply == Parts("", reasoning, [OSLO])


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_a_stop_string_may_be_the_reasonings_closer(tmp_path, tools):
    with load(tmp_path, HERMES, HERMES.script("Yes.", "Hm.")) as model:
        reply = model.chat(ASK, think=True, stop="</think>", tools=tools)
    assert (reply.reasoning.strip(), reply.content, reply.stop_string) == ("Hm.", "", "</think>")


@pytest.mark.parametrize(
    ("name", "script", "expected"),
    [
        ("hermes", "<think>Hm, so", Parts(reasoning="Hm, so")),
        ("harmony", "<|channel|>analysis<|message|>Hm, so", Parts(reasoning="Hm, so")),
        (
            "harmony",
            "<|channel|>final<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.weather<|message|>{"bad": 1}<|call|>',
            Parts("Wait."),
        ),
        ("gemma4", '<channel|>Hi<channel|> there<|"|>.<tool_call|>', Parts("Hi there.")),
        ("mistral_args", "Hi[ARGS] there[/THINK].", Parts("Hi there.")),
        ("granite3", '[{"name": "we', Parts('[{"name": "we')),
    ],
    ids=["open", "open_harmony", "after_final", "strays", "control_strays", "half_a_head"],
)
def test_replies_with_markup_out_of_place(tmp_path, name, script, expected):
    with load(tmp_path, dialects.ALL[name], script) as model:
        assert ask(model, think=True, tools=TOOLS) == expected


@pytest.mark.parametrize(
    ("name", "template", "value"),
    [
        ("llama3", '{"name": "weather", "parameters": %s}', {"json_schema": {"type": "object"}}),
        ("llama3", '{"name": "weather", "parameters": %s}', {"regex": ".*"}),
        ("granite3", '[{"name": "weather", "arguments": %s}]', {"json_schema": {"type": "array"}}),
    ],
    ids=["object", "regex", "array"],
)
def test_a_value_that_looks_like_a_call_is_content(tmp_path, name, template, value):
    with load(tmp_path, dialects.ALL[name], template % '{"bad": 1}') as model:
        assert ask(model, tools=TOOLS, **value) == Parts(template % '{"bad": 1}')


def test_a_bare_call_is_checked_beside_a_value_that_cannot_look_like_it(tmp_path):
    person = {"type": "object", "properties": {"name": {"type": "string"}, "age": {}}}
    script = Preferring(*(LLAMA.script(calls=[own]) for own in (("weather", {"bad": 1}), OSLO)))
    with load(tmp_path, LLAMA, script, longest=2) as model:
        for value in (
            {"json_schema": person | {"required": ["name", "age"]}},
            {"json_schema": person | {"additionalProperties": False}},
            {"regex": r"[a-c]{2}\.\d+"},
        ):
            assert ask(model, tools=TOOLS, **value) == Parts(calls=[OSLO])


@each_dialect("hermes", "harmony")
def test_a_value_cannot_continue_a_content(tmp_path, dialect):
    options = {"continue_final_message": True, "regex": r"\d\d", "think": None}
    with load(tmp_path, dialect, ["42"]) as model:
        assert ask(model, [*ASK, dialects.reply("")], **options) == Parts("42")
        with pytest.raises(powerinfer2.ArgumentError, match="`continue_final_message`"):
            ask(model, [*ASK, dialects.reply("4")], **options)


def test_a_template_that_only_names_the_closer_gets_no_empty_reasoning(tmp_path):
    markup = replace(LLAMA.markup, template=LLAMA.markup.template + "{# </think> #}")
    with load(tmp_path, replace(LLAMA, markup=markup), "") as model:
        assert model.encode_prompt(ASK, think=False).ids == model.encode_prompt(ASK).ids


@each_dialect("harmony", "llama3")
def test_results_find_their_calls_by_id(tmp_path, dialect):
    message = dialects.reply(calls=[CLOCK, OSLO])
    noon, snow = (
        {"role": "tool", "tool_call_id": call["id"], "content": content}
        for call, content in zip(message["tool_calls"], ("NOON", "SNOW"), strict=True)
    )
    with load(tmp_path, dialect, "") as model:
        prompt = model.detokenize(model.encode_prompt([*ASK, message, snow, noon]).ids)
    assert sorted(["NOON", "SNOW", "Oslo", "clock"], key=prompt.index) == [
        "Oslo",
        "SNOW",
        "clock",
        "NOON",
    ]


def test_a_long_call_is_parsed_once(monkeypatch):
    [gemma] = [own for own in DIALECTS if own.name == "gemma4"]
    text = "call:clock{x:[" + "{a:1}," * 300 + "2]}<tool_call|>"
    read, parses = arguments.read, []
    monkeypatch.setattr(arguments, "read", lambda *given: parses.append(1) or read(*given))
    reader = CallReader(gemma, TOOLBOX.tools)
    [call] = [call for character in text for call in reader.feed(character)]
    assert (len(call.arguments["x"]), len(parses)) == (301, 1)


@each_dialect()
def test_the_reader_gives_the_same_parts_at_every_split(tmp_path, dialect):
    with load(tmp_path, dialect, "") as model:
        chat, opening = model._encoder.chat, model.encode_prompt(ASK, think=True).opening
        calls = AllowedCalls(chat.tool_format.dialect, TOOLBOX)
    layout = Layout(opening, chat.thinking, calls)
    draw = random.Random(dialect.markup.template)

    def text():
        phrases = ["é", " ", "\n\n", "<", "</thin", "<tool", "<|", "[", "}", '"', "),", "to=", "]"]
        return "x" + "".join(draw.choices(phrases, k=5)) + "y"

    for count in range(3):
        calls = [("weather", {"city": text()}), ROME][: count if dialect.has_parallel_calls else 1]
        calls *= bool(count)
        content = text() * (dialect.has_text_before_calls or not calls)
        expected = Parts(content, text() * dialect.can_think, calls)
        script = dialect.script(content, expected.reasoning, calls).removesuffix(dialect.call_end)
        splits = [[script[:at], script[at:]] for at in range(len(script) + 1)]
        for *texts, last in [*splits, list(script)]:
            reader = ReplyReader(layout)
            fed = [*map(reader.feed, texts), reader.feed(last, "stop")]
            found = Parts(
                "".join(own.content for own in fed),
                "".join(own.reasoning for own in fed),
                [(call.name, call.arguments) for own in fed for call in own.tool_calls],
            )
            assert found == expected, texts
