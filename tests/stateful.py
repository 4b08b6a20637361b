"""Synthetic models with each kind of state and block, at a context that gives a window a ring."""

import functools
import random

import checkpoints
import families

import powerinfer2

CONTEXT = 1024
RECURRENT = ["lfm2_moe", "qwen3_5_moe", "nemotron_h"]
RINGED = ["gemma4_moe", "gemma4_e", "gpt_oss"]
CHECKPOINTED = RECURRENT + RINGED
NAMES = [*CHECKPOINTED, "glm4_moe_lite"]
LONG_ENOUGH = {"max_position_embeddings": 4096}
SAMPLING = {"max_tokens": 8, "temperature": 1.5, "seed": 5, "logprobs": 2}


def words(topic, length):
    return random.Random(topic).choices(range(10, 300), k=length)


def outcome(answer):
    return answer.tokens, answer.logprobs, answer.finish_reason


def load(path, **options):
    return powerinfer2.load(path, **{"context": CONTEXT, "threads": 1} | options)


def assert_as_computed(path, prompt, answer, **sampling):
    """Compares `answer` with that of a model that has nothing to reuse and makes no guesses."""
    with load(path, speculate=False) as model:
        assert outcome(answer) == outcome(model.sample(prompt, 1, **SAMPLING | sampling)[0])


@functools.cache
def converted(root, name, shapes="awkward", *, skip_zeros=False, template=checkpoints.TEMPLATE):
    """A family's file, which is made once. Its weights are q8, because q4 takes a calibration."""
    folder = root / f"stateful-{converted.cache_info().misses}" / name
    families.write(folder, name, shapes, changes=LONG_ENOUGH, template=template)
    weights = "auto" if name == "gpt_oss" else "q8"
    return powerinfer2.convert(folder, folder / "model.pi2", weights=weights, skip_zeros=skip_zeros)
