"""Records how `tokenizers` 1.0 saves the test tokenizers, and the ids that it gives with them.

The tests build them with an older `tokenizers`, so install the new one beside it:

    pip install --no-deps --target FOLDER tokenizers==1.0.1
    python tests/reference/record_tokenizers.py FOLDER
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

import checkpoints  # noqa: E402

TEXTS = ["the sky is blue", " the  sky\n12345, é!", "the</s>sky<think> is<|end|>"]
RESAVE = f"""
import json, sys, tokenizers
tokenizer = tokenizers.Tokenizer.from_str(sys.stdin.read())
ids = {{text: tokenizer.compile().encode(text).ids for text in {TEXTS!r}}}
print(json.dumps({{"file": json.loads(tokenizer.to_str()), "ids": ids}}))
"""
DIGITS = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
BOS = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
VARIANTS = {
    "gpt-2": ("bytes", {}),
    "prefix space": ("bytes", {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)}),
    "llama 3": (
        "bytes",
        {
            "normalizer": normalizers.NFC(),
            "pre_tokenizer": pre_tokenizers.Sequence([DIGITS, BYTES]),
            "post_processor": processors.Sequence([processors.ByteLevel(), BOS]),
        },
    ),
    "llama 2": ("spaces", {}),
    **{
        f"metaspace {scheme}": (
            "spaces",
            {
                "normalizer": None,
                "pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split),
                "decoder": decoders.Metaspace(prepend_scheme=scheme),
            },
        )
        for scheme, split in (("first", False), ("always", True), ("never", False))
    },
}

lines = []
for name, (kind, stages) in VARIANTS.items():
    tokenizer = checkpoints.tokenizer(kind)
    for stage, value in stages.items():
        setattr(tokenizer, stage, value)
    output = subprocess.check_output(
        [sys.executable, "-c", RESAVE],
        input=tokenizer.to_str().encode(),
        env=os.environ | {"PYTHONPATH": sys.argv[1]},
    )
    case = {"name": name, "kind": kind} | json.loads(output)
    # The test puts these back. Both versions spell them alike.
    original = json.loads(tokenizer.to_str())["model"]
    assert all(case["file"]["model"].pop(key) == original[key] for key in ("vocab", "merges"))
    lines.append(json.dumps(case))
(HERE / "tokenizers_version_2.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
