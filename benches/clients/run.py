"""Runs the recipes of docs/clients.md against `powerinfer2 serve`, and prints a table of results.

The first run installs the clients under ~/.cache. The scripted model always behaves, so a failure
with it is a fault of protocol, and fails this script. A real model may also just answer badly.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "race"))
sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
import publish
import recipes
from models import HOME, SUBJECTS
from served import serving

import powerinfer2

ROOT = Path(__file__).resolve().parents[2]
CLIENTS_HOME = HOME / "clients"
PACKAGES = [
    *("openai", "anthropic", "openai-agents", "pydantic-ai-slim[openai]"),
    *("langchain", "langchain-openai", "lm-eval[api]", "transformers"),
]
# The clients inherit no variable, and so no key, proxy or address of a tracing service.
ENVIRONMENT = {
    "PATH": f"{CLIENTS_HOME / 'bin'}{os.pathsep}{os.defpath}",
    **dict.fromkeys(("DO_NOT_TRACK", "OPENAI_AGENTS_DISABLE_TRACING"), "1"),
    **dict.fromkeys(("PYDANTIC_AI_NO_VERSION_CHECK", "PYDANTIC_AI_NO_BANNER"), "1"),
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    **dict.fromkeys(("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"), "false"),
    **dict.fromkeys(("LOGFIRE_SEND_TO_LOGFIRE", "ANTHROPIC_OPEN_TELEMETRY"), "false"),
    "OTEL_SDK_DISABLED": "true",
}
CONTEXT = 2048
# The harness and `Model.score` add up log-probabilities in different precisions.
SCORE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Served:
    name: str
    path: Path
    tokenizer_folder: Path

    @property
    def is_scripted(self) -> bool:
        return self.name == "scripted"


def install() -> None:
    if not (marker := HOME / "installed-clients").exists():
        print("Installing the clients; this takes some minutes.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", CLIENTS_HOME], check=True)
        pip = [CLIENTS_HOME / "bin/pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, *PACKAGES], check=True)
        marker.touch()


def run_client(command: list[str], home: Path) -> str:
    environment = ENVIRONMENT | {"HOME": str(home)}
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def judge_loop(trial: dict[str, Any], model: Served) -> str:
    if "error" in trial:
        return str(trial["error"])
    if not trial["cities"]:
        return "no call"
    if model.is_scripted:
        is_right = trial == {"cities": recipes.CITIES, "result": recipes.ANSWER}
    else:
        is_right = "Oslo" in trial["cities"][0] and "21" in trial["result"]
    return "ok" if is_right else "wrong answer"


def judge_place(trial: dict[str, Any]) -> str:
    return str(trial.get("error", "ok" if trial.get("result") == recipes.PLACE else "wrong answer"))


def client_rows(model: Served, port: int, home: Path) -> list[publish.Row]:
    output, rows = run_client(["python", "benches/clients/trials.py", str(port)], home), []
    print(output, end="", file=sys.stderr)
    for report in map(json.loads, output.splitlines()):
        loops = (judge_loop(trial, model) for trial in report["loops"])
        row = {"client": report["client"], "version": report["version"]}
        row[f"{model.name}: tool loop"] = " / ".join(loops)
        row[f"{model.name}: structured"] = " / ".join(map(judge_place, report["places"]))
        rows.append(row)
    return rows


def run_harness(model: Served, port: int, home: Path) -> None:
    """Runs the page's own command. It leaves its results under `home`."""
    page = (ROOT / "docs/clients.md").read_text(encoding="utf-8")
    command = re.findall(r"^lm_eval .*?(?=\n```)", page, re.S | re.M)[0]
    command = re.sub(r",model=\S+", ',model="$1"', command.replace(":8000", f":{port}"))
    command += ' --log_samples --output_path "$HOME/results" >&2'
    run_client(["sh", "-c", command, "sh", str(model.tokenizer_folder)], home)


def harness_row(model: Served, home: Path) -> publish.Row:
    """Compares each log-likelihood that the harness has logged with `Model.score`."""
    results = json.loads(next(home.glob("results/*/results_*.json")).read_text(encoding="utf-8"))
    samples = next(home.glob("results/*/samples_*.jsonl")).read_text(encoding="utf-8").splitlines()
    differences = []
    with powerinfer2.load(model.path, context=CONTEXT) as loaded:
        for sample in map(json.loads, samples):
            requests = zip(sample["arguments"].values(), sample["filtered_resps"], strict=True)
            for request, (logged, _is_greedy) in requests:
                [score] = loaded.score(request["arg_0"], [request["arg_1"]])
                differences.append(abs(score - float(logged)))
    right = sum(json.loads(sample)["acc"] for sample in samples)
    return {
        "model": model.name,
        "lm-eval": results["lm_eval_version"],
        "right answers": f"{right:.0f} of {len(samples)}",
        "log-likelihoods": str(len(differences)),
        "largest difference from `Model.score`": f"{max(differences):.1e}",
        "agrees": "ok" if max(differences) <= SCORE_TOLERANCE else "no",
    }


def prepare(name: str, home: Path) -> Served:
    if name == "scripted":
        return Served(name, recipes.convert(home / "model"), home / "model")
    return Served(name, SUBJECTS[name].converted(reuse=True), SUBJECTS[name].checkpoint())


def main() -> None:
    names = ["scripted", "moe"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    install()
    clients: dict[str, publish.Row] = {}
    scores = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            model = prepare(name, home := Path(folder))
            flags = ["--context", str(CONTEXT), "--max-tokens", "256"]
            with serving(model.path, flags, None, time.monotonic() + 120) as server:
                for row in client_rows(model, server.port, home):
                    clients.setdefault(row["client"], {}).update(row)
                run_harness(model, server.port, home)
            scores.append(harness_row(model, home))
    print(*publish.table([*clients.values()]), "", *publish.table(scores), sep="\n")
    scripted = {row[key] for row in clients.values() for key in row if key.startswith("scripted")}
    if scripted - {"ok / ok"} or any(row["agrees"] != "ok" for row in scores):
        sys.exit("A client failed with the scripted model, or the harness's scores differ.")


if __name__ == "__main__":
    main()
