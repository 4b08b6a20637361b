"""Seeded synthetic checkpoints of model families, named and laid out as their publishers' are.

Each family comes in three sets of shapes:

- `awkward`: tiny, with widths that are no multiples of 32 wherever the format allows. It also turns
  on options that transformers has and llama.cpp lacks, such as OLMoE's `clip_qkv`.
- `blocks`: small, with rows that K-quants fit and only the options that llama.cpp has.
- `wide`: the published widths, with few layers, experts and tokens, and with a few residual
  channels a thousand times the rest.
"""

import copy

import checkpoints
import numpy as np

from . import (
    gemma4,
    glm4_moe_lite,
    gpt_oss,
    granite,
    lfm2,
    nemotron_h,
    olmoe,
    phi3,
    qwen2_moe,
    qwen3_5,
    smollm3,
)
from .family import changed, text_config
from .weights import Weights, save

_MODULES = [lfm2, qwen3_5, gemma4, gpt_oss, nemotron_h, glm4_moe_lite]
_MODULES += [granite, smollm3, phi3, olmoe, qwen2_moe]
FAMILIES = {name: family for module in _MODULES for name, family in module.FAMILIES.items()}
NAMES = list(FAMILIES)
SHAPES = ["awkward", "blocks", "wide"]
# The real models' config.json files, reconstructed: no copy of them was at hand.
PUBLISHED = {name: family.published for name, family in FAMILIES.items()}


# The relative error of a row of logits that 8-bit weights and activations may cause, at the median.
Q8_TOLERANCE = 0.04
PATCHED_ROWS = slice(2, None, 4)  # The recorded rows that are recorded from patched models too.


def relative_errors(logits, expected):
    expected = expected.astype(np.float32)
    return np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)


def config(name, shapes="awkward"):
    family = FAMILIES[name]
    # llama.cpp pads Nemotron's vocabulary to a multiple of 8.
    small = {"vocab_size": 350 if shapes == "awkward" else 352}
    small |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
    if shapes != "wide":
        small["max_position_embeddings"] = 512
    return copy.deepcopy(changed(family.published, small | getattr(family, shapes)))


def tensors(name, shapes="awkward"):
    """Arrays by their names on disk. A float16 array holds values that are stored as bfloat16."""
    weights = Weights(text_config(config(name, shapes)), outliers=shapes == "wide")
    FAMILIES[name].build(weights, weights.config)
    return weights.tensors


def write(folder, name, shapes="awkward", *, changes=None, edit=None, **options):
    """Writes a checkpoint, with `changes` to the text model's config and `edit(tensors)` applied.

    `changes` do not affect the tensors. The options are those of `checkpoints.write`.
    """
    arrays = tensors(name, shapes)
    if edit:
        edit(arrays)
    # safetensors' numpy writer has no bfloat16, so it gets a placeholder that `save` replaces.
    options = {"kind": FAMILIES[name].tokenizer, "tensors": {"none": np.zeros(1)}} | options
    checkpoints.write(folder, changed(config(name, shapes), changes or {}), **options)
    save(arrays, folder / "model.safetensors")
    return folder
