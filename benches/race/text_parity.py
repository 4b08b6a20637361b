"""Checks real vocabularies against llama.cpp, and real chat templates against transformers.

Both come from llama.cpp's source archive, and are attached to a generated model of one tiny layer.
"""

import argparse
import json
import random
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import publish
from models import HOME
from peer import Peer

import powerinfer2

Metadata = dict[str, Any]

LLAMA_CPP_IDS = """
import json, logging, sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], vocab_only=True, verbose=False)
logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
print(json.dumps([model.tokenize(text.encode(), special=True) for text in json.load(sys.stdin)]))
"""
TRANSFORMERS_PROMPTS = """
import json, sys
from transformers.utils.chat_template_utils import render_jinja_template as render
fixed = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
cases = json.load(sys.stdin)
print(json.dumps([render([chat], chat_template=t, **fixed, **own)[0][0] for t, chat, own in cases]))
"""
LOAD = """
import json, sys, time, powerinfer2
def mib(key):
    return int(open("/proc/self/status").read().partition(key + ":")[2].split()[0]) / 1024
before, start = mib("VmRSS"), time.perf_counter()
model = powerinfer2.load(sys.argv[1], memory=int(sys.argv[2]), context=512)
seconds = time.perf_counter() - start
model.generate("Why is the sky blue?", max_tokens=8, json_schema={"type": "string"})
print(json.dumps([seconds, mib("VmRSS") - before, mib("VmHWM") - before]))
"""
# `struct`'s letters for GGUF's types of number.
NUMBER_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
WIDTH = 32


@dataclass(frozen=True)
class Vocabulary:
    families: str
    file: str
    """The middle of `ggml-vocab-*.gguf`."""
    pre_tokenizer: str | None = None
    """A name to put in place of the file's own, where the archive lacks the families' file."""


VOCABULARIES = {
    "gemma4": Vocabulary("Gemma 4", "gemma-4"),
    "qwen35": Vocabulary("Qwen3.5", "qwen35"),
    "qwen35-large": Vocabulary("Qwen3.5", "command-r", "qwen35"),
    "gpt-4o": Vocabulary("gpt-oss, Phi-4-mini", "command-r", "gpt-4o"),
    "pixtral": Vocabulary("Nemotron-H", "command-r", "pixtral"),
    "lfm2": Vocabulary("LFM2", "llama-bpe", "lfm2"),
    "glm4": Vocabulary("GLM-4.7-Flash", "llama-bpe", "glm4"),
    "smaug-bpe": Vocabulary("SmolLM3", "llama-bpe", "smaug-bpe"),
    "dbrx": Vocabulary("Granite 4", "llama-bpe", "dbrx"),
    "refact": Vocabulary("Granite 3", "refact"),
    "olmo": Vocabulary("OLMoE", "gpt-neox", "olmo"),
    "qwen2": Vocabulary("Qwen2-MoE", "qwen2"),
    "phi-3": Vocabulary("Phi-3", "phi-3"),
}
TEMPLATES = (
    *("LFM2-8B-A1B", "LFM2.5-8B-A1B", "LFM2.5-Instruct", "Qwen3.5-4B", "google-gemma-4-31B-it"),
    *("openai-gpt-oss-120b", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "NVIDIA-Nemotron-Nano-v2"),
    *("GLM-4.7-Flash", "ibm-granite-granite-3.3-2B-Instruct", "ibm-granite-granite-4.0"),
    *("ibm-granite-granite-4.1", "HuggingFaceTB-SmolLM3-3B", "microsoft-Phi-3.5-mini-instruct"),
)
PHRASES = (
    *("It's", "THEY'RE", "we'LL", "don\u2019t", "camelCaseHTTPServer", "snake_case", "sky", "I"),
    *("naïve", "nai\u0308ve", "Tiếng Việt", "Vie\u0323\u0302t", "ÉCOLEÉtéß", "ǅungla", "İstanbul"),
    *("Привет, Мир", "Καλημέρα", "日本語のテキスト", "你好。世界", "한국어", "नमस्ते दुनिया"),
    *("สวัสดีครับ", "தமிழ்", "مَرْحَبًا", "שָׁלוֹם", "\u0301", "👩‍👩‍👧", "❤️", "🇳🇿", "\U00013000"),
    *("7", "1234567", "3.14", "1,000", "½", "٣٤٥٦", "x²", "$", "€9", "\u2581", "\0", "\x1f"),
    *("def f(x):\n    return x[0]\n", "if (a <= b) {\r\n\t}", "</div>", "<b>", "://a/b/", ";\n/"),
)
GAPS = ("", "", " ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", " \n ", "\xa0", "\u3000", "'", ".")


