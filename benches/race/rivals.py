"""The engines that powerinfer2 races, each with the settings that are worth trying.

llama.cpp is built by `peer.py`. The others are programs that you build, and name by their paths.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cap
from peer import VERSION, Peer

PHASES = ("decode", "prefill")
# llama.cpp stops decoding after this long, at the rate that it has reached.
LLAMA_SECONDS = 4
# What a peer needs beside its weights: the recurrent state, compute buffers, and perhaps Python.
OVERHEAD_BYTES = 768 << 20
# In RAM, llama.cpp may read this much while it is timed, which allows for its own code.
ALLOWED_DISK_BYTES = 16 << 20
# A setting stays in the race while it reaches this share of the best one's speed in some phase.
CONTENDER = 0.93
# A larger file takes minutes to load. It is tried with flash attention only, which does little in
# so large a model at a short context, and ik_llama.cpp does not warm up on a whole batch of it.
LARGE_FILE_BYTES = 2 << 30
Result = dict[str, Any]


@dataclass
class Rival:
    """One engine on one file, under one cap."""

    name: str
    version: str
    cap_mib: int | None
    settings: list[Any]
    run: Callable[[Result, Any], Result]
    """Times a job with one of the `settings`."""

    def best(self, job: Result) -> Result:
        """Each phase's best speed. A setting that is far behind in both is not tried again."""
        tries = [self.run(job, setting) for setting in self.settings]
        best = {phase: max(result[phase] for result in tries) for phase in PHASES}
        self.settings = [
            setting
            for setting, result in zip(self.settings, tries, strict=True)
            if any(result[phase] >= CONTENDER * best[phase] for phase in PHASES)
        ]
        return best


def available_bytes() -> int:
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10


def require_room(gguf: Path) -> None:
    needed, available = gguf.stat().st_size + OVERHEAD_BYTES, available_bytes()
    if available < needed:
        sys.exit(
            f"A peer needs {needed >> 20} MiB to hold {gguf.name}, and {available >> 20} MiB "
            "are available; close other programs, or pass fewer --layers."
        )


def llama_cpp(peer: Peer, gguf: Path, cap_mib: int | None) -> Rival:
    """Under a cap it maps the file, and does not repack it: a second copy would get it killed."""

    def run(job: Result, setting: Result) -> Result:
        if cap_mib is None:
            require_room(gguf)
        job = job | setting | {"path": str(gguf), "seconds": LLAMA_SECONDS}
        result = cap.contest(peer.python, "llama.cpp", job | {"mapped": bool(cap_mib)}, cap_mib)
        if cap_mib is None and result["disk_bytes"] > ALLOWED_DISK_BYTES:
            sys.exit(
                f"llama.cpp read {result['disk_bytes'] >> 20} MiB from the disk while it was "
                "timed, so it was not in RAM; close other programs, or pass fewer --layers."
            )
        return result

    settings = [
        {"repack": repack, "flash_attention": flash_attention}
        for repack in ((False,) if cap_mib else (False, True))
        for flash_attention in _attention_settings(gguf)
    ]
    return Rival("llama.cpp", f"llama-cpp-python {VERSION}", cap_mib, settings, run)


def ik_llama_cpp(program: Path, gguf: Path) -> Rival:
    """`program` is its `llama-cli`. It reads the file into its own memory.

    Its timing includes sampling, so it is greedy. In RAM the tokens make no difference.
    """

    def run(job: Result, flags: list[str]) -> Result:
        require_room(gguf)
        fixed = ("--no-mmap", "--ignore-eos", "--no-escape", "--no-display-prompt")
        flags = flags + ["--warmup-batch"] * (not _is_large(gguf))
        command = [program.absolute(), *_shared_flags(gguf, job), "--temp", "0", *fixed, *flags]
        return _timed(
            command,
            gguf,
            None,
            prefill=r"prompt eval time =.* ([\d.]+) tokens per second",
            decode=r"  eval time =.* ([\d.]+) tokens per second",
        )

    settings = [
        [*repacking, "-fa", "on" if flash_attention else "off"]
        for repacking in ([], ["-rtr"])
        for flash_attention in _attention_settings(gguf)
    ]
    return Rival("ik_llama.cpp", _version(program), None, settings, run)


def big_moe_on_edge(program: Path, gguf: Path, cap_mib: int, cache_mib: int) -> Rival:
    """`program` is its `bmoe-cli`, built with the hook that `--overlap` needs."""

    def run(job: Result, flags: list[str]) -> Result:
        sampling = ("--temp", "1", "--top-k", "0", "--top-p", "1", "--seed", str(job["seed"]))
        streaming = ("--moe-stream", "--overlap", "--cache-mb", str(cache_mib), "--force-cache")
        return _timed(
            [program.absolute(), *_shared_flags(gguf, job), *streaming, *sampling, *flags],
            gguf,
            cap_mib,
            prefill=r"^prefill: .*?\(([\d.]+) tok/s\)",
            decode=r"^generation: .*?\(([\d.]+) tok/s\)",
        )

    return Rival("BigMoeOnEdge", _version(program), cap_mib, [[], ["--predict-prefetch"]], run)


def _is_large(gguf: Path) -> bool:
    return gguf.stat().st_size > LARGE_FILE_BYTES


def _attention_settings(gguf: Path) -> tuple[bool, ...]:
    return (True,) if _is_large(gguf) else (False, True)


def _shared_flags(gguf: Path, job: Result) -> list[str]:
    work = {"-m": gguf, "-p": job["prompt"], "-n": job["tokens"], "-c": job["context"]}
    return [str(word) for pair in (work | {"-t": job["threads"]}).items() for word in pair]


def _timed(command: cap.Command, gguf: Path, cap_mib: int | None, **patterns: str) -> Result:
    """Runs a program from a cold page cache, and finds each phase's speed in what it prints."""
    cap.evict(gguf)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # For its log file.
        output = cap.run(command, "", cap_mib, with_errors=True)
    found = {phase: re.search(pattern, output, re.MULTILINE) for phase, pattern in patterns.items()}
    if missing := [phase for phase, match in found.items() if not match]:
        sys.exit(f"{output[-2000:]}\n{command[0]} printed no speed for {missing[0]}.")
    return {phase: float(match[1]) for phase, match in found.items()}


def _version(program: Path) -> str:
    try:
        done = subprocess.run([program, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Cannot run {program} --version: {error}")
    return (done.stdout + done.stderr).partition("\n")[0].removeprefix("version: ")
