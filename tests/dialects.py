"""Each family's way of writing reasoning and tool calls, as a small template and its tokens.

    hermes = dialects.ALL["hermes"]
    script = hermes.script(reasoning="Hm.", calls=[("weather", {"city": "Oslo"})])
    path = scripted.convert(tmp_path, script, hermes.markup)

A script is the template's own rendering of a reply, made by plain Jinja and not by the library.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2
from scripted import Markup

QUESTION = {"role": "user", "content": "Weather?"}


def _refuse(message):
    raise jinja2.TemplateError(message)


@cache
def _compiled(source):
    """With the settings, filter and functions that transformers gives a template."""
    extensions = ["jinja2.ext.loopcontrols"]
    jinja = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    jinja.filters["tojson"] = lambda value, **how: json.dumps(
        value, **{"ensure_ascii": False} | how
    )
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": lambda _: "today"}
    return jinja.from_string(source)


def render(markup, messages, **variables):
    tokens = {"bos_token": markup.bos, "eos_token": markup.ends[0]}
    return _compiled(markup.template).render(messages=messages, **tokens | variables)


def reply(content="", reasoning="", calls=()):
    """An assistant's message that any template can read. `calls` has names and arguments."""
    message = {"role": "assistant", "content": content}
    if reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    if calls:
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        message["tool_calls"] = [
            {"id": f"abcDEF{index:03}", "type": "function", "function": function}
            for index, function in enumerate(functions)
        ]
    return message


@dataclass(frozen=True)
class Dialect:
    markup: Markup
    can_think: bool = False
    has_parallel_calls: bool = True
    has_text_before_calls: bool = True
    call_marker: str = ""
    """What comes before a JSON list of calls, where the template cannot write one."""
    call_end: str = ""
    """The end token after a call, where it is not the one after an answer."""

    def script(self, content="", reasoning="", calls=()):
        """What the model writes after a prompt with `think=bool(reasoning)`."""
        if self.call_marker and calls:
            listed = [call["function"] for call in reply(calls=calls)["tool_calls"]]
            return content + self.call_marker + json.dumps(listed, ensure_ascii=False)
        variables = {"enable_thinking": bool(reasoning)}
        prompt = render(self.markup, [QUESTION], add_generation_prompt=True, **variables)
        whole = render(self.markup, [QUESTION, reply(content, reasoning, calls)], **variables)
        # Some templates close the reasoning in a prompt, and leave it out of a past reply.
        for empty in ("<think>\n\n</think>\n\n", "<|channel>thought\n<channel|>"):
            prompt, whole = prompt.replace(empty, ""), whole.replace(empty, "")
        assert whole.startswith(prompt)
        written = whole[len(prompt) :].removesuffix("\n")
        for end in self.markup.ends:
            written = written.removesuffix(end)
        return written + self.call_end * bool(calls)


def _markup(name, ends, controls="", added="", bos=""):
    template = (Path(__file__).parent / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    return Markup(template, tuple(controls.split()), tuple(added.split()), tuple(ends.split()), bos)


_QWEN = {
    "ends": "<|im_end|> <|endoftext|>",
    "controls": "<|im_start|>",
    "added": "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
}
_LLAMA = {
    "ends": "<|eot_id|> <|eom_id|>",
    "controls": "<|start_header_id|> <|end_header_id|> <|python_tag|>",
    "bos": "<|begin_of_text|>",
}
_MISTRAL = {
    "ends": "</s>",
    "controls": """[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [TOOL_RESULTS]
        [/TOOL_RESULTS] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID] [THINK]
        [/THINK]""",
    "bos": "<s>",
}
_GRANITE = {
    "ends": "<|end_of_text|>",
    "controls": "<|start_of_role|> <|end_of_role|> <|tool_call|>",
}
_HARMONY = {
    "ends": "<|return|> <|call|>",
    "controls": "<|start|> <|end|> <|message|> <|channel|> <|constrain|>",
}
_GEMMA = {
    "ends": "<turn|> <|tool_response> <eos>",
    "controls": """<|turn> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|>
        <tool_response|> <|"|> <|think|>""",
    "bos": "<bos>",
}
_LFM = {
    "ends": "<|im_end|>",
    "controls": """<|im_start|> <|tool_list_start|> <|tool_list_end|> <|tool_call_start|>
        <|tool_call_end|> <|tool_response_start|> <|tool_response_end|>""",
    "added": "<think> </think>",
    "bos": "<|startoftext|>",
}
_GLM = {
    "ends": "<|endoftext|> <|user|> <|observation|>",
    "controls": "[gMASK] <sop> <|system|> <|assistant|>",
    "added": f"{_QWEN['added']} <arg_key> </arg_key> <arg_value> </arg_value>",
}
_ONE_BARE_CALL = {"has_parallel_calls": False, "has_text_before_calls": False}
ALL = {
    "hermes": Dialect(_markup("hermes", **_QWEN), can_think=True),
    "qwen_xml": Dialect(_markup("qwen_xml", **_QWEN), can_think=True),
    "llama3": Dialect(_markup("llama3", **_LLAMA), **_ONE_BARE_CALL),
    "mistral_list": Dialect(_markup("mistral_list", **_MISTRAL), has_text_before_calls=False),
    "mistral_ids": Dialect(_markup("mistral_ids", **_MISTRAL)),
    "mistral_args": Dialect(_markup("mistral_args", **_MISTRAL), can_think=True),
    "granite3": Dialect(_markup("granite3", **_GRANITE), call_marker="<|tool_call|>"),
    "harmony": Dialect(
        _markup("harmony", **_HARMONY), can_think=True, call_end="<|call|>", **_ONE_BARE_CALL
    ),
    "gemma4": Dialect(_markup("gemma4", **_GEMMA), can_think=True, call_end="<|tool_response>"),
    "lfm": Dialect(_markup("lfm", **_LFM), can_think=True),
    "glm": Dialect(_markup("glm", **_GLM), can_think=True, call_end="<|observation|>"),
}
