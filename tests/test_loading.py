"""The arguments of `load`, and the budget that they lead to."""

import math
import re

import checkpoints
import pytest
from readers import HAS_AIO

import powerinfer2


@pytest.mark.parametrize(
    ("memory", "expected"),
    [("400MiB", 400 << 20), ("6G", 6 << 30), (" 1.5 gb", 1_500_000_000), ("99000000", 99_000_000)],
)
def test_sizes(tiny_file, memory, expected):
    assert powerinfer2.load(tiny_file, memory=memory).runtime.memory == expected


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("memory", ["", "lots", "-1G", "1 GiBs", -1, 0, math.nan, 2**80]),
        ("context", [0, -1, 513]),
        ("threads", [0, 100_000]),
        ("mode", ["quick"]),
        ("weights", ["q5"]),
        ("reader", ["mmap"]),
        ("kernels", ["mmx"]),
        ("revision", ["main"]),
    ],
)
def test_wrong_values_are_refused_by_name(tiny_file, name, values):
    for value in values:
        with pytest.raises(powerinfer2.ArgumentError, match=name):
            powerinfer2.load(tiny_file, **{name: value})
    with pytest.raises(TypeError, match=name):
        powerinfer2.load(tiny_file, **{name: [1]})


def test_the_minimum_in_a_refusal_is_the_least_that_works(streamed_file):
    with pytest.raises(ValueError, match="at least") as refusal:
        powerinfer2.load(streamed_file, memory="1MiB", context=128)
    minimum = refusal.value.minimum
    assert (
        0 <= (int(re.search(r"least (\d+) MiB", str(refusal.value))[1]) << 20) - minimum < 1 << 20
    )
    model = powerinfer2.load(streamed_file, memory=minimum, context=128)
    assert model.generate("0" * 120).stats.generated_tokens == 8
    with pytest.raises(powerinfer2.BudgetError):
        powerinfer2.load(streamed_file, memory=minimum - 1, context=128)


def test_the_default_context_shrinks_with_a_notice(tmp_path, least_memory):
    folder = checkpoints.write(tmp_path, checkpoints.LLAMA | {"max_position_embeddings": 9000})
    assert powerinfer2.load(folder).runtime.context == 4096
    memory = least_memory(folder, context=1024)
    with pytest.warns(powerinfer2.PowerInferWarning, match="4096 do not fit"):
        assert 256 <= powerinfer2.load(folder, memory=memory).runtime.context <= 1024
    with pytest.raises(powerinfer2.BudgetError):
        powerinfer2.load(folder, memory=memory, context=4096)


def test_android_never_gets_io_uring(tiny_file, monkeypatch):
    monkeypatch.setenv("TERMUX_VERSION", "0.118")
    assert powerinfer2.load(tiny_file).runtime.reader == ("aio" if HAS_AIO else "pread")
    with pytest.raises(powerinfer2.ArgumentError, match="Android"):
        powerinfer2.load(tiny_file, reader="io_uring")


@pytest.mark.parametrize("memory", [None, "1GiB"])
def test_a_whole_model_with_memory_to_spare_keeps_four_full_contexts(tiny_file, memory):
    model = powerinfer2.load(tiny_file, memory=memory, context=256)
    prompts = [digit * 240 for digit in "0123"]
    for prompt in prompts:
        model.generate(prompt, max_tokens=1)
    for prompt in prompts:
        stats = model.generate(prompt, max_tokens=1).stats
        assert stats.reused_tokens >= stats.prompt_tokens - 1 > 200
