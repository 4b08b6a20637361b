"""Guesses save passes over the weights, and never change an answer.

How many guesses are checked depends on the clock, but a newly loaded model always checks its first
good one. So every assertion on the counts here rests on that first guess alone.
"""

import json
import random
import sys
from collections import Counter

import checkpoints
import numpy as np
import pytest
from synthetic import Synthetic
from test_cli import cli

import powerinfer2

CONTEXT = 256
PROMPT = "the sky is blue, " * 4
SAMPLING = [
    {},
    {"temperature": 0.7, "seed": 1},
    {"temperature": 1.0, "seed": 2, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3},
]


def first_layer(config):
    tensors = quiet(config)
    return {name: w for name, w in tensors.items() if "layers" not in name or "layers.0." in name}


def write_draft(folder, config, **changes):
    """The model's first layer alone, which is far quicker and often right."""
    own = first_layer(config)
    if rows := changes.get("vocab_size"):
        own |= {n: np.resize(w, (rows, w.shape[1])) for n, w in own.items() if len(w) == 350}
    config = config | {"num_hidden_layers": 1} | changes
    return powerinfer2.convert(checkpoints.write(folder, config, tensors=own))


def quiet(config):
    """Weights whose later layers change little."""
    tensors = checkpoints.weights(config)
    for name in tensors:
        if "layers.0." not in name and any(end in name for end in ("o_proj", "down", "output_l")):
            tensors[name] = tensors[name] * np.float16(0.05)
    return tensors


@pytest.fixture(scope="module", params=checkpoints.STREAMED)
def pair(request, tmp_path_factory):
    config = checkpoints.STREAMED[request.param] | {"num_hidden_layers": 10}
    folder = tmp_path_factory.mktemp("pair")
    model = powerinfer2.convert(checkpoints.write(folder / "model", config, tensors=quiet(config)))
    return model, write_draft(folder / "draft", config), config


@pytest.mark.parametrize("threads", [1, 3])
def test_answers_are_the_same_with_a_draft(pair, least_memory, threads):
    path, draft, _ = pair
    options = {"context": CONTEXT, "threads": threads, "draft": draft}
    plain = powerinfer2.load(path, context=CONTEXT, speculate=False)
    memory = least_memory(path, **options)
    for sampling in SAMPLING:
        expected = plain.generate(PROMPT, max_tokens=120, **sampling)
        with powerinfer2.load(path, memory=memory, **options) as model:
            chunks = list(model.stream(PROMPT, max_tokens=120, **sampling))
        assert [token for chunk in chunks for token in chunk.tokens] == expected.tokens
        assert "".join(chunk.text for chunk in chunks) == expected.text
        assert expected.stats.guessed_tokens == 0
        assert 0 < chunks[-1].stats.accepted_tokens <= chunks[-1].stats.guessed_tokens


def test_a_draft_that_is_often_second_best_changes_no_turn(pair, least_memory):
    """At a high temperature the races are close, so runners-up are checked and often right."""
    path, draft, _ = pair
    options = {"context": CONTEXT, "draft": draft}
    model = powerinfer2.load(path, memory=least_memory(path, **options), **options)
    plain = powerinfer2.load(path, context=CONTEXT, speculate=False)
    ids = model.tokenize(PROMPT)
    for seed in range(20):
        sampling = {"max_tokens": 2 + seed % 7, "temperature": 2.0, "seed": seed}
        answer, expected = (each.generate(ids, **sampling) for each in (model, plain))
        assert answer.tokens == expected.tokens
        ids += answer.tokens


def test_wrong_guesses_leave_no_trace(pair, least_memory, tmp_path):
    """With its last norm negated, the draft guesses the token that it finds least likely."""
    path, _, config = pair
    tensors = first_layer(config)
    tensors["model.norm.weight"] *= -1
    draft = checkpoints.write(tmp_path, config | {"num_hidden_layers": 1}, tensors=tensors)
    options = {"context": CONTEXT, "draft": draft}
    model = powerinfer2.load(path, memory=least_memory(path, **options), **options)
    plain = powerinfer2.load(path, context=CONTEXT, speculate=False)
    answer, expected = (each.generate(PROMPT, max_tokens=30) for each in (model, plain))
    assert answer.tokens == expected.tokens
    assert answer.stats.accepted_tokens < answer.stats.guessed_tokens


def test_sampling_keeps_the_models_distribution(pair):
    """The third token is the first that a guess can reach, and the fourth follows it."""
    path, draft, _ = pair
    model, draws = powerinfer2.load(path, context=CONTEXT, draft=draft), 600
    options = {"max_tokens": 4, "temperature": 3.0, "top_k": 2}
    answers = [model.generate("the sky", seed=seed, **options) for seed in range(draws)]
    assert answers[0].stats.accepted_tokens > 0

    real, expected = checkpoints.tokenizer("bytes").get_vocab_size(), {(): 1.0}
    for _ in range(4):
        before, expected = expected, {}
        for start, chance in before.items():
            logits = model.logits([*model.tokenize("the sky"), *start])[-1, :real]
            best = np.argsort(logits)[-2:]
            odds = np.exp(logits[best] / 3)
            expected |= {
                (*start, t): chance * o / odds.sum() for t, o in zip(best, odds, strict=True)
            }
    counts = Counter(tuple(answer.tokens) for answer in answers)
    assert counts.keys() <= expected.keys()
    chi_square = sum((counts[key] - draws * p) ** 2 / (draws * p) for key, p in expected.items())
    assert chi_square < 37.7  # Exceeded once in a thousand, with 15 degrees of freedom.


