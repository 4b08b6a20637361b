"""Races powerinfer2 against a natively built llama.cpp, in RAM and under a memory cap.

A capped row is compared with llama.cpp in RAM: under a cap it only thrashes.
"""

import argparse
import json
import platform
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import cap
import models
import publish
from models import HOME, REAL, SUBJECTS
from peer import Peer

HERE = Path(__file__).parent
ANSWER_TOKENS = 128
# llama.cpp stops decoding after this long, at the rate that it has reached.
PEER_SECONDS = 8
PHASES = ("decode", "prefill")
CHART_CAPS = (300, 400, 500, 600, 700, 900)
Result = dict[str, Any]


@dataclass
class Race:
    """One model under one cap. The engines and the hardware's limits are measured in turn."""

    name: str
    cap_mib: int | None
    ours: Path
    theirs: Path
    peer: Peer
    threads: int
    prompt_tokens: int
    context: int = 512

    def job(self, seed: int) -> Result:
        prompt, ids = models.prompt(self.ours, self.prompt_tokens)
        job = {"prompt": prompt, "prompt_ids": ids, "tokens": ANSWER_TOKENS, "seed": seed}
        return job | {"context": self.context, "threads": self.threads}

    def run_ours(self, job: Result, cap_mib: int | None) -> Result:
        return cap.contest(sys.executable, "powerinfer2", job | {"path": str(self.ours)}, cap_mib)

    def run_peer(self, job: Result, answer: list[int], cap_mib: int | None) -> Result:
        """Which of llama.cpp's two kinds of attention is faster varies, so it gets the better."""
        job = job | {"answer": answer, "path": str(self.theirs), "seconds": PEER_SECONDS}
        tries = [
            cap.contest(self.peer.python, "llama.cpp", job | {"flash_attention": on}, cap_mib)
            for on in (False, True)
        ]
        best = {phase: max(result[phase] for result in tries) for phase in PHASES}
        return best | {"peak": min(result["peak"] for result in tries)}

    def round(self, seed: int) -> dict[str, Result]:
        """Ours, then llama.cpp with all the memory that it wants, then llama.cpp under our cap."""
        job = self.job(seed)
        ours = self.run_ours(job, self.cap_mib)
        results = {"ours": ours, "in RAM": self.run_peer(job, ours["answer"], None)}
        if self.cap_mib:
            results["thrashing"] = self.run_peer(job, ours["answer"], self.cap_mib)
        return results

    def curve(self, count: int) -> publish.Curve:
        """Each round runs ours under every cap, and then llama.cpp under none."""
        ours: dict[int | None, list[float]] = {mib: [] for mib in (*CHART_CAPS, None)}
        peer = []
        for job in map(self.job, range(count)):
            for mib, speeds in ours.items():
                result = self.run_ours(job, mib)
                speeds.append(result["decode"])
            peer.append(self.run_peer(job, result["answer"], None)["decode"])
        return publish.Curve(
            ours={mib: median(speeds) for mib, speeds in ours.items()},
            peer_in_ram=median(peer),
            context=self.context,
            prompt_tokens=self.prompt_tokens,
            machine=machine(self.threads),
        )

    def limit(self, medium: str) -> float:
        tool = ["cargo", "run", "--quiet", "--release", "--package", "pi2-benches"]
        tool += ["--bin", "limits", "--", medium, str(self.ours), str(self.threads)]
        return float(subprocess.check_output(tool, cwd=HERE))

    def run(self, count: int) -> publish.Rows:
        medium, rounds, limit = "flash" if self.cap_mib else "memory", [], 0.0
        for seed in range(count):
            rounds.append(self.round(seed))
            limit = max(limit, self.limit(medium))

        def middle(side: str, key: str) -> float:
            return median(result[side][key] for result in rounds)

        def compared(peer: str) -> publish.Row:
            row = {"model": self.name, "cap": f"{self.cap_mib} MiB" if self.cap_mib else "none"}
            row |= {"context": str(self.context), "prompt": str(self.prompt_tokens)}
            for phase in PHASES:
                ours, theirs = middle("ours", phase), middle(peer, phase)
                row[f"{phase} tok/s"] = f"{ours:.1f} / {theirs:.1f}"
                row[f"{phase} ratio"] = publish.two_digits(ours / theirs)
            peaks = (f"{middle(side, 'peak') / 2**20:.0f}" for side in ("ours", peer))
            return row | {"peak MiB": " / ".join(peaks)}

        per_token = middle("ours", "flash_per_token") or touched_bytes(
            self.ours, self.prompt_tokens
        )
        share = per_token * middle("ours", "decode") / limit
        in_ram = compared("in RAM") | {
            "our decode uses": f"{share:.0%} of {medium}'s {limit / 1e9:.1f} GB/s",
            "hit rate": f"{middle('ours', 'hit_rate'):.0%}",
            "rounds": "alternating",
            "machine": machine(self.threads),
        }
        return publish.Rows(in_ram, compared("thrashing") if self.cap_mib else None)


