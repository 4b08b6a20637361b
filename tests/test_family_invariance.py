"""How a recurrence, a ring or a latent cache is computed never changes a bit of the answer."""

import re

import pytest
from stateful import CONTEXT, NAMES, SAMPLING, assert_as_computed, converted, load, outcome, words

import powerinfer2

# More than a ring holds, so that its frames are used again.
IDS = words("invariance", 800)
VARIANTS = [(name, False) for name in NAMES] + [("nemotron_h", True)]


@pytest.fixture(scope="module", params=VARIANTS, ids=str)
def path(request, cache):
    name, skip_zeros = request.param
    return converted(cache, name, skip_zeros=skip_zeros)


@pytest.fixture(scope="module")
def expected(path):
    with load(path) as model:
        return model.logits(IDS)


def test_decoding_equals_prefill(path, expected):
    with load(path) as model:
        assert model.logits(IDS[:200], stepwise=True).tobytes() == expected[:200].tobytes()


def test_a_ring_equals_a_whole_cache(path, expected):
    """No window gets a ring in so short a context."""
    with load(path, context=600) as model:
        assert model.logits(IDS[:600]).tobytes() == expected[:600].tobytes()


def test_threads(path, expected):
    with load(path, threads=3) as model:
        assert model.logits(IDS[:140]).tobytes() == expected[:140].tobytes()
        assert model.logits(IDS[:5], stepwise=True).tobytes() == expected[:5].tobytes()


def test_every_instruction_set(path, expected):
    with pytest.raises(powerinfer2.ArgumentError) as refusal:
        load(path, kernels="unknown")
    names = re.search("choose auto, (.*)", str(refusal.value))[1].split(", ")
    assert "scalar" in names
    plan = powerinfer2.make_plan(path, context=CONTEXT, cores=1)  # Spares measuring each set.
    for kernels in names:
        with load(path, plan=plan, kernels=kernels) as model:
            assert model.runtime.kernels == kernels
            assert model.logits(IDS[:70]).tobytes() == expected[:70].tobytes()
            assert model.logits(IDS[:5], stepwise=True).tobytes() == expected[:5].tobytes()


def test_the_least_memory_holds_a_full_context(path, expected, least_memory):
    prompt = IDS + words("rest", CONTEXT - len(IDS) - 6)
    with load(path, memory=least_memory(path, context=CONTEXT, threads=1)) as model:
        assert model.logits(IDS[:70]).tobytes() == expected[:70].tobytes()
        answer = model.generate(prompt, **SAMPLING | {"temperature": 0})
    assert (len(answer.tokens), answer.finish_reason) == (6, "length")
    assert_as_computed(path, prompt, answer, temperature=0)


@pytest.mark.parametrize("is_tight", [False, True])
def test_batches_samples_and_scores(path, least_memory, is_tight):
    prompts = [IDS[:150], IDS[:100] + words(0, 30), [40], IDS[:150], IDS[:64], words(1, 300)]
    endings = [[7], words(2, 70), words(2, 9), [8, 9]]
    memory = least_memory(path, context=CONTEXT, threads=1) if is_tight else None
    with load(path, memory=memory) as model, load(path, speculate=False) as lone:

        def alone(prompt, **changes):
            lone.reset()
            return outcome(lone.generate(prompt, **SAMPLING | changes))

        assert list(map(outcome, model.batch(prompts, **SAMPLING))) == list(map(alone, prompts))
        samples = list(map(outcome, model.sample(IDS[:90], 4, **SAMPLING)))
        assert samples == [alone(IDS[:90], seed=SAMPLING["seed"] + index) for index in range(4)]
        assert len({tuple(tokens) for tokens, _, _ in samples}) == 4
        for ending, score in zip(endings, model.score(IDS[:80], endings), strict=True):
            lone.reset()
            assert lone.score(IDS[:80], [ending]) == [score]


@pytest.mark.parametrize("name", ["qwen3_5_moe", "nemotron_h", "gpt_oss"])
def test_fast_mode_keeps_prefill_exact_and_decodes(cache, least_memory, name):
    path = converted(cache, name, "blocks")
    memory = least_memory(path, context=CONTEXT, threads=1)
    with load(path, memory=memory, mode="fast") as fast, load(path) as exact:
        assert fast.logits(IDS[:20]).tobytes() == exact.logits(IDS[:20]).tobytes()
        answer = fast.generate(IDS[:20], **SAMPLING)
        assert answer.logprobs[0] == exact.generate(IDS[:20], **SAMPLING).logprobs[0]
    assert answer.stats.flash_bytes > 0
    assert len(answer.tokens) == SAMPLING["max_tokens"]
