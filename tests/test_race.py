"""The race and its publishing, with made-up results in place of the engines."""

import contextlib
import json
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import cap
import divergence
import evaluation
import flagship
import flagship_weights
import gguf
import headline
import models
import nemotron_weights
import numpy as np
import peer
import publish
import pytest
import quality
import regression
import rivals
import speed
import weights
import zeros
from synthetic import ONES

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
def contests(monkeypatch, tmp_path):
    """Lists the engine and the cap of each run. llama.cpp decodes faster with flash attention, and
    prefills faster repacked."""
    runs = []

    def contest(_, engine, job, mib):
        runs.append((engine, mib))
        if engine == "powerinfer2":
            decode = mib / 10 + job["seed"] if mib else 120
            prefill = 10 * decode
        else:
            best = 0.3 if mib else 80 + job["seed"]
            decode = best * (1 if job["flash_attention"] and not job["repack"] else 0.5)
            prefill = best * (10 if job["flash_attention"] and (job["repack"] or mib) else 5)
        result = {"decode": decode, "prefill": prefill, "peak": (mib or 999) << 20, "disk_bytes": 0}
        return result | {"flash_per_token": 1e7, "hit_rate": 0.5, "answer": [1, 2]}

    (gguf := tmp_path / "theirs.gguf").touch()
    monkeypatch.setattr(cap, "contest", contest)
    monkeypatch.setattr(models, "prompt", lambda _, length, memory=None: ("text", [0] * length))
    monkeypatch.setattr(models.Subject, "converted", lambda *_, **__: Path("ours.pi2"))
    monkeypatch.setattr(peer.Peer, "install", lambda _: None)
    monkeypatch.setattr(peer.Peer, "gguf", lambda *_: gguf)
    monkeypatch.setattr(publish, "commit", lambda: "abc1234")
    monkeypatch.setattr(rivals, "available_bytes", lambda: 1 << 30)
    monkeypatch.setattr(
        speed.Race, "limits", lambda _: {"flash": 1e9, "memory": 1e10, "int8": 1e11}
    )
    monkeypatch.setattr(speed.Race, "settle_the_disk", lambda _: None)
    monkeypatch.setattr(speed.Race, "work", lambda _: {"bytes": 5e7, "products": 1e8})
    monkeypatch.setattr(flagship, "HOME", tmp_path)
    files = flagship.Flagship(40)
    files.cache.mkdir()
    for path in (files.gguf, files.cache / "imported.pi2"):
        path.touch()
    return runs


def program(path, version, output):
    """A stand-in for a peer's program."""
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "{version}" || echo "{output}" >&2\n')
    path.chmod(0o755)
    return str(path)


def test_the_readme_has_the_rows_of_the_benchmarks(pages):
    before = list(map(pages, PAGES))
    headline.write(publish.merge("race", [], headline.RACE_KEY))
    assert list(map(pages, PAGES)) == before


def test_a_capped_row_is_set_beside_llama_cpps_best_in_ram_from_the_same_rounds(pages, contests):
    speed.main(["--publish", "--models", "moe", "--only", "capped"])

    def one_round(in_ram, capped):
        return [
            ("powerinfer2", 400),
            *[("llama.cpp", None)] * in_ram,
            *[("llama.cpp", 400)] * capped,
        ]

    assert contests == one_round(4, 2) + 2 * one_round(2, 1)
    readme, benchmarks = pages("README.md"), pages("docs/benchmarks.md")
    assert (
        "| Granite 1B-A400M | 400 MiB | 41.0 / 410.0 | 0.51x / 0.51x |  | commit abc1234" in readme
    )
    assert "Measured at" not in readme
    assert "| moe | 400 MiB | 256 | llama.cpp, same cap | 41.0 / 0.3 | 140 |" in benchmarks
    assert "| 41% of flash's 1.0 GB/s | 41% of 100 GMAC/s |" in benchmarks
    assert "140x" not in readme


def test_a_whole_run_is_led_by_the_flagship_and_names_its_peers(
    pages, contests, tmp_path, monkeypatch
):
    start_tables("race", "limits", "peers")
    monkeypatch.setattr(cap, "_capped", lambda command, _: contextlib.nullcontext(command))
    times = "main: prompt eval time = 9 ms (1 ms per token, 600.00 tokens per second)\n"
    times += "main:        eval time = 9 ms (2 ms per token, 60.00 tokens per second)"
    rates = "generation: 9 tokens, 1 s/token (4.1 tok/s)\nprefill: 9 tokens, 1 s (41.0 tok/s) | x"
    programs = ["--ik-llama", program(tmp_path / "ik", "version: 7 (f00)", times)]
    programs += ["--big-moe", program(tmp_path / "big", "0.1.2", rates)]
    speed.main(["--publish", "--reuse", "--models", *reversed(headline.NAMES), *programs])
    readme, benchmarks = pages("README.md"), pages("docs/benchmarks.md")
    rows = re.findall(r"^\| (.+?) \| (?:\d+ MiB|none) \|", readme, re.MULTILINE)
    assert list(dict.fromkeys(rows)) == list(headline.NAMES.values())
    assert "**synthetic** \\* | none | 120.0 / 1200.0 | 1.5x / 1.5x | 2.0x / 2.0x |" in readme
    assert "**lossy** and **not like for like**" in readme
    assert "Measured at commit abc1234; 2 threads" in readme
    assert "| BigMoeOnEdge, same cap | 41.0 / 4.1 | 10 | 410.0 / 41.0 | 10 |" in benchmarks
    assert "| ik_llama.cpp | 7 (f00) |\n| BigMoeOnEdge | 0.1.2 |" in benchmarks
    labels = {element.text for element in ElementTree.fromstring(pages("docs/speed.svg"))}
    assert {"powerinfer2 in 4 GiB", "410.6", "ik_llama.cpp in RAM", "60.0"} <= labels


