"""The prompt cache saves time across processes, and whatever happens to it, changes no answer."""

import os
import random
import stat

import checkpoints
import pytest
from synthetic import Synthetic

import powerinfer2

FRAME = 64
OPTIONS = {"max_tokens": 12, "temperature": 1.5, "seed": 5, "logprobs": 3}


def document(topic, length=300):
    return random.Random(topic).choices(range(10, 300), k=length)


def ask(path, folder, prompt, **options):
    """The answer of a newly loaded model, which has nothing in memory."""
    with powerinfer2.load(path, context=512, prompt_cache=folder, **options) as model:
        return model.generate(prompt, **OPTIONS)


def assert_as_computed(answer, path, prompt):
    fresh = ask(path, None, prompt)
    assert fresh.stats.reused_tokens == 0
    assert (answer.tokens, answer.logprobs) == (fresh.tokens, fresh.logprobs)


def frames(folder):
    """The files of one prompt, from its first frame to its last."""
    return sorted(folder.glob("*.kv"), key=lambda file: -file.stat().st_mtime_ns)


def test_another_process_restores_a_document_under_another_budget(
    streamed_file, least_memory, python, tmp_path
):
    code = """
        model = powerinfer2.load(sys.argv[1], prompt_cache=sys.argv[2], threads=1)
        print(model.generate(list(map(int, sys.argv[3:])), max_tokens=1).stats.reused_tokens)
    """
    assert python(code, streamed_file, tmp_path, *document(0), 7, 8) == "0"
    prompt, memory = [*document(0), 9], least_memory(streamed_file, context=512)
    answer = ask(streamed_file, tmp_path, prompt, memory=memory + (1 << 20))
    assert answer.stats.reused_tokens == 4 * FRAME
    assert_as_computed(answer, streamed_file, prompt)


