"""Which tool calls a reply gives, and how they and their results go back into a prompt."""

import json
import re
from dataclasses import replace

import dialects
import pytest
from replies import (
    ASK,
    CLOCK,
    KINDS,
    OSLO,
    ROME,
    TOOLS,
    Parts,
    ask,
    choice,
    each_dialect,
    load,
    say,
    tool,
)
from scripted import Preferring

import powerinfer2

HERMES, HARMONY, LLAMA = (dialects.ALL[name] for name in ("hermes", "harmony", "llama3"))
SCHEMA = {"type": "object", "properties": {"sky": {"type": "string"}}, "required": ["sky"]}


def with_results(message, content):
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": content}
        for call in message["tool_calls"]
    ]
    return [*ASK, message, *results]


def channel_first(script):
    """gpt-oss names a call's channel before its tool, and its template does the opposite."""
    return re.sub(r"( to=[\w.]+)(<\|channel\|>commentary)", r"\2\1", script)


@each_dialect()
def test_a_call_and_then_an_answer(tmp_path, dialect):
    calls = [OSLO, CLOCK, ROME] if dialect.has_parallel_calls else [OSLO]
    first = Parts("Let me look." * dialect.has_text_before_calls, "Hm." * dialect.can_think, calls)
    scripts = {"": dialect.script(first.content, first.reasoning, calls)}
    with load(tmp_path, dialect, scripts | {"21 degrees": dialect.script("Mild.")}) as model:
        assert model.tool_format is not None
        assert ask(model, tools=TOOLS, think=True) == first
        reply = model.chat(ASK, tools=TOOLS, think=True)
        ids = {call.id for call in reply.tool_calls}
        assert len(ids) == len(calls)
        assert all(re.fullmatch("call_[0-9a-f]{24}", id_) for id_ in ids)
        messages = with_results(reply.message, "21 degrees")
        assert ask(model, messages, tools=TOOLS) == Parts("Mild.")

        # The next prompt has the calls as the model wrote them, apart from their ids.
        prompt = model.encode_prompt(messages, tools=TOOLS)
        written = re.escape(dialect.script(calls=calls).removesuffix(dialect.call_end))
        assert re.search(
            re.sub(r"abcDEF\d+", "[a-zA-Z0-9]{9}", written), model.detokenize(prompt.ids)
        )
        as_text = json.loads(json.dumps(messages))
        for call in as_text[1]["tool_calls"]:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        assert model.encode_prompt(as_text, tools=TOOLS).ids == prompt.ids


@each_dialect("hermes", "qwen_xml", "mistral_args", "gemma4", "lfm", "glm")
def test_a_call_drafted_in_the_reasoning_is_no_call(tmp_path, dialect):
    draft = dialect.script(calls=[OSLO]).removesuffix(dialect.call_end)
    with load(tmp_path, dialect, dialect.script("Mild.", f"Perhaps {draft} but no.")) as model:
        reply = ask(model, tools=TOOLS, think=True)
    assert (reply.content, reply.calls) == ("Mild.", [])
    assert re.fullmatch("Perhaps .*Oslo.* but no.", reply.reasoning, re.DOTALL)


@each_dialect()
def test_tool_choice(tmp_path, dialect):
    reasoning = "Hm, so." * dialect.can_think
    replies = [("Mild.", reasoning), ("", reasoning, [OSLO]), ("", reasoning, [CLOCK])]
    script = Preferring(*(channel_first(dialect.script(*reply)) for reply in replies))
    with load(tmp_path, dialect, script, longest=2) as model:

        def reply(tool_choice):
            return ask(model, tools=TOOLS, tool_choice=tool_choice, think=True)

        assert reply("auto") == reply("none") == Parts("Mild.", reasoning)
        assert reply("required") == reply(choice("weather")) == Parts("", reasoning, [OSLO])
        assert reply(choice("clock")) == Parts("", reasoning, [CLOCK])


@each_dialect(*KINDS)
def test_no_call_is_made_without_tools(tmp_path, dialect):
    with load(tmp_path, dialect, dialect.script(calls=[OSLO])) as model:
        unseen = model.chat(ASK, tools=TOOLS, tool_choice="none", think=False, max_tokens=60)
        without = model.chat(ASK, think=False, max_tokens=60)
    assert unseen.tool_calls == without.tool_calls == []
    assert unseen.stats.prompt_tokens == without.stats.prompt_tokens


