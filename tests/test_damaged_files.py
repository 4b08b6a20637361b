"""A damaged `.pi2` file is refused. It never gives a wrong token, a crash or a hang."""

import json
import os
import random
import shutil
import struct
import zlib

import checkpoints
import pytest
from readers import READERS

import powerinfer2

PREAMBLE = struct.Struct("<8sIIQI")


def split(data):
    offset = PREAMBLE.unpack_from(data)[3]
    return data[:offset], json.loads(data[offset:])


def join(body, header, version=1):
    """A file with correct checksums, as docs/format.md describes them."""
    text = json.dumps(header).encode()
    start = PREAMBLE.pack(body[:8], version, zlib.crc32(text), len(body), len(text))
    return start + struct.pack("<I", zlib.crc32(start)) + body[32:] + text


def leaves(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield from leaves(value) if isinstance(value, dict | list) else [(node, key)]


def flipped(data, offset):
    damaged = bytearray(data)
    damaged[offset] ^= 0x10
    return damaged


@pytest.fixture
def load_bytes(tmp_path):
    def load(data):
        (tmp_path / "model.pi2").write_bytes(data)
        return powerinfer2.load(tmp_path / "model.pi2")

    return load


def test_wrong_lengths_and_flipped_header_bytes(tiny_file, load_bytes):
    good = tiny_file.read_bytes()
    lengths = [good[:-1], good + b"\0", good[:5000], good[:20], b""]
    for data in lengths + [flipped(good, offset) for offset in (0, 9, 17, 25, -1, -900)]:
        with pytest.raises(powerinfer2.ModelFileError, match=r"model\.pi2.*convert"):
            load_bytes(data)


def test_a_flipped_byte_in_any_section(tiny_file, load_bytes):
    good = tiny_file.read_bytes()
    for extent in (node for node, key in leaves(split(good)[1]) if key == "crc"):
        with pytest.raises(powerinfer2.ModelFileError, match="checksum"):
            load_bytes(flipped(good, extent["offset"] + extent["bytes"] - 1))


def test_what_a_newer_version_wrote_is_refused(tiny_file, load_bytes):
    body, header = split(tiny_file.read_bytes())
    load_bytes(join(body, header)).close()
    with pytest.raises(powerinfer2.ModelFileError, match="version 3"):
        load_bytes(join(body, header, version=3))
    header["architecture"]["window"] = 7
    with pytest.raises(powerinfer2.ModelFileError, match="window"):
        load_bytes(join(body, header))


def test_absurd_values_under_a_valid_checksum(tiny_file, load_bytes):
    good, draw, refused = tiny_file.read_bytes(), random.Random(0), 0
    for _ in range(400):
        body, header = split(good)
        part = draw.choice([header, header["architecture"]])
        node, key = draw.choice(list(leaves(part)))
        node[key] = draw.choice([0, 1, 3, 32, 4096, -1, 2**31, 2**40, 2**64 - 1, 1e38, None])
        try:
            load_bytes(join(body, header)).generate("the", max_tokens=2)
        except (powerinfer2.ModelFileError, powerinfer2.ContextError):
            refused += 1
    assert refused > 200  # Some values are valid, such as another epsilon.


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("damage", ["truncate", "overwrite"])
def test_damage_while_loaded(streamed_file, least_memory, tmp_path, reader, damage):
    path, good = shutil.copy(streamed_file, tmp_path / "model.pi2"), streamed_file.read_bytes()
    memory = least_memory(path, context=64)
    model = powerinfer2.load(path, memory=memory, context=64, reader=reader)
    expected = model.generate("the sky", max_tokens=8).tokens

    half = len(good) // 2
    with path.open("r+b") as file:
        file.truncate(half)
        if damage == "overwrite":
            file.truncate(len(good))
    for prompt in ("the sky", "blue, 0123456789"):
        with pytest.raises(powerinfer2.ModelFileError, match=r"truncated|checksum"):
            model.generate(prompt, max_tokens=8)

    with path.open("r+b") as file:
        file.write(good)
    assert model.generate("the sky", max_tokens=8).tokens == expected


def test_a_cluster_that_was_resident_is_checked_when_it_is_read_again(
    streamed_file, least_memory, tmp_path
):
    path = shutil.copy(streamed_file, tmp_path / "model.pi2")
    model = powerinfer2.load(path, memory=least_memory(path, context=512), context=512)
    strongest = split(path.read_bytes())[1]["layers"][0]["ffn"]["experts"][0]["clusters"][0]
    path.write_bytes(flipped(path.read_bytes(), strongest["data"]["offset"]))
    with pytest.raises(powerinfer2.ModelFileError, match="checksum"):
        model.logits([index % 300 for index in range(512)])


def test_a_layer_without_experts(streamed_file, load_bytes):
    body, header = split(streamed_file.read_bytes())
    ffn = header["layers"][0]["ffn"]
    ffn |= {"experts": [], "router": {"offset": 4096, "bytes": 0, "crc": 0}}
    with pytest.raises(powerinfer2.ModelFileError, match="experts"):
        load_bytes(join(body, header))


def test_things_that_are_not_model_files(tmp_path):
    os.mkfifo(tmp_path / "pipe.pi2")
    with pytest.raises(powerinfer2.StorageError, match="not a regular file"):
        powerinfer2.load(tmp_path / "pipe.pi2")
    for name in ("models/absent.pi2", "models/absent.GGUF"):
        with pytest.raises(powerinfer2.CheckpointError, match="does not exist"):
            powerinfer2.load(name)


def spoil_clusters(path):
    """Flips a bit of each cluster in the last layer. Gives the file as it was."""
    good = path.read_bytes()
    damaged = bytearray(good)
    for cluster in split(good)[1]["layers"][-1]["ffn"]["experts"][0]["clusters"]:
        damaged[cluster["data"]["offset"]] ^= 0x10
    path.write_bytes(damaged)
    return good


def test_a_cached_file_that_is_damaged_in_a_streamed_cluster(tmp_path, least_memory):
    source = checkpoints.write(tmp_path / "source", checkpoints.STREAMED["dense"])
    path = powerinfer2.convert(source, weights="q8")
    options = {"weights": "q8", "context": 64}
    options["memory"] = least_memory(source, **options)
    by_source, by_path = (powerinfer2.load(own, **options) for own in (source, path))
    expected = by_source.generate("the sky", max_tokens=4).tokens
    good = spoil_clusters(path)

    with pytest.raises(powerinfer2.ModelFileError, match="checksum; copy it again"):
        by_path.generate("blue", max_tokens=4)
    assert list(path.parent.glob(f"{path.name}*")) == [path]
    with pytest.raises(powerinfer2.ModelFileError, match=r"checksum.*will be converted again"):
        by_source.generate("blue", max_tokens=4)
    assert powerinfer2.load(source, **options).generate("the sky", max_tokens=4).tokens == expected
    assert path.read_bytes() == good
    assert list(path.parent.glob(f"{path.name}*")) == [path]


def test_a_damaged_draft_is_converted_again_and_the_model_is_not(folder, tmp_path):
    draft_source = checkpoints.write(tmp_path / "draft")
    main, draft = powerinfer2.convert(folder), powerinfer2.convert(draft_source)
    good, inode = spoil_clusters(draft), main.stat().st_ino
    users_own = shutil.copy(draft, tmp_path / "own.pi2")
    with pytest.raises(powerinfer2.ModelFileError, match=r"own\.pi2"):
        powerinfer2.load(folder, draft=users_own)
    assert users_own.read_bytes() == draft.read_bytes()
    assert main.stat().st_ino == inode
    powerinfer2.load(folder, draft=draft_source)
    assert (draft.read_bytes(), main.stat().st_ino) == (good, inode)
