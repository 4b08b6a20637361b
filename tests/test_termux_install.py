"""An environment with only the dependencies that pip picks on Termux."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fake_hub import Cut, Hub
from packaging.requirements import Requirement

import powerinfer2

TERMUX = {"sys_platform": "android", "platform_system": "Android", "platform_machine": "aarch64"}
PROGRAM = """
import importlib.util, powerinfer2
assert not any(map(importlib.util.find_spec, ["z3", "hf_xet"]))
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
estimate = powerinfer2.make_plan(name, weights="q8", memory="150MiB", context=256)
assert estimate.model_checksum is None
path = powerinfer2.convert(name, weights="q8")
model = powerinfer2.load(path, plan=powerinfer2.make_plan(path, memory="150MiB", context=256))
answer = model.chat([{"role": "user", "content": "What is the capital of France?"}])
assert model.runtime.reader in ("aio", "pread") and answer.stats.flash_bytes > 0
print(answer)
"""


def requirements():
    listed = map(Requirement, importlib.metadata.requires("powerinfer2"))
    return [f"{r.name}{r.specifier}" for r in listed if not r.marker or r.marker.evaluate(TERMUX)]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    packages = tmp_path_factory.mktemp("packages")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", packages]
    done = subprocess.run([*pip, *requirements()], capture_output=True, text=True)
    if done.returncode and not os.environ.get("CI"):
        pytest.skip(f"the dependencies cannot be fetched: {done.stderr[-200:]}")
    assert done.returncode == 0, done.stderr
    shutil.copytree(Path(powerinfer2.__file__).parent, packages / "powerinfer2")
    return packages


def run(program, packages, tmp_path, environment):
    environment |= {
        "PYTHONPATH": str(packages),
        "TERMUX_VERSION": "0.118",
        "POWERINFER2_SOLVER": "",
    }
    environment |= {name: str(tmp_path / name) for name in ("HF_HUB_CACHE", "POWERINFER2_CACHE")}
    done = subprocess.run(
        [sys.executable, "-S", "-c", program],  # Without site-packages.
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_downloading_converting_planning_and_generating(packages, tmp_path):
    assert "Paris" in run(PROGRAM, packages, tmp_path, {})


def test_its_hub_client_resumes_a_download(packages, folder, tmp_path):
    with Hub(folder) as hub:
        hub.faults["model.safetensors"] = [Cut(1 << 16), 403, Cut(1 << 16)]
        program = "import powerinfer2; powerinfer2.convert('owner/name')"
        run(program, packages, tmp_path, hub.environment(tmp_path))
    assert hub.starts("model.safetensors") == [0, 1 << 16, 2 << 16]
    assert hub.tokens == {"hub": {"Bearer hf_test"}, "storage": {None}}
