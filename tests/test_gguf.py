"""A lone GGUF file gives what the checkpoint that it was made from does."""

import contextlib
import hashlib
import json
import random
import re
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import checkpoints
import gguf
import gguf_files
import numpy as np
import pytest
from safetensors.numpy import load_file
from synthetic import Synthetic
from test_reference import Q8_TOLERANCE, errors
from test_sparse_families import FAMILIES, THINKER
from test_text import AWKWARD

import powerinfer2

IDS = checkpoints.IDS[:80]
Kind = gguf.GGMLQuantizationType
# K-quants need rows of 256.
BLOCKED = checkpoints.LLAMA | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
BLOCKED |= {"num_attention_heads": 4}


def logits(source, **options):
    with powerinfer2.load(source, **{"weights": "q8"} | options) as model:
        return model.logits(IDS, stepwise=True)


def header(path):
    return json.loads(powerinfer2._core.read_header_json(path))


def distance(a, b):
    return np.median(np.linalg.norm(a - b, axis=1) / np.linalg.norm(b, axis=1))


@pytest.mark.parametrize(
    "name",
    ["llama", "llama-biases", "mistral", "mixtral", "granitemoe", "qwen3", "qwen3_moe", "opt"],
)
def test_families(tmp_path, name):
    config = checkpoints.RECORDED[name]
    expected = logits(checkpoints.write(tmp_path / "checkpoint", config))
    assert logits(gguf_files.write(tmp_path / "model.gguf", config)).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("config", "magic"),
    [
        (checkpoints.LLAMA | {"model_type": "qwen2"}, None),
        (checkpoints.FALCON | {"num_kv_heads": 1}, None),
        (checkpoints.FALCON | checkpoints.GROUPED, b"PWRI"),
        (checkpoints.OPT, b"PWRI"),
        (FAMILIES["relu-llama"], b"PWRI"),
        (FAMILIES["bamboo"], b"PWRI"),
        (THINKER, None),
    ],
)
def test_more_families_and_powerinfers_files(tmp_path, config, magic):
    transposed = magic or config is THINKER
    tensors = gguf_files.arranged(config, checkpoints.weights(config), transposed=transposed)
    path = gguf_files.write(tmp_path / "model.powerinfer.gguf", config, tensors, magic=magic)
    assert (
        logits(path).tobytes()
        == logits(checkpoints.write(tmp_path / "checkpoint", config)).tobytes()
    )


def test_early_mixtral_files(tmp_path):
    config = checkpoints.MIXTRAL
    tensors = gguf_files.arranged(config, checkpoints.weights(config))
    expected = logits(gguf_files.write(tmp_path / "new.gguf", config, tensors))
    for key in [key for key in tensors if "_exps" in key]:
        tensors |= {key.replace("_exps", f".{e}"): own for e, own in enumerate(tensors.pop(key))}
    assert (logits(gguf_files.write(tmp_path / "old.gguf", config, tensors)) == expected).all()


@pytest.mark.parametrize(
    ("config", "gate_up"),
    [
        (BLOCKED | {"attention_bias": True}, "ffn_up"),
        (BLOCKED | {"model_type": "qwen2"}, "ffn_gate_up"),
        (checkpoints.MIXTRAL | BLOCKED | {"model_type": "mixtral"}, "ffn_gate_up"),
        (checkpoints.QWEN3_MOE, "ffn_gate_up"),
    ],
)
def test_fused_tensors(tmp_path, config, gate_up):
    def written(name, tensors):
        for key, own in tensors.items():
            if own.ndim > 1 and own.shape[-1] % 32 == 0:
                tensors[key] = gguf.quantize(own.astype("f"), Kind.Q8_0), Kind.Q8_0
        return gguf_files.write(tmp_path / name, config, tensors)

    def fuse(key, own, others, name):
        parts = [fused.pop(key.replace(own, part)) for part in (own, *others)]
        fused[key.replace(own, name)] = np.concatenate(parts, axis=int("_exps" in key))

    apart = gguf_files.arranged(config, checkpoints.weights(config))
    fused = dict(apart)
    for key in apart:
        if "attn_q." in key:
            fuse(key, "attn_q", ["attn_k", "attn_v"], "attn_qkv")
        elif re.search(r"ffn_gate(_exps)?\.", key):
            fuse(key, "ffn_gate", ["ffn_up"], gate_up)
    assert len(fused) <= len(apart) - 6
    assert (logits(written("fused.gguf", fused)) == logits(written("apart.gguf", apart))).all()
    fused["blk.0.attn_qkv.weight"] = np.ones((64, 16), np.float16)
    with pytest.raises(powerinfer2.CheckpointError, match=r"attn_qkv.weight as \[64, 16\]"):
        logits(gguf_files.write(tmp_path / "wrong.gguf", config, fused))