@pytest.mark.parametrize(("length", "reused"), [(127, 0), (128, 64), (129, 128), (192, 128)])
def test_the_last_token_is_computed_and_a_short_prompt_is_not_saved(
    tiny_file, tmp_path, length, reused
):
    ask(tiny_file, tmp_path, document(0, length))
    assert len(frames(tmp_path)) == (length // FRAME if reused else 0)
    answer = ask(tiny_file, tmp_path, document(0, length))
    assert answer.stats.reused_tokens == reused
    assert_as_computed(answer, tiny_file, document(0, length))


def test_a_frame_is_keyed_by_all_the_tokens_before_it(tiny_file, tmp_path):
    ask(tiny_file, tmp_path, document(0))
    prompt = document(0)
    prompt[FRAME + 3] += 1
    answer = ask(tiny_file, tmp_path, prompt)
    assert answer.stats.reused_tokens == FRAME
    assert len(frames(tmp_path)) == 4 + 3
    assert_as_computed(answer, tiny_file, prompt)


def test_other_weights_of_the_same_shape_share_nothing(tiny_file, folder, tmp_path):
    other = powerinfer2.convert(folder, tmp_path / "other.pi2", weights="q8")
    ask(tiny_file, tmp_path / "prompts", document(0))
    assert ask(other, tmp_path / "prompts", document(0)).stats.reused_tokens == 0
    assert ask(tiny_file, tmp_path / "prompts", document(0)).stats.reused_tokens == 4 * FRAME


def test_nothing_is_written_twice(tiny_file, tmp_path):
    ask(tiny_file, tmp_path, document(0))
    # An open file's inode cannot be given to a new one.
    held = {file: os.open(file, os.O_RDONLY) for file in frames(tmp_path)}
    ask(tiny_file, tmp_path, document(0) + document(1, 30))
    assert len(frames(tmp_path)) == 5
    assert all(os.path.samestat(file.stat(), os.fstat(kept)) for file, kept in held.items())
    for kept in held.values():
        os.close(kept)


def flip(position):
    def damage(file, _):
        contents = bytearray(file.read_bytes())
        contents[position] ^= 1
        file.write_bytes(contents)

    return damage


DAMAGE = {
    "key": flip(3),
    "tile": flip(5000),
    "checksum": flip(-1),
    "cut": lambda file, _: file.write_bytes(file.read_bytes()[:-9]),
    "emptied": lambda file, _: file.write_bytes(b""),
    "removed": lambda file, _: file.unlink(),
    "another frame": lambda file, other: file.write_bytes(other.read_bytes()),
    "open to others": lambda file, _: file.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_frame_is_computed_and_saved_again(tiny_file, tmp_path, damage):
    ask(tiny_file, tmp_path, document(0))
    files = frames(tmp_path)
    DAMAGE[damage](files[2], files[1])
    for reused_frames in (2, 4):
        answer = ask(tiny_file, tmp_path, document(0))
        assert answer.stats.reused_tokens == reused_frames * FRAME
        assert_as_computed(answer, tiny_file, document(0))


def test_only_the_user_can_read_it(tiny_file, tmp_path):
    umask = os.umask(0)
    try:
        ask(tiny_file, tmp_path / "prompts", document(0))
    finally:
        os.umask(umask)
    assert stat.S_IMODE((tmp_path / "prompts").stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in frames(tmp_path / "prompts")} == {0o600}


def test_the_size_is_bounded_and_old_ends_go_first(tiny_file, tmp_path):
    (tmp_path / "notes.kv").write_bytes(bytes(1 << 20))
    ask(tiny_file, tmp_path, document(0))
    size = 6 * min(file.stat().st_size for file in frames(tmp_path))
    ask(tiny_file, tmp_path, document(1), prompt_cache_size=size)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) == size + (1 << 20)
    assert ask(tiny_file, tmp_path, document(1)).stats.reused_tokens == 4 * FRAME
    assert ask(tiny_file, tmp_path, document(0)).stats.reused_tokens == 2 * FRAME


def test_a_prompt_that_is_larger_than_the_cache_keeps_its_beginning(tiny_file, tmp_path):
    ask(tiny_file, tmp_path / "whole", document(0))
    size = 3 * frames(tmp_path / "whole")[0].stat().st_size - 1
    for reused in (0, 2 * FRAME):
        answer = ask(tiny_file, tmp_path / "part", document(0), prompt_cache_size=size)
        assert answer.stats.reused_tokens == reused


def test_a_folder_that_cannot_be_made_is_refused(tiny_file, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(powerinfer2.ArgumentError, match="name another folder"):
        powerinfer2.load(tiny_file, prompt_cache=tmp_path / "file")


def test_a_failure_to_write_gives_one_notice_and_the_answer(tiny_file, tmp_path):
    with powerinfer2.load(tiny_file, prompt_cache=tmp_path / "prompts") as model:
        (tmp_path / "prompts").rmdir()
        (tmp_path / "prompts").touch()
        with pytest.warns(powerinfer2.PowerInferWarning, match="no more prompts are saved"):
            answer = model.generate(document(0), **OPTIONS)
        model.generate(document(1), **OPTIONS)
    assert_as_computed(answer, tiny_file, document(0))


def test_what_predictors_decoded_is_not_saved(tmp_path):
    sparse = Synthetic(hidden=256, layers=2, vocabulary=350)
    path = powerinfer2.convert(checkpoints.write_synthetic(tmp_path / "sparse", sparse))
    with powerinfer2.load(path, context=512, prompt_cache=tmp_path / "prompts") as model:
        reply = model.generate(document(0, 130), max_tokens=100, temperature=1.5, seed=5).tokens
        follow_up = [*document(0, 130), *reply, 11]
        assert model.generate(follow_up, max_tokens=1).stats.reused_tokens > 3 * FRAME
    answer = ask(path, tmp_path / "prompts", follow_up)
    assert answer.stats.reused_tokens == 2 * FRAME
    assert_as_computed(answer, path, follow_up)
