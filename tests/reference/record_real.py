"""Records what transformers predicts with SmolLM2-135M-Instruct in float32, for the KL bound.

It needs torch and transformers: `python tests/reference/record_real.py`. For each position it keeps
the likeliest tokens with their log-probabilities; the rest of the mass follows from those. The
texts are the benchmarks' prose and chat, and neither is calibration text.
"""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, LIKELIEST = 192, 32
HERE = Path(__file__).parent
TEXTS = HERE.parents[1] / "benches" / "race"

tokenizer = AutoTokenizer.from_pretrained(HUB_ID)
model = AutoModelForCausalLM.from_pretrained(HUB_ID, dtype=torch.float32)
messages = json.loads((TEXTS / "chat.json").read_text())
texts = [
    (TEXTS / "prompt.txt").read_text(),
    tokenizer.apply_chat_template(messages, tokenize=False),
]
ids = torch.tensor([tokenizer.encode(text)[:TOKENS] for text in texts])
with torch.no_grad():
    top = model(ids).logits.double().log_softmax(-1).topk(LIKELIEST)
np.savez_compressed(
    HERE / "real.npz",
    ids=ids.numpy().astype(np.uint16),
    top_ids=top.indices.numpy().astype(np.uint16),
    top_logprobs=top.values.numpy().astype(np.float32),
)
