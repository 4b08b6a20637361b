"""Sends `powerinfer2 serve` seeded requests at the extremes of its limits, under a memory cap.

    python benches/stress/server.py MODEL.pi2 --cap 350 [FLAGS OF serve]

It fails unless every request that is read gets an answer or a 4xx, the server survives, and its
memory, threads and files are flat afterwards. It needs Linux, and for a cap what cap.py needs.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import socket
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import traffic
from traffic import Manner, Outcome, Visit

sys.path.append(str(Path(__file__).parents[1] / "race"))
from served import Failure, serving

ROUNDS = 4
FLAT_MIB = 4
"""The most that memory may grow over the second half of the requests."""


@dataclass(frozen=True)
class Usage:
    anonymous_mib: float
    peak_resident_mib: float
    threads: int
    files: int


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    deadline: float
    """When the whole run has to end, on the monotonic clock."""

    def connect(self) -> socket.socket:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise Failure("the run is out of time; see --minutes")
        return socket.create_connection(("127.0.0.1", self.port), seconds)

    def get(self, route: str) -> Any:
        with self.connect() as connection:
            connection.sendall(f"GET {route} HTTP/1.0\r\n\r\n".encode())
            return json.loads(_read_response(connection)[1])

    def usage_when_idle(self) -> Usage:
        while self.get("/health")["requests"]:
            time.sleep(0.1)
        time.sleep(1.5)  # The server returns freed memory once a second.
        folder = Path(f"/proc/{self.pid}")
        status = {
            k: int(v) for k, v in re.findall(r"(\w+):\s*(\d+)", (folder / "status").read_text())
        }
        files = len(list((folder / "fd").iterdir()))
        return Usage(status["RssAnon"] / 1024, status["VmHWM"] / 1024, status["Threads"], files)

    def cgroup_peak_mib(self) -> float:
        """It includes page cache, which the kernel drops before it kills."""
        groups = Path(f"/proc/{self.pid}/cgroup").read_text()
        if v1 := re.search(r":memory:(.*)", groups):
            peak = f"/sys/fs/cgroup/memory{v1[1]}/memory.max_usage_in_bytes"
        else:
            peak = f"/sys/fs/cgroup{groups.partition('0::')[2].strip()}/memory.peak"
        return int(Path(peak).read_text()) / 2**20


def _read_response(connection: socket.socket) -> tuple[int, bytes]:
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


def _verdict(status: int, body: bytes) -> Outcome:
    if status == 200 and body.startswith(b"data: "):
        *events, done = body.removeprefix(b"data: ").split(b"\n\ndata: ")
        last = [json.loads(event) for event in events][-1]
        is_complete = done == b"[DONE]\n\n"
    else:
        last, is_complete = json.loads(body), True
    if status == 200 and is_complete and all(c["finish_reason"] for c in last.get("choices", [{}])):
        return Outcome.ANSWER
    if 400 <= status < 500 and last["error"]["message"]:
        return Outcome.REFUSAL
    raise Failure(f"status {status}: {body[-300:]!r}")


def pay(server: Server, visit: Visit, draw: random.Random, kept: list[socket.socket]) -> str:
    """What came of the visit. A connection that the client does not close joins `kept`."""
    head = f"POST {visit.route} HTTP/1.1\r\nhost: localhost\r\n{visit.extra_headers}"
    request = f"{head}content-length: {len(visit.body)}\r\n\r\n".encode() + visit.body
    if visit.manner is Manner.STALLS:
        request = request[: draw.choice([0, 30, len(request) // 2, len(request) - 1])]
    connection = server.connect()
    # The server closes at once on headers that are too large, and its refusal is still there.
    with contextlib.suppress(ConnectionError):
        connection.sendall(request)
    if visit.manner in (Manner.STALLS, Manner.NEVER_READS):
        kept.append(connection)
        return "unread"
    with connection:
        if visit.manner is Manner.LEAVES:
            time.sleep(draw.uniform(0, 0.5))
            return "left"
        status, body = _read_response(connection)
    if status == 429 and visit.expected is Outcome.ANSWER:
        time.sleep(1)
        return pay(server, visit, draw, kept)
    if visit.expected not in (_verdict(status, body), Outcome.EITHER):
        raise Failure(f"expected {visit.expected.value}, but got {status}: {body[:300]!r}")
    return str(status)


def storm(server: Server, options: argparse.Namespace) -> list[str]:
    """Prints what happened, and returns what should not have."""
    context = server.get("/v1/models")["data"][0]["max_model_len"]
    kinds = traffic.kinds(options.requests, options.seed, options.without)
    results: dict[str, Counter[str]] = defaultdict(Counter)
    faults: list[str] = []
    kept: list[socket.socket] = []

    def attempt(index: int) -> str:
        draw = random.Random(f"{options.seed} {index}")
        try:
            return pay(server, kinds[index](draw, context), draw, kept)
        except (Failure, OSError, http.client.HTTPException, LookupError, ValueError) as error:
            faults.append(f"request {index}, {kinds[index].__name__}: {error!r}")
            return "FAILED"

    usages, start = [], time.monotonic()
    for number in range(ROUNDS):
        indices = range(len(kinds) * number // ROUNDS, len(kinds) * (number + 1) // ROUNDS)
        with ThreadPoolExecutor(options.clients) as clients:
            for index, result in zip(indices, clients.map(attempt, indices), strict=True):
                results[kinds[index].__name__][result] += 1
        while kept:
            kept.pop().close()
        usages.append(usage := server.usage_when_idle())
        print(
            f"{indices.stop:4} requests, {time.monotonic() - start:4.0f} s: "
            f"{usage.anonymous_mib:.1f} MiB private, {usage.threads} threads, {usage.files} files",
            flush=True,
        )
    for name, counts in results.items():
        print(f"{name:16}", ", ".join(f"{n} x {result}" for result, n in sorted(counts.items())))

    middle, last = usages[ROUNDS // 2 - 1], usages[-1]
    growth = last.anonymous_mib - middle.anonymous_mib
    print(f"Context: {context} tokens. Peak resident: {last.peak_resident_mib:.1f} MiB.")
    if options.cap:
        print(f"The cgroup's peak: {server.cgroup_peak_mib():.1f} of {options.cap} MiB.")
    print(f"Growth over the second half: {growth:+.1f} MiB.")
    if growth > FLAT_MIB or last.threads > middle.threads or last.files > middle.files:
        faults.append(f"usage is not flat: {middle}, and then {last}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path, help="a .pi2 file")
    parser.add_argument("--cap", type=int, metavar="MIB", help="the cgroup's limit")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=30, help="fail if it takes longer")
    names = [kind.__name__ for kind in (*traffic.SHARES, *traffic.ONCE)]
    parser.add_argument(
        "--without", nargs="+", default=[], choices=names, help="kinds to leave out"
    )
    options, flags = parser.parse_known_args()
    deadline = time.monotonic() + 60 * options.minutes
    try:
        with serving(options.model, flags, options.cap, deadline) as process:
            faults = storm(Server(process.pid, process.port, deadline), options)
    except (Failure, OSError, http.client.HTTPException) as error:
        faults = [repr(error)]
    if faults:
        sys.exit("\n".join(["Failed:", *faults]))
    print("Passed.")


if __name__ == "__main__":
    main()
