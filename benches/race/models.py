"""The models that are measured."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from huggingface_hub import snapshot_download
from synthetic import Synthetic

import powerinfer2

HOME = platformdirs.user_cache_path("powerinfer2-bench")


@dataclass(frozen=True)
class Subject:
    name: str
    source: str | Synthetic
    cap_mib: int | None

    def checkpoint(self) -> Path:
        if isinstance(self.source, str):
            files = ["*.json", "model*.safetensors", "merges.txt"]
            return Path(snapshot_download(self.source, allow_patterns=files, ignore_patterns="*/*"))
        folder = HOME / self.name
        if not (folder / "config.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            for name in ("tokenizer.json", "tokenizer_config.json"):
                shutil.copyfile(SUBJECTS["small"].checkpoint() / name, folder / name)
            self.source.write(folder)
        return folder

    def for_peer(self) -> Path:
        """llama.cpp has no dReLU, so it gets a synthetic model's weights as those of a Llama."""
        folder, twin = self.checkpoint(), HOME / f"{self.name}-as-llama"
        if isinstance(self.source, str):
            return folder
        shutil.rmtree(twin, ignore_errors=True)
        twin.mkdir()
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        places = {
            name: file for name, file in index["weight_map"].items() if "predictor" not in name
        }
        for name in {*places.values(), "tokenizer.json", "tokenizer_config.json"}:
            (twin / name).symlink_to(folder / name)
        (twin / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu"}
        config = json.loads((folder / "config.json").read_text())
        (twin / "config.json").write_text(json.dumps(config | llama))
        return twin

    def converted(self, *, reuse: bool, weights: str = "q4") -> Path:
        path = HOME / f"{self.name}-{weights}.pi2"
        if reuse and path.exists():
            return path
        return powerinfer2.convert(self.checkpoint(), path, weights=weights)


_ALL = [
    Subject("small", "HuggingFaceTB/SmolLM2-135M-Instruct", None),
    Subject("moe", "ibm-granite/granite-3.1-1b-a400m-instruct", 400),
    Subject("dense", "HuggingFaceTB/SmolLM2-1.7B-Instruct", 768),
    Subject("synthetic", Synthetic(), 2600),
    Subject("synthetic-small", Synthetic(hidden=1024, layers=16), None),
    Subject("synthetic-moe", Synthetic(hidden=2048, layers=16, experts=8), 1459),
]
SUBJECTS = {subject.name: subject for subject in _ALL}
REAL = ["small", "moe", "dense"]


def prompt(path: Path, length: int, memory: int | None = None) -> tuple[str, list[int]]:
    """Prose of `length` tokens, and those. One of over 256 repeats itself."""
    text = Path(__file__).with_name("prompt.txt").read_text() * (1 + length // 257)
    with powerinfer2.load(path, context=256, memory=memory) as model:
        ids = model.tokenize(text)[:length]
        text = model.detokenize(ids)
        assert model.tokenize(text) == ids
    return text, ids
