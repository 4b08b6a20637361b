"""A recurrence or a ring cannot go back freely, yet reuse, guesses and faults change no answer."""

import contextlib
import os
import shutil
import threading
import time

import checkpoints
import families
import pytest
from stateful import (
    CHECKPOINTED,
    CONTEXT,
    LONG_ENOUGH,
    NAMES,
    SAMPLING,
    assert_as_computed,
    converted,
    load,
    outcome,
    words,
)
from test_damaged_files import split

import powerinfer2

FRAME = 64
# A reply opens with reasoning, which later prompts leave out.
REASONING_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content.split('END')[-1] }}CLOSE\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n<think>\n{% endif %}"
)
every_kind = pytest.mark.parametrize("name", NAMES)
checkpointed = pytest.mark.parametrize("name", CHECKPOINTED)


@pytest.fixture
def path(cache, name):
    return converted(cache, name)


def message(role, topic, length):
    return {"role": role, "content": "".join(str(word % 10) for word in words(topic, length))}


@pytest.mark.parametrize(
    ("name", "closing"), [*((name, "</s>") for name in CHECKPOINTED), ("qwen3_5_moe", "<|end|>")]
)
def test_a_follow_up_computes_only_the_last_turn(cache, name, closing):
    """Only the template says that `<|end|>` ends a turn."""
    path = converted(cache, name, template=REASONING_TEMPLATE.replace("CLOSE", closing))
    messages, settled = [message("system", "system", 100)], 0
    with load(path) as model:
        for turn in range(4):
            messages.append(message("user", turn, 40))
            answer = model.chat(messages, **SAMPLING | {"max_tokens": 100})
            assert answer.stats.reused_tokens >= settled
            ids = model.tokenize(messages)
            settled = len(ids) - ids[::-1].index(checkpoints.CONTROLS.index(closing))
            messages.append({"role": "assistant", "content": f"{answer.text}END{turn}"})
    assert_as_computed(path, messages[:-1], answer, max_tokens=100)


@checkpointed
def test_a_new_conversation_reuses_the_system_message(cache, name):
    path = converted(cache, name, template=REASONING_TEMPLATE.replace("CLOSE", "</s>"))
    first, second = ([message("system", 0, 200), message("user", topic, 150)] for topic in (1, 2))
    with load(path) as model:
        model.chat(first, **SAMPLING)
        answer = model.chat(second, **SAMPLING)
    assert answer.stats.reused_tokens > 200
    assert_as_computed(path, second, answer)


@every_kind
def test_a_prompt_is_reused_when_it_is_repeated_or_continued(path):
    prompt = words(0, 150)
    with load(path) as model:
        first = model.generate(prompt, **SAMPLING | {"max_tokens": 100})
        continued = [*prompt, *first.tokens, 11, 12]
        answer = model.generate(continued, **SAMPLING)
        again = model.generate(prompt, **SAMPLING | {"max_tokens": 100})
    assert answer.stats.reused_tokens >= len(continued) - 3
    assert_as_computed(path, continued, answer)
    assert (again.stats.reused_tokens, outcome(again)) == (149, outcome(first))


@every_kind
def test_a_document_is_reused_once_two_questions_have_parted_after_it(path, name):
    prompts = [words("document", 150) + [20 + index] * 140 for index in range(3)]
    with load(path) as model:
        answers = [model.generate(prompt, **SAMPLING) for prompt in prompts]
    # The second question also shows that these models do need checkpoints at this context.
    second = 0 if name in CHECKPOINTED else 150
    assert [answer.stats.reused_tokens for answer in answers] == [0, second, 150]
    assert_as_computed(path, prompts[2], answers[2])


@every_kind
def test_a_follow_up_after_a_stop_string(path):
    prompt = words(0, 100)
    with load(path, draft=path) as model:  # Guesses take a pass beyond the stop string.
        whole = model.generate(prompt, **SAMPLING | {"max_tokens": 60})
        model.reset()
        stop = next(
            letter for letter in whole.text[10:] if letter not in whole.text[:10] + "\ufffd"
        )
        stopped = model.generate(prompt, stop=stop, **SAMPLING | {"max_tokens": 60})
        assert stopped.finish_reason == "stop"
        assert stopped.tokens == whole.tokens[: len(stopped.tokens)] != whole.tokens
        for kept, least_reused in ((stopped.tokens, 100), (stopped.tokens[:-2], 99)):
            answer = model.generate([*prompt, *kept, 11], **SAMPLING)
            assert answer.stats.reused_tokens >= least_reused
            assert_as_computed(path, [*prompt, *kept, 11], answer)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "nemotron_h", "lfm2_moe", "gemma4_e"])
