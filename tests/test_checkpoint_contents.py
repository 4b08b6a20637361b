"""What a folder holds besides the usual is followed, refused or reported, and never just lost."""

import json
import struct
import warnings
import zlib

import checkpoints
import gguf_files
import numpy as np
import pytest
from test_conversion import logits
from test_gguf import header
from test_sparse_families import FAMILIES

import powerinfer2

HEAD = "lm_head.weight"
CLASSES = {
    "LLaMAForCausalLM": checkpoints.LLAMA,
    "MistralForCausalLM": checkpoints.RECORDED["mistral"],
    "MixtralForCausalLM": checkpoints.MIXTRAL,
    "GraniteMoeForCausalLM": checkpoints.GRANITE,
    "Qwen2ForCausalLM": checkpoints.RECORDED["qwen2"],
    "Qwen3ForCausalLM": checkpoints.RECORDED["qwen3"],
    "Qwen3MoeForCausalLM": checkpoints.QWEN3_MOE,
    "OPTForCausalLM": checkpoints.OPT,
    "FalconForCausalLM": checkpoints.FALCON,
    "SparseLlamaForCausalLM": FAMILIES["sparsellama"],
    "BambooForCausalLM": FAMILIES["bamboo"],
    "TurboSparseMixtralForCausalLM": FAMILIES["turbosparsemixtral"],
    "SmallThinkerForCausalLM": FAMILIES["smallthinker"],
}


def converted(folder, config, tensors):
    checkpoints.write(folder, config, tensors=tensors)
    return powerinfer2.convert(folder, folder / "model.pi2", weights="q8", calibration="a\n" * 70)


@pytest.mark.parametrize("name", CLASSES)
def test_a_family_is_known_by_its_class(tmp_path, name):
    config, tensors = CLASSES[name], checkpoints.weights(CLASSES[name])
    path = converted(tmp_path, config | {"model_type": None, "architectures": [name]}, tensors)
    assert header(path)["source"]["family"] == config["model_type"]


@pytest.mark.parametrize("config", [checkpoints.GRANITE, checkpoints.OPT, checkpoints.FALCON])
def test_the_tensors_decide_whether_a_tied_head_is_its_own(tmp_path, config):
    tensors = checkpoints.weights(config)
    table = next(iter(tensors))
    tied = logits(converted(tmp_path, config, tensors))

    copy = tensors | {HEAD: tensors[table].astype(np.float32)}
    lone_head = {HEAD if name == table else name: value for name, value in tensors.items()}
    for same in (copy, lone_head):
        path = converted(tmp_path, config, same)
        assert (header(path)["embedding"], logits(path)) == (None, tied)

    copy[HEAD][-1, -1] += 1
    untied = config | {"tie_word_embeddings": False}
    assert logits(converted(tmp_path, config, copy)) == logits(converted(tmp_path, untied, copy))
    assert logits(tmp_path / "model.pi2") != tied
    with pytest.raises(powerinfer2.CheckpointError, match=r"lm_head.*set `tie_word_embeddings`"):
        converted(tmp_path, untied, tensors)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_is_refused(folder, tmp_path, name):
    powerinfer2.load(folder).close()
    (tmp_path / "alone").mkdir()
    for place in (folder, tmp_path / "alone"):
        (place / name).write_text("{}")
        with pytest.raises(powerinfer2.UnsupportedModelError, match=f"{name}.*LoRA"):
            powerinfer2.load(place)


def test_unknown_tensors(tmp_path, tiny_file):
    def with_tensor(name):
        tensors = checkpoints.weights(checkpoints.LLAMA) | {name: np.ones(10, np.float32)}
        return checkpoints.write(tmp_path, tensors=tensors)

    with warnings.catch_warnings(action="error"):
        assert logits(with_tensor("model.layers.0.rotary_emb.inv_freq")) == logits(tiny_file)
    with pytest.warns(powerinfer2.PowerInferWarning, match=r"not understood: \S*q_proj\.bias;"):
        assert logits(with_tensor("model.layers.0.self_attn.q_proj.bias")) == logits(tiny_file)
    with pytest.raises(powerinfer2.UnsupportedModelError, match=r"lora_A.*LoRA"):
        logits(with_tensor("model.layers.0.self_attn.q_proj.lora_A.weight"))


def test_settings_that_are_not_followed_get_a_notice(tmp_path):
    config = checkpoints.LLAMA | {"architectures": ["LoopedLlamaForCausalLM"]}
    with pytest.warns(powerinfer2.PowerInferWarning, match="LoopedLlama.*run as LlamaForCausalLM"):
        logits(checkpoints.write(tmp_path, config))
    generation = {"suppress_tokens": [5], "typical_p": 0.5, "num_beams": 1, "bad_words_ids": None}
    with pytest.warns(powerinfer2.PowerInferWarning, match="applied: suppress_tokens, typical_p$"):
        logits(checkpoints.write(tmp_path, generation=generation))


def test_mistrals_layer_types(tmp_path):
    config = checkpoints.RECORDED["mistral"]
    config = config | {"layer_types": ["full_attention", "sliding_attention"]}
    layers = header(converted(tmp_path, config, checkpoints.weights(config)))["layers"]
    assert [layer["window"] for layer in layers] == [None, 70]


def rewrite_header(path, change):
    """Makes a converted file into what version 0.1.0 wrote."""
    data, values = path.read_bytes(), header(path)
    change(values)
    text, (offset,) = json.dumps(values).encode(), struct.unpack_from("<Q", data, 16)
    preamble = data[:12] + struct.pack("<IQI", zlib.crc32(text), offset, len(text))
    path.write_bytes(preamble + struct.pack("<I", zlib.crc32(preamble)) + data[32:offset] + text)


def is_reused(source):
    before = {path: path.stat().st_ino for path in powerinfer2._cache.folder().glob("*.pi2")}
    with powerinfer2.load(source) as model:
        return model.path.stat().st_ino == before[model.path]


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_cached_file_that_lost_its_head_is_converted_again(tmp_path, is_copy):
    tensors = checkpoints.weights(checkpoints.LLAMA)
    if is_copy:
        tensors[HEAD] = tensors["model.embed_tokens.weight"]
    checkpoints.write(tmp_path, checkpoints.LLAMA | {"tie_word_embeddings": True}, tensors=tensors)
    rewrite_header(powerinfer2.convert(tmp_path), lambda values: values.update(embedding=None))
    assert [is_reused(tmp_path), is_reused(tmp_path)] == [is_copy, True]


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_cached_file_without_bos_is_converted_again(tmp_path, start):
    template = start + "{{ messages[0].content }}"
    metadata = {"tokenizer.chat_template": template}
    source = gguf_files.write(tmp_path / "model.gguf", kind="spaces", metadata=metadata)
    rewrite_header(powerinfer2.convert(source), lambda h: h["text"].update(chat_template=template))
    assert [is_reused(source), is_reused(source)] == [bool(start), True]


def test_only_files_that_are_read_make_a_cached_file_stale(folder):
    powerinfer2.convert(folder)
    for name in ("tokenizer.model", "added_tokens.json", "chat_template.json"):
        (folder / name).write_text("{}")
    assert is_reused(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    assert [is_reused(folder), is_reused(folder)] == [False, True]
