"""Fast mode trades a little of the answer for fewer reads, and only while decoding a mixture."""

import checkpoints
import numpy as np
import pytest

import powerinfer2

CONTEXT = 256
IDS = checkpoints.IDS
CONFIG = checkpoints.STREAMED["moe"] | {"num_local_experts": 16, "num_experts_per_tok": 6}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return powerinfer2.convert(checkpoints.write(tmp_path_factory.mktemp("mixture"), CONFIG))


def test_it_reads_less_and_stays_close(path, least_memory):
    memory = least_memory(path, context=CONTEXT) + path.stat().st_size // 2
    options = {"memory": memory, "context": CONTEXT, "speculate": False}
    auto, fast = (powerinfer2.load(path, mode=mode, **options) for mode in ("auto", "fast"))
    sampling = {"max_tokens": 100, "temperature": 2.0, "seed": 1}
    misses = [1 - each.generate("the", **sampling).stats.cache_hit_rate for each in (auto, fast)]
    assert misses[1] < 0.8 * misses[0]

    exact = auto.logits(IDS)
    assert fast.logits(IDS).tobytes() == exact.tobytes()
    distances = np.linalg.norm(fast.logits(IDS, stepwise=True) - exact, axis=1)
    assert 0 < np.median(distances / np.linalg.norm(exact, axis=1)) < 0.25


def test_it_changes_nothing_when_all_is_in_memory(path):
    fast = powerinfer2.load(path, mode="fast")
    assert fast.logits(IDS, stepwise=True).tobytes() == fast.logits(IDS).tobytes()