def test_smallthinkers_head_profiler_is_left_out(tmp_path):
    tensors = gguf_files.arranged(THINKER, checkpoints.weights(THINKER))
    expected = logits(gguf_files.write(tmp_path / "plain.gguf", THINKER, tensors))
    # It is one long row of packed bytes.
    tensors["lm_head_profiler.weight"] = np.zeros((1, (1 << 24) + 5), np.int8)
    assert (logits(gguf_files.write(tmp_path / "model.gguf", THINKER, tensors)) == expected).all()


def test_powerinfers_predictors(tmp_path):
    folder = checkpoints.write_synthetic(tmp_path / "checkpoint", Synthetic(512, 2, vocabulary=350))
    config = json.loads((folder / "config.json").read_text())
    tensors = {
        key: own for file in folder.glob("*.safetensors") for key, own in load_file(file).items()
    }
    tensors = gguf_files.arranged(config, tensors, transposed=True)
    path = gguf_files.write(tmp_path / "a.gguf", config, tensors, magic=b"PWRI")
    model = powerinfer2.load(path)
    assert header(model.path)["layers"][0]["ffn"]["experts"][0]["cold"]["predictor"]["shipped"]
    assert logits(path, weights="q4").tobytes() == logits(folder, weights="q4").tobytes()
    lenient = {"powerinfer.sparse_threshold": -0.5}
    path = gguf_files.write(tmp_path / "b.gguf", config, tensors, magic=b"PWRI", metadata=lenient)
    assert (
        powerinfer2.load(path).audit_predictors(IDS).density
        > 1.2 * model.audit_predictors(IDS).density
    )


def test_rope_scaling(tmp_path):
    config, prefix = checkpoints.LLAMA, "llama.rope.scaling"
    yarn = {
        f"{prefix}.type": "yarn",
        f"{prefix}.factor": 3.0,
        f"{prefix}.original_context_length": 64,
    }
    linear = {f"{prefix}.type": "linear", f"{prefix}.factor": 4.0}
    for name, metadata in (("llama-yarn", yarn), ("llama-linear-rope", linear)):
        path = gguf_files.write(tmp_path / f"{name}.gguf", metadata=metadata)
        assert np.median(errors(path, name, "q8")) < Q8_TOLERANCE
    kept = np.clip((64 * 500.0 ** (-np.arange(10) / 10) / (2 * np.pi) - 1) / 3, 0, 1)
    tensors = gguf_files.arranged(config, checkpoints.weights(config))
    tensors["rope_freqs.weight"] = (1 / (kept + (1 - kept) / 8)).astype(np.float32)
    path = gguf_files.write(tmp_path / "llama3.gguf", config, tensors)
    assert np.median(errors(path, "llama-llama3-rope", "q8")) < Q8_TOLERANCE


