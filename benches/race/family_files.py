"""Takes the tests' synthetic checkpoints through llama.cpp's converter, quantizer and engine."""

import json
import os
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import NoReturn

from peer import HERE, VERSION, Peer

sys.path.append(str(HERE.parents[1] / "tests"))

import families
from families.gguf_variants import Variant, vocabulary, write_for_converter

JOBS = HERE / "family_jobs.py"
MODEL, LOGITS = "Q4_K_M.gguf", "logits.npz"


class FamilyFiles:
    """One process serves all conversions, because importing PyTorch takes longer than most do."""

    def __init__(self, peer: Peer, shapes: str) -> None:
        self.peer, self.shapes = peer, shapes
        self.home = peer.home / "families"
        self.home.mkdir(parents=True, exist_ok=True)
        self.log = (self.home / f"{shapes}.log").open("w")
        self.converter: subprocess.Popen[str] | None = None

    def close(self) -> None:
        if self.converter:
            self.converter.communicate()
        self.log.close()

    def convert(self, variant: Variant, output: Path) -> Path:
        """Writes the converter's F16 file."""
        if not self.converter:
            command = (self.peer.torch_python, JOBS, "convert", self.peer.llama_source)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
            self.converter = subprocess.Popen(command, text=True, **pipes)
        with tempfile.TemporaryDirectory(dir=self.home) as folder:
            write_for_converter(Path(folder), variant.family, self.shapes)
            job = {"folder": folder, "output": str(output), "flags": variant.flags}
            job["vocabulary"] = vocabulary(variant.family, self.shapes)
            print(json.dumps(job), file=self.converter.stdin, flush=True)
            if not self.converter.stdout.readline():
                self._fail("convert")
        return output

    def prepare(self, variant: Variant, ids: list[int]) -> Path:
        """A cached folder with the `MODEL`, and llama.cpp's `LOGITS` for `ids`."""
        config = families.config(variant.family, self.shapes)
        digest = zlib.crc32(json.dumps([VERSION, variant.flags, config, ids]).encode())
        folder = self.home / f"{variant.family}-{self.shapes}-{digest:08x}"
        if folder.exists():
            return folder
        with tempfile.TemporaryDirectory(dir=self.home) as name:
            scratch, threads = Path(name), str(self.peer.threads)
            partial, floats = scratch / "partial", scratch / "F32.gguf"
            partial.mkdir()
            f16 = self.convert(variant, scratch / "F16.gguf")
            preload = {"LD_PRELOAD": str(self.peer.fast_quantizer)}
            experts = ["MXFP4"] if "quantization_config" in config else []
            self._run("quantize", f16, partial / MODEL, floats, threads, *experts, **preload)
            f16.unlink()
            self._run("logits", partial / MODEL, floats, partial / LOGITS, threads, *map(str, ids))
            return partial.rename(folder)

    def _run(self, job: str, *arguments: str | Path, **variables: str) -> None:
        command = (self.peer.python, JOBS, job, *arguments)
        outputs = {"stdout": self.log, "stderr": self.log}
        if subprocess.run(command, env=os.environ | variables, check=False, **outputs).returncode:
            self._fail(job)

    def _fail(self, job: str) -> NoReturn:
        sys.exit(f"llama.cpp failed in the job `{job}`; see {self.log.name}")