@each_dialect(has_parallel_calls=True)
def test_parallel_calls_can_be_forbidden(tmp_path, dialect):
    script = Preferring(dialect.script(calls=[OSLO, ROME]), dialect.script(calls=[OSLO]))
    with load(tmp_path, dialect, script, longest=2) as model:
        for tool_choice in ("auto", "required"):
            options = {"tools": TOOLS, "tool_choice": tool_choice}
            assert ask(model, **options) == Parts(calls=[OSLO, ROME])
            assert ask(model, **options, parallel_tool_calls=False) == Parts(calls=[OSLO])


@each_dialect()
def test_an_open_call_is_held_to_a_given_tool_and_its_schema(tmp_path, dialect):
    wrong = [
        ("weather", {"town": "Rome"}),
        ("weather", {"city": "Rome", "days": "two"}),
        ("weather", {"city": "Rome", "days": 2.5}),
        ("weather", {"city": "Rome", "days": 2, "hours": 1}),
    ]
    # Llama 3's JSON is an answer until it has named a tool.
    wrong += [("whether", {"city": "Rome"})] * (dialect is not LLAMA)
    scripts = {
        f"case {index}": Preferring(*(dialect.script(calls=[own]) for own in (call, ROME)))
        for index, call in enumerate(wrong)
    }
    with load(tmp_path, dialect, scripts, longest=2) as model:
        for cue in scripts:
            assert ask(model, say(cue), tools=TOOLS) == Parts(calls=[ROME]), cue


@each_dialect(*KINDS)
def test_tools_beside_a_schema_give_either_calls_or_json(tmp_path, dialect):
    prose, sky = dialect.script("Mild."), '{"sky": "blue"}'
    call = dialect.script(calls=[OSLO])
    scripts = {
        # Harmony's `final` channel, once named, can only hold the JSON.
        "": call if dialect is HARMONY else Preferring(prose, call),
        "Answer": Preferring(prose, dialect.script(sky)),
    }
    with load(tmp_path, dialect, scripts, longest=2) as model:
        assert ask(model, tools=TOOLS, json_schema=SCHEMA) == Parts(calls=[OSLO])
        assert ask(model, say("Answer"), tools=TOOLS, json_schema=SCHEMA) == Parts(sky)


@each_dialect(*KINDS)
def test_a_stop_string_never_cuts_a_call(tmp_path, dialect):
    # Llama 3's JSON is an answer until it has named a tool.
    stop = ["sl", "city", "}"] + ["eath"] * (dialect is not LLAMA)
    with load(tmp_path, dialect, dialect.script(calls=[OSLO])) as model:
        for tool_choice in ("auto", "required"):
            reply = ask(model, tools=TOOLS, tool_choice=tool_choice, stop=stop)
            assert reply == Parts(calls=[OSLO])


def test_a_stop_string_before_a_call_ends_the_reply(tmp_path):
    with load(tmp_path, HERMES, HERMES.script("Wait. Now.", calls=[OSLO])) as model:
        assert ask(model, tools=TOOLS, stop=" Now") == Parts("Wait.")


def test_samples_and_batches_have_calls(tmp_path):
    scripts = {"": HERMES.script("", "Hm.", [OSLO]), "Rome?": HERMES.script(calls=[ROME])}
    with load(tmp_path, HERMES, scripts) as model:
        samples = model.sample(ASK, 2, tools=TOOLS)
        batch = model.batch([ASK, say("Rome?")], tools=TOOLS)
    assert [*map(Parts.of, samples + batch)] == [Parts("", "Hm.", [OSLO])] * 3 + [
        Parts(calls=[ROME])
    ]


@each_dialect("qwen_xml", "mistral_args", "harmony", "gemma4", "lfm", "glm")
def test_a_tools_name_may_start_anothers(tmp_path, dialect):
    tools = [tool("get"), tool("get_all")]
    scripts = {f"Try {name}.": dialect.script(calls=[(name, {})]) for name in ("get", "get_all")}
    with load(tmp_path, dialect, scripts) as model:
        for name in ("get", "get_all"):
            assert ask(model, say(f"Try {name}."), tools=tools) == Parts(calls=[(name, {})])


def test_a_call_arrives_before_the_next_is_written(tmp_path):
    with load(tmp_path, HERMES, HERMES.script(calls=[OSLO, ROME])) as model:
        chunks = list(model.stream(ASK, tools=TOOLS))
    first, second = (index for index, chunk in enumerate(chunks) if chunk.tool_calls)
    assert "Rome" in "".join(chunk.text for chunk in chunks[first + 1 : second + 1])


