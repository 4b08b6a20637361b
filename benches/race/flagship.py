"""Imports the synthetic flagship under a memory cap, and races it against llama.cpp in RAM.

At full size this needs 42 GiB of disk, and 21 GiB of free memory for llama.cpp.
"""

import argparse
import json
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import cap
import flagship_weights
import models
import publish
from imports import TIMED_IMPORT
from models import HOME
from peer import Peer
from speed import PHASES, Result, machine

CAPS_MIB = (4096, 2048)
PROMPT_TOKENS, ANSWER_TOKENS, CONTEXT = 256, 64, 512
# In each of its four tries of a round, llama.cpp stops decoding after this long.
PEER_SECONDS = 3
# Random weights never end an answer, so `run` is given a length, and no other flag.
RUN_ARGUMENTS = ("Why is the sky blue?", "--max-tokens", "32")
# What llama.cpp needs beside its weights: Python, the recurrent state and compute buffers.
PEER_OVERHEAD_BYTES = 768 << 20
# llama.cpp may read this much while it is timed, which allows for its own code.
PEER_DISK_BYTES = 16 << 20


@dataclass(frozen=True)
class Flagship:
    """A generated GGUF file, and a cache folder of its own for the import."""

    layers: int

    @property
    def name(self) -> str:
        return f"synthetic-flagship-{self.layers}"

    @property
    def gguf(self) -> Path:
        return HOME / f"{self.name}.gguf"

    @property
    def cache(self) -> Path:
        return HOME / f"{self.name}-cache"

    def imported(self) -> Path | None:
        return next(self.cache.glob("*.pi2"), None)

    def first_use(self, cap_mib: int) -> publish.Row:
        """Imports the GGUF file into an empty cache folder, and has `run` answer from it."""
        shutil.rmtree(self.cache, ignore_errors=True)
        python = ["env", f"POWERINFER2_CACHE={self.cache}", sys.executable]
        cap.evict(self.gguf)
        timing = json.loads(cap.run([*python, "-c", TIMED_IMPORT, self.gguf], "", cap_mib))
        cap.evict(self.imported())
        start = time.perf_counter()
        run = [*python, "-m", "powerinfer2", "run", self.gguf, *RUN_ARGUMENTS]
        if not cap.run(run, "", cap_mib).strip():
            sys.exit(f"`powerinfer2 run {self.gguf}` printed no answer.")
        return {
            "model": self.name,
            "cap": f"{cap_mib} MiB",
            "MiB, GGUF / imported": " / ".join(
                str(file.stat().st_size >> 20) for file in (self.gguf, self.imported())
            ),
            "seconds to import": f"{timing['seconds']:.0f}",
            "CPU seconds": f"{timing['cpu_seconds']:.0f}",
            "import's peak MiB": f"{timing['peak_kib'] / 1024:.0f}",
            "seconds for the first `run`": f"{time.perf_counter() - start:.0f}",
        }


def available_bytes() -> int:
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10


def require_room(gguf: Path) -> None:
    needed, available = gguf.stat().st_size + PEER_OVERHEAD_BYTES, available_bytes()
    if available < needed:
        sys.exit(
            f"llama.cpp needs {needed >> 20} MiB to hold {gguf.name}, and {available >> 20} MiB "
            "are available; close other programs, or pass fewer --layers."
        )


def run_peer(peer: Peer, gguf: Path, job: Result) -> Result:
    """For each phase, llama.cpp's best with and without repacking, and with either attention."""
    require_room(gguf)
    job = job | {"path": str(gguf), "seconds": PEER_SECONDS}
    tries = [
        cap.contest(peer.python, "llama.cpp-large", job | {"repack": repack}, None)
        for repack in (False, True)
    ]
    if (read := max(result["disk_bytes"] for result in tries)) > PEER_DISK_BYTES:
        sys.exit(
            f"llama.cpp read {read >> 20} MiB from the disk while it was timed, so it was not in "
            "RAM; close other programs, or pass fewer --layers."
        )
    best = {phase: max(result[phase] for result in tries) for phase in PHASES}
    return best | {"peak": min(result["peak"] for result in tries)}


