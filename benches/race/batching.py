"""Measures what requests gain by sharing a batch, cached conversations, and a prompt cache."""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

import cap
import models
import publish
from models import SUBJECTS
from served import Failure, serving

CLIENTS = 8
START_SECONDS = 600
THROUGHPUT_TARGETS = {"dense": 4.0, "moe": 1.8}
PROMPT_CACHE_TARGETS = {"moe": 10.0}
REUSE_TARGET = 0.95
OPENINGS = (
    "The lighthouse keeper had not seen a ship for {} days when",
    "To bake {} loaves of rye bread, you first",
    "In chapter {}, we show how a compiler",
    "Dear Anna, it is now {} weeks since",
    "After {} minutes of the match, the visitors",
    "Glaciers that are over {} metres thick",
    "Mix {} grams of the salt with water, and",
    "Our town's {} oldest houses were built by",
    "My grandfather kept {} hives of bees, which",
)
TOPICS = ("moving forty boxes of books", "growing tomatoes on a balcony", "learning the cello")
FOLLOW_UPS = ("What is the most common mistake?", "And how long will it take?")
QUESTIONS = ("What is this text about?", "Which sentence of it is the hardest to understand?")
# One process of the prompt cache's trial. It imports nothing but the package.
ASK = """
import json, sys, time
import powerinfer2

job, start = json.load(sys.stdin), time.perf_counter()
with powerinfer2.load(job["path"], context=job["context"], prompt_cache=job["folder"]) as model:
    loaded = time.perf_counter()
    chunk = next(model.stream([{"role": "user", "content": job["text"]}], max_tokens=1))
    times = {"seconds": time.perf_counter() - loaded, "loading": loaded - start}
print(json.dumps(times | {"reused": chunk.stats.reused_tokens}))
"""


def post(port: int, route: str, **body: object) -> dict[str, Any]:
    with contextlib.closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", f"/v1/{route}", json.dumps(body))
        response = connection.getresponse()
        reply = json.load(response)
    if response.status != 200:
        raise Failure(reply["error"]["message"])
    return reply


@contextlib.contextmanager
def server(name: str, path: Path, context: int) -> Iterator[int]:
    """The port of a server under the model's cap."""
    deadline = time.monotonic() + START_SECONDS
    with serving(path, ["--context", str(context)], SUBJECTS[name].cap_mib, deadline) as process:
        yield process.port


def describe(name: str) -> publish.Row:
    mib = SUBJECTS[name].cap_mib
    return {"model": name, "cap": f"{mib} MiB" if mib else "none"}


def verdict(measured: float, target: float | None, spelling: str = "g") -> str:
    if target is None:
        return "none"
    return f"{target:{spelling}}, {'met' if measured >= target else 'MISSED'}"


def throughput(name: str, path: Path, options: argparse.Namespace) -> publish.Row:
    """Tokens a second as the clients see them, with the time for their prompts included."""

    def speed(port: int, seed: int, openings: list[str]) -> float:
        def tokens(opening: str) -> int:
            # Greedy text falls into loops, and those would flatter the cache of experts.
            sampling = {"max_tokens": options.tokens, "temperature": 1, "seed": seed}
            reply = post(port, "completions", prompt=opening.format(12 + seed), **sampling)
            return int(reply["usage"]["completion_tokens"])

        start = time.perf_counter()
        with ThreadPoolExecutor(len(openings)) as clients:
            lengths = list(clients.map(tokens, openings))
        seconds = time.perf_counter() - start
        print(f"{name}: answers of {lengths} tokens in {seconds:.1f} s", file=sys.stderr)
        return sum(lengths) / seconds

    alone, together = [], []
    with server(name, path, options.context) as port:
        post(port, "completions", prompt="Warming up", max_tokens=8)
        for seed in range(options.rounds):
            first, *others = (OPENINGS[(seed + i) % len(OPENINGS)] for i in range(1 + CLIENTS))
            alone.append(speed(port, seed, [first]))
            together.append(speed(port, seed, others))
    ratio = median(together) / median(alone)
    return describe(name) | {
        "one request, tok/s": f"{median(alone):.1f}",
        f"{CLIENTS} requests, tok/s": f"{median(together):.1f}",
        "ratio": f"**{ratio:.2f}**",
        "target": verdict(ratio, THROUGHPUT_TARGETS.get(name)),
    }


