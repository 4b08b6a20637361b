"""Takes each of llama.cpp's real chat templates through a tool call and the answer after it.

The model is a tiny generated one. It writes what the template itself writes for a reply, as plain
Jinja renders it, so the library's parser is checked against something that it did not make.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any

import publish
from models import HOME
from peer import HERE, Peer

import powerinfer2

sys.path.append(str(HERE.parents[1] / "tests"))

import dialects
import scripted

Call = tuple[str, dict[str, Any]]

# The families that powerinfer2 runs, by their templates' names, and whose tokens each has.
FAMILIES = {
    r"Qwen-|Qwen3\.5|Qwen3-Coder|NVIDIA-Nemotron-3|HuggingFaceTB|NousResearch": "hermes",
    r"meta-llama": "llama3",
    r"Mistral-|mistralai|unsloth-mistral": "mistral_args",
    r"ibm-granite": "granite3",
    r"openai-gpt-oss": "harmony",
    r"google-gemma-4": "gemma4",
    r"LFM2(?!\.5-VL)": "lfm",
    r"GLM-4\.7": "glm",
    r"NVIDIA-Nemotron-Nano|microsoft-Phi": None,
}
MARKER = re.compile(
    r"<[|\uff5c][^\s<>]+[|\uff5c]>|<SPECIAL_\d+>|<seed:[be]os>|<sep>|</assistant>|\[e~\["
)
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "For how long."},
    "hourly": {"type": "boolean", "description": "Whether by the hour."},
    "kinds": {"type": "array", "items": {"type": "string"}, "description": "Of what."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
FUNCTION = {"name": "forecast", "description": "Gives the forecast.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLS: list[Call] = [
    ("forecast", {"city": "New York", "days": 3, "hourly": True, "kinds": ["rain", "wind"]}),
    ("forecast", {"city": "1770"}),
]
REASONING, RESULT, ANSWER = "Let me look.", "21 degrees", "It will be mild."
VARIABLES = {"tools": TOOLS, "enable_thinking": True}


class Outcome(Enum):
    NO_TOOLS = "shows no tools"
    REFUSED = "refused"
    COMPLETED = "completed"
    MISPARSED = "accepted and misparsed"


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    tool_format: str = ""
    detail: str = ""


def written_for(markup: scripted.Markup, message: dict[str, Any]) -> str:
    """What the template has for `message` beyond the prompt that asks for it."""
    question = dialects.QUESTION
    renderings = (
        dialects.render(markup, [question], add_generation_prompt=True, **VARIABLES),
        dialects.render(markup, [question, message], add_generation_prompt=False, **VARIABLES),
    )
    prompt, whole = (text.rpartition(question["content"])[2] for text in renderings)
    if whole.startswith(prompt):
        rest = whole[len(prompt) :]
    else:
        header = prompt.partition("<think>")[0].rstrip()
        rest = whole.removeprefix(header).lstrip().removeprefix("<think>")
    # A prompt may open reasoning that the template leaves out of a past reply.
    is_open = prompt.rstrip().endswith("<think>") and "</think>" not in rest
    return "</think>" * is_open + rest


def up_to_end(markup: scripted.Markup, text: str) -> str:
    end = re.search("|".join(map(re.escape, markup.ends)), text)
    return text[: end.end()] if end else text


def guessed_markup(template: str) -> scripted.Markup:
    """Control tokens are what is spelled like one, and the first after an answer ends it."""
    tags = tuple(tag for tag in TAGS if tag in template)
    markup = scripted.Markup(
        template, (*sorted({*MARKER.findall(template)}),), tags, ("</s>",), "<s>"
    )
    try:
        closing = written_for(markup, dialects.reply(ANSWER)).partition(ANSWER)[2]
    except Exception:  # A template can raise anything.
        return markup
    return replace(markup, ends=(*MARKER.findall(closing)[:1], "</s>"))


def markup_of(path: Path, dialect: dialects.Dialect | None) -> scripted.Markup:
    # Only transformers knows the `generation` tag, which writes nothing.
    template = re.sub(r"(\{%-?) *(?:end)?generation *(-?%\})", r"\1 set _ = 0 \2", path.read_text())
    guessed = guessed_markup(template)
    if dialect is None:
        return guessed
    known = dialect.markup
    added = tuple(dict.fromkeys(known.added + guessed.added))
    controls = known.controls + guessed.controls
    return replace(known, template=template, controls=controls, added=added)


def call_script(
    markup: scripted.Markup, dialect: dialects.Dialect | None
) -> tuple[str, list[Call]]:
    """The reply that makes both calls, or only the first if the template cannot write two."""
    for calls in (CALLS, CALLS[:1]):
        try:
            script = written_for(markup, dialects.reply("", REASONING, calls))
        except Exception:  # A template can raise anything.
            continue
        if all(arguments["city"] in up_to_end(markup, script) for _, arguments in calls):
            return up_to_end(markup, script), calls
    # The template asks for calls and cannot write one, so the family's format stands in.
    return (dialect.script(calls=CALLS) if dialect else ""), CALLS


def checked_reply(
    model: powerinfer2.Model, messages: list[Any], script: str, content: str, calls: list[Call]
) -> dict[str, Any]:
    """The model's message, if it is the expected one both whole and streamed."""
    options: dict[str, Any] = {"tools": TOOLS, "think": True, "max_tokens": 400, "temperature": 0}
    expected = (REASONING * (REASONING in script), content, calls, "stop")
    whole = model.chat(messages, **options)
    for parts in ([whole], list(model.stream(messages, **options))):
        found = (
            "".join(part.reasoning for part in parts),
            # Some templates put a blank line before their end token, and an answer keeps it.
            "".join(part.content for part in parts).rstrip("\n"),
            [(call.name, call.arguments) for part in parts for call in part.tool_calls],
            parts[-1].finish_reason,
        )
        if found != expected:
            raise ValueError(f"{script!r} was read as {found!r:.400}")
    return whole.message