def test_a_drafts_right_and_wrong_guesses_leave_no_trace(path, name, tmp_path, least_memory):
    """The draft is the model with one matrix halved. A new model checks its first guess."""

    def weaken(tensors):
        tensors[next(key for key in tensors if "o_proj.w" in key or "out_proj.w" in key)] /= 2

    folder = families.write(tmp_path, name, changes=LONG_ENOUGH, edit=weaken)
    draft = powerinfer2.convert(folder, weights="auto" if name == "gpt_oss" else "q8")
    memory = least_memory(path, context=CONTEXT, threads=1, draft=draft)
    accepted = rejected = 0
    for seed in range(40):
        with load(path, draft=draft, memory=memory) as model:
            answer = model.generate(words(seed, 60), **SAMPLING)
        assert_as_computed(path, words(seed, 60), answer)
        accepted += answer.stats.accepted_tokens
        rejected += answer.stats.guessed_tokens - answer.stats.accepted_tokens
        if min(accepted, rejected) >= 3:
            return
    pytest.fail(f"{accepted} guesses were accepted, and {rejected} rejected")


@every_kind
def test_lookups_right_and_wrong_guesses_leave_no_trace(path):
    """With two tokens to choose from, a text soon repeats, and a guess is right half the time."""
    schema = {"type": "string", "pattern": "^[01]{60}$"}
    sampling = {"json_schema": schema, "max_tokens": 40, "temperature": 3.0}
    accepted = rejected = 0
    for seed in range(40):
        prompt = "".join(str(word % 2) for word in words(seed, 100))
        with load(path) as model:
            answer = model.generate(prompt, **SAMPLING | sampling)
        assert_as_computed(path, prompt, answer, **sampling)
        accepted += answer.stats.accepted_tokens
        rejected += answer.stats.guessed_tokens - answer.stats.accepted_tokens
        if min(accepted, rejected) >= 3:
            return
    pytest.fail(f"{accepted} guesses were accepted, and {rejected} rejected")


def reused_by_a_new_load(path, folder, prompt):
    with load(path, prompt_cache=folder) as model:
        answer = model.generate(prompt, **SAMPLING)
    assert_as_computed(path, prompt, answer)
    return answer.stats.reused_tokens


@every_kind
def test_the_prompt_cache_serves_other_questions_about_a_document(path, name, tmp_path):
    def reused(question):
        return reused_by_a_new_load(path, tmp_path, words("document", 270) + question)

    saved = (3 if name in CHECKPOINTED else 4) * FRAME
    assert [reused([7] * 9), reused([8] * 9)] == [0, saved]
    # The long question parts from the others after four frames, which gets a checkpoint there.
    assert [reused([9] * 140), reused([10] * 140)] == [saved, 4 * FRAME]


