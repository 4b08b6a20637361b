"""How `run` prints reasoning and tool calls, its options, and named conversations in scripts."""

import json
import re

import dialects
import pytest
import scripted
from terminals import chat, saved, saved_file, saved_messages, say, spawn

from powerinfer2.cli import main

pytestmark = pytest.mark.usefixtures("data")

MARKUP = dialects.ALL["hermes"].markup
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = json.dumps([{"type": "function", "function": {"name": "weather", "parameters": CITY}}])
REASONED = "<think>Let \x1b[2Jme see.</think>It is blue."
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("Oslo\x9b", "Rome")
)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    scripts = {
        "": REASONED,
        "<think>\n\n</think>": "At once.",
        "number": "<think>Hm.</think>42",
        "warm": f"Looking.{CALLS}",
        "forced": scripted.Preferring("I would rather not.", CALLS),
        "30 degrees": "Rome is.",
    }
    return scripted.convert(tmp_path_factory.mktemp("thinker"), scripts, MARKUP)


@pytest.fixture
def run(capsys):
    def piped(*arguments, status=0):
        capsys.readouterr()
        assert main(["run", *map(str, arguments)]) == status
        return capsys.readouterr()

    return piped


def test_a_pipe_gets_the_reasoning_unless_a_flag_says_otherwise(thinker, run):
    assert run(thinker, "Sky?").out == f"{REASONED}\n"
    assert run(thinker, "Sky?", "--hide-reasoning").out == "It is blue.\n"
    assert run(thinker, "Sky?", "--no-think").out == "At once.\n"
    assert run(thinker, "A number?", "--json-schema", '{"type": "integer"}').out == "42\n"
    assert run(thinker, "A number?", "--regex", r"\d+").out == "42\n"


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_the_reasoning_dimmed_and_apart(thinker, no_color):
    with spawn(thinker, "Sky?", NO_COLOR=no_color) as terminal:
        screen = terminal.read()
    dimmed = "".join(re.findall(r"\x1b\[2m(.*?)\x1b\[22m", screen, re.S))
    assert dimmed == ("" if no_color else "Thinking...\r\nLet [2Jme see....done thinking.")
    lines = re.sub(r"\x1b\[22?m", "", screen).splitlines()
    assert lines[:5] == ["Thinking...", "Let [2Jme see.", "...done thinking.", "", "It is blue."]


def test_reasoning_is_kept_apart_from_the_content(thinker, run):
    run(thinker, "Sky?", "--conversation", "c")
    reply = {
        "role": "assistant",
        "content": "It is blue.",
        "reasoning_content": "Let \x1b[2Jme see.",
    }
    assert saved_messages("c") == [{"role": "user", "content": "Sky?"}, reply]
    assert saved_file("c").stat().st_mode & 0o777 == 0o600
    assert saved_file("c").parent.stat().st_mode & 0o777 == 0o700


def test_calls_are_lines_of_json_and_later_runs_give_their_results(thinker, run, tmp_path):
    (tmp_path / "tools.json").write_text(TOOLS)
    flags = ("--tools", tmp_path / "tools.json", "--conversation", "c")
    text, *lines = run(thinker, "Is it warm?", *flags).out.splitlines()
    calls = [*map(json.loads, lines)]
    assert text == "Looking."
    assert [(call["name"], call["arguments"]["city"]) for call in calls] == [
        ("weather", "Oslo\x9b"),
        ("weather", "Rome"),
    ]
    assert "".join(lines).isprintable()
    waiting = run(thinker, "5 degrees", *flags)
    assert (waiting.out, waiting.err) == ("", "Your next message is the result of weather.\n")
    assert run(thinker, "30 degrees", *flags, "--tool-choice", "required").out == "Rome is.\n"
    results = [message for message in saved_messages("c") if message["role"] == "tool"]
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in calls]


def test_the_chat_asks_for_each_result(thinker):
    with chat(thinker, "--tools", TOOLS) as terminal:
        screen = say(terminal, "Is it warm?")
        assert '"arguments": {"city": "Rome"}}' in screen
        assert screen.endswith("the result of weather.")
        assert say(terminal, "5 degrees").endswith("the result of weather.")
        assert "Rome is." in say(terminal, "30 degrees")


