"""The models that are measured."""

from dataclasses import dataclass
from pathlib import Path

import platformdirs
from huggingface_hub import snapshot_download

HOME = platformdirs.user_cache_path("powerinfer2-bench")


@dataclass(frozen=True)
class Subject:
    hub_id: str
    cap_mib: int | None

    def checkpoint(self) -> Path:
        files = ["*.json", "model*.safetensors", "merges.txt"]
        return Path(snapshot_download(self.hub_id, allow_patterns=files, ignore_patterns="*/*"))


SUBJECTS = {
    "small": Subject("HuggingFaceTB/SmolLM2-135M-Instruct", None),
    "moe": Subject("ibm-granite/granite-3.1-1b-a400m-instruct", 400),
    "dense": Subject("HuggingFaceTB/SmolLM2-1.7B-Instruct", 768),
}
