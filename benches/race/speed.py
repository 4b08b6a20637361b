"""Races powerinfer2 against a natively built llama.cpp, in RAM and under a memory cap."""

import argparse
import json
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
    peer_seconds: int = 8

    def round(self, seed: int, *, with_peer: bool = True) -> Result:
        prompt, ids = models.prompt(self.ours, self.prompt_tokens)
        job = {"prompt": prompt, "prompt_ids": ids, "tokens": ANSWER_TOKENS, "seed": seed}
        job |= {"context": self.context, "threads": self.threads, "seconds": self.peer_seconds}
        job["path"] = str(self.ours)
        ours = cap.contest(sys.executable, "powerinfer2", job, self.cap_mib)
        if not with_peer:
            return {"ours": ours}
        # Which of llama.cpp's two kinds of attention is faster varies, so it gets the better.
        job |= {"answer": ours["answer"], "path": str(self.theirs)}
        tries = [
            cap.contest(self.peer.python, "llama.cpp", job | {"flash_attention": on}, self.cap_mib)
            for on in (False, True)
        ]
        theirs = {phase: max(result[phase] for result in tries) for phase in ("prefill", "decode")}
        theirs["peak"] = min(result["peak"] for result in tries)
        return {"ours": ours, "theirs": theirs}

    def speeds(self, count: int) -> list[float]:
        """Of decoding. llama.cpp is slow under a cap, and runs in the first round only."""
        rounds = [self.round(seed, with_peer=seed == 0) for seed in range(count)]
        return [median(own["ours"]["decode"] for own in rounds), rounds[0]["theirs"]["decode"]]

    def limit(self, medium: str) -> float:
        tool = ["cargo", "run", "--quiet", "--release", "--package", "pi2-benches"]
        tool += ["--bin", "limits", "--", medium, str(self.ours), str(self.threads)]
        return float(subprocess.check_output(tool, cwd=HERE))

    def run(self, count: int) -> dict[str, str]:
        """Its row of the table."""
        medium, rounds, limit = "flash" if self.cap_mib else "memory", [], 0.0
        for seed in range(count):
            rounds.append(self.round(seed))
            limit = max(limit, self.limit(medium))

        def middle(side: str, key: str) -> float:
            return median(result[side][key] for result in rounds)

        def pair(key: str, unit: float = 1, digits: int = 1) -> str:
            return " / ".join(f"{middle(side, key) / unit:.{digits}f}" for side in rounds[0])

        per_token = middle("ours", "flash_per_token") or touched_bytes(
            self.ours, self.prompt_tokens
        )
        share = per_token * middle("ours", "decode") / limit
        row = {"model": self.name, "cap": f"{self.cap_mib} MiB" if self.cap_mib else "none"}
        row["prompt"] = str(self.prompt_tokens)
        for phase in ("decode", "prefill"):
            row[f"{phase} tok/s"] = pair(phase)
            row[f"{phase} ratio"] = f"**{middle('ours', phase) / middle('theirs', phase):.2f}**"
        return row | {
            "peak MiB": pair("peak", 2**20, 0),
            "our decode uses": f"{share:.0%} of {medium}'s {limit / 1e9:.1f} GB/s",
            "hit rate": f"{middle('ours', 'hit_rate'):.0%}",
        }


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*REAL, "synthetic"], default=REAL)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=256, help="up to 384")
    parser.add_argument("--publish", action="store_true", help="rewrite the docs' rows and chart")
    parser.add_argument("--reuse", action="store_true", help="keep the last run's .pi2 files")
    parser.add_argument("--only", choices=("ram", "capped", "chart"), help="do one part only")
    arguments = parser.parse_args()

    peer = Peer(HOME)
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

    print("Pairs are powerinfer2 / llama.cpp.\n")
    rows: list[dict[str, str]] = []
    for race in (
        own for own in races if arguments.only in (None, "capped" if own.cap_mib else "ram")
    ):
        rows.append(race.run(arguments.rounds))
        print(*publish.table(rows)[-1 if rows[1:] else 0 :], sep="\n", flush=True)
    if arguments.publish:
        publish.tables(rows)
    if arguments.publish and arguments.only in (None, "chart"):
        for race in (race for race in races if race.name == "moe" and race.cap_mib):
            short = replace(race, prompt_tokens=32, peer_seconds=4)
            caps = (*CHART_CAPS, None)
            publish.chart(
                {mib: replace(short, cap_mib=mib).speeds(arguments.rounds) for mib in caps}
            )


if __name__ == "__main__":
    main()