def test_a_tool_can_be_forced_or_withheld(thinker, run):
    asked = (thinker, "Are you forced?", "--tools", TOOLS)
    assert run(*asked).out == "I would rather not.\n"
    for choice in ("required", "weather"):
        first_line = run(*asked, "--tool-choice", choice).out.splitlines()[0]
        assert json.loads(first_line)["name"] == "weather"
    assert '"id"' not in run(thinker, "Is it warm?", "--tools", TOOLS, "--tool-choice", "none").out


def test_penalties_and_biases_reach_the_model(tiny_file, model, run):
    plain = model.generate("the sky", max_tokens=40)
    first, second = plain.tokens[:2]
    for flags, options in (
        (["--presence-penalty", 2], {"presence_penalty": 2}),
        (["--frequency-penalty", -2], {"frequency_penalty": -2}),
        (
            ["--logit-bias", f"{first}=-100", "--logit-bias", f"{second}=3.5"],
            {"logit_bias": {first: -100, second: 3.5}},
        ),
    ):
        expected = model.generate("the sky", max_tokens=40, **options).text
        assert expected != plain.text
        assert run(tiny_file, "the sky", "--raw", "--max-tokens", 40, *flags).out == f"{expected}\n"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["a", "--tools", "[{"], "`--tools` is not JSON"),
        (["a", "--tools", "{}"], "must be a list"),
        (["a", "--tools", "/absent/tools"], "cannot read /absent/tools"),
        (["a", "--tool-choice", "required"], "needs `--tools`"),
        (["a", "--tools", TOOLS, "--tool-choice", "absent"], "`tool_choice`"),
        (["a", "--regex", "("], "`regex`"),
        (["a", "--logit-bias", "99999=1"], "99999"),
        (["a", "--presence-penalty", 3], "`presence_penalty`"),
        (["a", "--conversation", "../c"], "cannot name a conversation"),
        (["a", "--conversation", "c", "--raw"], "`--raw` has no conversation"),
        (["--continue-final-message"], "needs a `--conversation`"),
        (["a", "--conversation", "c", "--continue-final-message"], "takes no prompt"),
        (["--conversation", "c", "--continue-final-message"], "does not end with an answer"),
    ],
)
def test_a_mistake_gets_one_line_and_saves_nothing(thinker, run, flags, complaint):
    out, err = run(thinker, *flags, status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert complaint in err
    assert not saved_file("c").exists()


def test_a_cut_answer_can_be_continued(tmp_path, run):
    path = scripted.convert(tmp_path, {"": ["One", " two"], "One": ["; three"]}, MARKUP)
    assert run(path, "Count", "--conversation", "c", "--max-tokens", 1).out == "One\n"
    assert run(path, "--conversation", "c", "--continue-final-message").out == "; three\n"
    assert saved("c", "assistant") == ["One; three"]


def test_resuming_reuses_the_computed_prompt(tiny_file, run, tmp_path):
    def reused(text, *flags):
        err = run(tiny_file, text, "--max-tokens", 1, *flags).err
        return int(found[1]) if (found := re.search(r"(\d+) prompt tokens reused", err)) else 0

    assert reused("7" * 300, "--conversation", "c") == 0
    assert reused("and?", "--conversation", "c") >= 256
    assert reused("7" * 300) == 0
    for text in ("8" * 300, "and?"):
        assert reused(text, "--conversation", "d", "--prompt-cache-size", 0) == 0


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda text: text[:-9], "is damaged (it is not JSON"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: text.replace('"Sky?"', "7"), "is damaged"),
        (lambda text: text.replace('"dropped_messages": 0', '"dropped_messages": 1'), "is damaged"),
        (lambda text: text.replace('"reasoning_content"', '"tool_calls"'), "is damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "a later version"),
    ],
)
def test_a_damaged_conversation_is_named_and_left_alone(thinker, run, damage, complaint):
    run(thinker, "Sky?", "--conversation", "c")
    saved_file("c").write_text(damaged := damage(saved_file("c").read_text()))
    err = run(thinker, "Sky?", "--conversation", "c", status=1).err
    assert complaint in err
    assert str(saved_file("c")) in err
    assert saved_file("c").read_text() == damaged
