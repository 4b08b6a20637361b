"""Races powerinfer2 against llama.cpp and other peers, in RAM and under memory caps.

Each round runs every engine in turn, and measures the hardware's limits beside our first run.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

import cap
import flagship_weights
import headline
import models
import publish
import rivals
from flagship import CAP_MIB, Flagship
from models import HOME, REAL, SUBJECTS
from peer import Peer
from rivals import PHASES, Result, Rival

from powerinfer2 import _core
from powerinfer2._planning.limits import Limits

HERE = Path(__file__).parent
OURS = "powerinfer2"
ANSWER_TOKENS = 128
FLAGSHIP_CAPS = (2048, 4096)
# The expert cache that BigMoeOnEdge gets under each cap, in MiB. It needs the rest of the cap.
BIG_MOE_CACHES = {"moe": {400: 240}}


class Side(NamedTuple):
    engine: str
    cap_mib: int | None


@dataclass
class Race:
    """One model, under each of our caps, against some rivals."""

    name: str
    ours: Path
    caps: list[int | None]
    rivals: list[Rival]
    threads: int
    prompt_tokens: int = 256
    answer_tokens: int = ANSWER_TOKENS
    context: int = 512

    def round(
        self, seed: int, after_our_first: Callable[[], None] = lambda: None
    ) -> dict[Side, Result]:
        memory = min(filter(None, self.caps), default=None)
        prompt, ids = models.prompt(self.ours, self.prompt_tokens, memory and memory << 20)
        job = {"prompt": prompt, "prompt_ids": ids, "tokens": self.answer_tokens, "seed": seed}
        job |= {"context": self.context, "threads": self.threads, "path": str(self.ours)}
        results: dict[Side, Result] = {}

        def note(side: Side, result: Result) -> None:
            results[side] = result
            speeds = ", ".join(f"{phase} {result[phase]:.1f}" for phase in PHASES)
            print(f"{self.name}, {side.engine}, {spell(side.cap_mib)}: {speeds}", file=sys.stderr)

        if memory:
            self.settle_the_disk()
        for mib in self.caps:
            note(Side(OURS, mib), cap.contest(sys.executable, OURS, job, mib))
            if mib == self.caps[0]:
                after_our_first()
        job["answer"] = results[Side(OURS, self.caps[0])]["answer"]
        for rival in self.rivals:
            note(Side(rival.name, rival.cap_mib), rival.best(job))
        return results

    def settle_the_disk(self) -> None:
        """After peers have held many GiB, a virtual disk serves one pass over a file slowly."""
        cap.run([sys.executable, "-m", "powerinfer2", "verify", self.ours], "", None)

    def limits(self) -> Result:
        tool = ["cargo", "run", "--quiet", "--release", "--package", "pi2-benches"]
        tool += ["--bin", "limits", "--", str(self.ours), str(self.threads)]
        return json.loads(subprocess.check_output(tool, cwd=HERE))

    def work(self) -> Result:
        """What the planner counts for a token of each phase."""
        limits = Limits(memory=1 << 60, context=self.context)
        costs = _core.ModelCosts(_core.ModelFacts.read(self.ours, None), limits, self.threads)
        position = self.prompt_tokens + self.answer_tokens // 2
        return {"bytes": costs.step_bytes(position), "products": costs.prefill_products}

    def run(self, count: int) -> dict[str, list[publish.Row]]:
        """The new rows of each table, by its marker."""
        rounds, all_limits = [], []
        for seed in range(count):
            # A virtual machine is slow for a while after a peer has freed many GiB.
            rounds.append(
                self.round(seed, after_our_first=lambda: all_limits.append(self.limits()))
            )
        middle = {side: medians([results[side] for results in rounds]) for side in rounds[0]}
        limits, work = medians(all_limits), self.work()
        origin = {"commit": publish.commit(), "machine": publish.machine(self.threads)}
        tables = {"race": [], "limits": []}
        for mib in self.caps:
            ours = middle[Side(OURS, mib)]
            row = {"model": self.name, "cap": spell(mib), "prompt": str(self.prompt_tokens)}
            tables["limits"].append(row | usage(ours, work, limits, is_capped=bool(mib)) | origin)
            for rival in (rival for rival in self.rivals if rival.cap_mib in (None, mib)):
                against = f"{rival.name}{', same cap' if rival.cap_mib else ' in RAM'}"
                speeds = compared(ours, middle[Side(rival.name, rival.cap_mib)])
                tables["race"].append(row | {"against": against} | speeds | origin)
        return tables | {
            "peers": [{"peer": own.name, "version": own.version} for own in self.rivals]
        }


def spell(cap_mib: int | None) -> str:
    return f"{cap_mib} MiB" if cap_mib else "none"


def medians(results: list[Result]) -> Result:
    return {key: median(own[key] for own in results) for key in results[0] if key != "answer"}


def compared(ours: Result, theirs: Result) -> publish.Row:
    row = {}
    for phase in PHASES:
        row[f"{phase} tok/s"] = f"{ours[phase]:.1f} / {theirs[phase]:.1f}"
        row[f"{phase} ratio"] = publish.two_digits(ours[phase] / theirs[phase])
    return row


def usage(ours: Result, work: Result, limits: Result, *, is_capped: bool) -> publish.Row:
    medium = "flash" if is_capped else "memory"
    read = ours["decode"] * (ours["flash_per_token"] if is_capped else work["bytes"])
    products = ours["prefill"] * work["products"]
    return {
        "peak MiB": f"{ours['peak'] / 2**20:.0f}",
        "hit rate": f"{ours['hit_rate']:.0%}",
        "MiB read per token": f"{ours['flash_per_token'] / 2**20:.0f}",
        "decode uses": f"{read / limits[medium]:.0%} of {medium}'s {limits[medium] / 1e9:.1f} GB/s",
        "prefill uses": f"{products / limits['int8']:.0%} of {limits['int8'] / 1e9:.0f} GMAC/s",
    }


def race_of(name: str, peer: Peer, arguments: argparse.Namespace) -> Race:
    """Converts what is missing. Every peer gets the same GGUF file."""
    if name == "flagship":
        flagship = Flagship(arguments.layers)
        flagship.write(peer)
        if not (arguments.reuse and flagship.imported()):
            flagship.first_use(CAP_MIB)
        ours, theirs, caps = flagship.imported(), flagship.gguf, [*FLAGSHIP_CAPS]
    else:
        subject = SUBJECTS[name]
        ours = subject.converted(reuse=arguments.reuse)
        theirs = peer.gguf(name, subject.for_peer, "Q4_0")
        caps = [subject.cap_mib] if subject.cap_mib else []
    caps = caps * (arguments.only != "ram") + [None] * (arguments.only != "capped")

    field = [rivals.llama_cpp(peer, theirs, None)]
    if arguments.ik_llama:
        field.append(rivals.ik_llama_cpp(arguments.ik_llama, theirs))
    for mib in filter(None, caps):
        # The larger models would thrash for many minutes.
        if name in REAL:
            field.append(rivals.llama_cpp(peer, theirs, mib))
        if arguments.big_moe and (cache_mib := BIG_MOE_CACHES.get(name, {}).get(mib)):
            field.append(rivals.big_moe_on_edge(arguments.big_moe, theirs, mib, cache_mib))
    answer_tokens = ANSWER_TOKENS if name in REAL else ANSWER_TOKENS // 2
    context = 1 << (arguments.prompt_tokens + answer_tokens).bit_length()
    return Race(
        name, ours, caps, field, peer.threads, arguments.prompt_tokens, answer_tokens, context
    )


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=headline.NAMES, default=REAL)
    parser.add_argument("--ik-llama", type=Path, metavar="PROGRAM", help="ik_llama.cpp's llama-cli")
    parser.add_argument("--big-moe", type=Path, metavar="PROGRAM", help="BigMoeOnEdge's bmoe-cli")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--layers", type=int, default=flagship_weights.LAYERS, help="flagship's")
    parser.add_argument("--publish", action="store_true", help="rewrite the docs' rows and chart")
    parser.add_argument("--reuse", action="store_true", help="keep the last run's .pi2 files")
    parser.add_argument("--only", choices=("ram", "capped"), help="leave out our other runs")
    arguments = parser.parse_args(command_line)
    if arguments.publish and arguments.layers != flagship_weights.LAYERS:
        parser.error("only the flagship at its full size is published; leave out --layers")

    peer = Peer(HOME, arguments.threads)
    peer.install()
    races = [race_of(name, peer, arguments) for name in arguments.models]
    print("Pairs are powerinfer2 / the peer.\n")
    for race in (race for race in races if race.caps):
        tables = race.run(arguments.rounds)
        for rows in tables.values():
            print(*publish.table(rows), "", sep="\n", flush=True)
        if arguments.publish:  # At once, so that a later failure loses no row.
            publish.merge("peers", tables["peers"], key=("peer",))
            publish.merge("limits", tables["limits"], key=("model", "cap", "prompt"))
            headline.write(publish.merge("race", tables["race"], key=headline.RACE_KEY))


if __name__ == "__main__":
    main()
