"""Records transformers' logits for `families`. It needs torch and transformers.

Run `python tests/reference/record_families.py` after changing a family's awkward checkpoint. It
also checks that every drop and patch moves transformers' logits by three times the tolerance.
"""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Mxfp4Config

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

import checkpoints  # noqa: E402
import families  # noqa: E402
from families.drops import DROPS  # noqa: E402
from families.phi3 import SHORT_CONTEXT  # noqa: E402
from family_patches import PATCHES  # noqa: E402

# Scraps of other modalities' towers, and GLM's MTP block, which follows its 3 layers.
UNUSED = re.compile(r"model\.(vision_tower|audio_tower|embed_vision|embed_audio|layers\.3)\.")


def load(name, shapes="awkward", **alterations):
    with tempfile.TemporaryDirectory() as folder:
        families.write(Path(folder), name, shapes, **alterations)
        config, options = AutoConfig.from_pretrained(folder), {}
        if config.model_type == "gemma4":
            options["config"] = config
            config.vision_config = config.audio_config = None
        if hasattr(config, "quantization_config"):
            options["quantization_config"] = Mxfp4Config(dequantize=True)
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
            **options,
        )
    report["unexpected_keys"] = [key for key in report["unexpected_keys"] if not UNUSED.match(key)]
    assert not any(report.values()), report
    return model.float()


@torch.no_grad()
def logits(model, ids=checkpoints.IDS):
    return model(torch.tensor([ids]), use_cache=False).logits[0, checkpoints.ROWS].numpy()


def record(name):
    """Yields the key and the logits of each recording of a family."""
    true = logits(load(name))
    yield name, true
    if name == "phi4_mini":
        yield "short factors", logits(load(name), checkpoints.IDS[:SHORT_CONTEXT])
    for feature, drop in DROPS[name].items():
        dropped = logits(load(name, changes=drop.changes, edit=drop.edit))
        check_distance(f"{name}: {feature}", dropped, true)
    for feature, patch in PATCHES.get(name, {}).items():
        model = load(name)
        patch(model)
        patched = logits(model)[families.PATCHED_ROWS]
        check_distance(f"{name}: {feature}", patched, true[families.PATCHED_ROWS])
        yield f"{name}: {feature}", patched


def check_distance(label, altered, true):
    distance = np.median(families.relative_errors(altered, true))
    assert distance > 3 * families.Q8_TOLERANCE, f"{label} moves the logits by only {distance:.3f}"


if __name__ == "__main__":
    recorded = {key: rows for name in families.NAMES for key, rows in record(name)}
    halves = {key: rows.astype(np.float16) for key, rows in recorded.items()}
    np.savez_compressed(HERE / "families.npz", **halves)
