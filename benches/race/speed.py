"""Races powerinfer2 against a natively built llama.cpp, in RAM and under a memory cap."""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import cap
from models import HOME, REAL, SUBJECTS
from peer import Peer

import powerinfer2

HERE = Path(__file__).parent
CONTEXT, ANSWER_TOKENS = 512, 128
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

    def round(self, seed: int) -> Result:
        with powerinfer2.load(self.ours, context=CONTEXT) as model:
            ids = model.tokenize((HERE / "prompt.txt").read_text())[: self.prompt_tokens]
            prompt = model.detokenize(ids)
            assert model.tokenize(prompt) == ids
        job = {"prompt": prompt, "prompt_ids": ids, "tokens": ANSWER_TOKENS, "seed": seed}
        ours = self._run(sys.executable, "powerinfer2", self.ours, job)
        # Which of llama.cpp's two kinds of attention is faster varies, so it gets the better.
        job["answer"] = ours["answer"]
        tries = [
            self._run(self.peer.python, "llama.cpp", self.theirs, job | {"flash_attention": flash})
            for flash in (False, True)
        ]
        theirs = {phase: max(result[phase] for result in tries) for phase in ("prefill", "decode")}
        theirs["peak"] = min(result["peak"] for result in tries)
        tool = ["cargo", "run", "--quiet", "--release", "--package", "pi2-benches"]
        tool += ["--bin", "limits", "--"]
        limits = subprocess.check_output([*tool, self.ours, str(self.threads)], cwd=HERE)
        return {"ours": ours, "theirs": theirs, "limits": json.loads(limits)}

    def _run(self, python: str | Path, engine: str, path: Path, job: Result) -> Result:
        cap.evict(path)
        setting = {"context": CONTEXT, "threads": self.threads, "warm_up": self.cap_mib is None}
        request = json.dumps(job | setting | {"path": str(path)})
        return json.loads(cap.run([python, HERE / "contestant.py", engine], request, self.cap_mib))

    def row(self, rounds: list[Result]) -> list[str]:
        def middle(side: str, key: str) -> float:
            return median(result[side][key] for result in rounds)

        cells = [self.name, f"{self.cap_mib} MiB" if self.cap_mib else "none"]
        for phase in ("decode", "prefill"):
            ours, theirs = middle("ours", phase), middle("theirs", phase)
            cells += [f"{ours:.1f} / {theirs:.1f}", f"**{ours / theirs:.2f}**"]
        cells.append(
            f"{middle('ours', 'peak') / 2**20:.0f} / {middle('theirs', 'peak') / 2**20:.0f}"
        )
        streamed = middle("ours", "flash_per_token")
        medium, per_token = (
            ("flash", streamed)
            if streamed
            else ("memory", touched_bytes(self.ours, self.prompt_tokens))
        )
        limit = max(result["limits"][medium] for result in rounds)
        share = per_token * middle("ours", "decode") / limit
        cells.append(f"{share:.0%} of {medium}'s {limit / 1e9:.1f} GB/s")
        return [*cells, f"{middle('ours', 'hit_rate'):.0%}"]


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
    parser.add_argument("--prompt-tokens", type=int, default=256, help="up to 256")
    parser.add_argument("--reuse", action="store_true", help="keep the last run's .pi2 files")
    parser.add_argument("--no-cap", action="store_true", help="race in RAM only")
    arguments = parser.parse_args()

    peer = Peer(HOME)
    peer.install()
    races = []
    for name in arguments.models:
        subject = SUBJECTS[name]
        ours = subject.converted(reuse=arguments.reuse)
        theirs = peer.gguf(name, subject.for_peer(), "Q4_0")
        caps = [None] if arguments.no_cap else dict.fromkeys([None, subject.cap_mib])
        races += [
            Race(name, mib, ours, theirs, peer, arguments.threads, arguments.prompt_tokens)
            for mib in caps
        ]

    print("Pairs are powerinfer2 / llama.cpp.\n")
    titles = ["model", "cap", "decode tok/s", "ratio", "prefill tok/s", "ratio", "peak MiB"]
    titles += ["our decode uses", "hit rate"]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|", flush=True)
    for race in races:
        rounds = [race.round(seed) for seed in range(arguments.rounds)]
        print("|", " | ".join(race.row(rounds)), "|", flush=True)


if __name__ == "__main__":
    main()
