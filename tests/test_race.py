"""The race and its publishing, with made-up results in place of the engines."""

import contextlib
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import cap
import divergence
import evaluation
import models
import numpy as np
import peer
import publish
import pytest
import quality
import regression
import speed
import weights

PAGES = ("README.md", "docs/benchmarks.md", "docs/speed.svg")


@pytest.fixture
def pages(tmp_path, monkeypatch):
    """Reads a page from the copy that publishing rewrites."""
    (tmp_path / "docs").mkdir()
    for page in PAGES:
        shutil.copy(publish.ROOT / page, tmp_path / page)
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    return lambda page: (tmp_path / page).read_text(encoding="utf-8")


@pytest.fixture
def contests(monkeypatch):
    """Lists the engine and the cap of each run. llama.cpp gains from flash attention."""
    runs = []

    def contest(_, engine, job, mib):
        runs.append((engine, mib))
        if engine == "powerinfer2":
            decode = mib / 10 + job["seed"] if mib else 120
        else:
            decode = (0.3 if mib else 80 + job["seed"]) * (1 if job["flash_attention"] else 0.5)
        result = {"decode": decode, "prefill": 10 * decode, "peak": (mib or 999) << 20}
        return result | {"flash_per_token": 1e7, "hit_rate": 0.5, "answer": [1, 2]}

    monkeypatch.setattr(cap, "contest", contest)
    monkeypatch.setattr(models, "prompt", lambda _, length: ("text", [0] * length))
    monkeypatch.setattr(models.Subject, "converted", lambda *_, **__: Path("ours.pi2"))
    monkeypatch.setattr(peer.Peer, "install", lambda _: None)
    monkeypatch.setattr(peer.Peer, "gguf", lambda *_: Path("theirs.gguf"))
    monkeypatch.setattr(speed.Race, "limit", lambda *_: 1e9)
    return runs


def test_the_readme_has_the_rows_of_the_benchmarks(pages):
    before = list(map(pages, PAGES))
    publish.tables([])
    assert list(map(pages, PAGES)) == before


def test_a_capped_row_is_set_beside_llama_cpp_in_ram_from_the_same_rounds(pages, contests):
    speed.main(["--publish", "--models", "moe", "--only", "capped"])
    one_round = [("powerinfer2", 400), *[("llama.cpp", None)] * 2, *[("llama.cpp", 400)] * 2]
    assert contests == 3 * one_round
    readme, benchmarks = pages("README.md"), pages("docs/benchmarks.md")
    assert "| Granite 1B-A400M | 400 MiB | 41.0 / 81.0 | 0.51x | 410.0 / 810.0 | 0.51x |" in readme
    assert "context is 512 tokens" in readme
    assert "| moe | 400 MiB | 512 | 256 | 41.0 / 0.3 | 140 |" in benchmarks
    assert "/ 0.3 " not in readme


def test_a_whole_run_replaces_its_rows_and_the_chart(pages, contests):
    before = pages("docs/benchmarks.md")
    speed.main(["--publish", "--models", "small", "moe", "dense", "synthetic", "--threads", "7"])
    readme, chart = pages("README.md"), ElementTree.fromstring(pages("docs/speed.svg"))
    assert pages("docs/benchmarks.md").count("\n") == before.count("\n")
    assert len(re.findall(r"^\| Synthetic sparse 7B † \|", readme, re.MULTILINE)) == 2
    assert "**lossy** and **not like for like**" in readme
    assert "‡" not in readme
    assert "Machine: 7 threads" in readme
    labels = {element.text for element in chart}
    assert {"31", "91", "120", "llama.cpp with all the memory it wants: 81"} <= labels


def test_rows_from_two_machines_each_name_theirs(pages, contests):
    speed.main(["--publish", "--models", "small", "--threads", "7"])
    assert "Machine:" not in pages("README.md")
    assert re.search(r"^\| SmolLM2 135M \|.*\| 7 threads, ", pages("README.md"), re.MULTILINE)


