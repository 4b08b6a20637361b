"""Budget, threads, reader, instruction set and batching never change a bit of the logits."""

import checkpoints
import pytest
from readers import READERS

import powerinfer2

CONTEXT = 256
PROMPT = "the sky is blue, " * 8
OPTIONS = {"max_tokens": 30, "temperature": 2.0, "seed": 3}


@pytest.fixture(scope="module")
def expected(streamed_file):
    with powerinfer2.load(streamed_file, context=CONTEXT, threads=1) as model:
        answer = model.generate(PROMPT, **OPTIONS)
        assert len(answer.tokens) == OPTIONS["max_tokens"]
        assert (answer.stats.flash_bytes, answer.stats.cache_hit_rate) == (0, 1.0)
        return model.logits(checkpoints.IDS).tobytes(), answer.tokens


@pytest.mark.parametrize(
    ("reader", "threads"), [("auto", 1), ("auto", 5), *((reader, 2) for reader in READERS)]
)
@pytest.mark.parametrize(("spare", "hit_rates"), [(0, (0, 0.3)), (0.6, (0.3, 0.95))])
def test_streaming(streamed_file, least_memory, expected, spare, hit_rates, reader, threads):
    # Speculation decides by the clock how many tokens share a read, which would move the hit rate.
    options = {"context": CONTEXT, "reader": reader, "threads": threads, "speculate": False}
    memory = least_memory(streamed_file, **options) + int(spare * streamed_file.stat().st_size)
    with powerinfer2.load(streamed_file, memory=memory, **options) as model:
        answer = model.generate(PROMPT, **OPTIONS)
        assert answer.tokens == expected[1]
        assert answer.stats.flash_bytes > 0
        assert hit_rates[0] <= answer.stats.cache_hit_rate <= hit_rates[1]
        assert model.logits(checkpoints.IDS).tobytes() == expected[0]
        assert model.logits(checkpoints.IDS, stepwise=True).tobytes() == expected[0]


def test_scalar_kernels(streamed_file, expected):
    with powerinfer2.load(streamed_file, kernels="scalar") as model:
        assert model.runtime.kernels == "scalar"
        logits = model.logits(checkpoints.IDS[:20]).tobytes()
    assert logits == expected[0][: len(logits)]


def test_the_kv_cache_takes_pages_and_gives_them_back(streamed_file, least_memory, expected):
    options = {"context": CONTEXT, "speculate": False}
    memory = least_memory(streamed_file, **options) + (1 << 20)
    with powerinfer2.load(streamed_file, memory=memory, **options) as model:
        before = model.generate("the", max_tokens=20).stats.cache_hit_rate
        full = model.logits((checkpoints.IDS * 2)[:CONTEXT]).tobytes()
        assert full.startswith(expected[0])
        after = model.generate("the", max_tokens=20).stats.cache_hit_rate
    assert after > 0.5 * before > 0


def test_prefill_reads_each_weight_once(streamed_file, least_memory):
    memory = least_memory(streamed_file, context=CONTEXT) + (1 << 20)
    with powerinfer2.load(streamed_file, memory=memory, context=CONTEXT) as model:
        stats = model.generate("0123456789abcdef", max_tokens=1).stats
    assert 0 < stats.flash_bytes < streamed_file.stat().st_size
