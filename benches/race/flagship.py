"""Writes the synthetic flagship, and times its first use under a memory cap.

At full size this needs 42 GiB of disk.
"""

import argparse
import json
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import cap
import flagship_weights
import publish
from imports import TIMED_IMPORT
from models import HOME
from peer import Peer

CAP_MIB = 4096
# Random weights never end an answer, so `run` is given a length, and no other flag.
RUN_ARGUMENTS = ("Why is the sky blue?", "--max-tokens", "32")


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

    def write(self, peer: Peer) -> None:
        """Writes the GGUF file, unless it exists. Its vocabulary comes from llama.cpp's source."""
        peer.install()
        if not self.gguf.exists():
            flagship_weights.write(self.gguf, self.layers, peer)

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


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=flagship_weights.LAYERS)
    parser.add_argument("--cap", type=int, default=CAP_MIB, help="MiB")
    parser.add_argument("--publish", action="store_true", help="rewrite the docs' row")
    arguments = parser.parse_args(command_line)
    flagship, peer = Flagship(arguments.layers), Peer(HOME)
    flagship.write(peer)
    rows = [flagship.first_use(arguments.cap) | {"machine": publish.machine(peer.threads)}]
    print(*publish.table(rows), sep="\n")
    if arguments.publish:
        publish.merge("flagship-import", rows, key=("model", "cap"))


if __name__ == "__main__":
    main()
