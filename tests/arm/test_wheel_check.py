"""The release workflow's check of an Android wheel, on libraries linked to pass or fail."""

import subprocess
import zipfile

import pytest
from check_android_wheel import complaints

NAME = "powerinfer2-0.1.0-cp314-cp314-android_24_arm64_v8a.whl"
LINKED = ("libpython3.14.so", "libc.so")


@pytest.fixture
def wheel(tmp_path):
    def link(output, *flags):
        command = ["aarch64-linux-gnu-gcc", "-shared", "-nostdlib", "-o", output, *flags]
        subprocess.run([*command, "-xc", "-"], input=b"int f;", cwd=tmp_path, check=True)

    def make(name=NAME, page=16384, libraries=LINKED):
        for library in libraries:
            link(library)
        link("core", f"-Wl,-z,max-page-size={page},--no-as-needed", *libraries)
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.write(tmp_path / "core", "powerinfer2/_core.so")
        return tmp_path / name

    return make


def test_a_sound_wheel_passes(wheel):
    assert complaints(wheel()) == []


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ({"page": 4096}, "only 4096"),
        ({"libraries": ["libc.so"]}, "does not link libpython3.14.so"),
        ({"libraries": [*LINKED, "libc++_shared.so"]}, "needs libc++_shared.so"),
        ({"name": NAME.replace("cp314-android", "abi3-android")}, "one Python version"),
    ],
)
def test_each_fault_is_named(wheel, fault, why):
    [complaint] = complaints(wheel(**fault))
    assert why in complaint