def random_blocks(kind, shape, random):
    """The package cannot write most types. These are random blocks whose weights are modest."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (2000, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    modest = blocks[np.argsort(np.where(peaks > 1e-3, peaks, np.inf))[:20]]
    return modest[random.integers(0, 20, shape[0] * shape[1] // weights)].reshape(shape[0], -1)


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", *gguf_files.KEPT_TYPES])
def test_blocks_decode_to_the_packages_very_bits(name):
    kind = Kind[name]
    blocks = np.random.default_rng(0).integers(0, 256, (4000, gguf.GGML_QUANT_SIZES[kind][1]), "B")
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, kind).astype(np.float32).ravel()
    codebook = powerinfer2._gguf.codebook(name) if re.match("IQ[123]", name) else None
    ours = np.frombuffer(powerinfer2._core.dequantize(kind, blocks.tobytes(), codebook), np.float32)
    if name.startswith("TQ"):
        # A ternary weight is a difference, whose zero has no sign, and which needs a finite scale.
        is_finite = np.isfinite(expected)
        ours, expected = ours[is_finite], expected[is_finite] + np.float32(0)
    is_number = ~np.isnan(expected)
    assert is_number.mean() > 0.9
    assert np.isnan(ours[~is_number]).all()
    assert ours[is_number].tobytes() == expected[is_number].tobytes()


def test_common_types_need_no_python_package(tmp_path, python):
    tensors = gguf_files.arranged(BLOCKED, checkpoints.weights(BLOCKED))
    blocks = random_blocks(Kind.Q4_K, (512, 256), np.random.default_rng(0))
    path = gguf_files.write(
        tmp_path / "model.gguf", BLOCKED, tensors | {"blk.0.ffn_up.weight": (blocks, Kind.Q4_K)}
    )
    # A module that is `None` cannot be imported, and keeps the conversion in this process.
    code = """
        sys.modules["gguf"] = None
        print(powerinfer2.convert(sys.argv[1], weights="q8").suffix)
    """
    assert python(code, path) == ".pi2"


def test_a_type_that_nothing_reads(tmp_path):
    tensors = gguf_files.arranged(checkpoints.LLAMA, checkpoints.weights(checkpoints.LLAMA))
    tensors["output.weight"] = tensors["output.weight"].astype(np.int16)
    with pytest.raises(powerinfer2.UnsupportedModelError, match=r"output\.weight in .* is in I16"):
        powerinfer2.load(gguf_files.write(tmp_path / "model.gguf", tensors=tensors))


def test_a_file_name_that_is_not_utf8(tmp_path, tiny_file):
    path = gguf_files.write(tmp_path / "model.gguf").rename(tmp_path / "mod\udce8le.gguf")
    assert logits(path, weights="q4").tobytes() == logits(tiny_file).tobytes()


def test_every_type_that_the_package_reads(tmp_path):
    kinds = [kind for kind in gguf.quants._type_traits if kind not in (Kind.Q4_0, Kind.Q8_0)]
    assert len(kinds) > 20
    config, draw = BLOCKED | {"num_hidden_layers": -(-len(kinds) // 7)}, np.random.default_rng(0)
    floats = gguf_files.arranged(config, checkpoints.weights(config))
    packed, matrices = dict(floats), [key for key in floats if "blk" in key and "norm" not in key]
    for key, kind in zip(matrices, kinds, strict=False):
        packed[key] = (random_blocks(kind, floats[key].shape, draw), kind)
        floats[key] = gguf.dequantize(*packed[key])
    ours, expected = (
        gguf_files.write(tmp_path / f"{i}.gguf", config, own)
        for i, own in enumerate((packed, floats))
    )
    assert logits(ours).tobytes() == logits(expected).tobytes()


def test_four_bit_files(tmp_path):
    floats = gguf_files.arranged(BLOCKED, checkpoints.weights(BLOCKED))

    def quantized(kind):
        packed = {
            key: (gguf.quantize(own.astype("f"), kind), kind)
            for key, own in floats.items()
            if own.ndim == 2
        }
        return floats | packed, floats | {key: gguf.dequantize(*own) for key, own in packed.items()}

    packed, restored = quantized(Kind.Q4_0)
    kept = logits(gguf_files.write(tmp_path / "q4_0.gguf", BLOCKED, packed), weights="q4")
    exact = gguf_files.write(tmp_path / "restored.gguf", BLOCKED, restored)
    assert distance(kept, logits(exact)) < distance(logits(exact, weights="q4"), logits(exact)) / 3
    path = gguf_files.write(tmp_path / "q4_1.gguf", BLOCKED, quantized(Kind.Q4_1)[0])
    with pytest.warns(powerinfer2.PowerInferWarning, match="already in Q4_1.*costs some quality"):
        powerinfer2.load(path, weights="q4")
    powerinfer2.load(path, weights="q4")


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_tokenizers_and_chat(tmp_path, kind):
    model = powerinfer2.load(gguf_files.write(tmp_path / "Model.GGUF", kind=kind))
    original = powerinfer2.load(checkpoints.write(tmp_path / "checkpoint", kind=kind))
    # SentencePiece merges a run of one letter, and marks the text after an added token, otherwise.
    for text in (own for own in AWKWARD if kind == "bytes" or not re.search("aaaa|<think>", own)):
        assert model.tokenize(text) == original.tokenize(text)
    options = {"max_tokens": 60, "temperature": 5.0, "seed": 1}
    ours, expected = (
        own.chat([{"role": "user", "content": "the <|end|>"}], **options)
        for own in (model, original)
    )
    assert (ours.tokens, ours.text) == (expected.tokens, expected.text)


def test_parts_and_a_file_that_changes(tmp_path, tiny_file):
    gguf_files.write(tmp_path / "model.gguf", split=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    model = powerinfer2.load(second)
    assert model.logits(IDS).tobytes() == powerinfer2.load(tiny_file).logits(IDS).tobytes()
    stamp = model.path.stat().st_mtime_ns
    assert powerinfer2.load(first).path.stat().st_mtime_ns == stamp
    third.write_bytes(third.read_bytes())
    assert powerinfer2.load(first).path.stat().st_mtime_ns != stamp
    third.unlink()
    with pytest.raises(powerinfer2.CheckpointError, match=f"{third.name} is missing"):
        powerinfer2.load(first)
    with pytest.raises(powerinfer2.CheckpointError, match="one of 3 parts"):
        powerinfer2.load(first.rename(tmp_path / "blob"))


@pytest.mark.parametrize(
    ("metadata", "complaint"),
    [
        ({"tokenizer.ggml.pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.model": "bert"}, "'bert'"),
        ({"tokenizer.ggml.merges": None}, "lacks `tokenizer.ggml.merges`"),
        ({"tokenizer.ggml.token_type": [1, 1]}, "350 tokens, but 2"),
        ({"tokenizer.ggml.token_type": [1.0] * 350}, "wrong `tokenizer.ggml.token_type`"),
        ({"general.type": "adapter", "llama.block_count": None}, "an adapter, such as LoRA"),
        ({"llama.attention.causal": False}, "is_causal"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
        ({"llama.block_count": "2"}, "wrong `llama.block_count`"),
        ({"llama.block_count": 1}, "not understood: blk.1"),
        ({"llama.attention.head_count": [6, 4]}, "differs between layers"),
        ({"llama.feed_forward_length": 201}, "its metadata implies"),
        ({"llama.rope.dimension_count": 10}, "only a part"),
        ({"llama.rope.scaling.type": "longrope"}, "original_max_position_embeddings"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, metadata, complaint):
    with pytest.raises(powerinfer2.CheckpointError, match=complaint):
        powerinfer2.load(gguf_files.write(tmp_path / "model.gguf", metadata=metadata))


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: data[:-40], "need at least"),
        (lambda data: data[:500], "middle of its header"),
        (lambda data: b"", "middle of its header"),
        (lambda data: b"<html>" + data, "not a GGUF file"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "claims .* tensors"),
        (lambda data: data[:24] + struct.pack("<Q", 2**60) + data[32:], "claims a header"),
        (lambda data: data.replace(b"llama", b"mamba"), "'mamba'"),
    ],
)
def test_damaged_files(tmp_path, damage, complaint):
    path = gguf_files.write(tmp_path / "model.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(powerinfer2.CheckpointError, match=complaint):
        powerinfer2.load(path)


@pytest.mark.parametrize(("name", "kind"), [("mixtral", "bytes"), ("llama", "spaces")])
def test_any_damage_to_a_header_converts_or_is_refused(tmp_path, name, kind):
    path = gguf_files.write(tmp_path / "model.gguf", checkpoints.RECORDED[name], kind=kind)
    good, reader, draw = path.read_bytes(), gguf.GGUFReader(path), random.Random(0)
    tokens = reader.fields["tokenizer.ggml.tokens"].offset
    places = [
        *range(tokens + 200),
        *range(reader.tensors[0].field.offset - 900, reader.data_offset),
    ]
    for _ in range(100):
        damaged = bytearray(good)
        for place in draw.sample(places, draw.choice([1, 1, 3])):
            damaged[place] = draw.choice([0, 1, 255, damaged[place] ^ 1 << draw.randrange(8)])
        path.write_bytes(damaged)
        with contextlib.suppress(powerinfer2.CheckpointError, powerinfer2.StorageError):
            powerinfer2.convert(path, tmp_path / "model.pi2", weights="q8", calibration="a\n" * 70)


@pytest.fixture
def hub(tmp_path):
    """Serves the GGUF files in `tmp_path`. Gives the environment that points there."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = tmp_path / self.path.rpartition("/")[2]
            data = file.read_bytes() if file.exists() else b""
            self.send_response(200 if data else 404)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", len(data))
            self.end_headers()
            return data

        def do_GET(self):
            with contextlib.suppress(ConnectionError):
                self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "no_proxy": "127.0.0.1",
        }
        yield environment | {
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HOME": str(tmp_path / "home"),
        }
        server.shutdown()