def read_vocabulary(path: Path) -> Metadata:
    """The keys that affect ids. The `gguf` package takes a minute over so many strings."""

    def numbers(file: BinaryIO, letters: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{letters}", file.read(struct.calcsize(f"<{letters}")))

    def value(file: BinaryIO, kind: int) -> Any:
        if kind == gguf.GGUFValueType.STRING:
            return file.read(*numbers(file, "Q")).decode()
        if kind == gguf.GGUFValueType.ARRAY:
            kind, count = numbers(file, "IQ")
            return [value(file, kind) for _ in range(count)]
        return numbers(file, NUMBER_FORMATS[kind])[0]

    with path.open("rb") as file:
        *_, keys = numbers(file, "IIQQ")
        string = gguf.GGUFValueType.STRING
        metadata = {value(file, string): value(file, *numbers(file, "I")) for _ in range(keys)}
    return {key: own for key, own in metadata.items() if key.startswith(("tokenizer", "general.n"))}


def write_model(path: Path, vocabulary: Metadata) -> Path:
    writer = gguf.GGUFWriter(path, "llama")
    shape = {"embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 1}
    shape |= {"attention.head_count": 1, "context_length": 1 << 15}
    settings = {f"llama.{key}": value for key, value in shape.items()}
    for key, value in (settings | vocabulary).items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    writer.add_layer_norm_rms_eps(1e-5)
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    rows = {f"blk.0.{name}": WIDTH for name in matrices}
    rows["token_embd"] = len(vocabulary["tokenizer.ggml.tokens"])
    for name, count in rows.items():
        noise = np.random.default_rng(0).standard_normal((count, WIDTH), np.float32)
        writer.add_tensor(f"{name}.weight", noise.astype(np.float16))
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def import_vocabulary(peer: Peer, vocabulary: Vocabulary, folder: Path) -> Path:
    """Writes `model.gguf` and its import, `model.pi2`, whose path it returns."""
    metadata = read_vocabulary(peer.llama_source / "models" / f"ggml-vocab-{vocabulary.file}.gguf")
    if vocabulary.pre_tokenizer:
        metadata["tokenizer.ggml.pre"] = vocabulary.pre_tokenizer
        metadata.pop("tokenizer.ggml.add_bos_token", None)  # The name decides.
    source = write_model(folder / "model.gguf", metadata)
    return powerinfer2.convert(source, folder / "model.pi2", weights="q8")


def seeded_texts(markers: list[str], count: int) -> Iterator[str]:
    """Mixtures of scripts, code, whitespace and `markers`. The last crosses several windows."""
    draw = random.Random(0)

    def piece() -> str:
        if draw.random() < 0.03:
            return draw.choice(" \n\t=aA7") * draw.randrange(2, 100)
        return draw.choice(markers if draw.random() < 0.05 else PHRASES) + draw.choice(GAPS)

    for pieces in [*(draw.randrange(1, 30) for _ in range(count - 1)), 4000]:
        yield "".join(piece() for _ in range(pieces))


def published_ids(peer: Peer, vocabulary: Vocabulary) -> dict[str, list[int]]:
    """The texts that llama.cpp keeps beside a vocabulary, and the original tokenizer's ids."""
    stem = peer.llama_source / "models" / f"ggml-vocab-{vocabulary.file}.gguf"
    if vocabulary.pre_tokenizer:
        return {}
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{stem}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = Path(f"{stem}.out").read_text().splitlines()
    return {text: [*map(int, line.split())] for text, line in zip(texts, lines, strict=True)}


def ask(python: Path | str, program: str, *arguments: Path | str, request: object = None) -> Any:
    command = [python, "-c", program, *arguments]
    return json.loads(subprocess.check_output(command, input=json.dumps(request).encode()))


def agreement(cases: list[Any], ours: list[Any], expected: list[Any]) -> str:
    """Counts the cases that agree, and shows the shortest of the others."""
    results = zip(cases, ours, expected, strict=True)
    wrong = [repr((case, own, other)) for case, own, other in results if own != other]
    if wrong:
        print(f"The case, ours and theirs: {min(wrong, key=len):.2000}", file=sys.stderr)
    return f"{len(cases) - len(wrong):,} of {len(cases):,}" if cases else ""


def compare_ids(peer: Peer, folder: Path, arguments: argparse.Namespace) -> Iterator[publish.Row]:
    for vocabulary in map(VOCABULARIES.__getitem__, arguments.names or VOCABULARIES):
        with powerinfer2.load(import_vocabulary(peer, vocabulary, folder)) as model:
            markers = [token.text for token in model.added_tokens()][:40]
            texts = list(seeded_texts(markers, arguments.texts))
            expected = ask(peer.python, LLAMA_CPP_IDS, folder / "model.gguf", request=texts)
            published, bos = published_ids(peer, vocabulary), model.tokenize("")
            without_bos = [model.tokenize(text)[len(bos) :] for text in published]
            # A text that spells BOS first gets no second one from us.
            expected = [ids[1:] if bos and ids[1:2] == bos else ids for ids in expected]
            yield {
                "families": vocabulary.families,
                "vocabulary": vocabulary.file,
                "renamed to": vocabulary.pre_tokenizer or "",
                "its own test texts": agreement([*published], without_bos, [*published.values()]),
                "seeded texts": agreement(texts, [*map(model.tokenize, texts)], expected),
                "seeded tokens": f"{sum(map(len, expected)):,}",
            }


def conversations() -> Iterator[list[dict[str, str]]]:
    replies = ("Scattering.", " Two\n\nlines, é ", "<think>\nHm.\n</think>\n\nYes.")
    for system in ([], [{"role": "system", "content": "Be brief."}]):
        messages = [*system, {"role": "user", "content": "Why is the sky blue?"}]
        yield messages
        for reply in replies:
            turn = [
                {"role": "assistant", "content": reply},
                {"role": "user", "content": " 为何?\n"},
            ]
            yield (messages := messages + turn)


def compare_templates(peer: Peer, folder: Path, _: argparse.Namespace) -> Iterator[publish.Row]:
    """Each template also runs in a file that asks for BOS, where an import wraps it."""
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [3, 3, *[6] * 256, 1]}
    keys |= {"bos_token_id": 0, "eos_token_id": 1, "add_space_prefix": False}
    options = ({}, {"enable_thinking": True}, {"enable_thinking": False})
    cases = [(messages, variables) for messages in conversations() for variables in options]
    paths = [peer.llama_source / "models" / "templates" / f"{name}.jinja" for name in TEMPLATES]
    request = [(path.read_text(), *case) for path in paths for case in cases]
    prompts = iter(ask(peer.torch_python, TRANSFORMERS_PROMPTS, request=request))
    for path in paths:
        row, plain = {"template": path.stem}, [next(prompts) for _ in cases]
        with_bos = ["<s>" + prompt.removeprefix("<s>") for prompt in plain]
        for title, expected in (("prompts", plain), ("with BOS", with_bos)):
            own = keys | {"add_bos_token": expected is with_bos}
            metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
            metadata["tokenizer.chat_template"] = path.read_text()
            source = write_model(folder / "model.gguf", metadata)
            with powerinfer2.load(powerinfer2.convert(source, folder / "model.pi2")) as model:
                ids = (model.encode_prompt(m, chat_template_kwargs=v).ids for m, v in cases)
                row[title] = agreement(cases, [*map(model.detokenize, ids)], expected)
        yield row


def measure_memory(
    peer: Peer, folder: Path, arguments: argparse.Namespace
) -> Iterator[publish.Row]:
    """Loads in a new process, with the least memory that is accepted, and answers to a schema."""
    for name in arguments.names or ("phi-3", "qwen35", "qwen35-large", "gemma4"):
        path = import_vocabulary(peer, VOCABULARIES[name], folder)
        try:
            powerinfer2.load(path, memory="1MiB", context=512)
        except powerinfer2.BudgetError as refusal:
            least = refusal.minimum
        runs = [ask(sys.executable, LOAD, path, str(least)) for _ in range(3)]
        seconds, resident, peak = np.median(runs, axis=0)
        yield {
            "vocabulary": VOCABULARIES[name].file,
            "seconds to load": f"{seconds:.2f}",
            "resident MiB": f"{resident:.0f}",
            "peak MiB": f"{peak:.0f}",
            "least `memory`, MiB": f"{least / 2**20:.0f}",
        }


def main(command_line: list[str] | None = None) -> None:
    tables = {"ids": compare_ids, "templates": compare_templates, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--names", nargs="+", choices=VOCABULARIES, help="only these vocabularies")
    parser.add_argument("--texts", type=int, default=500, help="seeded texts for each vocabulary")
    arguments = parser.parse_args(command_line)
    peer, rows = Peer(HOME), []
    peer.install()
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        for row in tables[arguments.table](peer, Path(folder), arguments):
            rows.append(row)
            publish.print_last(rows)


if __name__ == "__main__":
    main()
