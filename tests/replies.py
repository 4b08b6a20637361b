"""What the tests of replies share: tools, scripted models, and a reply's parts."""

from dataclasses import dataclass, field

import dialects
import pytest
import scripted

import powerinfer2

ASK = [dialects.QUESTION]
OSLO, ROME = ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome", "days": 2})
CLOCK = ("clock", {})


def tool(name, required=None, **optional):
    required = required or {}
    parameters = {"type": "object", "properties": required | optional, "required": [*required]}
    return tool_with(name, parameters)


def tool_with(name, parameters):
    function = {"name": name, "description": f"Tells the {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def choice(name):
    return {"type": "function", "function": {"name": name}}


TOOLS = [tool("weather", {"city": {"type": "string"}}, days={"type": "integer"}), tool("clock")]


# One dialect for each way in which the grammar and the reader treat a call's surroundings.
KINDS = ("hermes", "llama3", "mistral_list", "mistral_args", "harmony", "gemma4", "glm")


def each_dialect(*names, **traits):
    """Runs a test for each dialect that has the `traits`, or for those that are named."""
    chosen = {
        name: dialect
        for name, dialect in dialects.ALL.items()
        if name in (names or dialects.ALL) and traits.items() <= vars(dialect).items()
    }
    return pytest.mark.parametrize("dialect", chosen.values(), ids=chosen)


@dataclass
class Parts:
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    finish: str = "stop"

    @classmethod
    def of(cls, *pieces):
        """Of a generation, or of all the chunks of a stream."""
        return cls(
            "".join(piece.content for piece in pieces),
            "".join(piece.reasoning for piece in pieces),
            [(call.name, call.arguments) for piece in pieces for call in piece.tool_calls],
            pieces[-1].finish_reason,
        )


def load(folder, dialect, scripts, **options):
    """A model with the dialect's template that writes `scripts`."""
    options = {"context": 4096} | options
    return powerinfer2.load(scripted.convert(folder, scripts, dialect.markup, **options), threads=1)


def say(text):
    return [{"role": "user", "content": text}]


def ask(model, messages=ASK, **options):
    """The reply's parts, which must be the same whole and streamed."""
    options = {"max_tokens": 300, "temperature": 0, "think": False} | options
    whole, chunks = model.chat(messages, **options), list(model.stream(messages, **options))
    assert Parts.of(*chunks) == Parts.of(whole)
    assert "".join(chunk.text for chunk in chunks) == whole.text
    return Parts.of(whole)
