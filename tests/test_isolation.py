"""One request's failure is no other's."""

import threading

import checkpoints
import pytest
from test_damaged_files import split

import powerinfer2


def test_a_damaged_expert_fails_only_the_answer_that_needs_it(tmp_path, least_memory):
    path = powerinfer2.convert(checkpoints.write(tmp_path / "moe", checkpoints.STREAMED["moe"]))
    contents = bytearray(path.read_bytes())
    cluster = split(bytes(contents))[1]["layers"][0]["ffn"]["experts"][-1]["clusters"][0]
    contents[cluster["data"]["offset"] + 100] ^= 16
    path.write_bytes(contents)
    options = {"context": 512, "speculate": False}
    model = powerinfer2.load(path, memory=least_memory(path, **options), **options)

    def sound_tokens(first):
        tokens = []
        model.reset()
        try:
            for chunk in model.stream([first], max_tokens=5, temperature=0):
                tokens += chunk.tokens
        except powerinfer2.ModelFileError:
            pass
        return tokens

    alone = {first: sound_tokens(first) for first in range(40, 160)}
    sound = next(first for first, tokens in alone.items() if len(tokens) == 5)
    doomed = next(first for first, tokens in alone.items() if len(tokens) == 1)
    model.reset()
    bystander = model.stream([doomed], max_tokens=5, temperature=0)
    next(bystander)
    assert model.generate([sound], max_tokens=5, temperature=0).tokens == alone[sound]
    with pytest.raises(powerinfer2.ModelFileError):
        next(bystander)


def test_a_batch_that_outgrows_its_schemas_memory_still_gets_its_answers(tiny_file, least_memory):
    model = powerinfer2.load(tiny_file, memory=least_memory(tiny_file, context=512), context=512)
    schema = {"type": "string", "pattern": "^[a-z]*[a-m][a-z]{30}0{300}$"}
    options = {"json_schema": schema, "max_tokens": 200, "temperature": 3}
    with pytest.raises(powerinfer2.ArgumentError, match="takes over"):
        model.sample([40], 64, seed=0, **options)
    answers = model.batch([[first] for first in range(40, 104)], **options)
    assert [len(answer.tokens) for answer in answers] == [200] * 64


def test_closing_lets_another_threads_call_finish(tiny_file):
    model, started, answers = powerinfer2.load(tiny_file), threading.Event(), []

    def prompts():
        yield from ([first] for first in range(40, 200))
        started.set()

    thread = threading.Thread(target=lambda: answers.extend(model.batch(prompts(), max_tokens=20)))
    thread.start()
    started.wait()
    model.close()
    thread.join()
    assert len(answers) == 160
