"""The tokenizers of Gemma 4, Qwen3.5, gpt-oss and Phi-3, on small generated vocabularies."""

import itertools
import json

import checkpoints
import gguf_files
import pytest
from test_imported_text import WORDS
from test_text import AWKWARD, long_texts
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

import powerinfer2


def write_gemma(path):
    """The scores, which SentencePiece would follow, disagree with the merges."""
    merges = ["\n \n", "\n\n \n", "▁ ▁", "k y", "s k", "s ky", "▁ sky", "h e", "t he", "the ▁sky"]
    words = [*"\n▁theskyé", *sorted(merge.replace(" ", "") for merge in merges)]
    controls = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>"]
    tokens = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    keys = {
        "model": "gemma4",
        "tokens": tokens,
        "token_type": [3] * len(controls) + [6] * 256 + [1] * len(words),
        "scores": [-float(index) for index in range(len(tokens))],
        "merges": merges,
        "pre": None,
        "bos_token_id": 2,
        "add_bos_token": False,
        "add_space_prefix": False,
    }
    config = checkpoints.LLAMA | {"vocab_size": len(tokens)}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return gguf_files.write(path, config, metadata=metadata)


# As llama.cpp gives them.
GEMMA_IDS = {
    "the sky": [2, 277],
    " sky   é\n\n\n\nsk": [2, 278, 279, 262, 269, 270, 270, 274],
    "<|turn>the<turn|> ü\t": [2, 3, 276, 4, 262, 200, 193, 14],
}


def test_gemma_4_from_a_gguf_file(tmp_path):
    model = powerinfer2.load(write_gemma(tmp_path / "a.gguf"), weights="q8")
    assert {text: model.tokenize(text) for text in GEMMA_IDS} == GEMMA_IDS
    assert [model.detokenize(ids[1:]) for ids in GEMMA_IDS.values()] == [*GEMMA_IDS]


def write_named(path, name):
    metadata = gguf_files.vocabulary("spaces") | {"general.name": name}
    metadata["tokenizer.ggml.tokens"][-2:] = ["<unk>", "<|endoftext|>"]
    metadata["tokenizer.ggml.token_type"][-2:] = [2, 3]
    return gguf_files.write(path, kind="spaces", metadata=metadata)


PHI_TEXT = "<|turn|>\nthe<|end|> \n<|endoftext|>\n"
# As llama.cpp gives them.
PHI_IDS = {
    "Phi-3-mini": [0, 2, 291, 3, 349, 260, 14],
    "Other": [0, 2, 260, 14, 277, 3, 260, 260, 14, 349, 260, 14],
}


@pytest.mark.parametrize("name", PHI_IDS)
def test_phi_3s_markers_swallow_the_whitespace_after_them(tmp_path, name):
    model = powerinfer2.load(write_named(tmp_path / "a.gguf", name), weights="q8")
    assert model.tokenize(PHI_TEXT) == PHI_IDS[name]


LEAD, CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "qwen3.5": rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+"
    r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    "gpt-oss": rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
}


def published(family):
    """A small tokenizer with the stages of the family's `tokenizer.json`."""
    if family == "gemma-4":
        tokenizer = checkpoints.tokenizer("spaces")
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
        return tokenizer
    tokenizer = checkpoints.tokenizer("bytes")
    if family == "qwen3.5":
        tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(f"{PATTERNS[family]}|{BLANKS}"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return tokenizer


@pytest.mark.parametrize("family", ["gemma-4", *PATTERNS])
def test_a_published_tokenizer_gives_the_reference_ids(tmp_path, family):
    reference = published(family)
    reference.save(str(checkpoints.write(tmp_path) / "tokenizer.json"))
    model = powerinfer2.load(tmp_path)
    marked = WORDS["qwen35"].replace("|", "") + " theEND ENDthe ÉEND ǅEND e\u0302\u0323"
    for text in (*AWKWARD[:6], marked, marked * 300, *itertools.islice(long_texts(), 4, 6)):
        ids = model.tokenize(text)
        assert ids == reference.encode(text).ids
        assert model.detokenize(ids) == reference.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("source", ["gguf", "gemma-4", *PATTERNS])
def test_a_streamed_answer_keeps_to_its_schema(tmp_path, source):
    if source == "gguf":
        model = powerinfer2.load(write_gemma(tmp_path / "a.gguf"), weights="q8")
    else:
        published(source).save(str(checkpoints.write(tmp_path) / "tokenizer.json"))
        model = powerinfer2.load(tmp_path)
    choices = [" the sky  é", "e\u0301 ▁😀"]
    for choice in choices:
        chunks = model.stream("the", json_schema={"const": choice}, temperature=1, seed=0)
        assert json.loads("".join(chunk.text for chunk in chunks)) == choice
