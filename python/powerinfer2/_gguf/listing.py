"""Puts the parts of a GGUF model together, as the listing that the converter takes."""

import json
import math
from array import array
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO

from ..errors import CheckpointError
from . import header as headers
from . import parts
from .config import config
from .header import Header
from .tensors import Translator
from .tokenizer import TokenList, Vocabulary

Opener = Callable[[str], AbstractContextManager[tuple[IO[bytes], int]]]
"""Gives a part from its start, and its size. The file must be seekable."""

_MAX_TENSORS = 1 << 19
_DIVISORS = "rope_freqs.weight"


@dataclass(frozen=True)
class Listing:
    json: str
    token_list: TokenList
    sizes: dict[str, int]
    """Of the parts."""
    kind: str
    """That of most weights."""
    bits: float
    """For each of those."""


def describe(name: str, opener: Opener) -> Listing:
    found: dict[str, Header] = {}
    sizes: dict[str, int] = {}
    divisors: list[float] = []
    for part in parts(name):
        with opener(part) as (file, sizes[part]):
            found[part] = header = headers.parse(file, part, sizes[part])
        if _DIVISORS in header.tensors:
            divisors = _divisors(header, opener)
    first = next(iter(found.values()))
    if (count := first.find("split.count", int) or 1) != len(found):
        raise CheckpointError(
            f"{name} is one of {count} parts; give them their own names, "
            f"such as model-00001-of-{count:05}.gguf"
        )
    tensors = {key: tensor for header in found.values() for key, tensor in header.tensors.items()}
    settings = config(first, tensors, divisors)
    translator = Translator(first, settings, name)
    entries: dict[str, object] = {}
    for part, header in found.items():
        for key, tensor in header.tensors.items():
            entries.update(translator.entries(key, tensor, part))
            if len(entries) > _MAX_TENSORS:
                raise first.error(f"has over {_MAX_TENSORS} matrices")
    vocabulary = Vocabulary(first)
    files = {"config.json": settings} | vocabulary.files()
    texts = {file: json.dumps(contents, ensure_ascii=False) for file, contents in files.items()}

    weights: Counter[tuple[str, float]] = Counter()
    for tensor in tensors.values():
        weights[tensor.kind, 8 * tensor.block[1] / tensor.block[0]] += math.prod(tensor.shape)
    listing = json.dumps({"files": texts, "tensors": entries})
    return Listing(listing, vocabulary.token_list, sizes, *weights.most_common(1)[0][0])


def _divisors(header: Header, opener: Opener) -> list[float]:
    """Llama 3's rope scaling is a small tensor, which may come after a large one."""
    tensor = header.tensors.pop(_DIVISORS)
    if tensor.kind != "F32" or tensor.bytes > 4096:
        raise header.error(f"has a wrong {_DIVISORS}")
    with opener(header.label) as (file, _):
        file.seek(tensor.offset)
        data = file.read(tensor.bytes)
    values = array("f", data if len(data) == tensor.bytes else b"").tolist()
    if not values or not all(map(math.isfinite, values)):
        raise header.error(f"has a wrong {_DIVISORS}")
    return values
