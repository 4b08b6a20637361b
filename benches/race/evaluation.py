"""Scores either engine against the unquantized model, on prose, code and chat."""

import json
import shlex
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import cap
import numpy as np
from divergence import divergence
from models import Subject
from peer import Peer

import powerinfer2

HERE = Path(__file__).parent
WINDOW = 512
TEXTS = ("prose", "code", "chat")


@dataclass(frozen=True)
class Score:
    """One model file's size, and its mean KL divergence on each of `TEXTS`."""

    file_bytes: int
    divergences: dict[str, float]

    @property
    def mean(self) -> float:
        return mean(self.divergences.values())


@dataclass(frozen=True)
class Window:
    """`WINDOW` tokens of one text, which are evaluated from an empty context."""

    text: str
    ids: list[int]
    reference: Path
    """Where the unquantized model's logits for these tokens are kept."""


def digest(*parts: object) -> str:
    return f"{zlib.crc32(repr(parts).encode()):08x}"


class Evaluation:
    """One model's windows. The reference logits and llama.cpp's scores are kept between runs."""

    def __init__(self, subject: Subject, peer: Peer, prose: Path, windows_per_text: int) -> None:
        self.subject, self.peer = subject, peer
        self.folder = peer.home / "quality" / subject.name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.windows = []
        for text, ids in self._tokenized(prose).items():
            if len(ids) < WINDOW * windows_per_text:
                sys.exit(f"The {text} has only {len(ids)} tokens; lower --windows.")
            for start in range(0, WINDOW * windows_per_text, WINDOW):
                part = ids[start : start + WINDOW]
                self.windows.append(Window(text, part, self.folder / f"{digest(part)}.npy"))
        if missing := [window for window in self.windows if not window.reference.exists()]:
            self._run_job(peer.torch_python, "reference", subject.checkpoint(), missing)

    def of_llama_cpp(self, gguf: Path) -> Score:
        status = gguf.stat()
        record = self.folder / f"{gguf.stem}-{digest(status.st_size, status.st_mtime_ns)}.json"
        scores = json.loads(record.read_text()) if record.exists() else {}
        if missing := [window for window in self.windows if window.reference.stem not in scores]:
            output = self._run_job(self.peer.python, "llama.cpp", gguf, missing)
            for window, score in zip(missing, json.loads(output), strict=True):
                scores[window.reference.stem] = score
            record.write_text(json.dumps(scores))
        return self._score(gguf, [scores[window.reference.stem] for window in self.windows])

    def of_ours(self, path: Path, *, fast_memory: str | None = None) -> Score:
        """With `fast_memory`, the model decodes token by token in fast mode, in that memory."""
        options = {"mode": "fast", "memory": fast_memory} if fast_memory else {}
        with powerinfer2.load(path, context=WINDOW, threads=self.peer.threads, **options) as model:
            scores = [
                divergence(
                    np.load(window.reference),
                    model.logits(window.ids, stepwise=fast_memory is not None),
                )
                for window in self.windows
            ]
        return self._score(path, scores)

    def _score(self, file: Path, window_scores: list[float]) -> Score:
        pairs = list(zip(self.windows, window_scores, strict=True))
        means = {text: mean(kl for window, kl in pairs if window.text == text) for text in TEXTS}
        return Score(file.stat().st_size, means)

    def _tokenized(self, prose: Path) -> dict[str, list[int]]:
        """The ids are kept, because a chat template may write today's date into the chat."""
        sources = {
            "prose": prose.read_text(encoding="utf-8")[: 1 << 17],
            "code": Path(shlex.__file__).read_text(encoding="utf-8"),
            "chat": json.loads((HERE / "chat.json").read_text(encoding="utf-8")),
        }
        record = self.folder / f"ids-{digest(sources)}.json"
        if not record.exists():
            with powerinfer2.load(self.subject.converted(reuse=True), context=WINDOW) as model:
                ids = {text: model.tokenize(sources[text]) for text in TEXTS}
            record.write_text(json.dumps(ids))
        return json.loads(record.read_text())

    def _run_job(self, python: Path, name: str, model: Path, windows: list[Window]) -> str:
        listed = [{"ids": window.ids, "reference": str(window.reference)} for window in windows]
        job = {"path": str(model), "threads": self.peer.threads, "windows": listed}
        return cap.run([python, HERE / "divergence.py", name], json.dumps(job), None)