def prompt_cache(name: str, path: Path, options: argparse.Namespace) -> publish.Row:
    """The time from the call to the first token, in two processes that share an empty folder."""
    document, _ = models.prompt(path, options.document_tokens)

    def ask(folder: str, question: str) -> dict[str, float]:
        job = {"path": str(path), "folder": folder, "text": f"{document}\n\n{question}"}
        job["context"] = options.document_tokens + 256
        for file in (path, *filter(Path.is_file, Path(folder).rglob("*"))):
            cap.evict(file)
        command = [sys.executable, "-c", ASK]
        return json.loads(cap.run(command, json.dumps(job), SUBJECTS[name].cap_mib))

    pairs = []
    for _ in range(options.rounds):
        # The usual folder for temporary files may be a tmpfs, which counts against the cap.
        with tempfile.TemporaryDirectory(dir=models.HOME) as folder:
            pairs.append(list(map(partial(ask, folder), QUESTIONS)))
    first, second = (median(pair[side]["seconds"] for pair in pairs) for side in (0, 1))
    return describe(name) | {
        "document tokens": str(options.document_tokens),
        "first process, s": f"{first:.2f}",
        "second process, s": f"{second:.2f}",
        "ratio": f"**{first / second:.1f}**",
        "target": verdict(first / second, PROMPT_CACHE_TARGETS.get(name)),
        "tokens reused": f"{min(pair[1]['reused'] for pair in pairs)}",
        "loading before that, s": f"{median(pair[1]['loading'] for pair in pairs):.2f}",
    }


def conversations(name: str, path: Path, options: argparse.Namespace) -> publish.Row:
    """The share of its previous turn, prompt and answer, that each follow-up reuses."""
    histories: dict[str, list[dict[str, str]]] = {topic: [] for topic in TOPICS}
    previous_tokens: dict[str, int] = {}
    shares = []
    with server(name, path, options.context) as port:
        for question in ("Give me some advice on {}.", *FOLLOW_UPS):
            for topic, messages in histories.items():
                messages.append({"role": "user", "content": question.format(topic)})
                sampling = {"max_tokens": options.tokens, "temperature": 0}
                reply = post(port, "chat/completions", messages=messages, **sampling)
                messages.append(reply["choices"][0]["message"])
                if topic in previous_tokens:
                    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                    shares.append(cached / previous_tokens[topic])
                previous_tokens[topic] = reply["usage"]["total_tokens"]
    return describe(name) | {
        "follow-ups": str(len(shares)),
        "least reuse": f"**{min(shares):.1%}**",
        "target": verdict(min(shares), REUSE_TARGET, ".0%"),
        "median reuse": f"{median(shares):.1%}",
    }


MEASURES = {"throughput": throughput, "prompt-cache": prompt_cache, "conversations": conversations}
DEFAULT_MODELS = {"throughput": ["dense", "moe"], "prompt-cache": ["moe"], "conversations": ["moe"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, help="instead of each trial's")
    parser.add_argument("--rounds", type=int, default=3, help="each time is their median")
    parser.add_argument("--tokens", type=int, default=64, help="the length of an answer")
    parser.add_argument("--context", type=int, default=1024, help="the server's")
    parser.add_argument("--document-tokens", type=int, default=3000)
    parser.add_argument("--reuse", action="store_true", help="keep the last run's .pi2 files")
    options = parser.parse_args()
    files: dict[str, Path] = {}
    for trial in options.trials:
        rows = []
        for name in options.models or DEFAULT_MODELS[trial]:
            files[name] = SUBJECTS[name].converted(reuse=options.reuse or name in files)
            rows.append(MEASURES[trial](name, files[name], options))
        print(*publish.table(rows), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