def test_a_file_on_the_hub(tmp_path, hub, python, tiny_file):
    def downloads():
        return [
            path.name for path in (tmp_path / "hub").rglob("*.gguf") if "snapshots" in path.parts
        ]

    gguf_files.write(tmp_path / "parted.gguf", split=8)
    whole = gguf_files.write(tmp_path / "whole.gguf")
    (tmp_path / "odd.gguf").write_bytes(whole.read_bytes().replace(b"llama", b"mamba"))
    code = """
        for name in ("odd", "absent"):
            try:
                powerinfer2.load(f"owner/name/{name}.gguf")
            except powerinfer2.PowerInferError as error:
                print(type(error).__name__)
        print(powerinfer2.make_plan("owner/name/whole.gguf").model)
        path = powerinfer2.convert("owner/name/sub/parted-00001-of-00003.gguf", drop_shards=True)
        files = list(path.parent.glob(f"{path.name}*"))
        print(len(files), powerinfer2.load(path).logits([5]).sum())
    """
    expected = powerinfer2.load(tiny_file).logits([5]).sum()
    lines = ["UnsupportedModelError", "DownloadError", "owner/name/whole.gguf", f"1 {expected!s}"]
    assert python(code, **hub).splitlines() == lines
    assert not downloads()
    code = "print(powerinfer2.load(sys.argv[1]).logits([5]).sum())"
    address = "https://huggingface.co/owner/name/resolve/main/whole.gguf?download=true"
    assert python(code, address, **hub) == str(expected)
    assert downloads() == ["whole.gguf"]
    assert python(code, "owner/name/whole.gguf", HF_HUB_OFFLINE="1") == str(expected)