def round_trip(path: Path, dialect: dialects.Dialect | None, folder: Path) -> Result:
    markup = markup_of(path, dialect)
    try:
        prompt = dialects.render(
            markup, [dialects.QUESTION], add_generation_prompt=True, **VARIABLES
        )
        answer = up_to_end(markup, written_for(markup, dialects.reply(ANSWER, REASONING)))
    except Exception:  # Templates for speech and translation refuse an ordinary chat.
        prompt = answer = ""
    script, calls = call_script(markup, dialect)
    as_published = replace(markup, template=path.read_text())
    file = scripted.convert(folder, {"": script, RESULT: answer}, as_published, context=1 << 14)
    with powerinfer2.load(file, context=1 << 14) as model:
        if model.tool_format is None:
            return Result(Outcome.REFUSED if FUNCTION["name"] in prompt else Outcome.NO_TOOLS)
        try:
            message = checked_reply(model, [dialects.QUESTION], script, "", calls)
            results = [
                {"role": "tool", "tool_call_id": call["id"], "content": RESULT}
                for call in message["tool_calls"]
            ]
            messages = [dialects.QUESTION, message, *results]
            history = model.detokenize(model.encode_prompt(messages, tools=TOOLS).ids)
            for needed in (FUNCTION["description"], *(arguments["city"] for _, arguments in calls)):
                if needed not in history:
                    raise ValueError(f"the second prompt lacks {needed!r}")
            checked_reply(model, messages, answer, ANSWER, [])
        except (ValueError, powerinfer2.PowerInferError) as error:
            return Result(Outcome.MISPARSED, model.tool_format, str(error))
        return Result(Outcome.COMPLETED, model.tool_format)


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", default="", help="a pattern that templates' names must have")
    arguments = parser.parse_args(command_line)
    peer, rows = Peer(HOME), []
    peer.install()
    counts = {"of families that run": Counter[Outcome](), "all": Counter[Outcome]()}
    for path in sorted((peer.llama_source / "models" / "templates").glob("*.jinja")):
        if not re.search(arguments.names, path.stem):
            continue
        family = next((names for names in FAMILIES if re.match(names, path.stem)), None)
        with tempfile.TemporaryDirectory(dir=HOME) as folder:
            result = round_trip(path, dialects.ALL.get(FAMILIES.get(family)), Path(folder))
        for title in counts if family else ["all"]:
            counts[title][result.outcome] += 1
        row = {"template": path.stem, "family runs": "yes" if family else ""}
        rows.append(row | {"`tool_format`": result.tool_format, "outcome": result.outcome.value})
        publish.print_last(rows)
        if result.detail:
            print(f"{path.stem}: {result.detail}", file=sys.stderr)
    totals = [
        {"templates": title, "count": str(own.total())} | {o.value: str(own[o]) for o in Outcome}
        for title, own in counts.items()
    ]
    print("", *publish.table(totals), sep="\n")
    if counts["all"][Outcome.MISPARSED] or counts["of families that run"][Outcome.REFUSED]:
        sys.exit("A template was misparsed, or is of a family that runs and was refused.")


if __name__ == "__main__":
    main()
