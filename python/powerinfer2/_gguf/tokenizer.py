"""Rebuilds a `tokenizer.json` from a GGUF file's metadata, to give the ids that llama.cpp does."""

import re
from array import array
from collections.abc import Sequence
from typing import Any

from ..errors import UnsupportedModelError
from .header import Header

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# They end an answer even where the metadata does not say so.
_ENDS = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>")

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
# For each group of names, the patterns that cut a text one after another.
_PATTERNS = {
    "gpt-2 phi-2 mpt olmo": [_GPT2],
    "smollm refact starcoder command-r codeshell exaone": [r"\p{N}", _GPT2],
    "llama3 llama-v3 llama-bpe falcon3 smaug-bpe dbrx": [
        rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_BLANKS}"
    ],
    "qwen2 deepseek-r1-qwen stablelm2 megrez": [rf"{_WORDS}|\p{{N}}|{_MARKS}[\r\n]*|{_BLANKS}"],
    "tekken": [rf"{_CASED}|\p{{N}}|{_MARKS}[\r\n/]*|{_BLANKS}"],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"],
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
}
# These take a word that is a token whole, whatever the merges would give, and start with BOS.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken")
# PowerInfer's files are older than the key that names the pre-tokenizer.
_UNNAMED = {"falcon": "falcon", "opt": "gpt-2"}

Json = dict[str, Any]


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self.tokens: list[str] = header.get("tokenizer.ggml.tokens", list)
        self._kinds = self._for_each_token("token_type", _NORMAL)
        # Rows that only pad the table get no token, so that they are never sampled.
        self._ids = {
            token: index
            for index, (token, kind) in enumerate(zip(self.tokens, self._kinds, strict=True))
            if token and kind != _UNUSED and not re.fullmatch(r"\[PAD\d+\]", token)
        }

    def _for_each_token(self, key: str, default: int) -> Sequence[float]:
        values = self._header.find(f"tokenizer.ggml.{key}", array)
        if values is not None and len(values) != len(self.tokens):
            raise self._header.error(f"has {len(self.tokens)} tokens, but {len(values)} `{key}`")
        return [default] * len(self.tokens) if values is None else values

    def _special(self, role: str, default: int | None = None) -> str | None:
        index = self._header.find(f"tokenizer.ggml.{role}_token_id", int)
        index = default if index is None else index
        return self.tokens[index] if index is not None and 0 <= index < len(self.tokens) else None

    def _flag(self, key: str, default: bool) -> bool:
        value = self._header.find(f"tokenizer.ggml.{key}", int)
        return default if value is None else bool(value)

    def files(self) -> dict[str, Json]:
        """The tokenizer, its config, and the generation config."""
        header, ids = self._header, self._ids
        if (model := header.get("tokenizer.ggml.model", str)) not in ("gpt2", "llama"):
            raise UnsupportedModelError(
                f"{header.label} has a tokenizer of the kind {model!r}, not gpt2 (BPE) or llama "
                "(SentencePiece); use the original checkpoint"
            )
        pieces = model == "llama"
        stages, starts_with_bos = (self._sentencepiece(), True) if pieces else self._bpe()
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": index, "content": token, "special": self._kinds[index] != _USER_DEFINED, **flags}
            for token, index in ids.items()
            if self._kinds[index] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
        settings = {
            "bos_token": self._special("bos", 1 if pieces else None),
            "eos_token": self._special("eos", 2 if pieces else None),
            "unk_token": self._special("unknown"),
            "pad_token": self._special("padding"),
            "add_bos_token": self._flag("add_bos_token", starts_with_bos),
            "chat_template": header.find("tokenizer.chat_template", str),
        }
        ends = [self._special("eot"), self._special("eom")]
        ends += [end for end in _ENDS if end in ids and self._kinds[ids[end]] == _CONTROL]
        temperature = header.find("general.sampling.temp", float)
        generation = {
            "eos_token_id": [ids[end] for end in ends if end in ids],
            "do_sample": temperature is not None,
            "temperature": temperature,
            **{k: header.find(f"general.sampling.{k}", float) for k in ("top_k", "top_p", "min_p")},
        }
        return {
            "tokenizer.json": {"version": "1.0", "added_tokens": added, **stages},
            "tokenizer_config.json": settings,
            "generation_config.json": generation,
        }

    def _bpe(self) -> tuple[Json, bool]:
        header, ids = self._header, self._ids
        unnamed = _UNNAMED.get(header.find("general.architecture", str) or "", "default")
        name = header.find("tokenizer.ggml.pre", str) or unnamed
        patterns = next((own for names, own in _PATTERNS.items() if name in names.split()), None)
        if patterns is None:
            raise UnsupportedModelError(
                f"{header.label} has the pre-tokenizer {name!r}, and a guess could give wrong "
                "tokens; use the original checkpoint"
            )
        splits = [
            {"type": "Split", "pattern": {"Regex": own}, "behavior": "Isolated", "invert": False}
            for own in patterns
        ]
        level = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        byte_level = {"type": "ByteLevel", **level}
        merges = [
            merge
            for merge in header.get("tokenizer.ggml.merges", list)
            if len(pair := merge.split(" ")) == 2 and all(t in ids for t in (*pair, "".join(pair)))
        ]
        whole = name in _WHOLE_WORDS
        stages = {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": whole},
            "decoder": byte_level,
        }
        return stages, whole

    def _sentencepiece(self) -> Json:
        """It joins the neighbours that make the best token, so every cut of a token is a merge."""
        ids, scores = self._ids, self._for_each_token("scores", 0)
        merges = [
            (token[:cut], token[cut:])
            for token, index in ids.items()
            if self._kinds[index] == _NORMAL
            for cut in range(1, min(len(token), 256))
            if token[:cut] in ids and token[cut:] in ids
        ]
        # Among equals the leftmost pair joins first, so a run of spaces grows from its start.
        # A file with no real scores keeps the order of its tokens, which is that of their merges.
        if len({scores[ids["".join(pair)]] for pair in merges}) > 1:
            merges.sort(key=lambda pair: (-scores[ids["".join(pair)]], -len(pair[0])))

        def replace(old: str, new: str) -> Json:
            return {"type": "Replace", "pattern": {"String": old}, "content": new}

        marking, unmarking = [replace(" ", _SPACE)], [replace(_SPACE, " ")]
        unmarking += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._flag("add_space_prefix", True):
            marking.insert(0, {"type": "Prepend", "prepend": _SPACE})
            unmarking.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": marking},
            "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True},
            "decoder": {"type": "Sequence", "decoders": unmarking},
        }