def machine(threads: int) -> str:
    """Each row names its own, because a table keeps the rows that were not measured again."""
    name = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    words = re.sub(r"\((R|TM)\)|Processor|@.*", "", name[1] if name else platform.machine())
    return f"{threads} threads, {' '.join(words.split())}"


def touched_bytes(path: Path, prompt_tokens: int) -> float:
    """The matrices and the KV cache that one decode step reads, halfway through the answer."""
    show = [sys.executable, "-m", "powerinfer2", "show", "--json", path]
    header = json.loads(subprocess.check_output(show))
    shape = header["architecture"]
    kv = 4 * shape["kv_heads"] * shape["head_dim"] * (prompt_tokens + ANSWER_TOKENS // 2)
    total = header["head"]["matrices"][0]["data"]["bytes"]
    for layer in header["layers"]:
        attention = layer["qkv"]["matrices"] + layer["output"]["matrices"]
        total += kv + sum(matrix["data"]["bytes"] for matrix in attention)
        for expert in layer["ffn"]["experts"]:
            cold = expert["cold"] or {"clusters": [], "predictor": None}
            clusters = expert["clusters"] + cold["clusters"]
            needed = sum(cluster["data"]["bytes"] * cluster["density"] for cluster in clusters)
            if predictor := cold["predictor"]:
                needed += predictor["narrow"]["data"]["bytes"] + predictor["widen"]["data"]["bytes"]
            total += expert["usage"] * needed
    return total


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*REAL, "synthetic"], default=REAL)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=256, help="up to 384")
    parser.add_argument("--publish", action="store_true", help="rewrite the docs' rows and chart")
    parser.add_argument("--reuse", action="store_true", help="keep the last run's .pi2 files")
    parser.add_argument("--only", choices=("ram", "capped", "chart"), help="do one part only")
    arguments = parser.parse_args(command_line)

    peer = Peer(HOME, arguments.threads)
    peer.install()
    races = []
    for name in arguments.models:
        subject = SUBJECTS[name]
        ours = subject.converted(reuse=arguments.reuse)
        theirs = peer.gguf(name, subject.for_peer, "Q4_0")
        caps = dict.fromkeys([None, subject.cap_mib])
        races += [
            Race(name, mib, ours, theirs, peer, arguments.threads, arguments.prompt_tokens)
            for mib in caps
        ]
        if name == "moe":
            races.append(replace(races[-1], cap_mib=None, prompt_tokens=4000, context=8192))

    print("Pairs are powerinfer2 / llama.cpp with all the memory that it wants.\n")
    in_ram: list[publish.Row] = []
    for race in races:
        if arguments.only in (None, "capped" if race.cap_mib else "ram"):
            rows = race.run(arguments.rounds)
            in_ram.append(rows.in_ram)
            publish.print_last(in_ram)
            if arguments.publish:  # At once, so that a later failure loses no row.
                publish.tables([rows])
    if arguments.publish and arguments.only in (None, "chart"):
        for race in (race for race in races if race.name == "moe" and race.cap_mib):
            publish.chart(replace(race, prompt_tokens=32).curve(arguments.rounds))


if __name__ == "__main__":
    main()
