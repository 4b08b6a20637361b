"""Runs models in so little memory that attention and the head stream from flash too.

It checks that the tokens are those of ample memory, and compares the rate of reading in decode with
the disk's measured bandwidth. Run `flagship.py` first, for the synthetic flagship.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import cap
import flagship_weights
import models
import publish
from flagship import Flagship
from rivals import Result

PROMPT = "The history of the railways begins long before the steam engine, when"


@dataclass(frozen=True)
class Setting:
    """`None` leaves a value to the engine, or the process without a cap."""

    memory_mib: int | None = None
    cap_mib: int | None = None
    context: int | None = None


SETTINGS = {"dense": Setting(memory_mib=200, context=512), "flagship": Setting(cap_mib=768)}


def model_file(name: str, layers: int) -> Path:
    if name != "flagship":
        return models.SUBJECTS[name].converted(reuse=True)
    if (path := Flagship(layers).imported()) is None:
        sys.exit(f"Import the flagship first: flagship.py --layers {layers}")
    return path


def disk_bandwidth(path: Path) -> float:
    """Bytes a second at the best request size, as the planner's probe measures it now."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "device.json")
        command = [sys.executable, "-m", "powerinfer2", "plan", path, "--remeasure", "--json"]
        subprocess.run([*command, "--save-device", saved], check=True, stdout=subprocess.DEVNULL)
        classes = json.loads(saved.read_text())["classes"]
    return max(read["bandwidth"] for cores in classes for read in cores["reads"])


def answer(path: Path, setting: Setting, work: Result) -> Result:
    memory = None if setting.memory_mib is None else setting.memory_mib << 20
    job = work | {"path": str(path), "context": setting.context, "loading": {"memory": memory}}
    return cap.contest(sys.executable, "powerinfer2", job, setting.cap_mib)


def measure(path: Path, setting: Setting, ample: Setting, work: Result, rounds: int) -> publish.Row:
    def spelled(mib: int | None) -> str:
        return "none" if mib is None else f"{mib} MiB"

    def middle(key: str) -> float:
        return median(result[key] for result in results)

    bandwidth, expected = disk_bandwidth(path), answer(path, ample, work)["answer"]
    results = [answer(path, setting, work) for _ in range(rounds)]
    rate = median(result["decode"] * result["flash_per_token"] for result in results)
    return {
        "`memory`": spelled(setting.memory_mib),
        "cap": spelled(setting.cap_mib),
        "context": str(setting.context or "default"),
        "same tokens": "yes" if all(own["answer"] == expected for own in results) else "NO",
        "decode tok/s": f"{middle('decode'):.2f}",
        "MiB read per token": f"{middle('flash_per_token') / 2**20:.0f}",
        "disk MiB/s": f"{bandwidth / 2**20:.0f}",
        "share of the disk": f"{rate / bandwidth:.0%}",
        "peak MiB, with Python": f"{middle('peak') / 2**20:.0f}",
    }


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*models.SUBJECTS, "flagship"]
    parser.add_argument("--models", nargs="+", choices=names, default=list(SETTINGS))
    parser.add_argument("--memory", type=int, help="MiB (default: 200 for dense)")
    parser.add_argument("--cap", type=int, help="MiB (default: 768 for the flagship)")
    parser.add_argument("--context", type=int, help="tokens (default: 512 for dense)")
    parser.add_argument("--ample", type=int, help="MiB for the expected tokens (default: all)")
    parser.add_argument("--layers", type=int, default=flagship_weights.LAYERS, help="flagship's")
    parser.add_argument("--tokens", type=int, default=16, help="the answer's length")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--threads", type=int, help="default: the planner chooses")
    arguments = parser.parse_args(command_line)

    work = {"prompt": PROMPT, "tokens": arguments.tokens, "threads": arguments.threads, "seed": 0}
    rows = []
    for name in arguments.models:
        setting = SETTINGS.get(name, Setting())
        if arguments.memory or arguments.cap:
            setting = replace(setting, memory_mib=arguments.memory, cap_mib=arguments.cap)
        setting = replace(setting, context=arguments.context or setting.context)
        ample = Setting(memory_mib=arguments.ample, context=setting.context)
        row = measure(model_file(name, arguments.layers), setting, ample, work, arguments.rounds)
        rows.append({"model": name} | row)
        publish.print_last(rows)
    if any(row["same tokens"] != "yes" for row in rows):
        sys.exit("The tokens differ from those of ample memory.")


if __name__ == "__main__":
    main()
