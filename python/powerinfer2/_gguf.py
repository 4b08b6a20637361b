"""What the converter leaves to Python of GGUF: the names of a file's parts, and the rarer types.

The `gguf` package supplies the codebooks of the IQ1, IQ2 and IQ3 types. It also dequantizes any
type that the converter has no decoder for, such as NVFP4.
"""

import re
import struct
from dataclasses import dataclass
from typing import IO

from .errors import UnsupportedModelError

IMPORT_BYTES = 16 << 20
"""The memory that importing the `gguf` package takes, and numpy with it."""

_MAX_PARTS = 1024
_MAX_HEADER_BYTES = 96 << 20
_SEARCH_BYTES = 256 << 10


@dataclass(frozen=True)
class HostEncoding:
    """A type that the `gguf` package dequantizes."""

    name: str
    block_weights: int
    block_bytes: int


def parts(name: str) -> list[str]:
    """The names of all the parts, from that of any."""
    match = re.fullmatch(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", name, re.IGNORECASE | re.ASCII)
    if match is None or not 1 <= int(match[2]) <= int(match[3]) <= _MAX_PARTS:
        return [name]
    return [f"{match[1]}-{n:05}-of-{match[3]}{match[4]}" for n in range(1, int(match[3]) + 1)]


def has_key(file: IO[bytes], key: str) -> bool:
    """Whether the metadata has `key`. Every load asks, so this searches bytes and parses none."""
    wanted, window = struct.pack("<Q", len(key)) + key.encode(), b""
    for _ in range(_MAX_HEADER_BYTES // _SEARCH_BYTES):
        window = window[-len(wanted) :] + (chunk := file.read(_SEARCH_BYTES))
        if wanted in window:
            return True
        # The tensors' names come after the metadata.
        if not chunk or b"\0blk.0." in window:
            break
    return False


def codebook(name: str) -> list[int]:
    """The values of all the entries in the codebook of the type called `name`, in order."""
    import gguf

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return [int(value) for value in kind.grid.ravel()]


def encoding(gguf_type: int, tensor: str) -> HostEncoding:
    """Looks a type up in the `gguf` package. `tensor` is what the error calls its user."""
    import gguf

    kinds = {kind.value: kind for kind in gguf.GGML_QUANT_SIZES}
    name = kinds[gguf_type].name if gguf_type in kinds else f"type {gguf_type}"
    try:
        found = HostEncoding(name, *gguf.GGML_QUANT_SIZES[kinds[gguf_type]])
        dequantize(gguf_type, bytes(found.block_bytes))
    except (KeyError, NotImplementedError):
        raise UnsupportedModelError(
            f"{tensor} is in {name}, which the gguf package cannot read; "
            "upgrade that, or use another quantization"
        ) from None
    return found


def dequantize(gguf_type: int, blocks: bytes) -> bytes:
    """Whole blocks, as float32."""
    import gguf
    import numpy as np

    kind = gguf.GGMLQuantizationType(gguf_type)
    # The package works on 16 rows at a time, and needs them long to be quick.
    row = np.frombuffer(blocks, np.uint8).reshape(1, -1)
    with np.errstate(all="ignore"):  # The converter refuses what is not finite.
        return bytes(gguf.dequantize(row, kind).astype(np.float32, copy=False).tobytes())