@checkpointed
@pytest.mark.parametrize("damage", ["flipped", "cut"])
def test_any_damaged_file_of_the_prompt_cache_is_saved_again(path, tmp_path, damage):
    prompt = words(0, 200)
    assert reused_by_a_new_load(path, tmp_path, prompt) == 0
    oldest_last = sorted(tmp_path.glob("*.kv"), key=lambda file: -file.stat().st_mtime_ns)
    first_frame, _, checkpoint, _ = oldest_last
    for file in (first_frame, checkpoint):
        contents = bytearray(file.read_bytes())
        contents[len(contents) // 2] ^= 1
        file.write_bytes(contents if damage == "flipped" else contents[:-9])
        assert [reused_by_a_new_load(path, tmp_path, prompt) for _ in range(2)] == [0, 2 * FRAME]


@pytest.mark.parametrize("name", ["gemma4_e", "gpt_oss"])
def test_contexts_with_and_without_a_ring_share_a_prompt_cache(path, tmp_path):
    for context in (256, CONTEXT) * 2:
        with load(path, context=context, prompt_cache=tmp_path) as model:
            answer = model.generate(words(0, 200), **SAMPLING)
        assert_as_computed(path, words(0, 200), answer)
    assert answer.stats.reused_tokens == 2 * FRAME


@contextlib.contextmanager
def damaged(path, layer):
    """Flips a bit in every cluster of a layer's experts, for the length of the block."""

    def flip():
        with path.open("r+b") as file:
            for expert in layer["ffn"]["experts"]:
                for offset in (cluster["data"]["offset"] for cluster in expert["clusters"]):
                    byte = os.pread(file.fileno(), 1, offset)[0]
                    os.pwrite(file.fileno(), bytes([byte ^ 0x10]), offset)

    flip()
    yield
    flip()


def has_clusters(layer):
    return any(expert["clusters"] for expert in (layer.get("ffn") or {}).get("experts", ()))


def test_a_retry_after_a_failed_read_of_the_per_layer_embeddings(cache, tmp_path, least_memory):
    path = shutil.copy(converted(cache, "gemma4_e", "blocks"), tmp_path / "model.pi2")
    good = path.read_bytes()
    table = split(good)[1]["layer_embeddings"]["table"]["table"]["data"]
    with load(path, memory=least_memory(path, context=CONTEXT, threads=1)) as model:
        model.generate([7] * 20, max_tokens=1)
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), bytes(table["bytes"]), table["offset"])
            with pytest.raises(powerinfer2.ModelFileError, match="checksum"):
                model.generate([7] * 20 + words(0, 20), **SAMPLING)
            file.write(good)
        retry = model.generate([7] * 20 + words(0, 20), **SAMPLING)
    assert retry.stats.reused_tokens == 20
    assert_as_computed(path, [7] * 20 + words(0, 20), retry)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "nemotron_h", "gpt_oss"])
def test_a_retry_after_a_failed_read_at_each_layer(cache, tmp_path, least_memory, name):
    path = shutil.copy(converted(cache, name, "blocks"), tmp_path / "model.pi2")
    layers = [layer for layer in split(path.read_bytes())[1]["layers"] if has_clusters(layer)]
    memory = least_memory(path, context=CONTEXT, threads=1)
    # A nearly full context has taken the pages of the cached weights, so every layer has to read.
    prompt = words(0, CONTEXT - 60)
    with load(path, memory=memory, speculate=False) as model, load(path) as sound:
        model.generate(prompt, max_tokens=1)
        for layer in layers:
            known, prompt = len(prompt), [*prompt, 11, 12, 13]
            expected = sound.generate(prompt, **SAMPLING)
            with damaged(path, layer), pytest.raises(powerinfer2.ModelFileError, match="checksum"):
                model.generate(prompt, **SAMPLING)

            stream = model.stream(prompt, **SAMPLING)
            first = next(stream)
            assert (first.stats.reused_tokens, first.logprobs) == (known, expected.logprobs[:1])
            with damaged(path, layer), pytest.raises(powerinfer2.ModelFileError, match="checksum"):
                list(stream)

            # A continuation starts from the very state that the failed decode pass has left.
            known, prompt = len(prompt), [*prompt, *first.tokens]
            retry = model.generate(prompt, max_tokens=1, logprobs=2)
            assert retry.stats.reused_tokens == known
            assert retry.logprobs[0].top == expected.logprobs[1].top


@every_kind
def test_a_retry_after_a_cancellation_anywhere_in_a_pass(path):
    """The engine looks for a cancellation in every layer, and the delays are spread over a pass."""
    start, prompt = words(0, 70), words(0, 200)
    with load(path) as model:
        began = time.perf_counter()
        expected = outcome(model.generate(prompt, **SAMPLING))
        seconds, reasons = time.perf_counter() - began, set()
        for step in range(12):
            model.reset()
            model.generate(start, max_tokens=1)
            cancellation = powerinfer2.Cancellation()
            timer = threading.Timer(seconds * step / 16, cancellation.cancel)
            timer.start()
            if step == 0:
                timer.join()
            reasons.add(model.generate(prompt, cancellation=cancellation, **SAMPLING).finish_reason)
            timer.join()
            retry = model.generate(prompt, **SAMPLING)
            assert outcome(retry) == expected
            assert retry.stats.reused_tokens >= len(start)
    assert "cancelled" in reasons
