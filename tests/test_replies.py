"""A reply's reasoning and content, and the options that shape them."""

import json
import random
import re
from dataclasses import replace

import dialects
import pytest
import scripted
from replies import ASK, CLOCK, KINDS, OSLO, ROME, TOOLS, Parts, ask, each_dialect, load, say
from scripted import Preferring

import powerinfer2

HERMES = dialects.ALL["hermes"]
SCHEMA = {"type": "object", "properties": {"sky": {"enum": ["blue"]}}, "required": ["sky"]}
BLUE = '{"sky": "blue"}'


@each_dialect()
def test_reasoning_comes_apart_from_the_answer(tmp_path, dialect):
    reasoning, content = "Hm: a < b.\n\nSo é." * dialect.can_think, "Yes,\n\n[日本] <b>."
    scripts = {"": dialect.script(content, reasoning), "Quickly": dialect.script("No.")}
    with load(tmp_path, dialect, scripts) as model:
        assert model.can_think == dialect.can_think
        assert ask(model, think=True) == Parts(content, reasoning)
        assert ask(model, say("Quickly"), think=False) == Parts("No.")
        message = model.chat(ASK, think=True).message
    expected = {"role": "assistant", "content": content}
    assert message == expected | ({"reasoning_content": reasoning} if reasoning else {})


@each_dialect("hermes", "qwen_xml")
@pytest.mark.parametrize("kind", ["text", "control"])
def test_think_tags_may_be_plain_text_or_control_tokens(tmp_path, dialect, kind):
    tags = ("<think>", "</think>") * (kind == "control")
    markup = replace(dialect.markup, added=(), controls=dialect.markup.controls + tags)
    script = dialect.script("Let me see.", "Hm.", [OSLO])
    with load(tmp_path, replace(dialect, markup=markup), script) as model:
        assert ask(model, think=True, tools=TOOLS) == Parts("Let me see.", "Hm.", [OSLO])


@each_dialect("hermes", "qwen_xml", "gemma4", "glm")
def test_think_sets_the_templates_switch(tmp_path, dialect):
    with load(tmp_path, dialect, "") as model:
        for think in (None, False, True):
            switch = {} if think is None else {"enable_thinking": think}
            expected = dialects.render(dialect.markup, ASK, add_generation_prompt=True, **switch)
            assert model.detokenize(model.encode_prompt(ASK, think=think).ids) == expected


@pytest.mark.parametrize(
    ("name", "empty"),
    [
        ("harmony", "<|channel|>analysis<|message|><|end|><|start|>assistant"),
        ("mistral_args", "[THINK][/THINK]"),
        ("lfm", "<think>\n\n</think>\n\n"),
    ],
)
def test_a_template_with_no_switch_gets_empty_reasoning(tmp_path, name, empty):
    with load(tmp_path, dialects.ALL[name], "") as model:
        usual, off = (model.encode_prompt(ASK, think=think).ids for think in (None, False))
        assert model.detokenize(off) == model.detokenize(usual) + empty


@each_dialect(can_think=True)
def test_a_value_comes_at_once_if_reasoning_is_off(tmp_path, dialect):
    script = Preferring(dialect.script("7", "Hm."), dialect.script("42"))
    with load(tmp_path, dialect, script, longest=2) as model:
        reply = ask(model, think=False, regex="42")
    assert reply == Parts("42")


def test_a_tag_in_the_middle_of_an_answer_is_text(tmp_path):
    content = "Models write <think> and then </think> around it."
    with load(tmp_path, HERMES, content) as model:
        assert ask(model, think=True) == Parts(content)


def test_a_plain_prompts_answer_is_all_content(tmp_path):
    script = HERMES.script("Yes.", "Hm.", [OSLO])
    with load(tmp_path, HERMES, script) as model:
        answer = model.generate("Once")
    assert (answer.text, Parts.of(answer)) == (script, Parts(script))


@each_dialect(can_think=True)
def test_a_schema_or_a_regex_binds_after_the_reasoning(tmp_path, dialect):
    reasoning = 'Perhaps {"sky": 1}, or not.'
    answers = ("Well, blue.", '{"sky": "green"}', BLUE, "42")
    # A constrained value starts with a token of its own, so the script is cut there.
    before = scripted.pieces(dialect.script("@", reasoning).removesuffix("@"), dialect.markup)
    script = Preferring(*(before + scripted.pieces(own, dialect.markup, 0, 2) for own in answers))
    with load(tmp_path, dialect, script) as model:
        assert ask(model, think=True) == Parts("Well, blue.", reasoning)
        assert ask(model, think=True, json_schema=SCHEMA) == Parts(BLUE, reasoning)
        assert ask(model, think=True, regex=r"\d+") == Parts("42", reasoning)


