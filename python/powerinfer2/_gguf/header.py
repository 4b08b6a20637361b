"""Parses the start of a GGUF file: its metadata, and where its tensors are.

The `gguf` package's reader maps the whole file and makes an array of each token. This one reads
forwards only, so it also works on a download that has just begun.
"""

import math
import struct
import sys
from array import array
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from .._headroom import require_tokenizer_memory
from ..errors import CheckpointError, UnsupportedModelError

MAX_BYTES = 96 << 20
MAX_ITEMS = 1 << 22
MAX_ENTRIES = 1 << 16
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "B",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_Value = TypeVar("_Value")
_MAX_DIMENSION = 1 << 24
# A predictor of which logits to skip, in SmallThinker's files. Every logit is computed here.
_UNUSED_TENSOR = "lm_head_profiler.weight"
# A real token or merge takes about half of this, while its list is read and then handed over.
_BYTES_PER_STRING = 32
# Importing the `gguf` package, and numpy with it.
_IMPORT_BYTES = 16 << 20


@dataclass(frozen=True)
class Strings:
    """A list of strings in one buffer. As objects, a vocabulary would take five times as much."""

    text: bytes
    ends: "array[int]"
    """Where each string ends in `text`."""

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> str:
        start = self.ends[index - 1] if index else 0
        return self.text[start : self.ends[index]].decode(errors="replace")


@dataclass(frozen=True, slots=True)
class Tensor:
    shape: tuple[int, ...]
    """The outermost dimension first."""
    kind: str
    block: tuple[int, int]
    """The weights in a block, and its bytes."""
    offset: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) // self.block[0] * self.block[1]


@dataclass(frozen=True)
class Header:
    label: str
    powerinfer: bool
    """Whether it has PowerInfer's magic, which is the only sign that its activation is ReLU."""
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    def error(self, why: str) -> CheckpointError:
        return CheckpointError(f"{self.label} {why}; download it again")

    def find(self, key: str, kind: type[_Value]) -> _Value | None:
        value = self.metadata.get(key)
        value = float(value) if kind is float and type(value) is int else value
        is_finite = not isinstance(value, float) or math.isfinite(value)
        if value is None or (type(value) is kind and is_finite):
            return value
        if isinstance(value, array | Strings) and kind in (int, float):
            raise UnsupportedModelError(f"{self.label} has a `{key}` that differs between layers")
        raise self.error(f"has a wrong `{key}`")

    def get(self, key: str, kind: type[_Value]) -> _Value:
        if (value := self.find(key, kind)) is None:
            raise self.error(f"lacks `{key}`")
        return value


class _Reader:
    def __init__(self, file: IO[bytes], label: str) -> None:
        self._file, self._label, self.position = file, label, 0

    def error(self, why: str) -> CheckpointError:
        return CheckpointError(f"{self._label} {why}; download it again")

    def take(self, count: int) -> bytes:
        if self.position + count > MAX_BYTES:
            raise self.error(f"claims a header of over {MAX_BYTES >> 20} MiB")
        if len(data := self._file.read(count)) < count:
            raise self.error("ends in the middle of its header")
        self.position += count
        return data

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := self.number(code)) > most:
            raise self.error(f"claims {count} {what}, but the limit is {most}")
        return int(count)

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def strings(self, count: int) -> Strings:
        require_tokenizer_memory(self._label, count * _BYTES_PER_STRING)
        text, ends = bytearray(), array("I")
        for _ in range(count):
            text += self.take(int.from_bytes(self.take(8), "little"))
            ends.append(len(text))
        return Strings(bytes(text), ends)

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _ARRAY:
            kind, count = self.number("I"), self.count("items in a list", MAX_ITEMS)
            if kind == _STRING:
                return self.strings(count)
            if code := _NUMBERS.get(kind):
                return array(code, self.take(count * struct.calcsize("<" + code)))
        raise self.error(f"has metadata of the unknown type {kind}")


def parse(file: IO[bytes], label: str, size: int) -> Header:
    """Checks that all the tensors lie within the file's `size`."""
    reader = _Reader(file, label)
    if (magic := reader.take(4)) not in (b"GGUF", b"PWRI"):
        if magic + file.read(19) == b"version https://git-lfs":
            raise CheckpointError(f"{label} is only a Git LFS pointer; run `git lfs pull`")
        raise reader.error("is not a GGUF file")
    if (version := reader.number("I")) not in (2, 3):
        which = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
        raise UnsupportedModelError(
            f"{label} is {which}; use a little-endian one of version 2 or 3"
        )
    count, keys = reader.count("tensors", MAX_ENTRIES), reader.count("keys", MAX_ENTRIES)
    header = Header(label, magic == b"PWRI", {}, {})
    for _ in range(keys):
        key = reader.string()
        header.metadata[key] = reader.value(reader.number("I"))

    entries = []
    for _ in range(count):
        name, rank = reader.string(), reader.count("dimensions", 4, "I")
        most = size * 8 if name == _UNUSED_TENSOR else _MAX_DIMENSION
        sizes = [reader.count("weights in a dimension", most) for _ in range(rank)]
        kind, offset = reader.number("I"), reader.number("Q")
        if name != _UNUSED_TENSOR:
            entries.append((name, tuple(reversed(sizes)), kind, offset))
    alignment = header.find("general.alignment", int) or 32
    start = reader.position + -reader.position % abs(alignment)
    if "gguf" not in sys.modules:
        require_tokenizer_memory(label, _IMPORT_BYTES)
    for name, shape, kind, offset in entries:
        spelled, block = _kind(kind, f"{name} in {label}")
        tensor = header.tensors[name] = Tensor(shape, spelled, block, start + offset)
        if not shape or 0 in shape or shape[-1] % block[0]:
            raise header.error(f"has {name} in the impossible shape {list(shape)}")
        if (end := tensor.offset + tensor.bytes) > size:
            raise header.error(f"has {size} bytes, but its tensors need at least {end}")
    return header


def has_key(file: IO[bytes], key: str) -> bool:
    """Whether the metadata has `key`. It searches the bytes, in a hundredth of a parse's time."""
    wanted, window = struct.pack("<Q", len(key)) + key.encode(), b""
    for _ in range(MAX_BYTES >> 18):
        window = window[-len(wanted) :] + (chunk := file.read(1 << 18))
        if wanted in window:
            return True
        # The tensors' names come after the metadata.
        if not chunk or b"\0blk.0." in window:
            break
    return False


def _kind(number: int, where: str) -> tuple[str, tuple[int, int]]:
    import gguf

    kinds = {kind.value: kind for kind in gguf.GGML_QUANT_SIZES}
    spelled = kinds[number].name if number in kinds else f"type {number}"
    try:
        block = gguf.GGML_QUANT_SIZES[kinds[number]]
        dequantize(spelled, bytes(block[1]))
    except (KeyError, NotImplementedError):
        raise UnsupportedModelError(
            f"{where} is in {spelled}, which the gguf package cannot read; "
            "upgrade that, or use another quantization"
        ) from None
    return spelled, block


def dequantize(kind: str, blocks: bytes) -> bytes:
    """As float32."""
    import gguf
    import numpy as np

    own = gguf.GGMLQuantizationType[kind]
    # The package works on 16 rows at a time, and needs them long to be quick.
    row = np.frombuffer(blocks, np.uint8).reshape(1, -1)
    with np.errstate(all="ignore"):  # The converter refuses what is not finite.
        return bytes(gguf.dequantize(row, own).astype(np.float32, copy=False).tobytes())
