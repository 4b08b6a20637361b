"""Idle conversations stay in memory side by side, for as long as they are worth their pages."""

import random

import pytest

import powerinfer2

CONTEXT = 256
OPTIONS = {"max_tokens": 6, "temperature": 1.5, "seed": 5, "logprobs": 2}


def words(topic, length):
    return random.Random(topic).choices(range(10, 300), k=length)


@pytest.fixture(params=["held whole", "streamed"])
def roomy(request, streamed_file, least_memory):
    memory = least_memory(streamed_file, context=CONTEXT) + streamed_file.stat().st_size // 2
    options = {"memory": memory} if request.param == "streamed" else {}
    with powerinfer2.load(streamed_file, context=CONTEXT, speculate=False, **options) as model:
        yield model


def test_conversations_take_turns_around_side_requests(roomy):
    histories, asked = [words(topic, 120) for topic in range(3)], []
    for turn in range(3):
        for index, history in enumerate(histories):
            known = len(history) - 1 if turn else 0
            history += words(f"{index} {turn}", 10)
            answer = roomy.generate(history, **OPTIONS)
            assert answer.stats.reused_tokens >= known
            asked.append((history.copy(), answer))
            history += answer.tokens
        roomy.generate(words(f"title {turn}", 20), max_tokens=2)
    for prompt, answer in asked:
        roomy.reset()
        fresh = roomy.generate(prompt, **OPTIONS)
        assert fresh.stats.reused_tokens == 0
        assert (fresh.tokens, fresh.logprobs) == (answer.tokens, answer.logprobs)


def test_a_common_prefix_is_held_once(tiny_file):
    # Unshared, these would take ten contexts.
    prompts = [words("system", 192) + words(topic, 20) for topic in range(10)]
    with powerinfer2.load(tiny_file, context=CONTEXT) as model:
        first = [model.generate(prompt, **OPTIONS).stats.reused_tokens for prompt in prompts]
        again = [model.generate(prompt, **OPTIONS).stats.reused_tokens for prompt in prompts]
    assert first[0] == 0
    assert min(first[1:]) >= 192
    assert again == [211] * 10


def test_the_oldest_conversation_gives_way_first(tiny_file):
    with powerinfer2.load(tiny_file, context=CONTEXT) as model:
        for topic in range(30):
            model.generate(words(topic, 180), max_tokens=1)
        assert model.generate(words(29, 180), max_tokens=1).stats.reused_tokens == 179
        assert model.generate(words(0, 180), max_tokens=1).stats.reused_tokens == 0


def test_questions_that_never_return_leave_the_memory_to_the_weights(streamed_file, least_memory):
    memory = least_memory(streamed_file, context=CONTEXT) + streamed_file.stat().st_size // 2
    with powerinfer2.load(streamed_file, memory=memory, context=CONTEXT, speculate=False) as model:
        for topic in range(20):
            model.generate(words(topic, 40), **OPTIONS)
        assert model.generate(words(18, 40), **OPTIONS).stats.reused_tokens == 0


def test_a_model_that_is_held_whole_charges_no_rent(streamed_file):
    with powerinfer2.load(streamed_file, context=CONTEXT) as model:
        for topic in range(20):
            model.generate(words(topic, 40), **OPTIONS)
        assert model.generate(words(12, 40), **OPTIONS).stats.reused_tokens == 39


def test_a_flood_of_tiny_requests_leaves_a_document(tiny_file):
    with powerinfer2.load(tiny_file, context=CONTEXT) as model:
        model.generate(words("document", 200), max_tokens=1)
        for topic in range(70):
            model.generate(words(topic, 3), max_tokens=1)
        assert model.generate(words("document", 200), max_tokens=1).stats.reused_tokens == 199


def test_documents_stay_for_new_questions_about_them(roomy):
    prompts = [words(index % 2, 150) + words(f"question {index}", 12) for index in range(30)]
    reused = [roomy.generate(prompt, max_tokens=2).stats.reused_tokens for prompt in prompts]
    assert min(reused[2:]) >= 150
