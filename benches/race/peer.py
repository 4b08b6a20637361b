"""Builds llama.cpp for this CPU and makes its model files, once, in a cache folder."""

import os
import shutil
import subprocess
import sys
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path

VERSION = "0.3.38"
HERE = Path(__file__).parent
CALIBRATION_TEXT = HERE.parents[1] / "crates" / "convert" / "src" / "calibration" / "text.txt"
CONVERTER_PACKAGES = ("transformers", "sentencepiece", "protobuf", "requests")
# ggml, which does the arithmetic, keeps its own options: -O3 for the host's CPU.
CMAKE_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_BUILD_COMMON=OFF",
    "-DLLAMA_BUILD_APP=OFF",
)
# The quantizer's searches for scales are sums over blocks, which these options let vectorize.
VECTORIZED_SUMS = (
    *("-O3", "-march=native", "-DNDEBUG", "-fno-math-errno"),
    *("-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math"),
)


class Peer:
    """llama-cpp-python in a virtual environment of its own, and PyTorch in another.

    llama.cpp is compiled from source, because prebuilt packages target old CPUs and run far slower.
    PyTorch serves llama.cpp's converter and the unquantized reference.
    """

    def __init__(self, home: Path, threads: int = 2) -> None:
        self.home = home
        self.threads = threads
        self.python = home / "peer" / "bin" / "python"
        self.torch_python = home / "torch" / "bin" / "python"
        self.source = home / "src" / f"llama_cpp_python-{VERSION}"
        self.llama_source = self.source / "vendor" / "llama.cpp"
        self.fast_quantizer = home / "peer" / "lib" / "vectorized-quants.so"

    def install(self) -> None:
        steps = {f"llama.cpp-{VERSION}": self._build_llama_cpp, "torch": self._install_torch}
        for name, step in steps.items():
            if not (marker := self.home / f"installed-{name}").exists():
                print(f"Installing {name}; this takes some minutes.", file=sys.stderr)
                step()
                marker.touch()

    def gguf(self, name: str, checkpoint: Callable[[], Path], kind: str) -> Path:
        """The checkpoint as a GGUF file, made by llama.cpp's own converter and quantizer.

        Args:
            kind: A file type such as `Q4_K_M`. `Q4_K_M-imatrix` is made with an importance matrix.
                `Q4_K_M-tuned` is too, and keeps attention's K and V at 8 bits and its output at 5.
        """
        has_importance = "-" in kind
        target = (
            self._calibrated_folder() if has_importance else self.home
        ) / f"{name}-{kind}.gguf"
        if target.exists():
            return target
        partial = target.with_suffix(".partial")
        if kind == "F16":
            convert = (self.torch_python, self.llama_source / "convert_hf_to_gguf.py")
            self._run(*convert, checkpoint(), "--outtype", "f16", "--outfile", partial)
        else:
            exact = self.gguf(name, checkpoint, "F16")
            importance = [self._importance(name, exact)] if has_importance else []
            arguments = ("quantize", exact, partial, kind, str(self.threads), *importance)
            quantizer = (self.python, HERE / "quantizer.py")
            self._run(*quantizer, *arguments, LD_PRELOAD=str(self.fast_quantizer))
        return partial.rename(target)

    def _calibrated_folder(self) -> Path:
        """Files that depend on the calibration text are made again when that text changes."""
        folder = self.home / f"imatrix-{zlib.crc32(CALIBRATION_TEXT.read_bytes()):08x}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _importance(self, name: str, exact: Path) -> Path:
        target = self._calibrated_folder() / f"{name}.npz"
        if not target.exists():
            partial = target.with_suffix(".partial")
            arguments = ("importance", exact, CALIBRATION_TEXT, partial, str(self.threads))
            self._run(self.python, HERE / "quantizer.py", *arguments)
            partial.rename(target)
        return target

    def _build_llama_cpp(self) -> None:
        """Compiles only the libraries that run a model, and puts them under the Python bindings."""
        self._run(sys.executable, "-m", "venv", self.home / "peer")
        pip, programs = (self.python, "-m", "pip"), self.python.parent
        self._run(*pip, "install", "cmake", "ninja")
        if not self.source.exists():
            name = "llama-cpp-python"
            only_source = ("--no-deps", "--no-binary", name, "-d", self.source.parent)
            self._run(*pip, "download", *only_source, f"{name}=={VERSION}")
            with tarfile.open(self.source.with_name(f"{self.source.name}.tar.gz")) as files:
                files.extractall(self.source.parent, filter="data")
        build, cmake = self.home / "src" / "build", programs / "cmake"
        generator = ("-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={programs / 'ninja'}")
        self._run(cmake, "-S", self.llama_source, "-B", build, *generator, *CMAKE_OPTIONS)
        self._run(cmake, "--build", build, "--target", "llama", "--parallel", str(self.threads))
        self._run(*pip, "install", "--config-settings", "wheel.cmake=false", self.source)
        (package,) = self.home.glob("peer/lib/python*/site-packages/llama_cpp")
        shutil.copytree(build / "bin", package / "lib", dirs_exist_ok=True)

        # Only the quantizer loads this second build of one file. Inference never does.
        ggml = self.llama_source / "ggml"
        inputs = (ggml / "src" / "ggml-quants.c", "-I", ggml / "include", "-I", ggml / "src")
        libraries = ("-L", build / "bin", f"-Wl,-rpath,{build / 'bin'}", "-lggml-base", "-lm")
        shared = ("-shared", "-fPIC", "-o", self.fast_quantizer)
        self._run("cc", *VECTORIZED_SUMS, *inputs, *libraries, *shared)

    def _install_torch(self) -> None:
        """conda-forge has a PyTorch without CUDA, which saves 5 GB."""
        folder, packages = self.torch_python.parents[1], CONVERTER_PACKAGES
        if micromamba := shutil.which("micromamba"):
            create = (micromamba, "create", "--yes", "--prefix", folder, "--channel", "conda-forge")
            self._run(*create, "pytorch-cpu", "pip")
        else:
            self._run(sys.executable, "-m", "venv", folder)
            packages = ("torch", *packages)
        self._run(self.torch_python, "-m", "pip", "install", "--no-compile", *packages)

    def _run(self, *command: str | Path, **variables: str) -> None:
        self.home.mkdir(parents=True, exist_ok=True)
        log, environment = self.home / "setup.log", os.environ | variables
        with log.open("a") as output:
            done = subprocess.run(
                command, stdout=output, stderr=output, env=environment, check=False
            )
        if done.returncode:
            sys.exit(f"Setting up llama.cpp failed; see {log}")
