"""Options, the context's limits, and prefix reuse."""

import math
import pickle

import checkpoints
import numpy as np
import pytest

import powerinfer2

PROMPT = "the sky is blue, 0123456789" * 4


def test_greedy_takes_the_likeliest_token(model):
    prompt, answer = model.tokenize(PROMPT), model.generate(PROMPT, max_tokens=20)
    logits = model.logits(prompt + answer.tokens)[len(prompt) - 1 : -1]
    real_tokens = checkpoints.tokenizer("bytes").get_vocab_size()
    assert logits[:, :real_tokens].argmax(axis=1).tolist() == answer.tokens
    assert (str(answer), answer.finish_reason) == (answer.text, "length")
    assert (answer.stats.prompt_tokens, answer.stats.generated_tokens) == (len(prompt), 20)


def test_a_seed_repeats_an_answer(model):
    def sample(seed):
        return model.generate("the", max_tokens=20, temperature=1.5, seed=seed).tokens

    assert sample(-1) == sample(-1) != sample(2)
    assert sample(None) != sample(None)


def test_defaults_come_from_the_generation_config(tmp_path, model):
    options = {"temperature": 1.3, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2}
    generation = options | {"do_sample": True, "max_new_tokens": 15}
    configured = powerinfer2.load(checkpoints.write(tmp_path, generation=generation))
    expected = model.generate("the", seed=1, max_tokens=15, **options).tokens
    assert configured.generate("the", seed=1).tokens == expected
    assert configured.generate("the", seed=1, temperature=0).tokens != expected


def test_no_tokens_asked_for(model):
    answer = model.generate("the", max_tokens=0)
    assert (answer.text, answer.tokens, answer.finish_reason) == ("", [], "length")
    assert model.logits([]).shape == (0, 350)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_tokens", [-1, 2**70]),
        ("temperature", [-0.1, math.nan, math.inf, 10**400]),
        ("top_k", [-1]),
        ("top_p", [-0.1, 1.1, math.nan]),
        ("min_p", [-0.1, 1.1, math.nan]),
        ("repetition_penalty", [0, -1, math.nan]),
        ("seed", [2**64]),
        ("stop", ["", ["a", ""], "\ud800", "a" * 5000]),
    ],
)
def test_wrong_values_are_refused_by_name_before_streaming(model, name, values):
    for value in values:
        with pytest.raises(powerinfer2.ArgumentError, match=name):
            model.stream("the", **{name: value})


@pytest.mark.parametrize(
    "options", [{"max_tokens": 1.5}, {"top_k": True}, {"top_p": "1"}, {"stop": [1]}, {"topp": 1}]
)
def test_wrong_types(model, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        model.generate("the", **options)


def test_wrong_prompts_and_ids(model):
    with pytest.raises(powerinfer2.ArgumentError, match="empty"):
        model.generate("")
    with pytest.raises(TypeError, match="prompt"):
        model.generate(b"the")
    for method in (model.logits, model.detokenize, model.perplexity):
        for token in (350, -1, 2**40):
            with pytest.raises(powerinfer2.ArgumentError, match=f"no token {token}"):
                method([1, token])
        with pytest.raises(TypeError, match="ids"):
            method([1.0, 2.0])
    assert model.detokenize(np.array(model.tokenize("the sky"))) == "the sky"


def test_the_context_limits_prompts_and_answers(tiny_file):
    model = powerinfer2.load(tiny_file, context=40)
    with pytest.raises(powerinfer2.ContextError, match=r"41 tokens.* 40") as refusal:
        model.generate("0" * 41)
    assert pickle.loads(pickle.dumps(refusal.value)).tokens == 41
    with pytest.raises(powerinfer2.ContextError, match=r"about 300000 tokens.* 40"):
        model.generate("0" * 300_000)
    with pytest.raises(powerinfer2.ContextError):
        model.logits([5] * 41)
    for length in (30, 39, 40):
        answer = model.generate("0" * length)
        assert (len(answer.tokens), answer.finish_reason) == (40 - length, "length")


def test_prefix_reuse_changes_only_the_work(tiny_file, model):
    options = {"max_tokens": 10, "temperature": 1.0, "seed": 6}
    whole, part = len(model.tokenize(PROMPT)), len(model.tokenize(PROMPT[:-5]))
    calls = [(PROMPT, 0), (PROMPT, whole - 1), (PROMPT[:-5], part - 1), (PROMPT[:-5] + "??", part)]
    for prompt, reused in calls:
        answer = model.generate(prompt, **options)
        assert answer.tokens == powerinfer2.load(tiny_file).generate(prompt, **options).tokens
        assert answer.stats.reused_tokens == reused
    model.reset()
    assert model.generate(PROMPT, **options).stats.reused_tokens == 0


def test_a_second_turn_reuses_the_first(model):
    messages = [{"role": "user", "content": PROMPT}]
    first = model.chat(messages, max_tokens=5)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "?"}]
    second = model.chat(messages, max_tokens=5)
    assert second.stats.reused_tokens >= first.stats.prompt_tokens - 1
    model.reset()
    assert model.chat(messages, max_tokens=5).tokens == second.tokens
