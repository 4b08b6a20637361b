from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, Self, TypedDict, final, type_check_only

__all__ = [
    "Answer",
    "Engine",
    "Tokenizer",
    "__version__",
    "available_memory",
    "check_config",
    "convert_folder",
    "read_header",
    "text_files",
    "weight_files",
]

__version__: str

@type_check_only
class Facts(TypedDict):
    memory: int
    context: int
    shrunk_from: int | None
    vocabulary: int
    chat_template: str | None
    named_tokens: dict[str, str]
    threads: int
    kernels: str
    reader: str
    direct_io: bool

@final
class Tokenizer:
    def encode(
        self, text: str, stand_ins: Sequence[tuple[str, str]] | None, context: int | None
    ) -> list[int]: ...
    def decode(self, ids: Sequence[int]) -> str: ...
    def added_tokens(self) -> list[tuple[int, str, bool]]: ...

@final
class Answer:
    def stats(self) -> tuple[int, int, int, float, float, int, float, float]: ...

@final
class Engine:
    def __new__(cls, path: Path, loading: Mapping[str, object]) -> Self: ...
    def describe(self) -> Facts: ...
    def tokenizer(self) -> Tokenizer: ...
    def start(
        self,
        prompt: Sequence[int],
        starts_text: bool,
        stop_tokens: Sequence[int],
        options: Mapping[str, object],
    ) -> Answer: ...
    def step(self, answer: Answer) -> tuple[str, int | None, Literal["stop", "length"] | None]: ...
    def logits(self, ids: Sequence[int], stepwise: bool) -> bytearray: ...
    def surprisal(self, ids: Sequence[int], stepwise: bool) -> float: ...
    def audit(self, ids: Sequence[int]) -> tuple[float, float]: ...
    def take_trace(self) -> str | None: ...
    def reset(self) -> None: ...
    def close(self) -> None: ...

def text_files() -> list[str]: ...
def available_memory() -> int | None: ...
def check_config(folder: Path) -> None: ...
def weight_files(folder: Path) -> list[str]: ...
def convert_folder(
    folder: Path,
    output: Path,
    name: str,
    recipe: Mapping[str, object],
    progress: Callable[[int, int], object],
) -> None: ...
def read_header(path: Path) -> str: ...
