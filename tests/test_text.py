"""Tokenizing, and the text that comes out of a stream."""

import itertools
import json
import random
from pathlib import Path

import checkpoints
import pytest
import tokenizers

import powerinfer2

VERSION_2 = Path(__file__).parent / "reference" / "tokenizers_version_2.json"
AWKWARD = [
    "",
    " the sky  is   blue ",
    "12345 3.14 1,000,000",
    "one\r\ntwo\r\n\r\n\tthree\0",
    "👩‍👩‍👧 naïve 日本語 עברית",
    "<think>the</s>sky",
    "a" * 50_000,
    " " * 50_000 + "the",
]


@pytest.fixture
def scripted(tmp_path):
    def load(*script, **options):
        return powerinfer2.load(checkpoints.write_scripted(tmp_path, script, **options))

    return load


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_ids_and_text_are_the_reference_tokenizers(tmp_path, kind):
    reference = checkpoints.tokenizer(kind)
    model = powerinfer2.load(checkpoints.write(tmp_path, kind=kind))
    for text in AWKWARD:
        ids = model.tokenize(text)
        assert ids == reference.encode(text).ids
        for part in (ids, ids[1:]):
            assert model.detokenize(part) == reference.decode(part, skip_special_tokens=False)


def test_a_prompt_that_spells_bos_gets_only_one(tmp_path):
    model = powerinfer2.load(checkpoints.write(tmp_path, kind="spaces"))
    assert model.tokenize("<s>the sky").count(0) == 1
    assert model.generate("", max_tokens=1).stats.prompt_tokens == 1


def test_saved_padding_and_truncation_are_ignored(tmp_path):
    reference, saved = checkpoints.tokenizer("spaces"), checkpoints.tokenizer("spaces")
    saved.enable_padding(direction="left", pad_id=1, length=16)
    saved.enable_truncation(2)
    saved.save(str(checkpoints.write(tmp_path, kind="spaces") / "tokenizer.json"))
    assert powerinfer2.load(tmp_path).tokenize("the sky is") == reference.encode("the sky is").ids


def test_a_token_that_only_the_config_declares(folder):
    new = checkpoints.tokenizer("bytes").get_vocab_size()
    declared = {"0": {"content": "<s>"}, str(new): {"content": "<|x|>", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": declared}))
    assert powerinfer2.load(folder).tokenize("<|x|><s>") == [new, 0]


def test_a_control_token_is_silent_but_can_be_a_stop_string(scripted):
    model = scripted("the", "Ġsky", "<|turn|>", "Ġis", "</s>")
    assert model.generate("the").text == " sky is"
    assert model.generate("the", stop="<|turn|>").text == " sky"


def test_a_split_character_is_held_until_it_is_whole(scripted):
    emoji = [f"<0x{byte:02X}>" for byte in "😀".encode()]
    model = scripted("▁the", "▁sky", *emoji, "▁is", "</s>", kind="spaces")
    assert [chunk.text for chunk in model.stream("the")] == [" sky", "", "", "", "😀", " is", ""]
    assert model.generate("the").text == " sky😀 is"
    assert model.generate("the", max_tokens=3).text == " sky\ufffd"


def test_a_reply_does_not_start_with_the_marked_space(scripted):
    model = scripted("<0x3A>", "▁the", "▁sky", "</s>", kind="spaces")
    assert model.chat([{"role": "user", "content": "?"}]).text == "the sky"


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("END", " sky", "stop"),
        ("kyE", " s", "stop"),
        (["blue", "N", "yEN"], " sk", "stop"),
        ("ENVY", " skyEND. blue", "length"),
        ("blue moon", " skyEND. blue", "length"),
    ],
)
def test_stop_strings(scripted, stop, text, reason):
    model = scripted("the", "Ġsky", "EN", "D.", "Ġblue", "Ġis")
    answer = model.generate("the", stop=stop, max_tokens=4)
    assert (answer.text, answer.finish_reason) == (text, reason)
    assert "".join(chunk.text for chunk in model.stream("the", stop=stop, max_tokens=4)) == text


@pytest.mark.parametrize("end", ["</s>", "<|end|>", 40, 41, 42])
def test_an_end_token_from_any_file_stops(scripted, end):
    ends = {"config": {"eos_token_id": 40}, "generation": {"eos_token_id": [41, 42]}}
    answer = scripted("the", "Ġsky", end, "Ġblue", **ends).generate("the", max_tokens=9)
    assert (answer.text, len(answer.tokens), answer.finish_reason) == (" sky", 1, "stop")


def test_padding_rows_of_the_head_are_never_sampled(scripted):
    model = scripted("the", 349)
    assert model.logits(model.tokenize("the"))[-1].argmax() == 349
    count = checkpoints.tokenizer("bytes").get_vocab_size()
    for temperature in (0, 1):
        assert max(model.generate("the", temperature=temperature, seed=1).tokens) < count


def long_texts():
    """Seeded texts of several windows, in which runs and words cross the windows' edges."""
    parts = [*checkpoints.WORDS, *checkpoints.CONTROLS, *AWKWARD[1:6], " ", "\n", "a", "7", "é"]
    for seed in range(12):
        draw = random.Random(seed)
        runs = (draw.choice(parts) * round(10 ** draw.uniform(0, seed / 3)) for _ in range(9000))
        yield "".join(itertools.islice(runs, 9000 >> seed))[:60_000]


@pytest.mark.parametrize("kind", ["bytes", "spaces", "stripping"])
def test_a_long_text_gets_the_ids_of_the_whole(tmp_path, kind):
    reference = checkpoints.tokenizer(kind.replace("stripping", "bytes"))
    texts = ["the " + text for text in long_texts()]
    if kind == "stripping":
        reference.add_tokens([tokenizers.AddedToken("<mask>", lstrip=True, rstrip=True)])
        texts = [f"{'sky ' * 1500}{' ' * n}<mask>{' ' * n}the" for n in (9, 3000, 20_000)]
    reference.save(str(checkpoints.write(tmp_path) / "tokenizer.json"))
    model = powerinfer2.load(tmp_path)
    for text in texts:
        assert model.tokenize(text) == reference.encode(text).ids


def test_a_prompt_that_is_far_too_long_is_estimated(model):
    for text in ("0" * 70_000_000, "é" * 2_000_000):
        with pytest.raises(powerinfer2.ContextError, match="about") as refusal:
            model.generate(text)
        assert refusal.value.tokens == len(text.encode())


def test_a_tokenizer_that_is_not_bpe(tmp_path):
    pieces = [("<unk>", 0.0), *((piece, -1.0 / len(piece)) for piece in ["▁", "▁the", *"thesky"])]
    reference = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    reference.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    reference.decoder = tokenizers.decoders.Metaspace()
    reference.save(str(checkpoints.write(tmp_path) / "tokenizer.json"))
    assert powerinfer2.load(tmp_path).tokenize("the sky?") == reference.encode("the sky?").ids


@pytest.mark.parametrize("case", json.loads(VERSION_2.read_text()), ids=lambda case: case["name"])
def test_a_file_of_version_2(tmp_path, case):
    first = json.loads(checkpoints.tokenizer(case["kind"]).to_str())
    model = case["file"]["model"] | {key: first["model"][key] for key in ("vocab", "merges")}
    file = case["file"] | {"model": model}
    (checkpoints.write(tmp_path) / "tokenizer.json").write_text(json.dumps(file))
    loaded = powerinfer2.load(tmp_path)
    assert {text: loaded.tokenize(text) for text in case["ids"]} == case["ids"]
    assert loaded.detokenize(loaded.tokenize("the sky")[-2:]).endswith("sky")