def test_a_peer_that_is_missing_or_prints_no_speed_is_named(contests, tmp_path):
    race = ["--models", "small", "--ik-llama"]
    with pytest.raises(SystemExit, match=r"Cannot run .*absent --version"):
        speed.main([*race, str(tmp_path / "absent")])
    with pytest.raises(SystemExit, match="ik printed no speed for prefill"):
        speed.main([*race, program(tmp_path / "ik", "1", "usage")])


def test_a_llama_cpp_that_is_not_in_ram_is_no_baseline(contests, monkeypatch):
    race, contest = ["--models", "flagship", "--reuse"], cap.contest
    monkeypatch.setattr(cap, "contest", lambda *job: contest(*job) | {"disk_bytes": 100 << 20})
    with pytest.raises(SystemExit, match="read 100 MiB from the disk"):
        speed.main(race)
    monkeypatch.setattr(rivals, "available_bytes", lambda: 1 << 20)
    with pytest.raises(SystemExit, match="1 MiB are available"):
        speed.main(race)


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
    assert imports == [(tmp_path / "theirs.gguf", {"weights": "auto"})]
    assert {mib for _, mib in contests} == {None}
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


def start_tables(*markers):
    """Empties tables in the copy of the benchmarks, or adds them."""
    page = publish.ROOT / publish.BENCHMARKS
    text = page.read_text(encoding="utf-8")
    for marker in markers:
        text = f"<!-- {marker} -->\n\n<!-- end -->\n" + text.replace(f"<!-- {marker} -->", "")
    page.write_text(text, encoding="utf-8")


def values_of(tensor):
    batches = tensor.batches(np.random.default_rng(0))
    data = np.concatenate([batch.view(np.uint8) for batch in batches])
    return gguf.dequantize(data, tensor.kind).reshape(tensor.shape)


@pytest.mark.parametrize("kind", [gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K])
def test_the_flagships_matrices_have_their_gain_and_spare_the_ones(kind):
    values = values_of(flagship_weights.Matrix((2, 2048, 512), kind, 0.35, updates_residual=True))
    assert not values[:, :ONES].any()
    assert values[:, ONES:].any(axis=-1).all()
    assert values[:, ONES:].std() * 512**0.5 == pytest.approx(0.35, rel=0.01)
    assert abs(values.mean()) < 0.005 * values.std()


def test_a_sixth_of_the_flagships_experts_serve_two_thirds_of_the_uses():
    tokens = values_of(flagship_weights.Embeddings((1000, flagship_weights.HIDDEN)))
    assert (tokens[:, :ONES] == 1).all()
    random, shares = np.random.default_rng(0), []
    for _ in range(6):
        (router,) = flagship_weights.Router(layer=0).batches(random)
        uses = np.bincount(np.argsort(tokens @ router.T)[:, -8:].ravel(), minlength=256)
        shares.append(np.sort(uses)[-41:].sum() / uses.sum())
    assert np.mean(shares) == pytest.approx(0.65, abs=0.04)


def test_the_synthetic_nemotron_has_its_share_of_zeros_at_every_depth(tmp_path):
    model = {"vocab": {"a": 0, "b": 1, "ab": 2, "abb": 300}, "merges": ["a b", "ab b"]}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model}))
    nemotron = nemotron_weights.Nemotron(hidden=160, experts=8, vocabulary=256, expert_width=256)
    nemotron.write(tmp_path)
    assert nemotron.zero_shares(tmp_path, list(range(48))) == pytest.approx([0.91] * 2, abs=0.005)
    assert json.loads((tmp_path / "tokenizer.json").read_text())["model"]["merges"] == ["a b"]


def test_skipping_zeros_races_the_conversion_without_it(pages, contests, monkeypatch, tmp_path):
    def convert(_, path, *, weights, skip_zeros):
        path.write_text("30" if skip_zeros else "20")

    @contextlib.contextmanager
    def resident(_, job, mib):
        rate = int(Path(job["path"]).read_text()) / (2 if mib else 1)
        yield lambda _: {"decode": rate, "prefill": 100}

    monkeypatch.setattr(zeros, "HOME", tmp_path)
    monkeypatch.setattr(models.Subject, "checkpoint", lambda _: tmp_path)
    monkeypatch.setattr(zeros.Nemotron, "zero_shares", lambda *_: [0.9, 0.92])
    monkeypatch.setattr(zeros.powerinfer2, "convert", convert)
    monkeypatch.setattr(cap, "resident", resident)
    start_tables("zeros")
    zeros.main(["--publish", "--cap", "300"])
    for row in ("none | 128 | 30.0 / 20.0 | 1.50", "300 MiB | 128 | 15.0 / 10.0 | 1.50"):
        assert re.search(rf"{re.escape(row)} .* 91\.0% ", pages("docs/benchmarks.md"))