def race(flagship: Flagship, peer: Peer, caps: list[int], rounds: int) -> list[publish.Row]:
    """Each round runs ours from a cold start under every cap, and then llama.cpp under none."""
    path = flagship.imported()
    prompt, ids = models.prompt(path, PROMPT_TOKENS, min(caps) << 20)
    work = {"prompt": prompt, "prompt_ids": ids, "tokens": ANSWER_TOKENS, "context": CONTEXT}
    ours: dict[int, list[Result]] = {mib: [] for mib in caps}
    theirs: list[Result] = []
    for seed in range(rounds):
        job = work | {"path": str(path), "threads": peer.threads, "seed": seed}
        for mib, results in ours.items():
            results.append(cap.contest(sys.executable, "powerinfer2", job, mib))
            print_progress(seed, f"ours in {mib} MiB", results[-1])
        theirs.append(run_peer(peer, flagship.gguf, job | {"answer": results[-1]["answer"]}))
        print_progress(seed, "llama.cpp", theirs[-1])
    return [
        {"model": flagship.name, "cap": f"{mib} MiB"} | compared(results, theirs)
        for mib, results in ours.items()
    ]


def print_progress(seed: int, contestant: str, result: Result) -> None:
    speeds = ", ".join(f"{phase} {result[phase]:.1f}" for phase in PHASES)
    print(f"Round {seed + 1}, {contestant}: {speeds} tok/s", file=sys.stderr)


def compared(ours: list[Result], theirs: list[Result]) -> publish.Row:
    def middle(results: list[Result], key: str) -> float:
        return median(result[key] for result in results)

    row = {}
    for phase in PHASES:
        our_speed, their_speed = middle(ours, phase), middle(theirs, phase)
        row[f"{phase} tok/s"] = f"{our_speed:.1f} / {their_speed:.1f}"
        row[f"{phase} ratio"] = publish.two_digits(our_speed / their_speed)
    return row | {
        "peak MiB": " / ".join(f"{middle(side, 'peak') / 2**20:.0f}" for side in (ours, theirs)),
        "hit rate": f"{middle(ours, 'hit_rate'):.0%}",
        "MiB read per token": f"{middle(ours, 'flash_per_token') / 2**20:.0f}",
    }


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=flagship_weights.LAYERS)
    parser.add_argument(
        "--caps", type=int, nargs="+", default=CAPS_MIB, help="MiB; the import has the first"
    )
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", choices=("import", "race"), help="race keeps the last import")
    parser.add_argument("--publish", action="store_true", help="rewrite the docs' rows")
    arguments = parser.parse_args(command_line)

    def report(marker: str, rows: list[publish.Row]) -> None:
        rows = [row | {"machine": machine(arguments.threads)} for row in rows]
        print(*publish.table(rows), "", sep="\n", flush=True)
        if arguments.publish:
            publish.merge(marker, rows, key=("model", "cap"))

    peer, flagship = Peer(HOME, arguments.threads), Flagship(arguments.layers)
    if arguments.only == "race" and not flagship.imported():
        parser.error(f"{flagship.name} has not been imported; leave out --only")
    peer.install()
    if not flagship.gguf.exists():
        flagship_weights.write(flagship.gguf, flagship.layers, peer)
    if arguments.only != "race":
        report("flagship-import", [flagship.first_use(arguments.caps[0])])
    if arguments.only != "import":
        require_room(flagship.gguf)
        print("Pairs are powerinfer2 / llama.cpp with the whole file in RAM.\n", flush=True)
        report("flagship", race(flagship, peer, arguments.caps, arguments.rounds))


if __name__ == "__main__":
    main()
