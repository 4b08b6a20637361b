"""A conversation's messages, and the file that keeps those of a named conversation."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import ArgumentError, Message, StorageError, _cache
from . import private_files

_FORMAT = 1
_NAME = re.compile(r"\w[\w.-]{0,47}")


@dataclass
class Conversation:
    name: str | None = None
    """`None` for a conversation that is not saved."""
    system: str | None = None
    messages: list[Message] = field(default_factory=list)
    """All but the system message, in OpenAI's chat form."""
    dropped_messages: int = 0
    """How many of the first `messages` the model no longer sees, as its context was full."""

    def unanswered_calls(self) -> list[Message]:
        """The tool calls of the last answer whose results have not been given, in order."""
        for results, message in enumerate(reversed(self.messages)):
            if message["role"] != "tool":
                return list(message.get("tool_calls", [])[results:])
        return []

    def clear(self) -> None:
        self.messages, self.dropped_messages = [], 0
        self.save()

    def save(self) -> None:
        """A conversation with nothing in it has no file."""
        if self.name is None:
            return
        record = {
            "format": _FORMAT,
            "system": self.system,
            "dropped_messages": self.dropped_messages,
            "messages": self.messages,
        }
        text, path = json.dumps(record, ensure_ascii=False, indent=1), _path(self.name)
        try:
            if self.messages or self.system is not None:
                private_files.replace(path, f"{text}\n".encode(errors="backslashreplace"))
            else:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise _cannot_keep(path, error) from error


@contextlib.contextmanager
def opened(name: str | None) -> Iterator[Conversation]:
    """The saved conversation of that name, or a new one. No other process can open it meanwhile."""
    if name is None:
        yield Conversation()
        return
    if not _NAME.fullmatch(name):
        raise ArgumentError(
            f"{name!r} cannot name a conversation; use up to 48 letters, digits, dots, dashes and "
            "underscores, and start with a letter or a digit"
        )
    path = _path(name)
    with contextlib.ExitStack() as stack:
        try:
            private_files.make_folder(path.parent)
            lock_path = path.with_name(f".{name}.lock")
            lock = stack.enter_context(open(lock_path, "ab", opener=private_files.opener))
            if not _cache.try_lock(lock):
                raise StorageError(
                    f"the conversation {name} is open in another process; leave it there first"
                )
            conversation = _parse(name, path.read_bytes()) if path.exists() else Conversation(name)
        except OSError as error:
            raise _cannot_keep(path, error) from error
        yield conversation


def saved_names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.json"))


def _folder() -> Path:
    return private_files.folder() / "conversations"


def _path(name: str) -> Path:
    return _folder() / f"{name}.json"


def _cannot_keep(path: Path, error: OSError) -> StorageError:
    return StorageError(
        f"cannot keep the conversation in {path}: {error.strerror}; check that place, or set "
        "POWERINFER2_DATA to another folder"
    )


def _parse(name: str, data: bytes) -> Conversation:
    try:
        match json.loads(data):
            case {"format": int(format_)} if format_ > _FORMAT:
                raise StorageError(
                    f"a later version of powerinfer2 saved {_path(name)}; upgrade to resume it"
                )
            case {
                "system": str() | None as system,
                "dropped_messages": int(dropped),
                "messages": list(messages),
            } if all(map(_is_message, messages)):
                if dropped == 0 or dropped in turn_starts(messages):
                    return Conversation(name, system, messages, dropped)
        cause = "it does not have a conversation's fields"
    except (ValueError, RecursionError) as error:
        cause = f"it is not JSON: {error}"
    raise StorageError(
        f"the conversation in {_path(name)} is damaged ({cause}); repair or delete that file, or "
        "choose another name"
    )


def turn_starts(messages: list[Message]) -> list[int]:
    """The index of each of the user's messages. A turn has one, and all up to the next."""
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def _is_message(message: Any) -> bool:
    match message:
        case {"role": "user" | "tool", "content": str()}:
            return "tool_calls" not in message
        case {"role": "assistant", "content": str()}:
            calls, reasoning = message.get("tool_calls", []), message.get("reasoning_content", "")
            return (
                isinstance(reasoning, str) and isinstance(calls, list) and all(map(_is_call, calls))
            )
    return False


def _is_call(call: Any) -> bool:
    match call:
        case {"id": str(), "function": {"name": str(), "arguments": dict()}}:
            return True
    return False
