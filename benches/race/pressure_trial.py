"""One trial of `pressure.py`. It reads a job as JSON, and prints its result as JSON.

It runs under the cap, so all that it starts shares one cgroup. It imports only the standard
library, so that it takes little of that memory itself.
"""

import contextlib
import http.client
import json
import re
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

HERE = Path(__file__).parent
PROMPT, SEED, ANSWER_TOKENS = "The history of the railways begins", 0, 24
HOLD_SECONDS = 1
# The speed has returned once an answer reaches this share of what it was.
RETURNED_SHARE = 0.85
MOST_RETURN_SECONDS = 30
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

Job = dict[str, Any]


class EngineEnded(Exception):
    """The model's process has gone."""


@dataclass(frozen=True)
class Answer:
    content: list[int] | str
    """The answer's token ids, or the server's text."""
    speed: float


@dataclass(frozen=True)
class Engine:
    process: subprocess.Popen[str]
    ask: Callable[[], Answer]
    """Always asks the same, with the same seed."""


@contextlib.contextmanager
def started(command: list[str | Path], **pipes: Any) -> Iterator[subprocess.Popen[str]]:
    process = subprocess.Popen([sys.executable, *command], **pipes)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def library(path: str) -> Iterator[Engine]:
    job = {"path": path, "context": None, "threads": None, "prompt": PROMPT}
    request = json.dumps(job | {"seed": SEED, "tokens": ANSWER_TOKENS})
    with started([HERE / "contestant.py", "resident"], **PIPES) as process:

        def exchange() -> Any:
            with contextlib.suppress(BrokenPipeError):
                print(request, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise EngineEnded
            return json.loads(line)

        def ask() -> Answer:
            result = exchange()
            return Answer(result["answer"], result["decode"])

        exchange()  # The first line loads the model.
        yield Engine(process, ask)


@contextlib.contextmanager
def server(path: str) -> Iterator[Engine]:
    command = ["-m", "powerinfer2", "serve", path, "--port", "0", "--quiet", "--no-speculate"]
    body = {"prompt": PROMPT, "seed": SEED, "max_tokens": ANSWER_TOKENS, "temperature": 1}
    with started(command, stderr=subprocess.PIPE, text=True) as process:
        greetings = (re.search(r"Serving .*:(\d+)/v1", line) for line in process.stderr)
        if not (greeting := next(filter(None, greetings), None)):
            raise EngineEnded

        def ask() -> Answer:
            connection = http.client.HTTPConnection("127.0.0.1", int(greeting[1]), timeout=120)
            try:
                with contextlib.closing(connection):
                    connection.request("POST", "/v1/completions", json.dumps(body))
                    reply = json.load(connection.getresponse())
            except (ConnectionError, http.client.HTTPException):
                raise EngineEnded from None
            return Answer(reply["choices"][0]["text"], reply["timings"]["predicted_per_second"])

        yield Engine(process, ask)


def squeeze(engine: Engine, job: Job, result: Job) -> None:
    """Fills in `result` as it goes, so that a kill leaves what was found before it."""
    answers = [engine.ask() for _ in range(3)]
    result["before"] = before = median(answer.speed for answer in answers[1:])
    command = [HERE / "neighbour.py", str(job["take_mib"]), str(job["mib_per_second"])]
    with started(command, **PIPES) as neighbour:
        try:
            is_busy = job["scenario"] == "generating"
            while is_busy and not select.select([neighbour.stdout], [], [], 0)[0]:
                answers.append(engine.ask())
            neighbour.stdout.readline()
            held_until = time.monotonic() + HOLD_SECONDS
            answers.append(engine.ask())
            result["during"] = answers[-1].speed
            time.sleep(max(held_until - time.monotonic(), 0))
        finally:
            result["neighbour_status"] = neighbour.poll()
    freed = time.monotonic()
    while time.monotonic() - freed < MOST_RETURN_SECONDS:
        answers.append(engine.ask())
        if answers[-1].speed >= RETURNED_SHARE * before:
            result["return_seconds"] = time.monotonic() - freed
            break
    # The answer that ended the wait was chosen for its speed, so a further one is timed.
    answers.append(engine.ask())
    result["after"] = answers[-1].speed
    result["is_unchanged"] = all(answer.content == answers[0].content for answer in answers)


def with_a_neighbour(job: Job) -> Job:
    """A status is `None` for a process that was still running when it should have been."""
    result: Job = {"engine_status": None, "neighbour_status": None}
    with (library if job["scenario"] == "generating" else server)(job["path"]) as engine:
        try:
            squeeze(engine, job, result)
        except EngineEnded:
            result["engine_status"] = engine.process.wait()
    return result


def two_runs(job: Job) -> Job:
    command = ["-m", "powerinfer2", "run", job["path"], PROMPT, "--raw", "--temperature", "1"]
    command += ["--seed", str(SEED), "--max-tokens", str(ANSWER_TOKENS)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    start = time.monotonic()
    with started(command, **pipes, text=True) as one, started(command, **pipes, text=True) as other:
        texts, logs = zip(one.communicate(), other.communicate(), strict=True)
    return {
        "statuses": [one.returncode, other.returncode],
        "logs": logs,
        "is_unchanged": texts[0] == texts[1],
        "seconds": time.monotonic() - start,
    }


if __name__ == "__main__":
    given = json.load(sys.stdin)
    print(json.dumps((two_runs if given["scenario"] == "two-runs" else with_a_neighbour)(given)))
