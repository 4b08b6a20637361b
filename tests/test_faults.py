"""What users are told when the device, the file system, the model or this package is at fault."""

import shutil
import sys
import tempfile
from pathlib import Path

import checkpoints
import numpy as np
import pytest

import powerinfer2


def test_a_panic_becomes_an_internal_error_and_closes_the_model(tiny_file, model):
    other, unfinished = powerinfer2.load(tiny_file), model.stream("the", max_tokens=99)
    next(unfinished)
    with pytest.raises(powerinfer2.InternalError, match="please report it"):
        model._engine.panic_in_a_pass()
    with pytest.raises(powerinfer2.StateError, match="closed"):
        model.generate("the")
    with pytest.raises(powerinfer2.StateError, match="closed"):
        list(unfinished)
    assert other.generate("the", max_tokens=2).stats.generated_tokens == 2


@pytest.mark.parametrize("module", ["k_proj", "v_proj"])
def test_attention_beyond_the_kv_caches_range_gets_one_notice(tmp_path, module):
    tensors = checkpoints.weights(checkpoints.LLAMA)
    name = f"model.layers.1.self_attn.{module}.weight"
    tensors[name] = tensors[name].astype(np.float32) * 100_000
    model = powerinfer2.load(checkpoints.write(tmp_path, tensors=tensors), weights="q8")
    with pytest.warns(powerinfer2.PowerInferWarning, match="beyond 65504"):
        model.logits(checkpoints.IDS[:9])
    model.generate("the", max_tokens=2)


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a tmpfs")
def test_tmpfs_is_not_taken_for_a_disk_with_direct_io(tiny_file, model):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        with pytest.warns(powerinfer2.PowerInferWarning, match="direct I/O"):
            in_ram = powerinfer2.load(shutil.copy(tiny_file, folder))
        assert not in_ram.runtime.direct_io
        assert in_ram.logits([5, 6]).tobytes() == model.logits([5, 6]).tobytes()


@pytest.mark.skipif(sys.platform != "linux", reason="needs affinities")
def test_a_profile_of_a_busy_device_is_not_kept(tiny_file, python, tmp_path):
    load = """
        import contextlib, io, subprocess
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        if sys.argv[2] == "crowded":
            rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        else:
            powerinfer2._core.is_busy = lambda: sys.argv[2] == "still busy"
            powerinfer2._planning.host.Host._measure = lambda self: sys.exit(7)
        try:
            with contextlib.redirect_stderr(io.StringIO()) as said:
                powerinfer2.load(sys.argv[1])
        finally:
            if sys.argv[2] == "crowded":
                rival.kill()
        print(said.getvalue())
    """
    cache = {"POWERINFER2_CACHE": str(tmp_path)}
    assert "The device is busy" in python(load, tiny_file, "crowded", **cache)
    assert not list(tmp_path.glob("devices/*.json"))
    assert python(load, tiny_file, "still busy", **cache) == ""
    python(load, tiny_file, "quiet", status=7, **cache)