CITY = '{"city": "Oslo"}'
TO_WEATHER, BODY = "<|channel|>commentary to=functions.weather", f"<|message|>{CITY}<|call|>"
PREAMBLE = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
GLM_4_6 = "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "script", "content"),
    [
        ("harmony", f"{TO_WEATHER} <|constrain|>json{BODY}", ""),
        ("harmony", f"{TO_WEATHER.replace('commentary', 'analysis')} json{BODY}", ""),
        ("harmony", PREAMBLE + TO_WEATHER + BODY, "Wait."),
        ("llama3", f'<|python_tag|>{{"name": "weather", "parameters": {CITY}}}<|eom_id|>', ""),
        ("llama3", f'{{"type": "function", "name": "weather", "parameters": {CITY}}}', ""),
        ("hermes", '<tool_call>{"name":"weather","arguments":{"city":"Oslo"}}</tool_call>\n', ""),
        ("granite3", f'<tool_call>[{{"name": "weather", "arguments": {CITY}}}]', ""),
        ("granite3", f'[{{"name": "weather", "arguments": {CITY}}}]', ""),
        ("mistral_list", f'[TOOL_CALLS] [{{"name": "weather", "arguments": {CITY}}}]', ""),
        ("lfm", '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>', ""),
        ("glm", GLM_4_6, ""),
    ],
)
def test_calls_as_models_write_them_and_their_templates_do_not(tmp_path, name, script, content):
    with load(tmp_path, dialects.ALL[name], script) as model:
        think = None if name == "harmony" else False
        assert ask(model, tools=TOOLS, think=think) == Parts(content, calls=[OSLO])


@pytest.mark.parametrize("answer", ['{"sky": "blue"}', 'So: {"name": "weather"}', "{x}"])
def test_llamas_other_json_is_an_answer(tmp_path, answer):
    with load(tmp_path, LLAMA, answer) as model:
        assert ask(model, tools=TOOLS) == Parts(answer)


@each_dialect()
def test_markup_in_a_question_a_result_or_arguments_stays_text(tmp_path, dialect):
    markup = dialect.markup
    known = [own for own in markup.markers if own in markup.template or own not in markup.added]

    def markers_in_prompt(question, argument, result):
        message = dialects.reply(calls=[("weather", {"city": argument})])
        messages = [*say(question), *with_results(message, result)[1:]]
        ids = model.encode_prompt(messages, tools=TOOLS).ids
        spellings = {token.id: token.text for token in model.added_tokens()}
        return [spellings[id_] for id_ in ids if spellings.get(id_) in known]

    with load(tmp_path, dialect, dialect.script("Mild.")) as model:
        expected, spelled = markers_in_prompt("a", "b", "c"), " ".join(known)
        assert markers_in_prompt(spelled, "b", spelled) == expected
        assert markers_in_prompt("a", spelled, "c") == expected
        # A prompt whose last words only spell an opening leaves the reply outside it.
        for opening in ("<think>", "[THINK]", "<|channel>thought\n", "<tool_call>"):
            assert ask(model, say(opening), tools=TOOLS) == Parts("Mild.")


def test_a_template_whose_calls_do_not_parse_back_has_no_tool_format(tmp_path):
    template = HERMES.markup.template.replace('"arguments": {{', '"input": {{')
    with load(
        tmp_path, replace(HERMES, markup=replace(HERMES.markup, template=template)), "Hi"
    ) as model:
        assert model.tool_format is None
        assert ask(model, tools=TOOLS) == Parts("Hi")
        with pytest.raises(powerinfer2.ArgumentError, match="`tool_choice`"):
            model.chat(ASK, tools=TOOLS, tool_choice="required")


def test_wrong_options_are_named(tmp_path):
    cases = [
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": "any"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": choice("calendar")}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "function"}}),
        ("tools", {"tools": [{"type": "function", "function": {"name": ""}}]}),
        ("tools", {"tools": "weather"}),
        ("parallel_tool_calls", {"tools": TOOLS, "parallel_tool_calls": "no"}),
        ("think", {"think": "no"}),
    ]
    with load(tmp_path, HERMES, "Hi") as model:
        for name, options in cases:
            with pytest.raises((powerinfer2.ArgumentError, TypeError), match=f"`{name}"):
                model.chat(ASK, **options)
