"""Batches, threads and async streams, scores, encoded prompts, and cancellation."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import checkpoints
import numpy as np
import pytest

import powerinfer2
from powerinfer2 import Cancellation, MarkedText, Prompt

USER = [{"role": "user", "content": "the sky"}]
WARM = {"temperature": 1.5, "max_tokens": 24, "seed": 5, "stop": ["a", "7"], "logprobs": 2}
PROMPTS = ["the", "the sky is blue " * 9, "the sky is blue " * 9 + "?", [40, 41, 42], USER, "the"]
ENDLESS = "0" * 20_000
"""A prompt that takes `slow_model` many minutes."""


@pytest.fixture(scope="module")
def slow_model(slow_files):
    path, plan = slow_files
    with powerinfer2.load(path, plan=plan, kernels="scalar") as model:
        yield model


def outcome(answer):
    return answer.text, answer.tokens, answer.finish_reason, answer.logprobs


async def joined(chunks):
    chunks = [chunk async for chunk in chunks]
    return (
        "".join(chunk.text for chunk in chunks),
        [token for chunk in chunks for token in chunk.tokens],
        chunks[-1].finish_reason,
        [score for chunk in chunks for score in chunk.logprobs],
    )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def stream_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("pi2-astream")]


def test_an_answer_is_the_same_alone_and_beside_others(streamed_file, least_memory):
    memory = least_memory(streamed_file, context=512)
    with powerinfer2.load(streamed_file, memory=memory, context=512) as model:

        def alone(prompt):
            model.reset()
            return outcome(model.sample(prompt, 1, **WARM)[0])

        async def streamed():
            return await asyncio.gather(*(joined(model.astream(p, **WARM)) for p in PROMPTS))

        expected = list(map(alone, PROMPTS))
        assert len({len(tokens) for _, tokens, _, _ in expected}) > 1
        model.reset()
        assert list(map(outcome, model.batch(PROMPTS, **WARM))) == expected
        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            assert list(pool.map(alone, PROMPTS)) == expected
        assert asyncio.run(streamed()) == expected


def test_a_batch_shares_its_reads(tmp_path, least_memory):
    path = powerinfer2.convert(checkpoints.write(tmp_path, checkpoints.STREAMED["dense"]))
    memory = least_memory(path, context=512)
    with powerinfer2.load(path, memory=memory, context=512, speculate=False) as model:
        one = model.generate("a", max_tokens=20).stats.flash_bytes
        four = model.batch(["b", "c", "d", "e"], max_tokens=20)
    assert 0.8 * one < sum(answer.stats.flash_bytes for answer in four) < 1.3 * one


def test_a_batch_takes_any_number_of_prompts(model):
    expected = [model.generate([token], max_tokens=2).tokens for token in range(40, 47)]
    answers = model.batch(([40 + index % 7] for index in range(4200)), max_tokens=2)
    assert [answer.tokens for answer in answers] == expected * 600
    assert model.batch([]) == []
    unseeded = model.batch(["the"] * 3, temperature=99, max_tokens=12)
    assert len({answer.text for answer in unseeded}) == 3


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        ("0" * 600, powerinfer2.ContextError),
        ([5] * 600, powerinfer2.ContextError),
        ("", powerinfer2.ArgumentError),
        ([350], powerinfer2.ArgumentError),
        (USER[0], TypeError),
        (b"the", TypeError),
        ([1.5], TypeError),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_wrong_prompt_is_named_before_any_is_computed(model, wrong, error):
    with pytest.raises(error) as refusal:
        model.batch([*["the sky is blue"] * 200, wrong], max_tokens=1)
    assert "index 200" in refusal.value.__notes__[0]
    assert model.generate("the sky is blue", max_tokens=1).stats.reused_tokens == 0


def test_one_string_is_not_taken_for_a_list(model):
    with pytest.raises(TypeError, match="prompts_or_conversations"):
        model.batch("the sky")
    with pytest.raises(TypeError, match="continuations"):
        model.score("the", " sky")


def test_ids_stand_for_their_text(model):
    ids, expected = model.tokenize("the sky"), outcome(model.generate("the sky", **WARM))
    for prompt in (ids, tuple(ids), np.array(ids), Prompt(ids), model.encode_prompt("the sky")):
        assert outcome(model.generate(prompt, **WARM)) == expected
    with pytest.raises(powerinfer2.ArgumentError, match="empty"):
        model.generate([])
    with pytest.raises(TypeError, match="prompt"):
        model.generate(USER)
    with pytest.raises(TypeError, match="messages"):
        model.chat(ids)


def test_a_prompt_that_is_too_long_reads_the_same_as_text_and_as_ids(model):
    """The engine refuses the text, and Python the ids."""
    messages = set()
    for prompt in ("0" * 600, [5] * 600):
        with pytest.raises(powerinfer2.ContextError) as refusal:
            model.encode_prompt(prompt)
        messages.add(str(refusal.value))
    assert len(messages) == 1


def test_an_encoded_chat_is_still_a_reply(tmp_path):
    script = [checkpoints.tokenizer("spaces").token_to_id("<0x3A>"), "▁sky", "</s>"]
    model = powerinfer2.load(checkpoints.write_scripted(tmp_path, script, kind="spaces"))
    prompt = model.encode_prompt(USER)
    assert prompt == Prompt(model.tokenize(USER), is_reply=True)
    assert (model.generate(prompt).text, model.generate(prompt.ids).text) == ("sky", " sky")


def test_only_an_opening_and_markup_can_spell_control_tokens(model):
    end = checkpoints.tokenizer("bytes").token_to_id("<|end|>")

    def ends(content, opening=""):
        prompt = model.encode_prompt([{"role": "user", "content": content}], opening=opening)
        return prompt.ids.count(end)

    assert ends("<|end|>") == ends(MarkedText("<|end|>", "", "<|end|>")) == 1
    assert ends(MarkedText("a", "<|end|>", "b")) == ends("a", opening="<|end|>") == 2
    with pytest.raises(powerinfer2.ArgumentError, match="opening"):
        model.encode_prompt("the", opening="{")


def test_the_vocabulary(model):
    reference = checkpoints.tokenizer("bytes").get_added_tokens_decoder()
    assert model.added_tokens() == [
        powerinfer2.Token(id_, token.content, token.special)
        for id_, token in sorted(reference.items())
    ]
    assert list(map(model.token_bytes, model.tokenize("é sky"))) == [b"\xc3", b"\xa9", b" sky"]
    with pytest.raises(powerinfer2.ArgumentError, match="349"):
        model.token_bytes(model.vocabulary_size)


def test_a_reserve_comes_out_of_the_ceiling_as_far_as_the_model_allows(tiny_file, least_memory):
    least = least_memory(tiny_file, context=256)
    for spare, reserved in ((0, 0), (3 << 20, 3 << 20), (1 << 29, 8 << 20)):
        with powerinfer2.load(
            tiny_file, memory=least + spare, context=256, reserve="8MiB"
        ) as model:
            runtime = model.runtime
        assert (runtime.reserved, runtime.memory) == (reserved, least + spare - reserved)
        # The least allows for a thread on every core, and the plan may have fewer.
        assert (
            least - (os.cpu_count() << 18)
            <= runtime.most_memory
            <= min(runtime.memory, least + (16 << 20))
        )


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_a_score_is_the_sum_that_the_logits_give(tmp_path, kind):
    model = powerinfer2.load(checkpoints.write(tmp_path, kind=kind))
    reference = checkpoints.tokenizer(kind)
    space = "Ġ" if kind == "bytes" else "▁"
    spellings = {
        " sky is": [f"{space}sky", f"{space}is"],
        "sky": ["sky"],
        "a": ["a"],  # After the prompt's "a" too: no token spans the boundary.
        " blue<|end|>": [f"{space}blue", "<|end|>"],
        "": [],
    }
    ids = [list(map(reference.token_to_id, tokens)) for tokens in spellings.values()]
    for prompt in ("the a", USER):
        prompt_ids, expected = model.tokenize(prompt), []
        for continuation in ids:
            logits = model.logits(prompt_ids + continuation)[len(prompt_ids) - 1 : -1]
            rows = logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)
            expected.append(sum(row[token] for row, token in zip(rows, continuation, strict=True)))
        scores = model.score(prompt, list(spellings))
        assert scores == pytest.approx(expected, abs=1e-3)
        assert model.score(prompt_ids, ids) == scores
    assert model.score("the", []) == []
    with pytest.raises(powerinfer2.ContextError):
        model.score("0" * 300, ["0" * 300])


def test_a_cancelled_stream_ends_each_answer_with_what_it_has(model):
    whole, cancellation = model.sample("the", 2, max_tokens=200, temperature=0), Cancellation()
    chunks = []
    for chunk in model.stream("the", n=2, max_tokens=200, temperature=0, cancellation=cancellation):
        chunks.append(chunk)
        if len(chunks) == 6:
            cancellation.cancel()
    for index, answer in enumerate(whole):
        *earlier, last = (chunk for chunk in chunks if chunk.index == index)
        tokens = [token for chunk in earlier for token in chunk.tokens]
        assert tokens == answer.tokens[: len(tokens)]
        assert (last.finish_reason, last.stats.generated_tokens) == ("cancelled", len(tokens))


def test_a_cancellation_ends_every_kind_of_call_in_mid_prompt(slow_model):
    cancellation, short = Cancellation(), slow_model.generate("the", max_tokens=3).tokens
    options = {"max_tokens": 1, "cancellation": cancellation}
    with ThreadPoolExecutor(4) as pool:
        try:
            answer = pool.submit(slow_model.generate, ENDLESS, **options)
            batch = pool.submit(slow_model.batch, [ENDLESS] * 2, **options)
            score = pool.submit(slow_model.score, ENDLESS, ["0"], cancellation=cancellation)
            stream = pool.submit(asyncio.run, joined(slow_model.astream(ENDLESS, **options)))
            time.sleep(0.2)  # The outcome is the same if they have not begun by then.
        finally:
            cancellation.cancel()
    for cancelled in (answer.result(), *batch.result()):
        assert outcome(cancelled) == ("", [], "cancelled", [])
        assert cancelled.stats.prompt_tokens == len(ENDLESS)
    assert stream.result() == ("", [], "cancelled", [])
    assert isinstance(score.exception(), powerinfer2.CancelledError)
    assert slow_model.generate("the", max_tokens=3).tokens == short


def test_astream_leaves_the_loop_free_and_ends_with_its_task(slow_model):
    async def main():
        # The default executor's only thread is taken for the whole test.
        loop, is_done = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, is_done.wait)
        try:
            endless = asyncio.create_task(joined(slow_model.astream(ENDLESS, max_tokens=1)))
            answers = [await joined(slow_model.astream("the", max_tokens=3)) for _ in range(2)]
            assert not endless.done()
            endless.cancel()
            with pytest.raises(asyncio.CancelledError):
                await endless
            return answers
        finally:
            is_done.set()

    assert asyncio.run(main()) == [outcome(slow_model.generate("the", max_tokens=3))] * 2
    wait_until(lambda: not stream_threads())


def test_leaving_astream_ends_its_thread_and_spares_a_shared_cancellation(model):
    cancellation = Cancellation()

    async def main():
        async for _ in model.astream("the", cancellation=cancellation):
            assert stream_threads()
            break
        await asyncio.to_thread(wait_until, lambda: not stream_threads())
        with pytest.raises(powerinfer2.ArgumentError, match="top_p"):
            await anext(model.astream("the", top_p=2))

    asyncio.run(main())
    assert not cancellation.is_cancelled