def test_ratios_have_two_significant_digits():
    ratios = (0.0449, 0.5, 0.996, 2.004, 9.96, 29.76, 136.7)
    assert " ".join(map(publish.two_digits, ratios)) == "0.045 0.50 1.0 2.0 10 30 140"


def test_kl_is_measured_from_the_exact_distribution():
    exact, rough = np.log([[0.5, 0.5], [0.2, 0.8]]), np.log([[0.9, 0.1], [0.2, 0.8]]) + 700
    expected = (0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)) / 2
    assert divergence.divergence(exact, rough) == pytest.approx(expected)


def test_a_quality_row_replaces_its_own_and_is_drawn(pages, contests, monkeypatch):
    class MadeUpEvaluation(SimpleNamespace):
        def of_ours(self, _):
            return evaluation.Score(600 << 20, {"prose": 0.01, "code": 0.02, "chat": 0.03})

        def of_llama_cpp(self, _):
            return evaluation.Score(640 << 20, {"prose": 0.04, "code": 0.02, "chat": 0.06})

    monkeypatch.setattr(
        quality,
        "Evaluation",
        lambda subject, peer, *_: MadeUpEvaluation(subject=subject, peer=peer),
    )
    for _ in range(2):
        quality.main(["prose.txt", "--weights", "q3", "--publish"])
    (row,) = re.findall(r"^\| moe \| q3 \| Q3_K_M-tuned .*", pages("docs/benchmarks.md"), re.M)
    assert row.endswith(
        "| 600 / 640 | 0.938 | 0.0100 / 0.0400 | 0.0200 / 0.0200 | 0.0300 / 0.0600 | 0.50 |"
    )
    chart = ElementTree.fromstring(pages("docs/quality.svg"))
    # Each panel has its own ticks, and moe's panel comes first.
    heights = {element.text: int(element.get("y", 0)) for element in reversed(chart)}
    assert heights["q3"] == heights["0.02"]


def test_an_import_races_llama_cpp_on_its_own_source(pages, contests, monkeypatch, tmp_path):
    imports = []
    monkeypatch.setattr(weights, "HOME", tmp_path)
    monkeypatch.setattr(
        weights.powerinfer2, "convert", lambda gguf, _, **options: imports.append((gguf, options))
    )
    weights.main(["imported", "--models", "moe", "--publish"])
    assert imports == [(Path("theirs.gguf"), {"weights": "auto"})]
    assert contests == 3 * [("powerinfer2", None), *[("llama.cpp", None)] * 2]
    assert "| moe | Q4_K_M-imatrix | 120.0 / 81.0 | 1.48 |" in pages("docs/benchmarks.md")


def test_q3_and_q4_run_under_the_same_cap(pages, contests):
    weights.main(["capped", "--publish"])
    assert contests == 6 * [("powerinfer2", 400)]
    for kind in ("q4", "q3"):
        assert f"| moe | 400 MiB | {kind} | 41.0 | 410.0 | 50% | 10 |" in pages(
            "docs/benchmarks.md"
        )


def test_bursts_are_paired_whichever_side_goes_first(contests, monkeypatch):
    """The machine's speed doubles from one pair to the next, and "this" is always 10% faster."""
    turns = []

    @contextlib.contextmanager
    def resident(python, *_):
        def burst(job):
            turns.append(python.name)
            rate = 2 ** job["seed"] * (1.1 if python.name == "this" else 1)
            return {"decode": rate, "prefill": rate, "answer": [job["seed"]]}

        yield burst

    monkeypatch.setattr(cap, "resident", resident)
    sides = [regression.Side(Path(name), Path("model.pi2")) for name in ("this", "other")]
    row = regression.compare(regression.Work("moe", 400, bursts=2), sides, rounds=2, threads=2)
    assert turns == 2 * ["this", "other", "other", "this"]
    assert (row["decode ratio"], row["answers"]) == ("1.10 (1.10 to 1.10)", "equal")
