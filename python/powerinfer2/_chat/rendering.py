"""What decides a conversation's prompt, beside its messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Rendering:
    variables: Mapping[str, Any] = field(default_factory=dict)
    """They go to the template as they are."""
    tools: Sequence[Mapping[str, Any]] = ()
    think: bool | None = None
    """`None` leaves it to the template."""
    continues: bool = False
    """Whether the answer goes on from the last message, and is not a new one."""
    begun: str = ""
    """Text that the reply is taken to have begun with. It may spell control tokens."""


def thinking_variables(think: bool) -> dict[str, bool]:
    """Most templates have the first switch. Granite's and DeepSeek's have the second."""
    return {"enable_thinking": think, "thinking": think}
