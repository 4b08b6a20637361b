"""Tokenizers and chat templates that conversion has to build from other forms."""

import json
import struct
from types import SimpleNamespace

import checkpoints
import fake_hub
import gguf_files
import jinja2
import pytest
from test_gguf import header
from tokenizers import pre_tokenizers

import powerinfer2
from powerinfer2 import _core

MESSAGES = [{"role": "user", "content": "the sky"}]
CONTENT = "{{ messages[0].content }}"


def rendered(source, **variables):
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source).render(messages=MESSAGES, **variables)


@pytest.mark.parametrize(
    "template",
    [
        CONTENT,
        CONTENT + "\n",
        "\n" + CONTENT + "\n\n  ",
        "{{ bos_token }}" + CONTENT,
        "<s>" + CONTENT,
        "{% set text = messages[0].content %}{{ bos_token + text }}",
        "{% if messages[0].role == 'system' %}{{ bos_token }}{% endif %}" + CONTENT,
        "{% macro say() %}{{ text }}{% endmacro %}{% set text = messages[0].content %}{{ say() }}",
    ],
)
def test_a_chat_with_a_gguf_file_starts_with_one_bos(tmp_path, template):
    metadata = {"tokenizer.chat_template": template}
    model = powerinfer2.load(
        gguf_files.write(tmp_path / "a.gguf", kind="spaces", metadata=metadata)
    )
    # llama.cpp takes off a BOS that the template wrote, and tokenizes the rest as plain text.
    expected = model.tokenize(rendered(template, bos_token="<s>").removeprefix("<s>"))
    assert (model.tokenize(MESSAGES), expected.count(0), expected[0]) == (expected, 1, 0)


def test_bos_is_not_added_to_other_chats(tmp_path):
    metadata = {"tokenizer.chat_template": CONTENT, "tokenizer.ggml.add_bos_token": False}
    for source in (
        gguf_files.write(tmp_path / "a.gguf", kind="spaces", metadata=metadata),
        checkpoints.write(tmp_path / "checkpoint", kind="spaces", template=CONTENT),
    ):
        assert 0 not in powerinfer2.load(source).tokenize(MESSAGES)


PLAIN, TOOL_USE = f"\nplain {CONTENT}\n", f"{{{{ tools[0] }}}} {CONTENT}\n  "
NAMED = [{"name": "tool_use", "template": TOOL_USE}, {"name": "default", "template": PLAIN}]
TOOL_FILE = "additional_chat_templates/tool_use.jinja"


@pytest.mark.parametrize(
    ("in_config", "files"),
    [
        (NAMED, {}),
        ("overruled", {"chat_template.jinja": PLAIN, TOOL_FILE: TOOL_USE}),
        (None, {"chat_template.json": json.dumps({"chat_template": NAMED})}),
        (None, {"chat_template.json": json.dumps({"chat_template": PLAIN}), TOOL_FILE: TOOL_USE}),
        (None, None),
    ],
)
def test_a_template_for_tools(tmp_path, in_config, files):
    source = checkpoints.write(tmp_path, template=in_config)
    (source / TOOL_FILE).parent.mkdir()
    for name, text in (files or {}).items():
        (source / name).write_text(text)
    if files is None:
        metadata = {"tokenizer.chat_template": PLAIN, "tokenizer.chat_template.tool_use": TOOL_USE}
        source = gguf_files.write(tmp_path / "model.gguf", metadata=metadata)
    template = header(powerinfer2.convert(source, weights="q8"))["text"]["chat_template"]
    assert rendered(template, tools=None) == rendered(PLAIN)
    assert rendered(template, tools=["saw"]) == rendered(TOOL_USE, tools=["saw"])


def test_only_a_gguf_file_with_a_template_for_tools_has_a_new_version(tmp_path):
    for template in (None, TOOL_USE):
        metadata = {"general.description": "-" * 300_000}
        metadata["tokenizer.chat_template.tool_use"] = template
        path = gguf_files.write(tmp_path / "model.gguf", metadata=metadata)
        released = repr([(path.stat().st_size, path.stat().st_ctime_ns)])
        origin = powerinfer2._origins.GgufFile(path, tmp_path / "model.pi2")
        assert (origin.version == released) == (template is None)


def sentencepiece_model(*, model_type=2, remove_extra_whitespaces=0):
    """A `tokenizer.model` with Llama's settings, as a protocol buffer."""

    def message(number, body):
        return bytes([number << 3 | 2, len(body)]) + body

    words = ["▁t", "he", "▁the", "sk", "▁sk", "▁sky", "▁▁", "is", "▁is", *"▁thesky", "i"]
    pieces = [("<unk>", 2), ("<s>", 3), ("</s>", 3), *((f"<0x{n:02X}>", 6) for n in range(256))]
    pieces += [(word, 1) for word in words] + [("<sep>", 4)]
    data = b""
    for index, (piece, kind) in enumerate(pieces):
        score = b"\x15" + struct.pack("<f", -index if kind == 1 else 0)
        data += message(1, message(1, piece.encode()) + score + bytes([3 << 3, kind]))
    byte_fallback = b"\x98\x02\x01"
    data += message(2, bytes([3 << 3, model_type]) + byte_fallback)
    return data + message(3, message(1, b"identity") + bytes([4 << 3, remove_extra_whitespaces]))


def write_with_sentencepiece(folder, settings=None, **options):
    checkpoints.write(folder)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(**options))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings or {}))
    (folder / "added_tokens.json").write_text(json.dumps({"<|end|>": 277, "<tool>": 278}))
    return folder


