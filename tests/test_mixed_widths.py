"""In a model whose layers differ in width, each cluster takes only its own size in memory."""

import os
import re
import sys
from pathlib import Path

import checkpoints
import gguf
import gguf_files
import numpy as np
import pytest
import schemas

import powerinfer2
from powerinfer2._planning import request
from powerinfer2._planning.limits import Limits

MIB = 1 << 20
HIDDEN, LAYERS, EXPERTS, CONTEXT = 256, 6, 24, 1024
WIDE_LAYERS = (1, 4)
# An expert has two full clusters and a short one.
NEURONS = 128 + 128 + 64
CONFIG = checkpoints.MIXTRAL | {
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_local_experts": EXPERTS,
    "intermediate_size": NEURONS,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": CONTEXT,
}
LARGEST_CLUSTER_BYTES = 3 * 128 * HIDDEN * 34 // 32
OPTIONS = {"context": CONTEXT, "speculate": False}
ANSWER = {"max_tokens": 40, "temperature": 2.0, "seed": 3}


def ffn_bytes(neurons):
    """For so many neurons in a layer. Q8_0 has 34 bytes for 32 weights, and Q4_0 has 18."""
    block_bytes = [34 if layer in WIDE_LAYERS else 18 for layer in range(LAYERS)]
    return 3 * neurons * HIDDEN * sum(block_bytes) // 32


def convert_mixed(folder, config):
    tensors = gguf_files.arranged(config, checkpoints.weights(config))
    for name in [name for name in tensors if re.search(r"ffn_(gate|up|down)(_exps)?\.", name)]:
        is_wide = int(name.split(".")[1]) in WIDE_LAYERS
        kind = gguf.GGMLQuantizationType["Q8_0" if is_wide else "Q4_0"]
        tensors[name] = gguf.quantize(tensors[name].astype(np.float32), kind), kind
    source = gguf_files.write(folder / "mixed.gguf", config, tensors)
    return powerinfer2.convert(source, weights="auto")


def plan_and_layout(path, **limits):
    planner = request.prepare(path, "auto", None, Limits(**limits), None).planner
    return planner.plan(), planner.costs.layout(planner.plan())


@pytest.fixture(scope="module")
def mixed_file(tmp_path_factory):
    return convert_mixed(tmp_path_factory.mktemp("mixed"), CONFIG)


def test_the_logits_are_the_same_at_every_budget(mixed_file, least_memory):
    """The long text makes the KV cache take the clusters' memory, and the answers take it back."""
    long_text = (checkpoints.IDS * 4)[:600]

    def results(**options):
        with powerinfer2.load(mixed_file, **OPTIONS, **options) as model:
            first = model.generate("the sky", **ANSWER)
            logits = model.logits(long_text).tobytes()
            last = model.generate("is blue", **ANSWER)
        assert (last.stats.flash_bytes > 0) == ("memory" in options)
        return first.tokens, logits, last.tokens

    expected = results()
    for spare, threads, reader in [(0, 1, "auto"), (0.2, 3, "pread"), (0.4, 2, "auto")]:
        memory = least_memory(mixed_file, **OPTIONS, threads=threads)
        memory += int(spare * ffn_bytes(EXPERTS * NEURONS))
        assert results(memory=memory, threads=threads, reader=reader) == expected


@pytest.mark.skipif(os.sysconf("SC_PAGE_SIZE") > 4096, reason="these clusters are a few such pages")
def test_a_model_is_held_whole_in_its_own_size(mixed_file):
    plan, layout = plan_and_layout(mixed_file, context=CONTEXT)
    assert 1 <= layout.hot_segment / ffn_bytes(EXPERTS * NEURONS) < 1.04
    assert layout.hot_segment < 0.6 * LAYERS * EXPERTS * 3 * LARGEST_CLUSTER_BYTES
    with powerinfer2.load(mixed_file, plan=plan) as model:
        model.logits((checkpoints.IDS * 7)[:CONTEXT])
        assert model.generate("the", **ANSWER).stats.flash_bytes == 0


def test_the_cache_holds_more_clusters_than_pages(tmp_path, least_memory):
    """A dense model reads exactly what is not resident, so its reads tell what is."""
    neurons, context = 16 * 128, 64
    config = checkpoints.LLAMA | {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS}
    path = convert_mixed(tmp_path, config | {"intermediate_size": neurons})
    memory = least_memory(path, context=context) + int(0.75 * ffn_bytes(neurons))
    plan, layout = plan_and_layout(path, context=context, memory=memory)
    with powerinfer2.load(path, plan=plan, speculate=False) as model:
        chunks = list(model.stream("the", max_tokens=13, temperature=2.0, seed=0))
    pages = layout.hot_segment // LARGEST_CLUSTER_BYTES
    assert chunks[12].stats.cache_hit_rate * LAYERS * 16 > 1.25 * pages > 20
    read = (chunks[12].stats.flash_bytes - chunks[2].stats.flash_bytes) / 10
    assert ffn_bytes(neurons) - read > 0.8 * layout.hot_segment


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_that_changes_hands_stays_under_the_ceiling(mixed_file, least_memory, python):
    code = """
        sys.path.append(sys.argv[3])
        from schemas import resident_bytes

        def prompt(length, step):
            return [4 + step * index % 330 for index in range(length)]

        open("/proc/self/clear_refs", "w").write("5")
        before = resident_bytes("VmRSS:")
        model = powerinfer2.load(sys.argv[1], memory=int(sys.argv[2]), context=1024)
        model.generate(prompt(128, 1), max_tokens=8)
        settled, most = resident_bytes("RssAnon:"), 0
        for length, step in [(1000, 7), (3, 11), (700, 13), (60, 17)]:
            model.generate(prompt(length, step), max_tokens=20, temperature=2.0, seed=step)
            most = max(most, resident_bytes("RssAnon:"))
        print(resident_bytes("VmHWM:") - before, most - settled)
    """
    memory = least_memory(mixed_file, context=CONTEXT) + 4 * MIB
    output = python(code, mixed_file, memory, Path(schemas.__file__).parent)
    peak, growth = map(int, output.split())
    assert peak <= memory
    # The KV cache grew by 11 MiB, which the clusters must have given up in fact.
    assert growth < 3 * MIB
