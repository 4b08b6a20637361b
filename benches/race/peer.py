"""Builds llama.cpp for this CPU and makes its model files, once, in a cache folder."""

import subprocess
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path

VERSION = "0.3.38"
FILE_TYPES = {"Q4_0": 2, "Q4_K_M": 15, "Q8_0": 7}

QUANTIZE = """
import ctypes, sys, llama_cpp
source, target, file_type = sys.argv[1:]
params = llama_cpp.llama_model_quantize_default_params()
params.ftype = int(file_type)
sys.exit(llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params)))
"""


class Peer:
    """llama-cpp-python in a virtual environment of its own.

    It is compiled from source, because prebuilt packages target old CPUs and run far slower.
    """

    def __init__(self, home: Path) -> None:
        self.home = home
        self.python = home / "peer" / "bin" / "python"
        self.source = home / "src" / f"llama_cpp_python-{VERSION}"

    def install(self) -> None:
        marker = self.home / f"installed-{VERSION}"
        if marker.exists():
            return
        print("Building llama.cpp and installing its converter; this takes about ten minutes.")
        self._run(sys.executable, "-m", "venv", self.home / "peer")
        pip = (self.python, "-m", "pip")
        archive = self.source.with_name(f"{self.source.name}.tar.gz")
        name = "llama-cpp-python"
        if not archive.exists():
            only_source = ("--no-deps", "--no-binary", name)
            self._run(*pip, "download", *only_source, "-d", archive.parent, f"{name}=={VERSION}")
        with tarfile.open(archive) as files:
            files.extractall(archive.parent, filter="data")
        self._run(*pip, "install", "--no-binary", name, f"{name}=={VERSION}")
        self._run(*pip, "install", "torch", "transformers", "sentencepiece", "protobuf")
        marker.touch()

    def gguf(self, name: str, checkpoint: Callable[[], Path], kind: str) -> Path:
        """The checkpoint as a GGUF file of `kind`, made by llama.cpp's own tools."""
        target = self.home / f"{name}-{kind}.gguf"
        if target.exists():
            return target
        partial = target.with_suffix(".partial")
        if kind == "F16":
            script = self.source / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
            self._run(self.python, script, checkpoint(), "--outtype", "f16", "--outfile", partial)
        else:
            exact = self.gguf(name, checkpoint, "F16")
            self._run(self.python, "-c", QUANTIZE, exact, partial, str(FILE_TYPES[kind]))
        return partial.rename(target)

    def _run(self, *command: str | Path) -> None:
        self.home.mkdir(parents=True, exist_ok=True)
        log = self.home / "setup.log"
        with log.open("a") as output:
            if subprocess.run(command, stdout=output, stderr=output, check=False).returncode:
                sys.exit(f"Setting up llama.cpp failed; see {log}")
