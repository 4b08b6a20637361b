"""Reads a GGUF file's tokenizer as llama.cpp does. The converter makes a `tokenizer.json` of it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import UnsupportedModelError
from .header import Header, Strings
from .pre_tokenizers import PRE_TOKENIZERS

TOOL_TEMPLATE = "tokenizer.chat_template.tool_use"
_NORMAL, _CONTROL = 1, 3
# They end an answer even where the metadata does not say so.
_ENDS = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>")
# PowerInfer's files are older than the key that names the pre-tokenizer.
_UNNAMED = {"falcon": "falcon", "opt": "gpt-2"}


@dataclass(frozen=True)
class ByteLevel:
    merges: Strings
    patterns: Sequence[str]
    whole_words: bool


@dataclass(frozen=True)
class SentencePiece:
    scores: Sequence[float]
    space_prefix: bool


@dataclass(frozen=True)
class TokenList:
    """`TokenList` and `Scheme` in the converter explain the fields."""

    spellings: Strings
    kinds: Sequence[int]
    scheme: ByteLevel | SentencePiece


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._spellings = header.get("tokenizer.ggml.tokens", Strings)
        self._kinds = self._for_each_token("token_type", array("i", [_NORMAL]))
        if self._kinds.typecode not in "bBhHiIq":
            raise header.error("has a wrong `tokenizer.ggml.token_type`")
        scheme: ByteLevel | SentencePiece
        match header.get("tokenizer.ggml.model", str):
            case "gpt2":
                scheme, adds_bos = self._byte_level()
                self._bos, self._eos = self._special("bos"), self._special("eos")
            case "llama":
                scores = self._for_each_token("scores", array("f", [0]))
                scheme, adds_bos = SentencePiece(scores, self._flag("add_space_prefix", True)), True
                self._bos, self._eos = self._special("bos", 1), self._special("eos", 2)
            case other:
                raise UnsupportedModelError(
                    f"{header.label} has a tokenizer of the kind {other!r}, not gpt2 (BPE) or "
                    "llama (SentencePiece); use the original checkpoint"
                )
        self._adds_bos = self._flag("add_bos_token", adds_bos)
        # A chat template can write BOS only if its spelling is matched whole.
        if self._adds_bos and self._bos is not None and self._kinds[self._bos] == _NORMAL:
            self._kinds[self._bos] = _CONTROL
        self.token_list = TokenList(self._spellings, self._kinds, scheme)

    def _for_each_token(self, key: str, default: "array[Any]") -> "array[Any]":
        values, count = self._header.find(f"tokenizer.ggml.{key}", array), len(self._spellings)
        if values is not None and len(values) != count:
            raise self._header.error(f"has {count} tokens, but {len(values)} `{key}`")
        return default * count if values is None else values

    def _special(self, role: str, default: int | None = None) -> int | None:
        index = self._header.find(f"tokenizer.ggml.{role}_token_id", int)
        index = default if index is None else index
        return index if index is not None and 0 <= index < len(self._spellings) else None

    def _flag(self, key: str, default: bool) -> bool:
        value = self._header.find(f"tokenizer.ggml.{key}", int)
        return default if value is None else bool(value)

    def _byte_level(self) -> tuple[ByteLevel, bool]:
        """Also whether a text starts with BOS, if the file does not say."""
        header = self._header
        unnamed = _UNNAMED.get(header.find("general.architecture", str) or "", "default")
        name = header.find("tokenizer.ggml.pre", str) or unnamed
        if (own := PRE_TOKENIZERS.get(name)) is None:
            raise UnsupportedModelError(
                f"{header.label} has the pre-tokenizer {name!r}, and a guess could give wrong "
                "tokens; use the original checkpoint"
            )
        merges = header.get("tokenizer.ggml.merges", Strings)
        return ByteLevel(merges, own.patterns, own.whole_words), own.adds_bos

    def files(self) -> dict[str, dict[str, Any]]:
        """The tokenizer's config and the generation config."""
        header, spellings = self._header, self._spellings
        roles = {"bos": self._bos, "eos": self._eos}
        roles |= {"unk": self._special("unknown"), "pad": self._special("padding")}
        settings: dict[str, Any] = {
            f"{role}_token": spellings[index] for role, index in roles.items() if index is not None
        }
        settings["add_bos_token"] = self._adds_bos
        settings["chat_template"] = [
            {"name": name, "template": template}
            for name, key in (("default", "tokenizer.chat_template"), ("tool_use", TOOL_TEMPLATE))
            if (template := header.find(key, str))
        ]
        controls = (index for index, kind in enumerate(self._kinds) if kind == _CONTROL)
        ends = [self._special("eot"), self._special("eom")]
        ends += [index for index in controls if spellings[index] in _ENDS]
        temperature = header.find("general.sampling.temp", float)
        generation = {
            "eos_token_id": [end for end in ends if end is not None],
            "do_sample": temperature is not None,
            "temperature": temperature,
            **{k: header.find(f"general.sampling.{k}", float) for k in ("top_k", "top_p", "min_p")},
        }
        return {"tokenizer_config.json": settings, "generation_config.json": generation}