@each_dialect(*KINDS)
def test_a_random_model_keeps_to_a_schema_and_a_regex(tmp_path, dialect):
    schema = SCHEMA | {"additionalProperties": False}
    with powerinfer2.load(scripted.convert_random(tmp_path, dialect.markup), threads=1) as model:
        options = {"think": False, "temperature": 1, "seed": 1}
        assert json.loads(ask(model, json_schema=schema, **options).content) == {"sky": "blue"}
        assert re.fullmatch("[a-c]{2}-é", ask(model, regex="[a-c]{2}-é", **options).content)


def test_a_stop_string_ends_content_and_never_a_constrained_value(tmp_path):
    with load(tmp_path, HERMES, BLUE) as model:
        stopped = model.chat(ASK, stop=["zz", "blu"])
        assert (stopped.content, stopped.stop_string) == ('{"sky": "', "blu")
        assert ask(model, stop="blu", json_schema=SCHEMA) == Parts(BLUE)
        assert ask(model, stop="blu", regex=re.escape(BLUE)) == Parts(BLUE)
        assert model.chat(ASK, stop="zz").stop_string is None


@each_dialect(can_think=True)
def test_a_stop_string_cuts_the_content_after_reasoning(tmp_path, dialect):
    with load(tmp_path, dialect, dialect.script("One. Two. Three.", "Hm")) as model:
        assert ask(model, think=True, stop=" Two") == Parts("One.", "Hm")


@each_dialect()
def test_a_final_message_is_continued(tmp_path, dialect):
    messages = [*ASK, {"role": "assistant", "content": "The sky is"}]
    with load(tmp_path, dialect, " blue.") as model:
        prompt = model.encode_prompt(messages, continue_final_message=True)
        assert model.detokenize(prompt.ids).endswith("The sky is")
        assert ask(model, messages, think=None, continue_final_message=True) == Parts(" blue.")
        with pytest.raises(powerinfer2.ArgumentError, match="`continue_final_message`"):
            model.chat(ASK, continue_final_message=True)


@each_dialect(*KINDS)
def test_a_token_limit_anywhere_leaks_no_markup(tmp_path, dialect):
    full = Parts("Wait." * dialect.has_text_before_calls, "Hm, so." * dialect.can_think, [OSLO])
    script = dialect.script(full.content, full.reasoning, full.calls)
    with load(tmp_path, dialect, script, longest=9) as model:
        options = {"tools": TOOLS, "think": dialect.can_think}
        for limit in range(1, len(model.chat(ASK, **options).tokens)):
            cut = Parts.of(model.chat(ASK, max_tokens=limit, **options))
            assert full.reasoning.startswith(cut.reasoning.rstrip()), limit
            # Llama 3's call has no marker, so until its name it may be an answer in JSON.
            is_undecided = dialect is dialects.ALL["llama3"] and '{"name": "'.startswith(
                cut.content
            )
            assert full.content.startswith(cut.content.rstrip()) or is_undecided, limit
            assert cut.calls in ([], [OSLO])


PHRASES = (
    "é",
    "日本語",
    "👩‍👧",
    " ",
    "\n",
    "\n\n",
    "<",
    "</",
    "<tool",
    "</thin",
    "<|",
    "[",
    "{",
    "}",
)
PHRASES += ('"', "a", "to=", "call:", ", ", ")", "]", ">", "1", "=")


@each_dialect()
@pytest.mark.parametrize("seed", range(4))
def test_streamed_pieces_join_to_the_reply_wherever_it_is_cut(tmp_path, dialect, seed):
    draw = random.Random(f"{seed}{dialect.markup.template}")

    def text():
        return "x" + "".join(draw.choices(PHRASES, k=draw.randrange(8))) + "y"

    if seed % 2 and "<tool_call>" in dialect.markup.added:  # Then the cuts fall inside tags too.
        dialect = replace(dialect, markup=replace(dialect.markup, added=()))
    calls = [("weather", {"city": text(), "days": -7}), CLOCK, ROME]
    calls = calls[: seed if dialect.has_parallel_calls else seed % 2]
    content = text() * (dialect.has_text_before_calls or not calls)
    reasoning = text() * (dialect.can_think and draw.random() < 0.7)
    script = dialect.script(content, reasoning, calls)
    with load(tmp_path, dialect, script, seed=seed, longest=draw.choice([3, 5, 12])) as model:
        assert ask(model, tools=TOOLS, think=bool(reasoning)) == Parts(content, reasoning, calls)
