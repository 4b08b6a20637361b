"""How each family of models marks its reasoning, and writes its tool calls."""

from dataclasses import dataclass, replace
from enum import Enum


@dataclass(frozen=True)
class ReasoningMarkers:
    """The markers around a reply's reasoning."""

    opener: str
    closer: str
    empty: str
    """Reasoning with nothing in it, after which a model answers at once."""


HARMONY_TURN, HARMONY_BODY, HARMONY_END = "<|start|>assistant", "<|message|>", "<|end|>"
HARMONY_FINAL = f"<|channel|>final{HARMONY_BODY}"
_ANALYSIS = f"<|channel|>analysis{HARMONY_BODY}"
HARMONY_THINKING = ReasoningMarkers(_ANALYSIS, HARMONY_END, _ANALYSIS + HARMONY_END + HARMONY_TURN)
THINKING = (
    ReasoningMarkers("<think>", "</think>", "<think>\n\n</think>\n\n"),
    ReasoningMarkers("<|channel>thought", "<channel|>", "<|channel>thought\n<channel|>"),
    ReasoningMarkers("[THINK]", "[/THINK]", "[THINK][/THINK]"),
)


class Notation(Enum):
    """Ways to write a call's arguments as one value."""

    JSON = "json"
    """`{"city": "Oslo", "days": 2}`"""
    GEMMA = "gemma"
    """`{city:<|"|>Oslo<|"|>,days:2}`"""
    PYTHON = "python"
    """`(city='Oslo', days=2)`"""


GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Tags:
    """Each argument is between tags. A string stands there as it is, and all else as JSON."""

    head: str
    """The pattern before a value."""
    closer: str
    padding: str = ""
    """What the template puts between a value and the `closer`."""


@dataclass(frozen=True)
class Dialect:
    """Calls go: opener, `lead`, head, arguments, and then a closing, or a between and a head.

    All but the openers are patterns, as in `patterns.py`. A tuple has the ways to write one thing.
    """

    name: str
    openers: tuple[str, ...]
    """Text that ends the prose and starts the calls. The first is the proper one."""
    heads: tuple[str, ...]

    arguments: Notation | Tags
    closings: tuple[str, ...]
    betweens: tuple[str, ...]
    """Empty if a reply can have only one call."""
    lead: str = ""
    may_omit_opener: bool = False
    """Whether a reply that starts with `lead` and a tool's head is a call too."""
    shows_prose_beside_calls: bool = True
    """Whether the template has a place for the content of a message that has calls."""

    @property
    def markup(self) -> list[str]:
        """All the fixed text that its calls can have."""
        texts = [*self.openers, *self.heads, *self.closings, *self.betweens]
        if isinstance(self.arguments, Tags):
            return [*texts, self.arguments.head, self.arguments.closer]
        return [*texts, GEMMA_QUOTE] if self.arguments is Notation.GEMMA else texts


_JSON_HEAD = ' { "name" : "NAME" , "arguments" : '
_END_TAG = " </tool_call> "
_NEXT_TAG = " </tool_call> <tool_call>"
_LIST = Dialect(
    "", (), (_JSON_HEAD,), Notation.JSON, closings=(" } ]",), betweens=(" } ,",), lead=" ["
)
_NEMO_ID = ' , "id" : "CALL_ID" }'
_MISTRAL = Dialect(
    "mistral", ("[TOOL_CALLS]",), ("NAME[ARGS]",), Notation.JSON, ("",), ("[TOOL_CALLS]",)
)

HERMES = Dialect(
    "hermes",
    ("<tool_call>",),
    (_JSON_HEAD,),
    Notation.JSON,
    closings=(" }" + _END_TAG,),
    betweens=(" }" + _NEXT_TAG,),
)
# Small Granite models often get the opener wrong, or leave it out.
GRANITE = replace(
    _LIST,
    name="granite",
    openers=("<|tool_call|>", "<tool_call>", "<function_call>"),
    may_omit_opener=True,
)
LFM = Dialect(
    "lfm",
    ("<|tool_call_start|>",),
    (" NAME",),
    Notation.PYTHON,
    closings=(" ] <|tool_call_end|>",),
    betweens=(" ,",),
    lead=" [",
)
HARMONY = Dialect(
    "harmony",
    (),
    tuple(
        f"{header} {kind}{HARMONY_BODY}"
        for header in (
            "<|channel|>commentary to=functions.NAME",
            "<|channel|>analysis to=functions.NAME",
            " to=functions.NAME<|channel|>commentary",
        )
        for kind in ("<|constrain|>json", "json", "")
    ),
    Notation.JSON,
    closings=("",),
    betweens=(),
    shows_prose_beside_calls=False,
)
DIALECTS = (
    HERMES,
    Dialect(
        "qwen-xml",
        ("<tool_call>",),
        (" <function=NAME>",),
        Tags(" <parameter=NAME>\n", "</parameter>", padding="\n"),
        closings=(" </function>" + _END_TAG,),
        betweens=(" </function>" + _NEXT_TAG,),
    ),
    Dialect(
        "glm",
        ("<tool_call>",),
        (" NAME",),
        Tags(" <arg_key>NAME</arg_key> <arg_value>", "</arg_value>"),
        closings=(_END_TAG,),
        betweens=(_NEXT_TAG,),
    ),
    Dialect(
        "llama3",
        ("<|python_tag|>",),
        (
            ' { "name" : "NAME" , "parameters" : ',
            ' { "type" : "function" , "name" : "NAME" , "parameters" : ',
        ),
        Notation.JSON,
        closings=(" }",),
        betweens=(),
        may_omit_opener=True,
    ),
    _MISTRAL,
    replace(_MISTRAL, heads=("NAME[CALL_ID]CALL_ID[ARGS]", "NAME[ARGS]")),
    replace(
        _LIST,
        name="mistral",
        openers=("[TOOL_CALLS]",),
        closings=(" } ]", f"{_NEMO_ID} ]"),
        betweens=(" } ,", f"{_NEMO_ID} ,"),
    ),
    GRANITE,
    replace(_LIST, name="nemotron", openers=("<TOOLCALL>",), closings=(" } ] </TOOLCALL> ",)),
    Dialect(
        "gemma4",
        ("<|tool_call>",),
        ("call:NAME",),
        Notation.GEMMA,
        closings=(" <tool_call|>",),
        betweens=(" <tool_call|> <|tool_call>",),
        shows_prose_beside_calls=False,
    ),
    LFM,
    HARMONY,
)
