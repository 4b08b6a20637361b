"""The GGUF files that llama.cpp's converter makes of the families, and their vocabulary."""

from dataclasses import dataclass

import checkpoints
import gguf_files

from . import FAMILIES, config, write
from .family import text_config

NO_MTP, FUSE_EXPERTS, FUSE_QKV = "--no-mtp", "--fuse-gate-up-exps", "--fuse-qkv"
UNUSED_TOKEN = 5  # A token type.


@dataclass(frozen=True)
class Variant:
    family: str
    flags: tuple[str, ...] = ()  # For the converter.


# Without flags, the converter keeps MTP blocks, fuses dense Qwen3.5's `attn_qkv_gate` and
# `ssm_beta_alpha`, and leaves Gemma 4's `ffn_gate_up_exps` fused.
VARIANTS = {name: Variant(name) for name in FAMILIES} | {
    "qwen3_5_moe_text": Variant("qwen3_5_moe_text", (NO_MTP,)),
    "qwen3_5_moe-fused": Variant("qwen3_5_moe", (FUSE_EXPERTS, FUSE_QKV)),
    "glm4_moe_lite-no-mtp": Variant("glm4_moe_lite", (NO_MTP,)),
}


def vocabulary(family, shapes):
    """The `tokenizer.*` keys of the family's tiny tokenizer, padded to the embeddings' rows."""
    keys = gguf_files.vocabulary(FAMILIES[family].tokenizer)
    size = text_config(config(family, shapes))["vocab_size"]
    for index in range(len(keys["tokenizer.ggml.tokens"]), size):
        keys["tokenizer.ggml.tokens"].append(f"[PAD{index}]")
        keys["tokenizer.ggml.token_type"].append(UNUSED_TOKEN)
        if "tokenizer.ggml.scores" in keys:
            keys["tokenizer.ggml.scores"].append(-float(index))
    return {key: value for key, value in keys.items() if value is not None}


def write_for_converter(folder, family, shapes):
    """The converter drops the rows of Gemma's embeddings that have no token, so all get one."""
    write(folder, family, shapes)
    tokenizer = checkpoints.tokenizer(FAMILIES[family].tokenizer)
    tokens = vocabulary(family, shapes)["tokenizer.ggml.tokens"]
    tokenizer.add_tokens(tokens[tokenizer.get_vocab_size() :])
    tokenizer.save(str(folder / "tokenizer.json"))
