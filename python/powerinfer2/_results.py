"""What a model hands back."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "cancelled"]
KvPrecision = Literal["f16", "q8"]


@dataclass(frozen=True, slots=True)
class Stats:
    """What an answer has cost. The samples of one call share all but `generated_tokens`."""

    prompt_tokens: int
    reused_tokens: int
    """Prompt tokens that another call had computed, and this one did not compute again."""
    generated_tokens: int
    prefill_tokens_per_second: float
    """Counts only the prompt tokens that were computed."""
    decode_tokens_per_second: float
    flash_bytes: int
    """The weights that were read. A shared pass is divided among its requests."""
    cache_hit_rate: float
    """The share of the FFN neurons needed that were resident."""
    io_wait_seconds: float
    """The time that compute waited for flash, as an average over the threads."""
    guessed_tokens: int
    """Speculation's guesses that were checked."""
    accepted_tokens: int
    """The guesses that were right, each of which saved a pass over the weights."""
    gpu_share: float
    """Of the FFN neurons that fired, and so were computed in full, the share on the GPU."""


@dataclass(frozen=True, slots=True)
class Logprob:
    """The model's own log-probabilities at one position, before any temperature or filter."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens with their log-probabilities, in order."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call of one of the `tools`, with arguments that keep to its schema."""

    id: str = field(compare=False)
    """Random. A tool's result names it as its `tool_call_id`."""
    name: str
    arguments: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        """The form that a message's `tool_calls` have."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class Chunk:
    """One token of an answer. The text is empty while a character or a stop string is undecided."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason | None
    """Set on the last chunk only."""
    stats: Stats
    """For the whole answer so far."""
    index: int
    """Which of several samples the token belongs to."""
    logprobs: list[Logprob]
    """One for each token, if they were asked for."""
    reasoning: str = ""
    """The reasoning that has become certain. It can lag behind `text`, and so can `content`."""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls that this token completes."""
    stop_string: str | None = None
    """On the last chunk, the stop string that ended the answer, if one did."""


@dataclass(frozen=True, slots=True)
class Generation:
    """A whole answer. `tokens` includes those of a stop string, but no end-of-sequence token."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[Logprob]
    """One for each token, if they were asked for."""
    reasoning: str = ""
    """What a chat model thought before it answered."""
    content: str = ""
    """The answer without reasoning, calls or their markup. For a plain prompt it is `text`."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None
    """The stop string that ended the answer, if one did."""

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to add to the conversation."""
        calls = [call.as_dict() for call in self.tool_calls]
        parts = {"reasoning_content": self.reasoning, "tool_calls": calls}
        given = {key: part for key, part in parts.items() if part}
        return {"role": "assistant", "content": self.content, **given}

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Runtime:
    """How a model runs at one moment, with the defaults filled in. A resize changes its sizes."""

    memory: int
    """The model's ceiling, in bytes."""
    context: int
    threads: int
    kernels: str
    reader: str
    direct_io: bool
    most_memory: int = 0
    """The most that the model will take. One that is held whole may need less than `memory`. If
    `memory` was not given, the KV cache of further conversations comes on top of it."""
    reserved: int = 0
    """The bytes of `reserve` that the model could do without. They are not part of `memory`."""
    kv: KvPrecision = "f16"
    """The KV cache's precision."""
    wanted_context: int = 0
    """What `context` would be with enough memory. It is larger only if the default has shrunk."""


@dataclass(frozen=True, slots=True)
class Token:
    """An entry of the vocabulary."""

    id: int
    text: str
    is_control: bool
    """Whether it is marked special. An answer's text leaves out such a token, and no message can
    write one."""


@dataclass(frozen=True, slots=True)
class PredictorAudit:
    """How a sparse model's predictors did on some tokens. Hot neurons count as picked."""

    recall: float
    """The share of the firings that decoding would compute."""
    density: float
    """The share of the chosen experts' neurons that decoding would compute."""
