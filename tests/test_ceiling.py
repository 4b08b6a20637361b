"""The memory that text and schemas really take, and limits that the system sets."""

import itertools
import sys
import types
from pathlib import Path

import pytest
import schemas
import vocabularies
from tokenizers import pre_tokenizers

import powerinfer2

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@on_linux
@pytest.mark.parametrize("spell", [list, " ".join], ids=["pairs", "strings"])
def test_the_minimum_holds_for_a_large_vocabulary(tmp_path, spell):
    """It has as many tokens as Llama 3's, and more merges."""
    words = ["".join(own) for n in range(2, 7) for own in itertools.product("etaoins", repeat=n)]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + words
    merges = [spell([word[:cut], word[cut:]]) for word in words for cut in {1, len(word) - 1}]
    path = vocabularies.write_model(tmp_path, tokens, merges)
    stated = vocabularies.least_memory(path)
    assert 0.5 * stated < vocabularies.peak_growth(path, stated) <= stated


@on_linux
def test_schemas_and_long_texts_stay_within_the_minimum(tiny_file, least_memory, python):
    code = """
        import json
        sys.path.append(sys.argv[3])
        from schemas import EXTREMES, resident_bytes

        sizes = (50, 300, 900)
        texts = [json.dumps(make(size)) for make in EXTREMES.values() for size in sizes]
        prompts = [" " * 3_000_000, "1,2." * 500_000]
        open("/proc/self/clear_refs", "w").write("5")
        before = resident_bytes("VmRSS:")
        model = powerinfer2.load(sys.argv[1], memory=int(sys.argv[2]), context=512)
        calls = [("the", {"json_schema": text, "max_tokens": 8}) for text in texts]
        calls += [(prompt, {}) for prompt in prompts]
        calls += [("the", {"json_schema": {"type": "string", "minLength": 400, "maxLength": 999}})]
        for prompt, options in calls:
            try:
                model.sample(prompt, 16, temperature=1, seed=0, **options)
            except powerinfer2.ArgumentError:
                pass
        print(resident_bytes("VmHWM:") - before)
    """
    memory = least_memory(tiny_file, context=512)
    assert int(python(code, tiny_file, memory, Path(schemas.__file__).parent)) <= memory


@on_linux
def test_large_batches_and_threads_stay_within_the_minimum(tiny_file, least_memory, python):
    """The form takes about half of the room for schemas, so a few compiled copies would not fit."""
    code = """
        from concurrent.futures import ThreadPoolExecutor
        sys.path.append(sys.argv[3])
        from schemas import resident_bytes

        field = {"type": "string", "pattern": "(?i)^[a-f0-9]{8}-[a-f0-9]{4}$"}
        fields = {f"field{index}": field for index in range(800)}
        form = {"type": "object", "properties": fields, "required": [*fields], "minProperties": 1}
        options = {"json_schema": form, "max_tokens": 12, "temperature": 1, "seed": 0}
        open("/proc/self/clear_refs", "w").write("5")
        before = resident_bytes("VmRSS:")
        model = powerinfer2.load(sys.argv[1], memory=int(sys.argv[2]), context=512)

        assert len(model.batch([[7] * 20] * 4000, max_tokens=0)) == 4000
        alone = model.generate("the", **options).text
        assert {answer.text for answer in model.batch(["the"] * 150, **options)} == {alone}
        with ThreadPoolExecutor(4) as pool:
            texts = pool.map(lambda _: model.generate("the", **options).text, range(12))
            assert set(texts) == {alone}
        print(resident_bytes("VmHWM:") - before)
    """
    memory = least_memory(tiny_file, context=512)
    assert int(python(code, tiny_file, memory, Path(schemas.__file__).parent)) <= memory


@on_linux
def test_a_closed_stream_frees_its_schema_without_another_pass(tiny_file, python):
    code = """
        sys.path.append(sys.argv[2])
        from schemas import EXTREMES, resident_bytes

        model = powerinfer2.load(sys.argv[1], context=512)
        model.generate("the", json_schema={"type": "null"})
        before = resident_bytes("VmRSS:")
        streams = [model.stream("the", json_schema=EXTREMES["enum"](n)) for n in range(3000, 3012)]
        for stream in streams:
            next(stream)
        held = resident_bytes("VmRSS:") - before
        for stream in streams:
            stream.close()
        model.stream("the", json_schema={"type": "null"})  # Compiling returns free memory.
        print((resident_bytes("VmRSS:") - before) / held)
    """
    assert float(python(code, tiny_file, Path(schemas.__file__).parent)) < 0.5


def test_memory_beyond_the_systems_limit_gets_a_notice(streamed_file, monkeypatch):
    plan = powerinfer2.make_plan(streamed_file, memory="1GiB")
    limit = types.SimpleNamespace(total=256 << 20, left=20 << 20, is_cgroup=True)
    monkeypatch.setattr(powerinfer2._core, "memory_limit", lambda: limit)
    with pytest.warns(powerinfer2.PowerInferWarning, match="1 GiB.*cgroup is limited to 256 MiB"):
        assert powerinfer2.load(streamed_file, memory="1GiB").runtime.memory < 1 << 30
    with pytest.raises(powerinfer2.PlanError, match="limited to 256 MiB"):
        powerinfer2.load(streamed_file, plan=plan)
    # A ceiling that the model has no use for does no harm.
    limit.left = 200 << 20
    assert powerinfer2.load(streamed_file, memory="1GiB").runtime.memory == 1 << 30
