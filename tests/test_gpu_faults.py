"""Missing and failing GPUs. Each case has a process of its own, with drivers of its own."""

import json
import platform
import subprocess
from pathlib import Path

import checkpoints
import hybrid
import pytest

import powerinfer2

pytestmark = hybrid.needs_adapter


@pytest.fixture(scope="module")
def faulty_driver(tmp_path_factory, tiny_file):
    """The environment in which the only driver is `faulty_gpu.c`, around Mesa's."""
    powerinfer2.make_plan(tiny_file, gpu_memory=hybrid.AMPLE)  # It measures the sound one.
    folder = tmp_path_factory.mktemp("driver")
    manifests = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    own = next((m for m in manifests if platform.machine() in m.name), manifests[0])
    manifest = json.loads(own.read_text())
    real, manifest["ICD"]["library_path"] = manifest["ICD"]["library_path"], f"{folder}/faulty.so"
    source = Path(__file__).with_name("faulty_gpu.c")
    flags = ["-shared", "-fPIC", f'-DREAL_DRIVER="{real}"', "-o", folder / "faulty.so"]
    subprocess.run(["cc", source, *flags, "-ldl"], check=True)
    (folder / "faulty.json").write_text(json.dumps(manifest))
    return {"VK_ICD_FILENAMES": str(folder / "faulty.json")}


def test_no_driver_is_loaded_unless_it_is_asked_for(python, tiny_file):
    code = """
        powerinfer2.load(sys.argv[1]).generate("the", max_tokens=2)
        print("vulkan" in open("/proc/self/maps").read())
        model = powerinfer2.load(sys.argv[1], gpu_memory="64MiB")
        print("vulkan" in open("/proc/self/maps").read())
    """
    assert python(code, tiny_file).split() == ["False", "True"]


@pytest.mark.parametrize(
    ("environment", "complaint"),
    [
        ({"VK_ICD_FILENAMES": "/nonexistent.json"}, "no usable Vulkan or Metal adapter"),
        ({"POWERINFER2_GPU": "Voodoo"}, '"Voodoo", but the adapters are'),
    ],
)
def test_no_adapter(python, folder, tmp_path, environment, complaint):
    code = """
        try:
            powerinfer2.load(sys.argv[1], gpu_memory="1GiB")
        except powerinfer2.GpuError as error:
            print(error)
    """
    cache = tmp_path / "cache"
    assert complaint in python(code, folder, POWERINFER2_CACHE=str(cache), **environment)
    assert not cache.exists(), "it converted the model first"


@pytest.mark.parametrize("fault", ["submit", "wait"])
def test_a_lost_device_raises(python, tiny_file, faulty_driver, fault):
    code = """
        model = powerinfer2.load(sys.argv[1], gpu_memory="64MiB")
        expected = model.generate("the", max_tokens=4, temperature=0).tokens
        for fault in (sys.argv[2], "none"):
            os.environ["FAULT"] = fault
            try:
                model.generate("sky", max_tokens=4)
            except powerinfer2.GpuError as error:
                print(error)
        os.environ["FAULT"] = sys.argv[2]
        model.close()
        os.environ["FAULT"] = "none"
        model = powerinfer2.load(sys.argv[1], gpu_memory="64MiB")
        assert model.generate("the", max_tokens=4, temperature=0).tokens == expected
    """
    first, second = python(code, tiny_file, fault, **faulty_driver).splitlines()
    assert first == second
    assert first.startswith("the GPU was lost")


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [("memory", "could not be opened"), ("submit", "lost"), ("wait", "lost")],
)
def test_a_failure_while_loading(python, tiny_file, faulty_driver, fault, complaint):
    code = """
        try:
            powerinfer2.load(sys.argv[1], gpu_memory="64MiB").generate("the")
        except powerinfer2.GpuError as error:
            print(error)
    """
    assert complaint in python(code, tiny_file, FAULT=fault, **faulty_driver).lower()


def test_too_little_memory_for_the_weights(python, tmp_path, faulty_driver):
    config = checkpoints.LLAMA | {"hidden_size": 512, "intermediate_size": 6000}
    path = powerinfer2.convert(checkpoints.write(tmp_path, config), weights="q8")
    code = """
        try:
            powerinfer2.load(sys.argv[1], gpu_memory="64MiB")
        except powerinfer2.GpuError as error:
            print(error)
        model = powerinfer2.load(sys.argv[1], gpu_memory="4MiB")
        print(model.generate("a", max_tokens=1).stats.gpu_share)
    """
    refusal, share = python(code, path, FAULT="much memory", **faulty_driver).splitlines()
    assert refusal.startswith("the GPU is out of memory; lower `gpu_memory`")
    assert float(share) > 0


def test_a_driver_is_tried_until_it_loads_and_is_then_kept(python, tiny_file, faulty_driver):
    code = """
        for fault in ("instance", "none", "instance"):
            os.environ["FAULT"] = fault
            try:
                with powerinfer2.load(sys.argv[1], gpu_memory="64MiB") as model:
                    print(model.generate("the", max_tokens=1).stats.gpu_share)
            except powerinfer2.GpuError:
                print("missing")
    """
    assert python(code, tiny_file, **faulty_driver).split() == ["missing", "1.0", "1.0"]