# The first three are the sentencepiece package's ids, and the others those of transformers 4.57.
SENTENCEPIECE_IDS = [
    ({}, "the sky is", [1, 261, 264, 267]),
    ({}, " the   sky\né", [1, 268, 261, 265, 264, 13, 198, 172]),
    ({}, "skis  ", [1, 263, 266, 265]),
    ({"legacy": True}, "the</s>sky<tool> is", [1, 261, 2, 264, 278, 265, 266]),
    ({"legacy": False}, "the</s>sky<tool> is<sep>t", [1, 261, 2, 262, 274, 278, 267, 276, 269]),
    ({"add_bos_token": False, "add_prefix_space": False}, "the sky", [269, 260, 264]),
]


@pytest.mark.parametrize(("settings", "text", "ids"), SENTENCEPIECE_IDS)
def test_a_folder_with_only_sentencepieces_model(tmp_path, settings, text, ids):
    assert powerinfer2.load(write_with_sentencepiece(tmp_path, settings)).tokenize(text) == ids


@pytest.fixture
def hub(folder, tmp_path, monkeypatch, cache):
    yield from fake_hub.standing_in(folder, tmp_path, monkeypatch, cache)


def test_the_rarer_files_come_from_the_hub_too(folder, hub):
    write_with_sentencepiece(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CONTENT + "<tool>"}))
    assert powerinfer2.load("owner/name").tokenize(MESSAGES) == [261, 264, 278]


def test_sentencepieces_special_tokens(tmp_path):
    declared = {300: {"content": "<|turn|>", "special": True}, 9000: {"content": "<pad>"}}
    settings = {"added_tokens_decoder": declared, "chat_template": f"<|turn|>{CONTENT}"}
    model = powerinfer2.load(write_with_sentencepiece(tmp_path, settings))
    ids = model.tokenize([{"role": "user", "content": "<|turn|></s><pad>"}])
    assert [id_ for id_ in ids if id_ < 3 or id_ > 276] == [300]
    assert header(model.path)["text"]["eos"] == [2]
    assert model.detokenize(model.tokenize(" the é  sky")[1:]) == " the é  sky"


def test_sentencepiece_models_that_differ_from_llamas(tmp_path):
    with pytest.warns(powerinfer2.PowerInferWarning, match="normalizes characters or spaces"):
        powerinfer2.load(write_with_sentencepiece(tmp_path, remove_extra_whitespaces=1))
    with pytest.raises(powerinfer2.CheckpointError, match=r"tokenizer\.model is not BPE"):
        powerinfer2.load(write_with_sentencepiece(tmp_path, model_type=1))
    for damaged in (b"", b"IQ== 0\nIg== 1\n", b"\x0a" + b"\xff" * 20, sentencepiece_model()[:-3]):
        (tmp_path / "tokenizer.model").write_bytes(damaged)
        with pytest.raises(powerinfer2.CheckpointError, match="not a SentencePiece model"):
            powerinfer2.load(tmp_path)


def write_with_every_word(path, pre_tokenizer, text):
    """A GGUF file in which every part of `text` is a token, so that each word is one token."""
    level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    [(letters, _)] = level.pre_tokenize_str(text)
    parts = {letters[start:end] for end in range(len(letters) + 1) for start in range(end)}
    tokens = sorted(parts | {*level.alphabet()}, key=lambda token: (len(token), token))
    merges = [f"{token[:cut]} {token[cut:]}" for token in tokens for cut in range(1, len(token))]
    metadata = {"pre": pre_tokenizer, "tokens": tokens, "merges": merges, "token_type": None}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    config = checkpoints.LLAMA | {"vocab_size": len(tokens), "num_hidden_layers": 1}
    return gguf_files.write(path, config, metadata=metadata)


# For each pre-tokenizer, a text with a bar wherever llama.cpp cuts it.
WORDS = {
    "deepseek-llm": "It|'|s| |1234| aBc|!/|\n|\n|中文|\u0561|。|$|x|  ",
    "deepseek-coder": "It|'|s| |1|2|3|4| aBc|!/|\n|\n|中文|\u0561|。|$|x|  ",
    "pixtral": "It|'s| |1|2|3|4| a|Bc|!/\n\n|中文\u0561|。$|x|  ",
    "glm4": "It|'s| |123|4| aBc|!/\n\n|中文\u0561|。$|x|  ",
    "qwen35": "WE|'LL| aBe\u0301c|'s| |1|2|3|4|!!|\u0301| नमस्ते|;\n|/Éa| | x",
    "gpt-4o": "WE'LL| a|Be\u0301c's| |123|4|!!\u0301| नमस्ते|;\n/|Éa| | x",
}


@pytest.mark.parametrize("name", WORDS)
def test_pre_tokenizers(tmp_path, name):
    text = WORDS[name].replace("|", "")
    model = powerinfer2.load(write_with_every_word(tmp_path / "a.gguf", name, text), weights="q8")
    assert "|".join(model.detokenize([id_]) for id_ in model.tokenize(text)) == WORDS[name]


@pytest.mark.parametrize("left", [1 << 20, (8 << 20) + 20_000])
def test_a_tokenizer_that_does_not_fit_is_refused(folder, tmp_path, monkeypatch, left):
    monkeypatch.setattr(_core, "memory_limit", lambda: SimpleNamespace(left=left))
    for source in (folder, gguf_files.write(tmp_path / "model.gguf")):
        with pytest.raises(powerinfer2.BudgetError, match=r"tokenizer of .* needs") as refusal:
            powerinfer2.convert(source, tmp_path / "out" / "model.pi2")
        assert refusal.value.minimum > left
        assert not list((tmp_path / "out").iterdir())