def test_lookup_stops_where_an_answer_does(tmp_path):
    folder = checkpoints.write_scripted(tmp_path, list("abcdefa"))
    model, plain = (powerinfer2.load(folder, context=64, speculate=on) for on in (True, False))
    assert model.generate("abcdefa").stats.accepted_tokens > 0
    for options in ({}, {"stop": "fabcdefabcd"}, *({"max_tokens": n} for n in range(1, 14))):
        ours, expected = (each.generate("abcdefa", **options) for each in (model, plain))
        assert (ours.tokens, ours.text) == (expected.tokens, expected.text)
        assert ours.finish_reason == expected.finish_reason
        ours, expected = (each.generate("abcdef" * 8, max_tokens=1) for each in (model, plain))
        assert ours.stats.reused_tokens == expected.stats.reused_tokens


@pytest.mark.parametrize("bundle_reads", ["whole", "two-phase"])
@pytest.mark.parametrize("experts", [1, 3])
def test_guesses_go_through_the_predictors(tmp_path, least_memory, experts, bundle_reads):
    synthetic = Synthetic(hidden=512, layers=2, experts=experts, vocabulary=350)
    path = powerinfer2.convert(checkpoints.write_synthetic(tmp_path, synthetic))
    # The model is its own draft, so its first guess is right. Lookup makes most of the others.
    options = {"context": CONTEXT, "bundle_reads": bundle_reads, "draft": path}
    model = powerinfer2.load(path, memory=least_memory(path, **options), **options)
    plain, accepted = powerinfer2.load(path, context=CONTEXT, speculate=False), []
    for seed in range(4):
        sampling = {"max_tokens": 150, "temperature": 0.1 * seed, "seed": seed}
        answer = model.generate(PROMPT, **sampling)
        assert answer.tokens == plain.generate(PROMPT, **sampling).tokens
        accepted.append(answer.stats.accepted_tokens)
    assert accepted[0] > 0


def test_streams_that_take_turns(pair):
    path, draft, _ = pair
    model = powerinfer2.load(path, context=CONTEXT, draft=draft)
    prompts, turns = ["the sky", "is blue"], random.Random(0)
    expected = [model.generate(prompt, max_tokens=40).tokens for prompt in prompts]
    streams, tokens = [model.stream(prompt, max_tokens=40) for prompt in prompts], [[], []]
    while tokens != expected and sum(map(len, tokens)) < 80:
        index = turns.randrange(2)
        for _, chunk in zip(range(turns.randrange(6)), streams[index], strict=False):
            tokens[index] += chunk.tokens
    assert tokens == expected


@pytest.mark.parametrize(
    "changes", [{"vocab_size": 200}, {"vocab_size": 500}, {"max_position_embeddings": 30}]
)
def test_a_draft_of_another_size(tmp_path, pair, changes):
    path, _, config = pair
    model = powerinfer2.load(path, context=CONTEXT, draft=write_draft(tmp_path, config, **changes))
    plain = powerinfer2.load(path, context=CONTEXT, speculate=False)
    options = {"max_tokens": 60, **SAMPLING[2]}
    assert model.generate("12", **options).tokens == plain.generate("12", **options).tokens


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_draft_comes_out_of_the_budget(pair, least_memory, python):
    path = pair[0]
    memory = least_memory(path, context=CONTEXT, draft=path)
    assert memory > least_memory(path, context=CONTEXT) + 0.9 * path.stat().st_size
    code = """
        def status(key):
            return int(open("/proc/self/status").read().partition(key)[2].split()[0]) << 10

        before, (_, path, memory) = status("VmRSS:"), sys.argv
        powerinfer2.load(path, draft=path, memory=int(memory), context=256).generate("the")
        print(status("VmHWM:") - before)
    """
    assert int(python(code, path, memory)) <= memory


def test_wrong_drafts(tmp_path, pair):
    path, draft, _ = pair
    with pytest.raises(powerinfer2.ArgumentError, match="other tokens"):
        powerinfer2.load(path, draft=checkpoints.write(tmp_path, kind="spaces"))
    with pytest.raises(powerinfer2.CheckpointError, match="does not exist"):
        powerinfer2.load(path, draft=tmp_path / "none.pi2")
    with pytest.raises(TypeError, match="draft"):
        powerinfer2.load(path, draft=3)
    with pytest.raises(powerinfer2.ArgumentError, match="speculate"):
        powerinfer2.load(path, draft=draft, speculate=False)
    plan = powerinfer2.make_plan(path, draft=draft)
    assert powerinfer2.load(path, draft=draft, plan=plan).plan == plan
    with pytest.raises(powerinfer2.PlanError, match="for the draft"):
        powerinfer2.load(path, plan=plan)
    with pytest.raises(powerinfer2.PlanError, match="for no draft"):
        powerinfer2.load(path, draft=draft, plan=powerinfer2.make_plan(path))


def test_the_command_line(pair):
    path, draft, _ = pair
    run = ("run", path, "the sky", "--max-tokens", 30)
    assert cli(*run, "--draft", draft)[0] == cli(*run, "--no-speculate")[0]
    assert "before any gain from the draft" in cli("plan", path, "--draft", draft)[0]
    bench = cli("bench", path, "--draft", draft, "--json", "--rounds", 1)[0]
    assert json.loads(bench)["plan"]["draft"] == "draft in q4"
