"""Penalties, biases and a prompt's log-probabilities, against NumPy over the model's logits."""

import checkpoints
import numpy as np
import pytest

import powerinfer2

PROMPT = "the sky is the sky"
# The model has more rows than this, but they spell nothing, and so have no probability.
TOKENS = checkpoints.tokenizer("bytes").get_vocab_size()


def greedy(model, count, presence_penalty=0, frequency_penalty=0, logit_bias=None):
    prompt, answer = model.tokenize(PROMPT), []
    for _ in range(count):
        logits = model.logits(prompt + answer)[-1, :TOKENS]
        uses = np.bincount(np.array(answer, int), minlength=len(logits))
        logits = logits - presence_penalty * (uses > 0) - frequency_penalty * uses
        for token, bias in (logit_bias or {}).items():
            logits[token] += bias
        answer.append(int(logits.argmax()))
    return answer


# The biases make a few tokens recur, so that the penalties have something to act on.
FAVOURED = {40: 6, 41: 6, 42: 5.5, 1: -100}


@pytest.mark.parametrize(
    "penalties",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.7},
        {"presence_penalty": -2, "frequency_penalty": 1},
        {"frequency_penalty": -0.5},
    ],
    ids=str,
)
def test_penalties_count_the_answers_own_tokens(model, penalties):
    options = {"max_tokens": 12, "temperature": 0, "logit_bias": FAVOURED}
    unpenalized = model.generate(PROMPT, **options).tokens
    assert unpenalized == greedy(model, 12, logit_bias=FAVOURED)
    penalized = model.generate(PROMPT, **options, **penalties).tokens
    assert penalized == greedy(model, 12, logit_bias=FAVOURED, **penalties)
    assert penalized != unpenalized


def test_a_bias_bans_or_forces_a_token(model):
    [best] = greedy(model, 1)
    options = {"max_tokens": 30, "temperature": 2, "seed": 0}
    assert model.generate(PROMPT, logit_bias={50: 100}, **options).tokens == [50] * 30
    banned = model.generate(PROMPT, logit_bias={best: -100}, max_tokens=1, temperature=0).tokens
    assert banned == greedy(model, 1, logit_bias={best: -100}) != [best]


def test_a_grammar_outranks_a_bias(model):
    [letter] = model.tokenize("x")
    assert model.generate(PROMPT, regex="ab", logit_bias={letter: 100}).text == "ab"
    assert model.generate(PROMPT, regex="x", logit_bias={letter: -100}).text == "x"


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": 2.1},
        {"presence_penalty": float("nan")},
        {"frequency_penalty": -3},
        {"frequency_penalty": "1"},
        {"logit_bias": {1: 101}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {350: 1}},
        {"logit_bias": [1]},
        {"regex": "("},
        {"regex": 1},
        {"regex": "a", "json_schema": {}},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(model, options):
    with pytest.raises((powerinfer2.ArgumentError, TypeError), match=f"`{next(iter(options))}"):
        model.generate(PROMPT, max_tokens=1, **options)


def test_prompt_logprobs_are_the_log_softmax_of_the_logits(model):
    ids = np.random.default_rng(0).integers(4, TOKENS, 150).tolist()
    logits = model.logits(ids)[:-1, :TOKENS].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    found = model.prompt_logprobs(ids, top=3)
    assert [entry.token for entry in found] == ids[1:]
    scores = [entry.logprob for entry in found]
    np.testing.assert_allclose(scores, expected[range(149), ids[1:]], atol=1e-4)
    for entry, row in zip(found, expected, strict=True):
        assert [token for token, _ in entry.top] == np.argsort(-row)[:3].tolist()
    assert model.prompt_logprobs(ids[:1]) == []
